"""The initial contents of the objects that an env's constructor receives without a copy, such as a config object."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rpgrad.simulators import object_graph
from rpgrad.simulators.arguments import MAX_COPIED_BYTES


class ArgumentCheckpoint:
    """Covers `arguments`, and what `builders` bind: their closures, their partial arguments and their globals."""

    def __init__(self, builders: Iterable[Callable[..., object]], arguments: Mapping[str, Any]) -> None:
        roots = [builder for builder in builders if not isinstance(builder, type)]

        def get_referents(item: Any) -> object_graph.Referents:
            is_leaf = _is_code_or_env(item) and all(item is not root for root in roots)
            return () if is_leaf else object_graph.get_referents(item)

        items = (item for _, item in object_graph.iter_reachable((roots, arguments), get_referents))
        containers = (getattr(item, "__dict__", item) for item in items if not _is_code_or_env(item))
        self._entries = [(container, copy.copy(container)) for container in containers if _is_mutable(container)]

    def is_modified(self) -> bool:
        return any(_has_changed(*entry) for entry in self._entries)

    def restore(self) -> None:
        for container, contents in self._entries:
            if not _has_changed(container, contents):
                continue
            if isinstance(container, np.ndarray):
                container[...] = contents
            else:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _is_code_or_env(item: object) -> bool:
    return isinstance(item, type | FunctionType | ModuleType | gym.Env | gym.Space | gym.envs.registration.EnvSpec)


def _is_mutable(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.flags.writeable and item.nbytes <= MAX_COPIED_BYTES
    return isinstance(item, dict | list | set | deque)


def _has_changed(container: Any, contents: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() != contents.tobytes()
    if isinstance(container, set):
        return container != contents
    if isinstance(container, dict):
        container, contents = ([*mapping, *mapping.values()] for mapping in (container, contents))
    return len(container) != len(contents) or any(map(operator.is_not, container, contents, strict=True))
