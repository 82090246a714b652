"""A policy's actions at synthetic observations, because a report has no env from which to sample them."""

import numpy as np
from jaxtyping import Float

from rpgrad.policies.agent import Agent
from rpgrad.spaces import Layout

_MAX_RANGE_IN_STDS = 50  # wider bounds are uninformative about the distribution of the observations


def get_bounds(layout: Layout) -> Float[np.ndarray, "2 coordinate"]:
    """Return the lower and upper bounds of `layout`, in env units."""
    return np.concatenate([part.bounds for part in layout.parts], axis=1)


def get_observation_ranges(policy: Agent) -> Float[np.ndarray, "2 observation_size"]:
    """Return the observation bounds or, where those are too wide, the mean ± 3 standard deviations."""
    layout = policy.spaces.observation
    shift, scale = np.array(policy.normaliser, float)
    ranges = get_bounds(layout)
    low, high = ranges[:, : layout.continuous_size]
    is_unscaled = (shift == 0) & (scale == 1)
    has_narrow_bounds = high / 2 - low / 2 <= np.where(is_unscaled, 1e9, _MAX_RANGE_IN_STDS * scale) / 2
    centre = shift.clip(low, high)
    typical_ranges = np.clip([centre - 3 * scale, centre + 3 * scale], low, high)
    ranges[:, : layout.continuous_size] = np.where(has_narrow_bounds, [low, high], typical_ranges)
    return ranges


def compute_actions(
    policy: Agent, observations: Float[np.ndarray, "batch observation_size"]
) -> Float[np.ndarray, "batch action_size"]:
    """Return the actions of `policy` for `observations`, both in env units. Sampled actions have a fixed seed.

    If `policy.allowed` holds a mask per state, a state with an empty mask gives NaN. Otherwise no action is masked.
    """
    observation_layout, action_layout = policy.spaces.observation, policy.spaces.action
    is_continuous = np.arange(observation_layout.size) < observation_layout.continuous_size
    flat_observations = observations - np.where(is_continuous, 0, get_bounds(observation_layout)[0])
    batch_size = len(flat_observations)
    masks, is_valid = np.ones((batch_size, sum(action_layout.option_counts)), bool), np.ones(batch_size, bool)
    if policy.allowed is not None:
        stored_masks = np.asarray(policy.allowed)[flat_observations[:, 0].astype(int)]
        is_valid = stored_masks.any(axis=1)
        masks[is_valid] = stored_masks[is_valid]
    actions = policy.act_batch(observation_layout.unflatten_each(flat_observations), masks, rng=0)
    columns = np.hstack([np.reshape(part.get_leaf(actions), (batch_size, part.size)) for part in action_layout.parts])
    return np.where(is_valid[:, None], columns, np.nan)
