"""The choice of a run's result among its latest policy and earlier ones, on paired rollouts."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpgrad.errors import NonFiniteError
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import Simulator

SELECTION_FRACTION = 0.09  # of the training steps
_LAW, _SHORT_LAW = HorizonLaw(flat=2), HorizonLaw(flat=1)
_MIN_ROLLOUTS, _MAX_ROLLOUTS, _MAX_CHUNK_ELEMENTS = 3, 4096, 2**22
_PREFERENCE_Z = 1.0  # the standard errors by which an earlier policy must be better than the latest
_DECISIVE_Z = 4.0  # at which a comparison stops early


class Candidate(NamedTuple):
    """A policy in the action mode in which it competes, and the step at which the run had it."""

    policy: Agent
    step_count: int


def select_policy(
    simulator: Simulator,
    objective: Objective,
    seed: int,
    latest: Candidate,
    required: list[Candidate],
    optional: list[Candidate],
    rollout_length: float,
) -> Candidate:
    """Return `latest`, unless an earlier policy is better than it is in both action modes.

    Args:
        required: the earlier policies that compete even if their fewest rollouts exceed `SELECTION_FRACTION`.
        optional: those that compete only otherwise.
        rollout_length: the mean steps in a rollout of training, which predicts the cost of a comparison.
    """
    step_budget = SELECTION_FRACTION * latest.step_count
    is_affordable = (2 + len(required) + len(optional)) * _MIN_ROLLOUTS * rollout_length <= step_budget
    if not (earlier := required + optional * is_affordable):
        return latest
    comparison = _Comparison(simulator, objective, _LAW if is_affordable else _SHORT_LAW, seed, step_budget)
    winner = comparison.find_winner(latest, earlier)
    if winner is latest:
        return latest
    sampled = latest._replace(policy=replace(latest.policy, deterministic=False))
    return winner if comparison.compute_z_score(winner, sampled) > 0 else sampled


class _Comparison:
    """Candidates run the same requests. Each round doubles the rollouts of those that may still win."""

    def __init__(
        self, simulator: Simulator, objective: Objective, law: HorizonLaw, seed: int, step_budget: float
    ) -> None:
        rng, self._law = make_rng(seed, "selection"), law
        self._requests = Requests.of(rng, objective.draw_horizons(rng, _MAX_ROLLOUTS, law))
        self._simulator, self._objective, self._step_limit = simulator, objective, simulator.step_count + step_budget
        self._returns: dict[Agent, np.ndarray] = {}
        self._rollout_count, self._rollout_length = _MIN_ROLLOUTS, 1.0

    def find_winner(self, latest: Candidate, earlier: list[Candidate]) -> Candidate:
        while True:
            z_scores = {candidate: self.compute_z_score(candidate, latest) for candidate in earlier}
            leader = max(earlier, key=lambda candidate: self._returns[candidate.policy].mean())
            # Few rollouts underestimate the standard error.
            decisive_z = _DECISIVE_Z * (1 + 4 / self._rollout_count)
            earlier = [candidate for candidate in earlier if z_scores[candidate] > -decisive_z]
            remaining_steps = self._step_limit - self._simulator.step_count
            # One more policy may have to run all the rollouts: the latest, with sampled actions.
            affordable_count = (remaining_steps / self._rollout_length - self._rollout_count) / (len(earlier) + 2)
            added_count = int(min(self._rollout_count, affordable_count, _MAX_ROLLOUTS - self._rollout_count))
            if not earlier or added_count < 1 or (len(earlier) == 1 and z_scores[leader] > decisive_z):
                return leader if z_scores[leader] > _PREFERENCE_Z else latest
            self._rollout_count += added_count

    def compute_z_score(self, candidate: Candidate, other: Candidate) -> float:
        """Return the mean advantage of `candidate` in standard errors. A policy whose rollouts overflow loses."""
        returns, other_returns = self._get_returns(candidate.policy), self._get_returns(other.policy)
        if not (np.isfinite(returns).all() and np.isfinite(other_returns).all()):
            return math.inf if np.isfinite(returns).all() else -math.inf
        if not (scale := np.abs(returns - other_returns).max()):
            return -math.inf if len(returns) >= 4 * _MIN_ROLLOUTS else 0.0  # the policies act alike
        differences = (returns - other_returns) / scale
        return float(differences.mean() * len(differences) ** 0.5 / (differences.std(ddof=1) + 1e-12))

    def _get_returns(self, policy: Agent) -> np.ndarray:
        returns = self._returns.get(policy, np.empty(0))
        while len(returns) < self._rollout_count:
            chunk_size = _MAX_CHUNK_ELEMENTS // int(self._rollout_length * policy.spaces.flat_observation_size) + 1
            requests = self._requests[len(returns) : min(self._rollout_count, len(returns) + chunk_size)]
            try:
                batch = self._simulator.sample(policy, replace(requests, deterministic=policy.deterministic))
            except NonFiniteError:
                returns = np.append(returns, np.full(len(requests), -math.inf))
                continue
            self._rollout_length = max(self._rollout_length, float(batch.lengths.mean()))
            weights = self._objective.compute_weights(batch, self._law)
            returns = np.append(returns, batch.totals(weights * batch.rewards))
        self._returns[policy] = returns
        return returns
