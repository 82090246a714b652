"""Worker processes on this machine. loky spawns new interpreters, which do not re-import the caller's script."""

import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import loky
import psutil

from rpgrad.errors import InputError
from rpgrad.parallel.forks import hide_from_forks
from rpgrad.parallel.pool import Pool
from rpgrad.parallel.worker_process import initialize_worker, interrupt_worker

_DESCRIPTORS_PER_WORKER = 8
_KILL_TIMEOUT_SECONDS = 5.0
# loky would restart a worker whose memory has grown by 300 MB, without closing its envs.
_WORKER_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


class LocalWorker:
    """A `Worker` with its own executor, since loky kills all of an executor's processes when it loses one."""

    def __init__(self, shared_payload: bytes, parent_pipe: Connection) -> None:
        self._executor = loky.ProcessPoolExecutor(
            1,
            initializer=_initialize_local_worker,
            initargs=(shared_payload, multiprocessing.get_start_method(allow_none=True), parent_pipe),
            env=_WORKER_ENVIRONMENT,
        )
        self._exiting_processes: list[psutil.Process] = []  # the worker, and then its descendants
        self.startup = self.submit(os.getpid)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._executor.submit(function, *arguments)
        except loky.BrokenProcessPool as error:  # the process died while it was idle
            failed_future: Future[Any] = Future()
            failed_future.set_exception(error)
            return failed_future

    def describe_loss(self, future: Future[Any]) -> str | None:
        if not future.done():
            if self._pid is None or _is_alive(self._pid):
                return None
            # loky waits for EOF on a pipe, which the env's child processes inherit and keep open.
            self._kill_process_group()
            if not wait([future], timeout=1).done:
                return "A worker process ended"
        if not isinstance(error := future.exception(), loky.BrokenProcessPool):
            return None
        exit_codes = ", ".join(re.findall(r"{(.+)}", str(error)))
        return f"A worker process ended ({exit_codes or error})"

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            interrupt_worker(self.startup.result())

    def request_exit(self) -> None:
        if processes := self._list_process_tree():
            self._exiting_processes = processes
            self._executor.shutdown(wait=False)

    def kill(self, deadline: float) -> None:
        _wait_for_exit(self._exiting_processes[:1], deadline)
        processes = self._exiting_processes + self._list_process_tree()
        self._executor.shutdown(kill_workers=True)  # does nothing after `request_exit`
        self._kill_process_group()
        for process in processes:  # some may have left the group
            with suppress(psutil.Error):
                process.kill()
        _wait_for_exit(processes, time.monotonic() + _KILL_TIMEOUT_SECONDS)

    @property
    def _pid(self) -> int | None:
        return self.startup.result() if self.startup.done() and not self.startup.exception() else None

    def _list_process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._pid is not None and _is_alive(self._pid):
                return [process := psutil.Process(self._pid), *process.children(recursive=True)]
        return []

    def _kill_process_group(self) -> None:
        if self._pid is not None:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
                os.killpg(self._pid, signal.SIGKILL)


@contextmanager
def open_local_pool(shared_payload: bytes, worker_count: int) -> Generator[Pool]:
    if os.name != "posix":
        raise InputError("Worker processes need Linux or macOS. On Windows, run rpgrad under WSL.")
    pipe_reader, pipe_writer = Pipe(duplex=False)  # it reaches EOF when this process exits, for any reason
    with (
        pipe_reader,
        pipe_writer,
        hide_from_forks(pipe_writer.fileno()),
        _raise_descriptor_limit(_DESCRIPTORS_PER_WORKER * worker_count),
        Pool(worker_count, partial(LocalWorker, shared_payload, pipe_reader)) as pool,
    ):
        yield pool


@contextmanager
def _raise_descriptor_limit(descriptor_count: int) -> Generator[None]:
    """Raise the soft limit on open files by `descriptor_count`, as far as the hard limit allows."""
    import resource

    limits = soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OverflowError):  # the soft limit is the system's maximum already
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft_limit + descriptor_count, hard_limit), hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _initialize_local_worker(shared_payload: bytes, start_method: str | None, parent_pipe: Connection) -> None:
    # The terminal sends SIGINT and SIGTSTP to a whole process group, and only the parent should handle them.
    os.setsid()
    initialize_worker(shared_payload, start_method, parent_pipe.fileno())


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait_for_exit(processes: list[psutil.Process], deadline: float) -> None:
    # `psutil.wait_procs` would reap the worker, which loky must do.
    while time.monotonic() < deadline and any(_is_alive(process.pid) for process in processes):
        time.sleep(0.005)
