"""Detection of a reward or a measure that grows too fast for its discounted sum to converge."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from rpgrad.analysis import growth
from rpgrad.errors import NonFiniteError, NoValue, RunError
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.device_batch import DeviceBatch, run_on_batch
from rpgrad.rollouts.requests import MAX_STEP_INDEX, Requests
from rpgrad.sampling.simulator import Simulator

_MAX_LATE_TO_EARLY_RATIO = 2  # linear growth gives 1
_PROBE_ROLLOUT_COUNT = 8
_EXPLOSION_FACTOR = 1e9
_OVERFLOW_DESCRIPTION = "grow until they overflow"


class DivergenceDetector:
    """Tests the rollouts of `requests` for divergence. Channel 0 is the reward, and the others are `measure_names`.

    Attributes:
        completed_count: the rollouts that have passed through `monitor_batches`.
        probe_step_count: the steps that `check_batches` took.
    """

    def __init__(
        self,
        simulator: Simulator,
        policy: Policy,
        requests: Requests,
        objective: Objective,
        measure_names: tuple[str, ...] = (),
    ) -> None:
        self._simulator, self._policy, self._objective = simulator, policy, objective
        self._requests, self._measure_names = requests, measure_names
        self._rollout_summaries: list[tuple[growth.RolloutChannels, ...]] = []
        self._retained_steps: list[growth.RetainedSteps] = []
        self._step_count = self.completed_count = self.probe_step_count = 0

    def monitor_batches[B: Batch | DeviceBatch](self, batches: Iterable[B]) -> Iterator[B]:
        """Record and yield `batches`, which run `requests` in order. Raise `NoValue` if a channel overflows."""
        try:
            for batch in batches:
                self._add_batch(batch)
                yield batch
        except RunError as error:
            simulator, start = self._simulator, self.completed_count
            max_chunk_size = max(64 * simulator.options.workers, 4 * start)  # as in `iter_batches`
            requests = replace(self._requests[start : start + max_chunk_size], group_size=1)
            if (finite_batch := _sample_before_overflow(simulator, self._policy, requests, error)) is None:
                raise
            channel = int(_detect_explosions(finite_batch, simulator.options.measures).argmax())
            raise NoValue(_format_message(simulator, channel, _OVERFLOW_DESCRIPTION)) from error

    def _add_batch(self, batch: Batch | DeviceBatch) -> None:
        summary = run_on_batch(batch, growth.summarize_growth, self._objective, self._measure_names)
        self._rollout_summaries.append(tuple(array[: len(batch.lengths)] for array in summary[:3]))
        if (free_count := growth.MAX_RETAINED_STEPS - self._step_count) > 0:
            count = min(batch.steps, free_count)
            self._retained_steps.append(_mark_steps(batch, summary.values[:count], summary.times[:count]))
        self._step_count += batch.steps
        self.completed_count += len(batch.lengths)

    def check_batches(self, max_probe_steps: float = math.inf) -> dict[str, str]:
        """Return a message for each measure that diverges in the monitored batches.

        If a channel grows faster than linearly, the rollouts that show it most are rerun with a long horizon: as many
        as fit in `max_probe_steps`, and at least one.

        Raises:
            NoValue: if the reward diverges.
        """
        early_levels, late_levels, discounted_sums = map(np.concatenate, zip(*self._rollout_summaries, strict=True))
        max_late_levels = late_levels.max(axis=0)
        is_suspect = max_late_levels > _MAX_LATE_TO_EARLY_RATIO * early_levels.max(axis=0)
        sampled_steps = self._merge_retained_steps()
        descriptions = self._describe_mean_growth(sampled_steps)
        is_suspect[list(descriptions)] = True
        if is_suspect.any():
            scores = (late_levels / np.where(max_late_levels > 0, max_late_levels, 1))[:, is_suspect].max(axis=1)
            horizon = min(growth.PROBE_WINDOW_EDGES[-1] / self._objective.decay_rate, MAX_STEP_INDEX - 1)
            probe_length = horizon * self._step_count / (1 + self._requests.horizons).sum()
            probe_count = int(np.clip(max_probe_steps / probe_length, 1, _PROBE_ROLLOUT_COUNT))
            descriptions = self._run_probes(self._requests[np.argsort(-scores, kind="stable")[:probe_count]], horizon)
        for channel, sums in enumerate(discounted_sums.T):
            if channel in descriptions:
                continue
            if rate := growth.estimate_payout_growth_rate(sampled_steps, channel):
                descriptions[channel] = f"at the end of an episode on average {self._format_growth(rate)}"
            elif tail_index := growth.estimate_tail_index(sums):
                descriptions[channel] = f"sum to totals with the tail index {tail_index:.2g}, and a mean needs over 1"
        messages = {channel: _format_message(self._simulator, channel, text) for channel, text in descriptions.items()}
        if 0 in messages:
            raise NoValue(messages[0])
        return {self._measure_names[channel - 1]: message for channel, message in messages.items()}

    def _run_probes(self, requests: Requests, horizon: float) -> dict[int, str]:
        """Rerun `requests` up to `horizon`, and describe each channel that diverges."""
        simulator, initial_step_count = self._simulator, self._simulator.step_count
        probe_requests = replace(requests, horizons=np.full(len(requests), horizon), group_size=1)
        descriptions = {}
        try:
            batch = simulator.sample(self._policy, probe_requests)
        except RunError as error:  # it occurs after the horizons that the estimate uses
            batch = _sample_before_overflow(simulator, self._policy, probe_requests, error)
            if batch is not None:
                channels = np.flatnonzero(_detect_explosions(batch, self._measure_names))
                descriptions = dict.fromkeys(channels.tolist(), _OVERFLOW_DESCRIPTION)
        self.probe_step_count = simulator.step_count - initial_step_count
        if batch is None:
            return self._describe_mean_growth(self._merge_retained_steps())
        values, times = batch.stack_channels(self._measure_names), batch.times * self._objective.decay_rate
        steps = _mark_steps(batch, values, times)
        is_new = batch.times > batch.spread(requests.horizons)  # the earlier steps were selected for their growth
        self._retained_steps.append(steps._replace(is_usable=steps.is_usable & is_new))
        for channel, deviations in enumerate(abs(values - batch.spread(values[batch.starts])).T):
            if rate := growth.estimate_steady_growth_rate(deviations, times):
                descriptions[channel] = self._format_growth(rate)
        return self._describe_mean_growth(self._merge_retained_steps()) | descriptions

    def _merge_retained_steps(self) -> growth.RetainedSteps:
        return growth.RetainedSteps(*map(np.concatenate, zip(*self._retained_steps, strict=True)))

    def _describe_mean_growth(self, steps: growth.RetainedSteps) -> dict[int, str]:
        return {
            channel: f"on average {self._format_growth(rate)}"
            for channel in range(1 + len(self._measure_names))
            if (rate := growth.estimate_mean_growth_rate(steps, channel))
        }

    def _format_growth(self, rate: float) -> str:
        half_life = math.log(2) / self._objective.decay_rate
        unit = "units of time" if self._simulator.options.duration else "steps"
        return f"double about every {half_life / rate:.3g} {unit}, and the half-life of the discount is {half_life:.3g}"


def has_exploding_rewards(simulator: Simulator, policy: Policy, requests: Requests, error: RunError) -> bool:
    """Return whether |r| grew by `_EXPLOSION_FACTOR` before `error`."""
    batch = _sample_before_overflow(simulator, policy, requests, error)
    return batch is not None and bool(_detect_explosions(batch, ())[0])


def _sample_before_overflow(simulator: Simulator, policy: Policy, requests: Requests, error: RunError) -> Batch | None:
    """Return `requests` shortened to where a channel has exploded but is finite, by bisection on their horizon.

    The result is None for a bug that produces a NaN without prior growth.
    """
    if not isinstance(error, NonFiniteError):
        return None
    passing_horizon, failing_horizon = 0.0, float(requests.horizons.max())
    resolution = 1 if simulator.options.duration is None else failing_horizon / 1024
    while failing_horizon - passing_horizon > resolution:
        horizon = (passing_horizon + failing_horizon) / 2
        try:
            batch = simulator.sample(policy, replace(requests, horizons=np.minimum(requests.horizons, horizon)))
        except RunError:
            failing_horizon = horizon
            continue
        passing_horizon = horizon
        if _detect_explosions(batch, simulator.options.measures).any():
            return batch
    return None


def _detect_explosions(batch: Batch, measure_names: tuple[str, ...]) -> Bool[np.ndarray, " channel"]:
    magnitudes = abs(batch.stack_channels(measure_names))
    return magnitudes[batch.lasts].max(axis=0) > _EXPLOSION_FACTOR * (1 + magnitudes[batch.starts].max(axis=0))


def _mark_steps(batch: Batch | DeviceBatch, values: growth.StepChannels, times: np.ndarray) -> growth.RetainedSteps:
    """Mark the steps whose outcome is known as usable. `values` and `times` may cover only a prefix of `batch`."""
    last_indices = batch.lengths.cumsum() - 1
    is_terminal, is_usable = np.zeros(batch.steps, bool), np.ones(batch.steps, bool)
    is_usable[len(values) - 1] = False
    is_terminal[last_indices] = is_usable[last_indices] = batch.endings == Ending.TERMINATED
    return growth.RetainedSteps(values, times, is_terminal[: len(values)], is_usable[: len(values)])


def _format_message(simulator: Simulator, channel: int, growth_description: str) -> str:
    quantity, subject = "value", "costs or rewards"
    if channel:
        quantity, subject = "discounted total", f"values of info[{simulator.options.measures[channel - 1]!r}]"
    return (
        f"The {quantity} may be infinite, so it has no confidence interval: under this policy the {subject} of "
        f"{simulator.name} {growth_description}. Check whether the closed-loop system is unstable."
    )
