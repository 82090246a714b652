"""The interface of a critic, and the default critic for an observation space."""

from typing import Protocol, Self

import numpy as np

from rpgrad.critics.features import FeatureCritic
from rpgrad.critics.table import TableCritic
from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.spaces import Layout
from rpgrad.type_aliases import FlatObservations, StepArray


class Critic(Protocol):
    """An immutable pytree of arrays. It is a control variate: a poor fit adds variance but no bias."""

    def __call__(self, flat_observations: FlatObservations) -> StepArray:
        """Return V for each of `flat_observations`."""

    def get_predictor(self) -> Self:
        """Return the critic without its fitting data, whose shapes change. It can be traced, but not refitted."""

    def refit(self, batch: Batch, objective: Objective, memory: float) -> Self:
        """Return the critic refitted with `batch`. Earlier data is weighted by `memory`, a decay factor from 0 to 1."""


def create_critic(observation_layout: Layout, rng: np.random.Generator) -> Critic:
    """Return a critic for `observation_layout` that predicts 0 for every state."""
    if observation_layout.is_index:
        return TableCritic.initialise(observation_layout.option_counts[0])
    return FeatureCritic.initialise(observation_layout, rng)
