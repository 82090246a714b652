"""Sampling of many rollouts in chunks, so that memory use is bounded."""

from collections.abc import Iterator

from rpgrad.errors import InputError, check_count
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.batch_validation import raise_if_truncated
from rpgrad.sampling.simulator import Simulator

MAX_ROLLOUTS = 50_000_000
_MIN_CHUNK_ROLLOUTS_PER_WORKER = 64
_MIN_CHUNK_STEP_ELEMENTS = 2**16  # in one step of all those rollouts, so that images need fewer of them
_TARGET_CHUNK_ELEMENTS = 2**21


def check_rollouts(rollouts: object) -> int:
    """Return `rollouts` as an int, or raise `InputError` unless it is an integer from 2 to `MAX_ROLLOUTS`."""
    if (count := check_count("rollouts", rollouts, minimum=2)) > MAX_ROLLOUTS:
        raise InputError(f"rollouts must be at most {MAX_ROLLOUTS:,}, not {count:,}.")
    return count


def iter_batches(simulator: Simulator, policy: Policy, requests: Requests) -> Iterator[Batch]:
    """Yield the rollouts of `requests` in order, as batches of complete groups. Raise if the env truncates one."""
    group_size = requests.group_size
    elements_per_step = simulator.spaces.flat_observation_size + simulator.spaces.action.size + 4
    min_rollout_count = min(_MIN_CHUNK_ROLLOUTS_PER_WORKER, max(_MIN_CHUNK_STEP_ELEMENTS // elements_per_step, 2))
    min_group_count = -(-min_rollout_count * simulator.options.workers // group_size)
    start_group = step_count = 0
    while start_group < requests.groups:
        max_group_count = _TARGET_CHUNK_ELEMENTS * start_group // (elements_per_step * step_count) if start_group else 0
        stop_group = start_group + max(min_group_count, min(4 * start_group, max_group_count))
        batch = simulator.sample(policy, requests[start_group * group_size : stop_group * group_size])
        raise_if_truncated(batch, simulator.name)
        start_group = stop_group
        step_count += batch.steps
        yield batch
