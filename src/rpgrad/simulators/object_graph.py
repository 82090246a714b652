"""Traverse the objects that are reachable from an env or a callable, to find its state and its random generators."""

import dis
import gc
import logging
import random
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from rpgrad.simulators.global_rng import is_global_generator

MAX_VISITED_OBJECTS = 5000
PRIMITIVE_TYPES = (int, float, complex, str, bytes, bytearray, np.generic, type(None))
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_JITTED_FUNCTION_TYPE = type(jax.jit(lambda: None))

RandomGenerator = np.random.BitGenerator | np.random.RandomState | random.Random  # no `type`: `isinstance` takes it

type Referents = Iterable[tuple[str, object]]
"""Objects, each with the suffix that its path has after the path of the object that refers to it."""


def iter_reachable(root: object, get_referents: Callable[[Any], Referents]) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of up to `MAX_VISITED_OBJECTS` objects, breadth first.

    Arrays and generators are leaves. Global generators and `SystemRandom` are omitted.
    """
    visited: dict[int, object] = {}  # holds the objects, so that no id is reused
    queue: deque[tuple[str, object]] = deque([("", root)])
    remaining_count = MAX_VISITED_OBJECTS
    while queue and remaining_count:
        path, item = queue.popleft()
        if not isinstance(item, PRIMITIVE_TYPES):
            if id(item) in visited or is_global_generator(item) or isinstance(item, random.SystemRandom):
                continue
            visited[id(item)] = item
            if not isinstance(item, np.ndarray | jax.Array | RandomGenerator):
                referents = islice(get_referents(item), MAX_VISITED_OBJECTS)
                queue.extend((path + suffix, referent) for suffix, referent in referents)
        remaining_count -= 1
        yield path, item


def get_referents(item: Any) -> Referents:
    """Return the attributes, elements, closures, defaults and globals of `item`, except those of installed code."""
    match item:
        case np.random.Generator():
            return [("", item.bit_generator)]
        case gym.Space():
            return [(".np_random", item._np_random), ("", getattr(item, "spaces", None))]
        case _ if type(item) is _JITTED_FUNCTION_TYPE:  # its other referents are JAX's caches, which calls change
            return [("", item.__wrapped__)]
        case types.FunctionType():
            cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            referents = [(f" {name}", cell) for name, cell in cells]
            referents += [("", value) for value in (item.__defaults__, item.__kwdefaults__, item.__dict__) if value]
            return referents + (_get_referenced_globals(item) if _is_user_module(item.__module__) else [])
        case type():
            user_classes = [base for base in item.__mro__ if _is_user_module(base.__module__)]
            return [
                (f" {base.__name__}.{name}", value)
                for base in user_classes
                for name, value in vars(base).items()
                if callable(value) or not name.startswith("__")
            ]
        case types.ModuleType() | types.CodeType() | types.FrameType() | logging.Logger() | threading.Thread():
            return []
        case dict():
            return _get_entries(item)
        case list() | tuple() | deque():
            return [(f"[{index}]", element) for index, element in enumerate(islice(item, MAX_VISITED_OBJECTS))]
    attributes = getattr(item, "__dict__", None)
    attributes = attributes if isinstance(attributes, dict) else {}
    # Reading `__dict__` materialises it, so that `gc.get_referents` returns the same objects in each traversal.
    others = [referent for referent in gc.get_referents(item) if referent is not attributes]
    suffixes = [""] if len(others) == 1 else [f"<{index}>" for index in range(len(others))]
    return [*((f".{name}", value) for name, value in list(attributes.items())), *zip(suffixes, others, strict=True)]


def is_jax_key(item: object) -> bool:
    return isinstance(item, jax.Array) and (
        jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key) or (item.dtype, item.shape) == ("uint32", (2,))
    )


def reseed_generator(generator: RandomGenerator, seed_sequence: np.random.SeedSequence) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed_sequence).state
    else:
        generator.seed(int(seed_sequence.generate_state(1)[0]))


def get_generator_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _get_entries(mapping: dict[Any, Any]) -> Referents:
    for index, (key, value) in enumerate(list(islice(mapping.items(), MAX_VISITED_OBJECTS))):
        if isinstance(key, PRIMITIVE_TYPES):
            yield f"[{key!r}]", value
        else:
            yield from ((f"<key {index}>", key), (f"<value {index}>", value))


def _get_referenced_globals(function: types.FunctionType) -> list[tuple[str, object]]:
    """Return the globals that the code of `function` loads, and the named attributes of user modules among them."""
    global_names, all_names = _get_names(function.__code__)
    referents = [(f" {name}", function.__globals__[name]) for name in global_names if name in function.__globals__]
    modules = [value for _, value in referents if isinstance(value, types.ModuleType)]
    return referents + [
        (f" {module.__name__}.{name}", vars(module)[name])
        for module in modules
        if _is_user_module(module.__name__)
        for name in all_names
        if name in vars(module)
    ]


@lru_cache(maxsize=4096)
def _get_names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Return the global names that `code` and its nested code objects load, and all their names."""
    global_names = [entry.argval for entry in dis.get_instructions(code) if entry.opname == "LOAD_GLOBAL"]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            nested_global_names, nested_names = _get_names(constant)
            global_names += nested_global_names
            all_names += nested_names
    return list(dict.fromkeys(global_names)), list(dict.fromkeys(all_names))


def _is_user_module(module_name: str | None) -> bool:
    if module_name in sys.builtin_module_names or str(module_name).partition(".")[0] == "rpgrad":
        return False
    module_path = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return not module_path.startswith(_LIBRARY_DIRECTORIES)
