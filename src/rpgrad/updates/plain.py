"""Stochastic gradient ascent, which is the paper's update and the only one that its theorems cover."""

from dataclasses import dataclass

from rpgrad.errors import InputError, check_positive, is_finite_number
from rpgrad.updates.base import Update, UpdateInputs, UpdateOutputs


@dataclass(frozen=True)
class PlainStep(Update):
    """θ ← θ + α_k ĝ, with α_k = step_size · k^(−decay) for k = 1, 2, …"""

    step_size: float = 0.01
    decay: float = 0.0

    def __post_init__(self) -> None:
        check_positive("step_size", self.step_size)
        if not (is_finite_number(self.decay) and 0 <= self.decay <= 1):
            raise InputError(f"decay must lie between 0 and 1, not {self.decay!r}.")

    def apply_gradient(self, state: tuple[()], inputs: UpdateInputs) -> UpdateOutputs[tuple[()]]:
        step_size = self.step_size * (inputs.update_index + 1) ** -self.decay
        return inputs.agent.parameters + step_size * inputs.gradient, state, {"step_size": step_size}
