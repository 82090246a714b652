"""The sampler for many rollouts on a GPU. One call runs them all, and their steps never leave the device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from rpgrad.compilation import programs
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Ending
from rpgrad.rollouts.device_batch import DeviceArrays, DeviceBatch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.batch_validation import check_batch
from rpgrad.sampling.rollout_loop import PACKED_REQUEST_SIZE, RolloutLoop, RolloutState
from rpgrad.sampling.traced_env import TracedEnv
from rpgrad.spaces import Spaces

MAX_STEP_CAPACITY, MAX_BUFFER_BYTES = 2**23, 2**29
ROLLOUT_CAPACITY = 2**16
LIGHT_ENV_COUNT, HEAVY_ENV_COUNT = 8192, 1024
HEAVY_STATE_SIZE = 128  # scalars; a larger state suggests a physics engine, whose steps fill a GPU sooner
MIN_STEPS_PER_ENV = 32
SCAN_LENGTH, UNROLL = 16, 4


@dataclass(frozen=True)
class AcceleratorSampler:
    env_name: str
    traced_env: TracedEnv
    host_env_arrays: list[jax.Array]
    device: jax.Device
    count_steps: Callable[[int], None]

    @cached_property
    def env_count(self) -> int:
        state_size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.traced_env.state_shapes))
        return HEAVY_ENV_COUNT if state_size > HEAVY_STATE_SIZE else LIGHT_ENV_COUNT

    @cached_property
    def step_capacity(self) -> int:
        return min(MAX_STEP_CAPACITY, 2 ** int(math.log2(MAX_BUFFER_BYTES / (4 * self.traced_env.columns.size))))

    @cached_property
    def _env_arrays(self) -> list[jax.Array]:
        return jax.device_put(self.host_env_arrays, self.device)

    def is_worthwhile(self, requests: Requests) -> bool:
        """Return whether `requests` are enough to beat the CPU, and each of their groups fits the buffers."""
        longest_group = requests.group_size * (requests.horizons.max() + 1)
        fits = longest_group <= self.step_capacity and requests.group_size <= ROLLOUT_CAPACITY
        has_enough_steps = requests.horizons.sum() >= MIN_STEPS_PER_ENV * self.env_count
        return len(requests) >= self.env_count // 4 and bool(fits and has_enough_steps)

    def iter_batches(self, agent: Agent, requests: Requests) -> Iterator[DeviceBatch]:
        """Yield validated batches of whole groups that together answer `requests`, in order."""
        group_size = requests.group_size
        group_ends = np.cumsum(requests.horizons.astype(int) + 1)[group_size - 1 :: group_size]
        start = 0
        while start < requests.groups:
            step_limit = self.step_capacity + (group_ends[start - 1] if start else 0)
            stop = min(int(group_ends.searchsorted(step_limit, "right")), start + ROLLOUT_CAPACITY // group_size)
            yield self._sample(agent, requests[start * group_size : stop * group_size])
            start = stop

    def _sample(self, agent: Agent, requests: Requests) -> DeviceBatch:
        loop = RolloutLoop(self.traced_env, agent.spec, self.env_count, SCAN_LENGTH, unroll=UNROLL)
        rollout_count, max_lengths = len(requests), requests.horizons.astype(int) + 1
        queue = np.zeros((ROLLOUT_CAPACITY, PACKED_REQUEST_SIZE), np.uint32)
        offsets = np.zeros(ROLLOUT_CAPACITY, np.int32)
        queue[:rollout_count], offsets[:rollout_count] = (
            loop.pack_requests(requests),
            max_lengths.cumsum() - max_lengths,
        )
        inputs = jax.device_put((queue, offsets, np.int32(rollout_count), agent.numbers), self.device)
        arguments, static = (*inputs, *self._env_arrays), (loop, self.step_capacity)
        arrays, is_valid = programs.compile_program(_run_rollouts, static, *arguments, device=self.device)(*arguments)
        lengths, endings, is_valid = jax.device_get((arrays.lengths, arrays.endings, is_valid))
        lengths, endings = lengths[:rollout_count].astype(int), endings[:rollout_count]
        batch = DeviceBatch(requests, lengths, endings, self.traced_env.columns, arrays)
        self.count_steps(batch.steps)
        if not is_valid:
            check_batch(batch.copy_to_host(), self.traced_env.spaces, self.env_name)
        return batch


def _run_rollouts(
    static: tuple[RolloutLoop, int],
    queue: jax.Array,
    offsets: jax.Array,
    rollout_count: jax.Array,
    *variables: jax.Array,
) -> tuple[DeviceArrays, jax.Array]:
    """Return the filled buffers, and whether `check_batch` would accept them."""
    loop, step_capacity = static
    spaces, rollout_capacity = loop.traced_env.spaces, len(offsets)
    scan_steps = jnp.arange(loop.scan_length, dtype=jnp.int32)[:, None]

    run_bound_scan = loop.bind_variables(variables)

    type Carry = tuple[RolloutState, jax.Array, DeviceArrays, jax.Array]

    def run_scan(carry: Carry) -> Carry:
        states, started_count, arrays, is_valid = carry
        states, started_count, output = run_bound_scan(states, queue, started_count, rollout_count)
        rollout_indices, step_counts, terminated = output.segments.T
        lengths, is_step = states.step_index.astype(jnp.int32), scan_steps < step_counts
        # An index past the end of a buffer drops the write.
        step_indices = jnp.where(is_step, offsets[rollout_indices] + lengths - step_counts + scan_steps, step_capacity)
        rollout_indices = jnp.where(step_counts > 0, rollout_indices, rollout_capacity)
        endings = jnp.where(terminated, Ending.TERMINATED.value, Ending.HORIZON.value).astype(jnp.int32)
        arrays = arrays._replace(
            steps=arrays.steps.at[step_indices].set(output.steps, mode="drop"),
            lengths=arrays.lengths.at[rollout_indices].set(lengths, mode="drop"),
            endings=arrays.endings.at[rollout_indices].set(endings, mode="drop"),
            last_observations=arrays.last_observations.at[rollout_indices].set(output.last_observations, mode="drop"),
        )
        is_valid &= jnp.all(_are_valid(output.steps, spaces, has_action=True), where=is_step)
        is_bootstrapped = (step_counts > 0) & (terminated == 0)
        is_valid &= jnp.all(_are_valid(output.last_observations, spaces, has_action=False), where=is_bootstrapped)
        return states, started_count, arrays, is_valid

    def has_work(carry: Carry) -> jax.Array:
        return (carry[1] < rollout_count) | jnp.any(carry[0].remaining_time >= 0)

    arrays = DeviceArrays(
        jnp.zeros((step_capacity, loop.traced_env.columns.size), jnp.float32),
        offsets,
        *jnp.zeros((2, rollout_capacity), jnp.int32),
        jnp.zeros((rollout_capacity, spaces.flat_observation_size), jnp.float32),
    )
    states = jax.tree.map(
        lambda leaf: jnp.full(leaf.shape, leaf.flat[0] if leaf.size else 0), loop.create_idle_states()
    )
    return jax.lax.while_loop(has_work, run_scan, (states, jnp.int32(0), arrays, jnp.bool_(True)))[2:]


def _are_valid(rows: jax.Array, spaces: Spaces, has_action: bool) -> jax.Array:
    """Return whether each of `rows`, which start with a flat observation, needs no closer look on the host."""
    layout = spaces.observation
    indices = rows[..., layout.continuous_size : layout.size]
    is_valid = jnp.isfinite(rows).all(-1) & ((indices >= 0) & (indices < np.array(layout.option_counts))).all(-1)
    if spaces.masked and has_action:
        is_valid &= (rows[..., layout.size : spaces.flat_observation_size] >= 0).all(-1)
        flags = spaces.get_allowed_options(rows)
        for options in jnp.split(flags, np.cumsum(spaces.action.option_counts[:-1], dtype=int), axis=-1):
            is_valid &= options.any(-1)
    return is_valid
