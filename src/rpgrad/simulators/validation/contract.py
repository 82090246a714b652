"""Checks of the env contract, which run episodes of random actions."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.errors import InputError, check_count
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.global_rng import seed_temporarily
from rpgrad.simulators.gymnasium_view import GymnasiumView
from rpgrad.simulators.host import (
    HostEnv,
    get_max_episode_steps,
    strip_default_wrappers,
)
from rpgrad.simulators.instances import EnvPool
from rpgrad.simulators.resolve import EnvLike, resolve_env
from rpgrad.simulators.validation.independence import assess_independence
from rpgrad.simulators.validation.probes import Prober, has_mismatch
from rpgrad.simulators.validation.random_episodes import EnvContractError, Finding, TimeStep, run_random_episode
from rpgrad.simulators.working_directory import preserve_directory
from rpgrad.spaces import Layout

_MAX_EPISODE_COUNT = 10
_PROBE_STEP_COUNT = 300
_MIN_DISTINCTIVE_LENGTH = 20  # shorter episodes often have equal lengths by chance

type _Episode = list[TimeStep]


def check(
    env: EnvLike, env_args: Mapping[str, Any] | None = None, *, steps: int | None = None, max_envs: int | None = None
) -> list[Finding]:
    """Return the first contract violation of each kind that `env` shows, or an empty list if it shows none.

    The check runs up to ten episodes of random actions with the time limit disabled, so it cannot detect a
    violation in a state that they never reach. Each episode has at most `steps` steps: by default 1,100, or
    1.1 times the env's time limit if that is larger. `max_envs=1` opens one instance at a time.
    """
    steps = None if steps is None else check_count("steps", steps)
    max_envs = None if max_envs is None else check_count("max_envs", max_envs)
    findings: list[Finding] = []
    with preserve_directory(), seed_temporarily(0), limit_open_envs(max_envs), ExitStack() as stack:
        source = resolve_env(env, env_args).env
        is_compiled = isinstance(source, CompiledEnv)
        host_env = HostEnv(partial(GymnasiumView, source), is_borrowed=True) if is_compiled else source
        pool = EnvPool(host_env, keep_time_limit=False, capacity=min(max_envs or 2, 2))
        stack.callback(pool.close)
        pool.open_instances(1)
        instance = pool.instances[0]
        time_limit = source.episode_steps if is_compiled else get_max_episode_steps(instance.original)
        try:
            _check_spaces(instance.original)
            if is_compiled:
                _check_state_shapes(source)
            with pool.activate(1):
                stepped_env = strip_default_wrappers(instance.env, keep_time_limit=False)
                episodes = _collect_episodes(stepped_env, steps or max(1100, int(1.1 * (time_limit or 0))), findings)
            findings += _check_episode_endings(episodes)
            if not is_compiled:  # pure functions have no other state
                findings += _check_reproducibility(pool)
        except EnvContractError as error:
            findings.append(Finding(*error.args))
        except (Exception, SystemExit) as error:
            findings.append(Finding("error", f"Running the env raised {type(error).__name__}: {error}"))
    kinds = [finding.kind for finding in findings]
    return [findings[kinds.index(kind)] for kind in dict.fromkeys(kinds)]


def _check_spaces(env: gym.Env) -> None:
    for name in ("observation_space", "action_space"):
        space: Any = getattr(env, name, None)  # `Layout.from_space` also rejects a missing space
        try:
            Layout.from_space(space)
        except InputError as error:
            raise EnvContractError("space", f"{name}: {error}") from None


def _check_state_shapes(env: CompiledEnv) -> None:
    """Check that `env.step` preserves the structure and shapes of the state, as a compiled loop requires."""
    key, action_layout = jax.random.key(0), Layout.from_space(env.action_space)
    state = jax.eval_shape(env.reset, key)
    next_state = jax.eval_shape(
        lambda state, action: env.step(state, action_layout.order_keys(action), key),
        state,
        action_layout.unflatten(np.zeros(action_layout.size)),
    )[0]
    reset_shapes, step_shapes = jax.tree.map(lambda leaf: str(leaf.shape), (state, next_state))
    if reset_shapes != step_shapes:
        message = f"reset returns a state of shape {reset_shapes}, but step returns one of shape {step_shapes}."
        raise EnvContractError("state", message)


def _collect_episodes(env: gym.Env, max_steps: int, findings: list[Finding]) -> list[_Episode]:
    episodes: list[_Episode] = []
    for seed in range(_MAX_EPISODE_COUNT):
        episode = list(run_random_episode(env, seed, max_steps, findings))
        episodes.append(episode)
        if not (episode[-1].terminated or episode[-1].truncated):
            break  # there is no time limit within `max_steps`
    return episodes


def _check_episode_endings(episodes: list[_Episode]) -> Iterator[Finding]:
    """Yield a finding for truncation by the env itself, and for a time limit that is reported as termination."""
    advice = "Implement the limit with gymnasium.wrappers.TimeLimit, which rpgrad disables"
    for episode in episodes:
        if episode[-1].truncated and not episode[-1].terminated:
            yield Finding(
                "truncation",
                f"The env returned truncated=True at step {len(episode) - 1}, so no rollout can run past that step "
                f'and no value estimate is unbiased. {advice}, or set truncation="end" if the task ends there.',
            )
    max_length = max(map(len, episodes)) - 1
    longest_episodes = [episode for episode in episodes if len(episode) - 1 == max_length and episode[-1].terminated]
    min_tie_count = 3 if max_length >= _MIN_DISTINCTIVE_LENGTH else _MAX_EPISODE_COUNT
    if len(longest_episodes) >= min_tie_count and max_length > 1 and not _is_time_observable(longest_episodes):
        yield Finding(
            "clock",
            f"{len(longest_episodes)} of {len(episodes)} episodes terminated at step {max_length} and none was longer, "
            "which suggests a time limit reported as termination: the value after that step is taken to be zero. "
            f"{advice}. If the task does end there, include the time in the observation.",
        )


def _is_time_observable(episodes: list[_Episode]) -> bool:
    """Return whether the observation determines the step index in `episodes`, which have equal lengths.

    It does if the coordinates that are equal in all episodes identify the step, or if an affine fit is exact.
    """
    observations = np.array(
        [[time_step.flat_observation for time_step in episode[:-1]] for episode in episodes], np.float32
    )
    shared_coordinates = observations[0][:, (observations == observations[0]).all(axis=(0, 1))]
    if len(np.unique(shared_coordinates, axis=0)) == len(shared_coordinates):
        return True
    step_indices = np.tile(np.arange(len(shared_coordinates)), len(observations))
    features = np.column_stack([np.concatenate(observations), np.ones(len(step_indices))])
    weights, _, rank, _ = np.linalg.lstsq(features, step_indices)
    # With a rank close to the sample count, the regression would fit any targets.
    return bool(rank < 0.75 * len(step_indices) and np.allclose(features @ weights, step_indices, atol=0.01))


def _check_reproducibility(pool: EnvPool) -> Iterator[Finding]:
    """Yield what makes the samplers reject the env, or else what they have to work around."""
    assessment = assess_independence(pool, _PROBE_STEP_COUNT)
    if assessment.fault:
        yield assessment.fault
        return
    if assessment.isolation:
        yield Finding(
            "seed", f"reset(seed=...) alone does not determine an episode. {assessment.isolation.describe_cause()}"
        )
        return
    with pool.activate(1):
        prober = Prober(pool)
        probes, traces = prober.record_probes(_PROBE_STEP_COUNT)
        unseeded_traces = [prober.run_probe(probe, reseeds_generators=False) for probe in probes]
        global_seed_traces = [prober.run_probe(probe, global_seed=1) for probe in probes]
    if assessment.is_random or has_mismatch(traces, unseeded_traces):
        yield Finding(
            "seed",
            "The same seed and actions produced different episodes. Call super().reset(seed=seed), and sample from "
            "self.np_random.",
        )
    elif has_mismatch(traces, global_seed_traces):
        yield Finding(
            "seed",
            "The env samples from Python's or NumPy's global generator, so reset(seed=...) alone does not "
            "reproduce an episode. Sample from self.np_random.",
        )
    elif assessment.shares_state:
        yield Finding(
            "shared-state",
            "Stepping one instance of the env changed the episode of another, so rollouts must run one at a time. "
            "Store the state on self, not in a class attribute, a global variable or an object that instances share.",
        )
