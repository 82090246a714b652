"""A finite MDP with a sparse transition table."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from rpgrad.envs.compiled import REWARD_RESIDUAL_KEY, CompiledEnv, Transition
from rpgrad.envs.outcomes import Ids, Outcomes, check_table_size, to_float_array
from rpgrad.envs.ragged_categorical import RaggedCategorical
from rpgrad.envs.table_arrays import TableArray, convert_arrays
from rpgrad.errors import InputError

PROBABILITY_TOLERANCE = 1e-5  # large enough for rows that were normalised in float32


class TabularMDP(CompiledEnv):
    """A finite MDP. The observation is the zero-based state index, and the action is a zero-based index.

    Args:
        transitions: Probabilities indexed by [s, a, s'], or `Outcomes`. A SciPy sparse table is a three-dimensional
            array, a matrix indexed by [s·A + a, s'], or a list with one matrix [s, s'] for each action.
        rewards: Rewards indexed by [s, a] or like `transitions`. Omitted with `Outcomes`. A reward of −inf forbids
            the action, but it must leave one action in each non-terminal state.
        start: The initial state, or a probability for each state.
        allowed: Booleans indexed by [s, a], false for a forbidden action. A state that allows no action is terminal.
        terminal: The terminal states, as indices or as one boolean for each state. Their rows are ignored.
        ids: The names of the states and actions, for messages and output.
        tolerance: The maximum deviation from 1 of a row's sum before normalisation: one number, or one for each
            outcome.
    """

    successors: Int[np.ndarray, " outcome"]
    probabilities: Float[np.ndarray, " outcome"]
    rewards: Float[np.ndarray, " outcome"]
    reward_residuals: Float[np.ndarray, " outcome"] | None  # what float32 loses of `rewards`, if anything
    outcome_distributions: RaggedCategorical  # row s·A + a is the distribution over the outcomes of action a in state s
    mean_rewards: Float[np.ndarray, "state action"]
    allowed: Bool[np.ndarray, "state action"]
    terminal: Bool[np.ndarray, " state"]
    start: Float[np.ndarray, " state"]
    start_states: Int[np.ndarray, " start_state"]
    start_distribution: RaggedCategorical
    masked: bool = eqx.field(static=True)
    ids: Ids = eqx.field(static=True)

    def __init__(
        self,
        transitions: TableArray | Outcomes,
        rewards: TableArray | None = None,
        start: ArrayLike = 0,
        *,
        allowed: ArrayLike | None = None,
        terminal: ArrayLike = (),
        ids: Ids | None = None,
        tolerance: ArrayLike = PROBABILITY_TOLERANCE,
    ) -> None:
        if isinstance(transitions, Outcomes):
            if rewards is not None or allowed is not None:
                raise InputError(
                    "rewards and allowed must be None if transitions is an Outcomes, which contains the rewards "
                    "and forbids an action by omitting it."
                )
            outcomes = transitions.to_arrays()
            shape = max(outcomes.state.max(), outcomes.successor.max()) + 1, outcomes.action.max() + 1
            infeasible_states = np.zeros(0, int)
        else:
            outcomes, shape, infeasible_states = convert_arrays(transitions, rewards, allowed)
        self.ids = ids or Ids(range(shape[0]), range(shape[1]))
        state_count, action_count = len(self.ids.states), len(self.ids.actions)
        pair_count = state_count * action_count
        if shape[0] > state_count or shape[1] > action_count:
            raise InputError(
                f"ids must name {shape[0]} states and {shape[1]} actions, not {state_count} and {action_count}."
            )
        # This lower bound on the terminal states needs no array with an entry for each state.
        check_table_size(state_count, action_count, (state_count - len(outcomes.state)) * action_count)

        is_declared_terminal = _parse_terminal_mask(terminal, state_count)
        for state in infeasible_states[~is_declared_terminal[infeasible_states]][:1].tolist():
            raise InputError(
                f"Every action of state {self.ids.states[state]!r} is forbidden or has the reward -inf, so that "
                "state has no finite value. Give it an action with a finite reward, or list it in terminal if it "
                "ends the problem with the value 0."
            )
        self.terminal = is_declared_terminal | (np.bincount(outcomes.state, minlength=state_count) == 0)
        check_table_size(state_count, action_count, len(outcomes.state) + int(self.terminal.sum()) * action_count)
        if self.terminal.all():
            raise InputError("Every state is terminal or allows no action, so there is nothing to decide.")
        is_used = ~self.terminal[outcomes.state]
        tolerance = np.asarray(tolerance)[is_used] if np.ndim(tolerance) else tolerance
        outcomes = outcomes.select(is_used).normalise(self.ids, tolerance)
        outcomes = _add_terminal_self_loops(outcomes.merge_duplicates(self.ids), self.terminal, action_count)

        row_indices = outcomes.state * action_count + outcomes.action
        row_lengths = np.bincount(row_indices, minlength=pair_count)
        self.successors = outcomes.successor.astype(np.int32)
        self.probabilities, self.rewards = outcomes.probability, outcomes.reward
        with np.errstate(over="ignore"):
            residuals = self.rewards - self.rewards.astype(np.float32)
        self.reward_residuals = residuals if residuals.any() else None
        self.outcome_distributions = RaggedCategorical(self.probabilities, row_lengths)
        mean_rewards = np.bincount(row_indices, self.probabilities * self.rewards, pair_count)
        self.mean_rewards = mean_rewards.reshape(state_count, action_count)
        self.allowed = row_lengths.reshape(state_count, action_count) > 0
        self.masked = not self.allowed.all()
        self.start = _parse_start_probabilities(start, state_count)
        self.start_states = np.flatnonzero(self.start).astype(np.int32)
        self.start_distribution = RaggedCategorical(self.start[self.start_states], np.array([len(self.start_states)]))

    @property
    def observation_space(self) -> gym.spaces.Discrete:
        return gym.spaces.Discrete(self.allowed.shape[0])

    @property
    def action_space(self) -> gym.spaces.Discrete:
        return gym.spaces.Discrete(self.allowed.shape[1])

    def reset(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(self.start_states)[self.start_distribution.sample(0, key)]

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Transition:
        outcome_index = self.outcome_distributions.sample(state * self.allowed.shape[1] + action, key)
        successor, reward = jnp.asarray(self.successors)[outcome_index], jnp.asarray(self.rewards)[outcome_index]
        if self.masked:  # a forbidden action has an empty row, so `outcome_index` belongs to another action
            reward = jnp.where(jnp.asarray(self.allowed)[state, action], reward, jnp.nan)
        info = None
        if self.reward_residuals is not None and reward.dtype == jnp.float32:
            info = {REWARD_RESIDUAL_KEY: jnp.asarray(self.reward_residuals)[outcome_index]}
        return Transition(successor, reward, jnp.asarray(self.terminal)[successor], info)

    def action_mask(self, state: jax.Array) -> jax.Array | None:
        return jnp.asarray(self.allowed)[state] if self.masked else None


def _parse_terminal_mask(terminal: ArrayLike, state_count: int) -> Bool[np.ndarray, " state"]:
    values = to_float_array("terminal", terminal)
    if np.asarray(terminal).dtype == bool:
        if values.shape == (state_count,):
            return values != 0
    elif np.isin(values, np.arange(state_count)).all() and len(np.unique(values)) == values.size:
        return np.isin(np.arange(state_count), values)
    raise InputError(
        f"terminal must be distinct states from 0 to {state_count - 1}, or {state_count} booleans, "
        f"not {np.array2string(np.asarray(terminal), threshold=10)}."
    )


def _add_terminal_self_loops(outcomes: Outcomes, terminal: Bool[np.ndarray, " state"], action_count: int) -> Outcomes:
    """Make each terminal state absorbing, with a reward of 0 for every action."""
    if not terminal.any():
        return outcomes
    states, actions = np.nonzero(np.broadcast_to(terminal[:, None], (len(terminal), action_count)))
    insertion_indices = np.searchsorted(outcomes.state, states)
    column_pairs = zip(outcomes, Outcomes(states, actions, states, 1.0, 0.0), strict=True)
    return Outcomes(*(np.insert(column, insertion_indices, new_values) for column, new_values in column_pairs))


def _parse_start_probabilities(start: ArrayLike, state_count: int) -> Float[np.ndarray, " state"]:
    values = to_float_array("start", start)
    weights = (np.arange(state_count) == values).astype(float) if values.ndim == 0 else values
    if weights.shape != (state_count,) or not (weights.min() >= 0 and abs(weights.sum() - 1) <= PROBABILITY_TOLERANCE):
        raise InputError(
            f"start must be a state from 0 to {state_count - 1}, or {state_count} probabilities that sum to 1, "
            f"not {np.array2string(np.asarray(start), threshold=10)}."
        )
    return weights / weights.sum()
