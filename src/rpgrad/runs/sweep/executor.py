"""Execution of a sweep's jobs. A job that fails, even by crashing its process, does not affect the other jobs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from rpgrad.errors import Error
from rpgrad.parallel.launch import open_pool
from rpgrad.parallel.pool import Pool
from rpgrad.parallel.tasks import deserialize_task, serialize_task

type Job[T] = Callable[[], T]


class JobExecutor(ExitStack):
    """A worker pool that starts on first use. If `worker_count` is 0, jobs run in this process.

    `max_job_count` limits the concurrent jobs on a Ray cluster, whose size is unknown until the pool starts.
    """

    def __init__(self, worker_count: int, ray_address: str | None, max_job_count: int | None = None) -> None:
        super().__init__()
        self._worker_count = worker_count
        self._ray_address = ray_address
        self._max_job_count = max_job_count
        self._pool: Pool | None = None

    @property
    def uses_local_workers(self) -> bool:
        return self._worker_count > 0 and self._ray_address is None

    def disable_workers(self) -> None:
        """Stop the workers, and run all later jobs in this process."""
        self.close()
        self._worker_count, self._pool = 0, None

    def get_concurrent_job_count(self) -> int:
        pool_size = self._open_pool().size if self._worker_count else 1
        return min(pool_size, self._max_job_count or pool_size)

    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T | Error]]:
        """Yield the index of each of `jobs` with its result or its `Error`, in order of completion."""
        if not self._worker_count:
            yield from enumerate(map(_run_in_process, jobs))
        elif jobs:
            payloads = (serialize_task("The env, or one of the settings,", job, self._ray_address) for job in jobs)
            yield from self._open_pool().iter_results(_run_in_worker, payloads, self._max_job_count)

    def _open_pool(self) -> Pool:
        if self._pool is None:
            self._pool = self.enter_context(open_pool(b"", self._worker_count, self._ray_address))
        return self._pool


def _run_in_process[T](job: Job[T]) -> T | Error:
    try:
        return job()
    except Error as error:
        return error


def _run_in_worker(_shared_payload: bytes, payload: bytes) -> object:
    return deserialize_task(payload)()
