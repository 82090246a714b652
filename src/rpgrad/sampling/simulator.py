"""An env that is open for sampling, and the selection of a sampler for the env and the policy."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool
from threadpoolctl import threadpool_limits

from rpgrad.compilation import programs
from rpgrad.envs.compiled import CompiledEnv
from rpgrad.errors import InputError
from rpgrad.parallel.devices import replicate_arrays
from rpgrad.policies.agent import Agent, Policy, PolicyLike
from rpgrad.progress import advance_progress
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.accelerator import AcceleratorSampler
from rpgrad.sampling.batch_validation import check_batch
from rpgrad.sampling.compiled import CompiledSampler
from rpgrad.sampling.compiled_callable import CompiledCallableSampler
from rpgrad.sampling.drift_audit import DRIFT_FINDING, has_batch_drift
from rpgrad.sampling.gym_samplers import GymSamplers
from rpgrad.sampling.gym_workers import GymWorker, GymWorkerSampler
from rpgrad.sampling.host import HostSampler
from rpgrad.sampling.replay_audit import ReplayAudit
from rpgrad.sampling.traced_env import TracedEnv
from rpgrad.sampling.workers import WorkerSampler, make_borrowed_env_error
from rpgrad.simulators import global_rng, host
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.options import Options
from rpgrad.simulators.resolve import EnvLike, EnvSource, resolve_env
from rpgrad.simulators.validation.diagnosis import make_dependence_error
from rpgrad.simulators.validation.independence import Assessment
from rpgrad.simulators.working_directory import preserve_directory
from rpgrad.spaces import Spaces
from rpgrad.type_aliases import StrPath

log = logging.getLogger("rpgrad")

COMPILED_ENV_COUNT = 32
ACCELERATOR_ENV_COUNT = 2048
_PROBE_FRACTION, _MIN_PROBE_STEPS, _MAX_PROBE_STEPS = 1 / 250, 4, 32  # validation takes about six times as many


class Sampler(Protocol):
    def sample(self, policy: Any, requests: Requests, /) -> Batch:
        """Run the rollouts in `requests`, without validation. Each sampler supports its own types of `policy`."""


class Simulator:
    """An env and its samplers. `open_simulator` creates one.

    Attributes:
        spaces: the env's observation and action spaces.
        episode_steps: the length at which other libraries truncate an episode, if the env has one.
        allowed: the env's table of action masks, if it has one.
        step_count: the env steps taken so far, for any purpose.
        failure_count: how many steps of the batches from `sample` raised an exception that `failure_reward` replaced.
    """

    step_count: int = 0
    failure_count: int = 0
    spaces: Spaces
    episode_steps: int | None
    allowed: Bool[np.ndarray, "state action"] | None = None
    _accelerator: AcceleratorSampler | None = None
    _gym_samplers: GymSamplers | None = None
    _assessment = Assessment()
    _audit: ReplayAudit | None = None
    _agent_sampler: Sampler
    _callable_sampler: Sampler

    def __init__(self, source: EnvSource, options: Options, exit_stack: ExitStack) -> None:
        self.source, self.name, self.options = source, source.name, options
        if isinstance(source.env, CompiledEnv):
            self._open_compiled_env(source.env)
        else:
            self._open_host_env(source.env, exit_stack)
        if options.workers > 1 or options.ray is not None:
            self._open_workers(exit_stack)
        if not self.is_compiled:
            self._validate_host_env(exit_stack)

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.source.env, CompiledEnv)

    def sample(self, policy: Policy, requests: Requests) -> Batch:
        """Run the rollouts in `requests` and validate the batch. `policy` is a result of `prepare_policy`."""
        batch = self._sample_unchecked(policy, requests)
        self.failure_count += 0 if batch.failures is None else int(batch.failures.sum())
        check_batch(batch, self.spaces, self.name, None if self.options.truncation == "end" else self.episode_steps)
        if self._assessment.is_random and has_batch_drift(batch):
            raise make_dependence_error(self.name, DRIFT_FINDING)
        if self._audit:
            self._audit.audit_batch(policy, batch)
        return batch

    def get_accelerator(self, requests: Requests) -> AcceleratorSampler | None:
        """Return the GPU's sampler if it would run `requests` for an `Agent` faster than the CPU."""
        return self._accelerator if self._accelerator and self._accelerator.is_worthwhile(requests) else None

    def get_sampler(self, policy: Policy) -> Sampler:
        return self._agent_sampler if isinstance(policy, Agent) else self._callable_sampler

    def prepare_policy(self, policy: PolicyLike | StrPath) -> Policy:
        """Return an agent or a policy module as an `Agent` for this env's spaces, and a plain callable unchanged."""
        if isinstance(policy, Agent):
            return policy.on(self.spaces)
        if isinstance(policy, eqx.Module):
            return Agent.from_module(policy, self.spaces, allowed=self.allowed)
        if not callable(policy):
            raise InputError(
                f"policy must be an Agent, a policy module or an observation -> action callable, not {policy!r}."
            )
        return policy

    def prepare_agent(self, policy: PolicyLike | StrPath) -> Agent:
        """Return `prepare_policy(policy)`, and raise `InputError` if it has no parameters."""
        if not isinstance(agent := self.prepare_policy(policy), Agent):
            raise InputError("policy is a plain callable, which has no parameters. Pass run.policy or a policy module.")
        return agent

    def prepare_sampling(self) -> None:
        """Start the workers or create the envs for an agent's first batch, so that this is not timed as sampling."""
        sampler = self._agent_sampler
        if isinstance(sampler, WorkerSampler):
            sampler.start_workers()
        elif self._gym_samplers and isinstance(sampler, HostSampler) and not sampler.is_sequential:
            self._gym_samplers.pool.open_instances(sampler.max_env_count)

    def _sample_unchecked(self, policy: Policy, requests: Requests) -> Batch:
        batch = self.get_sampler(policy).sample(policy, requests)
        self.step_count += batch.steps + len(requests) * self._assessment.isolation.episode_step_count
        return batch

    def _count_steps(self, step_count: int) -> None:
        self.step_count += step_count
        advance_progress(step_count)

    def _open_compiled_env(self, env: CompiledEnv) -> None:
        traced_env, env_arrays = TracedEnv.split_env(env, self.options)
        self.spaces, self.episode_steps = traced_env.spaces, env.episode_steps
        self.allowed = getattr(env, "allowed", None) if self.spaces.masked else None
        device_count = self.options.devices
        is_sharded_on_accelerators = device_count > 1 and jax.default_backend() != "cpu"
        env_count = ACCELERATOR_ENV_COUNT if is_sharded_on_accelerators else COMPILED_ENV_COUNT
        # The accelerator reserves each rollout's steps beforehand, which a duration leaves unknown.
        is_supported = device_count == 1 and self.options.duration is None and self.options.ray is None
        if is_supported and (device := programs.find_accelerator()):
            self._accelerator = AcceleratorSampler(self.name, traced_env, env_arrays, device, self._count_steps)
        self._agent_sampler = CompiledSampler(
            traced_env, replicate_arrays(device_count, env_arrays), env_count, self.options.duration, device_count
        )
        self._callable_sampler = CompiledCallableSampler(traced_env, env_arrays, self.options.duration)

    def _open_host_env(self, host_env: host.HostEnv, exit_stack: ExitStack) -> None:
        if self.options.devices > 1:
            raise InputError(
                f"devices={self.options.devices} shards a compiled env, but {self.name} is stepped from Python. "
                "Use workers instead."
            )
        samplers = self._gym_samplers = GymSamplers(self.name, host_env, self.options, exit_stack)
        self.spaces, self.episode_steps = samplers.spaces, samplers.episode_steps
        self._agent_sampler, self._callable_sampler = samplers.agent_sampler, samplers.callable_sampler

    def _open_workers(self, exit_stack: ExitStack) -> None:
        options = self.options
        if self._gym_samplers is not None:
            if self._gym_samplers.pool.host_env.is_borrowed:
                raise make_borrowed_env_error(self.name)
            # Only the workers hold instances, and they receive the arguments as the caller gave them.
            self._gym_samplers.pool.restores_arguments = True
            self._gym_samplers.pool.close()
            self._open_gym_workers(options, exit_stack)
            return
        open_sampler = partial(_open_worker_sampler, self.source, options.in_worker())
        self._callable_sampler = WorkerSampler(self.name, open_sampler, options, exit_stack)
        # On one machine, the compiled sampler finishes a batch in less time than it takes to dispatch it to workers.
        if options.ray is not None:
            self._agent_sampler = self._callable_sampler

    def _open_gym_workers(self, options: Options, exit_stack: ExitStack) -> None:
        ray = None if options.max_envs == 1 else options.ray  # for Ray, one worker means one for each CPU
        pool_options = replace(options.in_worker(), workers=options.worker_count, ray=ray)
        open_sampler = partial(_open_worker_sampler, self.source, options.in_worker())
        self._agent_sampler = self._callable_sampler = GymWorkerSampler(
            self.name, open_sampler, pool_options, exit_stack
        )

    def _validate_host_env(self, exit_stack: ExitStack) -> None:
        """Raise `InputError` unless rollouts can be independent, and configure the samplers so that they are."""
        step_budget = getattr(self.options, "steps", math.inf)  # which the settings of a run have
        probe_step_count = int(np.clip(_PROBE_FRACTION * step_budget, _MIN_PROBE_STEPS, _MAX_PROBE_STEPS))
        assessment = self._call_gym_samplers(GymSamplers.assess, probe_step_count)
        self.step_count += assessment.step_count
        if assessment.fault:
            raise make_dependence_error(self.name, assessment.fault)
        if assessment.shares_hidden_state and isinstance(self._agent_sampler, GymWorkerSampler):
            log.warning(f"The instances of {self.name} share state that may span processes, so one worker runs it.")
            self._agent_sampler.stop_workers()
            self._open_gym_workers(replace(self.options.in_worker(), max_envs=1), exit_stack)
        if assessment.isolation.rebuilds_instance:
            log.warning(f"The instances of {self.name} differ. {assessment.isolation.describe_cause()}")
        self._apply_assessment(assessment)
        if not assessment.is_random:
            self._audit = ReplayAudit(self.name, self._sample_unchecked, self._diagnose_rollout)

    def _apply_assessment(self, assessment: Assessment) -> None:
        self._assessment = assessment
        if isinstance(self._agent_sampler, GymWorkerSampler):
            self._agent_sampler.assessment = assessment
        else:
            self._call_gym_samplers(GymSamplers.apply_assessment, assessment)

    def _diagnose_rollout(self, policy: Policy, request: Requests) -> bool:
        diagnosis, step_count = self._call_gym_samplers(GymSamplers.diagnose, policy, request)
        self.step_count += step_count
        if diagnosis.fault:
            raise make_dependence_error(self.name, diagnosis.fault)
        if diagnosis.is_random:
            self._apply_assessment(replace(self._assessment, is_random=True))
        return diagnosis.is_random

    def _call_gym_samplers[T](self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of `GymSamplers` in a process that holds instances."""
        if isinstance(self._agent_sampler, GymWorkerSampler):
            return self._agent_sampler.call_in_worker(method, *arguments)
        return method(self._gym_samplers, *arguments)


@contextmanager
def open_simulator(env: EnvLike, options: Options) -> Generator[Simulator]:
    """Open and validate `env` for sampling. On exit, close the envs and the workers that were created for it."""
    with _create_exit_stack() as exit_stack:
        with global_rng.preserve_state(), limit_open_envs(options.max_envs):
            # An `EnvSource` already includes `env_args`, and may come from another machine.
            source = env if isinstance(env, EnvSource) else resolve_env(env, options.env_args)
        yield Simulator(source, options, exit_stack)


@contextmanager
def _create_exit_stack() -> Generator[ExitStack]:
    # The matrices are small, and the rounding of a result would depend on the thread count.
    # An env's module may change the working directory on import, and rely on that until the env is closed.
    with threadpool_limits(1, "blas"), preserve_directory(), ExitStack() as exit_stack:
        yield exit_stack


@contextmanager
def _open_worker_sampler(source: EnvSource, options: Options) -> Generator[Sampler]:
    """Open the sampler of a worker. The parent validates the merged batch."""
    with _create_exit_stack() as exit_stack:
        if isinstance(source.env, host.HostEnv):
            yield GymWorker(GymSamplers(source.name, source.env, options, exit_stack))
        else:
            yield _CompiledWorker(Simulator(source, options, exit_stack))


class _CompiledWorker(NamedTuple):
    simulator: Simulator

    def sample(self, policy: Policy, requests: Requests) -> Batch:
        return self.simulator.get_sampler(policy).sample(policy, requests)
