"""Replay a small part of the sampled rollouts, to detect state that the initial validation could not see.

Such state builds up over many episodes, or matters only under the policy's actions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests
from rpgrad.rollouts.slicing import take_prefixes
from rpgrad.simulators.validation.diagnosis import make_dependence_error
from rpgrad.simulators.validation.probes import Trace, find_mismatch
from rpgrad.simulators.validation.random_episodes import Finding

_REPLAYED_FRACTION = 1 / 200  # of a batch's steps, once from that batch and once from an earlier one
_MIN_REPLAYED_STEPS = 4
_AUDIT_INTERVAL, _STEPS_PER_RESET = 16_000, 32  # a batch that costs fewer steps is audited with a lower probability
_RECORD_ROLLOUT_COUNT, _MAX_RECORD_ELEMENTS, _MAX_RECORD_COUNT = 32, 2**18, 16
_MAX_INVESTIGATION_COUNT = 3
_MAX_P_VALUE, _MAX_UNSTABLE_COUNT = 1e-4, 6

_CHANGED_OVER_TIME = Finding(
    "seed",
    "Rollouts gave other results when they were repeated later with the same seeds and actions, so the env keeps "
    "state from earlier episodes or shares it between instances. Initialise all state in reset. If the instances "
    "share one simulator, pass max_envs=1 (--max-envs 1).",
)


class _Record(NamedTuple):
    policy: Policy
    batch: Batch


class ReplayAudit:
    """Raises `InputError` if replays show that rollouts depend on each other.

    The steps that an audit takes depend only on the audited batch, so that a resumed run counts the same steps.

    Args:
        sample: runs rollouts.
        diagnose: takes a policy and one request, raises if it finds a fault, and returns whether the env is random.
    """

    def __init__(
        self, env_name: str, sample: Callable[[Policy, Requests], Batch], diagnose: Callable[[Policy, Requests], bool]
    ) -> None:
        self._env_name, self._sample, self._diagnose = env_name, sample, diagnose
        self._records: list[_Record] = []
        self._remaining_investigations = _MAX_INVESTIGATION_COUNT

    def audit_batch(self, policy: Policy, batch: Batch) -> None:
        """Replay a part of `batch`, and a part of an earlier batch."""
        cost = batch.steps + _STEPS_PER_RESET * len(batch.lengths)
        random_bits = int(batch.requests.env_keys[0, 1])
        is_selected = random_bits % _AUDIT_INTERVAL < cost
        if not self._remaining_investigations or (self._records and not is_selected):
            return
        record = _make_record(policy, batch)
        if len(self._records) == _MAX_RECORD_COUNT:
            del self._records[_MAX_RECORD_COUNT // 2]  # the earliest records precede the most change
        self._records.append(record)
        if not is_selected:
            return
        step_count = min(max(int(_REPLAYED_FRACTION * batch.steps), _MIN_REPLAYED_STEPS), record.batch.steps)
        candidates = [other for other in self._records if other.batch.steps >= step_count]
        rng = np.random.default_rng(random_bits)
        earlier_record = candidates[int(rng.random() ** 3 * (len(candidates) - 1))]
        for replayed_record in (record, earlier_record):
            if self._replay(replayed_record, step_count, rng):
                break

    def _replay(self, record: _Record, step_count: int, rng: np.random.Generator) -> bool:
        """Replay `step_count` steps of `record`. Investigate a mismatch, and return whether there was one."""
        indices = rng.permutation(len(record.batch.lengths))
        lengths = np.diff(np.minimum(np.cumsum(record.batch.lengths[indices]), step_count), prepend=0)
        expected = take_prefixes(record.batch, indices[lengths > 0], lengths[lengths > 0])
        actual = self._sample(record.policy, expected.requests)
        for index in range(len(expected.lengths)):
            if _has_mismatch(expected, actual, index):
                self._remaining_investigations -= 1
                if self._diagnose(record.policy, expected.requests[[index]]):
                    self._remaining_investigations = 0
                elif self._has_changed_over_time(record, max_length=int(lengths.max())):
                    raise make_dependence_error(self._env_name, _CHANGED_OVER_TIME)
                return True
        return False

    def _has_changed_over_time(self, record: _Record, max_length: int) -> bool:
        """Run each rollout of `record` twice more, alone, and test whether the original is too often the odd one.

        With independent randomness, each of the three is equally likely to be the only one that differs.
        """
        changed_count = unstable_count = 0
        for index, length in enumerate(record.batch.lengths):
            original = take_prefixes(record.batch, np.array([index]), np.array([min(length, max_length)]))
            first, second = (self._sample(record.policy, original.requests) for _ in range(2))
            if _has_mismatch(first, second, 0):
                unstable_count += 1
            elif _has_mismatch(original, first, 0):
                changed_count += 1
            if unstable_count == _MAX_UNSTABLE_COUNT:
                return False
        count = changed_count + unstable_count
        tail_terms = (math.comb(count, k) * 2 ** (count - k) for k in range(changed_count, count + 1))
        return sum(tail_terms) / 3**count < _MAX_P_VALUE


def _make_record(policy: Policy, batch: Batch) -> _Record:
    """Keep the rollouts that started first, since the most episodes separate them from a replay."""
    indices = batch.requests.longest_first()[:_RECORD_ROLLOUT_COUNT]
    max_length = max(_MAX_RECORD_ELEMENTS // (len(indices) * batch.observations.shape[1]), 1)
    return _Record(policy, take_prefixes(batch, indices, np.minimum(batch.lengths[indices], max_length)))


def _has_mismatch(first: Batch, second: Batch, index: int) -> bool:
    """Return whether rollout `index` differs in what the env returned, before the policy's actions differ."""
    length = min(_count_completed_steps(first, index), _count_completed_steps(second, index))
    (first_rows, first_actions), (second_rows, second_actions) = (
        _get_trace(batch, index, length) for batch in (first, second)
    )
    row_index = find_mismatch(first_rows, second_rows)
    return row_index is not None and np.array_equal(first_actions[:row_index], second_actions[:row_index])


def _count_completed_steps(batch: Batch, index: int) -> int:
    return int(batch.lengths[index]) - bool(batch.failures is not None and batch.failures[index])


def _get_trace(batch: Batch, index: int, length: int) -> tuple[Trace, np.ndarray]:
    """Return the trace and the actions of the first `length` steps of rollout `index`, without the last observation."""
    steps = slice(batch.starts[index], batch.starts[index] + length)
    outputs = [values[steps] for values in (batch.rewards, *batch.channels.values())]
    has_ended = (np.arange(length) == batch.lengths[index] - 1) & (batch.endings[index] != Ending.HORIZON)
    rows = np.zeros((length + 1, batch.observations.shape[1] + len(outputs) + 1))
    rows[:-1, len(outputs) + 1 :] = batch.observations[steps]
    rows[1:, : len(outputs) + 1] = np.column_stack([*outputs, has_ended])
    return list(rows), batch.actions[steps]
