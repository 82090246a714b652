"""Limits on the length of rollouts, which are checked before a call spends its budget."""

import math
from dataclasses import replace

import numpy as np

from rpgrad.analysis.totals import EVALUATION_LAW
from rpgrad.errors import InputError
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Ending
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import Simulator

MAX_ROLLOUT_STEPS = 100_000  # on average
MAX_STORED_STEPS = 8_000_000  # of a batch in host memory
MAX_WARM_UP_STEPS = 300_000  # a rollout is about five times as long, and must stay below MAX_TIMED_STEPS
_TIMING_FRACTION, _TIMING_STEP_COUNT = 1 / 64, 64  # of the horizon, or else steps, that measure the steps per time
_PROBE_GROWTH_FACTOR = 16
_DECIDING_PROBE_COUNT = 2
_TIMING_ROLLOUT_COUNT = 16


def check_rollout_length(
    simulator: Simulator, policy: Policy, objective: Objective, deterministic: bool = False
) -> None:
    """Raise `InputError` if an evaluation rollout of `policy` would take over `MAX_ROLLOUT_STEPS` steps on average."""
    horizon = objective.estimate_rollout_length(EVALUATION_LAW)
    if exceeds_step_limit(simulator, policy, horizon, MAX_ROLLOUT_STEPS, deterministic):
        raise InputError(
            f"At {objective}, a rollout of {simulator.name} lasts about {format_horizon(simulator, horizon)}, which "
            f"exceeds the limit of {MAX_ROLLOUT_STEPS:,} steps. {_format_advice(simulator, 'Use a smaller gamma')}"
        )


def check_stored_steps(simulator: Simulator, policy: Policy, requests: Requests) -> None:
    """Raise `InputError` if the rollouts of `requests`, as one batch, would exceed `MAX_STORED_STEPS`."""
    horizon = float(requests.horizons.mean())
    if exceeds_step_limit(simulator, policy, horizon, MAX_STORED_STEPS / len(requests)):
        raise InputError(
            f"A batch of rollouts={len(requests):,}, each of about {format_horizon(simulator, horizon)}, exceeds the "
            f"limit of {MAX_STORED_STEPS:,} steps in memory. "
            f"{_format_advice(simulator, 'Use fewer rollouts or a smaller gamma')}"
        )


def check_warm_up(simulator: Simulator, policy: Policy, requests: Requests, warm_up: float) -> None:
    """Raise `InputError` if `warm_up` would take over `MAX_WARM_UP_STEPS` steps in rollouts like `requests`."""
    steps_per_time = estimate_steps_per_time(simulator, policy, requests[:_TIMING_ROLLOUT_COUNT]) or 1.0
    if warm_up * steps_per_time > MAX_WARM_UP_STEPS:
        raise InputError(
            f"warm_up={warm_up:g} exceeds the limit of {MAX_WARM_UP_STEPS:,} steps. "
            f"For {simulator.name}, use at most warm_up={MAX_WARM_UP_STEPS / steps_per_time:g}."
        )


def estimate_steps_per_time(simulator: Simulator, policy: Policy, requests: Requests) -> float:
    """Return the steps per unit of `duration`, if any, by running `requests`. It is 0 if no time passed in them."""
    if (duration := simulator.options.duration) is None:
        return 1.0
    batch = simulator.sample(policy, requests)
    elapsed_time = np.minimum(batch.totals(batch.channels[duration]), requests.horizons).sum()
    return float(batch.steps / elapsed_time) if elapsed_time else 0.0


def exceeds_step_limit(
    simulator: Simulator, policy: Policy, horizon: float, step_limit: float, deterministic: bool = False
) -> bool:
    """Return whether most rollouts with `horizon` would take over `step_limit` steps.

    Termination and durations can make a rollout shorter than its horizon, so in doubt up to three are run to the limit.
    """
    rng, outcomes = make_rng(0, "length-probe"), list[bool]()
    while not outcomes or outcomes.count(outcomes[-1]) < _DECIDING_PROBE_COUNT:
        request = Requests.of(rng, np.zeros(1), deterministic=deterministic)
        outcomes.append(_probe_rollout_length(simulator, policy, request, horizon, step_limit))
    return outcomes[-1]


def _probe_rollout_length(
    simulator: Simulator, policy: Policy, request: Requests, horizon: float, step_limit: float
) -> bool:
    """Rerun `request` with a growing horizon until it exceeds `step_limit`, or is predicted not to by `horizon`.

    It starts with one step, since any fixed time may contain arbitrarily many.
    """
    duration, probe_horizon = simulator.options.duration, 0.0
    if duration is None:
        if math.floor(horizon) <= step_limit:
            return False
        probe_horizon = step_limit
    while True:
        batch = simulator.sample(policy, replace(request, horizons=np.array([probe_horizon])))
        if (has_ended := batch.endings[0] != Ending.HORIZON) or duration is None or batch.steps > step_limit:
            return not has_ended
        elapsed_time = float(batch.channels[duration].sum())
        time_limit = elapsed_time * step_limit / batch.steps
        is_timed = batch.steps >= _TIMING_STEP_COUNT or elapsed_time >= _TIMING_FRACTION * horizon
        if is_timed and horizon <= time_limit:
            return False
        probe_horizon = min(_PROBE_GROWTH_FACTOR * elapsed_time, 1.05 * time_limit, horizon)


def format_horizon(simulator: Simulator, horizon: float) -> str:
    duration = simulator.options.duration
    return f"{horizon:,.0f} " + ("steps" if duration is None else f"units of duration={duration!r}")


def _format_advice(simulator: Simulator, advice: str) -> str:
    return advice + ("." if simulator.options.duration is None else ", or check the unit of the durations.")
