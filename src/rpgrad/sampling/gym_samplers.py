"""The samplers of a Gymnasium env in one process, and the instances that they share."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rpgrad.errors import Error, InputError
from rpgrad.parallel import watchdog
from rpgrad.policies.agent import Agent, Policy
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.env_errors import make_contract_error, make_reset_error
from rpgrad.sampling.env_timeouts import TimeoutSupervisor
from rpgrad.sampling.host import HostSampler
from rpgrad.sampling.vector_env import GymVectorEnv
from rpgrad.simulators import global_rng, host
from rpgrad.simulators.instances import EnvPool
from rpgrad.simulators.options import Options
from rpgrad.simulators.returned_values import EnvContractError
from rpgrad.simulators.validation.diagnosis import Diagnosis, diagnose_mismatch
from rpgrad.simulators.validation.independence import Assessment, assess_independence
from rpgrad.simulators.validation.isolation import apply_isolation
from rpgrad.simulators.validation.probes import Prober, record_probe
from rpgrad.spaces import MASK_KEY, Layout, Spaces

HOST_ENV_COUNT = 16  # with more, the rounding of BLAS would depend on the env index


class GymSamplers:
    """Opens `host_env` until `exit_stack` closes. In a worker process, each call to the env has a timeout."""

    def __init__(self, env_name: str, host_env: host.HostEnv, options: Options, exit_stack: ExitStack) -> None:
        self._env_name, self._options = env_name, options
        supervisor = (
            TimeoutSupervisor(watchdog.Watchdog(env_name, options.step_timeout)) if watchdog.is_enabled else None
        )
        capacity = min(HOST_ENV_COUNT, options.max_envs or HOST_ENV_COUNT)
        self.pool = EnvPool(host_env, options.truncation == "end", capacity, supervisor)
        exit_stack.callback(self.pool.close)
        self.spaces = self._read_spaces()
        self.episode_steps = host.get_max_episode_steps(self.pool.instances[0].original)
        create_sampler = partial(
            HostSampler, env_name, GymVectorEnv(self.pool), self.spaces, options, episode_steps=self.episode_steps
        )
        self.agent_sampler = create_sampler(
            1 if host_env.is_borrowed else HOST_ENV_COUNT, max_env_count=self.pool.capacity
        )
        self.callable_sampler = create_sampler(1, max_env_count=1)

    def assess(self, probe_step_count: int) -> Assessment:
        return assess_independence(self.pool, probe_step_count, self._options.channels)

    def apply_assessment(self, assessment: Assessment) -> None:
        """Sample from now on in the way that `assessment` requires."""
        if assessment.needs_single_instance:
            self.agent_sampler.max_env_count = 1
            self.pool.close_instances(remaining_count=1)
        if assessment.isolation:
            apply_isolation(Prober(self.pool), assessment.isolation)
        for sampler in (self.agent_sampler, self.callable_sampler):
            sampler.uses_global_rng |= assessment.uses_global_rng

    def diagnose(self, policy: Policy, request: Requests) -> tuple[Diagnosis, int]:
        """Find out why the one rollout of `request` did not repeat. Also return the number of steps taken."""
        self.pool.close_instances(remaining_count=1)
        with record_probe(self.pool) as probe:
            batch = (self.agent_sampler if isinstance(policy, Agent) else self.callable_sampler).sample(policy, request)
        with global_rng.preserve_state(), self.pool.activate(1):
            prober = Prober(self.pool, self._options.channels)
            return diagnose_mismatch(prober, probe), batch.steps + prober.step_count

    def _read_spaces(self) -> Spaces:
        try:
            with global_rng.seed_temporarily(0), self.pool.activate(1):
                env = self.pool.instances[0].original
                spaces = Spaces(Layout.from_space(env.observation_space), Layout.from_space(env.action_space))
                _, info = self.pool.reset(0, seed=0)
        except Error:
            raise
        except EnvContractError as error:
            raise make_contract_error(self._env_name, error) from None
        except SystemExit as error:
            raise make_reset_error(self._env_name, error, seed=0) from error
        except Exception as error:
            raise InputError(f"The env {self._env_name} cannot start: {type(error).__name__}: {error}") from error
        is_masked = bool(spaces.action.option_counts) and (info.get(MASK_KEY) is not None or spaces.mask_in_observation)
        return replace(spaces, masked=is_masked)
