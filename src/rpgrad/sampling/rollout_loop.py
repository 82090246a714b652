"""The traced steps of rollouts on a compiled env, which the CPU sampler and the accelerator sampler share.

A fixed number of envs step in parallel. Before each scan, the idle envs start the next rollouts from a queue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Real, UInt32

from rpgrad.envs.compiled import CompiledEnv
from rpgrad.policies.noise import ActionNoise, generate_noise
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.requests import MAX_TIMED_STEPS, Requests
from rpgrad.sampling.traced_env import TracedEnv

# The columns of a packed request, which holds one entry of `Requests` as uint32 words.
_NOISE_WORDS, _ENV_KEY, _HORIZON, _ROLLOUT_INDEX = slice(0, 4), slice(4, 6), 6, 7
PACKED_REQUEST_SIZE = 8


class RolloutState[ArrayType = Array](NamedTuple):
    """The rollout in progress in one env, or those of all envs along a leading axis."""

    env_state: PyTree
    actor_state: PyTree
    packed_request: UInt32[ArrayType, "*env word"]
    step_index: UInt32[ArrayType, "*env"]
    remaining_time: Real[ArrayType, "*env"]  # negative if the env is idle
    terminated: Bool[ArrayType, "*env"]


class ScanOutput[ArrayType = Array](NamedTuple):
    """The output of a scan, or of several along a leading axis. A segment is what one env runs in one scan."""

    steps: Float[ArrayType, "*scan scan_step env column"]  # observation, action, reward, channels
    segments: Int[ArrayType, "*scan env 3"]  # rollout index, step count, terminated
    last_observations: Float[ArrayType, "*scan env observation_size"]


type ScanResult = tuple[RolloutState, jax.Array, ScanOutput]
"""The next states, the next `started_count`, and the output of a scan."""


@dataclass(frozen=True)
class RolloutLoop:
    """The static part of a sampling program. It excludes horizons and rollout counts, which never recompile."""

    traced_env: TracedEnv
    policy_spec: PolicySpec | None  # None if the host selects the actions
    env_count: int  # per device
    scan_length: int
    has_durations: bool = False
    unroll: int = 1

    @property
    def time_dtype(self) -> type[np.number]:
        return np.float32 if self.has_durations else np.int32

    def create_idle_states(self, device_count: int = 1) -> RolloutState[np.ndarray]:
        """Return the states of the envs of all devices before any rollout starts."""
        total_env_count = self.env_count * device_count
        return RolloutState(
            env_state=self.traced_env.create_zero_states(total_env_count),
            actor_state=self.policy_spec and self.policy_spec.create_zero_actor_states(total_env_count),
            packed_request=np.zeros((total_env_count, PACKED_REQUEST_SIZE), np.uint32),
            step_index=np.zeros(total_env_count, np.uint32),
            remaining_time=np.full(total_env_count, -1, self.time_dtype),
            terminated=np.zeros(total_env_count, bool),
        )

    def pack_requests(self, requests: Requests) -> UInt32[np.ndarray, "rollout word"]:
        """Return one packed request for each rollout, from the longest horizon to the shortest."""
        packed_requests = np.empty((len(requests), PACKED_REQUEST_SIZE), np.uint32)
        packed_requests[:, _NOISE_WORDS] = requests.noise_words()
        packed_requests[:, _ENV_KEY] = requests.env_keys
        packed_requests[:, _HORIZON] = requests.horizons.astype(self.time_dtype).view(np.uint32)
        packed_requests[:, _ROLLOUT_INDEX] = np.arange(len(requests))
        return packed_requests[requests.longest_first()]

    def bind_variables(self, variables: Sequence[jax.Array]) -> Callable[..., ScanResult]:
        """Return a function that takes the arguments of `start_rollouts` from `states` on, and then runs one scan.

        `variables` are the policy's flat variables followed by the env's arrays. Call this outside any loop, since
        XLA does not hoist their unpacking.
        """
        policy_spec = self.policy_spec
        assert policy_spec is not None
        actor, env = policy_spec.create_actor(variables[0]), self.traced_env.template.join(variables[1:])

        def select_action(noise: ActionNoise, actor_state: PyTree, flat_observation: jax.Array) -> PyTree:
            action, actor_state = actor.select_action(actor_state, flat_observation, noise)
            return action, policy_spec.spaces.action.scaling.to_env(action), actor_state

        def take_step(states: RolloutState, _: None) -> tuple[RolloutState, jax.Array]:
            # On a CPU, XLA vectorises only along the last axis, so the noise has the envs there.
            noise = jax.vmap(partial(generate_noise, policy_spec.noise_size), out_axes=-1)(
                states.packed_request[:, _NOISE_WORDS], states.step_index
            )
            flat_observations = self.compute_observations(env, states)
            actions, env_actions, actor_states = jax.vmap(select_action, (-1, 0, 0))(
                jax.lax.optimization_barrier(noise), states.actor_state, flat_observations
            )
            states, outputs = self.step_rollouts(env, states, env_actions, actor_states)
            return states, jnp.concatenate([flat_observations, actions, outputs], axis=1, dtype=jnp.float32)

        def run_scan(*arguments: Any) -> ScanResult:
            first_states, started_count = self.start_rollouts(env, actor.init_state(), *arguments)
            states, steps = jax.lax.scan(take_step, first_states, length=self.scan_length, unroll=self.unroll)
            output = ScanOutput(steps, get_segments(first_states, states), self.compute_observations(env, states))
            return states, started_count, output

        return run_scan

    def start_rollouts(
        self,
        env: CompiledEnv,
        actor_state: PyTree,
        states: RolloutState,
        queue: UInt32[Array, "request word"],
        started_count: jax.Array | int,
        queued_count: jax.Array,
    ) -> tuple[RolloutState, jax.Array]:
        """Start `queue[started_count:queued_count]` in the idle envs. Return the next states and `started_count`."""

        def start_rollout(state: RolloutState, packed_request: jax.Array, should_start: jax.Array) -> RolloutState:
            initial_state = RolloutState(
                env_state=self.traced_env.reset(env, packed_request[_ENV_KEY]),
                actor_state=actor_state,
                packed_request=packed_request,
                step_index=jnp.uint32(0),
                remaining_time=jax.lax.bitcast_convert_type(packed_request[_HORIZON], self.time_dtype),
                terminated=jnp.bool_(False),
            )
            return _select_tree(should_start, initial_state, state)

        is_idle = states.remaining_time < 0
        queue_indices = started_count + jnp.cumsum(is_idle, dtype=jnp.int32) - 1
        should_start = is_idle & (queue_indices < queued_count)
        states = jax.vmap(start_rollout)(states, queue.at[queue_indices].get(mode="clip"), should_start)
        return states, jnp.minimum(queue_indices[-1] + 1, queued_count)

    def step_rollouts(
        self, env: CompiledEnv, states: RolloutState, env_actions: jax.Array, actor_states: PyTree
    ) -> tuple[RolloutState, Float[Array, "env output"]]:
        """Step each env that is not idle. Return the next states, and the step's columns from the reward on."""

        def step_rollout(state: RolloutState, action: jax.Array, actor_state: PyTree) -> tuple[RolloutState, jax.Array]:
            packed_request, step_index = state.packed_request, state.step_index
            env_state, outputs, terminated = self.traced_env.step(
                env, state.env_state, action, packed_request[_ENV_KEY], step_index
            )
            duration = 1
            if self.has_durations:
                # A negative duration or too many steps ends the rollout, and `check_batch` then rejects the batch.
                duration = jnp.where((outputs[1] >= 0) & (step_index < MAX_TIMED_STEPS), outputs[1], jnp.inf)
            remaining_time = jnp.where(terminated, -1, state.remaining_time - duration)
            next_state = RolloutState(
                env_state, actor_state, packed_request, step_index + 1, remaining_time, terminated
            )
            return _select_tree(state.remaining_time >= 0, next_state, state), outputs

        return jax.vmap(step_rollout)(states, env_actions, actor_states)

    def compute_observations(self, env: CompiledEnv, states: RolloutState) -> Float[Array, "env observation_size"]:
        return jax.vmap(partial(self.traced_env.compute_flat_observation, env))(states.env_state)


def get_segments(first_states: RolloutState, states: RolloutState) -> Int[Array, "env 3"]:
    """Return `ScanOutput.segments` for the steps that led from `first_states` to `states`."""
    rollout_indices, step_counts = states.packed_request[:, _ROLLOUT_INDEX], states.step_index - first_states.step_index
    return jnp.stack([rollout_indices, step_counts, states.terminated], 1, dtype=jnp.int32)


def _select_tree(condition: jax.Array, true_tree: PyTree, false_tree: PyTree) -> PyTree:
    """Apply `jnp.where` to each pair of leaves. A leaf that both trees share needs no selection."""

    def select_leaf(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        return true_leaf if true_leaf is false_leaf else jnp.where(condition, true_leaf, false_leaf)

    return jax.tree.map(select_leaf, true_tree, false_tree)
