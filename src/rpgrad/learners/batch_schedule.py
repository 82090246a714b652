"""The size and design of the next batch. They depend only on earlier batches, so they add no bias."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from rpgrad.estimators.all_steps import compute_leave_one_out_mean
from rpgrad.estimators.base import SamplingDesign, Terms
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.type_aliases import ParameterVector, StepArray

MIN_HOST_BATCH = (4, 300)  # rollouts, and steps
MIN_COMPILED_BATCH = (16, 600)  # on a compiled env, an update costs more than its steps
ROLLOUTS_PER_COORDINATE, MAX_COUNTED_COORDINATES = 4, 8  # the minimum batch grows with the action's size
MAX_BATCH_STEPS = 50_000
NOISY_BATCH_RATIO, CLEAR_BATCH_RATIO = 25, 100  # steps so far ÷ batch steps, at a signal of 0 and of 1
COUPLING_THRESHOLD, STRONG_COUPLING_THRESHOLD = 0.45, 0.9  # of `shared_variance_fraction`
COUPLING_PROBE_INTERVAL = 8  # updates
FLAT_DURATIONS = np.array([1.0, 1.5, 2.5])  # the candidates for `HorizonLaw.flat`


class BatchScheduleState(NamedTuple):
    """Running statistics of earlier batches.

    Attributes:
        mean_rollout_length: in steps, or 0 before the first batch.
        gradient_cosine: the cosine between the gradients from the two halves of a batch.
        shared_variance_fraction: the fraction of a return's variance that coupled rollouts have in common.
        flat_costs: the log of variance × steps that each of `FLAT_DURATIONS` would have cost.
    """

    mean_rollout_length: float = 0.0
    gradient_cosine: float = 0.0
    shared_variance_fraction: float = 0.0
    flat_costs: np.ndarray = np.zeros(())

    @property
    def signal(self) -> float:
        """The fraction of the gradient's squared norm that is not noise."""
        return max(2 * self.gradient_cosine / (1 + abs(self.gradient_cosine)), 0.0)

    def get_rollout_count(self, step_count: int, is_env_compiled: bool, action_size: int = 1) -> int:
        """Return the number of rollouts in the batch that follows `step_count` steps of training."""
        min_rollouts, min_steps = MIN_COMPILED_BATCH if is_env_compiled else MIN_HOST_BATCH
        min_rollouts = max(min_rollouts, ROLLOUTS_PER_COORDINATE * min(action_size, MAX_COUNTED_COORDINATES))
        if not self.mean_rollout_length:
            return min_rollouts
        batch_steps = step_count / (NOISY_BATCH_RATIO + self.signal * (CLEAR_BATCH_RATIO - NOISY_BATCH_RATIO))
        return max(min_rollouts, round(min(max(batch_steps, min_steps), MAX_BATCH_STEPS) / self.mean_rollout_length))

    def get_sampling_design(self, rollout_count: int, update_index: int) -> SamplingDesign:
        """Coupling cancels the env's noise but samples fewer start states, so it is used where that noise is large."""
        is_coupling_useful, group_size = self.shared_variance_fraction >= COUPLING_THRESHOLD, 1
        if rollout_count >= 4 and (is_coupling_useful or update_index % COUPLING_PROBE_INTERVAL == 1):
            group_size = 4 if is_coupling_useful and rollout_count >= 12 else 2
        if self.shared_variance_fraction >= STRONG_COUPLING_THRESHOLD and rollout_count >= 48:
            group_size = 8
        flat = float(FLAT_DURATIONS[np.argmin(self.flat_costs)])
        return SamplingDesign(group_size, flat, self.shared_variance_fraction)

    def observe_rollout_lengths(self, batch: Batch) -> Self:
        mean_length = batch.steps / len(batch.lengths)
        return self._replace(mean_rollout_length=(mean_length + (self.mean_rollout_length or mean_length)) / 2)

    def observe_half_gradients(self, first: ParameterVector, second: ParameterVector) -> Self:
        if not (norm_product := np.linalg.norm(first) * np.linalg.norm(second)):
            return self
        return self._replace(gradient_cosine=0.9 * self.gradient_cosine + 0.1 * float(first @ second / norm_product))

    def observe_td_errors(self, batch: Batch, terms: Terms, law: HorizonLaw, objective: Objective) -> Self:
        """Update `flat_costs` and `shared_variance_fraction` from a batch whose horizons were drawn from `law`."""
        if terms.visits is None or terms.errors is None:
            return self
        weighted_errors = terms.visits * terms.errors
        if not (max_error := np.abs(weighted_errors).max()):
            return self
        weighted_errors /= max_error
        flat_costs = 0.8 * self.flat_costs + _compute_flat_costs(batch, weighted_errors, law, objective)
        # With constant rewards, the errors are only the critic's. Coupling would then just sample less of the env.
        is_constant = not np.ptp(batch.rewards) and (batch.endings == Ending.HORIZON).all()
        if batch.requests.group_size == 1 or is_constant:
            return self._replace(flat_costs=flat_costs)
        sums = batch.sums_to_go(weighted_errors)
        other_sums = compute_leave_one_out_mean(batch, sums, batch.requests.group_size)
        fraction = min(max(float(np.dot(sums, other_sums) / np.dot(sums, sums)), 0), 1)
        return self._replace(
            flat_costs=flat_costs, shared_variance_fraction=(fraction + self.shared_variance_fraction) / 2
        )


def _compute_flat_costs(batch: Batch, weighted_errors: StepArray, law: HorizonLaw, objective: Objective) -> np.ndarray:
    """The error of step t multiplies t + 1 scores. Its variance is proportional to 1 / S(t), and its cost to S(t)."""
    log_discounts = batch.times * -objective.decay_rate
    log_survivals = [replace(law, flat=flat).log_survival(log_discounts) for flat in FLAT_DURATIONS]
    ratios = np.exp(log_survivals - law.log_survival(log_discounts))
    return np.log(ratios.sum(axis=1) * ((1 / ratios) @ (weighted_errors**2 * (batch.step_numbers + 1))))
