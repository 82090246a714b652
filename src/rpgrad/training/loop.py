"""The training loop. It samples the batches that a learner plans, and keeps the `Run` up to date."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from rpgrad.analysis.budget import Deadline, check_step_budget, warn_if_overrun
from rpgrad.analysis.limits import check_stored_steps
from rpgrad.analysis.rare_events import ExtremesTable, record_extremes
from rpgrad.compilation.programs import compilation_stats
from rpgrad.estimate import Estimate
from rpgrad.learners.base import Learner, Metrics, RolloutPlan
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.learners.peak_tracker import PeakTracker
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.device_batch import DeviceBatch
from rpgrad.sampling.batch_validation import format_truncation_message
from rpgrad.sampling.precision import check_float32_precision
from rpgrad.sampling.simulator import Simulator
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings
from rpgrad.training.stationarity import run_stationarity_test

_HOST_ROLLOUT_COUNT = 32  # of a batch on an accelerator; enough to fit the critic and to measure the curvature
_FIRST_ON_POLICY_ROLLOUT_COUNT = 8  # with the warm-up

log = logging.getLogger(__name__)


class PolicySnapshot(NamedTuple):
    """The `Agent.numbers` of an earlier policy, if there is one, and the step at which the run had it."""

    variables: np.ndarray | None = None
    step_count: int = 0


class TrainingState(NamedTuple):
    """What a checkpoint stores besides the `Run`. The field names are keys of a checkpoint.

    Attributes:
        learner: the state of the learner, which the loop does not inspect.
        truncation_step: the step at which the env first truncated a rollout by itself, or 0 if it never did.
        has_terminated: whether any rollout has terminated.
        extremes: the extreme returns so far, which size and widen the final evaluation.
        peak: the policy of the current phase whose batches were best.
        start: `start_from`, or the latest policy of the previous phase.
        previous_peak: the peak of the previous phase.
    """

    learner: PyTree
    truncation_step: int = 0
    has_terminated: bool = False
    extremes: ExtremesTable | None = None
    peak: PeakTracker = PeakTracker()
    start: PolicySnapshot = PolicySnapshot()
    previous_peak: PolicySnapshot = PolicySnapshot()


class Stopwatch:
    def __init__(self) -> None:
        self._start_time, self._initial_compile_seconds = time.perf_counter(), compilation_stats.seconds

    def add_elapsed_time(self, run: Run) -> None:
        """Add the time since the stopwatch was created to `run.seconds` and `run.compile_seconds`."""
        compile_seconds = compilation_stats.seconds - self._initial_compile_seconds
        run.compile_seconds += compile_seconds
        run.seconds += time.perf_counter() - self._start_time - compile_seconds


def create_training_state(learner: Learner[PyTree], initial_policy: InitialPolicy) -> TrainingState:
    start_variables = None if initial_policy.is_untrained else initial_policy.agent.numbers
    return TrainingState(learner.init_state(), start=PolicySnapshot(start_variables, initial_policy.step_count))


def iter_updates(
    simulator: Simulator, learner: Learner[PyTree], state: TrainingState, run: Run
) -> Iterator[TrainingState]:
    """Yield the state after each update, until `steps` or `max_seconds` is spent or the policy is certified stationary.

    `run.seconds` excludes stationarity tests and the time between iterations.
    """
    settings, threshold = run.settings, run.settings.until_stationary
    deadline = Deadline(settings.max_seconds, 0 if run.updates else run.seconds + run.compile_seconds)
    if run.updates:
        run.validation_steps = simulator.step_count  # a resumed run repeats the validation
    else:
        initial_total = simulator.step_count
        _check_first_update(simulator, learner, state, settings)
        run.diagnostic_steps += simulator.step_count - initial_total
    if _is_below(run.stationary, threshold):
        log.warning(f"The run is already certified stationary. To continue, set until_stationary below {threshold}.")
    while run.steps < run.settings.steps and not _is_below(run.stationary, threshold):
        run.stationary, previous_step_count, initial_total = None, run.steps, simulator.step_count
        stopwatch = Stopwatch()
        if run.selection_steps:  # an earlier call may have selected another policy
            run.policy = get_latest_policy(learner, state, run)
        state, metrics, step_count = _run_update(simulator, learner, state, run)
        run.policy = get_latest_policy(learner, state, run)
        run.steps = run.policy_step = run.steps + step_count
        run.updates += 1
        stopwatch.add_elapsed_time(run)
        run.history.append({"update": run.updates, "steps": run.steps, "seconds": run.seconds, **metrics})
        if threshold and _is_below(
            squared_norm := run_stationarity_test(simulator, run, previous_step_count), threshold
        ):
            run.stationary = squared_norm
        run.diagnostic_steps += simulator.step_count - initial_total - step_count
        if run.updates == 1:
            warn_if_overrun(settings.objective, run.steps, settings.steps)
        yield state
        if deadline.report_if_passed(run.steps, settings.steps):
            return


def get_latest_policy(learner: Learner[PyTree], state: TrainingState, run: Run) -> Agent:
    """Return the learner's policy, deterministic and for the problem of `run`."""
    problem = {name: getattr(run.policy, name) for name in ("objective", "duration", "truncation")}
    return replace(learner.get_policy(state.learner), deterministic=True, **problem)


def _check_first_update(
    simulator: Simulator, learner: Learner[PyTree], state: TrainingState, settings: Settings
) -> None:
    """Raise `InputError` if the first batch, which is sampled twice because of the warm-up, is too large."""
    plan = learner.plan_rollouts(state.learner)
    requests = plan.requests
    rollout_count, horizon = 2 * len(requests), float(requests.horizons.mean())
    if learner.get_phase(state.learner).learner == "off-policy":  # its batches are short, but the later ones are not
        rollout_count, horizon = (
            _FIRST_ON_POLICY_ROLLOUT_COUNT,
            settings.objective.estimate_rollout_length(HorizonLaw(flat=1)),
        )
    if settings.rollouts is None:
        check_step_budget(simulator, plan.policy, settings.objective, settings.steps, rollout_count, horizon)
    if not (plan.accepts_device_batches and simulator.get_accelerator(requests)):
        check_stored_steps(simulator, plan.policy, requests)


def _run_update(
    simulator: Simulator, learner: Learner[PyTree], state: TrainingState, run: Run
) -> tuple[TrainingState, Metrics, int]:
    """Sample batches until the learner reports an update. Return the next state, the metrics and the steps taken.

    A new phase is added to `run.phases`.
    """
    metrics, step_count, settings = None, 0, run.settings
    while metrics is None:
        plan, phase = learner.plan_rollouts(state.learner), learner.get_phase(state.learner)
        batch, device_batches = _sample_plan(simulator, plan)
        if not (run.updates or step_count):
            check_float32_precision(simulator, batch)
        batches = (batch, *device_batches)
        truncation_step = state.truncation_step or _report_truncation(simulator, batches)
        learner_state, metrics = learner.update_state(state.learner, plan, *batches)
        state = state._replace(
            learner=learner_state,
            truncation_step=truncation_step,
            has_terminated=state.has_terminated or any((part.endings == Ending.TERMINATED).any() for part in batches),
            extremes=record_extremes(
                state.extremes, batches, settings.objective, settings.measures, plan.requests.group_size
            ),
        )
        step_count += sum(part.steps for part in batches)
    if not run.phases or phase.learner != run.phases[-1].learner:
        run.phases += (phase._replace(first_step=run.steps if run.phases else 0),)
    if learner.get_phase(state.learner).learner == phase.learner:
        state = state._replace(peak=state.peak.observe_update(metrics, run.policy, run.steps, step_count))
    else:  # the values of two phases are not comparable
        snapshots = (
            PolicySnapshot(run.policy.numbers, run.steps),
            PolicySnapshot(state.peak.peak_variables, state.peak.peak_step),
        )
        if learner.get_policy(state.learner).spec == run.policy.spec:  # a restart may have another network
            state = state._replace(start=snapshots[0], previous_peak=snapshots[1])
        state = state._replace(peak=PeakTracker())
    return state, {"rollouts": len(plan.requests)} | metrics, step_count


def _report_truncation(simulator: Simulator, batches: Sequence[Batch | DeviceBatch]) -> int:
    """Return the step at which the env truncated a rollout of `batches`, with a warning, or 0 if it did not."""
    for batch in batches:
        if len(truncated_lengths := batch.lengths[batch.endings == Ending.TRUNCATED]):
            truncation_step = int(truncated_lengths.min())
            log.warning(format_truncation_message(simulator.name, truncation_step))
            return truncation_step
    return 0


def _sample_plan(simulator: Simulator, plan: RolloutPlan[Any]) -> tuple[Batch, list[DeviceBatch]]:
    requests = plan.requests
    host_count = max(2, _HOST_ROLLOUT_COUNT // requests.group_size) * requests.group_size
    if (
        plan.accepts_device_batches
        and len(requests) > host_count
        and (accelerator := simulator.get_accelerator(requests))
    ):
        device_batches = list(accelerator.iter_batches(plan.policy, requests[host_count:]))
        return simulator.sample(plan.policy, requests[:host_count]), device_batches
    return simulator.sample(plan.policy, requests), []


def _is_below(estimate: Estimate | None, threshold: float | None) -> bool:
    return estimate is not None and threshold is not None and estimate.high < threshold
