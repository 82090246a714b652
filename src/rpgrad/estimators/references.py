"""The biased estimators in common use, as references for comparison."""

from dataclasses import dataclass

import numpy as np

from rpgrad.errors import InputError, check_count
from rpgrad.estimators.all_steps import compute_leave_one_out_mean
from rpgrad.estimators.base import Estimator, Terms, ValueFunction, td_errors
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import StepArray

_GEOMETRIC_LAW = HorizonLaw(power=1)  # S(t) = γ^t, so every weight γ^t / S(t) is 1


@dataclass(frozen=True)
class Reinforce(Estimator):
    """Williams's estimator on rollouts truncated after H steps: ĝ = Σ_{k<H} ψ_k Σ_{k≤t<H} γ^t r_t.

    Its mean is the gradient of the H-step value, not of J.

    Attributes:
        horizon: H. By default EstQ's mean length 1 / (1 − γ^½), which is the paper's 66 at γ = 0.97.
        discounted: False weights the reward by γ^(t−k), which omits γ^k from step k as most libraries do.
    """

    horizon: int | None = None
    discounted: bool = True

    def __post_init__(self) -> None:
        _check_arguments(self.horizon, self.discounted)

    def get_horizon(self, gamma: float) -> int:
        return self.horizon or round(1 / (1 - gamma**0.5))

    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        return _plan_fixed_horizon(rng, groups, self.get_horizon(gamma))

    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        returns = compute_discounted_sums(batch, batch.rewards, batch.discounts(gamma))
        visits = gamma**batch.times if self.discounted else np.ones(batch.steps)
        return Terms(visits * returns, returns[batch.starts], visits)


@dataclass(frozen=True)
class GAE(Estimator):
    """Generalised advantage estimation (Schulman et al. 2016): ĝ = Σ_{k<H} ψ_k Σ_{k≤t<H} (γλ)^(t−k) δ_t.

    It has three sources of bias: λ < 1 and truncation at H both bootstrap from the critic, and step k lacks γ^k.

    Attributes:
        lam: λ, from 0 to 1.
        discounted: True keeps γ^k. Unless `horizon` is given, the horizon is then random as in `all-steps`,
            which leaves λ < 1 as the only source of bias.
        horizon: H. By default 2 / (1 − γ).
        group_size: as in `AllSteps`.
    """

    lam: float = 0.95
    discounted: bool = False
    horizon: int | None = None
    group_size: int = 1
    uses_critic = True

    def __post_init__(self) -> None:
        _check_arguments(self.horizon, self.discounted)
        check_count("group_size", self.group_size)
        if not (isinstance(self.lam, int | float) and 0 <= self.lam <= 1):
            raise InputError(f"lam must lie between 0 and 1, not {self.lam!r}.")

    def get_horizon(self, gamma: float) -> int | None:
        """Return H, or None if the horizon is random."""
        return self.horizon or (None if self.discounted else round(2 / (1 - gamma)))

    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        if step_count := self.get_horizon(gamma):
            return _plan_fixed_horizon(rng, groups, step_count, self.group_size)
        return Requests.of(rng, _GEOMETRIC_LAW.draw(rng, groups, gamma), self.group_size)

    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        errors, values = td_errors(batch, gamma, critic)
        # With a random horizon, the survival probability γ^t replaces the discount.
        discount = gamma if self.get_horizon(gamma) else 1.0
        weights = discount**batch.times
        visits = weights if self.discounted else np.ones(batch.steps)
        credit = visits * compute_discounted_sums(batch, errors, self.lam * batch.discounts(discount))
        value_estimates = values[batch.starts] + batch.totals(weights * errors)
        return Terms(
            (credit - compute_leave_one_out_mean(batch, credit, self.group_size)) / self.group_size,
            value_estimates.reshape(-1, self.group_size).mean(axis=1),
            visits,
        )


def compute_discounted_sums(batch: Batch, step_values: StepArray, discounts: StepArray) -> StepArray:
    """Solve x_k = step_values_k + discounts_k · x_{k+1} within each rollout, by a recursive-doubling scan."""
    sums, factors, stride = np.array(step_values, float), np.array(discounts, float), 1
    factors[batch.lasts] = 0
    while stride < batch.lengths.max():
        sums[:-stride] += factors[:-stride] * sums[stride:]
        factors[:-stride] *= factors[stride:]
        stride *= 2
    return sums


def _plan_fixed_horizon(rng: np.random.Generator, group_count: int, step_count: int, group_size: int = 1) -> Requests:
    return Requests.of(rng, np.full(group_count, step_count - 1), group_size)


def _check_arguments(horizon: int | None, discounted: bool) -> None:
    if horizon is not None:
        check_count("horizon", horizon)
    if not isinstance(discounted, bool):
        raise InputError(f"discounted must be true or false, not {discounted!r}.")
