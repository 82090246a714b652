"""The assignable variables that are reachable from an instance of a Gymnasium env, by name."""

import copy
import logging
import math
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from rpgrad.simulators import env_state
from rpgrad.simulators.host import iter_wrappers
from rpgrad.simulators.object_graph import PRIMITIVE_TYPES

_MAX_NAMESPACE_SIZE = 256  # a larger dict is data


class Variable(NamedTuple):
    """The `value` that a variable had when it was found, and the function that assigns it."""

    value: Any
    set_value: Callable[[Any], None]


def iter_variables(env: gym.Env) -> Iterator[tuple[str, Variable]]:
    """Yield each attribute, dict entry, closure variable and global, except those of Gymnasium's own classes."""
    if all(map(_is_gymnasium_object, (*iter_wrappers(env), env.unwrapped))):
        return
    seen_keys = set()
    for path, item in env_state.iter_state(env):
        for owner, key, suffix, variable in (
            () if isinstance(item, PRIMITIVE_TYPES) or _is_gymnasium_object(item) else _iter_members(item)
        ):
            if (id(owner), key) not in seen_keys:
                seen_keys.add((id(owner), key))
                yield path + suffix, variable


def get_values(env: gym.Env) -> dict[str, Any]:
    return {name: variable.value for name, variable in iter_variables(env)}


def find_variables(env: gym.Env, names: Collection[str]) -> dict[str, Variable]:
    """Return those of the variables `names` that exist. The traversal ends as soon as it has found them all."""
    return dict(islice((entry for entry in iter_variables(env) if entry[0] in names), len(names)))


def assign_values(env: gym.Env, values: Mapping[str, Any]) -> None:
    for name, variable in find_variables(env, values).items():
        _assign_copy(variable, values[name])


@contextmanager
def override_values(env: gym.Env, values: Mapping[str, Any]) -> Generator[None]:
    """Assign `values`, and undo that on exit. An integer keeps its increase meanwhile, so a counter stays correct."""
    variables = find_variables(env, values)
    # Two variables may refer to one sequence, so all are copied before any is filled.
    originals = {name: copy.copy(value) if is_sequence(value) else value for name, (value, _) in variables.items()}
    for name, variable in variables.items():
        _assign_copy(variable, values[name])
    try:
        yield
    finally:
        for name, variable in find_variables(env, originals).items():
            if is_integer(variable.value) and is_integer(originals[name]):
                originals[name] += max(int(variable.value) - int(values[name]), 0)
            _assign_copy(variable, originals[name])


@contextmanager
def checkpoint_numbers(env: gym.Env) -> Generator[Callable[[], None]]:
    """Yield a function that gives the numeric variables of `env` their current values again.

    On exit each integer is increased by what it was rewound, so that a counter stays correct.
    """
    values = {
        name: value
        for name, value in get_values(env).items()
        if isinstance(value, int | float | np.number | np.ndarray)
    }
    rewound_amounts: Counter[str] = Counter()

    def rewind() -> None:
        for name, (current, set_value) in find_variables(env, values).items():
            if current is not values[name]:
                rewound_amounts[name] += current - values[name] if type(current) is type(values[name]) is int else 0
                set_value(values[name])

    try:
        yield rewind
    finally:
        for name, (current, set_value) in find_variables(env, rewound_amounts).items():
            if rewound_amounts[name]:
                set_value(current + rewound_amounts[name])


def is_integer(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def is_number(value: object) -> bool:
    """Return whether `value` is an integer or a float that converts to a finite float."""
    if type(value) is int:
        return value.bit_length() < sys.float_info.max_exp
    return isinstance(value, float | np.floating | np.integer) and math.isfinite(value)


def is_sequence(value: object) -> bool:
    """Return whether `value` is a mutable sequence."""
    return isinstance(value, list | deque) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _assign_copy(variable: Variable, value: Any) -> None:
    """A sequence of unchanged length is filled in place, since other variables may refer to it."""
    current = variable.value
    if isinstance(current, np.ndarray) and current.flags.writeable and current.shape == np.shape(value):
        current[...] = value
    elif isinstance(current, list | deque) and is_sequence(value) and len(current) == len(value):
        current.clear()
        current.extend(value)
    else:
        variable.set_value(copy.copy(value) if is_sequence(value) else value)


def _is_gymnasium_object(item: object) -> bool:
    return str(type(item).__module__).startswith("gymnasium.")


def _iter_members(item: Any) -> Iterator[tuple[object, Any, str, Variable]]:
    """Yield the owner, the key and the suffix of the name of each variable of `item`, and the variable."""
    if isinstance(item, type):
        for base in item.__mro__:
            for key, value in list(vars(base).items()):
                if not key.startswith("__") and not isinstance(value, FunctionType):
                    yield base, key, f" {base.__name__}.{key}", Variable(value, partial(setattr, base, key))
    elif isinstance(item, FunctionType):
        yield from _iter_entries(item.__globals__, item.__code__.co_names, " {}")
    elif isinstance(item, CellType):
        if item != CellType():  # an empty cell has no contents
            yield item, None, "", Variable(item.cell_contents, partial(setattr, item, "cell_contents"))
    elif isinstance(item, dict):
        if len(item) <= _MAX_NAMESPACE_SIZE:
            yield from _iter_entries(item, list(item), "[{!r}]")
    elif not isinstance(item, ModuleType | logging.Logger | threading.Thread | jax.Array):
        namespace = getattr(item, "__dict__", None)
        if isinstance(namespace, dict):
            yield from _iter_entries(namespace, list(namespace), ".{}")
        for key in getattr(type(item), "__slots__", ()):
            if isinstance(getattr(type(item), key, None), MemberDescriptorType) and hasattr(item, key):
                yield item, key, f".{key}", Variable(getattr(item, key), partial(object.__setattr__, item, key))


def _iter_entries(
    namespace: dict[Any, Any], keys: Collection[Any], suffix_format: str
) -> Iterator[tuple[object, Any, str, Variable]]:
    for key in keys:
        if key in namespace:
            variable = Variable(namespace[key], partial(namespace.__setitem__, key))
            yield namespace, key, suffix_format.format(key), variable
