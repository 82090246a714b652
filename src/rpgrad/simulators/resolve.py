"""Resolution of the user's `env` argument to a compiled env or a factory of Gymnasium envs."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import gymnasium as gym
from gymnasium.envs import registration

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.envs.registry import BUILTINS
from rpgrad.errors import InputError, make_unknown_name_error
from rpgrad.simulators import adapters
from rpgrad.simulators.arguments import call_builder, check_builder_arguments, raise_if_arguments_given
from rpgrad.simulators.env_objects import resolve_env_spec, resolve_object
from rpgrad.simulators.host import HostEnv
from rpgrad.type_aliases import StrPath

if TYPE_CHECKING:
    from gymnasium.experimental.functional import FuncEnv

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".npz", ".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class EnvSource:
    """A resolved env, ready for sampling.

    Attributes:
        name: The env's name in messages.
        env: The compiled env, or the source of Gymnasium envs.
        reference: A string that resolves to the same env in another process, given the same `env_args`.
            None for an object or a function.
        checksum: The SHA-256 of a table's file, which a worker may be unable to read.
    """

    name: str
    env: CompiledEnv | HostEnv
    reference: str | None
    checksum: str | None = None


class SteppableEnv(Protocol):
    """A gymnax or Brax env. Their types are not imported, because the libraries are optional."""

    @property
    def step(self) -> Callable[..., Any]: ...


type EnvObject = gym.Env | CompiledEnv | FuncEnv | SteppableEnv | tuple[SteppableEnv, object]
type EnvLike = StrPath | EnvObject | Callable[..., EnvObject] | registration.EnvSpec | EnvSource
"""What a user may pass as `env`. A string is an id, `module:factory` or the path of a table."""


def resolve_env(env: EnvLike, env_args: Mapping[str, Any] | None = None) -> EnvSource:
    """Resolve `env`, passing `env_args` as keyword arguments to its constructor or factory."""
    if not isinstance(env_args, Mapping | None) or not all(isinstance(key, str) for key in env_args or ()):
        raise InputError(f"env_args must map argument names to values, not {env_args!r}.")
    arguments = dict(env_args or {})
    if isinstance(env, str | os.PathLike) and is_table_file(env):
        return _resolve_table_file(Path(os.path.expanduser(env)), arguments)  # noqa: PTH111 (it never raises)
    if isinstance(env, str):
        return _resolve_reference(env, arguments)
    if isinstance(env, EnvSource):
        raise_if_arguments_given(env.name, arguments)
        return env
    name = _get_env_name(env)
    return EnvSource(name, resolve_object(name, env, arguments), None)


def find_env_definition(env: EnvLike) -> object:
    """Return the class, factory, spec or object that `env` refers to, without building an env.

    Return None for a table file, and `env` itself for an id of another library or one that is unknown.
    """
    if isinstance(env, str | os.PathLike) and is_table_file(env):
        return None
    if not isinstance(env, str):
        return env.env if isinstance(env, EnvSource) else env
    if imports_code(env):
        return _find_module_attribute(env)
    return BUILTINS[env].load_class() if env in BUILTINS else _find_env_spec(env) or env


def is_table_file(env: object) -> bool:
    """Return whether `env` is the path of a table. An id takes precedence over a file of the same name."""
    if not isinstance(env, str):
        return isinstance(env, os.PathLike)
    is_id = imports_code(env) or env in BUILTINS or _find_env_spec(env)
    return _is_table_path(env) or (not is_id and os.path.isfile(env))  # noqa: PTH113 (Path raises for a long string)


def imports_code(reference: str) -> bool:
    """Return whether resolving `reference` imports a module that it names, which executes that module's code."""
    return ":" in reference and not _is_table_path(reference)


def _is_table_path(reference: str) -> bool:
    is_absolute = Path(reference).is_absolute() or reference.startswith("~")
    return reference.lower().endswith(_TABLE_SUFFIXES) or (is_absolute and ".py:" not in reference)


def _resolve_table_file(path: Path, arguments: dict[str, Any]) -> EnvSource:
    from rpgrad.simulators.table_files import read_table

    check_builder_arguments(path.name, partial(read_table, path), arguments)
    mdp = read_table(path, **arguments)
    return EnvSource(path.name, mdp, str(path.resolve()), hashlib.sha256(path.read_bytes()).hexdigest())


def _resolve_reference(reference: str, arguments: dict[str, Any]) -> EnvSource:
    if imports_code(reference):
        return EnvSource(reference, resolve_object(reference, _find_module_attribute(reference), arguments), reference)
    if reference in BUILTINS:
        return EnvSource(reference, resolve_object(reference, BUILTINS[reference].load_class(), arguments), reference)
    if spec := _find_env_spec(reference):
        return EnvSource(spec.id, resolve_env_spec(spec, arguments), spec.id)
    if adapted_env := adapters.adapt_env_id(reference, arguments):
        return EnvSource(reference, adapted_env, reference)
    compiled_ids = [*BUILTINS, *adapters.list_env_ids("gymnax")]
    if matching_ids := [env_id for env_id in compiled_ids if env_id.lower().endswith(f"/{reference.lower()}")]:
        raise InputError(f"Unknown env {reference!r}. Did you mean {matching_ids[0]!r}?")
    raise make_unknown_name_error("env", reference, [*gym.registry, *compiled_ids])


def _find_module_attribute(reference: str) -> object:
    """Return the factory of `module:factory`, or the spec of an id that the module registers, as `module:Id-v0`."""
    module_name, _, attribute = reference.rpartition(":")
    module = call_builder(reference, partial(import_user_module, module_name), {})
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if spec := _find_env_spec(attribute):
            return spec
        valid_names = [*(name for name in vars(module) if not name.startswith("_")), *gym.registry]
        raise make_unknown_name_error(f"{module_name} factory or id", attribute, valid_names) from None


def import_user_module(name: str) -> ModuleType:
    """Import the module `name`, with the working directory on the import path."""
    if name.endswith(".py") or not all(name.split(".")) or "/" in name:
        raise InputError(f"{name!r} is not a module name. For make in sims/shop.py, write sims.shop:make.")
    # A console script does not search the working directory. Spawned workers inherit this entry.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _find_env_spec(env_id: str) -> registration.EnvSpec | None:
    """Look up `env_id` in Gymnasium's registry. As in Gymnasium, an id without a version selects the latest."""
    versioned_specs = (spec for key, spec in gym.registry.items() if key == f"{env_id}-v{spec.version}")
    return gym.registry.get(env_id) or max(versioned_specs, key=lambda spec: spec.version or 0, default=None)


def _get_env_name(value: object) -> str:
    if isinstance(value, partial):
        return _get_env_name(value.func)
    if isinstance(value, gym.Env):
        value = value.unwrapped.spec or value.unwrapped
    if isinstance(value, registration.EnvSpec):
        return value.id
    return getattr(value, "__name__", type(value).__name__)
