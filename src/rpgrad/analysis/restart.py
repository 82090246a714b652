"""EstQ and EstV: values from a given initial state, as in the paper's Algorithm 1."""

from dataclasses import replace
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rpgrad.analysis.chunks import check_rollouts, iter_batches
from rpgrad.analysis.limits import check_rollout_length
from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.errors import InputError, check_count
from rpgrad.estimate import Estimate
from rpgrad.estimators import paper
from rpgrad.keywords import expand_keywords
from rpgrad.objectives.discounted import Discounted
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import PolicyLike, get_problem_defaults
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.rollouts.slicing import flatten_tree
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.functions import DescribedEnv, EnvDescription
from rpgrad.simulators.options import Options
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike, resolve_env
from rpgrad.spaces import Layout
from rpgrad.type_aliases import RolloutArray


@expand_keywords
def est_q(
    env: EnvLike,
    policy: PolicyLike,
    state: Any,
    action: Any,
    gamma: float | None = None,
    rollouts: int = 1000,
    seed: int = 0,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Estimate Q(s, a) as the mean of Σ_{t≤T} γ^(t/2) r_t with T ~ Geom(1 − γ^½).

    Args:
        env: a compiled or tabular env, or its name as in `train`. The state of other envs cannot be set.
        policy: as in `evaluate`. Every action after the first is sampled from it, whatever its action mode.
        state: the initial state, with the structure that the env's `reset` returns. For a tabular env, its index.
        action: the first action, an element of the action space.
        gamma: the discount factor. By default, the one that the policy was trained with, or else 0.99.
        rollouts: the number of rollouts.
        seed: the random seed. The same seed gives the same result.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    return Estimate.of(*sample_q_estimates(env, policy, state, action, objective.gamma, rollouts, seed, options))


@expand_keywords
def est_v(
    env: EnvLike,
    policy: PolicyLike,
    state: Any,
    gamma: float | None = None,
    rollouts: int = 1000,
    seed: int = 0,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Estimate V(s). This is `est_q` with the first action also sampled from `policy`."""
    return est_q(env, policy, state, None, gamma, rollouts, seed, **keywords)


def sample_q_estimates(
    env: EnvLike,
    policy: PolicyLike,
    state: Any,
    action: Any,
    gamma: float,
    rollout_count: int,
    seed: int,
    options: Options,
    law: HorizonLaw = paper.Q_LAW,
) -> tuple[RolloutArray, int]:
    """Return each rollout's Q̂, or V̂ if `action` is None, and the step count."""
    rng = make_rng(check_count("seed", seed, minimum=0), "restart")
    requests = Requests.of(rng, paper.draw_step_counts(law, rng, check_rollouts(rollout_count), gamma))
    source = resolve_env(env, options.env_args)
    if not isinstance(source.env, CompiledEnv):
        raise InputError(f"The state of {source.name} cannot be set: env must be a compiled or tabular env.")
    wrapped_env = _FixedStartEnv.wrap_env(source.env, state, action)
    estimates, step_count = [], 0
    with open_simulator(wrapped_env, replace(options, env_args={})) as simulator:
        prepared_policy = simulator.prepare_policy(policy)
        check_rollout_length(simulator, prepared_policy, Discounted(gamma))
        for batch in iter_batches(simulator, prepared_policy, requests):
            estimates.append(paper.estimate_q_values(batch, np.zeros(len(batch.lengths)), gamma, law))
            step_count += batch.steps
    return np.concatenate(estimates), step_count


class _FixedStartEnv(DescribedEnv):
    """Resets `env` to `initial_state`, and forces `first_action` if given. Its state is (env state, is first step)."""

    env: CompiledEnv
    initial_state: PyTree
    first_action: PyTree | None

    @classmethod
    def wrap_env(cls, env: CompiledEnv, state: Any, action: Any) -> Self:
        """Return the wrapper, or raise `InputError` if `state` or `action` is invalid for `env`."""
        state_template = jax.eval_shape(env.reset, jax.random.key(0))
        try:
            initial_state = jax.tree.map(_convert_leaf, state_template, state)
            is_discrete = Layout.from_space(env.observation_space).is_index
            if is_discrete and int(env.observe(initial_state)) not in env.observation_space:
                raise ValueError(f"it is not in {env.observation_space}")
        except (TypeError, ValueError) as error:
            raise InputError(f"state={state!r} is not a valid state of this env: {error}") from error
        description = EnvDescription.from_spaces(env.observation_space, env.action_space, env.episode_steps)
        if action is None:
            return cls(description, env, initial_state, None)
        layout = Layout.from_space(env.action_space)
        try:
            first_action = layout.unflatten(layout.flatten(action))
            if not (first_action in env.action_space and np.allclose(flatten_tree(first_action), flatten_tree(action))):
                raise ValueError(f"it is not in {env.action_space}")
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"action={action!r} is not a valid action of this env: {error}") from error
        mask = env.action_mask(initial_state) if layout.is_index else None
        if mask is not None and not mask[int(layout.flatten(action)[0])]:
            raise InputError(f"The env's action mask forbids action={action!r} in state={state!r}.")
        return cls(description, env, initial_state, jax.tree.map(np.asarray, first_action))

    def reset(self, key: jax.Array) -> PyTree:
        return self.initial_state, True

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Transition:
        env_state, is_first_step = state
        if self.first_action is not None:
            action = jax.tree.map(
                lambda forced, selected: jnp.where(is_first_step, forced, selected), self.first_action, action
            )
        transition = Transition(*self.env.step(env_state, action, key))
        return transition._replace(state=(transition.state, False))

    def observe(self, state: PyTree) -> PyTree:
        return self.env.observe(state[0])

    def action_mask(self, state: PyTree) -> jax.Array | None:
        return self.env.action_mask(state[0])


def _convert_leaf(template: jax.ShapeDtypeStruct, value: Any) -> np.ndarray:
    """Return `value` with the shape and dtype of `template`. Raise `ValueError` if it is non-finite or changes."""
    leaf = np.asarray(value, template.dtype).reshape(template.shape)
    if not (np.isfinite(leaf).all() and np.allclose(leaf, value)):
        raise ValueError(f"{value!r} is not a finite {template.dtype}")
    return leaf
