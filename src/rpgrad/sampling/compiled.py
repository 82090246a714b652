"""The sampler for a compiled env and an `Agent` that returns its batch on the host.

One call of the program fills one buffer of scans on each device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from rpgrad.compilation import programs
from rpgrad.parallel.devices import run_sharded
from rpgrad.policies.agent import Agent
from rpgrad.progress import advance_progress
from rpgrad.rollouts.batch import Batch, Ending, concatenate_ranges
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.rollout_loop import PACKED_REQUEST_SIZE, RolloutLoop, RolloutState, ScanOutput
from rpgrad.sampling.traced_env import TracedEnv

SCAN_LENGTH = 8
_TARGET_BUFFER_BYTES = 2**18
_MIN_BUFFER_SCANS, _MAX_BUFFER_SCANS = 16, 128
_QUEUED_REQUESTS_PER_ENV = 16


class _LoopState(NamedTuple):
    scan_count: Int[Array, ""]
    started_count: Int[Array, ""]  # the requests taken from the queue
    rollout_states: RolloutState
    buffer: ScanOutput


@dataclass(frozen=True)
class CompiledSampler:
    traced_env: TracedEnv
    env_arrays: list[jax.Array]
    env_count: int  # per device
    duration_channel: str | None
    device_count: int = 1

    def sample(self, agent: Agent, requests: Requests, /) -> Batch:
        """Run the rollouts in `requests` with `agent`."""
        has_durations = self.duration_channel is not None
        loop = RolloutLoop(self.traced_env, agent.spec, self.env_count, SCAN_LENGTH, has_durations)
        device = jax.local_devices()[0] if self.device_count > 1 else None
        packed_requests = loop.pack_requests(requests)
        queue_capacity = _QUEUED_REQUESTS_PER_ENV * self.env_count
        # Round-robin assignment from the longest horizon to the shortest balances the load of the devices.
        pending_requests = [packed_requests[index :: self.device_count] for index in range(self.device_count)]
        state_leaves = jax.tree.leaves(loop.create_idle_states(self.device_count))
        buffers: list[list[np.ndarray]] = []
        has_work = True
        while has_work:
            queues = np.zeros((self.device_count, queue_capacity, PACKED_REQUEST_SIZE), np.uint32)
            for queue, device_requests in zip(queues, pending_requests, strict=True):
                queue[: len(device_requests)] = device_requests[:queue_capacity]
            pending_counts = np.array([len(device_requests) for device_requests in pending_requests], np.int32)
            arguments = (agent.numbers, *self.env_arrays, queues, pending_counts, *state_leaves)
            program = programs.compile_program(_fill_buffers, (loop, self.device_count), *arguments, device=device)
            state_leaves, statuses, *buffer_arrays = program(*arguments)
            buffer_arrays = [np.asarray(array) for array in buffer_arrays]
            has_work = False
            for device_index, status in enumerate(np.asarray(statuses).reshape(-1, 3).tolist()):
                scan_count, started_count, is_running = status
                buffers.append(
                    [array[device_index * _count_buffer_scans(loop) :][:scan_count] for array in buffer_arrays]
                )
                pending_requests[device_index] = pending_requests[device_index][started_count:]
                has_work = has_work or is_running or len(pending_requests[device_index]) > 0
        buffer = ScanOutput(*map(np.concatenate, zip(*buffers, strict=True)))
        return assemble_batch(self.traced_env, requests, buffer, self.duration_channel)


def assemble_batch(
    traced_env: TracedEnv, requests: Requests, buffer: ScanOutput[np.ndarray], duration_channel: str | None
) -> Batch:
    """Return the steps in `buffer`, sorted by rollout and then by step."""
    _, scan_length, env_count, _ = buffer.steps.shape
    rollout_indices, step_counts, terminated = buffer.segments.reshape(-1, 3).T
    segment_indices = np.flatnonzero(step_counts)
    segment_indices = segment_indices[np.argsort(rollout_indices[segment_indices], kind="stable")]
    rollout_indices, step_counts = rollout_indices[segment_indices], step_counts[segment_indices]
    scan_indices, env_indices = np.divmod(segment_indices, env_count)
    segment_starts = scan_indices * scan_length * env_count + env_indices
    step_indices = concatenate_ranges(segment_starts, step_counts, env_count)
    steps = buffer.steps.reshape(-1, buffer.steps.shape[-1]).take(step_indices, axis=0)
    advance_progress(len(steps))
    last_segments = segment_indices[np.cumsum(np.bincount(rollout_indices)) - 1]
    return Batch(
        requests,
        np.bincount(rollout_indices, step_counts).astype(int),
        np.where(terminated[last_segments], Ending.TERMINATED, Ending.HORIZON),
        buffer.last_observations.reshape(-1, buffer.last_observations.shape[-1])[last_segments],
        *traced_env.columns.split(steps),
        duration_channel,
    )


def _count_buffer_scans(loop: RolloutLoop) -> int:
    scan_bytes = np.dtype(np.float32).itemsize * loop.scan_length * loop.env_count * loop.traced_env.columns.size
    return min(max(_TARGET_BUFFER_BYTES // scan_bytes, _MIN_BUFFER_SCANS), _MAX_BUFFER_SCANS)


def _fill_buffers(static: tuple[RolloutLoop, int], *arguments: jax.Array) -> PyTree:
    """Run `_fill_buffer` on each device. The policy and the env are replicated, and the other arguments are sharded."""
    loop, device_count = static
    replicated_count = 1 + len(loop.traced_env.template.shapes)
    replicated, sharded = arguments[:replicated_count], arguments[replicated_count:]
    return run_sharded(device_count, partial(_fill_buffer, loop), replicated, sharded)


def _fill_buffer(loop: RolloutLoop, replicated: Sequence[jax.Array], sharded: Sequence[jax.Array]) -> PyTree:
    """Run scans until the buffer is full, all rollouts have ended, or the host must refill the queue.

    Return the leaves of the rollout states, the status (scan count, started count, whether any rollout is still
    running), and the arrays of the buffer.
    """
    queues, pending_counts, *state_leaves = sharded
    queue, pending_count = queues[0], pending_counts[0]
    queued_count = jnp.minimum(pending_count, len(queue))
    run_bound_scan = loop.bind_variables(replicated)

    def run_scan(loop_state: _LoopState) -> _LoopState:
        scan_count, started_count, states, buffer = loop_state
        states, started_count, output = run_bound_scan(states, queue, started_count, queued_count)
        buffer = jax.tree.map(
            lambda array, update: jax.lax.dynamic_update_index_in_dim(array, update, scan_count, 0),
            buffer,
            output,
        )
        return _LoopState(scan_count + 1, started_count, states, buffer)

    def should_continue(loop_state: _LoopState) -> jax.Array:
        scan_count, started_count, states, _ = loop_state
        is_draining = (started_count == pending_count) & jnp.any(states.remaining_time >= 0)
        return (scan_count < _count_buffer_scans(loop)) & ((started_count < queued_count) | is_draining)

    buffer = ScanOutput(
        jnp.zeros((_count_buffer_scans(loop), SCAN_LENGTH, loop.env_count, loop.traced_env.columns.size), jnp.float32),
        jnp.zeros((_count_buffer_scans(loop), loop.env_count, 3), jnp.int32),
        jnp.zeros(
            (_count_buffer_scans(loop), loop.env_count, loop.traced_env.spaces.flat_observation_size), jnp.float32
        ),
    )
    states = jax.tree.unflatten(jax.tree.structure(loop.create_idle_states()), state_leaves)
    loop_state = _LoopState(jnp.int32(0), jnp.int32(0), states, buffer)
    scan_count, started_count, states, buffer = jax.lax.while_loop(should_continue, run_scan, loop_state)
    status = jnp.stack([scan_count, started_count, jnp.any(states.remaining_time >= 0)])
    return jax.tree.leaves(states), status, *buffer
