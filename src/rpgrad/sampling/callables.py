"""Action selection with plain observation -> action callables, which are never traced."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from rpgrad.errors import Error, InputError, NonFiniteError, RunError, make_run_error
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.hidden_state import ActionFunction, CallRecord, HiddenStateDetector, RecordedCall
from rpgrad.sampling.rounding_probe import RoundingProbe
from rpgrad.spaces import Layout, Part, Spaces

PARAMETER_NOTE_PREFIX = "parameter "
"""An entry of `Requests.notes` whose name has this prefix is a keyword argument of the rule in each rollout."""

_RECORDED_CALL_COUNT = 16  # at the start of each rollout of a `Rule`
_REPLAY_INTERVAL_DIVISOR = 64  # a stateless callable is replayed at intervals of its call count divided by this
_MAX_REPLAY_INTERVAL = 100  # calls
_INTEGER_TYPES, _FLOAT_TYPES = (int, np.integer), (float, np.floating)


class Rule:
    """A stateful rule: each rollout selects its actions with a new `make(**parameters)`.

    `make` is a class, or a function that returns an observation -> action callable.
    """

    def __init__(self, make: Callable[..., Callable[[Any], Any]], /, **parameters: Any) -> None:
        if not callable(make):
            raise InputError(f"Rule's make must be a class or a function that builds the rule, not {make!r}.")
        self.make, self.parameters = make, parameters

    def fresh(self, **changes: Any) -> Callable[[Any], Any]:
        """Return a new instance of the rule in its initial state. `changes` override `parameters`."""
        try:
            rule = self.make(**copy.deepcopy(self.parameters) | changes)
        except Exception as error:
            raise InputError(f"The rule cannot be built: {type(error).__name__}: {error}") from error
        if not callable(rule):
            raise InputError(f"Rule's make must return an observation -> action callable, not {rule!r}.")
        return rule

    def __call__(self, observation: Any) -> Any:
        raise InputError("A Rule is a factory and cannot select actions. Call rule.fresh() to get an instance.")

    def __repr__(self) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in self.parameters.items())
        return f"Rule({getattr(self.make, '__name__', self.make)}{arguments})"


def wrap_class_in_rule[T](policy: T) -> T | Rule:
    """Return `Rule(policy)` if `policy` is a class, and otherwise `policy`."""
    return Rule(policy) if isinstance(policy, type) else policy


class CallableVectorActor:
    """The `VectorActor` of a plain callable or a `Rule`. It replays some calls to detect hidden state.

    `call_count` is the number of calls to `policy` in earlier batches. Replays become rarer as it grows. Without
    `may_use_global_rng`, they do not rewind the global generators, which would take most of their time.
    """

    def __init__(
        self,
        policy: ActionFunction,
        spaces: Spaces,
        requests: Requests,
        env_count: int,
        call_count: int,
        may_use_global_rng: bool = True,
    ) -> None:
        self._policy, self._spaces, self._requests = wrap_class_in_rule(policy), spaces, requests
        self._is_stateful = isinstance(self._policy, Rule)
        self._detector = HiddenStateDetector(self._policy, partial(compute_flat_action, spaces))
        self._detector.snapshot = replace(self._detector.snapshot, includes_global_rng=may_use_global_rng)
        self.flat_observations = np.zeros((env_count, spaces.flat_observation_size), np.float32)
        # These are keyed by env index.
        self._rules: dict[int, ActionFunction] = {}
        self._rule_factories: dict[int, Callable[[], ActionFunction]] = {}
        self._open_records: dict[int, CallRecord] = {}
        self._rngs: dict[int, np.random.Generator] = {}  # of a `RoundingProbe`
        self._call_count, self._next_replay_call = call_count, math.inf if self._is_stateful else 0
        self._call_rule = _create_rule_caller(spaces.action)

    def start_rollout(self, env_index: int, rollout_index: int, vector_step_index: int) -> None:
        if isinstance(self._policy, RoundingProbe):
            self._rngs[env_index] = np.random.default_rng(self._requests.action_keys[rollout_index])
            return
        self._rule_factories[env_index] = _create_rule_factory(self._policy, self._requests.notes, rollout_index)
        if self._is_stateful:
            self._replay_and_open_record(env_index)
        # Copies of a rule in several workers, or in consecutive batches, must not repeat one random stream.
        self._detector.snapshot.reseed_generators(self._requests.action_keys[rollout_index])
        self._rules[env_index] = self._rule_factories[env_index]()

    def select_actions(
        self, vector_step_index: int, active_indices: Sequence[int], observations: Sequence[Any]
    ) -> tuple[np.ndarray, Any]:
        spaces, layout, flat_observations = self._spaces, self._spaces.action, self.flat_observations
        if isinstance(self._policy, RoundingProbe):
            rows = np.zeros((len(flat_observations), layout.size + spaces.observation.continuous_size))
            for index in active_indices:
                rng = self._rngs[index]
                rows[index] = self._policy.select_action(observations[index], flat_observations[index], rng)
            return rows, layout.unflatten_each(rows[:, : layout.size])
        flat_actions = self.select_flat_actions(active_indices, observations)
        return flat_actions.astype(np.float32), layout.unflatten_each(flat_actions)

    def select_flat_actions(self, active_indices: Sequence[int], observations: Sequence[Any]) -> np.ndarray:
        """Return the result of `compute_flat_action` for each env. It is a valid action for an inactive env."""
        spaces, layout = self._spaces, self._spaces.action
        flat_actions = np.zeros((len(self.flat_observations), layout.size))
        rules, open_records, call_rule = self._rules, self._open_records, self._call_rule
        for call_count, env_index in enumerate(active_indices, self._call_count + 1):
            try:
                if call_count > self._next_replay_call or env_index in open_records:
                    flat_actions[env_index] = self._record_call(env_index, observations[env_index], call_count)
                else:
                    flat_actions[env_index] = call_rule(rules[env_index], observations[env_index])
            except (InputError, RunError) as error:
                self._handle_error(error, env_index, flat_actions)
        self._call_count += len(active_indices)
        if layout.continuous_size and not _clip_boxes(layout, flat_actions):
            for env_index in np.flatnonzero(~np.isfinite(flat_actions).all(axis=1)).tolist():
                error = _make_non_finite_error(flat_actions[env_index], observations[env_index])
                self._handle_error(error, env_index, flat_actions)
        if spaces.masked:
            self._check_masks(active_indices, observations, flat_actions)
        return flat_actions

    def _handle_error(self, error: Error, env_index: int, flat_actions: np.ndarray) -> None:
        """Raise `error`, unless its cause is an invalid observation, which `check_batch` reports."""
        if not self._spaces.find_validation_error(self.flat_observations[env_index]):
            raise error
        flat_actions[env_index, : self._spaces.action.continuous_size] = self._spaces.action.scaling.offset

    def _check_masks(
        self, active_indices: Sequence[int], observations: Sequence[Any], flat_actions: np.ndarray
    ) -> None:
        spaces, indices = self._spaces, list(active_indices)
        if is_action_allowed(spaces, self.flat_observations[indices], flat_actions[indices]):
            return
        for index in indices:
            if not is_action_allowed(spaces, self.flat_observations[index], flat_actions[index]):
                error = InputError(
                    f"The policy returned {spaces.action.unflatten(flat_actions[index])} on {observations[index]}, "
                    "but the env's action mask forbids that action for that observation."
                )
                self._handle_error(error, index, flat_actions)

    def _record_call(self, env_index: int, observation: Any, call_count: int) -> np.ndarray:
        """Return the flat action of env `env_index`, and record the call for a later replay."""
        if call_count > self._next_replay_call:
            self._next_replay_call = call_count + min(call_count // _REPLAY_INTERVAL_DIVISOR, _MAX_REPLAY_INTERVAL)
            self._replay_and_open_record(env_index)
        record, rng_states = self._open_records[env_index], self._detector.snapshot.get_rng_states()
        flat_action = compute_flat_action(self._spaces, self._rules[env_index], observation)
        record.calls.append(RecordedCall(_copy_observation(observation), rng_states, flat_action))
        if not self._is_stateful or len(record.calls) == _RECORDED_CALL_COUNT:
            del self._open_records[env_index]
        # Concurrent rollouts may all have started before any call was recorded.
        if self._is_stateful and len(self.flat_observations) > 1 and len(record.calls) in (2, _RECORDED_CALL_COUNT):
            self._detector.check_replay()
        return flat_action

    def _replay_and_open_record(self, env_index: int) -> None:
        self._detector.check_replay()
        record = self._open_records[env_index] = CallRecord(self._rule_factories[env_index])
        self._detector.add_record(record)


def compute_flat_action(spaces: Spaces, rule: ActionFunction, observation: Any) -> Float[np.ndarray, " action_size"]:
    """Return `rule(observation)` as a flat float64 action. A Box is clipped, and rounded if its dtype is an integer."""
    flat_action = np.array(_create_rule_caller(spaces.action)(rule, observation), float, ndmin=1)
    if spaces.action.continuous_size and not _clip_boxes(spaces.action, flat_action):
        raise _make_non_finite_error(flat_action, observation)
    return flat_action


def _create_rule_caller(layout: Layout) -> Callable[[ActionFunction, Any], Any]:
    """Return a function that calls a rule on an observation, and returns the flat action before `_clip_boxes`.

    That may be a scalar, or an array that the rule will overwrite.
    """
    is_single_part = layout.nesting == 0
    first_option = int(layout.parts[0].low[0]) if is_single_part and layout.is_index else 0
    option_count = layout.option_counts[0] if is_single_part and layout.is_index else 0
    is_single_box, flat_shape = is_single_part and not layout.option_counts, (layout.size,)

    def call_rule(rule: ActionFunction, observation: Any) -> Any:
        try:
            action = rule(observation.copy() if type(observation) is np.ndarray else _copy_observation(observation))
        except Exception as error:
            raise make_run_error(f"The policy raised {error!r} on {observation}.", error) from error
        # These cases are several times as fast as the general one.
        if (
            option_count
            and isinstance(action, _INTEGER_TYPES)
            and 0 <= (index := int(action) - first_option) < option_count
        ):
            return index
        if is_single_box and type(action) is np.ndarray and action.shape == flat_shape and action.dtype.kind == "f":
            return action
        if is_single_box and flat_shape == (1,):
            number = action[0] if type(action) is list and len(action) == 1 else action
            if isinstance(number, _FLOAT_TYPES):
                return number
        if is_single_part:
            return _flatten_part(layout.parts[0], action, observation)
        return np.concatenate([_flatten_part(part, action, observation) for part in layout.parts])

    return call_rule


def _flatten_part(part: Part, action: Any, observation: Any) -> Float[np.ndarray, " part_size"]:
    try:
        values = np.asarray(part.get_leaf(action)).astype(float, casting="same_kind").reshape(part.size)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"The policy returned {action!r}, which is not in the env's action space.") from error
    if not part.categorical:
        return values
    low, high = part.bounds
    if np.minimum(np.maximum(values.round(), low), high).tolist() != values.tolist():
        raise InputError(
            f"The policy returned {action} on {observation}, but the env takes integers from "
            f"{low.min():.0f} to {high.max():.0f}."
        )
    return values - low


def _clip_boxes(layout: Layout, flat_actions: Float[np.ndarray, "*env action_size"]) -> bool:
    """Round and clip the Box parts of `flat_actions` in place, and return whether the results are finite."""
    for part, columns in zip(layout.parts, layout.slices, strict=True):
        if not part.categorical:
            values, (low, high) = flat_actions[..., columns], part.bounds
            np.minimum(np.maximum(values.round() if part.is_integer else values, low), high, out=values)
    return bool(np.isfinite(flat_actions).all())


def _make_non_finite_error(flat_action: np.ndarray, observation: Any) -> NonFiniteError:
    return NonFiniteError(f"The policy returned {flat_action.squeeze()} on {observation}, which is not finite.")


def is_action_allowed(spaces: Spaces, flat_observation: np.ndarray, flat_action: np.ndarray) -> bool:
    """Return whether the action mask at the end of `flat_observation` allows `flat_action`."""
    return bool(spaces.get_allowed_options(flat_observation)[spaces.action.encode_one_hot(flat_action)].all())


def _create_rule_factory(
    policy: ActionFunction, notes: Mapping[str, np.ndarray], rollout_index: int
) -> Callable[[], ActionFunction]:
    """Return a function that builds the callable for one rollout, with that rollout's parameters from `notes`."""
    parameters = {
        name.removeprefix(PARAMETER_NOTE_PREFIX): values[rollout_index].item()
        for name, values in notes.items()
        if name.startswith(PARAMETER_NOTE_PREFIX)
    }
    return partial(policy.fresh, **parameters) if isinstance(policy, Rule) else lambda: partial(policy, **parameters)


def _copy_observation(observation: Any) -> Any:
    """Copy `observation`, because it may alias the env's state and the rule may mutate it."""
    if isinstance(observation, int | np.generic):
        return observation
    return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)
