"""Whether the rollouts behind a gradient estimate carry any information about how the actions affect the reward."""

from dataclasses import dataclass, field
from typing import override

import numpy as np

from rpgrad.estimators.base import Estimator, Terms, ValueFunction
from rpgrad.estimators.scores import sum_weighted_scores
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import StepArray

_MAX_SATURATED_SCORE = 1e-9  # per step. An action too rare for importance sampling contributes about 1e-13


@dataclass
class VariationCounter(Estimator):
    """Wraps `estimator`, and counts the rollouts whose rewards differ from the first ones seen at the same steps.

    Rewards that depend only on the step index are thus no variation, and termination is a reward of 0.

    Attributes:
        is_saturated: whether every score was 0 for as long as no rollout varied. Then ∇J is 0 for any rewards.
    """

    estimator: Estimator
    agent: Agent
    varying_count: int = 0
    is_saturated: bool = True
    _reference: StepArray = field(default_factory=lambda: np.zeros(0))
    uses_critic = True

    @override
    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        return self.estimator.plan(rng, groups, gamma)

    @override
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        self._count_varying_rollouts(batch)
        if self.is_saturated and not self.varying_count:
            credit = np.random.default_rng(0).standard_normal(batch.steps)  # so that the scores cannot cancel
            score_sums = sum_weighted_scores(self.agent, batch, credit)
            self.is_saturated = bool(np.abs(score_sums).max() <= _MAX_SATURATED_SCORE * batch.steps**0.5)
        return self.estimator.terms(batch, gamma, critic)

    def _count_varying_rollouts(self, batch: Batch) -> None:
        # A reward's duration changes the discount of the rewards after it.
        outcomes = batch.rewards if batch.duration is None else batch.rewards * (1 + batch.channels[batch.duration])
        is_terminated = batch.endings == Ending.TERMINATED
        longest = np.argmax(batch.lengths + is_terminated)
        longest_outcomes = outcomes[batch.starts[longest] : batch.lasts[longest] + 1]
        longest_outcomes = np.pad(longest_outcomes, (0, int(is_terminated[longest])))
        self._reference = np.append(self._reference, longest_outcomes[len(self._reference) :])
        is_varying = batch.totals(outcomes != self._reference[batch.step_numbers]) > 0
        is_varying[is_terminated] |= self._reference[batch.lengths[is_terminated]] != 0
        self.varying_count += int(is_varying.sum())
