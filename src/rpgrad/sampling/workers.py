"""Sampling in worker processes. A rollout depends only on its request and the policy, so any worker can run it."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from rpgrad.compilation import programs
from rpgrad.errors import Error, InputError, RunError
from rpgrad.parallel import worker_process
from rpgrad.parallel.launch import open_pool
from rpgrad.parallel.pool import Pool, WorkerLostError
from rpgrad.parallel.serialization import deserialize, serialize
from rpgrad.parallel.tasks import deserialize_task, serialize_task
from rpgrad.parallel.worker_process import Task
from rpgrad.policies.agent import Policy
from rpgrad.progress import advance_progress
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests
from rpgrad.simulators.options import Options
from rpgrad.type_aliases import RolloutArray

_MIN_CHUNK_FRACTION = 1 / 32  # of the batch's cost per worker


class WorkerSampler:
    """Distributes each batch over workers in chunks. Each worker runs them with the sampler from `open_sampler()`."""

    def __init__(
        self,
        env_name: str,
        open_sampler: Callable[[], AbstractContextManager[Any]],
        options: Options,
        exit_stack: ExitStack,
    ) -> None:
        self._env_name, self._options = env_name, options
        self._sampler_payload = serialize_task(f"The env {env_name}", open_sampler, options.ray)
        self._pool_stack = exit_stack.enter_context(ExitStack())
        self._pool: Pool | None = None
        self._max_expected_length = math.inf  # of a rollout, estimated from the previous batch

    def start_workers(self) -> Pool:
        """Start the workers unless they are running, and wait until they have opened the env."""
        if self._pool is None:
            pool_context = open_pool(self._sampler_payload, self._options.workers, self._options.ray)
            self._pool = self._pool_stack.enter_context(pool_context)
            self._run_jobs(self._pool, _warm_up_worker, [None] * self._pool.size)
        return self._pool

    def sample(self, policy: Policy, requests: Requests) -> Batch:
        """Run the rollouts in `requests` with `policy`."""
        policy_payload = serialize("The policy", self._get_sampler_input(policy), self._options.ray)
        pool = self.start_workers()
        chunks = partition_rollouts(np.minimum(requests.horizons + 1, self._max_expected_length), pool.size)
        results = self._run_jobs(pool, _sample_chunk, [(policy_payload, requests[chunk]) for chunk in chunks])
        chunk_batches, compile_seconds = zip(*results, strict=True)
        programs.compilation_stats.seconds += max(compile_seconds)
        batch = Batch.merge(requests, list(zip(chunks, chunk_batches, strict=True)))
        advance_progress(batch.steps)
        self._max_expected_length = math.inf if (batch.endings == Ending.HORIZON).all() else batch.lengths.max()
        return batch

    def _get_sampler_input(self, policy: Policy) -> object:
        """Return what the sampler of a worker receives in place of `policy`."""
        return policy

    def _run_jobs(self, pool: Pool, task: Task, jobs: Sequence[Any]) -> list[Any]:
        """Return the results in the order of `jobs`. On the first error, stop the workers and raise it."""
        results = {}
        try:
            for job_index, result in pool.iter_results(task, jobs):
                if isinstance(result, WorkerLostError):
                    raise RunError(format_worker_loss(result, self._env_name, self._options))
                if isinstance(result, Error):
                    raise result
                results[job_index] = result
        except BaseException:
            self._pool = None
            with self._pool_stack:  # exits the pool with this exception, which interrupts the remaining jobs
                raise
        return [results[job_index] for job_index in range(len(jobs))]


def partition_rollouts(costs: RolloutArray, worker_count: int) -> list[np.ndarray]:
    """Split the indices of `costs` into chunks, in descending order of cost.

    The chunks shrink with the remaining cost (guided self-scheduling), so that the workers finish at similar times.
    """
    order = np.argsort(-costs, kind="stable")
    cumulative_costs = np.concatenate([[0], np.cumsum(costs[order])])
    total_cost, boundaries = cumulative_costs[-1], [0]
    while boundaries[-1] < len(order):
        assigned_cost = cumulative_costs[boundaries[-1]]
        chunk_cost = max((total_cost - assigned_cost) / 2, _MIN_CHUNK_FRACTION * total_cost) / worker_count
        boundary = int(np.searchsorted(cumulative_costs, assigned_cost + chunk_cost, "right")) - 1
        boundaries.append(max(boundaries[-1] + 1, boundary))
    return np.split(order, boundaries[1:-1])


def make_borrowed_env_error(env_name: str) -> InputError:
    return InputError(
        f"Each worker builds its own env, but env={env_name} is a single instance, which is never copied. "
        "Pass its id, its class, or a function that returns a new instance on each call."
    )


def format_worker_loss(error: WorkerLostError, env_name: str, options: Options) -> str:
    return (
        f"{error} while running the env {env_name}. It exited, crashed, ran out of memory, or stalled in native code "
        f"for more than step_timeout={options.step_timeout:g} s. Any traceback is on standard error."
    )


# The rest of this module runs in the workers.


@functools.lru_cache(maxsize=1)
def load_sampler(sampler_payload: bytes) -> Any:
    """Return this worker's sampler, which stays open between chunks."""
    return worker_process.exit_stack.enter_context(deserialize_task(sampler_payload)())


@functools.lru_cache(maxsize=1)
def _load_policy(policy_payload: bytes) -> object:
    return deserialize("the policy", policy_payload)


def _warm_up_worker(sampler_payload: bytes, _: None) -> None:
    load_sampler(sampler_payload)
    programs.start_backend()


def _sample_chunk(sampler_payload: bytes, job: tuple[bytes, Requests]) -> tuple[Batch, float]:
    """Return the batch for one chunk, and the seconds spent on compilation."""
    policy_payload, requests = job
    sampler, stats = load_sampler(sampler_payload), programs.compilation_stats
    previous_program_count, previous_seconds = stats.program_count, stats.seconds
    start_time = time.perf_counter()
    policy = _load_policy(policy_payload)
    load_seconds = time.perf_counter() - start_time  # loading a policy with a new `PolicySpec` traces it
    batch = sampler.sample(policy, requests)
    has_compiled = stats.program_count > previous_program_count
    return batch, load_seconds + stats.seconds - previous_seconds if has_compiled else 0.0
