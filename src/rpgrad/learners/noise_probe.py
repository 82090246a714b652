"""A short experiment that compares the effect of an env's own noise with the effect of the actions."""

import math
from itertools import batched

import numpy as np

from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import MAX_STEP_INDEX, Requests
from rpgrad.spaces import Spaces

_GROUP_COUNT, _STEP_COUNT = 4, 16
_TIME_CONSTANT_FRACTION = 0.16  # the length of a rollout if steps have durations
_BASE, _OTHER_NOISE, _OTHER_ACTIONS = range(3)  # the rollouts of a group, which share their initial state


def plan_noise_probe(rng: np.random.Generator, objective: Objective, has_durations: bool) -> Requests:
    """Return groups of three rollouts for a policy that ignores its observation. Pairs of groups share the actions."""
    env_keys, noise_keys, action_keys = rng.integers(2**32, size=(3, _GROUP_COUNT, 3, 2), dtype=np.uint32)
    env_keys[:] = env_keys[:, :1]
    noise_keys[:, _OTHER_ACTIONS] = noise_keys[:, _BASE]
    action_keys[1::2, _BASE] = action_keys[::2, _BASE]
    action_keys[:, _OTHER_NOISE] = action_keys[:, _BASE]
    horizon = _TIME_CONSTANT_FRACTION / objective.decay_rate if has_durations else _STEP_COUNT - 1
    return Requests(
        horizons=np.full(3 * _GROUP_COUNT, float(horizon)),
        env_keys=env_keys.reshape(-1, 2),
        action_keys=action_keys.reshape(-1, 2),
        forks=np.full(3 * _GROUP_COUNT, MAX_STEP_INDEX),
        step_noise_keys=noise_keys.reshape(-1, 2),
    )


def measure_noise_ratio(batch: Batch, spaces: Spaces) -> float:
    """Return the mean square by which noise changes a rollout, divided by that by which other actions change it.

    It is the larger of two ratios: for the rewards, and for the standardised observations.
    """
    bases, first_observations = range(0, 3 * _GROUP_COUNT, 3), batch.observations[batch.starts]
    noise_pairs = [(base, base + _OTHER_NOISE) for base in bases]
    # An env may draw all its noise in `reset`. That shows if other seeds give the same first observation.
    seed_pairs = [
        (a, b) for a, b in batched(bases, 2, strict=True) if (first_observations[a] == first_observations[b]).all()
    ]
    action_pairs = [(base, base + _OTHER_ACTIONS) for base in bases]
    features = spaces.observation.encode(batch.observations.astype(float), 0, 1)
    features /= np.maximum(features.std(axis=0), 1e-30)

    def compute_mean_square(values: np.ndarray, pairs: list[tuple[int, int]]) -> float:
        squares = [0.0]
        for pair in pairs:
            first, second = (values[start:][: batch.lengths[list(pair)].min()] for start in batch.starts[list(pair)])
            squares.append(float(np.square(first - second).sum()))
        return sum(squares) / max(len(pairs), 1)

    def compute_ratio(values: np.ndarray) -> float:
        noise_square = max(compute_mean_square(values, noise_pairs), compute_mean_square(values, seed_pairs))
        action_square = compute_mean_square(values, action_pairs)
        return noise_square / action_square if action_square else math.inf if noise_square else 0.0

    return max(compute_ratio(batch.rewards), compute_ratio(features))
