"""A transition table in coordinate (COO) format, with one entry for each outcome of an action."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from rpgrad.errors import InputError

_MAX_PAIR_COUNT = 200_000_000
_MAX_OUTCOME_COUNT = 100_000_000
_MAX_LISTED_COUNT = 20


@dataclass(frozen=True)
class Ids:
    """The user's names for the states and actions. Equality ignores them, so that they trigger no recompilation."""

    states: Sequence[Any] = field(compare=False, repr=False)
    actions: Sequence[Any] = field(compare=False, repr=False)

    def format_pair(self, state: int, action: int) -> str:
        return f"state {self.states[state]!r}, action {self.actions[action]!r}"

    def format_start(self, probabilities: Float[np.ndarray, " state"]) -> str:
        state_ids = [self.states[state] for state in np.flatnonzero(probabilities).tolist()]
        return f"state {state_ids[0]!r}" if len(state_ids) == 1 else f"one of the states {format_list(state_ids)}"

    def format_terminal(self, terminal: Bool[np.ndarray, " state"]) -> str:
        state_ids = [self.states[state] for state in np.flatnonzero(terminal).tolist()]
        return (
            f"Terminal states ({len(state_ids):,}): {format_list(state_ids)}" if state_ids else "No state is terminal"
        )


class Outcomes(NamedTuple):
    """Five parallel arrays: `action` in `state` leads to `successor` with `probability`, and yields `reward`.

    States and actions are zero-based. An action with no entry is forbidden, and a state with no entry is terminal.
    The probabilities of duplicate entries are summed, and their rewards are averaged with those weights.
    """

    state: Any
    action: Any
    successor: Any
    probability: Any
    reward: Any

    def select(self, mask: Bool[np.ndarray, " outcome"]) -> Outcomes:
        """Return the entries at which `mask` is true, without a copy if that is all of them."""
        return self if mask.all() else Outcomes(*(column[mask] for column in self))

    def to_arrays(self) -> Outcomes:
        """Validate the columns, and convert the indices to int64 arrays and the other two to float64 arrays."""
        check_table_size(1, 1, max(getattr(column, "size", 0) for column in self))  # before they are copied
        columns = [to_float_array(name, column) for name, column in zip(self._fields, self, strict=True)]
        if any(column.shape != (columns[0].size,) for column in columns) or not columns[0].size:
            raise InputError(
                "Outcomes must be five non-empty one-dimensional arrays of equal length, not arrays of the shapes "
                f"{[column.shape for column in columns]}."
            )
        for name, column in zip(self._fields[:3], columns[:3], strict=True):
            if not np.all((column >= 0) & (column < 2**31) & (column == np.floor(column))):
                raise InputError(f"Each {name} of the outcomes must be an integer from 0 to 2³¹ − 1.")
        states, actions, successors = (np.asarray(column, np.int64) for column in self[:3])
        return Outcomes(states, actions, successors, *columns[3:])

    def normalise(self, ids: Ids, tolerance: ArrayLike) -> Outcomes:
        """Validate the entries, drop those of probability 0, and scale each state-action pair to a sum of 1."""
        for is_invalid, template in (
            (~(self.probability >= 0), "has the probability {0}, which must be from 0 to 1"),
            (~np.isfinite(self.reward), "has the reward {1}, which must be finite"),
        ):
            for index in np.flatnonzero(is_invalid)[:1]:
                detail = template.format(self.probability[index], self.reward[index])
                raise InputError(f"An outcome of {ids.format_pair(self.state[index], self.action[index])} {detail}.")
        pair_indices = self.state * len(ids.actions) + self.action
        totals = np.bincount(pair_indices, self.probability)[pair_indices]
        for index in np.flatnonzero(np.abs(totals - 1) > tolerance)[:1]:
            pair_name = ids.format_pair(self.state[index], self.action[index])
            raise InputError(f"The probabilities of {pair_name} sum to {totals[index]:.8g}, not 1.")
        return self._replace(probability=self.probability / totals).select(self.probability > 0)

    def merge_duplicates(self, ids: Ids) -> Outcomes:
        """Sort the entries by (state, action, successor), and merge those with equal keys."""
        keys = (self.state * len(ids.actions) + self.action) * len(ids.states) + self.successor
        order = keys.argsort(kind="stable")
        group_starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        probabilities = np.add.reduceat(self.probability[order], group_starts)
        rewards = np.add.reduceat((self.probability * self.reward)[order], group_starts) / probabilities
        indices = order[group_starts]
        return Outcomes(self.state[indices], self.action[indices], self.successor[indices], probabilities, rewards)


def check_table_size(state_count: int, action_count: int, outcome_count: int = 0) -> None:
    if int(state_count) * int(action_count) > _MAX_PAIR_COUNT:
        raise InputError(
            f"{state_count:,} states × {action_count:,} actions exceeds the limit of {_MAX_PAIR_COUNT:,} pairs."
        )
    if outcome_count > _MAX_OUTCOME_COUNT:
        raise InputError(
            f"The table has at least {outcome_count:,} outcomes, including one for each action of a terminal state, "
            f"which exceeds the limit of {_MAX_OUTCOME_COUNT:,}."
        )


def format_list(values: Sequence[object]) -> str:
    """Join the first `values` with commas. repr() escapes any terminal control characters in them."""
    omitted_count = len(values) - _MAX_LISTED_COUNT
    return ", ".join(map(repr, values[:_MAX_LISTED_COUNT])) + f" and {omitted_count:,} more" * (omitted_count > 0)


def to_float_array(name: str, value: object) -> np.ndarray:
    """Convert `value` to a float64 array, or raise an `InputError` for the parameter `name`."""
    try:
        return np.asarray(value).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers.") from error
