"""The discounted infinite-horizon objective."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from rpgrad.compilation.tracing import get_namespace, register_pytree
from rpgrad.errors import check_gamma
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import RolloutArray, StepArray


@register_pytree(dynamic=("gamma",))
@dataclass(frozen=True)
class Discounted(Objective):
    """J = E Σ γ^t r_t, where t is the simulator time at which a step begins.

    A rollout reaches time t with probability S(t), so the weight w_t = γ^t / S(t) makes its finite sum unbiased.
    """

    gamma: float = 0.99

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", check_gamma(self.gamma))

    def __str__(self) -> str:
        return f"gamma {self.gamma:.10g}"

    @property
    @override
    def decay_rate(self) -> float:
        return -get_namespace(self.gamma).log(self.gamma)

    @override
    def draw_horizons(
        self, rng: np.random.Generator, count: int, law: HorizonLaw, stratified: bool = False
    ) -> RolloutArray:
        return law.draw(rng, count, self.gamma, stratified)

    @override
    def compute_weights(self, batch: Batch, law: HorizonLaw) -> StepArray:
        return law.weights(batch.times, self.gamma)

    @override
    def compute_discounts(self, batch: Batch) -> StepArray:
        return batch.discounts(self.gamma)

    @override
    def compute_control_variate(self, requests: Requests, law: HorizonLaw) -> RolloutArray:
        return law.weight_sums(requests.horizons, self.gamma) - 1 / (1 - self.gamma)

    @override
    def estimate_rollout_length(self, law: HorizonLaw) -> float:
        return law.mean_steps(self.gamma)

    @override
    def to_keywords(self) -> dict[str, Any]:
        return {"gamma": self.gamma}
