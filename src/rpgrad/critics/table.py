"""A tabular critic, which solves the Bellman equation of the empirical Markov chain."""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.type_aliases import FlatObservations, StepArray

_PRIOR_VISIT_COUNT = 0.1  # shrinks the values of rarely visited states towards the mean value
_MIN_DISCOUNT_SUM = 1e-3  # a transition is dropped once its weight has decayed to this

type StateArray = Float[np.ndarray, " state"]


class TableCritic(NamedTuple):
    """A value for each state, and the exponentially weighted statistics that determine it.

    Attributes:
        transition_indices: each observed transition, as state · state_count + next_state.
        discount_sums: the sum of the discounts over the occurrences of each of those transitions.
    """

    values: StateArray
    visit_counts: StateArray
    reward_sums: StateArray
    transition_indices: Int[np.ndarray, " transition"]
    discount_sums: Float[np.ndarray, " transition"]

    @classmethod
    def initialise(cls, state_count: int) -> Self:
        return cls(np.zeros(state_count), np.zeros(state_count), np.zeros(state_count), np.zeros(0, int), np.zeros(0))

    def __call__(self, flat_observations: FlatObservations) -> StepArray:
        return self.values[flat_observations[:, 0].astype(int)]

    def get_predictor(self) -> Self:
        fitting_data: dict[str, Any] = dict.fromkeys(self._fields[1:])
        return self._replace(**fitting_data)

    def refit(self, batch: Batch, objective: Objective, memory: float) -> Self:
        state_count, states = len(self.values), batch.observations[:, 0].astype(int)
        final_states = np.where(batch.endings == Ending.TERMINATED, 0, batch.last_observations[:, 0])
        batch_indices = states * state_count + batch.following(states, final_states)
        is_retained = memory * self.discount_sums > _MIN_DISCOUNT_SUM
        transition_indices, inverse_indices = np.unique(
            np.concatenate([self.transition_indices[is_retained], batch_indices]), return_inverse=True
        )
        discounts = np.concatenate([memory * self.discount_sums[is_retained], objective.compute_discounts(batch)])
        critic = self._replace(
            visit_counts=memory * self.visit_counts + np.bincount(states, minlength=state_count),
            reward_sums=memory * self.reward_sums + np.bincount(states, batch.rewards, state_count),
            transition_indices=transition_indices,
            discount_sums=np.bincount(inverse_indices, discounts),
        )
        return critic._replace(values=critic._solve_bellman_equation())

    def _solve_bellman_equation(self) -> StateArray:
        """Return the values of the empirical chain. GMRES starts at `values`, and solves for V minus its mean."""
        from scipy.sparse.linalg import LinearOperator, gmres

        state_count = len(self.values)
        states, next_states = np.divmod(self.transition_indices, state_count)
        exit_weights = self.visit_counts - np.bincount(states, self.discount_sums, state_count)  # Σ (1 − discount)
        mean_value = self.reward_sums.sum() / exit_weights.sum()
        # The prior acts like a self-loop with the mean exit weight, so that it is weak for any discount factor.
        total_weights = self.visit_counts + _PRIOR_VISIT_COUNT * exit_weights.sum() / self.visit_counts.sum()
        discounted_probabilities = self.discount_sums / total_weights[states]

        def subtract_next_values(values: StateArray) -> StateArray:
            return values - np.bincount(states, discounted_probabilities * values[next_states], state_count)

        shape = state_count, state_count
        operator = LinearOperator(shape=shape, matvec=subtract_next_values, dtype=float)  # ty: ignore[unknown-argument]
        centred_rewards = (self.reward_sums - mean_value * exit_weights) / total_weights
        deviations, _ = gmres(operator, centred_rewards, self.values - mean_value, rtol=1e-4, restart=40, maxiter=2)
        return mean_value + deviations
