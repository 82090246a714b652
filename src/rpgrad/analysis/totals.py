"""The weighted totals of evaluation rollouts, computed on the device that samples them."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rpgrad.analysis.chunks import iter_batches
from rpgrad.analysis.divergence import DivergenceDetector
from rpgrad.analysis.outliers import Outliers, RolloutExtremes, compute_rollout_extremes
from rpgrad.estimate import Estimate, estimate_proportion
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import Agent, Policy
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.device_batch import run_on_batch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.simulator import Simulator
from rpgrad.type_aliases import RolloutArray

type ChannelTotals = Float[np.ndarray, "channel rollout"]

EVALUATION_LAW = HorizonLaw(power=0.5, flat=3)  # every rollout covers the first 95% of the discount weight


class SampledTotals(NamedTuple):
    """Σ w_t x_t for the reward and each measure. `step_count` excludes the `probe_step_count` of divergence probes."""

    totals: ChannelTotals
    outliers: Outliers
    step_count: int
    probe_step_count: int
    has_terminated: bool
    failure_rate: Estimate | None
    divergence_messages: dict[str, str]


def sample_totals(
    simulator: Simulator, policy: Policy, requests: Requests, objective: Objective, max_probe_steps: float = math.inf
) -> SampledTotals:
    """Run `policy` on `requests`, and check for divergence with about `max_probe_steps` further steps at most.

    Raises:
        NoValue: if the rewards diverge.
    """
    if isinstance(policy, Agent) and (accelerator := simulator.get_accelerator(requests)):
        order = requests.longest_first()  # a batch lasts as long as its longest rollout
        requests = requests[order]
        batches = accelerator.iter_batches(policy, requests)
    else:
        order, batches = np.arange(len(requests)), iter_batches(simulator, policy, requests)
    measure_names, initial_failure_count = simulator.options.measures, simulator.failure_count
    detector = DivergenceDetector(simulator, policy, requests, objective, measure_names)
    summaries, step_count, has_terminated = [], 0, False
    for batch in detector.monitor_batches(batches):
        arrays = run_on_batch(batch, _summarize_rollouts, objective, measure_names)
        summaries.append([batch.lengths, *(array[: len(batch.lengths)] for array in arrays)])
        step_count += batch.steps
        has_terminated |= bool((batch.endings == Ending.TERMINATED).any())
    failure_rate = None
    if simulator.options.failure_reward is not None:
        failure_rate = estimate_proportion(simulator.failure_count - initial_failure_count, step_count)
    divergence_messages = detector.check_batches(max_probe_steps)
    inverse_order = np.argsort(order)
    lengths, totals, weights, extremes = (
        np.concatenate(parts)[inverse_order] for parts in zip(*summaries, strict=True)
    )
    outliers = Outliers(extremes, lengths, float(weights.mean()))
    return SampledTotals(
        totals.T, outliers, step_count, detector.probe_step_count, has_terminated, failure_rate, divergence_messages
    )


def _summarize_rollouts(
    batch: Batch, objective: Objective, measure_names: tuple[str, ...]
) -> tuple[Float[np.ndarray, "rollout channel"], RolloutArray, RolloutExtremes]:
    """Return Σ w_t x_t, Σ w_t and the extremes of each rollout."""
    weights = objective.compute_weights(batch, EVALUATION_LAW)
    totals = batch.totals(weights[:, None] * batch.stack_channels(measure_names))
    return totals, batch.totals(weights), compute_rollout_extremes(batch, objective, measure_names)
