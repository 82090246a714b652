"""The open instances of a Gymnasium env: building, resetting, replacing and closing them."""

import os
import weakref
import zlib
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rpgrad.simulators import env_state, global_rng, host, object_graph
from rpgrad.simulators.factory import EnvFactory, close_env
from rpgrad.simulators.returned_values import unpack_reset_result
from rpgrad.simulators.working_directory import (
    enter_env_directory,
    get_env_directory,
    get_working_directory,
    preserve_directory,
)

type ResetResult = tuple[Any, dict[str, Any]]
"""The observation and the info."""

_open_instances: weakref.WeakSet[EnvInstance] = weakref.WeakSet()


def is_open(env: gym.Env) -> bool:
    """Return whether `env`, apart from its wrappers, is an instance in some `EnvPool`."""
    return any(instance.original.unwrapped is env.unwrapped for instance in list(_open_instances))


class EnvSupervisor:
    """Hooks around the calls to an env, through which a subclass enforces timeouts."""

    @contextmanager
    def supervise_steps(self) -> Generator[None]:
        yield

    def wrap_env(self, env: gym.Env) -> gym.Env:
        return env

    def run_slow_call[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, which builds or closes an env."""
        return function()


class EnvInstance:
    """One instance. Its `reset` also seeds the generators that the env's own `reset` leaves running.

    Attributes:
        original: the env as the user's code built it.
        env: the env to step, without Gymnasium's default wrappers.
        has_failed: whether its `step` has raised an exception.
        is_warm: whether it has run the episodes in which an env creates its state on first use.
        generators: those generators by path, or None before the first reset.
    """

    def __init__(self, original: gym.Env, env: gym.Env, may_have_generators: bool) -> None:
        self._may_have_generators = may_have_generators
        self.original, self.env, self.has_failed, self.is_warm = original, env, False, False
        self.generators: dict[str, object_graph.RandomGenerator] | None = None
        self._initial_generator_states: list[tuple[object_graph.RandomGenerator, Any]] = []

    def reset(self, seed: int, reseeds_generators: bool = True) -> ResetResult:
        if self.generators is None:
            self.generators = self._find_persistent_generators()
        if reseeds_generators:
            _seed_generators(self.generators, seed)
        return unpack_reset_result(self.env.reset(seed=seed))

    def seed_all_generators(self, seed: int) -> None:
        """Seed the generators in mid-episode, including those that `reset` has created."""
        _seed_generators(env_state.find_generators(self.original), seed)

    def restore_generators(self) -> None:
        """Undo the reseeding, since a generator may be a global variable of the caller."""
        for generator, state in self._initial_generator_states:
            object_graph.set_generator_state(generator, state)

    def forget_generators(self) -> None:
        """Make the next reset search for generators again."""
        self.restore_generators()
        self.generators, self._may_have_generators = None, True

    def _find_persistent_generators(self) -> dict[str, object_graph.RandomGenerator]:
        """Return the generators that outlive a reset. The first reset has one seed in every instance."""
        unwrapped = self.env.unwrapped
        with global_rng.seed_temporarily(0):
            default_generator = unwrapped.np_random  # reading it creates it
            self.env.reset(seed=0)
            generators = env_state.find_generators(self.original) if self._may_have_generators else {}
            if unwrapped.np_random is not default_generator:  # as Gymnasium's `reset` replaces it
                replaced = getattr(unwrapped.np_random, "bit_generator", None)
                generators = {path: generator for path, generator in generators.items() if generator is not replaced}
            if generators:
                self.env.reset(seed=0)
                remaining = env_state.find_generators(self.original)
                generators = {
                    path: generator for path, generator in generators.items() if remaining.get(path) is generator
                }
        self._initial_generator_states = [
            (generator, object_graph.get_generator_state(generator)) for generator in generators.values()
        ]
        return generators


class EnvPool:
    """Up to `capacity` instances of an env, each built on first use.

    Attributes:
        instances: the open instances. The list object is never replaced.
        prepare_episode: if set, is called with the seed before each reset. It may replace the first instance.
        restores_arguments: whether what the constructor changes in its arguments is undone before each build.
    """

    def __init__(
        self, host_env: host.HostEnv, keep_time_limit: bool, capacity: int, supervisor: EnvSupervisor | None = None
    ) -> None:
        self.host_env, self.capacity = host_env, 1 if host_env.is_borrowed else capacity
        self.instances: list[EnvInstance] = []
        self._keep_time_limit, self._supervisor = keep_time_limit, supervisor or EnvSupervisor()
        self.prepare_episode: Callable[[int], None] | None = None
        self.restores_arguments, self._construction_seed = False, 0
        self._exit_stack: ExitStack | None = None  # of `activate`
        self._caller_directory: Path | None = None

    @property
    def factory(self) -> EnvFactory | None:
        return self.host_env.make if isinstance(self.host_env.make, EnvFactory) else None

    @contextmanager
    def suspend_preparation(self) -> Generator[None]:
        prepare_episode, self.prepare_episode = self.prepare_episode, None
        try:
            yield
        finally:
            self.prepare_episode = prepare_episode

    @contextmanager
    def activate(self, env_count: int) -> Generator[None]:
        """Return a context in which the first `env_count` instances can be used."""
        with ExitStack() as exit_stack:
            self._caller_directory = get_working_directory()
            self.open_instances(env_count)
            self._exit_stack = exit_stack
            try:
                exit_stack.enter_context(enter_env_directory(self.instances[0].original))
                for instance in self.instances:
                    self._disable_time_limits(instance)
                exit_stack.enter_context(self._supervisor.supervise_steps())
                yield
            finally:
                self._exit_stack = None

    def open_instances(self, env_count: int) -> None:
        while len(self.instances) < env_count:
            self.instances.append(self._build_instance())

    def reset(self, env_index: int, seed: int, reseeds_generators: bool = True) -> ResetResult:
        """Reset the instance at `env_index`. If it has failed it may be unusable, so it is replaced first."""
        if prepare_episode := self.prepare_episode:
            with self.suspend_preparation():
                prepare_episode(seed)
        if self.instances[env_index].has_failed:
            self.replace_instance(env_index)
        return self.instances[env_index].reset(seed, reseeds_generators)

    def replace_instance(self, env_index: int, construction_seed: int | None = None) -> None:
        """Close the instance at `env_index` and then build a new one. A borrowed instance is kept.

        `construction_seed` seeds the global generators for this build and for later ones. It is 0 at first.
        """
        self._construction_seed = self._construction_seed if construction_seed is None else construction_seed
        if self.host_env.is_borrowed:
            self.instances[env_index].has_failed = False
            return
        self._close_instance(self.instances.pop(env_index))
        self.instances.insert(env_index, instance := self._build_instance())
        if self._exit_stack is not None and env_index == 0 and (directory := get_env_directory(instance.original)):
            os.chdir(directory)

    def close_instances(self, remaining_count: int = 0) -> None:
        while len(self.instances) > remaining_count:
            self._close_instance(self.instances.pop())

    def close(self) -> None:
        """Close all instances, including those that were built to resolve the env."""
        self.close_instances()
        if self.factory:
            self.factory.close_cached_envs()
            if self.restores_arguments:
                self.factory.checkpoint.restore()

    def _build_instance(self) -> EnvInstance:
        if self.factory and self.restores_arguments:
            self.factory.checkpoint.restore()
        make = partial(self.factory, self._construction_seed) if self.factory else self.host_env.make
        with preserve_directory(self._caller_directory if self._exit_stack else None):
            original = env = self._supervisor.run_slow_call(make)
        if not self.host_env.is_borrowed:
            env = host.strip_default_wrappers(env, self._keep_time_limit)
        # The search for generators is slow in an env with large tables, and one instance stands for its copies.
        may_have_generators = self.host_env.variant_count > 1 or all(other.generators != {} for other in self.instances)
        instance = EnvInstance(original, self._supervisor.wrap_env(env), may_have_generators)
        self._disable_time_limits(instance)
        _open_instances.add(instance)
        return instance

    def _disable_time_limits(self, instance: EnvInstance) -> None:
        if self._exit_stack is None or self._keep_time_limit:
            return
        if time_limits := host.find_time_limits(instance.env):
            self._exit_stack.enter_context(host.disable_time_limits(time_limits))

    def _close_instance(self, instance: EnvInstance) -> None:
        _open_instances.discard(instance)
        instance.restore_generators()
        if not self.host_env.is_borrowed:
            self._supervisor.run_slow_call(lambda: close_env(instance.original))


def _seed_generators(generators: dict[str, object_graph.RandomGenerator], seed: int) -> None:
    for path, generator in generators.items():
        seed_sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(path.encode()),))
        object_graph.reseed_generator(generator, seed_sequence)
