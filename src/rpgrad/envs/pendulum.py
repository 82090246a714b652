"""The pendulum swing-up task. The state is (angle from upright, angular velocity)."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.errors import check_positive

_GRAVITY = 10.0
_STEP_SECONDS = 0.05
_MAX_SPEED = 8.0

type _State = tuple[jax.Array, jax.Array]


def wrap_angle(angle: jax.Array) -> jax.Array:
    """Return the angle in [-π, π] that is equivalent to `angle`."""
    return angle - 2 * np.pi * jax.lax.floor(angle / (2 * np.pi) + 0.5)


class _Pendulum(CompiledEnv):
    max_torque: float

    def __check_init__(self) -> None:
        check_positive("max_torque", self.max_torque)

    @property
    def observation_space(self) -> gym.Space:
        high = np.array([1, 1, _MAX_SPEED], np.float32)
        return gym.spaces.Box(-high, high)

    @property
    def action_space(self) -> gym.Space:
        return gym.spaces.Box(-self.max_torque, self.max_torque, (1,))

    @property
    def episode_steps(self) -> int:
        return 200

    def reset(self, key: jax.Array) -> _State:
        angle, velocity = jax.random.uniform(key, (2,), minval=-1.0, maxval=1.0)
        return np.pi * angle, velocity

    def observe(self, state: _State) -> jax.Array:
        angle, velocity = state
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), velocity])

    def _apply_torque(self, state: _State, action: jax.Array) -> tuple[jax.Array, ...]:
        """Return the cost of the step, and the next angular velocity before and after clipping."""
        angle, velocity = state
        torque = jnp.clip(action[0], -self.max_torque, self.max_torque)
        cost = angle**2 + 0.1 * velocity**2 + 0.001 * torque**2
        unclipped_velocity = velocity + (1.5 * _GRAVITY * jnp.sin(angle) + 3 * torque) * _STEP_SECONDS
        return cost, unclipped_velocity, jnp.clip(unclipped_velocity, -_MAX_SPEED, _MAX_SPEED)


class Pendulum(_Pendulum):
    """The dynamics and reward of Gymnasium's Pendulum-v1."""

    max_torque: float = 2.0

    def step(self, state: _State, action: jax.Array, key: jax.Array) -> Transition:
        cost, _, velocity = self._apply_torque(state, action)
        return Transition((wrap_angle(state[0] + velocity * _STEP_SECONDS), velocity), -cost)


class PaperPendulum(_Pendulum):
    """The task in section V of Zhang, Koppel, Zhu and Başar: Gym's Pendulum-v0 with every reward 0.5 lower.

    The paper states a torque limit of 20, which makes the swing-up easy; Gym's own is `max_torque=2`.
    Unlike v1, v0 integrates the angle with the new angular velocity before clipping it.
    """

    max_torque: float = 20.0

    def step(self, state: _State, action: jax.Array, key: jax.Array) -> Transition:
        cost, unclipped_velocity, velocity = self._apply_torque(state, action)
        return Transition((wrap_angle(state[0] + unclipped_velocity * _STEP_SECONDS), velocity), -cost - 0.5)
