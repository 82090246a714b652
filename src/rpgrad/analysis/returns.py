"""The per-rollout results of an evaluation, and the estimates that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rpgrad.analysis.averages import TERMINATION_REASON, AverageRollouts, Averages
from rpgrad.analysis.limits import check_warm_up
from rpgrad.analysis.outliers import Outliers
from rpgrad.analysis.totals import EVALUATION_LAW, ChannelTotals, sample_totals
from rpgrad.errors import check_count
from rpgrad.estimate import Estimate, Measure, subtract_estimates
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Policy, resolve_action_mode, unwrap_act_method
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import Simulator
from rpgrad.type_aliases import RolloutArray


def plan_evaluation(
    objective: Objective, rollout_count: int, seed: int, stream_name: str, deterministic: bool
) -> Requests:
    """Return `rollout_count` requests with horizons from `EVALUATION_LAW`, using the RNG stream `stream_name`."""
    rng = make_rng(check_count("seed", seed, minimum=0), stream_name)
    horizons = objective.draw_horizons(rng, rollout_count, EVALUATION_LAW)
    return Requests.of(rng, horizons, deterministic=bool(deterministic))


def estimate_value(
    simulator: Simulator, policy: Policy, requests: Requests, objective: Objective, warm_up: float | None = None
) -> Estimate:
    return Returns.sample(simulator, policy, requests, objective, warm_up).to_estimate()


@dataclass(frozen=True)
class Returns:
    """The per-rollout results of an evaluation.

    Attributes:
        totals: Σ w_t x_t, where channel 0 is the reward and the other channels are the `measure_names`.
        failure_rate: the failures per step under `failure_reward`. In a difference, the difference of the two rates.
        divergence_messages: for each measure whose discounted total may be infinite, the evidence.
    """

    requests: Requests
    objective: Objective
    measure_names: tuple[str, ...]
    totals: ChannelTotals
    outliers: Outliers
    step_count: int
    average_rollouts: AverageRollouts | None
    averages: Averages
    failure_rate: Estimate | None
    divergence_messages: dict[str, str]
    max_extra_steps: float | None

    @classmethod
    def sample(
        cls,
        simulator: Simulator,
        policy: Policy,
        requests: Requests,
        objective: Objective,
        warm_up: float | None = None,
        average_rollouts: AverageRollouts | None = None,
        max_extra_steps: float | None = None,
    ) -> Self:
        """Run `policy` on `requests`. Long-run averages use `average_rollouts`, by default planned for `warm_up`.

        `max_extra_steps` limits the steps of divergence probes and long-run averages. An average that needs more is
        withheld. A suspected divergence is always probed with at least one rollout.
        """
        step_limit = math.inf if max_extra_steps is None else max_extra_steps
        measure_names, policy_requests = simulator.options.measures, requests
        if (agent := unwrap_act_method(policy)) is not policy:  # an agent is faster, and receives the action masks
            policy_requests = replace(requests, deterministic=resolve_action_mode(policy))
            policy = simulator.prepare_policy(agent)
        if warm_up is not None and measure_names:
            check_warm_up(simulator, policy, policy_requests, warm_up)
        sampled = sample_totals(simulator, policy, policy_requests, objective, step_limit)
        step_limit = max(step_limit - sampled.probe_step_count, 0)
        if not measure_names or sampled.has_terminated:
            averages = Averages(dict.fromkeys(measure_names, TERMINATION_REASON))
        else:
            if average_rollouts is None:
                average_rollouts = AverageRollouts.plan_for_budget(requests, sampled.step_count, warm_up, step_limit)
            averages = average_rollouts.sample_averages(simulator, policy, policy_requests.deterministic, step_limit)
        return cls(
            requests=requests,
            objective=objective,
            measure_names=measure_names,
            totals=sampled.totals,
            outliers=sampled.outliers,
            step_count=sampled.step_count + sampled.probe_step_count + averages.step_count,
            average_rollouts=average_rollouts,
            averages=averages,
            failure_rate=sampled.failure_rate,
            divergence_messages=sampled.divergence_messages,
            max_extra_steps=max_extra_steps,
        )

    def sample_paired(self, simulator: Simulator, policy: Policy, *, deterministic: bool | None = None) -> Self:
        """Return the results of `policy` with the same horizons, random numbers and `max_extra_steps`.

        `deterministic` is the action mode of `policy`, by default that of `requests`.
        """
        requests = self.requests if deterministic is None else replace(self.requests, deterministic=deterministic)
        return self.sample(
            simulator, policy, requests, self.objective, None, self.average_rollouts, self.max_extra_steps
        )

    def __sub__(self, other: Self) -> Self:
        rate, other_rate = self.failure_rate, other.failure_rate
        return replace(
            self,
            totals=self.totals - other.totals,
            outliers=self.outliers - other.outliers,
            step_count=self.step_count + other.step_count,
            averages=self.averages - other.averages,
            failure_rate=rate and other_rate and subtract_estimates(rate, other_rate),
            divergence_messages=other.divergence_messages | self.divergence_messages,
        )

    def to_estimate(self, prior_step_count: int = 0) -> Estimate:
        """`prior_step_count` earlier steps have been searched for rare events, whose margin the caller adds."""
        value, *totals = (
            self.outliers.estimate_mean(
                _subtract_control_variate(returns, self.requests, self.objective),
                channel,
                self.step_count,
                prior_step_count,
            )
            for channel, returns in enumerate(self.totals)
        )
        measures = {
            name: self._estimate_measure(name, total) for name, total in zip(self.measure_names, totals, strict=True)
        }
        return replace(value, measures=measures, failure_rate=self.failure_rate)

    def _estimate_measure(self, name: str, total: Estimate) -> Measure:
        warm_up, average = self.averages.warm_up, self.averages.results[name]
        if message := self.divergence_messages.get(name):
            return Measure(None, None, warm_up, "The discounted total may be infinite.", message)
        if isinstance(average, str):
            return Measure(total, None, warm_up, average)
        return Measure(total, average.to_estimate(self.step_count), warm_up)


def _subtract_control_variate(returns: RolloutArray, requests: Requests, objective: Objective) -> RolloutArray:
    """Return `returns` minus b times the objective's control variate, where b is a leave-one-out regression slope."""
    control_variate, count = objective.compute_control_variate(requests, EVALUATION_LAW), len(returns)
    x, y = control_variate - control_variate.mean(), returns - returns.mean()
    leave_one_out_factor = count / (count - 1)
    covariances = x @ y - leave_one_out_factor * x * y
    variances = x @ x - leave_one_out_factor * x**2
    slopes = np.divide(covariances, variances, out=np.zeros(count), where=variances > 1e-9 * (1 + x @ x))
    return returns - slopes * control_variate
