"""The choice of the learner, and the settings of the on-policy one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from typing_extensions import TypedDict

from rpgrad.errors import InputError, check_choice, check_count, check_positive
from rpgrad.estimators.registry import EstimatorLike
from rpgrad.settings_group import SettingsGroup
from rpgrad.updates.registry import UpdateLike

MAX_BATCH_ROLLOUTS = 2**20

type LearnerName = Literal["auto", "on-policy", "off-policy"]


class LearnerKeywords(TypedDict, total=False):
    learner: LearnerName | None
    estimator: EstimatorLike | None
    estimator_args: Mapping[str, Any] | None
    critic: bool | None
    rollouts: int | None
    update: UpdateLike | None
    step_size: float | None
    update_args: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class LearnerSettings(SettingsGroup):
    """`Settings` documents the fields."""

    learner: LearnerName = "auto"
    estimator: EstimatorLike = "all-steps"
    estimator_args: Mapping[str, Any] = field(default_factory=dict)
    critic: bool = True
    rollouts: int | None = None
    update: UpdateLike = "natural"
    step_size: float | None = None
    update_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("learner", self.learner, ("auto", "on-policy", "off-policy"))
        if self.rollouts is not None:
            self._set_fields(rollouts=check_count("rollouts", self.rollouts))
            if self.rollouts > MAX_BATCH_ROLLOUTS:
                raise InputError(f"rollouts must be at most {MAX_BATCH_ROLLOUTS:,} in train, not {self.rollouts:,}.")
        if self.step_size is not None:
            self._set_fields(step_size=check_positive("step_size", self.step_size))
        self._check_booleans("critic")
        self._check_mappings("estimator_args", "update_args")
