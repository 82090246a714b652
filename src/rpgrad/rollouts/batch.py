"""Completed rollouts, which are the input of the estimators."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from rpgrad.compilation.tracing import get_namespace
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import FlatActions, FlatObservations, StepArray


class Ending(enum.IntEnum):
    """The reason why a rollout ended."""

    HORIZON = 0
    TERMINATED = 1
    TRUNCATED = 2  # the env ended it in a state that is not terminal


@dataclass(frozen=True)
class Batch:
    """Rollouts as NumPy arrays, concatenated in the order of their requests.

    Attributes:
        requests: the requests for the rollouts.
        lengths: the step count of each rollout, at least 1.
        endings: the `Ending` of each rollout.
        last_observations: the flat observation after the last step of each rollout.
        observations: the flat observation before each step, in the env's units, followed by any action mask.
        actions: the flat action that the policy sampled at each step, in the policy's units, before rounding or
            clipping. For a plain callable, the env's action.
        rewards: the reward of each step.
        channels: the value at each step of each key that was read from the env's `info`.
        duration: the name of the channel that holds the duration of each step, or None if every duration is 1.
        failures: whether each rollout ended in an exception that `failure_reward` replaced, if that option is set.
    """

    requests: Requests
    lengths: Int[np.ndarray, " rollout"]
    endings: Int[np.ndarray, " rollout"]
    last_observations: Float[np.ndarray, "rollout observation_size"]
    observations: FlatObservations
    actions: FlatActions
    rewards: StepArray
    channels: Mapping[str, StepArray]
    duration: str | None = None
    failures: Bool[np.ndarray, " rollout"] | None = None

    @classmethod
    def merge(cls, requests: Requests, parts: Sequence[tuple[np.ndarray, Batch]]) -> Self:
        """Return the batch for `requests`. Each of `parts` pairs indices into `requests` with the batch for those."""
        order = np.argsort(np.concatenate([indices for indices, _ in parts]))
        batches = [batch for _, batch in parts]

        def concatenate_field(name: str) -> np.ndarray:
            return np.concatenate([getattr(batch, name) for batch in batches])

        lengths = concatenate_field("lengths")
        step_indices = concatenate_ranges((np.cumsum(lengths) - lengths)[order], lengths[order])
        return cls(
            requests=requests,
            lengths=lengths[order],
            endings=concatenate_field("endings")[order],
            last_observations=concatenate_field("last_observations")[order],
            observations=concatenate_field("observations")[step_indices],
            actions=concatenate_field("actions")[step_indices],
            rewards=concatenate_field("rewards")[step_indices],
            channels={
                name: np.concatenate([batch.channels[name] for batch in batches])[step_indices]
                for name in batches[0].channels
            },
            duration=batches[0].duration,
            failures=None if batches[0].failures is None else concatenate_field("failures")[order],
        )

    @property
    def steps(self) -> int:
        """The total step count."""
        return len(self.rewards)

    @property
    def mean_duration(self) -> float:
        return 1.0 if self.duration is None else float(self.channels[self.duration].mean())

    @cached_property
    def starts(self) -> Int[np.ndarray, " rollout"]:
        """The index of each rollout's first step."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def lasts(self) -> Int[np.ndarray, " rollout"]:
        """The index of each rollout's last step."""
        return self.starts + self.lengths - 1

    @cached_property
    def step_numbers(self) -> Int[np.ndarray, " step"]:
        """The zero-based index of each step within its rollout."""
        return get_namespace(self.rewards).arange(self.steps) - self.spread(self.starts)

    @cached_property
    def times(self) -> StepArray:
        """The simulator time at which each step began, measured from the start of its rollout."""
        if self.duration is None:
            return self.step_numbers
        remaining_times = self.sums_to_go(self.channels[self.duration])
        return self.spread(remaining_times[self.starts]) - remaining_times

    def stack_channels(self, names: Sequence[str]) -> Float[np.ndarray, "step channel"]:
        """Return the rewards as column 0, followed by the channels in `names`."""
        return get_namespace(self.rewards).stack([self.rewards, *(self.channels[name] for name in names)]).T

    def discounts(self, gamma: float) -> StepArray:
        """Return each step's discount on the value of the next state: `gamma ** duration`, or 0 on termination."""
        is_bootstrapped = self.endings != Ending.TERMINATED.value
        factors = self.following(get_namespace(self.rewards).ones(self.steps), is_bootstrapped)
        return factors * (gamma if self.duration is None else gamma ** self.channels[self.duration])

    def following(
        self, per_step: Shaped[np.ndarray, "step ..."], at_the_end: Shaped[np.ndarray, "rollout ..."] | float
    ) -> Shaped[np.ndarray, "step ..."]:
        """Return for each step the next entry of `per_step`, or that of `at_the_end` for a rollout's last step."""
        shifted = np.empty_like(per_step)
        shifted[:-1] = per_step[1:]
        shifted[self.lasts] = at_the_end
        return shifted

    def spread(self, per_rollout: Shaped[np.ndarray, "rollout ..."]) -> Shaped[np.ndarray, "step ..."]:
        """Repeat each entry of `per_rollout` for every step of its rollout."""
        return np.repeat(per_rollout, self.lengths, axis=0)

    def totals(self, per_step: Shaped[np.ndarray, "step ..."]) -> Shaped[np.ndarray, "rollout ..."]:
        """Return the sum of `per_step` over each rollout."""
        return np.add.reduceat(per_step, self.starts)

    def sums_to_go(self, per_step: StepArray) -> StepArray:
        """Return the sum of `per_step` from each step to the end of its rollout."""
        increments = np.array(per_step, float)
        # Subtracting the next rollout's total resets the reversed cumulative sum at each boundary and keeps it small.
        increments[self.lasts[:-1]] -= self.totals(increments)[1:]
        return np.cumsum(increments[::-1])[::-1]

    def sum_over_group(self, per_step: StepArray) -> StepArray:
        """Return the sum of `per_step` over each step's group at the same step index. An ended rollout adds 0."""
        max_lengths = self.lengths.reshape(-1, self.requests.group_size).max(axis=1)
        group_starts = np.repeat(np.cumsum(max_lengths) - max_lengths, self.requests.group_size)
        bin_indices = self.spread(group_starts) + self.step_numbers
        return np.bincount(bin_indices, per_step)[bin_indices]


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray, stride: int = 1) -> np.ndarray:
    """Concatenate `start + stride * arange(length)` for each pair of `starts` and `lengths`."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - stride * (ends - lengths), lengths) + np.arange(0, stride * ends[-1], stride)
