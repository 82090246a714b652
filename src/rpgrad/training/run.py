"""The result of training."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rpgrad.estimate import Estimate
from rpgrad.learners.base import Phase
from rpgrad.policies.agent import Agent
from rpgrad.training.settings import Settings

COUNTER_FIELDS = (
    "steps",
    "validation_steps",
    "diagnostic_steps",
    "selection_steps",
    "evaluation_steps",
    "policy_step",
    "updates",
    "seconds",
    "compile_seconds",
    "value_missing",
)
ESTIMATE_FIELDS = ("value", "episode_return", "gain", "stationary")
_NOT_EVALUATED_MESSAGE = "The policy has not been evaluated."


@dataclass
class Run:
    """A training run, finished or in progress.

    Attributes:
        env: the env's name.
        policy: the latest policy during training, and the best one afterwards, with the run's objective. It is
            deterministic unless the final evaluation has shown that sampling is better.
        policy_step: the step count at which the run had `policy`.
        phases: which learner ran from which step, and why.
        steps: the simulator steps that training took.
        validation_steps: the steps for validating the env, in the latest call.
        diagnostic_steps: the steps for checks during training, such as stationarity tests.
        selection_steps: the steps for comparing the latest policy with earlier ones.
        evaluation_steps: the steps for selecting the action mode and for the final evaluation.
        seconds: the time spent sampling and learning, excluding compilation, callbacks and evaluation.
        compile_seconds: the time spent tracing, compiling or loading the training programs.
        history: the metrics of each update. Their `value` is estimated from that batch, with sampled actions.
        value: the final policy's value in its action mode, on independent rollouts.
        value_missing: the reason why `value` is None.
        episode_return: the final policy's mean undiscounted episode return, if the env is episodic.
        gain: the paired difference in value between the final policy and `start_from`.
        stationary: the estimate of ‖∇J‖² that stopped the run, if `until_stationary` is set.
        folder: the run directory, or None if the run is not stored.
    """

    env: str
    settings: Settings = field(repr=False)
    policy: Agent = field(repr=False)
    steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list, repr=False)
    value: Estimate | None = None
    value_missing: str | None = _NOT_EVALUATED_MESSAGE
    episode_return: Estimate | None = None
    gain: Estimate | None = None
    stationary: Estimate | None = None
    folder: Path | None = None
    validation_steps: int = 0
    diagnostic_steps: int = 0
    selection_steps: int = 0
    evaluation_steps: int = 0
    policy_step: int = 0
    phases: tuple[Phase, ...] = ()

    def __post_init__(self) -> None:
        problem = {name: getattr(self.settings, name) for name in ("objective", "duration", "truncation")}
        if any(getattr(self.policy, name) != value for name, value in problem.items()):
            self.policy = replace(self.policy, **problem)

    @property
    def total_steps(self) -> int:
        """All simulator steps behind this result. What a `resume` repeats, such as the evaluation, counts once."""
        return self.steps + self.validation_steps + self.diagnostic_steps + self.selection_steps + self.evaluation_steps

    @property
    def lost_weight(self) -> float:
        """The fraction of the discount weight lost to truncation by the env, averaged over the last 10 updates."""
        lost_weights = [metrics.get("lost_weight", 0.0) for metrics in self.history[-10:]]
        return sum(lost_weights) / len(lost_weights) if lost_weights else 0.0

    def clear_evaluation(self) -> None:
        self.value = self.episode_return = self.gain = None
        self.value_missing, self.evaluation_steps = _NOT_EVALUATED_MESSAGE, 0
        self.selection_steps = 0

    def to_json(self) -> dict[str, Any]:
        """Return the summary that the commands print with `--json`."""
        estimates = {name: getattr(self, name) for name in ESTIMATE_FIELDS}
        return {
            "env": self.env,
            **self.settings.objective.to_keywords(),
            "seed": self.settings.seed,
            "out": self.folder and str(self.folder),
            "phases": [phase._asdict() for phase in self.phases],
            "actions": self.policy.action_mode,
            **{name: estimate and estimate.to_json() for name, estimate in estimates.items()},
            **{name: getattr(self, name) for name in (*COUNTER_FIELDS, "total_steps", "lost_weight")},
            "measures": self.value.measures_to_json() if self.value else {},
        }
