"""The off-policy learner's batches: their size, their horizon and their level of exploration."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from rpgrad.errors import InputError
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.learners.base import SHORT_HORIZON_VALUE, Metrics, Phase, RolloutPlan, compute_batch_metrics
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.learners.known_masks import MaskTable, create_mask_table, merge_masks
from rpgrad.learners.off_policy.base import QModel
from rpgrad.learners.off_policy.neural_model import NeuralModel
from rpgrad.learners.off_policy.table_model import TableModel
from rpgrad.objectives.base import Objective
from rpgrad.objectives.discounted import Discounted
from rpgrad.policies.agent import Agent
from rpgrad.policies.network import Network
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import make_rng

MAX_TIME_CONSTANT = 200  # in steps
FIRST_FLAT, MAX_FLAT, FLAT_GROWTH = 1.0, 4.0, 1e-4  # `HorizonLaw.flat`, and its increase for each step so far
MIN_ROLLOUT_COUNT, MIN_BATCH_STEPS, MAX_BATCH_STEPS = 2, 128, 8000
MIN_STEP_LIMIT, STEP_LIMIT_FRACTION = 1600, 0.5  # for a batch whose rollouts suddenly stop terminating
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_TAIL_PRIOR_WEIGHT = 0.1


class OffPolicyState(NamedTuple):
    """The field names, and those of the nested states, are keys of a checkpoint.

    Attributes:
        model: the state of the `QModel`.
        step_count: the env steps that this learner has received.
        mean_rollout_length: it falls slowly, since a more exploring batch may have far longer rollouts.
        tail_value: the value of a state late in a rollout, which is the control variate of the metric `value`.
        step_duration: the mean duration of a step in the first batch.
    """

    model: PyTree
    known_masks: MaskTable
    step_count: int = 0
    batch_count: int = 0
    mean_rollout_length: float = 0.0
    tail_value: float = 0.0
    step_duration: float = 1.0


class _PlanContext(NamedTuple):
    estimator: AllSteps
    objective: Objective
    level: float
    rng: np.random.Generator


class OffPolicyLearner:
    """A `Learner` that samples whole rollouts for a `QModel`, which learns from all of them."""

    def __init__(
        self, objective: Objective, initial_policy: InitialPolicy, *, seed: int, normalise: bool, reason: str = ""
    ) -> None:
        self._objective, self._seed, self._phase = objective, seed, Phase("off-policy", reason)
        self._agent, module_type = initial_policy.agent, initial_policy.agent.spec.module_type
        if module_type not in (Network, TabularPolicy):
            raise InputError(
                f'learner="off-policy" trains the built-in policies, not {module_type.__name__}. '
                'Use learner="on-policy".'
            )
        self._model: QModel[Any] = (
            NeuralModel(initial_policy, seed, normalise) if module_type is Network else TableModel(self._agent)
        )

    def init_state(self) -> OffPolicyState:
        return OffPolicyState(self._model.init_state(), create_mask_table(self._agent))

    def plan_rollouts(self, state: OffPolicyState) -> RolloutPlan[_PlanContext]:
        rng, objective = make_rng(self._seed, "off-policy", state.batch_count), self.get_training_objective(state)
        estimator = AllSteps(flat=min(FIRST_FLAT + FLAT_GROWTH * state.step_count, MAX_FLAT), stratified=True)
        batch_steps = np.clip(self._model.batch_fraction * state.step_count, MIN_BATCH_STEPS, MAX_BATCH_STEPS)
        full_length = objective.estimate_rollout_length(estimator.law) / state.step_duration
        max_rollout_count = max(MIN_STEP_LIMIT, STEP_LIMIT_FRACTION * state.step_count) / full_length
        rollout_count = min(batch_steps / (state.mean_rollout_length or math.inf), max_rollout_count)
        level = 1 - state.batch_count * _GOLDEN_RATIO % 1  # successive batches cover the levels evenly
        requests = estimator.plan_rollouts(rng, max(MIN_ROLLOUT_COUNT, round(rollout_count)), objective)
        policy = self._model.get_exploring_policy(state.model, level)
        return RolloutPlan(policy, requests, _PlanContext(estimator, objective, level, rng))

    def update_state(
        self, state: OffPolicyState, plan: RolloutPlan[Any], batch: Batch, *_: object
    ) -> tuple[OffPolicyState, Metrics]:
        estimator, objective, level, rng = plan.context
        terms = estimator.compute_terms(batch, objective, lambda rows: np.full(len(rows), state.tail_value))
        metrics = compute_batch_metrics(batch, terms, objective)
        if objective is not self._objective:
            metrics = {SHORT_HORIZON_VALUE: metrics["value"], "lost_weight": metrics["lost_weight"]}
        stored, mean_length = self.store_batch(state, batch), batch.steps / len(batch.lengths)
        return stored._replace(
            model=self._model.fit(stored.model, stored.step_count, rng),
            mean_rollout_length=max(mean_length, (mean_length + 3 * state.mean_rollout_length) / 4),
            tail_value=_estimate_tail_value(batch, objective, state.tail_value),
        ), metrics | {"exploration": level}

    def get_policy(self, state: OffPolicyState) -> Agent:
        return replace(self._model.get_policy(state.model), allowed=state.known_masks)

    def get_phase(self, state: OffPolicyState) -> Phase:
        return self._phase

    def has_full_horizon(self, state: OffPolicyState) -> bool:
        return self._model.has_full_horizon(state.model, state.step_count)

    def store_batch(self, state: OffPolicyState, batch: Batch) -> OffPolicyState:
        """Add `batch`, which any policy may have sampled, to the data."""
        if not state.batch_count:
            state = state._replace(step_duration=batch.mean_duration or 1.0)
        return state._replace(
            model=self._model.store_batch(state.model, batch, self.get_training_objective(state)),
            known_masks=merge_masks(state.known_masks, batch),
            step_count=state.step_count + batch.steps,
            batch_count=state.batch_count + 1,
        )

    def get_training_objective(self, state: OffPolicyState) -> Objective:
        """A Q-function learns a long horizon slowly, so it gets a shorter one."""
        decay_rate = 1 / (state.step_duration * MAX_TIME_CONSTANT)
        return self._objective if self._objective.decay_rate >= decay_rate else Discounted(math.exp(-decay_rate))


def _estimate_tail_value(batch: Batch, objective: Objective, previous_value: float) -> float:
    """Return the constant V whose TD errors sum to about 0 over the steps that follow the first time constant."""
    is_late = batch.times * objective.decay_rate >= 1
    exit_weight = float((1 - objective.compute_discounts(batch)[is_late]).sum())
    reward_sum = float(batch.rewards[is_late].sum())
    return (reward_sum + _TAIL_PRIOR_WEIGHT * previous_value) / (exit_weight + _TAIL_PRIOR_WEIGHT)
