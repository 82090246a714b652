"""The budgets of steps and of wall time that training and tuning share."""

import logging
import time

from rpgrad.analysis.limits import exceeds_step_limit, format_horizon
from rpgrad.errors import InputError, check_positive
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Policy
from rpgrad.sampling.simulator import Simulator

_MAX_OVERRUN_FACTOR = 4  # of `steps`, which the first update may take
_MIN_REPORTED_STEPS = 2000
_MIN_REJECTED_STEPS = 20_000

log = logging.getLogger(__name__)


class Deadline:
    """The time at which `max_seconds` have passed, of which `elapsed_seconds` had passed at its creation."""

    def __init__(self, max_seconds: float | None, elapsed_seconds: float = 0.0) -> None:
        self._max_seconds = None if max_seconds is None else check_positive("max_seconds", max_seconds)
        self._start_time = time.monotonic() - elapsed_seconds

    def report_if_passed(self, step_count: int, step_budget: int) -> bool:
        """Return whether the deadline stops a run that has taken `step_count` steps, and log a warning if so."""
        if self._max_seconds is None or step_count >= step_budget:
            return False
        if has_passed := time.monotonic() - self._start_time >= self._max_seconds:
            log.warning(f"Stopped by max_seconds={self._max_seconds:g} after {step_count:,} of {step_budget:,} steps.")
        return has_passed


def check_step_budget(
    simulator: Simulator,
    policy: Policy,
    objective: Objective,
    step_budget: int,
    rollout_count: int,
    horizon: float,
) -> None:
    """Raise `InputError` if a first update of `rollout_count` rollouts with `horizon` would far exceed `step_budget`.

    An update of up to `_MIN_REJECTED_STEPS` is always allowed.
    """
    step_limit = max(_MAX_OVERRUN_FACTOR * step_budget, _MIN_REJECTED_STEPS)
    if exceeds_step_limit(simulator, policy, horizon, step_limit / rollout_count):
        advice = f" to {rollout_count * horizon:,.0f} or more" if simulator.options.duration is None else ""
        raise InputError(
            f"steps={step_budget:,} is too small for {objective}: the first update needs {rollout_count} rollouts "
            f"that each last about {format_horizon(simulator, horizon)}. Raise steps{advice}, or use a smaller gamma."
        )


def warn_if_imitation_dominates(step_count: int, step_budget: int) -> None:
    """Log a warning if imitation, which took `step_count` steps, has left under half of `step_budget` for training."""
    if 2 * step_count > step_budget:
        log.warning(
            f"Imitating start_from took {step_count:,} of steps={step_budget:,}, which leaves "
            f"{max(step_budget - step_count, 0):,} for improving on it. Raise steps."
        )


def warn_if_overrun(objective: Objective, step_count: int, step_budget: int) -> None:
    """Log a warning if the first update, which ended at `step_count`, took far more than `step_budget`."""
    if step_count > max(_MAX_OVERRUN_FACTOR * step_budget, _MIN_REPORTED_STEPS):
        log.warning(
            f"The first update needed {step_count:,} steps at {objective}, which exceeds steps={step_budget:,}."
        )
