"""A Q-table, which value iteration solves from the counts of all transitions so far."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rpgrad.learners.base import MAX_TRACKED_LEVEL
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch, Ending

MAX_SWEEP_COUNT, SWEEP_TOLERANCE = 200, 1e-6  # for each batch, and relative to the range of values
EXPLORED_FRACTION = 0.1  # of the mean visit count, below which an action is tried again
RESULT_EPSILON, MAX_EPSILON = 0.02, 0.6  # bounds on the total probability of the actions that are not the best

type _PairTable = Float[np.ndarray, "state action"]


class TableState(NamedTuple):
    """The empirical model, and its two solutions.

    Attributes:
        is_allowed: whether an action has been allowed in a state. It is false throughout a state that is unvisited.
        transition_indices: each observed transition, as (state · action_count + action) · state_count + next_state.
        discount_sums: the sum of the discounts over the occurrences of each of those transitions.
        q_tables: Q if rarely tried actions are worth the most, and Q if untried actions are worth the least.
    """

    visit_counts: _PairTable
    reward_sums: _PairTable
    is_allowed: Bool[np.ndarray, "state action"]
    transition_indices: Int[np.ndarray, " transition"]
    discount_sums: Float[np.ndarray, " transition"]
    q_tables: Float[np.ndarray, "2 state action"]


class TableModel:
    """The `QModel` of a `TabularPolicy`. It explores by optimism, as R-max does (Brafman and Tennenholtz 2002)."""

    batch_fraction = 0.06

    def __init__(self, agent: Agent) -> None:
        self._agent, self._shape = agent, agent.spec.template.shapes[0]

    def init_state(self) -> TableState:
        zeros = np.zeros(self._shape)
        return TableState(zeros, zeros, zeros != 0, np.zeros(0, int), np.zeros(0), np.zeros((2, *self._shape)))

    def store_batch(self, state: TableState, batch: Batch, objective: Objective) -> TableState:
        (state_count, action_count), spaces = self._shape, self._agent.spaces
        states, is_allowed = batch.observations[:, 0].astype(int), state.is_allowed.copy()
        np.logical_or.at(is_allowed, states, spaces.get_allowed_options(batch.observations) if spaces.masked else True)
        pairs = states * action_count + batch.actions[:, 0].astype(int)
        final_states = np.where(batch.endings == Ending.TERMINATED, 0, batch.last_observations[:, 0])
        indices = np.concatenate(
            [state.transition_indices, pairs * state_count + batch.following(states, final_states)]
        )
        transition_indices, inverse_indices = np.unique(indices, return_inverse=True)
        discounts = np.concatenate([state.discount_sums, objective.compute_discounts(batch)])
        return state._replace(
            visit_counts=state.visit_counts + self._sum_by_pair(pairs, None),
            reward_sums=state.reward_sums + self._sum_by_pair(pairs, batch.rewards),
            is_allowed=is_allowed,
            transition_indices=transition_indices,
            discount_sums=np.bincount(inverse_indices, discounts),
        )

    def fit(self, state: TableState, step_count: int, rng: np.random.Generator) -> TableState:
        pairs, next_states = np.divmod(state.transition_indices, self._shape[0])
        counts, is_tried = np.maximum(state.visit_counts, 1), state.visit_counts > 0
        rewards, weights = state.reward_sums / counts, state.discount_sums / counts.ravel()[pairs]
        discounts = self._sum_by_pair(pairs, weights)
        # The values of repeating one action for ever bound all values of the model.
        repeated_values = (rewards / np.maximum(1 - discounts, 1e-9))[is_tried]
        margin = 0.1 * np.abs(repeated_values).max() or 1.0
        low, high = repeated_values.min() - margin, repeated_values.max() + margin
        is_explored = state.visit_counts >= max(EXPLORED_FRACTION * step_count / state.is_allowed.sum(), 1)

        def iterate_values(q_table: _PairTable, is_known: np.ndarray, unknown_value: float) -> _PairTable:
            for _ in range(MAX_SWEEP_COUNT):
                values = np.where(state.is_allowed, q_table, low).max(axis=1)
                values = np.where(is_tried.any(axis=1), values, unknown_value)
                backup = rewards + self._sum_by_pair(pairs, weights * values[next_states])
                previous_table, q_table = q_table, np.where(is_known, backup, unknown_value)
                if np.abs(q_table - previous_table).max() <= SWEEP_TOLERANCE * (high - low):
                    break
            return q_table

        optimistic = iterate_values(state.q_tables[0], is_explored, high)
        return state._replace(q_tables=np.stack([optimistic, iterate_values(state.q_tables[1], is_tried, low)]))

    def has_full_horizon(self, state: TableState, step_count: int) -> bool:
        return True

    def get_policy(self, state: TableState) -> Agent:
        return self._create_agent(state, state.q_tables[1], RESULT_EPSILON)

    def get_exploring_policy(self, state: TableState, level: float) -> Agent:
        return self._create_agent(state, state.q_tables[int(level <= MAX_TRACKED_LEVEL)], MAX_EPSILON * level**2)

    def _create_agent(self, state: TableState, q_table: _PairTable, epsilon: float) -> Agent:
        """The logits fall with Q, so that the next best action replaces a masked one. Unvisited states keep theirs."""
        best_values = np.where(state.is_allowed, q_table, q_table.min()).max(axis=1, keepdims=True)
        gaps = np.abs(best_values - q_table)
        gaps = np.where(gaps > 0, 1 + 0.2 * gaps / (gaps.max(axis=1, keepdims=True) + 1e-300), 0)
        logits = gaps * math.log(epsilon / self._shape[1])
        logits = np.where(state.is_allowed.any(axis=1, keepdims=True), logits, self._agent.module.logits)
        return replace(self._agent, parameters=logits.astype(np.float32).ravel())

    def _sum_by_pair(self, pairs: np.ndarray, values: np.ndarray | None) -> _PairTable:
        return np.bincount(pairs, values, math.prod(self._shape)).reshape(self._shape)
