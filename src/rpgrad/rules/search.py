"""A Gaussian search distribution in the unit cube, updated from a local quadratic model of all returns so far.

The points of a group use common random numbers, so the model is fitted only to differences within groups. The
Gaussian contracts along an axis while the curvature there is significant, so its width tracks the uncertainty
about the optimum.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from rpgrad.type_aliases import ParameterVector

type GroupPoints = Float[np.ndarray, "group sample parameter"]
type GroupValues = Float[np.ndarray, "group sample"]
type _AxisVector = Float[np.ndarray, " axis"]
type _AxisMatrix = Float[np.ndarray, "parameter axis"]

GROUP_SIZE = 4
_TRUST_RADIUS = 1.5  # in standard deviations
_TARGET_CURVATURE_Z_SCORE = 1.5  # an axis contracts above this, and expands below it
# Factors on the standard deviation of an axis, per iteration.
_MIN_SCALE_FACTOR = 0.7
_MAX_SCALE_FACTOR = 1.1
_EXPANSION_FACTOR = 1.3  # replaces the above if the trust region limits the step
_MIN_STD = 1e-7
_MAX_STD = 0.5
_KERNEL_BANDWIDTH = 3.0  # of the regression weights, in standard deviations
_MIN_REGRET_CAP = 3.0  # in median regrets
_REGRET_CAP_RAMP_GROUPS = 100  # after this many groups, a regret as large as the return itself is not clipped


class _QuadraticModel(NamedTuple):
    """return(u) = slopes · u − Σ curvatures · u² / 2, where u is a whitened offset in the eigenbasis `axes`."""

    axes: _AxisMatrix
    slopes: _AxisVector
    curvatures: _AxisVector
    slope_stderrs: _AxisVector
    curvature_stderrs: _AxisVector


@dataclass(frozen=True)
class SearchState:
    """The distribution mean + covariance_root @ N(0, I), and all `points` evaluated so far with their `returns`."""

    mean: ParameterVector
    covariance_root: _AxisMatrix
    points: GroupPoints
    returns: GroupValues

    @classmethod
    def create_initial(cls, mean: ParameterVector, stds: ParameterVector) -> Self:
        return cls(mean, np.diag(stds), np.empty((0, GROUP_SIZE, len(mean))), np.empty((0, GROUP_SIZE)))

    def sample_points(self, rng: np.random.Generator) -> GroupPoints:
        """Return the groups of points to evaluate next. Each group consists of antithetic pairs."""
        dimension = len(self.mean)
        group_count = max(dimension * (dimension + 3) // 8 + 1, 2, len(self.points) // 10)
        noise = rng.standard_normal((group_count, GROUP_SIZE // 2, dimension))
        return np.clip(self.mean + np.concatenate([noise, -noise], axis=1) @ self.covariance_root.T, 0, 1)

    def update_distribution(self, points: GroupPoints, returns: GroupValues) -> Self:
        """Return the state after observing `returns` at `points`. A divergent rollout has the return −inf."""
        state = replace(
            self, points=np.concatenate([self.points, points]), returns=np.concatenate([self.returns, returns])
        )
        if state._is_on_plateau():
            return replace(state, covariance_root=_clip_singular_values(self.covariance_root * _EXPANSION_FACTOR**2))
        model = state._fit_model()
        covariance_root = self.covariance_root @ model.axes
        step = _solve_trust_region_step(model, self.mean, covariance_root)
        curvature_z_scores = np.maximum(model.curvatures, 0) / model.curvature_stderrs
        scale_factors = (_TARGET_CURVATURE_Z_SCORE / np.maximum(curvature_z_scores, 1e-9)) ** 0.3
        scale_factors = np.clip(scale_factors, _MIN_SCALE_FACTOR, _MAX_SCALE_FACTOR)
        should_expand = (np.abs(step) > 0.7 * _TRUST_RADIUS) & (np.abs(model.slopes) > 2 * model.slope_stderrs)
        scale_factors = np.where(should_expand, _EXPANSION_FACTOR, scale_factors)
        return replace(
            state,
            mean=np.clip(self.mean + covariance_root @ step, 0, 1),
            covariance_root=_clip_singular_values(covariance_root * scale_factors),
        )

    def _is_on_plateau(self) -> bool:
        """Return whether the returns are constant within each recent group."""
        recent_returns = self.returns[-max(6, len(self.returns) // 10) :]
        return bool((recent_returns == recent_returns[:, :1]).all())

    def _fit_model(self) -> _QuadraticModel:
        """Fit the model by kernel-weighted ridge regression, with a fixed effect per group."""
        dimension = len(self.mean)
        offsets = (self.points - self.mean) @ np.linalg.inv(self.covariance_root).T
        weights = np.exp(-0.5 * (offsets**2).sum(axis=-1) / (_KERNEL_BANDWIDTH**2 * max(dimension / 2, 1))) + 1e-100
        rows, columns = np.triu_indices(dimension)
        quadratic_features = offsets[..., rows] * offsets[..., columns] * np.where(rows == columns, -0.5, -1)
        data = np.concatenate([offsets, quadratic_features, -self._compute_regrets(weights)[..., None]], axis=-1)
        normalised_weights = weights / weights.sum(axis=1, keepdims=True)
        data -= (normalised_weights[..., None] * data).sum(axis=1, keepdims=True)
        data = data.reshape(weights.size, -1)
        degrees_of_freedom = (weights * (1 - normalised_weights)).sum()
        features, targets, weights = data[:, :-1], data[:, -1], weights.ravel()

        inverse_gram = np.linalg.inv(features.T * weights @ features + 0.1 * np.eye(features.shape[1]))
        coefficients = inverse_gram @ (features.T @ (weights * targets))
        residuals = targets - features @ coefficients
        noise_variance = weights @ residuals**2 / max(degrees_of_freedom - len(inverse_gram), 1) + 1e-300

        hessian = np.zeros((dimension, dimension))
        hessian[rows, columns] = hessian[columns, rows] = coefficients[dimension:]
        curvatures, axes = np.linalg.eigh(hessian)
        curvature_contrasts = axes[rows] * axes[columns] * np.where(rows == columns, 1, 2)[:, None]
        slope_stderrs, curvature_stderrs = (
            np.sqrt(noise_variance * np.einsum("ia,ij,ja->a", contrasts, inverse_gram[block, block], contrasts))
            for contrasts, block in ((axes, slice(dimension)), (curvature_contrasts, slice(dimension, None)))
        )
        return _QuadraticModel(axes, coefficients[:dimension] @ axes, curvatures, slope_stderrs, curvature_stderrs)

    def _compute_regrets(self, weights: GroupValues) -> GroupValues:
        """Return each point's regret against the best return of its group, capped and divided by the median regret.

        The cap stops an unstable point from dominating the fit. It grows with the sample size, so that rare large
        costs eventually get their full weight.
        """
        returns = np.maximum(self.returns, -1e100)
        best_returns = returns.max(axis=1, keepdims=True)
        regrets = best_returns - returns
        if not (has_regret := regrets > 0).any():
            return regrets
        median_regret, median_magnitude = (
            np.quantile(values[has_regret], 0.5, weights=weights[has_regret], method="inverted_cdf")
            for values in (regrets, np.broadcast_to(np.abs(best_returns), regrets.shape))
        )
        ramp = np.arange(len(regrets))[:, None] / _REGRET_CAP_RAMP_GROUPS
        caps = median_regret * max(_MIN_REGRET_CAP, weights.sum() / 8) + median_magnitude * ramp**3
        return np.minimum(regrets, caps) / median_regret


def _solve_trust_region_step(
    model: _QuadraticModel, mean: ParameterVector, covariance_root: _AxisMatrix
) -> _AxisVector:
    """Maximise `model` within the trust region and the unit cube. Larger standard errors shorten the step."""
    from scipy.optimize import LinearConstraint, NonlinearConstraint, minimize

    curvatures = np.maximum(np.maximum(model.curvatures, model.curvature_stderrs), model.slope_stderrs)
    scale = np.abs(model.slopes).max() + curvatures.max()
    slopes, curvatures = model.slopes / scale, curvatures / scale
    stds = np.linalg.norm(covariance_root, axis=1)
    constraints = (
        LinearConstraint(covariance_root / stds[:, None], -mean / stds, (1 - mean) / stds),
        NonlinearConstraint(lambda step: step @ step, -np.inf, _TRUST_RADIUS**2, jac=lambda step: 2 * step),
    )

    def compute_loss_and_gradient(step: _AxisVector) -> tuple[np.ndarray, _AxisVector]:
        return curvatures @ step**2 / 2 - slopes @ step, curvatures * step - slopes

    return minimize(compute_loss_and_gradient, np.zeros(len(mean)), jac=True, method="SLSQP", constraints=constraints).x


def _clip_singular_values(covariance_root: _AxisMatrix) -> _AxisMatrix:
    directions, stds, _ = np.linalg.svd(covariance_root)
    return directions * np.clip(stds, _MIN_STD, _MAX_STD)
