"""Detect a callable policy whose actions depend on other rollouts, by replaying recorded calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rpgrad.errors import InputError
from rpgrad.sampling.callable_state import CallableStateSnapshot

type ActionFunction = Callable[[Any], Any]
"""A callable from an observation to an action, both as the env's spaces hold them."""

_MAX_RECORD_COUNT = 256
_MAX_MISMATCH_COUNT = 200  # after this many mismatches without a change of state, the policy is assumed to be random


class RecordedCall(NamedTuple):
    observation: Any
    rng_states: list[Any]  # before the call
    flat_action: np.ndarray


@dataclass
class CallRecord:
    """Consecutive calls to one result of `create_rule`."""

    create_rule: Callable[[], ActionFunction]
    calls: list[RecordedCall] = field(default_factory=list)


class HiddenStateDetector:
    """Replays calls to `policy` with `compute_flat_action(rule, observation)`, and compares the actions."""

    def __init__(
        self, policy: ActionFunction, compute_flat_action: Callable[[ActionFunction, Any], np.ndarray]
    ) -> None:
        self._policy, self._compute_flat_action = policy, compute_flat_action
        self.snapshot = CallableStateSnapshot.from_callable(policy)
        self._records: list[CallRecord] = []
        self._rng = np.random.default_rng(0)
        self._mismatch_count = 0

    def add_record(self, record: CallRecord) -> None:
        if len(self._records) < _MAX_RECORD_COUNT:
            self._records.append(record)
        else:  # the earliest records are kept, since only they precede a permanent change of state
            self._records[self._rng.integers(_MAX_RECORD_COUNT // 2, _MAX_RECORD_COUNT)] = record

    def check_replay(self) -> None:
        """Replay a random record with its RNG states, and raise `InputError` if hidden state changes an action.

        State that does not affect the actions, such as a call counter or a log, is accepted.
        """
        if not self._records or self._mismatch_count >= _MAX_MISMATCH_COUNT:
            return
        record = self._records[self._rng.integers(len(self._records))]
        current_rng_states = self.snapshot.get_rng_states()
        rule = record.create_rule()
        for observation, rng_states, expected_action in record.calls:
            self.snapshot.set_rng_states(rng_states)
            action = self._compute_flat_action(rule, observation)
            if not (action == expected_action).all() and not np.allclose(action, expected_action, rtol=1e-6, atol=0):
                self._handle_mismatch(observation)
                break
        self.snapshot.set_rng_states(current_rng_states)

    def _handle_mismatch(self, observation: Any) -> None:
        """Raise unless the policy's state is unchanged, which implies randomness that cannot be replayed."""
        self._mismatch_count += 1
        initial_digest = self.snapshot.digest
        if initial_digest is None or CallableStateSnapshot.from_callable(self._policy).digest != initial_digest:
            raise InputError(
                f"The policy keeps hidden state: a repeated call with the observation {observation!r} returned a "
                "different action. That state would leak from one rollout into the next. Pass rpgrad.Rule(make), "
                "where make() builds a new instance of the rule, so that each rollout starts from the initial state. "
                "If the rule is only random, draw its random numbers from a NumPy Generator."
            )
