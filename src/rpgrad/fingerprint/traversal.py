"""The digests of all the code and data that an object refers to, as named components."""

import copyreg
import enum
import hashlib
import io
import itertools
import logging
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np
from gymnasium.envs import registration

from rpgrad.fingerprint import files, redaction
from rpgrad.fingerprint.bytecode import Access, CodeSummary, summarise_code
from rpgrad.fingerprint.files import compute_text_digest
from rpgrad.fingerprint.mutations import (
    MISSING,
    Slot,
    find_modified_slots,
    get_attributes,
    get_member,
    get_slot,
    get_variable,
    unwrap_descriptor,
)

type Components = dict[str, str | None]
"""The digest of each function, variable, attribute and file. It is None for one that cannot be inspected."""

STATE = "state"
"""In place of the digest of a value that changes while the code runs."""
INDIRECT_PREFIX = "~"
"""It marks a digest whose change may have no effect: of an installed module, an environment variable or a directory."""

_MAX_OBJECT_COUNT = 1_000_000
_MAX_SPLIT_DEPTH, _MAX_SPLIT_KEY_COUNT = 6, 64
_JITTED_FUNCTION_TYPE = type(jax.jit(lambda: None))
_NUMBER_TYPES = frozenset({int, float, complex, bool, type(None)})
_RNG_TYPES = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# These hold nothing that defines a problem.
_IGNORED_TYPES = (
    logging.Logger, logging.Handler, io.IOBase, itertools.count, threading.Lock, type(threading.RLock()),
    threading.Thread, weakref.ref, weakref.WeakSet, types.MemberDescriptorType, types.GetSetDescriptorType,
)  # fmt: skip
_IGNORED_ATTRIBUTES = ("_np_random", "_cached_spec", "_abc_impl", "__annotate_func__")
_REFLECTION_BUILTINS = ("eval", "exec", "globals", "__import__")
_DIRECTORY_VARIABLE = re.compile(r"(dir|directory|folder|path|root)$", re.IGNORECASE)
_PATH_FUNCTIONS = frozenset({"Path", "path", "glob", "listdir", "scandir"})
_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.\w{1,8}")


@dataclass(frozen=True)
class TraversalOptions:
    """The default options give digests that are valid within this process only.

    Attributes:
        is_stored: whether the digests are written to disk. They then cover no secret and no absolute path.
        is_argument: whether the object is an argument of an env. Any string in it may then name a file or directory,
            and the state of a random generator counts.
        working_directory: the directory from which relative paths start.
    """

    is_stored: bool = False
    is_argument: bool = False
    working_directory: Path = field(default_factory=Path)


def compute_components(value: object, name: str, options: TraversalOptions) -> tuple[Components, dict[str, Path]]:
    """Return the components of `value`, which is called `name`, and the path of each that is a data file."""
    traversal = _Traversal(options, set())
    traversal.record(name, value)
    if modified_slots := find_modified_slots(traversal.user_functions, traversal.owners):
        traversal = _Traversal(options, modified_slots)
        traversal.record(name, value)
    return traversal.components, traversal.file_paths


class CacheKey(NamedTuple):
    """`digest` covers what can be inspected. If anything cannot, `token` is an object that equals no other."""

    digest: str
    token: object = None


def compute_cache_key(value: object) -> CacheKey:
    """Return a key, valid within this process, that changes with any code or data that `value` refers to."""
    components, _ = compute_components(value, "value", TraversalOptions())
    return CacheKey(compute_text_digest(repr(components)), object() if None in components.values() else None)


class _Traversal:
    """One pass over an object. Installed code is identified by its name, and the user's by its bytecode."""

    def __init__(self, options: TraversalOptions, modified_slots: set[Slot]) -> None:
        self.components: Components = {}
        self.file_paths: dict[str, Path] = {}
        self.user_functions: list[types.FunctionType] = []
        self.owners: list[object] = []
        self._options, self._modified_slots = options, modified_slots
        self._digests: dict[int, tuple[object, str]] = {}  # it holds the objects, so that no id is reused
        self._visited: set[Hashable] = set()

    def record(self, name: str, value: object, slot: Slot | None = None, depth: int = 0) -> None:
        """Add `value` as the component `name`. A small dict or an object gets a component for each member."""
        if slot in self._modified_slots or (id(value), None) in self._modified_slots:
            self._add_component(name, STATE)
            return
        if slot and self._is_secret(slot[1], value):
            return
        try:
            if (parts := self._split(value)) is None or depth >= _MAX_SPLIT_DEPTH or id(value) in self._digests:
                self._add_component(name, compute_text_digest(self._describe(value, name)))
                return
            header, members = parts
            self._digests[id(value)] = value, "cycle"
            self._add_component(name, compute_text_digest(self._describe(header, name)))
            for key, member in members.items():
                self.record(f"{name}.{key}", member, get_slot(value, key), depth + 1)
            del self._digests[id(value)]
        except Exception:  # the user's objects may raise anything when inspected
            self._digests.pop(id(value), None)
            self._add_component(name, None)

    def _add_component(self, name: str, digest: str | None) -> None:
        if self._options.is_stored:
            name = redaction.redact_text(name)
        previous = self.components.setdefault(name, digest)
        if previous != digest:  # two variables have the same name
            self.components[name] = previous and digest and compute_text_digest(previous + digest)

    def _is_secret(self, name: object, value: object) -> bool:
        return self._options.is_stored and redaction.is_secret(name, value)

    def _is_first_visit(self, key: Hashable) -> bool:
        is_first = key not in self._visited
        self._visited.add(key)
        return is_first

    def _split(self, value: Any) -> tuple[object, dict[Any, Any]] | None:
        """Return the named members of a small dict or an object, and the rest of it. Return None for other values."""
        if type(value) is dict:
            is_small = len(value) <= _MAX_SPLIT_KEY_COUNT and all(type(key) is str for key in value)
            keys = [key for key in value if get_slot(value, key) not in self._modified_slots] if is_small else None
            return None if keys is None else (keys, value)
        return None if self._is_atomic(value) else self._split_object(value)

    def _is_atomic(self, value: object) -> bool:
        """Return whether `_describe_atomic` handles `value`."""
        atomic_types = (str, bytes, PurePath, list, tuple, dict, set, frozenset, enum.Enum, type, types.ModuleType)
        return (
            type(value) in _NUMBER_TYPES
            or isinstance(value, (*atomic_types, types.FunctionType, types.MethodType, Iterator, *_IGNORED_TYPES))
            or (isinstance(value, _RNG_TYPES) and not self._options.is_argument)
            or hasattr(type(value), "__array__")
            or (callable(value) and (_is_library_callable(value) or _get_wrapped(value) is not None))
        )

    def _split_object(self, value: Any) -> tuple[object, dict[Any, Any]]:
        cls = type(value)
        if isinstance(value, gym.Env | gym.Space) or hasattr(cls, "__dataclass_fields__"):
            header, state = cls, object.__getstate__(value)
        else:  # as pickle does, which raises for an object whose state is in native code
            reduced = copyreg.dispatch_table.get(cls, lambda value: value.__reduce_ex__(4))(value)
            if isinstance(reduced, str):
                return (reduced, getattr(value, "__self__", None)), {}
            function, arguments, state, *iterators = *reduced, None
            header = function, arguments, [list(iterator or ()) for iterator in iterators[:2]]
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # with __slots__
            state = (state[0] or {}) | state[1]
        if not isinstance(state, dict):
            return (header, state), {}
        self.owners.append(value)
        return header, {key: state[key] for key in sorted(state, key=str) if not _is_derived_attribute(cls, key)}

    def _describe(self, value: Any, name: str) -> str:
        """Return text that identifies `value`. The code and files that it refers to are recorded as components."""
        if type(value) in _NUMBER_TYPES:
            return repr(value)
        if type(value) is str or isinstance(value, PurePath):
            return self._describe_text(str(value), name, is_path=type(value) is not str)
        if (id(value), None) in self._modified_slots:
            return STATE
        if id(value) not in self._digests:
            if len(self._digests) > _MAX_OBJECT_COUNT:
                raise OverflowError(f"{name} refers to more than {_MAX_OBJECT_COUNT:,} objects.")
            self._digests[id(value)] = value, "cycle"
            try:
                if self._is_atomic(value):
                    text = self._describe_atomic(value, name)
                else:
                    header, members = self._split_object(value)
                    text = self._describe(header, name) + self._describe_members(value, members, name)
            except Exception:
                del self._digests[id(value)]
                raise
            self._digests[id(value)] = value, compute_text_digest(text)
        return self._digests[id(value)][1]

    def _describe_members(self, owner: object, members: dict[Any, Any], name: str) -> str:
        return repr([
            (self._describe(key, name), None if self._is_secret(key, member) else self._describe(member, name))
            for key, member in members.items()
            if (id(owner), key) not in self._modified_slots
        ])  # fmt: skip

    def _describe_atomic(self, value: Any, name: str) -> str:
        match value:
            case enum.Enum():
                return self._describe((type(value), value.name, value.value), name)
            case np.generic():
                return self._describe(value.item(), name)
            case str():
                return self._describe(str.__str__(value), name)
            case bytes():
                return self._describe(value.decode("latin-1"), name) + "b"
            case list() | tuple() | dict() | set() | frozenset():
                return self._describe(type(value), name) + self._describe_container(value, name)
            case type():
                return self._describe_class(value)
            case types.ModuleType():
                return self._describe_module(value)
            case types.FunctionType():
                return self._describe_function(value)
            case types.MethodType():
                self.record(f"{name}.__self__", value.__self__)
                return self._describe(value.__func__, name)
            case io.StringIO() | io.BytesIO() if self._options.is_argument:
                return self._describe(value.getvalue(), name)
            case io.IOBase() if self._options.is_argument and getattr(value, "mode", None) in ("r", "rb"):
                return self._describe(getattr(value, "name", None), name)
            case _ if isinstance(value, (*_IGNORED_TYPES, *_RNG_TYPES)):
                return type(value).__name__
            case Iterator():
                raise TypeError(f"The remaining items of the iterator {name} cannot be read.")
            case _ if hasattr(type(value), "__array__"):
                return self._describe_array(value, name)
            case _ if _is_library_callable(value):
                return self._describe_library_name(value.__module__, value.__name__)
        return type(value).__name__ + self._describe(_get_wrapped(value), name)

    def _describe_container(self, value: Any, name: str) -> str:
        if isinstance(value, defaultdict):
            return self._describe(value.default_factory, name) + self._describe_members(value, value, name)
        if isinstance(value, dict):
            return self._describe_members(value, value, name)
        if isinstance(value, set | frozenset):
            return repr(sorted(self._describe(item, name) for item in value))
        if _NUMBER_TYPES.issuperset(map(type, value)):
            return repr(list(value))
        items = (
            zip(value._fields, value, strict=True) if hasattr(value, "_fields") else redaction.iter_named_items(value)
        )
        return repr([None if self._is_secret(key, item) else self._describe(item, name) for key, item in items])

    def _describe_array(self, value: Any, name: str) -> str:
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        if array.dtype.hasobject:
            content = self._describe(array.tolist(), name)
        else:
            content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).hexdigest()
        labels = [np.asarray(axis) for axis in getattr(value, "axes", ())]  # of a data frame
        if isinstance(value, np.ma.MaskedArray):
            labels.append(np.ma.getmaskarray(value))
        return repr((array.dtype, array.shape, content, self._describe(labels, name)))

    def _describe_text(self, text: str, name: str, is_path: bool) -> str:
        self._record_registered_env(text)
        if url_path := files.parse_file_url(text):
            return repr(text.partition(":")[0]) + self._describe_text(url_path, name, is_path=False)
        is_absolute = os.path.isabs(text)  # noqa: PTH117 (most strings are not paths)
        may_be_directory = is_path or is_absolute or self._options.is_argument
        directory_name = f"{name} (the directory that it names)"
        if self._options.is_argument or _DIRECTORY_VARIABLE.search(name):
            is_pattern = "*" in text or "{" in text
            if is_pattern or not may_be_directory or files.is_project_directory(self._options.working_directory / text):
                prefix = re.split(r"[*{]", text)[0].rpartition("/")[0] if is_pattern else text
                self._record_possible_directory(directory_name, self._options.working_directory, prefix)
        if text and "\0" not in text and (may_be_directory or _FILE_NAME.fullmatch(text)):
            path = self._options.working_directory / os.path.expanduser(text)  # noqa: PTH111 (it never raises)
            if may_be_directory and files.is_project_directory(path):
                return "project directory" if is_absolute else repr(text)
            self._record_file(f"{name} (the file or directory that it names)", path, may_be_directory)
            if is_absolute and self._options.is_stored and os.path.isdir(path.parent):  # noqa: PTH112
                text = path.name
        return repr(redaction.redact_text(text) if self._options.is_stored else text)

    def _record_registered_env(self, text: str) -> None:
        """Record the user's env that `text` is the Gymnasium id of, if any, since `gymnasium.make` may receive it."""
        if (spec := gym.registry.get(text.rpartition(":")[2])) and self._is_first_visit(("id", spec.id)):
            entry_point = spec.entry_point
            if isinstance(entry_point, str):
                module_name = entry_point.partition(":")[0]
                if module_name != "__main__" and not files.find_user_source(module_name):
                    return
                entry_point = registration.load_env_creator(entry_point)
            self.record(spec.id, (entry_point, spec.kwargs, spec.max_episode_steps))

    def _record_file(self, name: str, path: Path, may_be_directory: bool = False, prefix: str = "") -> None:
        if os.path.isfile(path) or (may_be_directory and os.path.isdir(path)):  # noqa: PTH112, PTH113
            path, name = path.resolve(), redaction.redact_text(name)
            while self.file_paths.setdefault(name, path) != path:  # another file has the same name
                name += "'"
            digest = files.compute_path_digest(path)
            self.components[name] = digest and prefix + digest

    def _record_possible_directory(self, name: str, base_directory: Path, text: str) -> None:
        """Record the directory `text`, in which the code may read any file, unless it contains the project."""
        path = base_directory / os.path.expanduser(text)  # noqa: PTH111
        if not os.path.isdir(path) or len((path := path.resolve()).parts) <= 2:  # noqa: PTH112 (such as /tmp or /proc)
            return
        if not any(
            parent.resolve().is_relative_to(path) for parent in (base_directory, self._options.working_directory)
        ):
            self._record_file(name, path, may_be_directory=True, prefix=INDIRECT_PREFIX)

    def _describe_library_name(self, module_name: str, name: str) -> str:
        filename = files.get_module_file(module_name)
        if self._options.is_stored and files.is_package_file(filename) and self._is_first_visit(filename):
            digest = files.compute_path_digest(Path(filename))
            self._add_component(f"the installed module {module_name}", digest and INDIRECT_PREFIX + digest)
        return f"{str(module_name).partition('.')[0]}:{name}"

    def _describe_class(self, cls: type) -> str:
        if not files.is_user_file(files.get_module_file(cls.__module__)):
            return self._describe_library_name(cls.__module__, cls.__qualname__)
        self.owners.append(cls)
        names = []
        for key, member in sorted(vars(cls).items()):
            if isinstance(member, property) and member.fset:
                self.record(f"{cls.__name__}.{key}.setter", member.fset)
            member = unwrap_descriptor(member)
            is_internal = key.startswith("_") and key.endswith("_") and not isinstance(member, types.FunctionType)
            if not is_internal and key not in _IGNORED_ATTRIBUTES and not isinstance(member, _IGNORED_TYPES):
                self.record(f"{cls.__name__}.{key}", member, get_slot(cls, key))
                names += [key] * (get_slot(cls, key) not in self._modified_slots)
        return repr((cls.__name__, names, self._describe(cls.__bases__, cls.__name__)))

    def _describe_module(self, module: types.ModuleType) -> str:
        if not _is_user_module(module):
            return self._describe_library_name(module.__name__, module.__name__)
        for key, member in sorted(vars(module).items()):
            if not key.startswith("__"):
                self.record(f"{module.__name__}.{key}", member, get_slot(module, key))
        return module.__name__

    def _describe_function(self, function: types.FunctionType) -> str:
        code, name = function.__code__, function.__qualname__.replace("<locals>.", "")
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        module_name = function.__globals__.get("__name__", "")
        is_unpickled = code.co_filename == "<dynamic-code>"  # cloudpickle removes the file name
        if not files.is_user_file(files.get_module_file(module_name) if is_unpickled else code.co_filename):
            for variable in code.co_freevars:  # such as the step size of an Optax optimiser
                self._record_access(function, Access(variable, is_global=False), name)
            text = self._describe_library_name(module_name, code.co_qualname)
            return text + (self._describe_members(function, defaults, name) if "<locals>" in code.co_qualname else "")
        self.user_functions.append(function)
        summary = summarise_code(code)
        for key, default in defaults.items():
            self.record(f"{name}.{key}", default, get_slot(defaults, key))
        for access in summary.accesses:
            self._record_access(function, access, name)
        for key, attribute in vars(function).items():
            self.record(f"{name}.{key}", attribute, get_slot(function, key))
        self._record_external_inputs(summary, Path(code.co_filename).parent, function.__globals__.get("__package__"))
        return summary.digest + repr(sorted(defaults))

    def _record_access(self, function: types.FunctionType, access: Access, function_name: str) -> None:
        """Record the value that `access` reads. Of a module, a dict or an object, that is only the selected member."""
        namespace, value = get_variable(function, access)
        if value is MISSING and access.is_global and access.variable in _REFLECTION_BUILTINS:
            self._add_component(f"the call of {access.variable} in {function_name}", None)
        if namespace is None or (access.is_global and access.variable.endswith("__")):
            return
        name = access.variable if access.is_global else f"{function_name}.{access.variable}"
        slot: Slot = id(namespace), access.variable
        for member in access.members:
            is_state = slot in self._modified_slots or (id(value), None) in self._modified_slots
            if is_state or self._is_secret(slot[1], value):
                break
            if isinstance(value, type):
                if not _is_class_constant(value, member.key):
                    break
                self.owners.append(value)
            if isinstance(value, types.ModuleType) and not _is_user_module(value):
                break
            if (member_value := get_member(value, member)) is MISSING:
                break
            name, slot, value = f"{name}.{member.key}", get_slot(value, member.key), member_value
        if value is not MISSING and self._is_first_visit((name, slot)):
            self.record(name, value, slot)

    def _record_external_inputs(self, summary: CodeSummary, directory: Path, package: str | None) -> None:
        """Record the files and environment variables that the code's strings name, and the modules that it imports."""
        reads_environment = not summary.names.isdisjoint(("environ", "getenv"))
        for base_directory in (self._options.working_directory, directory):
            self._record_named_files(summary, base_directory)
        for text in summary.strings:
            self._record_registered_env(text)
            if reads_environment and re.fullmatch(r"[A-Z][A-Z\d_]+", text) and not self._is_secret(text, text):
                digest = compute_text_digest(self._describe(os.environ.get(text), text))
                self._add_component(f"the environment variable {text}", INDIRECT_PREFIX + digest)
        for relative_name in summary.imported_modules:
            with suppress(ImportError):
                self._record_imported_module(resolve_name(relative_name, package))

    def _record_named_files(self, summary: CodeSummary, base_directory: Path) -> None:
        """Record the files that the code's strings name, alone or joined, as in `Path("data") / "prices.csv"`."""
        file_names = [files.parse_file_url(text) or text for text in summary.strings if _FILE_NAME.fullmatch(text)]
        builds_paths = not summary.names.isdisjoint(_PATH_FUNCTIONS)
        directories = [base_directory]
        if file_names or builds_paths:
            directories = files.find_joined_directories(base_directory, summary.strings)
        paths = [parent / os.path.expanduser(name) for parent in directories for name in file_names]  # noqa: PTH111
        paths = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113
        for path in paths:
            self._record_file(f"the file {path.name}", path)
        # The rest of such a path is known only at run time, as in f"data/{site}.csv".
        prefixes = [text.partition("*")[0].rpartition("/")[0] for text in summary.strings if text not in file_names]
        prefixes += [text.partition("*")[0].rpartition("/")[0] for text in file_names if "*" in text]
        if builds_paths:
            known_directories = {parent for path in (*paths, *directories) for parent in path.parents}
            prefixes += [str(path.absolute()) for path in directories if path not in known_directories]
        for prefix in filter(None, prefixes):
            self._record_possible_directory(f"the directory {PurePath(prefix).name}", base_directory, prefix)

    def _record_imported_module(self, module_name: str) -> None:
        """Record the code of a module that a function imports when it is called, which may not have happened yet."""
        if module_name in sys.modules and not _is_user_module(sys.modules[module_name]):
            return
        if self._is_first_visit(("module", module_name)) and (path := files.find_user_source(module_name)):
            summary = summarise_code(compile(path.read_bytes(), path, "exec"))
            self._add_component(f"the module {module_name}", compute_text_digest(summary.digest))
            package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
            self._record_external_inputs(summary, path.parent, package)
            if not self._options.is_stored and module_name in sys.modules:
                self._describe(sys.modules[module_name], module_name)


def _get_wrapped(value: Any) -> object:
    """Return the function inside a wrapper such as `functools.cache` or `jax.jit`, or None for any other `value`."""
    if type(value) is _JITTED_FUNCTION_TYPE:  # it has no `__wrapped__` once it is unpickled
        return value.__getstate__()["fun"]
    return get_attributes(value).get("__wrapped__")


def _is_user_module(module: types.ModuleType) -> bool:
    return files.is_user_file(vars(module).get("__file__") or files.get_module_file(module.__name__))


def _is_class_constant(cls: type, key: str) -> bool:
    """Return whether `key` is plain data that the user's class `cls` defines, so that it depends on no other member."""
    is_data = type(vars(cls).get(key, MISSING)) in (*_NUMBER_TYPES, str, tuple, list, dict, np.ndarray)
    return is_data and files.is_user_file(files.get_module_file(cls.__module__))


def _is_library_callable(value: Any) -> bool:
    """Return whether `value` is what an installed module defines under its name, as `jax.nn.relu` is."""
    module_name, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module_name, str) and isinstance(name, str) and (module := sys.modules.get(module_name))):
        return False
    return vars(module).get(name) is value and not _is_user_module(module)


def _is_derived_attribute(cls: type, key: object) -> bool:
    """Return whether `key` is a cache, or a field that the equality of one of rpgrad's dataclasses ignores."""
    if key in _IGNORED_ATTRIBUTES or isinstance(getattr(cls, str(key), None), cached_property):
        return True
    field = getattr(cls, "__dataclass_fields__", {}).get(key) if cls.__module__.startswith("rpgrad.") else None
    return field is not None and not field.compare
