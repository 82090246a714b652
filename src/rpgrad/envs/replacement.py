"""The machine replacement problem."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

from rpgrad.envs.compiled import Transition
from rpgrad.envs.counting import (
    CountingEnv,
    Counts,
    Indices,
    Scalar,
    check_non_negative_scalar,
    check_non_negative_vector,
)
from rpgrad.envs.tabular import PROBABILITY_TOLERANCE
from rpgrad.errors import InputError, check_count


class MachineReplacement(CountingEnv):
    """Keep (0) or replace (1) the machine, and then run it for a period. The observation is its wear.

    A period costs `running_cost` for each unit of wear, and adds k units with probability `wear[k]`.
    A period that ends at `max_wear` also costs `breakdown_cost`.
    """

    running_cost: Scalar
    replacement_cost: Scalar
    breakdown_cost: Scalar

    def __init__(
        self,
        wear: Sequence[float] = (0.4, 0.35, 0.15, 0.05, 0.05),
        max_wear: int = 15,
        running_cost: float = 0.3,
        replacement_cost: float = 30.0,
        breakdown_cost: float = 60.0,
    ) -> None:
        probabilities = check_non_negative_vector("wear", wear)
        if abs(probabilities.sum() - 1) > PROBABILITY_TOLERANCE:
            raise InputError(f"The probabilities in wear sum to {probabilities.sum():.8g}, not 1.")
        self.running_cost = check_non_negative_scalar("running_cost", running_cost)
        self.replacement_cost = check_non_negative_scalar("replacement_cost", replacement_cost)
        self.breakdown_cost = check_non_negative_scalar("breakdown_cost", breakdown_cost)
        super().__init__((check_count("max_wear", max_wear),), 2, probabilities)

    def advance(self, state: Counts, action: Indices, event: Indices, xp: ModuleType) -> Transition:
        wear = state[..., 0] * (1 - action)
        next_wear = xp.minimum(wear + event, self.max_counts[0])
        broken = (next_wear == self.max_counts[0]).astype(next_wear.dtype)
        cost = self.replacement_cost * action + self.running_cost * wear + self.breakdown_cost * broken
        return Transition(next_wear[..., None], -cost, info={"cost": cost, "replaced": action, "broken": broken})

    def rule(self, limit: int | None = None) -> Callable[[Counts], int]:
        """Return the control-limit rule: replace once the wear reaches `limit`, by default half of `max_wear`."""
        limit = (self.max_counts[0] + 1) // 2 if limit is None else limit
        return partial(_apply_control_limit, check_count("limit", limit, minimum=0))


def _apply_control_limit(limit: int, observation: Counts) -> int:
    return int(observation[0] >= limit)
