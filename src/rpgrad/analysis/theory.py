"""The paper's constants and convergence rates for Algorithm 2: `estimator="rpg"` with `update="plain"`."""

import math
from dataclasses import dataclass
from typing import Self

from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError, check_count, check_positive
from rpgrad.objectives.settings import resolve_objective

_MAX_ITERATIONS = 10**300


@dataclass(frozen=True, init=False)
class Bounds:
    """The bounds that follow from Assumption 1. They are worst cases, often loose by orders of magnitude.

    Attributes:
        reward: U_R, a bound on |r|.
        score: B_Θ, a bound on ‖∇ log π(a | s)‖.
        score_lipschitz: L_Θ, a Lipschitz constant of ∇ log π(a | s) in θ.
        gamma: the discount factor. `half_life` may be given instead.
    """

    reward: float
    score: float
    score_lipschitz: float
    gamma: float

    def __init__(
        self,
        reward: float,
        score: float,
        score_lipschitz: float,
        gamma: float | None = None,
        *,
        half_life: float | None = None,
    ) -> None:
        object.__setattr__(self, "gamma", resolve_objective(gamma, None, half_life=half_life).gamma)
        for name, value in {"reward": reward, "score": score, "score_lipschitz": score_lipschitz}.items():
            check_positive(name, value)
            object.__setattr__(self, name, value)

    @classmethod
    def of_table(cls, mdp: TabularMDP, gamma: float | None = None, *, half_life: float | None = None) -> Self:
        """Return the bounds for a `TabularPolicy` on `mdp`. A softmax has B_Θ = √2 and L_Θ = 1/2."""
        if not isinstance(mdp, TabularMDP):
            raise InputError(f"mdp must be a TabularMDP, not {mdp!r}.")
        return cls(float(abs(mdp.rewards).max()), math.sqrt(2), 0.5, gamma, half_life=half_life)

    @property
    def value(self) -> float:
        """Equation (3): |J|, |V| and |Q| are at most U_R / (1 − γ)."""
        return self.reward / (1 - self.gamma)

    @property
    def lipschitz(self) -> float:
        """Lemma 1: L = U_R L_Θ / (1 − γ)² + (1 + γ) U_R B_Θ² / (1 − γ)³."""
        gamma = self.gamma
        return self.value / (1 - gamma) * (self.score_lipschitz + (1 + gamma) * self.score**2 / (1 - gamma))

    @property
    def gradient(self) -> float:
        """Theorem 1: ‖∇J‖ ≤ B_Θ U_R / (1 − γ)²."""
        return self.score * self.value / (1 - self.gamma)

    @property
    def estimate(self) -> float:
        """Theorem 1: ‖∇̂J‖ ≤ ℓ̂ = B_Θ U_R / ((1 − γ)(1 − √γ)), for every sample."""
        return self.score * self.value / (1 - math.sqrt(self.gamma))

    def neighbourhood(self, step_size: float) -> float:
        """Return α L ℓ̂², the limit of `mean_square` for the constant `step_size` α (Corollary 1)."""
        return check_positive("step_size", step_size) * self.lipschitz * self.estimate**2

    def mean_square(self, iterations: int, step_size: float = 1.0, decay: float = 0.5) -> float:
        """Return a bound on the mean of E‖∇J(θ_m)‖² over m = 1 … k = `iterations`, for α_m = step_size · m^(−decay).

        It is equation (20) divided by k: (2 U_R / ((1 − γ) α_k) + L ℓ̂² Σ α_m) / k, with the sum bounded by its
        integral. For `decay=0` this is equation (24).
        """
        k = float(check_count("iterations", iterations))
        noise_term = self.neighbourhood(step_size)
        if not (isinstance(decay, int | float) and 0 <= decay < 1):
            raise InputError(f"decay must be at least 0 and below 1, not {decay!r}.")
        return 2 * self.value * k ** (decay - 1) / step_size + noise_term * (k**-decay - decay / k) / (1 - decay)

    def iterations(self, epsilon: float, step_size: float = 1.0, decay: float = 0.5) -> int:
        """Return the smallest k at which `mean_square` is at most `epsilon`, which bounds K_ε (Theorem 3)."""
        low, high = 0, _MAX_ITERATIONS
        if (min_bound := self.mean_square(high, step_size, decay)) > check_positive("epsilon", epsilon):
            raise InputError(
                f"With step_size={step_size} and decay={decay}, the bound stays above {min_bound:.3g} "
                f"and never reaches epsilon={epsilon}."
            )
        while high - low > 1:
            middle = (low + high) // 2
            if self.mean_square(middle, step_size, decay) <= epsilon:
                high = middle
            else:
                low = middle
        return high
