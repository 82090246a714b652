"""Reject a batch that holds values from which no valid estimate can be computed."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import numpy as np

from rpgrad.errors import InputError, NonFiniteError, NoValue, RunError
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import MAX_TIMED_STEPS
from rpgrad.sampling.env_errors import format_time_limit_hint
from rpgrad.spaces import MASK_KEY, Spaces

_MIN_FAILURE_COUNT = 6  # so that random failures do not coincide at one step


def check_batch(batch: Batch, spaces: Spaces, env_name: str, disabled_time_limit: int | None = None) -> None:
    """Raise an error that names the env, the field and the step of the first invalid value in `batch`."""

    def has_error_through(index: int) -> bool:
        return bool(_find_validation_error(batch, spaces, index + 1))

    if has_error_through(batch.steps - 1):
        index = bisect_left(range(batch.steps), True, key=has_error_through)
        validation_error = _find_validation_error(batch, spaces, index + 1)
        step_number = batch.step_numbers[index] + 1
        arrays = (batch.observations, batch.actions, batch.rewards, *batch.channels.values())
        error_type = _get_error_type(*(array[index] for array in arrays))
        if spaces.find_validation_error(batch.observations[index]):
            step_number -= 1  # the previous step returned this observation
        location = f"at step {step_number}" if step_number else "after reset"
        message = f"In the env {env_name}, {validation_error} {location} of a rollout."
        if disabled_time_limit is not None and batch.step_numbers[index] >= disabled_time_limit:
            message += f" {format_time_limit_hint(disabled_time_limit)}"
        raise error_type(message)
    if disabled_time_limit is not None and _always_fails_at_step(batch, disabled_time_limit + 1):
        raise RunError(
            f"The env {env_name} raises an exception at step {disabled_time_limit + 1} of every rollout, and "
            f"failure_reward would count each as a failure. {format_time_limit_hint(disabled_time_limit)}"
        )
    is_nonterminal = batch.endings != Ending.TERMINATED
    last_observations = batch.last_observations[is_nonterminal]
    if spaces.find_observation_error(last_observations):
        for flat_observation, length in zip(last_observations, batch.lengths[is_nonterminal], strict=True):
            if validation_error := spaces.find_observation_error(flat_observation):
                error_type = _get_error_type(flat_observation)
                raise error_type(f"In the env {env_name}, {validation_error} at step {length} of a rollout.")
    if batch.duration is not None and batch.lengths.max() > MAX_TIMED_STEPS:
        raise InputError(
            f"A rollout of {env_name} exceeded {MAX_TIMED_STEPS:,} steps. "
            f"Check that info[{batch.duration!r}] is positive, and that gamma is the discount per unit of that time."
        )


def raise_if_mask_ignored(info: Mapping[str, Any], spaces: Spaces, env_name: str) -> None:
    """Raise if the `info` of a step holds an action mask, although the env's reset returned none."""
    if not spaces.masked and spaces.action.option_counts and info.get(MASK_KEY) is not None:
        raise InputError(
            f'The env {env_name} returns info["{MASK_KEY}"] from step but not from reset. Return it from both.'
        )


def raise_if_truncated(batch: Batch, env_name: str) -> None:
    """Raise `NoValue` if the env truncated any rollout in `batch`."""
    if (is_truncated := batch.endings == Ending.TRUNCATED).any():
        truncation_step = int(batch.lengths[is_truncated].min())
        error = NoValue(format_truncation_message(env_name, truncation_step))
        error.truncation_step = truncation_step
        raise error


def format_truncation_message(env_name: str, truncation_step: int) -> str:
    return (
        f"The env {env_name} truncates by itself (at step {truncation_step}), so later steps cannot be sampled and no "
        'unbiased estimate exists. If the truncation is the end of the task, pass truncation="end" '
        "(--truncation end). If it is only a time limit, implement it with Gymnasium's TimeLimit wrapper."
    )


def _always_fails_at_step(batch: Batch, step_number: int) -> bool:
    if batch.failures is None:
        return False
    failure_count = np.count_nonzero(batch.failures & (batch.lengths == step_number))
    return bool(_MIN_FAILURE_COUNT <= failure_count == np.count_nonzero(batch.lengths >= step_number))


def _get_error_type(*arrays: np.ndarray) -> type[RunError]:
    return RunError if all(np.isfinite(array).all() for array in arrays) else NonFiniteError


def _find_validation_error(batch: Batch, spaces: Spaces, step_count: int) -> str | None:
    """Describe an invalid value in the first `step_count` steps. Causes are checked before their effects."""
    if validation_error := spaces.find_validation_error(batch.observations[:step_count]):
        return validation_error
    fields = {"the policy's action": batch.actions, "the reward": batch.rewards}
    fields |= {f"info[{name!r}]": values for name, values in batch.channels.items()}
    for description, values in fields.items():
        if not np.isfinite(values[:step_count]).all():
            return f"{description} is not finite ({values[step_count - 1]})"
    if batch.duration is not None and (batch.channels[batch.duration][:step_count] < 0).any():
        return f"the duration info[{batch.duration!r}] is negative"
    return None
