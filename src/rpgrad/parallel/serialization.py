"""Serialize envs and policies for another process with cloudpickle. The payloads are never written to disk."""

import copy
import io
import pickle
import random
import site
import sys
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rpgrad.errors import Error, InputError

_SITE_PACKAGES_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())


def serialize(description: str, value: Any, ray: str | None) -> bytes:
    """Serialize `value`, including the user's modules that a worker cannot import.

    `description` names `value` in an error message. `ray` is the Ray address, or None for local workers.
    """
    pickler = _Pickler(is_remote=is_remote_address(ray))
    try:
        pickler.dump(value)
    except Exception as error:
        raise InputError(
            f"{description} cannot be sent to a worker process ({type(error).__name__}: {error}). "
            "Open files, locks and connections must be created in the worker, not captured."
        ) from error
    finally:
        for module in pickler.registered_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return pickler.buffer.getvalue()


def deserialize(description: str, payload: bytes) -> Any:
    """Load `payload`, a result of `serialize`. `description` names its value in an error message."""
    try:
        return pickle.loads(payload)
    except Error:
        raise
    except Exception as error:
        raise InputError(f"A worker process cannot load {description}: {type(error).__name__}: {error}") from error


def is_remote_address(ray: str | None) -> bool:
    return ray not in (None, "local")


def get_global_generator(module: ModuleType) -> object:
    """Return the generator to which the functions of `module`, `random` or `numpy.random`, are bound."""
    return module.random.__self__


class _Pickler(cloudpickle.Pickler):
    def __init__(self, is_remote: bool) -> None:
        self.buffer, self._is_remote = io.BytesIO(), is_remote
        super().__init__(self.buffer)
        self.registered_modules: list[ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        # `from random import random` binds the global generator. It is pickled by reference, since the sampler would
        # never seed a copy.
        for module in (random, np.random):
            if obj is get_global_generator(module):
                return get_global_generator, (module,)
        if isinstance(obj, EnvSpec) and isinstance(obj.entry_point, str):
            return self._reduce_env_spec(obj)
        if isinstance(obj, ModuleType):
            self._register_if_unimportable(obj.__name__)
        elif isinstance(obj, type | FunctionType):
            self._register_if_unimportable(obj.__module__)
        return super().reducer_override(obj)

    def _reduce_env_spec(self, env_spec: EnvSpec) -> Any:
        """Replace an `entry_point` such as "__main__:Shop", which a worker cannot import, by its value."""
        module_name, _, attribute = str(env_spec.entry_point).partition(":")
        self._register_if_unimportable(module_name)
        if module_name in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
            env_spec = copy.copy(env_spec)
            env_spec.entry_point = getattr(sys.modules[module_name], attribute)
        return env_spec.__reduce_ex__(pickle.DEFAULT_PROTOCOL)

    def _register_if_unimportable(self, module_name: str) -> None:
        """Pickle the module `module_name` by value if it is the user's and a worker may be unable to import it."""
        module, package_name = sys.modules.get(module_name), str(module_name).partition(".")[0]
        path = str(getattr(module, "__file__", ""))
        is_installed = path.startswith(_SITE_PACKAGES_DIRECTORIES)
        if is_installed or package_name in (*sys.stdlib_module_names, "rpgrad", "__main__"):
            return
        if module is None or not path.endswith(".py") or module_name in cloudpickle.list_registry_pickle_by_value():
            return
        if self._is_remote or not any(finder.find_spec(package_name, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)
            self.registered_modules.append(module)
