"""Importance sampling of a policy's low-probability discrete actions.

Near saturation, ∇J comes from actions so rare that a sample would contain none, so its interval would undercover.
"""

import math
from dataclasses import dataclass
from typing import Any, Self, override

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpgrad.compilation import programs
from rpgrad.estimators.base import Estimator, Terms, ValueFunction, td_errors
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.actor import DistributionFunction
from rpgrad.policies.agent import Agent
from rpgrad.policies.distributions import Categorical, Distribution
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests

# The expected number per 1 / (1 − γ) steps. With more, the importance weights could grow faster than γ^t decays.
_MAX_EXPLORATORY_ACTIONS = 0.2
_MASKED_LOG_PROB = -30.0  # a module may mask an action with a large negative logit, so no floor applies below this
_CHUNK_SIZE = 2048


class _FlooredCategorical(Categorical):
    """Samples with log probabilities raised to at least `log_floor`. `log_prob` is still the target policy's."""

    log_floor: Any = None

    @override
    def sample(self, noise: jax.Array) -> jax.Array:
        return self.create_proposal().sample(noise)

    @override
    def masked(self, allowed: jax.Array) -> Self:
        return type(self)(Categorical(self.logits).masked(allowed).logits, self.choices, self.log_floor)

    def create_proposal(self) -> Categorical:
        """Return the distribution that `sample` draws from."""
        logit_groups = jnp.split(jnp.asarray(self.logits), np.cumsum(self.choices[:-1], dtype=int))
        log_probs = jnp.concatenate([jax.nn.log_softmax(logits) for logits in logit_groups])
        floored_log_probs = jnp.where(log_probs > _MASKED_LOG_PROB, jnp.maximum(log_probs, self.log_floor), log_probs)
        return Categorical(floored_log_probs, self.choices)


class _FlooredPolicy(eqx.Module):
    """Replaces each `Categorical` in the output of `module` with a `_FlooredCategorical`."""

    module: DistributionFunction
    log_floor: Float[np.ndarray | Array, " 1"]

    def __call__(self, features: jax.Array) -> Distribution:
        def add_floor(node: Any) -> Any:
            return _FlooredCategorical(node.logits, node.choices, self.log_floor) if _is_categorical(node) else node

        return jax.tree.map(add_floor, self.module(features), is_leaf=_is_categorical)


def add_probability_floor(agent: Agent, objective: Objective, steps_per_time: float = 1.0) -> Agent:
    """Return `agent` with a minimum sampling probability per option. The floor is a last parameter with gradient 0."""
    step_discount = objective.gamma ** (1 / steps_per_time)
    log_floor = math.log(_MAX_EXPLORATORY_ACTIONS * (1 - step_discount) / sum(agent.spaces.action.option_counts))
    module = _FlooredPolicy(agent.module, np.array([log_floor]))
    return Agent.from_module(module, agent.spaces, agent.normaliser, agent.allowed)


@dataclass(frozen=True)
class ImportanceWeightedEstimator(Estimator):
    """`all-steps` for an `agent` from `add_probability_floor`. δ_t is weighted by the likelihood ratio of a_0 … a_t."""

    agent: Agent
    law: HorizonLaw
    uses_critic = True

    @override
    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        return Requests.of(rng, self.law.draw(rng, groups, gamma))

    @override
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        chunks = programs.iter_padded_chunks(_CHUNK_SIZE, batch.observations, batch.actions)
        log_ratios = np.concatenate(
            [programs.run_program(_compute_log_ratios, self.agent.spec, self.agent.numbers, *chunk) for chunk in chunks]
        )
        suffix_sums = batch.sums_to_go(log_ratios[: batch.steps])
        importance_weights = np.exp(batch.spread(suffix_sums[batch.starts]) - batch.following(suffix_sums, 0))
        errors, _ = td_errors(batch, gamma, critic)
        return Terms(batch.sums_to_go(importance_weights * self.law.weights(batch.times, gamma) * errors))


def _is_categorical(node: object) -> bool:
    return type(node) is Categorical  # a user's subclass may override `sample`


def _is_floored(node: object) -> bool:
    return isinstance(node, _FlooredCategorical)


def _compute_log_ratios(
    spec: PolicySpec,
    flat_variables: Float[Array, " variable"],
    flat_observations: Float[Array, "step observation_size"],
    flat_actions: Float[Array, "step action_size"],
) -> Float[Array, " step"]:
    """Return log π(a | s) − log q(a | s) for each step, where q is the proposal distribution."""

    def compute_log_ratio(flat_observation: jax.Array, flat_action: jax.Array) -> jax.Array:
        target = spec.compute_distribution(*spec.unpack_variables(flat_variables), flat_observation)
        proposal = jax.tree.map(
            lambda node: node.create_proposal() if _is_floored(node) else node, target, is_leaf=_is_floored
        )
        return target.log_prob(flat_action) - proposal.log_prob(flat_action)

    return jax.vmap(compute_log_ratio)(flat_observations, flat_actions)
