"""The selection and the evaluation of a run's final policy, on rollouts that are independent of training."""

import logging
from dataclasses import replace
from typing import cast

from rpgrad.analysis.final_evaluation import EvaluationResult, FinalEvaluation
from rpgrad.analysis.value import format_gain
from rpgrad.policies.agent import Agent, unwrap_act_method
from rpgrad.progress import show_progress
from rpgrad.sampling.batch_validation import format_truncation_message
from rpgrad.sampling.simulator import Simulator
from rpgrad.training.loop import TrainingState
from rpgrad.training.run import Run
from rpgrad.training.selection import Candidate, select_policy

log = logging.getLogger(__name__)


def select_run_policy(simulator: Simulator, latest_policy: Agent, state: TrainingState, run: Run) -> None:
    """Set `run.policy` to the best of `latest_policy` and the earlier policies in `state`."""
    settings, peak, initial_step_count = run.settings, state.peak, simulator.step_count
    previous_step = run.history[-2]["steps"] if len(run.history) > 1 else 0
    is_start_sampled = isinstance(start := unwrap_act_method(settings.start_from), Agent) and not start.deterministic
    required, optional = [], []
    for candidates, (variables, step_count) in ((required, state.start), (optional, state.previous_peak)):
        if variables is not None:
            policy = replace(latest_policy.with_variables(variables), deterministic=not is_start_sampled)
            candidates.append(Candidate(policy, step_count))
    if peak.peak_variables is not None and peak.peak_step < previous_step:  # otherwise the run ended at its peak
        candidate = Candidate(latest_policy.with_variables(peak.peak_variables), peak.peak_step)
        (required if peak.has_declined else optional).append(candidate)
    rollout_length = (run.steps - previous_step) / run.history[-1]["rollouts"]
    latest = Candidate(latest_policy, run.steps)
    run.policy, run.policy_step = select_policy(
        simulator, settings.objective, settings.seed, latest, required, optional, rollout_length
    )
    run.selection_steps = simulator.step_count - initial_step_count


@show_progress("final evaluation")
def evaluate_run(simulator: Simulator, state: TrainingState, run: Run) -> None:
    """Select the action mode of `run.policy`, and set the estimates of `run` for the policy in that mode."""
    settings, initial_step_count = run.settings, simulator.step_count
    evaluation = FinalEvaluation.prepare(
        simulator, run.policy, settings.objective, settings.seed, run.steps, state.extremes
    )
    has_episodes = settings.duration is None and bool(simulator.episode_steps or state.has_terminated)
    if state.truncation_step:
        message = format_truncation_message(simulator.name, state.truncation_step)
        result = EvaluationResult(None, message, None, state.truncation_step)
    else:
        initial_policy = None if settings.start_from is None else simulator.prepare_policy(settings.start_from)
        result = evaluation.estimate_value(initial_policy, reserve_episodes=has_episodes)
    episode_return = None  # if the value diverges, an episode may overflow
    if (result.value and has_episodes) or (result.truncation_step and settings.duration is None):
        episode_return = evaluation.estimate_episode_return(result.truncation_step)
    run.policy, run.episode_return = cast(Agent, evaluation.pilot.policy), episode_return
    run.value, run.value_missing, run.gain, _ = result
    run.evaluation_steps = simulator.step_count - initial_step_count
    if run.gain and run.gain.low <= 0:
        log.warning(format_gain(run.gain, "the policy", "its start"))
