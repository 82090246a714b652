"""The sampler for a compiled env and a plain callable, which cannot be traced.

Python only calls the policy. One call of a program steps all envs, and starts the next rollouts in the idle ones.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from rpgrad.compilation import programs
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.callables import CallableVectorActor
from rpgrad.sampling.compiled import assemble_batch
from rpgrad.sampling.host import InterleavingSampler
from rpgrad.sampling.rollout_loop import PACKED_REQUEST_SIZE, RolloutLoop, ScanOutput, get_segments
from rpgrad.sampling.traced_env import TracedEnv
from rpgrad.sampling.vector_env import get_reset_seed
from rpgrad.simulators import global_rng

_ENV_COUNT = 128

# Each further array in a call costs as much as several steps, so the input and the output are tables of 32-bit words.
_REQUEST, _QUEUED_COUNT, _ACTION = slice(PACKED_REQUEST_SIZE), PACKED_REQUEST_SIZE, slice(PACKED_REQUEST_SIZE + 1, None)
_SEGMENT, _IS_ACTIVE, _IS_NEW, _VALUES = slice(3), 3, 4, slice(5, None)


@dataclass
class CompiledCallableSampler(InterleavingSampler):
    """A rollout has the same env noise as in `CompiledSampler`, so the results of the two can be paired."""

    traced_env: TracedEnv
    env_arrays: list[jax.Array]
    duration_channel: str | None
    max_env_count: int = field(default=_ENV_COUNT, kw_only=True)

    def _collect_batch(self, policy: Policy, requests: Requests, env_count: int, call_count: int) -> Batch:
        spaces, observation_size = self.traced_env.spaces, self.traced_env.spaces.flat_observation_size
        loop = RolloutLoop(self.traced_env, None, _ENV_COUNT, 1, self.duration_channel is not None)
        actor = CallableVectorActor(policy, spaces, requests, env_count, call_count, self.is_sequential)
        queue = np.concatenate([loop.pack_requests(requests), np.zeros((_ENV_COUNT, PACKED_REQUEST_SIZE), np.uint32)])
        start_order = requests.longest_first().tolist()
        state_leaves = jax.tree.leaves(loop.create_idle_states())
        inputs = np.zeros((_ENV_COUNT, _ACTION.start + spaces.action.size), np.uint32)
        actions = inputs[:env_count, _ACTION].view(np.float32)
        program = programs.compile_program(_advance_rollouts, loop, inputs, *state_leaves, *self.env_arrays)
        action_buffer, table_buffer = [], []
        started_count, active_indices = 0, []
        while active_indices or started_count < len(requests):
            # With a single env, the next rollout is queued only once that env is idle.
            is_blocked = env_count == 1 and active_indices
            inputs[0, _QUEUED_COUNT] = 0 if is_blocked else min(len(requests) - started_count, env_count)
            inputs[:, _REQUEST] = queue[started_count : started_count + _ENV_COUNT]
            state_leaves, table = program(inputs, *state_leaves, *self.env_arrays)
            table_buffer.append(table := np.asarray(table)[:env_count].copy())
            action_buffer.append(actions.copy())
            for env_index in table[:, _IS_NEW].nonzero()[0].tolist():
                rollout_index, started_count = start_order[started_count], started_count + 1
                if self.is_sequential:
                    global_rng.set_seed(get_reset_seed(requests.env_keys[rollout_index]))
                actor.start_rollout(env_index, rollout_index, len(table_buffer))
            active_indices = table[:, _IS_ACTIVE].nonzero()[0].tolist()
            actor.flat_observations = table[:, _VALUES].view(np.float32)[:, :observation_size]
            observations = spaces.observation.unflatten_each(actor.flat_observations)
            actions[:] = actor.select_flat_actions(active_indices, observations)
        # Each call returns the observations for the step that the next call takes.
        tables = np.array(table_buffer)
        values = tables[..., _VALUES].view(np.float32)
        observations, last_observations, outputs = np.split(values, [observation_size, 2 * observation_size], axis=2)
        steps = np.concatenate([observations[:-1], action_buffer[1:], outputs[1:]], axis=2)
        buffer = ScanOutput(steps[:, None], tables[1:, :, _SEGMENT], last_observations[1:])
        return assemble_batch(self.traced_env, requests, buffer, self.duration_channel)


def _advance_rollouts(loop: RolloutLoop, inputs: UInt32[Array, "env word"], *arrays: jax.Array) -> PyTree:
    """Take one step, and then start the queued rollouts. `arrays` are the state leaves and the env's arrays.

    Return the next state leaves and the output table. Its `_VALUES` are the observations after the starts, those
    before them, and the step's columns from the reward on.
    """
    structure = jax.tree.structure(loop.create_idle_states())
    first_states = structure.unflatten(arrays[: structure.num_leaves])
    env = loop.traced_env.template.join(arrays[structure.num_leaves :])
    states, outputs = loop.step_rollouts(env, first_states, inputs[:, _ACTION].view(jnp.float32), None)
    queued_count = inputs[0, _QUEUED_COUNT].astype(jnp.int32)
    next_states, _ = loop.start_rollouts(env, None, states, inputs[:, _REQUEST], 0, queued_count)
    observations = loop.compute_observations(env, next_states), loop.compute_observations(env, states)
    values = jnp.concatenate([*observations, outputs], axis=1, dtype=jnp.float32)
    is_active = next_states.remaining_time >= 0
    is_new = is_active & (states.remaining_time < 0)
    table = jnp.column_stack([get_segments(first_states, states), is_active, is_new, values.view(jnp.int32)])
    return jax.tree.leaves(next_states), table
