"""A critic that is linear in random Fourier features, fitted by least-squares temporal differences (LSTD)."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from rpgrad.compilation.tracing import get_namespace
from rpgrad.objectives.base import Objective
from rpgrad.policies.normaliser import Normaliser
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.spaces import Layout
from rpgrad.type_aliases import FlatObservations, StepArray

FEATURES_PER_INPUT, MIN_FEATURE_COUNT, MAX_FEATURE_COUNT = 16, 64, 192
FREQUENCY_RANGE = (0.3, 1.8)  # radians per standard deviation of the states: from nearly linear to a few periods
RIDGE_PENALTY = 0.15
TARGET_STEP_COUNT, MIN_ROLLOUT_COUNT = 6000, 8  # used from one batch; more cost time and barely improve the fit
BUFFER_SIZE = 4000  # recent transitions, from which the fit restarts when the normaliser is replaced
MAX_BUFFER_ELEMENTS = 2**22  # shortens that buffer for large observations
RENORMALISATION_THRESHOLD = 0.5  # of `Normaliser.compute_distance`
CHUNK_SIZE = 512
DEVICE_CHUNK_SIZE = 2**19

type FeatureVector = Float[np.ndarray, " feature"]
type FeatureMatrix = Float[np.ndarray, "step feature"]


class _Transitions(NamedTuple):
    """Concatenated rollouts. Each ends with a row for its final observation, in which every other field is 0."""

    observations: FlatObservations
    is_step: StepArray
    rewards: StepArray
    discounts: StepArray

    @classmethod
    def create_zeros(cls, row_count: int, layout: Layout) -> Self:
        return cls(np.zeros((row_count, layout.size), np.float32), *np.zeros((3, row_count), np.float32))

    @classmethod
    def from_batch(cls, batch: Batch, objective: Objective, layout: Layout, value_offset: float) -> Self:
        """Return the first rollouts of `batch`. None is split, because the errors of the fit cancel along a rollout."""
        rollout_count = max(int(batch.starts.searchsorted(TARGET_STEP_COUNT)), MIN_ROLLOUT_COUNT)
        rollout_count = min(rollout_count, len(batch.lengths))
        step_count = batch.lasts[rollout_count - 1] + 1
        row_indices = np.arange(step_count) + np.repeat(np.arange(rollout_count), batch.lengths[:rollout_count])
        discounts = objective.compute_discounts(batch)[:step_count]
        transitions = cls.create_zeros(step_count + rollout_count, layout)
        transitions.observations[row_indices] = batch.observations[:step_count, : layout.size]
        transitions.is_step[row_indices] = 1
        transitions.discounts[row_indices] = discounts
        transitions.rewards[row_indices] = batch.rewards[:step_count] - (1 - discounts) * value_offset
        last_indices = row_indices[batch.lasts[:rollout_count]]
        is_terminated = batch.endings[:rollout_count, None] == Ending.TERMINATED
        # A terminal observation may be invalid. Its discount is 0, so any valid one can replace it.
        transitions.observations[last_indices + 1] = np.where(
            is_terminated,
            transitions.observations[last_indices],
            batch.last_observations[:rollout_count, : layout.size],
        )
        return transitions

    def concatenate(self, other: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))

    def take_last(self, row_count: int) -> Self:
        return type(self)(*(array[-row_count:] for array in self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FeatureCritic:
    """V(s) = value_offset + weights · φ(s), with φ = cos(fourier_frequencies · (x, 1)) for a normalised observation x.

    The weights solve Σ φ (φ − γ φ′)ᵀ w = Σ φ r (Bradtke and Barto 1996). Its sides are `lstd_matrix` and `lstd_vector`.
    weights · φ is clipped to `value_bounds`, its range on the states last fitted, because it extrapolates poorly.
    `value_offset`, the best constant for the first batch, is removed from the rewards to preserve float32 precision.
    """

    layout: Layout = field(metadata={"static": True})
    fourier_frequencies: Float[np.ndarray, "input feature"]
    normaliser: Normaliser
    recent_transitions: _Transitions
    lstd_matrix: Float[np.ndarray, "feature feature"]
    lstd_vector: FeatureVector
    weights: FeatureVector
    value_bounds: Float[np.ndarray, " 2"]
    value_offset: float = 0.0

    @classmethod
    def initialise(cls, layout: Layout, rng: np.random.Generator) -> Self:
        feature_count = int(np.clip(FEATURES_PER_INPUT * layout.encoded_size, MIN_FEATURE_COUNT, MAX_FEATURE_COUNT))
        magnitudes = np.geomspace(*FREQUENCY_RANGE, feature_count) / np.sqrt(layout.size)
        directions = rng.normal(size=(layout.encoded_size, feature_count))
        phases = rng.uniform(-np.pi, np.pi, feature_count)
        fourier_frequencies = np.vstack([magnitudes * directions, phases], dtype=np.float32)
        fourier_frequencies[:, 0] = 0  # feature 0 is the intercept
        return cls(
            layout,
            fourier_frequencies,
            Normaliser.identity(layout.continuous_size),
            _Transitions.create_zeros(0, layout),
            lstd_matrix=np.zeros((feature_count, feature_count)),
            lstd_vector=np.zeros(feature_count),
            weights=np.zeros(feature_count),
            value_bounds=np.zeros(2),
        )

    def __call__(self, flat_observations: FlatObservations) -> StepArray:
        def predict(chunk: FlatObservations) -> StepArray:
            return _predict_values(self._compute_features(chunk), self.weights)

        if get_namespace(flat_observations) is np:
            starts = range(0, len(flat_observations), CHUNK_SIZE)
            values = np.concatenate([predict(flat_observations[start : start + CHUNK_SIZE]) for start in starts])
        else:
            values = jax.lax.map(lambda row: predict(row[None])[0], flat_observations, batch_size=DEVICE_CHUNK_SIZE)
        return self.value_offset + values.clip(*self.value_bounds)

    def get_predictor(self) -> Self:
        return replace(self, **dict.fromkeys(("recent_transitions", "lstd_matrix", "lstd_vector")))

    def refit(self, batch: Batch, objective: Objective, memory: float) -> Self:
        critic, is_first_batch = self, not len(self.recent_transitions.observations)
        if is_first_batch:
            value_offset = float(batch.rewards.sum() / (1 - objective.compute_discounts(batch)).sum())
            critic = replace(self, value_offset=value_offset)
        transitions = _Transitions.from_batch(batch, objective, self.layout, critic.value_offset)
        buffer = self.recent_transitions.concatenate(transitions)
        buffer_size = min(BUFFER_SIZE, MAX_BUFFER_ELEMENTS // self.layout.size)
        buffer = buffer.take_last(max(buffer_size, len(transitions.observations)))
        normaliser = self.normaliser.refit(buffer.observations[:: 1 + len(buffer.observations) // 1000])
        if is_first_batch or self.normaliser.compute_distance(normaliser) > RENORMALISATION_THRESHOLD:
            critic, transitions, memory = replace(critic, normaliser=normaliser), buffer, 0
        lstd_matrix, lstd_vector, feature_chunks = memory * self.lstd_matrix, memory * self.lstd_vector, []
        for start in range(0, len(transitions.observations) - 1, CHUNK_SIZE):
            features = critic._compute_features(transitions.observations[start : start + CHUNK_SIZE + 1])
            feature_chunks.append(features)
            steps = slice(start, start + len(features) - 1)
            differences = features[1:] * -transitions.discounts[steps, None]
            differences += features[:-1]
            differences[transitions.is_step[steps] == 0] = 0
            lstd_matrix += features[:-1].T @ differences
            lstd_vector += transitions.rewards[steps] @ features[:-1]
        penalties = RIDGE_PENALTY * (np.arange(len(lstd_vector)) > 0)
        weights = np.linalg.solve(lstd_matrix + np.diag(penalties), lstd_vector)
        values = np.concatenate([_predict_values(features, weights) for features in feature_chunks])
        return replace(
            critic,
            recent_transitions=_Transitions(
                *map(np.copy, buffer.take_last(buffer_size))
            ),  # a view would retain `buffer`
            lstd_matrix=lstd_matrix,
            lstd_vector=lstd_vector,
            weights=weights,
            value_bounds=np.array([values.min(), values.max()]),
        )

    def _compute_features(self, flat_observations: FlatObservations) -> FeatureMatrix:
        xp, inputs = get_namespace(flat_observations), self.layout.encode(flat_observations, *self.normaliser)
        inputs = xp.concatenate([inputs, xp.ones((len(inputs), 1), np.float32)], axis=1)
        return xp.cos(inputs @ self.fourier_frequencies)


def _predict_values(features: FeatureMatrix, weights: FeatureVector) -> StepArray:
    """Return `features` · `weights`. The intercept is added in float64, since it can be far larger than the rest."""
    return weights[0] + (features[:, 1:] @ weights[1:].astype(np.float32)).astype(float)
