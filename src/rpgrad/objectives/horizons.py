"""The distribution of the random horizon, and the importance weights that correct for it."""

import math
from dataclasses import dataclass

import numpy as np

from rpgrad.compilation.tracing import get_namespace, register_pytree
from rpgrad.errors import InputError, check_positive, is_finite_number
from rpgrad.type_aliases import RolloutArray


def half_life(time: float) -> float:
    """Return the discount factor γ that halves a reward's weight after `time` steps, or units of a `duration`."""
    return 0.5 ** (1 / check_positive("half_life", time))


@register_pytree(dynamic=("power", "flat"))
@dataclass(frozen=True)
class HorizonLaw:
    """The survival function S(t) = P(T ≥ t) = min(1, γ^(power · t) · e^(power · flat)).

    It is 1 for `flat` time constants −1 / log γ, and then decays with the ratio q = γ^power. A step that
    begins at time t is taken if t ≤ T, so with unit steps and `flat` 0, ⌊T⌋ is geometric from 0.
    The paper uses `power` 1 and 1/2. Above 1 the weights would be unbounded.
    """

    power: float = 1.0
    flat: float = 0.0

    def __post_init__(self) -> None:
        are_finite = is_finite_number(self.power) and is_finite_number(self.flat)
        if not (are_finite and 0 < self.power <= 1 and self.flat >= 0):
            raise InputError(f"HorizonLaw requires 0 < power <= 1 and flat >= 0, not {self}.")

    def draw(self, rng: np.random.Generator, count: int, gamma: float, stratified: bool = False) -> RolloutArray:
        """Draw `count` horizons. If `stratified`, each has the same marginal distribution, but they are dependent."""
        uniforms = 1 - rng.random(count)
        if stratified:
            uniforms = (rng.permutation(count) + uniforms) / count
        return (self.flat - np.log(uniforms) / self.power) / -math.log(gamma)

    def weights(self, times: np.ndarray, gamma: float) -> np.ndarray:
        """Return w_t = γ^t / S(t) for each t in `times`."""
        xp = get_namespace(times, gamma)
        log_discount = times * xp.log(gamma)
        return xp.exp(log_discount - self.log_survival(log_discount))

    def log_survival(self, log_discount: np.ndarray) -> np.ndarray:
        """Return log S(t), where `log_discount` is log γ^t."""
        return self.power * get_namespace(log_discount).minimum(log_discount + self.flat, 0)

    def mean_steps(self, gamma: float) -> float:
        """Return the approximate mean number of unit steps in a rollout that never terminates."""
        return 0.5 + (self.flat + 1 / self.power) / -math.log(gamma)

    def weight_sums(self, horizons: RolloutArray, gamma: float) -> RolloutArray:
        """Return Σ w_t over t = 0, 1, … ≤ T for each T in `horizons`. Its mean is 1 / (1 − γ)."""
        log_gamma = math.log(gamma)
        flat_step_count = math.floor(self.flat / -log_gamma) + 1
        tail_step_counts = np.maximum(np.floor(horizons) + 1 - flat_step_count, 0)
        log_ratio = (1 - self.power) * log_gamma
        tail_sums = np.expm1(tail_step_counts * log_ratio) / math.expm1(log_ratio) if log_ratio else tail_step_counts
        flat_sum = math.expm1(flat_step_count * log_gamma) / math.expm1(log_gamma)
        return flat_sum + self.weights(np.array(flat_step_count), gamma) * tail_sums
