"""The default estimator, which uses the score of every step of a random-horizon rollout."""

import copy
from typing import Any, Self

import numpy as np

from rpgrad.compilation.tracing import register_pytree
from rpgrad.errors import InputError, check_count, is_finite_number
from rpgrad.estimators.base import Estimator, SamplingDesign, Terms, ValueFunction, td_errors
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import StepArray


@register_pytree(dynamic=("law", "baseline"), static=("group_size",))
class AllSteps(Estimator):
    """With w_t = γ^t / S(t), ψ_k = ∇ log π(a_k | s_k) and δ_t = r_t + γ V(s_{t+1}) − V(s_t):

        Ĵ = V(s_0) + Σ_{t≤T} w_t δ_t          ĝ = Σ_{k≤T} ψ_k Σ_{k≤t≤T} w_t δ_t

    Both are unbiased for any bounded V that was fixed before the batch.

    `train` adapts each argument that is None, except `power`, from earlier batches. Elsewhere it takes its default.

    Args:
        group_size: the number of rollouts that share a horizon and the env's noise. From each rollout's sum at step k
            the mean of the others' is subtracted. This leave-one-out baseline cancels much of that noise without bias.
        baseline: the coefficient of the leave-one-out baseline.
        power, flat: the parameters of the survival function S, as in `HorizonLaw`.
        stratified: whether the horizons of a batch are stratified, which makes its groups dependent.
    """

    uses_critic = True

    def __init__(
        self,
        group_size: int | None = None,
        power: float | None = None,
        flat: float | None = None,
        stratified: bool | None = None,
        baseline: float | None = None,
    ) -> None:
        arguments = dict(group_size=group_size, power=power, flat=flat, stratified=stratified, baseline=baseline)  # noqa: C408
        self._fixed_arguments = {name: value for name, value in arguments.items() if value is not None}
        self._set_arguments(self._fixed_arguments)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._fixed_arguments.items())
        return f"{type(self).__name__}({arguments})"

    def _set_arguments(self, arguments: dict[str, Any]) -> None:
        self.group_size = check_count("group_size", arguments.get("group_size", 1))
        self.law = HorizonLaw(arguments.get("power", 1.0), arguments.get("flat", 0.0))
        self.stratified = arguments.get("stratified", False)
        self.baseline = arguments.get("baseline", 1.0)
        if not is_finite_number(self.baseline):
            raise InputError(f"baseline must be a number, not {self.baseline!r}.")

    @property
    def is_traceable(self) -> bool:
        return type(self) is AllSteps  # a subclass may compute its terms with NumPy

    def adapt(self, design: SamplingDesign) -> Self:
        group_size = self._fixed_arguments.get("group_size", design.group_size)
        correlation = design.shared_variance_fraction
        baseline = (group_size - 1) * correlation / (1 + max(group_size - 2, 0) * correlation)  # minimises the variance
        defaults = {"group_size": group_size, "flat": design.flat, "stratified": True, "baseline": baseline}
        adapted = copy.copy(self)
        adapted._set_arguments(defaults | self._fixed_arguments)
        adapted.adapted_law = adapted.law
        return adapted

    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        return Requests.of(rng, self.law.draw(rng, groups, gamma, self.stratified), self.group_size)

    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        errors, values = td_errors(batch, gamma, critic)
        weights = self.law.weights(batch.times, gamma)
        error_sums = batch.sums_to_go(weights * errors)
        value_estimates = (values[batch.starts] + error_sums[batch.starts]).reshape(-1, self.group_size).mean(axis=1)
        credit = (
            error_sums - self.baseline * compute_leave_one_out_mean(batch, error_sums, self.group_size)
        ) / self.group_size
        return Terms(credit, value_estimates, weights, errors)


def compute_leave_one_out_mean(batch: Batch, step_values: StepArray, group_size: int) -> StepArray | float:
    """Return the mean of `step_values` over the other rollouts of each step's group, at the same step index."""
    return (batch.sum_over_group(step_values) - step_values) / (group_size - 1) if group_size > 1 else 0.0
