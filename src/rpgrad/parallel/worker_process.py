"""The code that runs in every worker, local or on Ray: start-up, jobs, interruption and shutdown."""

import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from rpgrad.errors import Error, RunError
from rpgrad.parallel.child_processes import enable_pickling_by_value

type Task = Callable[[bytes, Any], Any]
"""A module-level function that takes the pool's shared payload and one job."""

exit_stack = ExitStack()
"""The resources that stay open between jobs. `atexit` would close them too late: after joining the env's threads."""

_shared_payload: bytes
_monitor_process: subprocess.Popen[bytes]
_is_job_running = _is_interrupted = False


def initialize_worker(shared_payload: bytes, start_method: str | None, monitored_descriptor: int) -> None:
    """Prepare this process, which must lead its process group.

    Args:
        shared_payload: the first argument of each task.
        start_method: the caller's `multiprocessing` start method, or None for the platform's default.
        monitored_descriptor: a pipe, at whose EOF this process and the env's child processes are killed.
    """
    global _shared_payload, _monitor_process
    _shared_payload = shared_payload
    # A process, unlike a thread, detects the EOF even while the env holds the GIL.
    _monitor_process = subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=monitored_descriptor)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first worker allocates most of a GPU's memory
    os.dup2(2, 1)  # the parent's stdout may carry a result
    sys.stdout = sys.stderr
    # loky makes its own start method the default, which cannot start a `multiprocessing.Process`.
    multiprocessing.set_start_method(start_method, force=True)
    enable_pickling_by_value()
    signal.signal(signal.SIGUSR1, _handle_interrupt)


def interrupt_worker(pid: int) -> None:
    """Raise `KeyboardInterrupt` in the current or next job of the worker `pid`, which is on this machine."""
    os.kill(pid, signal.SIGUSR1)


def run_job(task: Task, job: Any) -> Any:
    """Return the result of `task`, or its `Error`. The error is not raised, so that loky and Ray do not wrap it."""
    global _is_job_running
    try:
        _is_job_running = True
        if _is_interrupted:
            raise KeyboardInterrupt
        return task(_shared_payload, job)
    except KeyboardInterrupt:
        return RunError("The job was interrupted in its worker process.")
    except (Error, SystemExit) as exception:
        error = exception if isinstance(exception, Error) else RunError(f"The env called sys.exit({exception.code!r}).")
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
        return error
    finally:
        _is_job_running = False


def close_resources() -> None:
    exit_stack.close()


def _handle_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
    global _is_interrupted
    _is_interrupted = True
    if _is_job_running:
        raise KeyboardInterrupt
