"""The named parameters of a rule, and the mapping from the unit cube to the user's units."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from rpgrad.errors import InputError, check_choice
from rpgrad.sampling.callables import Rule
from rpgrad.type_aliases import ParameterVector

MAX_PARAMETERS = 30
_MAX_INITIAL_STD = 0.15  # as a fraction of the parameter's range
_MIN_INITIAL_STD = _MAX_INITIAL_STD / 100


@dataclass(frozen=True)
class ParameterSpace:
    """The search space of `tune`. The arrays are ordered like `names`."""

    names: tuple[str, ...]
    start: ParameterVector
    low: ParameterVector
    high: ParameterVector
    integer_names: frozenset[str]

    @classmethod
    def parse_ranges(cls, ranges: Any, whole: Any) -> Self:
        """Validate and parse the arguments `parameters` (here `ranges`) and `whole` of `tune`."""
        if not (isinstance(ranges, Mapping) and ranges and all(isinstance(name, str) for name in ranges)):
            raise InputError(f"parameters must map each name to (start, low, high), not {ranges!r}.")
        if len(ranges) > MAX_PARAMETERS:
            raise InputError(
                f"parameters must have at most {MAX_PARAMETERS} entries, not {len(ranges)}. For more, use train."
            )
        integer_names = whole if isinstance(whole, Collection) and not isinstance(whole, str) else (whole,)
        for name in integer_names:
            check_choice("parameter", name, ranges)
        start, low, high = np.array([_parse_range(name, ranges[name], name in integer_names) for name in ranges]).T
        return cls(tuple(ranges), start, low, high, frozenset(integer_names))

    def check_rule_signature(self, rule: Callable[..., Any]) -> None:
        """Raise `InputError` unless `rule` can be called with `names` as keyword arguments."""
        if not callable(rule):
            raise InputError(f"rule must be a function, a class or a Rule, not {rule!r}.")
        keywords = dict.fromkeys(self.names)
        try:
            if isinstance(rule, Rule):
                inspect.signature(rule.make).bind(**rule.parameters | keywords)
            else:
                inspect.signature(rule).bind(None, **keywords)
        except TypeError as error:
            call = "make(**parameters)" if isinstance(rule, Rule) else "rule(observation, **parameters)"
            raise InputError(f"rule cannot be called as {call} with {list(self.names)}: {error}") from error

    @property
    def initial_point(self) -> ParameterVector:
        """`start` in unit-cube coordinates."""
        return (self.start - self.low) / (self.high - self.low)

    @property
    def initial_stds(self) -> ParameterVector:
        """The initial standard deviations in unit-cube coordinates: |start| / 2, clipped to a fraction of the range.

        A nonzero `start` that is small relative to its range is the better indication of the parameter's scale.
        """
        widths, is_integer = self.high - self.low, np.isin(self.names, list(self.integer_names))
        stds = np.where(self.start == 0, _MAX_INITIAL_STD, np.abs(self.start) / (2 * widths))
        return np.maximum(np.clip(stds, _MIN_INITIAL_STD, _MAX_INITIAL_STD), is_integer * 0.5 / widths)

    def decode_points(self, points: Float[np.ndarray, "*batch parameter"]) -> dict[str, np.ndarray]:
        """Return each parameter's values, in the user's units, at the unit-cube `points`."""
        columns = np.moveaxis(np.clip(self.low + points * (self.high - self.low), self.low, self.high), -1, 0)
        return {
            name: np.rint(column).astype(int) if name in self.integer_names else column
            for name, column in zip(self.names, columns, strict=True)
        }

    def decode_point(self, point: ParameterVector) -> dict[str, float]:
        """Return `decode_points` of a single `point`, as Python scalars."""
        return {name: value.item() for name, value in self.decode_points(point).items()}

    def get_start_values(self) -> dict[str, float]:
        """Return `start` by name. Decoding `origin` could change the last bit, which matters to a threshold."""
        return {
            name: int(value) if name in self.integer_names else value
            for name, value in zip(self.names, self.start.tolist(), strict=True)
        }


def _parse_range(name: str, triple: object, is_integer: bool) -> list[float]:
    """Validate `triple` and return it as [start, low, high]."""
    entries: list[Any] = list(triple) if isinstance(triple, list | tuple | np.ndarray) else []
    if len(entries) != 3 or not all(isinstance(entry, numbers.Real) and math.isfinite(entry) for entry in entries):
        raise InputError(f"parameters[{name!r}] must be three finite numbers (start, low, high), not {triple!r}.")
    start, low, high = map(float, entries)
    if not (low <= start <= high and low < high):
        raise InputError(
            f"parameters[{name!r}] must be (start, low, high) with low <= start <= high and low < high, not {triple!r}."
        )
    if is_integer and not all(entry.is_integer() for entry in (start, low, high)):
        raise InputError(f"{name!r} is listed in whole, so parameters[{name!r}] must be integers, not {triple!r}.")
    return [start, low, high]
