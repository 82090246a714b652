"""The Gymnasium interface to a compiled env, for code that steps a single env from Python."""

from typing import Any

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, UInt32

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.spaces import MASK_KEY, Layout

type _KeyData = UInt32[np.ndarray, " word"]


class GymnasiumView(gym.Env):
    """Wraps a compiled env, with no time limit. An action mask is returned as `info["action_mask"]`."""

    def __init__(self, env: CompiledEnv) -> None:
        self.env, self.state = env, None
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._observation_layout = Layout.from_space(env.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, outputs = _reset_env(self.env, self._sample_key_data())
        observation, info = jax.tree.map(_to_numpy, outputs)
        return self._observation_layout.order_keys(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = jax.tree.map(np.asarray, action)
        self.state, outputs = _step_env(self.env, self.state, action, self._sample_key_data())
        observation, info, reward, terminated = jax.tree.map(_to_numpy, outputs)
        return self._observation_layout.order_keys(observation), float(reward), bool(terminated), False, info

    def _sample_key_data(self) -> _KeyData:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


@eqx.filter_jit
def _reset_env(env: CompiledEnv, key_data: _KeyData) -> tuple[PyTree, PyTree]:
    state = env.reset(_wrap_key_data(key_data))
    return jax.tree.map(jnp.asarray, state), _get_observation_and_info(env, state, {})


@eqx.filter_jit
def _step_env(env: CompiledEnv, state: PyTree, action: Any, key_data: _KeyData) -> tuple[PyTree, PyTree]:
    action = Layout.from_space(env.action_space).order_keys(action)
    state, reward, terminated, info = env.step(state, action, _wrap_key_data(key_data))
    observation, info = _get_observation_and_info(env, state, dict(info or {}))
    return jax.tree.map(jnp.asarray, state), (observation, info, reward, terminated)


def _wrap_key_data(key_data: _KeyData) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")


def _get_observation_and_info(env: CompiledEnv, state: PyTree, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = env.action_mask(state)
    return env.observe(state), info if mask is None else {**info, MASK_KEY: mask}


def _to_numpy(leaf: jax.Array) -> np.ndarray | np.generic:
    return np.array(leaf)[()]
