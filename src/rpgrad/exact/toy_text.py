"""The table of a Gymnasium env that lists its transitions in `P`, as the toy-text envs do."""

from collections.abc import Generator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float

from rpgrad.envs.outcomes import Ids, Outcomes, to_float_array
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import Error, InputError, make_run_error
from rpgrad.exact.table_validation import validate_table
from rpgrad.simulators.global_rng import seed_temporarily
from rpgrad.simulators.host import HostEnv, expose_action_masks, strip_default_wrappers
from rpgrad.simulators.instances import EnvPool
from rpgrad.simulators.validation.diagnosis import make_dependence_error
from rpgrad.simulators.validation.independence import Assessment, assess_independence
from rpgrad.simulators.working_directory import enter_env_directory
from rpgrad.spaces import MASK_KEY

_START_SAMPLE_COUNT, _PROBE_STEP_COUNT, _EXTRA_INSTANCE_COUNT = 1_000, 32, 100


class _Snapshot(NamedTuple):
    """A copy of `P`, with one row for each outcome, and of `initial_state_distrib`, which may be empty."""

    entries: Float[np.ndarray, "outcome 5"]
    start: Float[np.ndarray, " state"]


def get_discrete_values(space: Any) -> range:
    """Return the elements of `space`, a `Discrete` space."""
    return range(space.start, space.start + space.n)


def make_no_table_error(name: str) -> InputError:
    return InputError(
        f"{name} has no table to solve. An exact solution requires a table file, a TabularMDP, a small built-in "
        "problem, or a Gymnasium env that lists its transitions in P, as FrozenLake does."
    )


def extract_table(name: str, source: HostEnv) -> tuple[TabularMDP, gym.Space, gym.Space]:
    """Return the validated MDP, with one terminal state appended, and the observation and action spaces."""
    with closing(EnvPool(source, keep_time_limit=False, capacity=1)) as pool:
        pool.open_instances(1)
        return _extract_from_pool(name, pool)


def _extract_from_pool(name: str, pool: EnvPool) -> tuple[TabularMDP, gym.Space, gym.Space]:
    with _use_env(name, pool) as env:
        spaces = env.observation_space, env.action_space
        states, actions = map(get_discrete_values, spaces)
        snapshot = _take_snapshot(name, env, seed=0)
        initial_states = [
            _get_state_index(name, states, env.reset(seed=seed)[0]) for seed in range(_START_SAMPLE_COUNT)
        ]
        _check_unchanged(name, snapshot, _take_snapshot(name, env, seed=1), "between resets")
        start = np.append(snapshot.start if snapshot.start.size else _get_fixed_start(name, states, initial_states), 0)
        outcomes = Outcomes(*snapshot.entries.T)
        mdp = TabularMDP(outcomes, start=start, ids=Ids([*states, "terminal"], actions))
        outcomes = outcomes.to_arrays()
        _check_dead_ends(name, mdp, outcomes)
        validate_table(name, expose_action_masks(env), mdp, outcomes, initial_states)
        _check_unchanged(name, snapshot, _take_snapshot(name, env, seed=2), "between episodes")
    # With a window open, each step would wait for a frame.
    assessment = Assessment() if env.render_mode == "human" else assess_independence(pool, _PROBE_STEP_COUNT)
    may_differ = bool(assessment.fault) or assessment.isolation.rebuilds_instance
    instance_count = (
        0 if pool.host_env.is_borrowed else pool.host_env.variant_count + may_differ * _EXTRA_INSTANCE_COUNT
    )
    for instance_index in range(instance_count):
        pool.replace_instance(0, construction_seed=instance_index)
        with _use_env(name, pool) as env:
            _check_unchanged(name, snapshot, _take_snapshot(name, env, seed=0), "between instances")
            if not snapshot.start.size:
                _get_fixed_start(
                    name, states, [initial_states[0], _get_state_index(name, states, env.reset(seed=0)[0])]
                )
    if assessment.fault:  # last, since a difference between tables is the more precise cause
        raise make_dependence_error(name, assessment.fault)
    return mdp, *spaces


@contextmanager
def _use_env(name: str, pool: EnvPool) -> Generator[Any]:
    """Yield the instance of `pool` without its default wrappers, after checking that `P` can describe it."""
    instance: Any = pool.instances[0].original
    env: Any = instance.unwrapped
    is_rendering = env.render_mode == "human"
    try:
        spaces = env.observation_space, env.action_space
        if not hasattr(env, "P") or not all(isinstance(space, gym.spaces.Discrete) for space in spaces):
            raise make_no_table_error(name)
        has_mask_wrapper = type(instance) is type(expose_action_masks(env)) and instance is not env
        if (wrapper := strip_default_wrappers(instance.env if has_mask_wrapper else instance, False)) is not env:
            raise InputError(f"The table of {name} does not model {type(wrapper).__name__}. Pass env.unwrapped.")
        if getattr(env, "fickle_passenger", False):
            raise InputError(f"The table of {name} does not model fickle_passenger, so it cannot be solved exactly.")
        if is_rendering:  # each step would wait for a frame
            env.render_mode = None
        with seed_temporarily(0), enter_env_directory(instance):
            yield env
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise make_run_error(f"{name} raised {error!r} while its table was validated.", error) from error
    finally:
        if is_rendering:
            env.render_mode = "human"


def _take_snapshot(name: str, env: Any, seed: int) -> _Snapshot:
    """Reset `env`, and copy `P[state][action]`, a list of (probability, next state, reward, terminated)."""
    states, actions = map(get_discrete_values, (env.observation_space, env.action_space))
    _, info = expose_action_masks(env).reset(seed=seed)
    masks = _get_action_masks(name, env, states, is_masked=MASK_KEY in info)
    # `terminated` belongs to the transition, whose successor may be non-terminal, so add one terminal state.
    try:
        entries = [
            (
                state_index,
                action_index,
                len(states) if terminated else states.index(int(successor)),
                probability,
                reward,
            )
            for state_index, action_index in np.argwhere(masks).tolist()
            for probability, successor, reward, terminated in env.P[states[state_index]][actions[action_index]]
        ]
        entry_array = np.array(entries, float).reshape(-1, 5)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"P[state][action] of {name} must list (probability, next state, reward, terminated): {error!r}"
        ) from error
    start = getattr(env, "initial_state_distrib", None)
    return _Snapshot(entry_array, to_float_array("initial_state_distrib", [] if start is None else start).copy())


def _get_action_masks(name: str, env: Any, states: range, is_masked: bool) -> Bool[np.ndarray, "state action"]:
    if not is_masked:
        return np.ones((len(states), env.action_space.n), bool)
    if not callable(getattr(env, MASK_KEY, None)):
        raise InputError(f"{name} masks actions. To solve it, define the method {MASK_KEY}(state).")
    masks = np.array([env.action_mask(state) for state in states])
    if masks.shape != (len(states), env.action_space.n) or not np.isin(masks, (0, 1)).all():
        raise InputError(f"{MASK_KEY}(state) of {name} must return 0 or 1 for each action.")
    return masks != 0


def _get_state_index(name: str, states: range, observation: Any) -> int:
    if (state := np.asarray(observation).item()) not in states:
        raise InputError(f"reset of {name} returned {observation!r}, which is not in its observation space.")
    return states.index(state)


def _get_fixed_start(name: str, states: range, initial_states: list[int]) -> Bool[np.ndarray, " state"]:
    if len(set(initial_states)) > 1:
        raise InputError(
            f"{name} has a random initial state, which differs between resets or instances. "
            "Set initial_state_distrib to its probabilities."
        )
    return np.arange(len(states)) == initial_states[0]


def _check_unchanged(name: str, first: _Snapshot, second: _Snapshot, occasion: str) -> None:
    for attribute, first_array, second_array in zip(("P", "initial_state_distrib"), first, second, strict=True):
        if not np.array_equal(first_array, second_array, equal_nan=True):
            raise InputError(
                f"{attribute} of {name} differs {occasion}, so no single table describes it. Draw its random "
                "parameters from a fixed seed in the constructor, or make them part of the state."
            )


def _check_dead_ends(name: str, mdp: TabularMDP, outcomes: Outcomes) -> None:
    """Raise `InputError` if the mask forbids every action of a state that is entered without termination."""
    for state in np.intersect1d(np.flatnonzero(mdp.terminal[:-1]), outcomes.successor[outcomes.probability > 0])[:1]:
        raise InputError(
            f"{name} has no allowed action with outcomes in state {mdp.ids.states[state]!r}, which P enters with "
            "terminated=False, so that state has no value."
        )
