"""The rollouts that precede the final evaluation. They select the action mode and size that evaluation."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpgrad.analysis.totals import EVALUATION_LAW
from rpgrad.errors import NonFiniteError
from rpgrad.estimate import Estimate
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import Agent, Policy
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import Simulator

_PILOT_LAW = HorizonLaw(power=1, flat=2)
_MIN_ROLLOUTS, _PREFERRED_ROLLOUTS, _MAX_ROLLOUTS = 4, 8, 400
# Fractions of the training steps, for both action modes together.
_PREFERRED_ROLLOUTS_FRACTION = 0.03
_PILOT_FRACTION = 0.02
_UNDECIDED_FRACTION = 0.05  # if sampling appears better, but not significantly
_MIN_STEP_LIMIT = 12_500
_ENDED_COUNT_QUANTILE = 0.1  # of the Poisson mean, given the count of episodes that ended


class Pilot(NamedTuple):
    """The policy in its selected action mode, and its rollouts in that mode, which are None if they overflowed."""

    policy: Policy
    batch: Batch | None

    def estimate_rollout_length(self, objective: Objective) -> float:
        """Return the mean number of steps in an evaluation rollout."""
        horizon = objective.estimate_rollout_length(EVALUATION_LAW)
        if (batch := self.batch) is None:
            return horizon
        has_survived = batch.endings == Ending.HORIZON
        if batch.duration is not None and has_survived.any():
            horizon *= batch.lengths[has_survived].sum() / batch.requests.horizons[has_survived].sum()
        return float(np.where(has_survived, horizon, batch.lengths).mean())

    def bound_episode_length(self) -> float:
        """Return a cautious estimate of the mean steps until the env ends an episode, which may be infinite."""
        from scipy.special import gammaincinv

        if (batch := self.batch) is None or not (has_ended := batch.endings != Ending.HORIZON).any():
            return math.inf
        ended_count = has_ended.sum()
        censored_steps = batch.lengths[~has_ended].sum() / gammaincinv(ended_count, _ENDED_COUNT_QUANTILE)
        return float(batch.lengths[has_ended].mean() + censored_steps)


def get_rollout_step_limit(training_step_count: int) -> float:
    """Return the most steps that one rollout may take on average after training."""
    return max(training_step_count / 2, _MIN_STEP_LIMIT)


def run_pilot(
    simulator: Simulator,
    policy: Policy,
    objective: Objective,
    seed: int,
    training_step_count: int,
    select_action_mode: bool = True,
) -> Pilot:
    """Run `policy`. If `select_action_mode`, an `Agent` is deterministic unless sampling is shown to be better."""
    if isinstance(policy, Agent) and select_action_mode:
        policy, modes = replace(policy, deterministic=True), (True, False)
    else:
        modes = (not isinstance(policy, Agent) or policy.deterministic,)
    rng = make_rng(seed, "pilot")
    horizons = objective.draw_horizons(rng, _MAX_ROLLOUTS, _PILOT_LAW)
    if simulator.options.duration is None:
        horizons = np.minimum(horizons, get_rollout_step_limit(training_step_count))
    requests, batches = Requests.of(rng, horizons), dict[bool, Batch]()

    def extend_batches(rollout_count: float) -> None:
        start, stop = len(batches[modes[0]].lengths) if batches else 0, int(min(rollout_count, _MAX_ROLLOUTS))
        for mode in modes if stop > start else ():
            batch = simulator.sample(policy, replace(requests[start:stop], deterministic=mode))
            if start:
                parts = [(np.arange(start), batches[mode]), (np.arange(start, stop), batch)]
                batch = Batch.merge(replace(requests[:stop], deterministic=mode), parts)
            batches[mode] = batch

    def count_affordable_rollouts(fraction: float) -> float:
        return fraction * training_step_count / sum(batch.lengths.mean() for batch in batches.values())

    try:
        extend_batches(_MIN_ROLLOUTS)
        extend_batches(min(_PREFERRED_ROLLOUTS, count_affordable_rollouts(_PREFERRED_ROLLOUTS_FRACTION)))
        extend_batches(count_affordable_rollouts(_PILOT_FRACTION))
        if isinstance(policy, Agent) and len(modes) == 2:
            gain = _estimate_sampling_gain(batches, objective)
            if gain.low <= 0 < gain.mean:
                extend_batches(count_affordable_rollouts(_UNDECIDED_FRACTION))
                gain = _estimate_sampling_gain(batches, objective)
            if gain.low > 0:
                return Pilot(replace(policy, deterministic=False), batches[False])
    except NonFiniteError:
        pass  # the evaluation diagnoses the error, if it concerns the first mode
    return Pilot(policy, batches.get(modes[0]))


def _estimate_sampling_gain(batches: dict[bool, Batch], objective: Objective) -> Estimate:
    sampled, deterministic = (
        batch.totals(objective.compute_weights(batch, _PILOT_LAW) * batch.rewards)
        for batch in (batches[False], batches[True])
    )
    return Estimate.of(sampled - deterministic)
