"""Workers that hold the instances of a Gymnasium env, and so also run its validation."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

from rpgrad.parallel.serialization import deserialize, serialize
from rpgrad.policies.agent import Agent, Policy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.gym_samplers import GymSamplers
from rpgrad.sampling.workers import WorkerSampler, load_sampler
from rpgrad.simulators.validation.independence import Assessment


class _AssessedPolicy(NamedTuple):
    policy: Policy
    assessment: Assessment


class GymWorkerSampler(WorkerSampler):
    """Sends `assessment`, which one worker made, to all workers with each policy."""

    assessment = Assessment()

    @override
    def _get_sampler_input(self, policy: Policy) -> _AssessedPolicy:
        return _AssessedPolicy(policy, self.assessment)

    def call_in_worker[T](self, method: Callable[..., T], *arguments: Any) -> T:
        """Return `method(samplers, *arguments)` for the `GymSamplers` of one worker."""
        job = serialize("The policy", (method, arguments), self._options.ray)
        return self._run_jobs(self.start_workers(), _call_method, [job])[0]

    def stop_workers(self) -> None:
        self._pool = None
        self._pool_stack.close()


class GymWorker(NamedTuple):
    """The sampler in a worker. The parent validates the merged batch, so errors do not depend on the worker count."""

    samplers: GymSamplers

    def sample(self, assessed_policy: _AssessedPolicy, requests: Requests) -> Batch:
        policy, assessment = assessed_policy
        self.samplers.apply_assessment(assessment)
        sampler = self.samplers.agent_sampler if isinstance(policy, Agent) else self.samplers.callable_sampler
        return sampler.sample(policy, requests)


def _call_method(sampler_payload: bytes, job: bytes) -> Any:
    method, arguments = deserialize("the policy", job)
    return method(load_sampler(sampler_payload).samplers, *arguments)
