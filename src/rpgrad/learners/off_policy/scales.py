"""The units of the critic's inputs and outputs, which follow the replay buffer."""

import math
from typing import NamedTuple

import numpy as np

from rpgrad.learners.off_policy.actor_critic import ActionFrame
from rpgrad.learners.off_policy.replay import Rows, Transitions
from rpgrad.policies.normaliser import Normaliser
from rpgrad.spaces import Spaces

OPTIMISM = 0.25  # in standard deviations above the best reward
SAMPLE_SIZE = 4096
OPEN_RANGE_WIDTH = 4  # in standard deviations of the recent actions, on each side of their mean
_LONG_HORIZON_DECAY = 0.1  # of the discount over one transition
_MIN_RELATIVE_SPREAD = 1e-4  # of values; less is rounding error


class Scales(NamedTuple):
    """The critic predicts (Q − `value_offset`) / `value_scale`. Before the first fit, `value_scale` is 0.

    Attributes:
        can_escape_costs: whether termination is a penalty that ends a stream of smaller costs.
    """

    normaliser: Normaliser
    action_frame: ActionFrame[np.ndarray]
    value_offset: float = 0.0
    value_scale: float = 0.0
    can_escape_costs: bool = False

    @classmethod
    def initialise(cls, spaces: Spaces) -> Scales:
        centre, scale = spaces.action.scaling.initial_frame
        frame = ActionFrame(*np.array([centre, scale, *spaces.action.scaling.policy_bounds], np.float32))
        return cls(Normaliser.identity(spaces.observation.continuous_size), frame)

    def refit(self, buffer: Rows, spaces: Spaces, value_scale_factor: float) -> Scales:
        """The new `value_scale` is up to `value_scale_factor` times the RMS reward of a transition."""
        sample = Transitions.split(buffer[:: 1 + len(buffer) // SAMPLE_SIZE], spaces)
        rewards, discounts = sample.rewards.astype(float), sample.discounts.astype(float)
        offset = self.value_offset if self.value_scale else _choose_value_offset(rewards, discounts)
        # With a short horizon, values are no larger than rewards, and a smaller scale resolves them better.
        horizon_factor = min(_LONG_HORIZON_DECAY / max(1 - np.median(discounts), 1e-9), 1)
        scale = max(value_scale_factor * horizon_factor, 1) * math.sqrt(
            np.square(rewards - offset * (1 - discounts)).mean()
        )
        action_frame = _fit_action_frame(sample.actions[len(rewards) // 2 :], spaces)
        can_escape_costs = _has_costs_and_terminal_penalty(rewards, discounts == 0)
        return Scales(self.normaliser.refit(sample.observations), action_frame, offset, scale or 1.0, can_escape_costs)


def _choose_value_offset(rewards: np.ndarray, discounts: np.ndarray) -> float:
    """Return about the value of the best reward for ever, so that a constant added to all rewards has no effect.

    Return 0, the value after termination, if rollouts terminate or the rewards are constant.
    """
    if not (discounts.all() and (is_timed := discounts < 1).any()):
        return 0.0
    values = rewards[is_timed] / (1 - discounts[is_timed])
    return (
        float(values.max() + OPTIMISM * values.std())
        if np.ptp(values) > _MIN_RELATIVE_SPREAD * np.abs(values).max()
        else 0.0
    )


def _has_costs_and_terminal_penalty(rewards: np.ndarray, is_terminal: np.ndarray) -> bool:
    if is_terminal.all() or not is_terminal.any():
        return bool(is_terminal.all() and rewards.mean() < 0)
    return bool(rewards[is_terminal].mean() < rewards[~is_terminal].mean() < 0)


def _fit_action_frame(actions: np.ndarray, spaces: Spaces) -> ActionFrame[np.ndarray]:
    """A coordinate with ordinary bounds spans them. Any other stays near `actions`, where the critic has data."""
    scaling = spaces.action.scaling
    (low, high), is_open = scaling.policy_bounds, scaling.is_unbounded | scaling.is_wide
    actions = actions[:, : len(low)].astype(float).clip(low, high)
    centre = np.where(is_open, actions.mean(axis=0), 0)
    scale = np.where(is_open, np.maximum(2 * actions.std(axis=0), scaling.initial_frame[1]), 1)
    radius = OPEN_RANGE_WIDTH / 2 * scale
    arrays = centre, scale, np.maximum(low, centre - radius), np.minimum(high, centre + radius)
    return ActionFrame(*np.array(arrays, np.float32))
