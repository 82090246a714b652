"""The cart-pole balancing task. The state is (position, velocity, angle, angular velocity)."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from rpgrad.envs.compiled import CompiledEnv, Transition

_GRAVITY = 9.8
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_HALF_LENGTH = 0.5
_FORCE = 10.0
_STEP_SECONDS = 0.02
_MAX_POSITION = 2.4
_MAX_ANGLE = 12 * np.pi / 180


class CartPole(CompiledEnv):
    """The dynamics and reward of Gymnasium's CartPole-v1."""

    @property
    def observation_space(self) -> gym.Space:
        high = np.array([2 * _MAX_POSITION, np.inf, 2 * _MAX_ANGLE, np.inf], np.float32)
        return gym.spaces.Box(-high, high)

    @property
    def action_space(self) -> gym.Space:
        return gym.spaces.Discrete(2)

    @property
    def episode_steps(self) -> int:
        return 500

    def reset(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Transition:
        _, velocity, angle, angular_velocity = state
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        pole_mass_fraction = _POLE_MASS / _TOTAL_MASS
        applied_force_per_mass = (2 * action - 1) * (_FORCE / _TOTAL_MASS)
        force_per_mass = applied_force_per_mass + pole_mass_fraction * _HALF_LENGTH * angular_velocity**2 * sin
        angular_acceleration = (_GRAVITY * sin - cos * force_per_mass) / (
            _HALF_LENGTH * (4 / 3 - pole_mass_fraction * cos**2)
        )
        acceleration = force_per_mass - pole_mass_fraction * _HALF_LENGTH * angular_acceleration * cos
        state = state + _STEP_SECONDS * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        return Transition(state, 1.0, (abs(state[0]) > _MAX_POSITION) | (abs(state[2]) > _MAX_ANGLE))
