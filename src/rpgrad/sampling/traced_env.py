"""A compiled env as functions of flat observations and actions, for use inside a compiled program."""

import functools
import pickle
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from rpgrad.compilation import programs
from rpgrad.compilation.templates import Template
from rpgrad.envs.compiled import REWARD_RESIDUAL_KEY, CompiledEnv, Transition
from rpgrad.errors import Error, InputError, make_unknown_name_error
from rpgrad.rollouts.device_batch import StepColumns
from rpgrad.simulators import global_rng, object_graph
from rpgrad.simulators.options import Options
from rpgrad.spaces import Layout, Spaces

type EnvKey = UInt32[Array, " 2"]


@dataclass(frozen=True, eq=False)
class TracedEnv:
    """The static part of a compiled env. Equal envs give the same instance, and so share compiled programs.

    Attributes:
        template: the env without its arrays.
        spaces: its observation and action spaces.
        channels: the keys of `info` that each step records.
        max_episode_steps: the step count at which an episode terminates, or None for no limit.
        ends_at_truncation: whether an episode also terminates where the env's `is_truncated` is true.
        state_shapes: the env's state, with a `jax.ShapeDtypeStruct` for each leaf.
        has_reward_residual: whether each step also records what rounding its reward to float32 loses.
    """

    template: Template
    spaces: Spaces
    channels: tuple[str, ...]
    max_episode_steps: int | None
    ends_at_truncation: bool
    state_shapes: PyTree
    has_reward_residual: bool

    @staticmethod
    def split_env(env: CompiledEnv, options: Options) -> tuple[TracedEnv, list[jax.Array]]:
        """Return the static part of `env`, and its arrays on the device."""
        template, env_arrays = Template.split(env)
        env_arrays = jax.device_put(env_arrays, programs.get_host_device())
        spaces = Spaces(Layout.from_space(env.observation_space), Layout.from_space(env.action_space))
        array_shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in env_arrays)
        ends_at_truncation = options.truncation == "end"
        max_episode_steps = env.episode_steps if ends_at_truncation else None
        try:
            return _trace_env(
                template,
                spaces,
                options.channels,
                max_episode_steps,
                ends_at_truncation,
                array_shapes,
                jax.enable_x64.value,
            ), env_arrays
        except Error:
            raise
        except Exception as error:
            raise InputError(f"The compiled env {type(env).__name__} cannot be traced: {error}") from error

    @property
    def columns(self) -> StepColumns:
        return StepColumns(
            self.spaces.flat_observation_size, self.spaces.action.size, self.channels, self.has_reward_residual
        )

    def reset(self, env: CompiledEnv, env_key: EnvKey) -> PyTree:
        """Return the initial state of the rollout with `env_key`."""
        return self._encode_state(env.reset(_derive_step_key(env_key, 0)))

    def compute_flat_observation(self, env: CompiledEnv, state: PyTree) -> Float[Array, " observation_size"]:
        state = self._decode_state(state)
        return self.spaces.flatten_observation(env.observe(state), env.action_mask(state), jnp)

    def step(
        self, env: CompiledEnv, state: PyTree, flat_action: jax.Array, env_key: EnvKey, step_index: jax.Array
    ) -> tuple[PyTree, Float[Array, " output"], Bool[Array, ""]]:
        """Return the next state, the columns from the reward on, and whether the episode terminated."""
        action = self.spaces.action.unflatten(flat_action, jnp)
        transition = Transition(*env.step(self._decode_state(state), action, _derive_step_key(env_key, step_index + 1)))
        info = transition.info or {}
        for name in self.channels:
            if name not in info:
                raise make_unknown_name_error("entry of the env's info", name, info)
        scalars = (transition.reward, *(info[name] for name in self.channels))
        if self.has_reward_residual:
            reward = jnp.asarray(transition.reward, float)
            rounded_reward = jax.lax.reduce_precision(reward, 8, 23)  # XLA may elide a cast to float32 and back
            scalars += (reward - rounded_reward + info.get(REWARD_RESIDUAL_KEY, 0),)
        outputs = jnp.stack([jnp.asarray(scalar, jnp.float32).reshape(()) for scalar in scalars])
        terminated = jnp.asarray(transition.terminated, bool).reshape(())
        if self.max_episode_steps:
            terminated |= step_index + 1 >= self.max_episode_steps
        if self.ends_at_truncation:
            terminated |= jnp.asarray(env.is_truncated(transition.state), bool).reshape(())
        return self._encode_state(transition.state), outputs, terminated

    def create_zero_states(self, env_count: int) -> PyTree:
        """Return arrays of zeros that can hold the state of `env_count` envs."""
        return jax.tree.map(lambda leaf: np.zeros((env_count, *leaf.shape), leaf.dtype), self._encoded_shapes)

    @functools.cached_property
    def _encoded_shapes(self) -> PyTree:
        return programs.infer_shapes(self._encode_state, self.state_shapes)

    def _encode_state(self, state: PyTree) -> PyTree:
        """Return `state` as plain arrays of fixed types, since a loop's carry must keep its type."""

        def encode_leaf(leaf: Any, expected: jax.ShapeDtypeStruct) -> jax.Array:
            if _is_prng_key(expected):
                return jax.random.key_data(leaf)
            return jnp.broadcast_to(jnp.asarray(leaf, expected.dtype), expected.shape)

        return jax.tree.map(encode_leaf, state, self.state_shapes)

    def _decode_state(self, state: PyTree) -> PyTree:
        def decode_leaf(leaf: jax.Array, expected: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.random.wrap_key_data(leaf, dtype=expected.dtype) if _is_prng_key(expected) else leaf

        return jax.tree.map(decode_leaf, state, self.state_shapes)


def _is_prng_key(leaf: jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _derive_step_key(env_key: EnvKey, offset: jax.Array | int) -> jax.Array:
    # Threefry is a block cipher, so consecutive keys give independent streams and no split is needed.
    return jax.random.wrap_key_data(env_key + jnp.uint32(offset) * np.array([0, 1], np.uint32), impl="threefry2x32")


@contextmanager
def _reject_host_randomness(template: Template) -> Generator[None]:
    """Raise `InputError` if the body draws from a global generator, or from one that `template` refers to."""
    reachable = object_graph.iter_reachable(template.static, object_graph.get_referents)
    generators = [item for _, item in reachable if isinstance(item, object_graph.RandomGenerator)]

    def serialize_states() -> bytes:
        return pickle.dumps([object_graph.get_generator_state(generator) for generator in generators])

    initial_states = serialize_states()
    with global_rng.preserve_state() as has_drawn:
        yield
        if has_drawn() or serialize_states() != initial_states:
            raise InputError(
                "The compiled env draws from a generator of NumPy or Python. Its functions are traced once, so every "
                "step of every rollout would get the same number. Draw with jax.random from the argument key."
            )


@functools.lru_cache(maxsize=64)
def _trace_env(
    template: Template,
    spaces: Spaces,
    channels: tuple[str, ...],
    max_episode_steps: int | None,
    ends_at_truncation: bool,
    array_shapes: tuple[jax.ShapeDtypeStruct, ...],
    is_x64_enabled: bool,  # it changes the traced types, so it is part of the cache key
) -> TracedEnv:
    """Trace a reset and one step, to infer the types of the state and whether the env has action masks."""

    def run_first_step(env_arrays: list[jax.Array], env_key: EnvKey) -> tuple[PyTree, jax.Array | None, Any, Any]:
        env, key = template.join(env_arrays), _derive_step_key(env_key, 0)
        initial_state = env.reset(key)
        mask = env.action_mask(initial_state)
        replace(spaces, masked=mask is not None).flatten_observation(env.observe(initial_state), mask, jnp)
        action = spaces.action.unflatten(jnp.zeros(spaces.action.size), jnp)
        transition = Transition(*env.step(initial_state, action, key))
        # `where` promotes the dtypes and broadcasts the shapes of the two states.
        state = jax.tree.map(functools.partial(jnp.where, True), initial_state, transition.state)
        return state, mask, transition.reward, (transition.info or {}).get(REWARD_RESIDUAL_KEY)

    with _reject_host_randomness(template):
        state_shapes, mask, reward, residual = programs.infer_shapes(
            run_first_step, list(array_shapes), jax.ShapeDtypeStruct((2,), np.uint32)
        )
    is_masked = bool(spaces.action.option_counts) and (mask is not None or spaces.mask_in_observation)
    has_reward_residual = residual is not None or reward.dtype == np.float64
    return TracedEnv(
        template,
        replace(spaces, masked=is_masked),
        channels,
        max_episode_steps,
        ends_at_truncation,
        state_shapes,
        has_reward_residual,
    )
