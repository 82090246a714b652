"""Start each episode from a state that depends only on its seed, for an env whose own `reset` does not."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from rpgrad.simulators import global_rng
from rpgrad.simulators.env_state import format_path
from rpgrad.simulators.validation.probes import Probe, Prober
from rpgrad.simulators.variables import assign_values, find_variables

_MAX_BURN_IN_ATTEMPTS = 8


@dataclass(frozen=True)
class Isolation:
    """What precedes each `reset`, in the order of the fields. It is true if anything does.

    Attributes:
        restores_arguments: whether the constructor's changes to its arguments are undone before each build.
        rebuilds_instance: whether the instance is rebuilt, with a seed of the global generators for this episode.
        warm_up: episodes that each instance runs once, so that it has the generators that it creates on first use.
        key_names: the variables that hold a JAX key, which is replaced by one for this episode.
        values: the values to assign by name: the order of a deck, or the end of a buffer of random numbers.
        burn_in: episodes, with seeds for this episode, in which the env then shuffles the deck or refills the buffer.
    """

    restores_arguments: bool = False
    rebuilds_instance: bool = False
    warm_up: tuple[Probe, ...] = ()
    key_names: tuple[str, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict)
    burn_in: tuple[Probe, ...] = ()

    def __bool__(self) -> bool:
        return self.restores_arguments or self.rebuilds_instance or bool(self.warm_up)

    def describe_cause(self) -> str:
        if self.rebuilds_instance:
            return (
                "The constructor draws random numbers without a fixed seed, so each rollout runs in a new instance, "
                "and results are averages over those. For one fixed problem, seed the constructor's generator."
            )
        if self.restores_arguments:
            return "The constructor modifies its arguments, so rollouts run one at a time. Copy them there."
        names = ", ".join(map(format_path, (*self.key_names, *self.values))) or "a generator that step creates"
        return (
            f"Randomness outlives reset ({names}), so rollouts run one at a time, and each redraws it. Draw it from "
            "self.np_random in each episode."
        )

    @property
    def episode_step_count(self) -> int:
        """The env steps that precede each episode."""
        return sum(len(probe.actions) for probe in self.burn_in + self.warm_up * self.rebuilds_instance)


def apply_isolation(prober: Prober, isolation: Isolation) -> None:
    """Make the pool of `prober` apply `isolation` from now on, with one instance, since instances may share state."""
    pool = prober.pool
    pool.close_instances(remaining_count=1)
    pool.capacity, pool.restores_arguments = 1, isolation.restores_arguments
    pool.prepare_episode = partial(_prepare_episode, prober, isolation)


def warm_up_instance(prober: Prober, warm_up: tuple[Probe, ...]) -> gym.Env:
    """Return the first instance once it has run `warm_up`. If it has failed, a new one replaces it."""
    pool = prober.pool
    if pool.instances[0].has_failed:
        pool.replace_instance(0)
    if warm_up and not pool.instances[0].is_warm:
        for probe in warm_up:
            prober.run_probe(probe)
        pool.instances[0].forget_generators()
        prober.run_probe(warm_up[0].shorten(0))  # the search resets the env, which must precede any assignment
        pool.instances[0].is_warm = True
    return pool.instances[0].original


def seed_keys(env: gym.Env, key_names: tuple[str, ...], seed: int) -> None:
    for name, (key, set_key) in find_variables(env, key_names).items():
        set_key(_create_key(key, _derive_seed(seed, name)))


def run_burn_in(prober: Prober, burn_in: Iterable[Probe], seed: int) -> None:
    """Run each of `burn_in` with a seed of its own, which is derived from `seed`, until one fails."""
    for index, probe in enumerate(burn_in):
        prober.run_probe(replace(probe, seed=_derive_seed(seed, f"burn-in {index}")))
        if prober.pool.instances[0].has_failed:
            return


def _prepare_episode(prober: Prober, isolation: Isolation, seed: int) -> None:
    for attempt_index in range(_MAX_BURN_IN_ATTEMPTS):
        attempt_seed = _derive_seed(seed, f"attempt {attempt_index}")
        if isolation.rebuilds_instance:
            prober.pool.replace_instance(0, construction_seed=attempt_seed)
        env = warm_up_instance(prober, isolation.warm_up)
        seed_keys(env, isolation.key_names, attempt_seed)
        assign_values(env, isolation.values)
        run_burn_in(prober, isolation.burn_in, attempt_seed)
        if not prober.pool.instances[0].has_failed:
            break
    global_rng.set_seed(seed)  # as it was before the other episodes


def _create_key(template: jax.Array, seed: int) -> jax.Array:
    """Return the key of `seed`, with the type and the shape of `template`."""
    if template.dtype == "uint32":
        return jax.random.PRNGKey(seed)
    key = jax.random.key(seed, impl=jax.random.key_impl(template))
    return jax.random.split(key, template.shape) if template.shape else key


def _derive_seed(seed: int, stream_name: str) -> int:
    """Return 31 bits, as the seed of a reset has."""
    return int(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(stream_name.encode()),)).generate_state(1)[0]) >> 1
