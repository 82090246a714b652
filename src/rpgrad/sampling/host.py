"""The host sampler, which steps envs from Python and starts the next rollout in an env as soon as one ends."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rpgrad.errors import Error, InputError, RunError, make_run_error, make_unknown_name_error
from rpgrad.policies.agent import Agent, Policy
from rpgrad.progress import advance_progress
from rpgrad.rollouts.batch import Batch, Ending, concatenate_ranges
from rpgrad.rollouts.requests import MAX_TIMED_STEPS, Requests
from rpgrad.sampling.batch_validation import raise_if_mask_ignored
from rpgrad.sampling.callables import CallableVectorActor
from rpgrad.sampling.env_errors import make_contract_error, make_reset_error, make_step_error
from rpgrad.sampling.vector_actor import VectorActor, create_vector_actor
from rpgrad.sampling.vector_env import StepError, VectorEnv, get_reset_seed
from rpgrad.simulators import global_rng
from rpgrad.simulators.options import Options
from rpgrad.simulators.returned_values import (
    EnvContractError,
    check_step_result,
    convert_reward,
)
from rpgrad.spaces import MASK_KEY, Spaces


@dataclass(kw_only=True)
class InterleavingSampler(abc.ABC):
    """A sampler that runs Python code at each step, for several rollouts at once unless that code forbids it.

    Attributes:
        max_env_count: the most rollouts that run at once.
        uses_global_rng: whether the env or a policy is known to draw from the global generators. Interleaved rollouts
            would share those, so they then run one at a time, and each seeds them.
    """

    max_env_count: int
    uses_global_rng: bool = False
    _last_policy: Policy | None = None
    _last_policy_call_count: int = 0

    @property
    def is_sequential(self) -> bool:
        return self.uses_global_rng or self.max_env_count == 1

    def sample(self, policy: Policy, requests: Requests) -> Batch:
        """Run the rollouts in `requests` with `policy`."""
        if not self.is_sequential:
            with global_rng.preserve_state() as has_global_rng_changed:
                try:
                    batch = self._run_rollouts(policy, requests, min(self.max_env_count, len(requests)))
                    if not has_global_rng_changed():
                        return batch
                except InputError:  # such as a replay that differs because of a draw
                    if not has_global_rng_changed():
                        raise
            self.uses_global_rng = True
        with global_rng.preserve_state(is_exclusive=self.uses_global_rng):
            return self._run_rollouts(policy, requests, 1)

    def _run_rollouts(self, policy: Policy, requests: Requests, env_count: int) -> Batch:
        call_count = self._last_policy_call_count if policy is self._last_policy else 0
        batch = self._collect_batch(policy, requests, env_count, call_count)
        self._last_policy, self._last_policy_call_count = policy, call_count + batch.steps
        return batch

    @abc.abstractmethod
    def _collect_batch(self, policy: Policy, requests: Requests, env_count: int, call_count: int) -> Batch:
        """Run `requests` in `env_count` envs. `call_count` is the number of calls to `policy` in earlier batches."""


@dataclass
class HostSampler(InterleavingSampler):
    """Runs rollouts in `vector_env`, with an agent or a plain callable.

    Attributes:
        policy_batch_size: an agent is always called with this many observations, so that its rounding depends on
            neither the rollout count nor the env count.
        episode_steps: the env's time limit, if it has one.
    """

    env_name: str
    vector_env: VectorEnv
    spaces: Spaces
    options: Options
    policy_batch_size: int
    episode_steps: int | None = None

    def _collect_batch(self, policy: Policy, requests: Requests, env_count: int, call_count: int) -> Batch:
        actor = (
            create_vector_actor(policy, requests, self.policy_batch_size)
            if isinstance(policy, Agent)
            else CallableVectorActor(policy, self.spaces, requests, env_count, call_count)
        )
        with self.vector_env.activate(env_count):
            return _BatchCollector(self, actor, requests, env_count).collect_batch()


class _BatchCollector:
    """The state of one batch during sampling.

    Each vector step records an entry for every env, active or not, at the buffer index
    `vector_step_index * env_count + env_index`.
    """

    def __init__(self, sampler: HostSampler, actor: VectorActor, requests: Requests, env_count: int) -> None:
        self.sampler, self.actor, self.requests, self.env_count = sampler, actor, requests, env_count
        self.is_observation_flat = sampler.spaces.is_observation_flat
        self.flat_size = sampler.spaces.flat_observation_size
        self.pending_rollouts = requests.longest_first().tolist()[::-1]  # a stack
        self.vector_step_index = 0
        # Indexed by env.
        self.rollout_indices = [0] * env_count
        self.remaining_times = [0.0] * env_count
        self.observations: list[Any] = [None] * env_count
        self.flat_observations = actor.flat_observations[:env_count]  # a view of the actor's input
        # Indexed by rollout.
        self.first_buffer_indices, self.lengths, self.endings = np.zeros((3, len(requests)), int)
        self.failures = np.zeros(len(requests), bool)
        self.last_observations = np.zeros((len(requests), sampler.spaces.flat_observation_size), np.float32)
        # Indexed by vector step.
        self.observation_buffer: list[bytes] = []
        self.action_buffer: list[np.ndarray] = []
        self.env_action_buffer: list[Any] = []  # for error messages
        # Indexed by buffer index.
        self.reward_buffer: list[float] = []
        self.channel_buffers: list[list[float]] = [[] for _ in sampler.options.channels]

    def collect_batch(self) -> Batch:
        try:
            active_indices = [env_index for env_index in range(self.env_count) if self._start_next_rollout(env_index)]
            while active_indices:
                for env_index, ending in self._step_envs(active_indices).items():
                    self._end_rollout(env_index, ending)
                    if not self._start_next_rollout(env_index):
                        active_indices.remove(env_index)
            return self._assemble_batch()
        except Error:
            raise
        except EnvContractError as error:
            raise make_contract_error(self.sampler.env_name, error) from None
        except Exception as error:
            message = f"The env {self.sampler.env_name} failed: {type(error).__name__}: {error}"
            raise make_run_error(message, error) from error

    def _start_next_rollout(self, env_index: int) -> bool:
        """Start a pending rollout in env `env_index`. Return False if none is pending."""
        if not self.pending_rollouts:
            return False
        rollout_index = self.rollout_indices[env_index] = self.pending_rollouts.pop()
        env_key = self.requests.env_keys[rollout_index]
        if self.sampler.is_sequential:
            global_rng.set_seed(get_reset_seed(env_key))
        try:
            observation, info = self.sampler.vector_env.reset(env_index, env_key)
        except Error, EnvContractError:
            raise
        except (Exception, SystemExit) as error:
            raise make_reset_error(self.sampler.env_name, error, get_reset_seed(env_key)) from error
        if (noise_keys := self.requests.step_noise_keys) is not None:
            self.sampler.vector_env.seed_step_noise(env_index, noise_keys[rollout_index])
            if self.sampler.is_sequential:
                global_rng.set_seed(get_reset_seed(noise_keys[rollout_index]))
        self.observations[env_index] = observation
        self.flat_observations[env_index] = self._flatten_observation(observation, info, is_last=False)
        self.actor.start_rollout(env_index, rollout_index, self.vector_step_index)
        self.remaining_times[env_index] = float(self.requests.horizons[rollout_index])
        self.first_buffer_indices[rollout_index] = self.vector_step_index * self.env_count + env_index
        return True

    def _step_envs(self, active_indices: list[int]) -> dict[int, Ending]:
        """Step each env in `active_indices`. Return the `Ending` of each env whose rollout ended, by env index."""
        # This is the hot loop, in which locals are faster than attributes.
        sampler, observations, remaining_times = self.sampler, self.observations, self.remaining_times
        flat_observations, is_flat, flat_size = self.flat_observations, self.is_observation_flat, self.flat_size
        has_channels = bool(self.channel_buffers)
        self.observation_buffer.append(flat_observations.tobytes())
        sampled_actions, env_actions = self.actor.select_actions(self.vector_step_index, active_indices, observations)
        self.action_buffer.append(sampled_actions)
        self.env_action_buffer.append(env_actions)
        self.vector_step_index += 1
        rewards, endings = [0.0] * self.env_count, {}
        for channel_buffer in self.channel_buffers:
            channel_buffer += rewards  # zeros, which `_record_channels` overwrites
        results = sampler.vector_env.step(active_indices, env_actions)
        for result, env_index in zip(results, active_indices):  # noqa: B905  (strict is slow)
            try:
                observation, reward, terminated, truncated, info = result
            except TypeError, ValueError:
                rewards[env_index], endings[env_index] = self._handle_failure(result, env_index), Ending.TERMINATED
                continue
            observations[env_index] = observation
            rewards[env_index] = reward if type(reward) is float else convert_reward(reward)
            duration = self._record_channels(info, env_index) if has_channels else 1.0
            remaining_time = remaining_times[env_index] = remaining_times[env_index] - duration
            if terminated or truncated or remaining_time < 0.0:
                endings[env_index] = self._classify_ending(terminated, truncated)
                raise_if_mask_ignored(info, sampler.spaces, sampler.env_name)
            try:
                # The assignment rejects any other wrong shape, but would broadcast one element or one row.
                if is_flat and (flat_size == 1 or len(observation) == flat_size):
                    flat_observations[env_index] = observation
                    continue
            except TypeError, ValueError:
                pass
            flat_observations[env_index] = self._flatten_observation(observation, info, env_index in endings)
        self.reward_buffer += rewards
        return endings

    def _handle_failure(self, result: Any, env_index: int) -> float:
        """Return the reward of a step whose `result` is not five values, or raise without `failure_reward`."""
        if not isinstance(result, StepError):
            check_step_result(result)
        sampler, rollout_index = self.sampler, self.rollout_indices[env_index]
        if sampler.options.failure_reward is not None and not isinstance(result.error, SystemExit):
            self.failures[rollout_index] = True
            return float(sampler.options.failure_reward)
        actions = [row[env_index] for row in self.env_action_buffer[-self._count_rollout_steps(env_index) :]]
        seed = get_reset_seed(self.requests.env_keys[rollout_index])
        disabled_limit = None if sampler.options.truncation == "end" else sampler.episode_steps
        raise make_step_error(sampler.env_name, result.error, seed, actions, disabled_limit) from result.error

    def _flatten_observation(self, observation: Any, info: dict[str, Any], is_last: bool) -> np.ndarray:
        spaces, mask = self.sampler.spaces, None
        if spaces.masked and is_last:  # no action follows, so the env need not return a mask
            mask = np.ones(spaces.action.option_count)
        elif spaces.masked and not spaces.mask_in_observation and (mask := info.get(MASK_KEY)) is None:
            raise InputError(f'The env {self.sampler.env_name} returns info["{MASK_KEY}"] at some steps only.')
        try:
            flat_observation = spaces.flatten_observation(observation, mask)
        except (LookupError, TypeError, ValueError) as error:
            reason = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(
                f"The env {self.sampler.env_name} returned an invalid observation or mask: {reason}"
            ) from error
        if spaces.masked and spaces.has_empty_mask(flat_observation):
            raise RunError(f"The env {self.sampler.env_name} returned an action mask that allows no action.")
        return flat_observation

    def _record_channels(self, info: dict[str, Any], env_index: int) -> float:
        """Record the channels in `info` for the current step of env `env_index`, and return the step's duration."""
        options, index_from_end = self.sampler.options, env_index - self.env_count
        for name, channel_buffer in zip(options.channels, self.channel_buffers, strict=True):
            if name not in info:
                raise make_unknown_name_error("entry of the env's info", name, map(str, info))
            channel_buffer[index_from_end] = float(info[name])
        if options.duration is None:
            return 1
        duration = self.channel_buffers[0][index_from_end]
        # A negative duration or too many steps ends the rollout, and `check_batch` then rejects the batch.
        return duration if duration >= 0 and self._count_rollout_steps(env_index) <= MAX_TIMED_STEPS else math.inf

    def _classify_ending(self, terminated: bool, truncated: bool) -> Ending:
        if terminated or (truncated and self.sampler.options.truncation == "end"):
            return Ending.TERMINATED
        return Ending.TRUNCATED if truncated else Ending.HORIZON

    def _count_rollout_steps(self, env_index: int) -> int:
        first_buffer_index = int(self.first_buffer_indices[self.rollout_indices[env_index]])
        return self.vector_step_index - first_buffer_index // self.env_count

    def _end_rollout(self, env_index: int, ending: Ending) -> None:
        rollout_index = self.rollout_indices[env_index]
        self.lengths[rollout_index] = length = self._count_rollout_steps(env_index)
        advance_progress(length)
        self.endings[rollout_index] = ending
        self.last_observations[rollout_index] = self.flat_observations[env_index]

    def _assemble_batch(self) -> Batch:
        """Return the recorded steps, sorted by rollout and then by step."""
        options, buffer_length = self.sampler.options, self.vector_step_index * self.env_count
        buffer_indices = concatenate_ranges(self.first_buffer_indices, self.lengths, self.env_count)
        scalar_buffers = (self.reward_buffer, *self.channel_buffers)
        rewards, *channels = (np.array(buffer).take(buffer_indices) for buffer in scalar_buffers)
        observations = np.frombuffer(b"".join(self.observation_buffer), np.float32).reshape(buffer_length, -1)
        actions = np.array(self.action_buffer, np.float32)[:, : self.env_count].reshape(buffer_length, -1)
        return Batch(
            requests=self.requests,
            lengths=self.lengths,
            endings=self.endings,
            last_observations=self.last_observations,
            observations=observations.take(buffer_indices, axis=0),
            actions=actions.take(buffer_indices, axis=0),
            rewards=rewards,
            channels=dict(zip(options.channels, channels, strict=True)),
            duration=options.duration,
            failures=None if options.failure_reward is None else self.failures,
        )
