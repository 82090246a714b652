"""Linear-quadratic-Gaussian control: a continuous problem with an exact solution."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.envs.outcomes import to_float_array
from rpgrad.errors import InputError


class LQG(CompiledEnv):
    """s′ = A s + B a + N(0, noise), with reward −(sᵀQs + aᵀRa) and s₀ ~ N(0, start).

    A scalar `Q`, `R`, `noise` or `start` denotes that multiple of the identity matrix.
    """

    A: Float[np.ndarray, "state state"]
    B: Float[np.ndarray, "state action"]
    Q: Float[np.ndarray, "state state"]
    R: Float[np.ndarray, "action action"]
    noise: Float[np.ndarray, "state state"]
    start: Float[np.ndarray, "state state"]
    noise_root: Float[np.ndarray, "state state"]
    start_root: Float[np.ndarray, "state state"]

    def __init__(
        self,
        A: ArrayLike = ((0.9, 0.2), (0.0, 0.8)),
        B: ArrayLike = ((0.0,), (0.5,)),
        Q: ArrayLike = 1.0,
        R: ArrayLike = 0.5,
        noise: ArrayLike = 0.04,
        start: ArrayLike = 1.0,
    ) -> None:
        self.A, self.B = np.atleast_2d(to_float_array("A", A), to_float_array("B", B))
        if self.B.ndim != 2 or not self.B.size or self.A.shape != (len(self.B),) * 2:
            raise InputError(f"A must be n × n and B must be n × m, not {self.A.shape} and {self.B.shape}.")
        if not (np.isfinite(self.A).all() and np.isfinite(self.B).all()):
            raise InputError("A and B must be finite.")
        state_size, action_size = self.B.shape
        self.Q = _check_positive_semidefinite("Q", Q, state_size)
        self.R = _check_positive_semidefinite("R", R, action_size)
        self.noise = _check_positive_semidefinite("noise", noise, state_size)
        self.start = _check_positive_semidefinite("start", start, state_size)
        self.noise_root, self.start_root = _compute_square_root(self.noise), _compute_square_root(self.start)

    @property
    def observation_space(self) -> gym.spaces.Box:
        return gym.spaces.Box(-np.inf, np.inf, self.B.shape[:1])

    @property
    def action_space(self) -> gym.spaces.Box:
        return gym.spaces.Box(-np.inf, np.inf, self.B.shape[1:])

    def reset(self, key: jax.Array) -> jax.Array:
        return jnp.dot(self.start_root, jax.random.normal(key, self.B.shape[:1]))

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Transition:
        cost = state @ self.Q @ state + action @ self.R @ action
        disturbance = jnp.dot(self.noise_root, jax.random.normal(key, state.shape))
        return Transition(self.A @ state + self.B @ action + disturbance, -cost)


def _check_positive_semidefinite(name: str, value: ArrayLike, size: int) -> Float[np.ndarray, "size size"]:
    matrix = to_float_array(name, value)
    matrix = np.diag(np.full(size, matrix)) if matrix.ndim == 0 else matrix
    if matrix.shape != (size, size) or not np.isfinite(matrix).all():
        raise InputError(f"{name} must be a finite number or a finite {size} × {size} matrix.")
    tolerance = 1e-6 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > tolerance or np.linalg.eigvalsh(matrix).min() < -tolerance:
        raise InputError(f"{name} must be symmetric, with no negative eigenvalue.")
    return (matrix + matrix.T) / 2


def _compute_square_root(covariance: Float[np.ndarray, "size size"]) -> Float[np.ndarray, "size size"]:
    """Return L with L Lᵀ = `covariance`. Unlike a Cholesky factorisation, this supports a singular matrix."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(eigenvalues.clip(0))
