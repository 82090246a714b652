"""The acrobot swing-up task. The state is (shoulder angle, elbow angle, and their angular velocities)."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.envs.pendulum import wrap_angle

_GRAVITY = 9.8
_STEP_SECONDS = 0.2
_MAX_SPEEDS = (4 * np.pi, 9 * np.pi)
# Classic Runge-Kutta: each stage's weight, and the time offset of the next stage.
_RK4_COEFFICIENTS = _STEP_SECONDS * np.array([[1 / 6, 1 / 2], [1 / 3, 1 / 2], [1 / 3, 1], [1 / 6, 0]], np.float32)

type _State = tuple[jax.Array, ...]


class Acrobot(CompiledEnv):
    """The dynamics and reward of Gymnasium's Acrobot-v1."""

    @property
    def observation_space(self) -> gym.Space:
        high = np.array([1, 1, 1, 1, *_MAX_SPEEDS], np.float32)
        return gym.spaces.Box(-high, high)

    @property
    def action_space(self) -> gym.Space:
        return gym.spaces.Discrete(3)

    @property
    def episode_steps(self) -> int:
        return 500

    def reset(self, key: jax.Array) -> _State:
        return tuple(jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1))

    def observe(self, state: _State) -> jax.Array:
        shoulder, elbow, *velocities = state
        return jnp.stack([jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *velocities])

    def step(self, state: _State, action: jax.Array, key: jax.Array) -> Transition:
        def integrate_stage(
            carry: tuple[_State, _State], coefficients: jax.Array | np.ndarray
        ) -> tuple[tuple[_State, _State], None]:
            next_state, stage_state = carry
            derivatives = _compute_derivatives(stage_state, action - 1.0)
            next_state = _apply_euler_step(next_state, derivatives, coefficients[0])
            return (next_state, _apply_euler_step(state, derivatives, coefficients[1])), None

        # The scan makes the compiled program a quarter of the size of an unrolled loop.
        ((shoulder, elbow, *velocities), _), _ = jax.lax.scan(integrate_stage, (state, state), _RK4_COEFFICIENTS)
        velocities = [
            jnp.clip(velocity, -limit, limit) for velocity, limit in zip(velocities, _MAX_SPEEDS, strict=True)
        ]
        reached_goal = -jnp.cos(shoulder) - jnp.cos(shoulder + elbow) > 1
        return Transition((wrap_angle(shoulder), wrap_angle(elbow), *velocities), reached_goal - 1.0, reached_goal)


def _apply_euler_step(state: _State, derivatives: _State, seconds: jax.Array) -> _State:
    return tuple(value + seconds * derivative for value, derivative in zip(state, derivatives, strict=True))


def _compute_derivatives(state: _State, torque: jax.Array) -> _State:
    """Return d`state`/dt, from Sutton and Barto (1998), for links of unit mass, length and moment of inertia."""
    shoulder, elbow, shoulder_velocity, elbow_velocity = state
    cos, half_sin = jnp.cos(elbow), 0.5 * jnp.sin(elbow)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    elbow_bias_torque = 0.5 * _GRAVITY * jnp.sin(shoulder + elbow)
    coriolis_torque = half_sin * elbow_velocity * (elbow_velocity + 2 * shoulder_velocity)
    shoulder_bias_torque = 1.5 * _GRAVITY * jnp.sin(shoulder) + elbow_bias_torque - coriolis_torque
    coupling_ratio = coupling / inertia
    net_torque = torque + coupling_ratio * shoulder_bias_torque - half_sin * shoulder_velocity**2 - elbow_bias_torque
    elbow_acceleration = net_torque / (1.25 - coupling_ratio * coupling)
    shoulder_acceleration = -coupling_ratio * elbow_acceleration - shoulder_bias_torque / inertia
    return shoulder_velocity, elbow_velocity, shoulder_acceleration, elbow_acceleration
