"""The on-policy learner: one unbiased gradient step for each batch."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from rpgrad.critics.base import Critic, create_critic
from rpgrad.errors import RunError
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import Estimator, Terms, predict_zero_values
from rpgrad.estimators.device_gradient import GradientSums, sum_device_gradient
from rpgrad.estimators.registry import resolve_estimator
from rpgrad.estimators.scores import sum_weighted_scores_by_block
from rpgrad.learners.base import Metrics, Phase, RolloutPlan, compute_batch_metrics
from rpgrad.learners.batch_schedule import MIN_HOST_BATCH, BatchScheduleState
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.learners.known_masks import MaskTable, create_mask_table, merge_masks
from rpgrad.learners.plateau import PlateauState, draw_search_scales
from rpgrad.learners.settings import LearnerSettings
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.policies.network import Network
from rpgrad.policies.normaliser import Normaliser
from rpgrad.policies.spec import flatten_parameters
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.device_batch import DeviceBatch
from rpgrad.rollouts.requests import make_rng
from rpgrad.type_aliases import ParameterVector
from rpgrad.updates.base import UpdateInputs
from rpgrad.updates.registry import resolve_update

CRITIC_MEMORY = 0.85
RENORMALISATION_INTERVAL, RENORMALISATION_THRESHOLD = 8, 0.7  # updates, and `Normaliser.compute_distance`
MAX_BATCH_ELEMENTS = 2**25  # of its flat observations; only the smallest batch may exceed this
_RANDOM_SEARCH_ESTIMATOR = AllSteps(flat=3, stratified=True)
_RANDOM_SEARCH_ROLLOUT_COUNT = 2
_NO_PLATEAU = PlateauState(is_constant=False, informative_batch_count=1)


class OnPolicyState(NamedTuple):
    """The field names, and those of the nested states, are keys of a checkpoint."""

    step_count: int
    update_count: int
    parameters: ParameterVector
    normaliser: Normaliser
    known_masks: MaskTable
    critic: Critic | None
    update: PyTree
    batch_schedule: BatchScheduleState = BatchScheduleState()
    plateau: PlateauState = PlateauState()

    @property
    def needs_warm_up(self) -> bool:
        return not self.batch_schedule.mean_rollout_length


class _PlanContext(NamedTuple):
    """The estimator that planned the batch, and the update's generator as planning left it."""

    estimator: Estimator
    rng: np.random.Generator


class OnPolicyLearner:
    """A `Learner` that applies an `Update` to the gradient estimate of an `Estimator`.

    `BatchScheduleState` sizes the batches, and `PlateauState` decides when random search replaces a gradient step.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        objective: Objective,
        initial_policy: InitialPolicy,
        *,
        seed: int,
        normalise: bool,
        is_env_compiled: bool,
        reason: str = "",
    ) -> None:
        self._phase = Phase("on-policy", reason)
        self._settings, self._objective, self._initial_policy = settings, objective, initial_policy
        self._seed, self._normalise, self._is_env_compiled = seed, normalise, is_env_compiled
        self._estimator = resolve_estimator(settings.estimator, settings.estimator_args)
        step_size = {} if settings.step_size is None else {"step_size": settings.step_size}
        self._update = resolve_update(settings.update, {**step_size, **settings.update_args})
        module = initial_policy.agent.module
        initial_policy.agent.spaces.check_policy_size(is_tabular=isinstance(module, TabularPolicy))
        # Random search replaces the output layer, so it must not be applied to one that holds anything.
        self._can_search = (
            self._update.is_trust_region
            and isinstance(module, Network)
            and module.is_untrained(initial_policy.agent.spaces.action.scaling)
        )
        self._has_bounded_features = isinstance(module, Network) and module.has_bounded_features

    def init_state(self) -> OnPolicyState:
        agent = self._initial_policy.agent
        critic, known_masks = None, create_mask_table(agent)
        if self._settings.critic and self._estimator.uses_critic:
            critic = create_critic(agent.spaces.observation, make_rng(self._seed, "critic"))
        step_count, update_state = self._initial_policy.step_count, self._update.init_state(agent)
        return OnPolicyState(step_count, 0, agent.parameters, agent.normaliser, known_masks, critic, update_state)

    def continue_from(self, policy: Agent) -> OnPolicyState:
        """Return the initial state with a trained `policy`, which has the spec of the initial one."""
        return self.init_state()._replace(
            parameters=policy.parameters, normaliser=policy.normaliser, plateau=_NO_PLATEAU
        )

    def plan_rollouts(self, state: OnPolicyState) -> RolloutPlan[_PlanContext]:
        rng = make_rng(self._seed, "warm-up" if state.needs_warm_up else "train", state.update_count)
        if self._needs_random_search(state):
            agent = self._initial_policy.agent
            scaling = agent.spaces.action.scaling
            scales = draw_search_scales(scaling, state.update_count, rng)
            units = scaling.initial_frame[1]
            if agent.module.distribution != "gaussian":  # it starts with the whole range
                scales = units = np.ones(len(units))
            parameters = flatten_parameters(agent.module.randomise_output_layer(rng, scales, units))
            estimator, rollout_count = _RANDOM_SEARCH_ESTIMATOR, _RANDOM_SEARCH_ROLLOUT_COUNT
        else:
            parameters, rollout_count = state.parameters, self._get_rollout_count(state)
            estimator = self._estimator.adapt(
                state.batch_schedule.get_sampling_design(rollout_count, state.update_count)
            )
        requests = estimator.plan_rollouts(rng, -(-rollout_count // estimator.group_size), self._objective)
        return RolloutPlan(
            self._create_agent(state, parameters), requests, _PlanContext(estimator, rng), estimator.is_traceable
        )

    def update_state(
        self, state: OnPolicyState, plan: RolloutPlan[Any], batch: Batch, *device_batches: DeviceBatch
    ) -> tuple[OnPolicyState, Metrics | None]:
        if state.needs_warm_up:  # the normaliser and the critic must not be fitted on a batch that they are applied to
            if self._initial_policy.is_untrained and self._normalise:
                state = state._replace(normaliser=self._refit_normaliser(state, batch))
            return self._observe_batch(state, batch, device_batches), None
        terms = plan.context.estimator.compute_terms(batch, self._objective, state.critic or predict_zero_values)
        if self._needs_random_search(state):
            update_state = self._update.init_state(self._initial_policy.agent)
            state, metrics = state._replace(parameters=plan.policy.parameters, update=update_state), {}
        else:
            critic = state.critic.get_predictor() if state.critic and device_batches else predict_zero_values
            device_sums = [
                sum_device_gradient(plan.policy, device_batch, plan.context.estimator, self._objective, critic)
                for device_batch in device_batches
            ]
            state, metrics = self._apply_gradient_step(state, plan, batch, terms, device_sums)
            if terms.values is not None:
                terms = terms._replace(values=np.concatenate([terms.values, *(sums.values for sums in device_sums)]))
        state = self._observe_batch(state, batch, device_batches)._replace(update_count=state.update_count + 1)
        if self._normalise and self._update.is_trust_region and not state.update_count % RENORMALISATION_INTERVAL:
            state = self._renormalise(state, batch)
        return state, compute_batch_metrics(batch, terms, self._objective) | metrics

    def get_policy(self, state: OnPolicyState) -> Agent:
        return self._create_agent(state, self._update.get_result(state.update, state.parameters))

    def get_phase(self, state: OnPolicyState) -> Phase:
        return self._phase

    def _create_agent(self, state: OnPolicyState, parameters: ParameterVector) -> Agent:
        return Agent(self._initial_policy.agent.spec, parameters, state.normaliser, state.known_masks)

    def _needs_random_search(self, state: OnPolicyState) -> bool:
        return self._can_search and not state.needs_warm_up and state.plateau.needs_random_search

    def _get_rollout_count(self, state: OnPolicyState) -> int:
        step_count = state.step_count if self._update.is_trust_region else 0
        if self._settings.rollouts:
            return self._settings.rollouts
        spaces, schedule = self._initial_policy.agent.spaces, state.batch_schedule
        rollout_count = schedule.get_rollout_count(step_count, self._is_env_compiled, spaces.action.size)
        rollout_length = schedule.mean_rollout_length or self._objective.estimate_rollout_length(
            _RANDOM_SEARCH_ESTIMATOR.law
        )
        max_rollout_count = int(MAX_BATCH_ELEMENTS / (spaces.flat_observation_size * rollout_length))
        return min(rollout_count, max(max_rollout_count, MIN_HOST_BATCH[0]))

    def _apply_gradient_step(
        self,
        state: OnPolicyState,
        plan: RolloutPlan[_PlanContext],
        batch: Batch,
        terms: Terms,
        device_sums: list[GradientSums],
    ) -> tuple[OnPolicyState, Metrics]:
        schedule, group_count = state.batch_schedule, plan.requests.groups
        half_starts = np.unique([0, batch.requests.groups // 2])
        half_sums = sum_weighted_scores_by_block(plan.policy, batch, terms.credit, half_starts)
        half_sums = sum((sums.half_sums for sums in device_sums), half_sums)
        squared_credit = sum((sums.squared_credit for sums in device_sums), terms.credit @ terms.credit)
        gradient = half_sums.sum(axis=0) / group_count
        inputs = UpdateInputs(
            plan.policy,
            gradient,
            batch.observations,
            np.ones(batch.steps) if terms.visits is None else terms.visits,
            state.update_count,
            np.random.Generator(copy.copy(plan.context.rng.bit_generator)),
            float(np.sqrt(squared_credit)) / group_count,
            schedule.signal,
        )
        parameters, update_state, metrics = self._update.apply_gradient(state.update, inputs)
        if not np.isfinite(parameters := parameters.astype(np.float32)).all():
            raise RunError(
                f"Update {state.update_count + 1} gave parameters that are not finite. Try a smaller step_size."
            )
        if law := plan.context.estimator.adapted_law:
            schedule = schedule.observe_td_errors(batch, terms, law, self._objective)
        if len(half_sums) == 2:
            schedule = schedule.observe_half_gradients(*half_sums)
            metrics["signal"] = schedule.signal
        metrics["gradient_norm"] = float(np.linalg.norm(gradient))
        return state._replace(parameters=parameters, update=update_state, batch_schedule=schedule), metrics

    def _observe_batch(
        self, state: OnPolicyState, batch: Batch, device_batches: Sequence[DeviceBatch]
    ) -> OnPolicyState:
        """Update every part of `state` that does not depend on the gradient."""
        return state._replace(
            step_count=state.step_count + sum(part.steps for part in (batch, *device_batches)),
            known_masks=merge_masks(state.known_masks, batch),
            critic=state.critic and state.critic.refit(batch, self._objective, CRITIC_MEMORY),
            batch_schedule=state.batch_schedule.observe_rollout_lengths(batch),
            # `batch` alone cannot show that the rewards on the device are constant.
            plateau=_NO_PLATEAU if device_batches else state.plateau.observe_batch(batch, self._objective),
        )

    def _refit_normaliser(self, state: OnPolicyState, batch: Batch) -> Normaliser:
        normaliser = state.normaliser.refit(batch.observations)
        if not self._has_bounded_features or batch.steps < 2 * len(batch.lengths):
            return normaliser
        return normaliser.exclude_placeholders(batch.observations, is_initial=batch.step_numbers == 0)

    def _renormalise(self, state: OnPolicyState, batch: Batch) -> OnPolicyState:
        """Refit the normaliser to `batch`, and reparameterise the policy so that its actions do not change."""
        normaliser = self._refit_normaliser(state, batch)
        if state.normaliser.compute_distance(normaliser) < RENORMALISATION_THRESHOLD:
            return state
        latest = self._create_agent(state, state.parameters).renormalised(normaliser)
        result = self.get_policy(state).renormalised(normaliser)
        update_state = self._update.reparameterise_state(state.update, latest.parameters, result.parameters)
        return state._replace(parameters=latest.parameters, normaliser=latest.normaliser, update=update_state)
