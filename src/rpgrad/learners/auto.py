"""The default learner: off-policy first if the env's noise is small, and then unbiased gradient steps."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from rpgrad.learners.base import Metrics, Phase, RolloutPlan
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.learners.noise_probe import measure_noise_ratio, plan_noise_probe
from rpgrad.learners.off_policy.learner import OffPolicyLearner, OffPolicyState
from rpgrad.learners.on_policy import OnPolicyLearner, OnPolicyState
from rpgrad.learners.peak_tracker import PeakTracker
from rpgrad.learners.plateau import PlateauState
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.policies.spec import flatten_parameters
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.device_batch import DeviceBatch
from rpgrad.rollouts.requests import make_rng

MAX_NOISE_RATIO = 0.6
MAX_INPUT_SIZE, MAX_OUTPUT_SIZE, MAX_TABLE_SIZE = 512, 128, 20_000
MIN_STEPS_FACTOR, MIN_STEPS_RANGE = 50, (2000, 200_000)  # times the cube of `Spaces.dimension`
STALL_FACTOR = 2.5  # times the steps at the latest improvement
MIN_IMPROVEMENT = 0.03  # as a fraction of the total improvement
MIN_IMPROVEMENT_STD = 0.15  # in standard deviations of a batch's value
HANDOVER_TEMPERATURE = 2.0  # restores exploration, since a Q-function is wrong where states share an observation
MIN_ROLLOUT_COUNT = 30  # the off-policy phase lasts at least as long as these on-policy rollouts would


class AutoState(NamedTuple):
    """The field names, and those of the nested states, are keys of a checkpoint.

    Attributes:
        noise_ratio: the result of `measure_noise_ratio`, or None if it was not measured.
        handover_reason: why the on-policy learner runs, or None while it does not.
        is_restart: whether the on-policy learner started from the untrained policy.
        first_bound, improved_bound: the `PeakTracker.peak_bound` at first, and at the latest improvement.
    """

    off_policy: OffPolicyState
    on_policy: OnPolicyState
    peak: PeakTracker = PeakTracker()
    plateau: PlateauState = PlateauState()
    noise_ratio: float | None = None
    handover_reason: str | None = None
    is_restart: bool = False
    first_bound: float | None = None
    improved_bound: float | None = None
    improvement_step: int = 0


def find_on_policy_reason(initial_policy: InitialPolicy, is_env_compiled: bool) -> str | None:
    """Return why a run should be on-policy from its start, or None if `AutoLearner` is to decide."""
    spec, spaces = initial_policy.agent.spec, initial_policy.agent.spaces
    scaling = spaces.action.scaling
    if not initial_policy.is_untrained:
        return "the run improves a given policy"
    if is_env_compiled:
        return "a step of a compiled env costs less than learning off-policy from it"
    if (scaling.is_unbounded | scaling.is_wide).any():
        return "the scale of an unbounded or very wide action must be found"
    is_small = spaces.observation.encoded_size <= MAX_INPUT_SIZE and spaces.action.encoded_size <= MAX_OUTPUT_SIZE
    if not (spec.parameter_count <= MAX_TABLE_SIZE if spec.module_type is TabularPolicy else is_small):
        return "the spaces are too large for a Q-function to be cheap"
    return None


class AutoLearner:
    """A `Learner` that measures the env's noise, and hands over from `OffPolicyLearner` when that stalls.

    Args:
        restarting, finishing: the learners that start from `initial_agent`, and from the off-policy result.
        allows_off_policy: False makes a run that is still off-policy hand over after its next batch.
    """

    def __init__(
        self,
        objective: Objective,
        off_policy: OffPolicyLearner,
        *,
        restarting: OnPolicyLearner,
        finishing: OnPolicyLearner,
        initial_agent: Agent,
        seed: int,
        has_durations: bool,
        allows_off_policy: bool,
    ) -> None:
        self._objective, self._agent, self._seed = objective, initial_agent, seed
        self._off_policy, self._restarting, self._finishing = off_policy, restarting, finishing
        self._has_durations, self._allows_off_policy = has_durations, allows_off_policy

    def init_state(self) -> AutoState:
        return AutoState(self._off_policy.init_state(), self._restarting.init_state())

    def plan_rollouts(self, state: AutoState) -> RolloutPlan[Any]:
        if state.handover_reason:
            return self._get_on_policy_learner(state).plan_rollouts(state.on_policy)
        if self._needs_noise_probe(state):
            requests = plan_noise_probe(make_rng(self._seed, "noise-probe"), self._objective, self._has_durations)
            return RolloutPlan(self._agent, requests, None)
        return self._off_policy.plan_rollouts(state.off_policy)

    def update_state(
        self, state: AutoState, plan: RolloutPlan[Any], batch: Batch, *device_batches: DeviceBatch
    ) -> tuple[AutoState, Metrics | None]:
        if state.handover_reason:
            learner = self._get_on_policy_learner(state)
            on_policy_state, metrics = learner.update_state(state.on_policy, plan, batch, *device_batches)
            return state._replace(on_policy=on_policy_state), metrics
        if self._needs_noise_probe(state):
            return self._observe_noise_probe(state, batch), None
        off_policy_state, metrics = self._off_policy.update_state(state.off_policy, plan, batch)
        peak = state.peak.observe_update(metrics, self.get_policy(state), state.off_policy.step_count, batch.steps)
        plateau = state.plateau.observe_batch(batch, self._objective)
        state = _track_improvement(state._replace(off_policy=off_policy_state, peak=peak, plateau=plateau))
        if not self._off_policy.has_full_horizon(off_policy_state):  # until then, a stall shows nothing
            state = AutoState(off_policy_state, state.on_policy, plateau=plateau, noise_ratio=state.noise_ratio)
        if not self._allows_off_policy:
            reason = "until_stationary concerns the true gradient"
            return self._hand_over(state, reason, self.get_policy(state)), metrics
        if state.first_bound is None or off_policy_state.step_count < self._get_handover_step(state):
            return state, metrics
        policy = self.get_policy(state)
        is_network = policy.spec.module_type is not TabularPolicy  # a table only gains from more data
        if is_network and state.plateau.needs_random_search:
            return self._hand_over(state, "off-policy learning found no reward that it could keep", None), metrics
        if is_network and peak.peak_variables is not None and peak.has_declined:
            policy = policy.with_variables(peak.peak_variables)
        reason = f"off-policy learning had not improved since step {state.improvement_step:,}"
        return self._hand_over(state, reason, policy), metrics

    def get_policy(self, state: AutoState) -> Agent:
        if state.handover_reason:
            return self._get_on_policy_learner(state).get_policy(state.on_policy)
        return self._off_policy.get_policy(state.off_policy)

    def get_phase(self, state: AutoState) -> Phase:
        if state.handover_reason:
            return Phase("on-policy", state.handover_reason)
        if self._agent.spec.module_type is TabularPolicy:
            return Phase("off-policy", "a table of the observed transitions can be solved exactly")
        return Phase("off-policy", _describe_noise(state.noise_ratio or 0.0))

    def _needs_noise_probe(self, state: AutoState) -> bool:
        return state.noise_ratio is None and self._agent.spec.module_type is not TabularPolicy

    def _get_on_policy_learner(self, state: AutoState) -> OnPolicyLearner:
        return self._restarting if state.is_restart else self._finishing

    def _observe_noise_probe(self, state: AutoState, batch: Batch) -> AutoState:
        noise_ratio = measure_noise_ratio(batch, self._agent.spaces)
        state = state._replace(
            off_policy=self._off_policy.store_batch(state.off_policy, batch), noise_ratio=noise_ratio
        )
        # Among counts, random events decide between actions of nearly equal value, however small the ratio is.
        if noise_ratio > MAX_NOISE_RATIO or (noise_ratio and (batch.observations % 1 == 0).all()):
            return self._hand_over(state, _describe_noise(noise_ratio), None)
        return state

    def _get_handover_step(self, state: AutoState) -> float:
        min_step_count = np.clip(MIN_STEPS_FACTOR * self._agent.spaces.dimension**3, *MIN_STEPS_RANGE)
        decay_rate = self._off_policy.get_training_objective(state.off_policy).decay_rate
        rollout_length = decay_rate / self._objective.decay_rate * state.off_policy.mean_rollout_length
        return max(min_step_count, STALL_FACTOR * state.improvement_step, MIN_ROLLOUT_COUNT * rollout_length)

    def _hand_over(self, state: AutoState, reason: str, policy: Agent | None) -> AutoState:
        """Start the on-policy learner from `policy`, or from the untrained policy, and release the replay buffer."""
        on_policy_state = state.on_policy
        if policy is not None:
            parameters = flatten_parameters(policy.module.scale_noise(1.0, HANDOVER_TEMPERATURE))
            on_policy_state = self._finishing.continue_from(replace(policy, parameters=parameters))
        on_policy_state = on_policy_state._replace(
            step_count=state.off_policy.step_count, known_masks=state.off_policy.known_masks
        )
        off_policy_state = jax.tree.map(lambda _: None, state.off_policy)
        return AutoState(off_policy_state, on_policy_state, handover_reason=reason, is_restart=policy is None)


def _track_improvement(state: AutoState) -> AutoState:
    if (bound := state.peak.peak_bound) is None:
        return state
    if state.first_bound is None or state.improved_bound is None:
        return state._replace(first_bound=bound, improved_bound=bound, improvement_step=state.off_policy.step_count)
    noise = MIN_IMPROVEMENT_STD * math.sqrt(state.peak.variance or 0) + 1e-6 * abs(bound)
    if bound - state.improved_bound > max(MIN_IMPROVEMENT * (bound - state.first_bound), noise):
        return state._replace(improved_bound=bound, improvement_step=state.off_policy.step_count)
    return state


def _describe_noise(noise_ratio: float) -> str:
    if not noise_ratio:
        return "the env's steps showed no noise"
    if noise_ratio == math.inf:
        return "the env's noise changed a rollout, and the actions did not"
    return f"the env's noise changes a rollout {noise_ratio:.2g} times as much as the actions do"
