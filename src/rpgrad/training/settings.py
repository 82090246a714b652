"""The settings of `train`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from typing_extensions import TypedDict

from rpgrad.errors import InputError, check_count, check_positive
from rpgrad.learners.settings import LearnerKeywords, LearnerName, LearnerSettings
from rpgrad.objectives.settings import ObjectiveKeywords, ObjectiveSettings
from rpgrad.policies.agent import get_problem_defaults
from rpgrad.policies.settings import PolicyKeywords, PolicySettings
from rpgrad.settings_group import SettingsGroup
from rpgrad.simulators.options import Options, SimulatorKeywords

_DEFAULT_LEARNER_SETTINGS = LearnerSettings()


class RunKeywords(TypedDict, total=False):
    until_stationary: float | None
    max_seconds: float | None
    score: bool | None


class SettingsKeywords(ObjectiveKeywords, SimulatorKeywords, PolicyKeywords, LearnerKeywords, RunKeywords):
    """The fields of `Settings` that `train` takes by keyword only."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(SettingsGroup):
    """The settings of the training loop. `Settings` documents the fields."""

    steps: int = 200_000
    seed: int = 0
    until_stationary: float | None = None
    max_seconds: float | None = None
    score: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(steps=check_count("steps", self.steps), seed=check_count("seed", self.seed, minimum=0))
        if self.until_stationary is not None:
            self._set_fields(until_stationary=check_positive("until_stationary", self.until_stationary))
        if self.max_seconds is not None:
            self._set_fields(max_seconds=check_positive("max_seconds", self.max_seconds))
        self._check_booleans("score")


@dataclass(frozen=True, kw_only=True)
class Settings(LearnerSettings, PolicySettings, RunSettings, ObjectiveSettings, Options):
    """The keyword arguments of `train` and the keys of a settings file, in addition to those of `Options`.

    Attributes:
        gamma: the discount factor, strictly between 0 and 1. `half_life` may be given instead. By default it is
            that of a trained `start_from` policy, or else 0.99.
        steps: the budget of simulator steps. Training ends with the batch that reaches it. No default depends on it.
        seed: the random seed. The same seed reproduces the same run.
        policy: "mlp", "linear", "tabular", or a custom Equinox module. "auto" is tabular if both
            spaces are Discrete, and otherwise an MLP.
        hidden: the widths of the MLP's hidden layers. By default (32, 32), or (64, 64) for off-policy learning
            on large spaces.
        activation: "tanh", "relu" or "softmax". By default "tanh", or "relu" if those wider layers give
            continuous actions.
        distribution: for continuous actions, "gaussian" or "truncated".
        start_from: a rule to imitate before training, or an rpgrad policy to continue training. Such a policy keeps
            its architecture, regardless of `policy`, `hidden`, `activation` and `distribution`.
        normalise: whether observations are centred and scaled for the policy.
        learner: "on-policy" takes unbiased gradient steps, and "off-policy" learns from a replay buffer. "auto" is
            off-policy first where that helps. A custom `policy`, `until_stationary` and each setting from `estimator`
            to `update_args` select "on-policy".
        estimator: a name, or an `Estimator` instance.
        estimator_args: the arguments of a named estimator.
        critic: whether to fit a critic, if the estimator uses one.
        rollouts: a fixed number of rollouts for each update. By default the batch size adapts.
        update: "natural", "plain", "adam", "mrpg", or any Optax optimiser.
        step_size: the maximum KL divergence for "natural", and otherwise the learning rate.
        update_args: further arguments of a named update, such as `decay` for "plain".
        until_stationary: stop once ‖∇J‖² is certified to be below this threshold.
        max_seconds: the wall time after which this call stops training, at the end of an update.
        score: whether to select the final policy's action mode and to evaluate it, on new rollouts.
    """

    @classmethod
    def given(cls, keywords: Mapping[str, Any], initial_policy: object = None) -> Self:
        """Create an instance from a user's `keywords`, which may hold `half_life` in place of `gamma`.

        The default objective, `duration` and `truncation` are those of the policy which training continues.
        `initial_policy` is that policy, if `start_from` only names it.
        """
        initial_policy = keywords.get("start_from") if initial_policy is None else initial_policy
        objective, remaining = get_problem_defaults(initial_policy, keywords.get("policy")).split_keywords(keywords)
        settings = super().given(remaining | objective.to_keywords())
        return replace(settings, learner=_resolve_learner(settings, keywords))


def _resolve_learner(settings: Settings, keywords: Mapping[str, Any]) -> LearnerName:
    """Return `settings.learner`, or "on-policy" if `keywords` hold a setting that only that learner has."""
    names = [field.name for field in fields(LearnerSettings) if field.name != "learner"]
    if keywords.get("learner") is None:
        names = [name for name in names if keywords.get(name) is not None]
    else:  # stored settings include the defaults
        names = [name for name in names if getattr(settings, name) != getattr(_DEFAULT_LEARNER_SETTINGS, name)]
    names += ["until_stationary"] * bool(settings.until_stationary)
    if names and settings.learner == "off-policy":
        raise InputError(f'{names[0]} is a setting of the on-policy learner, but learner="off-policy".')
    has_custom_policy = settings.learner == "auto" and not isinstance(settings.policy, str)
    return "on-policy" if names or has_custom_policy else settings.learner
