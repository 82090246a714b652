"""Detect a reward plateau, on which the policy gradient carries no information."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.spaces.scaling import Scaling

CONSTANT_BATCH_LIMIT = 3  # consecutive constant batches after which the run counts as back on the plateau
MAX_INFORMATIVE_BATCHES = 6  # a policy trained on no more than these has learnt almost nothing
_SCALE_EXPONENT_RATE, _MAX_SCALE_EXPONENT = 0.1, 9  # per update, and at most


class PlateauState(NamedTuple):
    """On a plateau every step has the same reward and duration and none terminates, as is common with sparse rewards.

    Attributes:
        reward, discount: those of the first step of the first batch.
        is_constant: whether they were constant in the first batch. None before that batch.
        constant_batch_count: the number of consecutive batches, up to the latest, that had only those values.
        informative_batch_count: the number of batches with other values since the latest random search.
        reward_exceeded: whether any step has had a higher reward / (1 − discount) than the plateau.
    """

    reward: float = 0.0
    discount: float = 0.0
    is_constant: bool | None = None
    constant_batch_count: int = 0
    informative_batch_count: int = 0
    reward_exceeded: bool = False

    @property
    def needs_random_search(self) -> bool:
        """Whether the policy has never left the plateau, or returned to it soon after finding a higher reward."""
        return not self.informative_batch_count or (
            self.reward_exceeded
            and self.constant_batch_count >= CONSTANT_BATCH_LIMIT
            and self.informative_batch_count <= MAX_INFORMATIVE_BATCHES
        )

    def observe_batch(self, batch: Batch, objective: Objective) -> PlateauState:
        if self.is_constant is False:
            return self
        rewards, discounts = batch.rewards, objective.compute_discounts(batch)
        reward = self.reward if self.is_constant else float(rewards[0])
        discount = self.discount if self.is_constant else float(discounts[0])
        is_batch_constant = discount > 0 and bool((rewards == reward).all() and (discounts == discount).all())
        previous_informative_count = 0 if self.needs_random_search else self.informative_batch_count
        return PlateauState(
            reward,
            discount,
            is_constant=self.is_constant or is_batch_constant,
            constant_batch_count=self.constant_batch_count + 1 if is_batch_constant else 0,
            informative_batch_count=previous_informative_count + (not is_batch_constant),
            reward_exceeded=self.reward_exceeded or bool((rewards * (1 - discount) > reward * (1 - discounts)).any()),
        )


def draw_search_scales(
    scaling: Scaling, update_index: int, rng: np.random.Generator
) -> Float[np.ndarray, " continuous_size"]:
    """Return a factor for each continuous action of a candidate. It is 1 for ordinary bounds, and in half of draws.

    The other factors are log-uniform: up to the whole of a wide range, and without bounds up to a growing limit.
    """
    if scaling.is_bounded and not scaling.is_wide.any():
        return np.ones(len(scaling.scale))
    max_exponent = min(_SCALE_EXPONENT_RATE * update_index, _MAX_SCALE_EXPONENT)
    max_exponents = np.where(scaling.is_wide, -np.log10(scaling.initial_frame[1]), max_exponent * scaling.is_unbounded)
    return 10 ** (max_exponents * max(rng.uniform(-1, 1), 0))
