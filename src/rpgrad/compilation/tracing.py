"""Support for code that runs both on NumPy arrays and inside a compiled program."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def get_namespace(*values: object) -> Any:
    """Return `jax.numpy` if any of `values` is traced, and otherwise `numpy`."""
    namespace: ModuleType = jnp if any(isinstance(value, jax.core.Tracer) for value in values) else np
    return namespace


def register_pytree[T](dynamic: tuple[str, ...], static: tuple[str, ...] = ()) -> Callable[[type[T]], type[T]]:
    """Return a class decorator with which the attributes `dynamic` enter a program as values.

    Unlike `register_dataclass`, it does not call the constructor, whose validation would reject traced values.
    """

    def register(cls: type[T]) -> type[T]:
        def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(instance, name) for name in dynamic], tuple(getattr(instance, name) for name in static)

        def unflatten(static_values: tuple[Any, ...], children: Any) -> T:
            instance = object.__new__(cls)
            vars(instance).update(zip((*static, *dynamic), (*static_values, *children), strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register
