"""Find the state that outlives a reset and only holds randomness, and the `Isolation` that redraws it.

That is a generator, a JAX key, a deck or a buffer of random numbers. Any other leftover state is left as it is, so
that the tests for dependence see it: resetting a cursor over data would repeat its first row in every rollout.
"""

import copy
import operator
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from rpgrad.simulators import env_state, object_graph
from rpgrad.simulators.validation.isolation import (
    Isolation,
    apply_isolation,
    run_burn_in,
    seed_keys,
    warm_up_instance,
)
from rpgrad.simulators.validation.probes import Probe, Prober
from rpgrad.simulators.validation.serial_dependence import has_drift, is_autocorrelated
from rpgrad.simulators.variables import find_variables, get_values, is_integer, is_sequence, override_values

_MAX_ROUND_COUNT = 5
_MAX_DECK_SIZE, _SHUFFLE_COUNT = 4096, 12
_MIN_BUFFER_SIZE, _SAMPLE_SIZE = 8, 1024
_MAX_INDEX_COUNT, _MAX_LENGTH_COUNT = 4, 3

type _BurnIn = tuple[Probe, ...]
type _Items = tuple[Hashable, ...]


class _Snapshot(NamedTuple):
    """A variable's value, the number of its remaining items if it has any, and a copy of what identifies its state."""

    value: Any
    length: int
    state: Any


class _Repair(NamedTuple):
    """`peer_names` are the arrays that an index in `values` may also address, and `redrawn_names` those it redraws."""

    values: Mapping[str, Any]
    burn_in: _BurnIn
    redrawn_names: frozenset[str] = frozenset()
    peer_names: frozenset[str] = frozenset()


def isolate_random_state(prober: Prober, probes: list[Probe]) -> Isolation:
    """Find the isolation that the first instance needs, which has just run `probes`, and apply it if there is one."""
    isolation = Isolation()
    for _ in range(_MAX_ROUND_COUNT):  # a buffer that is refilled by shuffling shows as a deck in the next round
        if (extended := _Search(prober, tuple(probes), isolation).extend_isolation()) is isolation:
            break
        apply_isolation(prober, isolation := extended)
        for probe in probes:
            prober.run_probe(probe)
    return isolation


class _Search:
    """One round of the search, in a pool that already applies `isolation`."""

    def __init__(self, prober: Prober, probes: tuple[Probe, ...], isolation: Isolation) -> None:
        self._prober, self._probes, self._isolation = prober, probes, isolation
        self._burn_ins = (probes[0].shorten(0),), (probes[0].shorten(1),), probes  # shortest first

    @property
    def _env(self) -> gym.Env:
        return self._prober.pool.instances[0].original

    def extend_isolation(self) -> Isolation:
        """Return the isolation, extended for the variables that differ after another run of the same episodes."""
        pool, isolation = self._prober.pool, self._isolation
        if not (earlier := self._take_snapshots()):
            return isolation
        earlier_generators = env_state.capture_generator_states(self._env)
        # The extra step keeps the index of a small buffer from returning to the same value.
        for probe in (self._probes[0].shorten(1), *self._probes):
            self._prober.run_probe(probe)
        pairs = {name: (earlier[name], later) for name, later in self._take_snapshots().items() if name in earlier}
        changed = {name: pair for name, pair in pairs.items() if pair[0][1:] != pair[1][1:]}
        seeded_paths = pool.instances[0].generators or {}
        has_unseeded_generator = any(
            path not in seeded_paths and earlier_generators.get((path, generator), state) != state
            for (path, generator), state in env_state.capture_generator_states(self._env).items()
        )
        if has_unseeded_generator and not isolation:  # the trials rely on seeded generators and keys
            return Isolation(warm_up=self._probes)
        if with_keys := self._add_advanced_keys(earlier):
            return with_keys
        # An array that the env indexes keeps its length, unlike a log.
        array_lengths = {
            name: later.length
            for name, (first, later) in pairs.items()
            if is_sequence(later.value) and _MIN_BUFFER_SIZE <= later.length == first.length
        }
        with pool.suspend_preparation():
            repairs = list(filter(None, self._iter_repairs(changed, array_lengths)))
        # An array that nothing redraws may be data, of which each rollout would then read only the first rows.
        redrawn_names = {name for repair in repairs for name in repair.redrawn_names}
        if not (repairs := [repair for repair in repairs if repair.peer_names <= redrawn_names]):
            return self._add_advanced_keys(earlier) or isolation  # a key that only a refill splits
        values = {name: value for repair in repairs for name, value in repair.values.items()}
        burn_in = max([isolation.burn_in, *(repair.burn_in for repair in repairs)], key=_count_calls)
        return replace(isolation, warm_up=self._probes, values={**isolation.values, **values}, burn_in=burn_in)

    def _add_advanced_keys(self, earlier: dict[str, _Snapshot]) -> Isolation | None:
        """Return the extended isolation, if a JAX key that it does not seed differs from `earlier`."""
        seeded_names = self._isolation.key_names
        key_names = tuple(
            name
            for name, value in get_values(self._env).items()
            if object_graph.is_jax_key(value) and name in earlier and name not in seeded_names
            if earlier[name].state != _copy_state(value)
        )
        return replace(self._isolation, warm_up=self._probes, key_names=seeded_names + key_names) if key_names else None

    def _iter_repairs(
        self, changed: dict[str, tuple[_Snapshot, _Snapshot]], array_lengths: dict[str, int]
    ) -> Iterator[_Repair | None]:
        index_names = [name for name, (_, later) in changed.items() if is_integer(later.value)][:_MAX_INDEX_COUNT]
        for name, (earlier, later) in changed.items():
            if name in self._isolation.values:
                continue
            if name in index_names:
                yield self._find_end_index(name, int(later.value), array_lengths)
            elif earlier.length != later.length:
                yield self._find_refill(name, later.value)
            elif isinstance(later.state, list) and Counter(earlier.state) == Counter(later.state):
                yield self._find_shuffle(name, copy.copy(later.value))

    def _find_shuffle(self, name: str, deck: Any) -> _Repair | None:
        """Return the repair of `deck` if some burn-in reorders most of it, in a way that depends on the seed."""
        initial_order = _sample_items(deck)
        chance_fraction = sum(count**2 for count in Counter(initial_order).values()) / len(initial_order) ** 2
        for burn_in in self._burn_ins:
            trials = (self._run_trial({name: deck}, burn_in, seed, [name]) for seed in range(_SHUFFLE_COUNT))
            orders = [trial.get(name, initial_order) for trial in trials]
            matches = [first == second for order in orders for first, second in zip(order, initial_order, strict=False)]
            if len(set(orders)) > 1 and np.mean(matches) < (1 + chance_fraction) / 2:
                return _Repair({name: deck}, burn_in)
        return None

    def _find_refill(self, name: str, buffer: Any) -> _Repair | None:
        """Return the repair of `buffer` if steps consume it, and the env refills it with random numbers once empty."""
        lengths = [
            _get_length(variable.value)
            for probe in self._probes
            for _ in self._prober.iter_rows(probe, 0)
            for variable in find_variables(self._env, [name]).values()
        ]
        if np.sign(np.diff(lengths)).sum() >= 0:  # a log or a queue
            return None
        values = {name: _create_empty_copy(buffer)}
        repairs = (_Repair(values, burn_in) for burn_in in self._burn_ins if self._is_redrawn(values, burn_in, [name]))
        return next(repairs, None)

    def _find_end_index(self, name: str, index: int, array_lengths: dict[str, int]) -> _Repair | None:
        """Return the repair of the integer `name` if at some value of it the env redraws arrays of one length."""
        lengths = sorted({length for length in array_lengths.values() if -1 <= index <= length}, reverse=True)
        for length, burn_in in product(lengths[:_MAX_LENGTH_COUNT], self._burn_ins):
            names = [key for key in array_lengths if array_lengths[key] == length]
            initial = self._run_trial({}, (), 0, names)
            control = self._run_trial({name: length // 2}, burn_in, 0, names)
            names = [key for key, items in control.items() if items == initial.get(key) and len(set(items)) > 1]
            for end_index in (length - 1, length, 0) if names else ():
                trial = self._run_trial({name: end_index}, burn_in, 0, names)
                changed_names = [key for key, items in trial.items() if items != control[key]]
                arrays = {key: copy.copy(array) for key, (array, _) in find_variables(self._env, changed_names).items()}
                if arrays and self._is_redrawn(arrays | {name: end_index}, burn_in, changed_names):
                    return _Repair({name: end_index}, burn_in, frozenset(changed_names), frozenset(names))
        return None

    def _is_redrawn(self, values: Mapping[str, Any], burn_in: _BurnIn, names: list[str]) -> bool:
        """Return whether, from `values`, `burn_in` fills each of `names` with independent draws from its seed."""
        first, other, repeated = (self._run_trial(values, burn_in, seed, names) for seed in (0, 1, 0))
        return first == repeated and all(
            name in first and first[name] != other.get(name) and _is_random_sample(first[name]) for name in names
        )

    def _run_trial(self, values: Mapping[str, Any], burn_in: _BurnIn, seed: int, names: list[str]) -> dict[str, _Items]:
        """Run `burn_in` from `values`. Return the first items of each sequence in `names`, unless the env raised."""
        env = warm_up_instance(self._prober, self._isolation.warm_up)
        seed_keys(env, self._isolation.key_names, seed)
        with override_values(env, {**self._isolation.values, **values}):
            run_burn_in(self._prober, burn_in, seed)
            variables = {} if self._prober.pool.instances[0].has_failed else find_variables(env, names)
            return {name: _sample_items(variable.value) for name, variable in variables.items()}

    def _take_snapshots(self) -> dict[str, _Snapshot]:
        values = get_values(self._env)
        return {name: _Snapshot(value, _get_length(value), _copy_state(value)) for name, value in values.items()}


def _count_calls(burn_in: _BurnIn) -> int:
    return sum(len(probe.actions) + 1 for probe in burn_in)


def _get_length(value: Any) -> int:
    return operator.length_hint(value) if is_sequence(value) or isinstance(value, Iterator) else 0


def _copy_state(value: Any) -> Any:
    """Return a comparable copy of an integer or a JAX key, or a list that identifies each item of a deck."""
    if object_graph.is_jax_key(value):
        return np.asarray(jax.random.key_data(value)).tobytes()
    if is_integer(value):
        return int(value)
    if not is_sequence(value) or len(value) > _MAX_DECK_SIZE:
        return None
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [row.tobytes() for row in value] if value.size <= _MAX_DECK_SIZE else None
    return [item if isinstance(item, int | float | str | np.number) else id(item) for item in value]


def _create_empty_copy(buffer: Any) -> Any:
    if isinstance(buffer, Iterator):
        return iter(())
    return deque(maxlen=buffer.maxlen) if isinstance(buffer, deque) else buffer[:0]


def _sample_items(value: Any) -> _Items:
    """Return a hashable copy of each of the first items of a sequence, or of an iterator of known length."""
    items = value if is_sequence(value) else copy.copy(value) if _get_length(value) else ()
    return tuple(map(_copy_item, islice(items, _SAMPLE_SIZE)))


def _copy_item(item: Any) -> Hashable:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        return tuple(item.flat[:_MIN_BUFFER_SIZE].tolist())
    return item if isinstance(item, int | float | np.number) else repr(getattr(item, "__dict__", item))


def _is_random_sample(items: _Items) -> bool:
    """Return whether `items` may be independent draws, which a simulated time series is not."""
    if len(items) < _MIN_BUFFER_SIZE // 2:
        return False
    rows = [item if isinstance(item, tuple) else (item,) for item in items if not isinstance(item, str)]
    series = np.array(list(zip(*rows, strict=False)), float, ndmin=2).T
    return not (has_drift(series) or is_autocorrelated(series))
