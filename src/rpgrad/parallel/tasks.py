"""Serialize a worker's task together with the configuration that the worker must inherit from its parent."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import gymnasium as gym
import jax
from gymnasium.envs.registration import EnvSpec

from rpgrad.errors import InputError
from rpgrad.parallel import watchdog
from rpgrad.parallel.serialization import deserialize, is_remote_address, serialize

# The JAX options that name this machine's hardware or files. The nodes of a cluster keep their own values.
_MACHINE_OPTION_PATTERN = re.compile(r"platform|backend|visible_devices|default_device|_(dir|file|to)$")
_JAX_VARIABLES = ("XLA_FLAGS",)  # read when a backend starts, and not reflected in `jax.config`


def serialize_task(description: str, task: Callable[[], Any], ray: str | None) -> bytes:
    """Serialize `task`, this thread's JAX options and Gymnasium's registry. The arguments are as for `serialize`."""
    variables = {name: os.environ[name] for name in _JAX_VARIABLES if name in os.environ}
    # The task is a nested payload, because loading its arrays depends on the JAX options.
    task_payload = serialize(description, (task, _get_serializable_env_specs(ray)), ray)
    return serialize("The JAX configuration", (variables, _get_jax_options(ray), task_payload), ray)


def deserialize_task(payload: bytes) -> Callable[[], Any]:
    """Return the task in `payload`. Also apply the parent's configuration and enable the watchdog in this process."""
    watchdog.is_enabled = True
    variables, jax_options, task_payload = deserialize("the JAX configuration", payload)
    os.environ.update(variables)
    _set_jax_options(jax_options)
    task, env_specs = deserialize("the env", task_payload)
    _set_jax_options(jax_options)  # an imported module may have defined an option, or set one that the caller overrode
    gym.registry.update(env_specs)
    return task


def _get_jax_options(ray: str | None) -> dict[str, Any]:
    """Return the options as this thread sees them, which includes contexts such as `jax.enable_x64(True)`."""
    options = jax.config.values
    if device := options["jax_default_device"]:
        options["jax_default_device"] = getattr(device, "platform", device)  # a `Device` cannot be pickled
    return {
        name: value
        for name, value in options.items()
        if isinstance(value, bool | int | float | str | Enum | None)
        and not (is_remote_address(ray) and _MACHINE_OPTION_PATTERN.search(name))
    }


def _set_jax_options(options: dict[str, Any]) -> None:
    for name, current_value in jax.config.values.items():
        if options.get(name, current_value) != current_value:
            jax.config.update(name, options[name])


def _get_serializable_env_specs(ray: str | None) -> dict[str, EnvSpec]:
    """Return Gymnasium's registry, in which a factory may look up any id that the user's script has registered."""
    env_specs = {}
    for env_id, env_spec in gym.registry.items():
        with suppress(InputError):  # the task may not use this id
            serialize(env_id, env_spec, ray)
            env_specs[env_id] = env_spec
    return env_specs
