"""The interface of an update rule: the pure functions `init_state` and `apply_gradient`."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import PyTree, Shaped

from rpgrad.policies.agent import Agent
from rpgrad.type_aliases import FlatObservations, ParameterVector

type UpdateOutputs[State] = tuple[ParameterVector, State, dict[str, float]]
"""The new parameters, the update's new state, and metrics."""


class UpdateInputs(NamedTuple):
    """The statistics of one batch that an update receives.

    Attributes:
        agent: the policy that sampled the batch.
        gradient: the estimate of ∇J at `agent.parameters`.
        observations: the visited states.
        visits: the discounted occupancy weight of each of `observations`.
        update_index: the number of earlier updates.
        rng: a generator for this update only.
        noise_scale: the standard error that the gradient would have along a score of unit variance.
        signal: the fraction of the squared norm of recent gradients that was not noise.
    """

    agent: Agent
    gradient: ParameterVector
    observations: FlatObservations
    visits: Shaped[np.ndarray, " step"]
    update_index: int
    rng: np.random.Generator
    noise_scale: float = 0.0
    signal: float = 0.0


class Update(abc.ABC):
    """A rule that converts gradient estimates to parameters.

    Attributes:
        is_trust_region: whether a step moves the policy by a given KL divergence, regardless of the gradient's norm
            and the parameterisation. The learner then grows its batches, refits the normaliser and runs random search
            on a reward plateau. Other updates run as published.
    """

    is_trust_region: ClassVar[bool] = False

    def init_state(self, agent: Agent) -> PyTree:
        """Return the state before the first update of `agent`, as a pytree of arrays."""
        return ()

    @abc.abstractmethod
    def apply_gradient(self, state: PyTree, inputs: UpdateInputs) -> UpdateOutputs[PyTree]:
        """Take one step from `inputs.agent.parameters`."""

    def get_result(self, state: PyTree, parameters: ParameterVector) -> ParameterVector:
        """Return the parameters that the user receives if training stops at the iterate `parameters`."""
        return parameters

    def reparameterise_state(self, state: PyTree, parameters: ParameterVector, result: ParameterVector) -> PyTree:
        """Return `state` in new coordinates, in which the iterate is `parameters` and the result is `result`."""
        return state
