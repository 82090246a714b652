"""A pool of local or Ray workers: the scheduling of jobs, the replacement of lost workers, and shutdown."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from itertools import islice
from types import TracebackType
from typing import Any, Protocol, Self

from rpgrad.errors import RunError
from rpgrad.parallel.worker_process import Task, close_resources, run_job

_POLL_SECONDS = 1.0
_INTERRUPT_TIMEOUT_SECONDS = 5.0  # for a job to end after `Worker.interrupt`
_CLOSE_TIMEOUT_SECONDS = 30.0  # for closing envs after an error; otherwise only the worker's watchdog limits that
EXIT_TIMEOUT_SECONDS = 3.0  # for `atexit` handlers, and for the threads that an env has left running

log = logging.getLogger(__name__)


class WorkerLostError(RunError):
    """A worker process ended without returning a result."""


class Worker(Protocol):
    """One process, which runs its calls in order. `startup` completes once it is initialized."""

    startup: Future[Any]

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    def describe_loss(self, future: Future[Any]) -> str | None:
        """Describe how the process ended if that is why `future` has no result, and otherwise return None."""

    def interrupt(self) -> None:
        """Call `interrupt_worker` for the process."""

    def request_exit(self) -> None:
        """Make the idle process exit normally, without waiting for it."""

    def kill(self, deadline: float) -> None:
        """Kill the process and its descendants. After `request_exit`, first wait for it until `deadline`."""


class Pool:
    """Up to `size` workers, which start on demand. On exit from the context they close their envs and end.

    Args:
        size: the maximum number of workers that exist at once.
        start_worker: returns a new worker without waiting for it.
        max_retries: how often a job is repeated after its worker was lost.
        startup_timeout: the seconds to wait for new workers, after which the others run the jobs.
    """

    def __init__(
        self, size: int, start_worker: Callable[[], Worker], max_retries: int = 0, startup_timeout: float = math.inf
    ) -> None:
        self.size = size
        self._start_worker, self._max_retries, self._startup_timeout = start_worker, max_retries, startup_timeout
        self._latest_futures: dict[Worker, Future[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, _error: BaseException | None, _traceback: TracebackType | None) -> None:
        with ExitStack() as stack:
            exit_deadline = 0.0  # after a second Ctrl-C, the workers are killed at once
            for worker in self._latest_futures:
                stack.callback(lambda worker=worker: worker.kill(exit_deadline))
            for worker in self._close_envs(_CLOSE_TIMEOUT_SECONDS if error_type else math.inf):
                worker.request_exit()
            exit_deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS

    def iter_results(
        self, task: Task, jobs: Iterable[Any], max_job_count: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yield the index of each job with its result or its `Error`, in order of completion.

        `jobs` is consumed lazily, as workers become idle. At most `max_job_count` jobs run at once.
        """
        max_job_count = min(self.size, max_job_count or self.size)
        remaining_jobs = enumerate(jobs)
        queued_jobs: deque[tuple[int, Any]] = deque()
        running_jobs: dict[Worker, tuple[int, Any]] = {}
        loss_counts: Counter[int] = Counter()
        while True:
            queued_jobs += islice(remaining_jobs, max_job_count - len(running_jobs) - len(queued_jobs))
            if not (queued_jobs or running_jobs):
                return
            self._start_workers(len(queued_jobs) + len(running_jobs))
            awaited_futures = {}
            for worker, future in self._latest_futures.items():
                if queued_jobs and worker not in running_jobs and future.done():
                    running_jobs[worker] = _, job = queued_jobs.popleft()
                    if not worker.startup.exception():  # otherwise the job counts as lost, which bounds the restarts
                        future = self._latest_futures[worker] = worker.submit(run_job, task, job)
                if worker in running_jobs or not future.done():
                    awaited_futures[worker] = future
            wait(awaited_futures.values(), _POLL_SECONDS, FIRST_COMPLETED)
            for worker, (job_index, job) in list(running_jobs.items()):
                is_done = (future := self._latest_futures[worker]).done()
                if description := worker.describe_loss(future):
                    worker.kill(0.0)  # the env's child processes must end before a successor opens an env
                    del self._latest_futures[worker], running_jobs[worker]
                    loss_counts[job_index] += 1
                    if loss_counts[job_index] > self._max_retries:
                        yield job_index, WorkerLostError(description)
                    else:
                        queued_jobs.append((job_index, job))
                elif is_done:
                    del running_jobs[worker]
                    yield job_index, future.result()

    def _start_workers(self, worker_count: int) -> None:
        startups = {}
        while len(self._latest_futures) < worker_count:
            worker = self._start_worker()
            self._latest_futures[worker] = startups[worker] = worker.startup
        _wait_for_futures(startups, self._startup_timeout)

    def _close_envs(self, timeout_seconds: float) -> list[Worker]:
        """Interrupt the running jobs and close the envs. Return the workers that are then idle."""
        futures = {
            worker: future
            for worker, future in self._latest_futures.items()
            if worker.startup.done() and not worker.startup.exception()
        }
        for worker, future in futures.items():
            if not future.done():
                worker.interrupt()
        _wait_for_futures(futures, _INTERRUPT_TIMEOUT_SECONDS)
        futures = {worker: worker.submit(close_resources) for worker, future in futures.items() if future.done()}
        _wait_for_futures(futures, timeout_seconds)
        idle_workers = [worker for worker, future in futures.items() if future.done()]
        for worker in idle_workers:
            if error := futures[worker].exception():
                log.warning(f"A worker could not close its envs: {worker.describe_loss(futures[worker]) or error}")
        return idle_workers


def _wait_for_futures(futures: Mapping[Worker, Future[Any]], timeout_seconds: float) -> None:
    """Wait until each of `futures` is done or has lost its worker, or until the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline and (
        pending_futures := [
            future for worker, future in futures.items() if not (future.done() or worker.describe_loss(future))
        ]
    ):
        wait(pending_futures, _POLL_SECONDS, ALL_COMPLETED)
