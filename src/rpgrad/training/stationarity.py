"""The schedule and the confidence levels of the tests that `until_stationary` runs."""

import logging
import math

from rpgrad.analysis.certify import ESTIMATOR, estimate_stationarity
from rpgrad.errors import NoValue
from rpgrad.estimate import CONFIDENCE_LEVEL, Estimate
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import Simulator
from rpgrad.training.run import Run

_FIRST_TEST_STEP, _TEST_GROWTH_FACTOR = 4000, 1.5
_ROLLOUT_FRACTION = 0.1  # of the training rollouts so far; a test rollout is about twice as long
_MIN_ROLLOUT_COUNT = 160
_MAX_STEP_FRACTION = 0.5  # of the training steps so far, for one test

log = logging.getLogger(__name__)


def count_scheduled_tests(step_count: int) -> int:
    """Return the number of stationarity tests scheduled at or before `step_count` env steps."""
    if step_count < _FIRST_TEST_STEP:
        return 0
    return math.floor(math.log(step_count / _FIRST_TEST_STEP, _TEST_GROWTH_FACTOR)) + 1


def get_confidence_level(test_number: int) -> float:
    """The error rates of tests 1, 2, … sum to that of one interval, since Σ 1 / (j (j + 1)) = 1."""
    return 1 - (1 - CONFIDENCE_LEVEL) / (test_number * (test_number + 1))


def run_stationarity_test(simulator: Simulator, run: Run, previous_step_count: int) -> Estimate | None:
    """Estimate ‖∇J‖² on fresh rollouts if a test is scheduled after `previous_step_count` and by `run.steps`.

    Return None also if the test would take over `_MAX_STEP_FRACTION` of `run.steps`, or gives no certificate.
    """
    test_number = count_scheduled_tests(run.steps)
    if test_number == count_scheduled_tests(previous_step_count):
        return None
    objective, training_length = run.settings.objective, (run.steps - previous_step_count) / run.history[-1]["rollouts"]
    rollout_count = max(_MIN_ROLLOUT_COUNT, round(_ROLLOUT_FRACTION * run.steps / training_length))
    test_length = 2 * training_length
    if simulator.options.duration is None:
        test_length = min(test_length, objective.estimate_rollout_length(ESTIMATOR.law))
    is_last_test = test_number >= count_scheduled_tests(run.settings.steps)
    if (min_step_count := rollout_count * test_length / _MAX_STEP_FRACTION) > run.steps:
        if is_last_test:
            log.warning(f"A stationarity test needs steps of at least {_TEST_GROWTH_FACTOR * min_step_count:,.0f}.")
        return None
    seed = int(make_rng(run.settings.seed, "stationary", test_number).integers(2**63))
    try:
        return estimate_stationarity(
            simulator, run.policy, objective, rollout_count, seed, get_confidence_level(test_number)
        )
    except NoValue as error:
        if error.truncation_step:  # no later test can succeed either
            raise
        if is_last_test:
            log.warning(f"The policy cannot be certified stationary. {error}")
        return None
