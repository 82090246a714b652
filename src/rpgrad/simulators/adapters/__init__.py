"""Adapters from other libraries' envs to `CompiledEnv`. A library is imported only when one of its envs is used."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import lru_cache
from types import ModuleType
from typing import Any

import cloudpickle

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.errors import check_choice, import_extra
from rpgrad.simulators.factory import get_defining_packages

_LIBRARIES = ("gymnax", "brax")


def adapt_env_id(env_id: str, arguments: Mapping[str, Any]) -> CompiledEnv | None:
    """Return the env for an `env_id` of the form `gymnax/<name>` or `brax/<name>`, and None for any other."""
    library, separator, _ = env_id.partition("/")
    return _make_cached_env(env_id, cloudpickle.dumps(arguments)) if separator and library in _LIBRARIES else None


def adapt_env_object(value: object, arguments: Mapping[str, Any]) -> CompiledEnv | None:
    """Return `value` as a compiled env if it is a gymnax env, a Brax env or a `FuncEnv`, and otherwise None."""
    # `gymnax.make` returns the pair (env, params).
    if isinstance(value, tuple) and len(value) == 2 and "gymnax" in get_defining_packages(value[0]):
        return _import_adapter("gymnax").adapt_env(value[0], arguments, params=value[1])
    if any(base.__name__ == "FuncEnv" for base in type(value).__mro__):
        return importlib.import_module(f"{__name__}.functional").adapt_env(value, arguments)
    for library in get_defining_packages(value).intersection(_LIBRARIES):
        return _import_adapter(library).adapt_env(value, arguments)
    return None


def list_env_ids(library: str) -> list[str]:
    """Return the env ids of `library`, "gymnax" or "brax", or an empty list if it is not installed."""
    return _import_adapter(library).list_env_ids() if importlib.util.find_spec(library) else []


@lru_cache(maxsize=32)
def _make_cached_env(env_id: str, pickled_arguments: bytes) -> CompiledEnv:
    """Build the env `env_id`. These envs compare by identity, so compiled programs are reused only via this cache."""
    library, _, name = env_id.partition("/")
    adapter = _import_adapter(library)
    check_choice("env", env_id, adapter.list_env_ids())
    return adapter.make_env(name, cloudpickle.loads(pickled_arguments))


def _import_adapter(library: str) -> ModuleType:
    with redirect_stdout(sys.stderr):  # Brax's physics backend prints to stdout on import
        import_extra(library, library)
        return importlib.import_module(f"{__name__}.{library}")
