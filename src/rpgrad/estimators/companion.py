"""The estimators of the companion paper (arXiv 1906.08383), which restart from s_T.

No env state is copied. A second rollout, the replica, uses the same random numbers to reach s_T and forks there.
"""

import abc
from dataclasses import dataclass, replace

import numpy as np

from rpgrad.errors import InputError
from rpgrad.estimators.base import Estimator, Terms, ValueFunction
from rpgrad.estimators.paper import Q_LAW, STATE_LAW, compute_single_step_credit, draw_step_counts, estimate_q_values
from rpgrad.rollouts.batch import Batch, concatenate_ranges
from rpgrad.rollouts.requests import MAX_STEP_INDEX, Requests
from rpgrad.type_aliases import RolloutArray

_PRIMARY, _REPLICA = slice(0, None, 2), slice(1, None, 2)  # the two rollouts of each group


@dataclass(frozen=True)
class _ForkingEstimator(Estimator):
    """(target − V̂(s_T)) ∇ log π(a_T | s_T) / (1 − γ). The replica samples its own a_T, so its EstQ is EstV.

    Attributes:
        shared_horizon: whether the target and V̂ use the same T′, which cancels most of its variance.
            False draws two, as the companion paper does. The mean is the same.
    """

    shared_horizon: bool = True
    group_size = 2
    _target_offset = 0  # the number of steps from s_T to the start of the target's EstQ

    def __post_init__(self) -> None:
        if not isinstance(self.shared_horizon, bool):
            raise InputError(f"shared_horizon must be true or false, not {self.shared_horizon!r}.")

    @abc.abstractmethod
    def _estimate_targets(self, batch: Batch, fork_indices: RolloutArray, gamma: float) -> RolloutArray:
        """Return an unbiased estimate of Q(s_T, a_T) for each rollout, where T is its entry in `fork_indices`."""

    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        fork_indices = draw_step_counts(STATE_LAW, rng, groups, gamma)
        target_horizons = draw_step_counts(Q_LAW, rng, groups, gamma)
        value_horizons = target_horizons if self.shared_horizon else draw_step_counts(Q_LAW, rng, groups, gamma)
        requests = Requests.of(rng, fork_indices, group_size=2)
        horizons = [fork_indices + self._target_offset + target_horizons, fork_indices + value_horizons]
        return replace(
            requests,
            horizons=np.column_stack(horizons).ravel(),
            action_keys=np.repeat(requests.action_keys[_PRIMARY], 2, axis=0),
            forks=np.column_stack([np.full(groups, MAX_STEP_INDEX), fork_indices.astype(int)]).ravel(),
            notes={"T": np.repeat(fork_indices, 2)},
        )

    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        fork_indices = batch.requests.notes["T"]
        state_values = estimate_q_values(batch, fork_indices, gamma)[_REPLICA]
        _check_replicas_match(batch, fork_indices)
        advantages = np.zeros(len(fork_indices))
        advantages[_PRIMARY] = self._estimate_targets(batch, fork_indices, gamma)[_PRIMARY] - state_values
        is_in_prefix = batch.step_numbers <= batch.spread(fork_indices)
        value_estimates = batch.totals(is_in_prefix * batch.rewards)[_PRIMARY]
        return Terms(compute_single_step_credit(batch, fork_indices, advantages, gamma), value_estimates, is_in_prefix)


@dataclass(frozen=True)
class RPGAdvantage(_ForkingEstimator):
    """∇̂J = (Q̂(s_T, a_T) − V̂(s_T)) ∇ log π(a_T | s_T) / (1 − γ)."""

    def _estimate_targets(self, batch: Batch, fork_indices: RolloutArray, gamma: float) -> RolloutArray:
        return estimate_q_values(batch, fork_indices, gamma)


@dataclass(frozen=True)
class RPGTD(_ForkingEstimator):
    """∇̂J = (r_T + γ V̂(s_{T+1}) − V̂(s_T)) ∇ log π(a_T | s_T) / (1 − γ)."""

    _target_offset = 1

    def _estimate_targets(self, batch: Batch, fork_indices: RolloutArray, gamma: float) -> RolloutArray:
        rewards = batch.totals((batch.step_numbers == batch.spread(fork_indices)) * batch.rewards)
        return rewards + gamma * estimate_q_values(batch, fork_indices + 1, gamma)


def _check_replicas_match(batch: Batch, fork_indices: RolloutArray) -> None:
    """Raise `InputError` unless each replica has its primary's observations up to s_T, and its rewards before s_T."""
    prefix_lengths = np.minimum(batch.lengths, fork_indices + 1).astype(int)
    if (prefix_lengths[_PRIMARY] == prefix_lengths[_REPLICA]).all():
        primary_steps = concatenate_ranges(batch.starts[_PRIMARY], prefix_lengths[_PRIMARY])
        replica_steps = concatenate_ranges(batch.starts[_REPLICA], prefix_lengths[_REPLICA])
        is_fork = batch.step_numbers[primary_steps] == batch.spread(fork_indices)[primary_steps]
        rewards_match = (is_fork | (batch.rewards[primary_steps] == batch.rewards[replica_steps])).all()
        if rewards_match and np.array_equal(batch.observations[primary_steps], batch.observations[replica_steps]):
            return
    raise InputError(
        "This estimator needs a copy of the state s_T, and the env cannot reproduce it: the same seed and actions "
        "gave a different trajectory. The env ignores its seed or keeps state across resets. "
        "Use the estimator all-steps or rpg."
    )
