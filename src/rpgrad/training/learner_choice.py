"""The learner that the settings of a run select."""

from dataclasses import replace

from jaxtyping import PyTree

from rpgrad.learners.auto import AutoLearner, find_on_policy_reason
from rpgrad.learners.base import Learner
from rpgrad.learners.initial_policy import InitialPolicy, create_untrained_agent
from rpgrad.learners.off_policy.learner import OffPolicyLearner
from rpgrad.learners.off_policy.neural_model import LARGE_HIDDEN, MIN_LARGE_DIMENSION
from rpgrad.learners.on_policy import OnPolicyLearner
from rpgrad.sampling.simulator import Simulator
from rpgrad.training.settings import Settings

_SETTINGS_REASON = "the settings select it"


def create_learner(simulator: Simulator, settings: Settings, initial_policy: InitialPolicy) -> Learner[PyTree]:
    objective, seed, normalise = settings.objective, settings.seed, settings.normalise

    def create_on_policy_learner(policy: InitialPolicy, reason: str = "") -> OnPolicyLearner:
        return OnPolicyLearner(
            settings,
            objective,
            policy,
            is_env_compiled=simulator.is_compiled,
            reason=reason,
            seed=seed,
            normalise=normalise,
        )

    if settings.learner == "on-policy":
        return create_on_policy_learner(initial_policy, _SETTINGS_REASON)
    if settings.learner == "auto" and (reason := find_on_policy_reason(initial_policy, simulator.is_compiled)):
        return create_on_policy_learner(initial_policy, reason)
    off_policy_start = _widen_default_policy(simulator, settings, initial_policy)
    off_policy = OffPolicyLearner(objective, off_policy_start, reason=_SETTINGS_REASON, seed=seed, normalise=normalise)
    if settings.learner == "off-policy":
        return off_policy
    return AutoLearner(
        objective,
        off_policy,
        restarting=create_on_policy_learner(initial_policy),
        finishing=create_on_policy_learner(off_policy_start._replace(is_untrained=False)),
        initial_agent=initial_policy.agent,
        seed=seed,
        has_durations=settings.duration is not None,
        allows_off_policy=settings.until_stationary is None,
    )


def _widen_default_policy(simulator: Simulator, settings: Settings, initial_policy: InitialPolicy) -> InitialPolicy:
    """A Q-function can train a larger network than the unbiased gradient can."""
    has_default_layers = isinstance(settings.policy, str) and settings.hidden is settings.activation is None
    if not (initial_policy.is_untrained and has_default_layers and simulator.spaces.dimension >= MIN_LARGE_DIMENSION):
        return initial_policy
    activation = "relu" if simulator.spaces.action.continuous_size else "tanh"
    wide_settings = replace(settings, hidden=LARGE_HIDDEN, activation=activation)
    return initial_policy._replace(agent=create_untrained_agent(simulator, wide_settings, settings.seed))
