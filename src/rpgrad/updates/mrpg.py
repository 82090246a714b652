"""The companion paper's update (arXiv 1906.08383), whose periodic large steps escape saddle points."""

from dataclasses import dataclass

from rpgrad.errors import InputError, check_count, check_positive
from rpgrad.policies.agent import Agent
from rpgrad.type_aliases import ParameterVector
from rpgrad.updates.base import Update, UpdateInputs, UpdateOutputs


@dataclass(frozen=True)
class MRPG(Update):
    """θ ← θ + β ĝ when k mod `period` = 0, and θ + α ĝ otherwise, for k = 0, 1, …

    The result, which is the state, is a uniform sample of the iterates θ_k at which a large step began.

    Attributes:
        step_size: α.
        large_step: β, by default 10 α.
        period: the paper's k_thre.
    """

    step_size: float = 0.01
    large_step: float | None = None
    period: int = 10

    def __post_init__(self) -> None:
        check_count("period", self.period)
        if self.large_step is not None and check_positive("large_step", self.large_step) <= self.step_size:
            raise InputError(f"large_step must exceed step_size={self.step_size}, but is {self.large_step}.")

    def init_state(self, agent: Agent) -> ParameterVector:
        return agent.parameters

    def apply_gradient(self, state: ParameterVector, inputs: UpdateInputs) -> UpdateOutputs[ParameterVector]:
        parameters, step_size = inputs.agent.parameters, self.step_size
        period_index, phase = divmod(inputs.update_index, self.period)
        if not phase:
            step_size = self.large_step or 10 * step_size
            if inputs.rng.random() * (period_index + 1) < 1:  # reservoir sampling is uniform whenever training stops
                state = parameters
        return parameters + step_size * inputs.gradient, state, {"step_size": step_size}

    def get_result(self, state: ParameterVector, parameters: ParameterVector) -> ParameterVector:
        return state
