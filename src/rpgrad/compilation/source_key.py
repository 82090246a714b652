"""A key that identifies a program before it is traced, if the program contains no user code.

`fingerprint` identifies installed code by its name. That is not enough for a key that outlives the process.
"""

import dataclasses
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from rpgrad.fingerprint.files import get_module_file, is_user_file
from rpgrad.fingerprint.mutations import unwrap_descriptor

_TRACED_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "equinox", "optax", "gymnasium")
_KNOWN_PACKAGES = frozenset({"rpgrad", "builtins", "copyreg", *_TRACED_LIBRARIES})

# This is read on import, so that it describes the code that runs even if a file is edited later.
_SOURCE_FILE_VERSIONS = [
    (str(path), (status := path.stat()).st_size, status.st_mtime_ns)
    for path in sorted(Path(__file__).parent.parent.rglob("*.py"))
]


class _UserCodeError(Exception):
    """An object belongs to a package that is not in `_KNOWN_PACKAGES`."""


def compute_source_key(function: Callable[..., Any], *inputs: object) -> str | None:
    """Return a digest of all that determines the trace of `function` for `inputs`, or None if that is unknown."""
    pickler = _KeyPickler(file := io.BytesIO())
    try:
        pickler.dump((function, inputs))
        loaded_code = list(_describe_modules(pickler.module_names))
    except Exception:  # besides `_UserCodeError`, pickle raises various types for closures and native objects
        return None
    environment = _SOURCE_FILE_VERSIONS, _get_library_versions(), sorted(jax.config.values.items())
    return hashlib.sha256(file.getvalue() + repr((loaded_code, environment)).encode()).hexdigest()


class _KeyPickler(pickle.Pickler):
    """Serializes only objects of `_KNOWN_PACKAGES`, and collects the `module_names` of their classes and functions."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # without the memo, the bytes do not depend on which equal objects are identical
        self.module_names: set[str] = set()

    def reducer_override(self, value: Any, /) -> Any:
        module_name = str(getattr(value, "__module__", type(value).__module__))
        if module_name.partition(".")[0] not in _KNOWN_PACKAGES:
            raise _UserCodeError
        self.module_names.add(module_name)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # this omits its cached properties
            return type(value), tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return NotImplemented


def _describe_modules(module_names: set[str]) -> Iterator[object]:
    """Yield the loaded code and constants of rpgrad's `module_names` and their imports, which may have been patched."""
    pending_names, visited_names = sorted(module_names), set()
    while pending_names:
        module_name = pending_names.pop()
        if module_name in visited_names or not module_name.startswith("rpgrad."):
            continue
        visited_names.add(module_name)
        for name, value in list(vars(sys.modules[module_name]).items()):
            if isinstance(value, ModuleType):
                pending_names.append(value.__name__)
            elif (callable(value) or name.isupper()) and not name.startswith("__"):
                pending_names.append(owner_name := str(getattr(value, "__module__", "")))
                if isinstance(value, type) and owner_name == module_name:
                    yield _describe_class(value)
                yield name, _describe_value(value)


def _describe_class(cls: type) -> object:
    members = {name: unwrap_descriptor(member) for name, member in vars(cls).items() if name != "__new__"}
    return _describe_value({name: member for name, member in members.items() if callable(member) or name[0] != "_"})


def _describe_value(value: Any) -> object:
    match value:
        case bool() | int() | float() | str() | slice() | np.generic():
            return value
        case np.ndarray():
            return value.tolist()
        case tuple() | list():
            return list(map(_describe_value, value))
        case dict():
            return _describe_value(list(value.items()))
        case FunctionType() | type() if is_user_file(get_module_file(value.__module__.partition(".")[0])):
            raise _UserCodeError
        case FunctionType():
            return _describe_value((value.__code__, value.__defaults__))
        case CodeType():
            return value.co_code, value.co_names, _describe_value(value.co_consts)
    return getattr(value, "__qualname__", None), type(value).__name__


@functools.cache
def _get_library_versions() -> list[str]:
    return [sys.version, *map(metadata.version, _TRACED_LIBRARIES)]
