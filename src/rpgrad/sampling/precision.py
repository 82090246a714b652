"""Detect observations whose variation is lost in the conversion to float32, the dtype of a policy's input."""

from typing import cast

import jax
import numpy as np
from jaxtyping import Bool, Float

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.errors import InputError
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.rounding_probe import RoundingProbe
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.gymnasium_view import GymnasiumView
from rpgrad.simulators.options import Options
from rpgrad.spaces import MAX_OPTION_COUNT, Layout

_FLOAT32_RELATIVE_RANGE = 1e-6  # a range of this fraction of the magnitude holds about ten float32 values
_FLOAT64_RELATIVE_ERROR = 1e-13  # the fraction by which float64 rounding varies a constant
_MIN_CLUSTERED_FRACTION = 0.25  # of the gaps between the sorted values of a coordinate
# Below this magnitude a narrow range may be numerical noise, such as the jitter of a body at rest.
_MIN_OFFSET = 1000
_MIN_Z_SCORE = 5.5
_PILOT_ROLLOUT_COUNT, _PROBE_STEP_COUNT, _ROLLOUT_LENGTH = 3, 200, 10

type _Values = Float[np.ndarray, "step coordinate"]
type _CoordinateFlags = Bool[np.ndarray, " coordinate"]


def check_float32_precision(simulator: Simulator, batch: Batch) -> None:
    """Raise `InputError` if rounding to float32 hides variation of the observations that a policy may need.

    The env takes further steps only if the values of some coordinate in `batch` are clustered.
    """
    layout, env = simulator.spaces.observation, simulator.source.env
    observations = batch.observations[: 5 * _PROBE_STEP_COUNT, : layout.continuous_size]
    if not layout.continuous_size:
        return
    is_large = np.abs(observations).max(axis=0) >= MAX_OPTION_COUNT
    has_float64 = not simulator.is_compiled or jax.enable_x64.value
    can_be_rounded = np.where(layout.scaling.is_integer, is_large, has_float64)
    if not _is_clustered(observations[:, can_be_rounded], min_relative_gap=0).any():
        return
    if not isinstance(env, CompiledEnv):
        _probe_rounding(simulator, simulator.name, batch)
        return
    # The samplers of a compiled env round its observations before a policy sees them.
    with open_simulator(GymnasiumView(env), Options()) as view_simulator:
        _probe_rounding(view_simulator, simulator.name, batch)
        simulator.step_count += view_simulator.step_count


def _probe_rounding(simulator: Simulator, env_name: str, batch: Batch) -> None:
    layout, duration = simulator.spaces.observation, simulator.options.duration
    horizon = (_ROLLOUT_LENGTH - 1) * (1.0 if duration is None else float(batch.channels[duration].mean()))
    pilot_batch, values = _sample_unrounded_observations(simulator, _PILOT_ROLLOUT_COUNT, horizon)
    if not (_is_clustered(values, _FLOAT64_RELATIVE_ERROR) & _is_rounded(values)).any():
        return
    rollout_count = max(round(_PROBE_STEP_COUNT / pilot_batch.lengths.mean()), _PILOT_ROLLOUT_COUNT)
    probe_batch, values = _sample_unrounded_observations(simulator, rollout_count, horizon)
    rows = probe_batch.step_numbers > 0  # an observation from reset may be a placeholder
    if rows.mean() < 0.5:
        rows[:] = True
    magnitudes, ranges = np.abs(values[rows]).max(axis=0), np.ptp(values[rows], axis=0)
    is_narrow = ranges <= _FLOAT32_RELATIVE_RANGE * magnitudes
    is_lost = is_narrow & (ranges > _FLOAT64_RELATIVE_ERROR * magnitudes) & _is_rounded(values[rows])
    is_input_constant = (
        is_narrow.all() and not np.ptp(probe_batch.observations[rows, len(ranges) : layout.size], axis=0).any()
    )
    is_needed = is_lost & ((magnitudes >= _MIN_OFFSET) | is_input_constant)
    for index in np.flatnonzero(_is_clustered(values, _FLOAT64_RELATIVE_ERROR) & ~is_needed):
        is_needed[index] = _predicts_advantage(values[:, index], probe_batch, simulator.spaces.action)
    if is_needed.any():
        raise _make_precision_error(env_name, layout, values, int(is_needed.argmax()))


def _sample_unrounded_observations(simulator: Simulator, rollout_count: int, horizon: float) -> tuple[Batch, _Values]:
    """Return rollouts of random actions, and the continuous coordinates that they saw in float64."""
    spaces, horizons = simulator.spaces, np.full(rollout_count, horizon)
    batch = simulator.sample(cast(Policy, RoundingProbe(spaces)), Requests.of(make_rng(0, "precision"), horizons))
    residuals = batch.actions[:, spaces.action.size :].astype(float)
    return batch, batch.observations[:, : spaces.observation.continuous_size] + residuals


def _is_clustered(values: _Values, min_relative_gap: float) -> _CoordinateFlags:
    """Return whether many neighbouring values are too close for float32, but at least `min_relative_gap` apart."""
    values = np.sort(values, axis=0)
    gaps, magnitudes = np.diff(values, axis=0), np.abs(values[1:])
    is_close = (gaps >= min_relative_gap * magnitudes) & (gaps < _FLOAT32_RELATIVE_RANGE * magnitudes)
    # Equal values are no evidence for or against a gap above 0.
    gap_counts = np.count_nonzero(gaps >= min_relative_gap * magnitudes, axis=0) - np.sum(magnitudes == 0, axis=0)
    return is_close.sum(axis=0) >= np.maximum(_MIN_CLUSTERED_FRACTION * gap_counts, 1)


def _is_rounded(values: _Values) -> _CoordinateFlags:
    return (values != values.astype(np.float32)).any(axis=0)


def _predicts_advantage(values: Float[np.ndarray, " step"], batch: Batch, action_layout: Layout) -> bool:
    """Return whether, among `values` that are equal in float32, the best action depends on the unrounded value.

    The actions in `batch` are random, so otherwise their product with that value is uncorrelated with the reward.
    """
    _, first_indices, groups, counts = np.unique(
        values.astype(np.float32), return_index=True, return_inverse=True, return_counts=True
    )
    deviations = values - values[first_indices][groups]
    deviations -= (np.bincount(groups, deviations) / counts)[groups]
    deviations[np.abs(deviations) <= _FLOAT64_RELATIVE_ERROR * np.abs(values)] = 0
    features = action_layout.encode(batch.actions[:, : action_layout.size].astype(float), 0, 1)
    interactions = deviations[:, None] * (features - features.mean(axis=0))
    rewards = batch.rewards - batch.rewards.mean()
    targets = np.array([rewards, batch.following(rewards, np.zeros(len(batch.lengths)))])
    return bool((np.abs(targets @ interactions) > _MIN_Z_SCORE * np.sqrt(targets**2 @ interactions**2)).any())


def _make_precision_error(env_name: str, layout: Layout, values: _Values, index: int) -> InputError:
    part, columns = next(item for item in zip(layout.parts, layout.slices, strict=True) if index < item[1].stop)
    coordinate_values = values[:, index]
    offset = np.quantile(coordinate_values, 0.5, method="nearest")
    distances = np.abs(coordinate_values - offset)
    spread = distances[distances <= _FLOAT32_RELATIVE_RANGE * abs(offset)].max()
    return InputError(
        f"In the env {env_name}, coordinate {index - columns.start} of {part.format_name('observation')} stays within "
        f"{spread:.2g} of {offset:.12g}. A policy's input has float32 precision, which cannot resolve that range. "
        f"Subtract {offset:.7g} in the env or, if the variation is irrelevant, return float32."
    )
