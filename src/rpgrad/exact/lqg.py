"""Values, gradients and the optimum of linear-quadratic-Gaussian control, in float64.

Under a = −Ks + N(0, Σ), the cost from s is sᵀPs + c, with W the covariance of the noise and

    P = Q + KᵀRK + γ (A − BK)ᵀ P (A − BK)
    c = [tr(RΣ) + γ tr(P (BΣBᵀ + W))] / (1 − γ)
"""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import linalg

from rpgrad.envs.lqg import LQG
from rpgrad.errors import InputError, check_gamma
from rpgrad.exact.solution import LinearSolution
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy

type _Gain = Float[np.ndarray, "action state"]
type _ActionVector = Float[np.ndarray, " action"]
type _StateMatrix = Float[np.ndarray, "state state"]


def compute_state_values(env: LQG, policy: LinearGaussianPolicy, gamma: float, states: ArrayLike) -> np.ndarray:
    """Return V(s) for each row s of `states`."""
    cost_matrix, constant = _compute_cost_to_go(env, *_get_gain_and_variances(env, policy), gamma)
    states = np.asarray(states, float)
    return -((states @ cost_matrix * states).sum(axis=-1) + constant)


def value(env: LQG, policy: LinearGaussianPolicy, gamma: float) -> float:
    """Return J, the expected value of the initial state under `policy`."""
    cost_matrix, constant = _compute_cost_to_go(env, *_get_gain_and_variances(env, policy), gamma)
    return -float(np.trace(cost_matrix @ env.start) + constant)


def gradient(env: LQG, policy: LinearGaussianPolicy, gamma: float) -> tuple[_Gain, _ActionVector]:
    """Return ∂J/∂gain and ∂J/∂log_std at `policy`."""
    gain, variances = _get_gain_and_variances(env, policy)
    cost_matrix, _ = _compute_cost_to_go(env, gain, variances, gamma)
    closed_loop = env.A - env.B @ gain
    input_covariance = env.start + gamma / (1 - gamma) * _compute_disturbance_covariance(env, variances)
    second_moments = linalg.solve_discrete_lyapunov(np.sqrt(gamma) * closed_loop, input_covariance)  # Σ γᵗ E sₜsₜᵀ
    gain_gradient = -2 * (env.R @ gain - gamma * env.B.T @ cost_matrix @ closed_loop) @ second_moments
    log_std_gradient = -2 * variances * np.diag(env.R + gamma * env.B.T @ cost_matrix @ env.B) / (1 - gamma)
    return gain_gradient, log_std_gradient


def compute_optimum(env: LQG, gamma: float) -> LinearSolution:
    """Return the optimal gain and its value, from the discounted Riccati equation."""
    sqrt_gamma = np.sqrt(check_gamma(gamma))
    try:
        cost_matrix = linalg.solve_discrete_are(sqrt_gamma * env.A, sqrt_gamma * env.B, env.Q, env.R)
        gain = gamma * np.linalg.solve(env.R + gamma * env.B.T @ cost_matrix @ env.B, env.B.T @ cost_matrix @ env.A)
    except np.linalg.LinAlgError as error:
        raise InputError(f"This LQG has no stabilising optimum at gamma={gamma}: {error}") from error
    return LinearSolution(gain, value(env, LinearGaussianPolicy(gain, -np.inf), gamma))


def _get_gain_and_variances(env: LQG, policy: LinearGaussianPolicy) -> tuple[_Gain, _ActionVector]:
    if (gain := np.asarray(policy.gain, float)).shape != env.B.T.shape:
        raise InputError(f"The gain must have the shape {env.B.T.shape}, not {gain.shape}.")
    return gain, np.exp(2 * np.asarray(policy.log_std, float))


def _compute_disturbance_covariance(env: LQG, variances: _ActionVector) -> _StateMatrix:
    """Return BΣBᵀ + W, for Σ = diag(`variances`)."""
    return (env.B * variances) @ env.B.T + env.noise


def _compute_cost_to_go(env: LQG, gain: _Gain, variances: _ActionVector, gamma: float) -> tuple[_StateMatrix, float]:
    """Return P and c."""
    discounted_closed_loop = np.sqrt(check_gamma(gamma)) * (env.A - env.B @ gain)
    if np.abs(np.linalg.eigvals(discounted_closed_loop)).max() >= 1:
        raise InputError(f"Under this gain the state grows faster than gamma={gamma} discounts it.")
    cost_matrix = linalg.solve_discrete_lyapunov(discounted_closed_loop.T, env.Q + gain.T @ env.R @ gain)
    disturbance_covariance = _compute_disturbance_covariance(env, variances)
    noise_cost = np.diag(env.R) @ variances + gamma * np.trace(cost_matrix @ disturbance_covariance)
    return cost_matrix, noise_cost / (1 - gamma)
