"""A policy that measures the float32 rounding of observations wherever the env runs, which may be a worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from rpgrad.spaces import Spaces


@dataclass(frozen=True)
class RoundingProbe:
    """Selects random allowed actions. In its batch, each flat action is followed by the observation's residuals.

    A residual is what rounding to float32 subtracts from a continuous coordinate.
    """

    spaces: Spaces

    def select_action(
        self, observation: Any, flat_observation: np.ndarray, rng: np.random.Generator
    ) -> Float[np.ndarray, " column"]:
        spaces, layout = self.spaces, self.spaces.action
        priorities = rng.random(layout.option_count)
        if spaces.masked:
            priorities += spaces.get_allowed_options(flat_observation)
        options = [part.argmax() for part in np.split(priorities, np.cumsum(layout.option_counts, dtype=int))[:-1]]
        flat_action = layout.scaling.to_env(np.concatenate([rng.uniform(-1, 1, layout.continuous_size), options]))
        unrounded = spaces.observation.flatten(observation, dtype=float)[: spaces.observation.continuous_size]
        with np.errstate(invalid="ignore"):  # `check_batch` reports an observation that is not finite
            return np.concatenate([flat_action, unrounded - flat_observation[: len(unrounded)]])
