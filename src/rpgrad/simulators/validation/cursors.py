"""Tell a cursor over data from a harmless counter, by advancing it.

Repeating a few episodes cannot: data may begin with equal values or vary only in a few rows, and each instance sees
only its beginning.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, product
from typing import Any, NamedTuple, Self

import gymnasium as gym

from rpgrad.simulators import env_state, global_rng
from rpgrad.simulators.validation.data_sets import find_extrema, has_rare_rows, spread_rare_rows
from rpgrad.simulators.validation.probes import Probe, Prober, Trace, find_mismatch
from rpgrad.simulators.validation.serial_dependence import has_drift
from rpgrad.simulators.variables import get_values, is_integer, is_number, is_sequence, override_values

_EPISODE_OFFSETS = (29, 101, 307, 701, 1709, 4999)  # primes, so that they differ modulo the period of the data
_DRIFT_OFFSETS, _DRIFT_SERIES_LENGTH = (307, 4999, 1_000_003), 48
_CONFIRMATION_COUNT = 8  # a rare random event does not recur this often
_EXTREMUM_DISTANCES = (0, 1, 4)  # the env may advance its cursor before it reads, and a row may matter only later

type _CreateValues = Callable[[], Mapping[str, Any]]
type _Advances = Iterator[tuple[_CreateValues, _CreateValues]]
"""Pairs of functions that return the current values of some variables, and values that they reach later."""


class _IteratorProxy:
    """Yields `items`, and then the items of `iterator`, whose other attributes it also has."""

    def __init__(self, iterator: Iterator[Any], items: Iterable[Any] = ()) -> None:
        self._iterator, self._items, self.is_consumed = iterator, deque(items), False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.is_consumed = True
        return self._items.popleft() if self._items else next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class Counters(NamedTuple):
    """The variables of an env that may be cursors, by name. For a sequence, that is its length."""

    numbers: dict[str, Any]
    lengths: dict[str, int]
    iterators: dict[str, Iterator[Any]]

    @classmethod
    def capture(cls, env: gym.Env) -> Self:
        entries = get_values(env).items()
        return cls(
            {name: value for name, value in entries if is_number(value)},
            {name: len(value) for name, value in entries if is_sequence(value)},
            {name: value for name, value in entries if isinstance(value, Iterator)},
        )

    def get_changes(self, earlier: Self) -> dict[str, float]:
        """Return the increase of each number that differs from its value in `earlier`."""
        changes = {name: float(value) - float(earlier.numbers.get(name, value)) for name, value in self.numbers.items()}
        return {name: change for name, change in changes.items() if change}

    def advance_numbers(self, strides: Mapping[str, float], episode_offset: int) -> dict[str, int | float]:
        values = {name: float(self.numbers[name]) + stride * episode_offset for name, stride in strides.items()}
        return {name: int(value) if is_integer(self.numbers[name]) else value for name, value in values.items()}


def find_cursors(prober: Prober, probes: list[Probe], traces: list[Trace], earlier: Counters) -> list[str]:
    """Return the names of variables of the first instance that advance, if advancing them further changes a trace.

    `earlier` was captured one run of `probes` ago.
    """

    def run_probe(probe: Probe, create_values: _CreateValues) -> Trace:
        with override_values(prober.pool.instances[0].original, create_values()):
            trace = prober.run_probe(probe)
        if prober.pool.instances[0].has_failed:  # the cursor may be out of range
            prober.pool.replace_instance(0)
        return trace

    def find_effective_advance(advances: _Advances, expected_traces: list[Trace]) -> list[str]:
        for create_current, create_advanced in advances:
            for probe, trace in zip(probes, expected_traces, strict=True):
                if all(
                    find_mismatch(trace, run_probe(probe, create_advanced)) is not None
                    and find_mismatch(trace, run_probe(probe, create_current)) is None
                    for _ in range(_CONFIRMATION_COUNT)
                ):
                    return list(create_advanced())
        return []

    if not any(earlier):
        return []
    env = prober.pool.instances[0].original
    current, values = Counters.capture(env), get_values(env)
    changes = current.get_changes(earlier)
    # A step counter advances far enough during sampling for the replays to test it.
    step_count = sum(len(probe.actions) for probe in probes)
    counters = {name: change for name, change in changes.items() if change != step_count or step_count == len(probes)}
    shrinking_names = [name for name, length in current.lengths.items() if length < earlier.lengths.get(name, 0)]
    iterator_names = [name for name, iterator in current.iterators.items() if earlier.iterators.get(name) is iterator]
    advances = chain(
        _iter_extremum_advances(env, {name: values[name] for name in changes if is_integer(values[name])}),
        _iter_offset_advances(current, counters, len(probes)),
        *(_iter_list_advances(name, values[name]) for name in shrinking_names),
        *(_iter_iterator_advances(prober, probes, name) for name in iterator_names),
    )
    if (names := find_effective_advance(advances, traces)) or not changes:
        return names
    # The index may be any function of the cursor, so spread the rare rows of the data over all of it.
    if not (spread_data := {name: spread_rare_rows(value) for name, value in values.items() if has_rare_rows(value)}):
        return []
    with override_values(prober.pool.instances[0].original, spread_data):
        spread_traces = [run_probe(probe, {name: values[name] for name in changes}.copy) for probe in probes]
        return find_effective_advance(_iter_offset_advances(current, changes, len(probes)), spread_traces)


def find_drifting_counters(prober: Prober, probe: Probe) -> list[str]:
    """Return the names of the counters of an env with unseeded noise, if advancing them shifts its outputs."""
    earlier = Counters.capture(prober.pool.instances[0].original)
    prober.run_probe(probe)
    current = Counters.capture(prober.pool.instances[0].original)
    if not (strides := current.get_changes(earlier)):
        return []

    def run_series(episode_offset: int) -> list[Trace]:
        with override_values(prober.pool.instances[0].original, current.advance_numbers(strides, episode_offset)):
            return [prober.run_probe(probe) for _ in range(_DRIFT_SERIES_LENGTH)]

    traces = run_series(0)
    is_drifting = any(has_drift(prober.stack_traces(traces + run_series(offset))) for offset in _DRIFT_OFFSETS)
    return list(strides) if is_drifting else []


def _iter_extremum_advances(env: gym.Env, indices: dict[str, int]) -> _Advances:
    if indices:
        data = [item for _, item in env_state.iter_state(env) if isinstance(item, tuple) or is_sequence(item)]
        for index, distance in product(find_extrema(data), _EXTREMUM_DISTANCES):
            yield indices.copy, dict.fromkeys(indices, max(index - distance, 0)).copy


def _iter_offset_advances(current: Counters, changes: dict[str, float], episode_count: int) -> _Advances:
    """`changes` are the increases of the variables in `episode_count` episodes."""
    strides = {name: change / episode_count for name, change in changes.items()}
    for episode_offset in _EPISODE_OFFSETS if strides else ():
        yield current.advance_numbers(strides, 0).copy, current.advance_numbers(strides, episode_offset).copy


def _iter_list_advances(name: str, sequence: Any) -> _Advances:
    """The env pops from `sequence`, at an unknown end."""
    current_values = {name: copy.copy(sequence)}
    for index in find_extrema([rows := list(sequence)]):
        advanced_rows = copy.copy(current_values[name])
        for row_index in range(len(rows)):
            advanced_rows[row_index] = rows[index]
        yield current_values.copy, {name: advanced_rows}.copy


def _iter_iterator_advances(prober: Prober, probes: list[Probe], name: str) -> _Advances:
    """Read ahead only if the env consumes the iterator, which may otherwise be a stream that blocks."""
    env = prober.pool.instances[0].original
    proxy = _IteratorProxy(iterator := get_values(env)[name])
    with override_values(env, {name: proxy}):
        for probe in probes:
            prober.run_probe(probe)
    generator_states = env_state.capture_generator_states(env)
    with global_rng.preserve_state() as has_drawn:
        items = list(islice(iterator, _EPISODE_OFFSETS[-1])) if proxy.is_consumed else []
        if has_drawn() or env_state.capture_generator_states(env) != generator_states:
            return  # its items depend on the seed, so only the replays in this instance can test it

    def create_values(start: int) -> dict[str, Any]:
        return {name: _IteratorProxy(iterator, items[start:] + items[:start])}

    for index in (*find_extrema([items]), *_EPISODE_OFFSETS[:-1], -1) if items else ():
        yield partial(create_values, 0), partial(create_values, index)
