"""Heuristic diagnostics of a run, computed from its metrics and its policy."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpgrad.learners.base import MAX_TRACKED_LEVEL
from rpgrad.policies.agent import Agent
from rpgrad.runs.report.charts import get_series
from rpgrad.runs.report.probes import compute_actions, get_bounds, get_observation_ranges
from rpgrad.spaces import Layout, Spaces
from rpgrad.training.run import Run

_MIN_UPDATES_PER_QUARTER = 3
_MIN_RELATIVE_CHANGE = 0.01  # relative to the change in value over the whole run
_MIN_ENTROPY_FRACTION = 0.02  # relative to the maximum entropy of the discrete actions
_MAX_ENTROPY_DROP = 3.0  # nats per continuous coordinate, which divides the initial standard deviation by 20
_SATURATION_THRESHOLD = 0.95  # the fraction of actions at a bound
_MIN_SIGNAL_FRACTION = 0.1
_IMPROVING_TITLE = "Still improving"


class Finding(NamedTuple):
    title: str
    text: str


def diagnose_run(run: Run, spaces: Spaces, policy: Agent | None) -> list[Finding]:
    """Return the findings that apply to `run`. If `policy` is None, skip the check for saturated actions."""
    saturation = _detect_entropy_collapse(run, spaces.action) or (_detect_saturated_actions(policy) if policy else None)
    trend = _classify_trend(run)
    low_signal = None if trend.title == _IMPROVING_TITLE else _detect_low_signal(run)  # harmless while improving
    findings = (_detect_unfinished_run(run), trend, saturation, low_signal, _detect_truncation(run))
    return [finding for finding in findings if finding]


def _detect_unfinished_run(run: Run) -> Finding | None:
    if run.steps >= run.settings.steps or run.stationary or run.value:
        return None
    return Finding(
        "Unfinished", f"It has taken {run.steps:,} of {run.settings.steps:,} steps. If it has stopped, resume it."
    )


def _classify_trend(run: Run) -> Finding:
    """Compare the mean value in the last quarter of the latest phase with that in the third quarter."""
    first_step = run.phases[-1].first_step if run.phases else 0
    history = [
        row for row in run.history if row["steps"] > first_step and row.get("exploration", 0) <= MAX_TRACKED_LEVEL
    ]
    steps, values = get_series(replace(run, history=history), "steps", "value")
    progress = (steps - steps[:1]) / max(np.ptp(steps), 1) if len(steps) else steps
    third_quarter, last_quarter = values[(progress > 0.5) & (progress <= 0.75)], values[progress > 0.75]
    if min(len(third_quarter), len(last_quarter)) < _MIN_UPDATES_PER_QUARTER:
        return Finding("No trend yet", "Too few updates have a value to estimate a trend.")
    change = last_quarter.mean() - third_quarter.mean()
    # Successive differences estimate the noise variance without including the trend.
    stderr = np.sqrt(
        sum(np.mean(np.diff(quarter) ** 2) / 2 / len(quarter) for quarter in (third_quarter, last_quarter))
    )
    summary = f"From the third quarter of the steps to the last, the value changed by {change:+.3g} ± {2 * stderr:.2g}."
    if abs(change) <= max(2 * stderr, _MIN_RELATIVE_CHANGE * abs(last_quarter.mean() - values[0])):
        advice = "That is within the noise, or under 1% of the whole run's change. It does not imply optimality."
        return Finding("Stalled", f"{summary} {advice}")
    if change > 0:
        return Finding(_IMPROVING_TITLE, f"{summary} Resume it with more steps.")
    return Finding("Getting worse", f"{summary} Try a smaller step_size or more rollouts.")


def _detect_entropy_collapse(run: Run, action_layout: Layout) -> Finding | None:
    (entropies,) = get_series(run, "entropy")
    if not len(entropies):
        return None
    recent_entropy, max_discrete_entropy = entropies[-5:].mean(), np.log(action_layout.option_counts).sum()
    if action_layout.continuous_size:
        min_entropy = entropies[0] - max_discrete_entropy - _MAX_ENTROPY_DROP * action_layout.continuous_size
    else:
        min_entropy = _MIN_ENTROPY_FRACTION * max_discrete_entropy
    if recent_entropy >= min_entropy or not (max_discrete_entropy or action_layout.continuous_size):
        return None
    return Finding(
        "Saturated",
        f"Entropy went from {entropies[0]:.3g} to {recent_entropy:.3g}: the policy is nearly deterministic. "
        "That is expected at an optimum. If the value is poor, train again with a smaller step_size.",
    )


def _detect_saturated_actions(policy: Agent) -> Finding | None:
    action_size = policy.spaces.action.continuous_size
    low, high = get_bounds(policy.spaces.action)[:, :action_size]
    if not (is_bounded := np.isfinite(low) & np.isfinite(high) & (high > low)).any():
        return None
    ranges, discrete_start = get_observation_ranges(policy), policy.spaces.observation.continuous_size
    observations = np.random.default_rng(0).uniform(ranges[0], ranges[1], (256, ranges.shape[1]))
    observations[:, discrete_start:] = observations[:, discrete_start:].round()
    actions = compute_actions(policy, observations)[:, :action_size][:, is_bounded]
    unit_actions = (actions - low[is_bounded]) / (high - low)[is_bounded]
    if (saturated_fraction := np.mean(np.abs(unit_actions - 0.5) > 0.495)) < _SATURATION_THRESHOLD:
        return None
    return Finding(
        "Saturated",
        f"Over the range of the observations, {saturated_fraction:.0%} of the actions lie at a bound, where the "
        "gradient vanishes. Unless the optimal policy is bang-bang, train again with a smaller step_size.",
    )


def _detect_low_signal(run: Run) -> Finding | None:
    (signals,) = get_series(run, "signal")
    if len(signals) < 4 * _MIN_UPDATES_PER_QUARTER:
        return None
    if (recent_signal := signals[-len(signals) // 4 :].mean()) >= _MIN_SIGNAL_FRACTION:
        return None
    return Finding(
        "Mostly noise",
        f"In the last quarter of the updates, {recent_signal:.0%} of the gradient was signal. Either the policy is "
        "near a stationary point, which certify can test, or an update needs more rollouts.",
    )


def _detect_truncation(run: Run) -> Finding | None:
    if not run.lost_weight:
        return None
    return Finding(
        "Discount weight lost to truncation",
        f"The env truncated rollouts with {100 * run.lost_weight:.3g}% of the discount weight remaining. The critic "
        "estimates the remainder, so the gradient and the curve are biased. Remove the truncation from the env, or "
        'set truncation="end" if it is the true end of the task.',
    )
