"""Resolution of an env object, class, factory or `EnvSpec` to a compiled env or a `HostEnv`."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.errors import InputError, import_extra
from rpgrad.simulators import adapters, object_graph
from rpgrad.simulators.argument_checkpoint import ArgumentCheckpoint
from rpgrad.simulators.arguments import call_builder, check_builder_arguments, raise_if_arguments_given
from rpgrad.simulators.factory import EnvFactory, build_env, close_env, make_invalid_env_error
from rpgrad.simulators.host import HostEnv, expose_action_masks

# For each of Gymnasium's env packages: the module that it requires, and the extra that installs the module.
_OPTIONAL_DEPENDENCIES = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco", "mujoco")}

_MAKE_VEC_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")

_max_open_envs: ContextVar[int | None] = ContextVar("max_open_envs", default=None)


@contextmanager
def limit_open_envs(max_envs: int | None) -> Generator[None]:
    """Return a context in which resolving an env opens at most `max_envs` instances."""
    with _max_open_envs.set(max_envs):
        yield


def resolve_env_spec(spec: registration.EnvSpec, arguments: dict[str, Any]) -> HostEnv:
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        for package, (module_name, extra) in _OPTIONAL_DEPENDENCIES.items():
            if entry_point.startswith(package):
                import_extra(module_name, extra)
        entry_point = call_builder(spec.id, registration.load_env_creator, {"name": entry_point})
    if entry_point is None:
        raise InputError(f"{spec.id} is registered only as a vector env, and rpgrad requires a single env.")
    check_builder_arguments(spec.id, entry_point, arguments, extra_names=["max_episode_steps"])
    # The factory holds `spec` and not its id, because a worker's registry lacks the ids that the user registered.
    return HostEnv(EnvFactory(spec.id, [partial(gym.make, spec, disable_env_checker=True)], arguments))


def resolve_object(name: str, value: object, arguments: dict[str, Any]) -> CompiledEnv | HostEnv:
    if isinstance(value, registration.EnvSpec):
        return resolve_env_spec(value, arguments)
    if isinstance(value, CompiledEnv | HostEnv):
        raise_if_arguments_given(name, arguments)
        return value
    if isinstance(value, gym.Env):
        raise_if_arguments_given(name, arguments)
        return _borrow_env(value)
    if isinstance(value, gym.vector.VectorEnv):
        raise_if_arguments_given(name, arguments)
        return _resolve_vector_env(name, value)
    if adapted_env := adapters.adapt_env_object(value, arguments):
        return adapted_env
    if not callable(value):
        raise make_invalid_env_error(name, value)
    return _resolve_factory(name, value, arguments)


def _resolve_factory(name: str, factory: Callable[..., object], arguments: dict[str, Any]) -> CompiledEnv | HostEnv:
    check_builder_arguments(name, factory, arguments)
    if isinstance(factory, type) and issubclass(factory, gym.Env):
        return HostEnv(EnvFactory(name, [factory], arguments))
    # A second instance shows whether a function returns the same env each time, but `max_envs` may not allow one.
    can_build_second = _max_open_envs.get() != 1
    reachable = (
        () if can_build_second else object_graph.iter_reachable((factory, arguments), object_graph.get_referents)
    )
    existing_envs = [item for _, item in reachable if isinstance(item, gym.Env)]
    # The return type of a function is known only after a call. The envs built here are cached for the sampler.
    checkpoint = ArgumentCheckpoint([factory], arguments)
    first_env = build_env(name, factory, arguments)
    if isinstance(first_env, CompiledEnv):
        return first_env
    if isinstance(first_env, gym.vector.VectorEnv):
        try:
            return _resolve_vector_env(name, first_env)
        finally:
            first_env.close()
    if adapted_env := adapters.adapt_env_object(first_env, {}):
        return adapted_env
    if not isinstance(first_env, gym.Env):
        raise make_invalid_env_error(name, first_env)
    try:
        other_envs = [EnvFactory(name, [factory], arguments, checkpoint=checkpoint)()] if can_build_second else []
    except InputError:
        close_env(first_env)
        raise
    if any(env.unwrapped is first_env.unwrapped for env in existing_envs + other_envs):
        return _borrow_env(first_env)
    return HostEnv(EnvFactory(name, [factory], arguments, [first_env, *other_envs], checkpoint))


def _borrow_env(env: gym.Env) -> HostEnv:
    return HostEnv(partial(expose_action_masks, env), is_borrowed=True)


def _resolve_vector_env(name: str, vector_env: gym.vector.VectorEnv) -> CompiledEnv | HostEnv:
    """Return the source of the single envs of `vector_env`, which is neither stepped nor closed."""
    recording_wrappers = (gym.wrappers.vector.RecordEpisodeStatistics, gym.wrappers.vector.DictInfoToList)
    while isinstance(vector_env, recording_wrappers):
        vector_env = vector_env.env
    if isinstance(vector_env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        builders = list({id(builder): builder for builder in vector_env.env_fns}.values())
        first_source = _resolve_factory(name, builders[0], {})
        if len(builders) == 1 or not isinstance(first_source, HostEnv):
            return first_source
        if isinstance(first_source.make, EnvFactory):
            first_source.make.close_cached_envs()
        # A function such as `lambda: env` returns an instance of the caller, so the result may be borrowed.
        return HostEnv(EnvFactory(name, builders, {}), first_source.is_borrowed, variant_count=len(builders))
    if isinstance(vector_env, gym.vector.VectorWrapper) or (spec := vector_env.spec) is None:
        raise make_invalid_env_error(name, vector_env)
    # `make_vec` records its own arguments in the spec of a natively vectorised env.
    keywords = {key: value for key, value in spec.kwargs.items() if key not in _MAKE_VEC_ARGUMENTS}
    return resolve_env_spec(replace(spec, kwargs={}), keywords)
