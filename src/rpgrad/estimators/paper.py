"""Algorithms 1 and 2 of Zhang, Koppel, Zhu and Başar, as published. `updates.plain` implements their update."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rpgrad.errors import InputError
from rpgrad.estimators.base import Estimator, Terms, ValueFunction
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import RolloutArray, StepArray

STATE_LAW = HorizonLaw(power=1)  # T ~ Geom(1 − γ)
Q_LAW = HorizonLaw(power=0.5)  # T′ ~ Geom(1 − γ^½), whose weights γ^t / S(t) are γ^(t/2)


def draw_step_counts(law: HorizonLaw, rng: np.random.Generator, count: int, gamma: float) -> RolloutArray:
    """Draw `count` horizons from `law` and round them down, which gives a geometric distribution on 0, 1, …"""
    return np.floor(law.draw(rng, count, gamma))


def estimate_q_values(batch: Batch, start_indices: RolloutArray, gamma: float, law: HorizonLaw = Q_LAW) -> RolloutArray:
    """Return Q̂(s, a) = Σ_{t=0}^{T′} γ^(t/2) R(s_t, a_t) for each rollout (Algorithm 1, EstQ).

    (s, a) is the rollout's step at `start_indices`, after which the rollout continues for T′ ~ Geom(1 − γ^½) steps.
    """
    if batch.duration is not None:
        raise InputError(
            f"The paper's estimators count steps. With duration={batch.duration!r}, use the estimator all-steps."
        )
    offsets = batch.step_numbers - batch.spread(start_indices)
    return batch.totals((offsets >= 0) * law.weights(np.maximum(offsets, 0), gamma) * batch.rewards)


def compute_single_step_credit(
    batch: Batch, step_indices: RolloutArray, estimates: RolloutArray, gamma: float
) -> StepArray:
    """Return the credit that gives `estimates` / (1 − γ) · ∇ log π(a_T | s_T), where T is `step_indices`.

    A rollout that terminated before T has no such step, and contributes a zero gradient.
    """
    return (batch.step_numbers == batch.spread(step_indices)) * batch.spread(estimates / (1 - gamma))


@dataclass(frozen=True)
class RPG(Estimator):
    """Algorithm 2's gradient: ∇̂J = Q̂(s_T, a_T) ∇ log π(a_T | s_T) / (1 − γ), with T ~ Geom(1 − γ).

    Attributes:
        offset: a constant added to every reward, so that all have the same sign, as MRPG's analysis assumes.
            It is added after termination too, so it changes the variance and not the mean.
    """

    offset: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.offset, int | float) and math.isfinite(self.offset)):
            raise InputError(f"offset must be a finite number, not {self.offset!r}.")

    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        step_indices = draw_step_counts(STATE_LAW, rng, groups, gamma)
        q_horizons = draw_step_counts(Q_LAW, rng, groups, gamma)
        return replace(Requests.of(rng, step_indices + q_horizons), notes={"T": step_indices})

    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        step_indices = batch.requests.notes["T"]
        weight_sums = Q_LAW.weight_sums(batch.requests.horizons - step_indices, gamma)
        q_values = estimate_q_values(batch, step_indices, gamma) + self.offset * weight_sums
        is_in_prefix = batch.step_numbers <= batch.spread(step_indices)  # true for step k with probability γ^k
        credit = compute_single_step_credit(batch, step_indices, q_values, gamma)
        return Terms(credit, batch.totals(is_in_prefix * batch.rewards), is_in_prefix)
