"""Find the mutable state and the random generators that are reachable from a callable."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import jax
import numpy as np

from rpgrad.policies.agent import Agent
from rpgrad.simulators import global_rng, instances, object_graph
from rpgrad.simulators.object_graph import RandomGenerator


@dataclass(frozen=True)
class CallableStateSnapshot:
    """The state that is reachable from a callable.

    Attributes:
        generators: its random generators, excluding the global ones.
        digest: a fingerprint of all its other state, or None if some of that cannot be inspected.
        includes_global_rng: whether `get_rng_states` covers the global generators.
    """

    generators: list[RandomGenerator]
    digest: list[str | int] | None
    includes_global_rng: bool = True

    @classmethod
    def from_callable(cls, function: object) -> Self:
        """Traverse the attributes, closures, defaults and globals of `function`, except those of installed code."""
        generators: list[RandomGenerator] = []
        digest: list[str | int] = []
        entries = list(object_graph.iter_reachable(function, _get_referents))
        has_opaque_state = len(entries) == object_graph.MAX_VISITED_OBJECTS
        for path, item in entries:
            if isinstance(item, object_graph.PRIMITIVE_TYPES):
                digest.append(f"{path}={item!r}")
            elif isinstance(item, np.ndarray | jax.Array) and not object_graph.is_jax_key(item):
                digest.append(zlib.crc32(np.asarray(item).tobytes()))
            elif isinstance(item, RandomGenerator):
                generators.append(item)
            else:
                has_opaque_state |= isinstance(item, Iterator)
        return cls(generators, None if has_opaque_state else digest)

    def reseed_generators(self, key: np.ndarray) -> None:
        """Give each of `generators` its own stream, which depends only on `key`."""
        for index, generator in enumerate(self.generators):
            object_graph.reseed_generator(generator, np.random.SeedSequence(key.tolist(), spawn_key=(index,)))

    def get_rng_states(self) -> list[Any]:
        """Return the states of the global generators and of `generators`."""
        rewind_global_rng = global_rng.create_checkpoint() if self.includes_global_rng else lambda: None
        return [rewind_global_rng, *map(object_graph.get_generator_state, self.generators)]

    def set_rng_states(self, rng_states: list[Any]) -> None:
        """Restore `rng_states`, a result of `get_rng_states`."""
        rewind_global_rng, *generator_states = rng_states
        rewind_global_rng()
        for generator, rng_state in zip(self.generators, generator_states, strict=True):
            object_graph.set_generator_state(generator, rng_state)


def _get_referents(item: Any) -> object_graph.Referents:
    """Return the objects that `item` refers to and that may hold the policy's state."""
    match item:
        case Agent():
            return []
        case gym.Space():  # reading `np_random` creates it, so that a rule that samples the space is reproducible
            return [(".np_random", item.np_random), ("", getattr(item, "spaces", None))]
        case gym.Env() if instances.is_open(item):  # a rule may read the state of its env, which each rollout resets
            return [(".action_space", item.action_space), (".observation_space", item.observation_space)]
        case gym.Env():  # its generator produces the env's noise, not the policy's
            return [(f".{name}", value) for name, value in vars(item).items() if name != "_np_random"]
    return object_graph.get_referents(item)
