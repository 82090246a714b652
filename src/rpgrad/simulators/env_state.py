"""The random generators and the other state that are reachable from an instance of a Gymnasium env."""

import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from rpgrad.simulators import object_graph
from rpgrad.simulators.object_graph import RandomGenerator

_MAX_ELEMENT_COUNT = 256  # for each sequence, so that a long series of data does not end the traversal
_MAX_ARRAY_SIZE = 2**16  # larger arrays are data, and too slow to hash


def find_generators(env: gym.Env) -> dict[str, RandomGenerator]:
    """Return the generators of `env` by path, excluding the global ones."""
    return find_objects(env, RandomGenerator)


def capture_generator_states(env: gym.Env) -> dict[tuple[str, RandomGenerator], str]:
    """Return a comparable form of the state of each generator of `env`, by its path and the generator."""
    return {entry: repr(object_graph.get_generator_state(entry[1])) for entry in find_generators(env).items()}


def find_objects(env: gym.Env, object_type: Any) -> dict[str, Any]:
    return {path: item for path, item in iter_state(env) if isinstance(item, object_type)}


def capture_values(env: gym.Env) -> dict[str, object]:
    """Return by path the scalars of `env`, the length of each list, and a checksum of each array and generator."""
    values: dict[str, object] = {}
    for path, item in iter_state(env):
        if isinstance(item, object_graph.PRIMITIVE_TYPES):
            values[path] = repr(item)
        elif isinstance(item, np.ndarray) and item.size <= _MAX_ARRAY_SIZE:
            values[path] = zlib.crc32(item.tobytes())
        elif isinstance(item, list | deque):
            values[path] = len(item)
        elif isinstance(item, RandomGenerator):
            values[path] = repr(object_graph.get_generator_state(item))
    return values


def format_path(path: str) -> str:
    """Return the part of `path` that a user can look up: a global's or a class attribute's name, or `env.name`."""
    return path.rpartition(" ")[2] if " " in path.partition("[")[0] else "env" + path


def iter_state(env: gym.Env) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each object that is reachable from `env`."""
    unwrapped = env.unwrapped

    def get_referents(item: Any) -> object_graph.Referents:
        if isinstance(item, gym.envs.registration.EnvSpec) or (type(item) is type(unwrapped) and item is not unwrapped):
            return []  # other instances are reachable from an env that keeps a registry of them
        referents = islice(object_graph.get_referents(item), _MAX_ELEMENT_COUNT)
        return (
            (entry for entry in referents if not entry[0].startswith("._rpgrad_")) if item is unwrapped else referents
        )

    return object_graph.iter_reachable(env, get_referents)
