"""The evaluation at the end of training or tuning. Its budget is a fraction of the steps that these took."""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rpgrad.analysis.averages import estimate_min_average_steps
from rpgrad.analysis.pilot import Pilot, get_rollout_step_limit, run_pilot
from rpgrad.analysis.rare_events import ExtremesTable, RareEvents, compute_deviations
from rpgrad.analysis.returns import Returns, plan_evaluation
from rpgrad.errors import NoValue
from rpgrad.estimate import Estimate
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent, Policy, resolve_action_mode, unwrap_act_method
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import Simulator

# Fractions of the training steps.
_MIN_VALUE_FRACTION = 0.05  # even if fewer rollouts are predicted to be precise enough
_TOTAL_FRACTION = 0.145  # with validation; a margin below 15%, which leaves a tenth of the quarter for selection
_EPISODE_FRACTION = 0.04
# The steps that validating a host env takes at most: its replays, and its initial probes. A resumed run repeats those,
# so the actual count would make its evaluation differ.
_REPLAY_FRACTION, _PROBE_STEP_COUNT = 0.01, 160

_MIN_ROLLOUTS, _PREFERRED_ROLLOUTS, _MAX_ROLLOUTS = 8, 24, 100_000
_SUFFICIENT_ROLLOUTS = 10_000  # exceeded only to reach _TARGET_RELATIVE_MARGIN
_TARGET_RELATIVE_MARGIN = 0.01
_MEASURES_COST_FACTOR = 2.3  # long-run averages take somewhat more steps than the value does
_MIN_EPISODES, _MAX_EPISODES = 5, 2000
_MIN_EPISODE_STEP_LIMIT, _MIN_UNBOUNDED_EPISODE_STEP_LIMIT = 1000, 400
_EPISODE_PROBE_COUNT = 3
_EPISODE_LENGTH_FACTOR = 10

log = logging.getLogger(__name__)


class EvaluationResult(NamedTuple):
    """The fields of `Run` with the same names, and the step at which the env truncated a rollout (0 if it did not)."""

    value: Estimate | None
    value_missing: str | None
    gain: Estimate | None
    truncation_step: int = 0


@dataclass(frozen=True)
class FinalEvaluation:
    """Estimates for a final policy on new rollouts. Their numbers depend only on training and on the pilot.

    Attributes:
        step_budget: the steps that the pilot has left for all estimates together.
    """

    simulator: Simulator
    objective: Objective
    seed: int
    training_step_count: int
    step_budget: float
    pilot: Pilot
    rare_events: RareEvents

    @classmethod
    def prepare(
        cls,
        simulator: Simulator,
        policy: Policy,
        objective: Objective,
        seed: int,
        training_step_count: int,
        extremes: ExtremesTable | None,
    ) -> Self:
        """Run the pilot, which selects the action mode of `policy`. `extremes` is what training recorded."""
        initial_step_count = simulator.step_count
        pilot = run_pilot(simulator, policy, objective, seed, training_step_count)
        step_budget = _TOTAL_FRACTION * training_step_count - (simulator.step_count - initial_step_count)
        if not simulator.is_compiled:
            step_budget -= _REPLAY_FRACTION * training_step_count + _PROBE_STEP_COUNT
        rare_events = RareEvents.from_pilot(extremes, pilot.batch, objective, simulator.options.measures)
        return cls(simulator, objective, seed, training_step_count, step_budget, pilot, rare_events)

    def estimate_value(self, initial_policy: Policy | None, reserve_episodes: bool = False) -> EvaluationResult:
        """Estimate the value, and the paired gain over `initial_policy` if given, which acts in its own mode."""
        simulator, policy = self.simulator, self.pilot.policy
        rollout_length = self.pilot.estimate_rollout_length(self.objective)
        if rollout_length > get_rollout_step_limit(self.training_step_count):
            message = (
                f"At {self.objective}, a rollout of this policy takes about {rollout_length:,.0f} steps, which is too "
                f"many for a budget of {self.training_step_count:,} steps. Call evaluate, or use a smaller gamma."
            )
            return EvaluationResult(None, message, None)
        step_budget = self.step_budget - (self._estimate_episode_steps() if reserve_episodes else 0)
        rollout_count, max_extra_steps = self._plan_budget(step_budget, rollout_length, initial_policy is not None)
        requests = plan_evaluation(self.objective, rollout_count, self.seed, "score", resolve_action_mode(policy))
        try:
            returns = Returns.sample(simulator, policy, requests, self.objective, max_extra_steps=max_extra_steps)
        except NoValue as error:
            return EvaluationResult(None, str(error), None, error.truncation_step)
        value, gain = returns.to_estimate(self.training_step_count), None
        if initial_policy is not None:
            other = simulator.prepare_policy(unwrap_act_method(initial_policy))
            remaining_steps = step_budget - returns.step_count - rollout_count * rollout_length
            try:
                other_returns = replace(returns, max_extra_steps=max(remaining_steps, 0)).sample_paired(
                    simulator, other, deterministic=resolve_action_mode(other)
                )
                difference = (returns - other_returns).to_estimate(self.training_step_count)
                gain = self.rare_events.widen_difference(difference, value, rollout_count)
            except NoValue as error:
                log.warning(f"The gain over the initial policy cannot be estimated. {error}")
        return EvaluationResult(self.rare_events.widen_estimate(value, rollout_count), None, gain)

    def estimate_episode_return(self, truncation_step: int) -> Estimate | None:
        """Estimate the undiscounted return. Return None unless every episode ends, in the env or at its time limit.

        It is also None if an episode is longer than `_get_episode_step_limit`.
        """
        time_limit, step_budget = self.simulator.episode_steps, _EPISODE_FRACTION * self.training_step_count
        max_length = time_limit or max(int(step_budget), 2 * truncation_step, _MIN_EPISODE_STEP_LIMIT)
        policy, rng = self.pilot.policy, make_rng(self.seed, "episodes")

        def sample_episodes(episode_count: int, length: int) -> Batch:
            horizons = np.full(episode_count, length - 1)
            return self.simulator.sample(policy, Requests.of(rng, horizons, deterministic=resolve_action_mode(policy)))

        expected_length = min(self.pilot.bound_episode_length(), time_limit or truncation_step or math.inf)
        episode_count = int(np.clip(step_budget / expected_length, _MIN_EPISODES, _MAX_EPISODES))
        if expected_length > (step_limit := min(max_length, self._get_episode_step_limit(truncation_step))):
            expected_length = 0
            for _ in range(_EPISODE_PROBE_COUNT):  # one short episode does not show that the others are short
                if (probe := sample_episodes(1, step_limit)).endings[0] == Ending.HORIZON:
                    return None
                expected_length += probe.steps / _EPISODE_PROBE_COUNT
        if not time_limit:  # a length that episodes often reach would select the runs whose episodes were short
            max_length = max(max_length, int(_EPISODE_LENGTH_FACTOR * expected_length))
        returns, step_count = np.empty(0), 0
        while remaining_count := episode_count - len(returns):  # in chunks, to stop at the first endless episode
            batch = sample_episodes(min(remaining_count, 4 * len(returns) + _MIN_EPISODES), max_length)
            if not time_limit and (batch.endings == Ending.HORIZON).any():
                return None
            returns, step_count = np.append(returns, batch.totals(batch.rewards)), step_count + batch.steps
        estimate = Estimate.of(returns, step_count)
        return self.rare_events.widen_estimate(estimate, episode_count, rollout_length=step_count / episode_count)

    def _get_episode_step_limit(self, truncation_step: int = 0) -> int:
        """Return the longest mean episode whose return is estimated.

        It is lower without a time limit, since nothing then bounds what `_MIN_EPISODES` take beyond the budget.
        """
        if self.simulator.episode_steps or truncation_step:
            return max(self.training_step_count // _MIN_EPISODES, _MIN_EPISODE_STEP_LIMIT)
        return max(int(self.step_budget / _MIN_EPISODES), _MIN_UNBOUNDED_EPISODE_STEP_LIMIT)

    def _estimate_episode_steps(self) -> float:
        """Return the steps to reserve for `estimate_episode_return`."""
        length = min(self.pilot.bound_episode_length(), self.simulator.episode_steps or math.inf)
        if length > self._get_episode_step_limit():  # only probes can show whether episodes end in time
            return max(self.step_budget / 2, 0)
        return max(_EPISODE_FRACTION * self.training_step_count, _MIN_EPISODES * length)

    def _plan_budget(self, step_budget: float, rollout_length: float, is_paired: bool) -> tuple[int, float]:
        """Return the rollout count, and the steps for the final policy's long-run averages and divergence probes."""
        policy_count = 1 + is_paired
        cost, value_budget = policy_count * rollout_length, step_budget
        if self.simulator.options.measures:
            average_budget = estimate_min_average_steps(rollout_length)
            if average_budget + _MIN_ROLLOUTS * cost <= step_budget:
                value_budget = min(step_budget / _MEASURES_COST_FACTOR, step_budget - average_budget)
        mean_count = max(value_budget, 0) / cost
        # The total length of n rollouts has a standard deviation of about 0.4 √n mean lengths.
        rollout_count = int(np.clip(mean_count - mean_count**0.5, _MIN_ROLLOUTS, _MAX_ROLLOUTS))
        base_count = _SUFFICIENT_ROLLOUTS if is_paired else _MIN_VALUE_FRACTION * self.training_step_count / cost
        base_count = int(np.clip(base_count, _PREFERRED_ROLLOUTS, _SUFFICIENT_ROLLOUTS))
        while rollout_count > base_count and self._is_precise(smaller_count := max(rollout_count // 2, base_count)):
            rollout_count = smaller_count
        return rollout_count, max(step_budget - rollout_count * cost, 0.0)

    def _is_precise(self, rollout_count: int) -> bool:
        """Return whether the pilot and training predict that `rollout_count` reaches `_TARGET_RELATIVE_MARGIN`."""
        if (batch := self.pilot.batch) is None:
            return True
        mean_value, deviations = compute_deviations(batch, self.objective, batch.rewards)
        returns = mean_value + deviations[batch.starts]
        std = float(returns.std(ddof=1))
        margin = math.hypot(2 * std / rollout_count**0.5, max(self.rare_events.compute_margins(std, rollout_count)))
        return margin <= _TARGET_RELATIVE_MARGIN * abs(returns.mean())


def reevaluate_policy(
    simulator: Simulator,
    policy: Agent,
    objective: Objective,
    seed: int,
    training_step_count: int,
    extremes: ExtremesTable | None,
    rollout_multiplier: int,
) -> Estimate:
    """Estimate the value of a trained `policy` on rollouts that are independent of its final evaluation.

    Their number is `rollout_multiplier` times that which fits in `_MIN_VALUE_FRACTION` of `training_step_count`.
    """
    step_budget = _MIN_VALUE_FRACTION * training_step_count
    pilot = run_pilot(simulator, policy, objective, seed, int(step_budget), select_action_mode=False)
    base_count = np.clip(
        step_budget / pilot.estimate_rollout_length(objective), _PREFERRED_ROLLOUTS, _SUFFICIENT_ROLLOUTS
    )
    requests = plan_evaluation(objective, rollout_multiplier * int(base_count), seed, "winner", policy.deterministic)
    value = Returns.sample(simulator, policy, requests, objective).to_estimate(training_step_count)
    rare_events = RareEvents.from_pilot(extremes, pilot.batch, objective, simulator.options.measures)
    return rare_events.widen_estimate(value, len(requests))
