"""Write a run directory. A lock restricts this to one process at a time."""

import os
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from jaxtyping import PyTree

from rpgrad.errors import InputError, RunError
from rpgrad.learners.base import Metrics
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.runs.storage.checkpoint import write_checkpoint
from rpgrad.runs.storage.directory import (
    CHECKPOINT_FILES,
    INITIAL_CHECKPOINT_FILE,
    LATEST_CHECKPOINT_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    RUN_FILES,
    StoredRun,
    log,
)
from rpgrad.runs.storage.directory_handle import PARTIAL_SUFFIX, DirectoryHandle
from rpgrad.runs.storage.manifest import Manifest
from rpgrad.runs.storage.signals import handle_interrupts
from rpgrad.training.run import Run

CHECKPOINT_INTERVAL_SECONDS = 2.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.01  # of the wall time; the interval grows to stay below it
_CORRUPT_SUFFIX = ".corrupt"


class _Snapshot(NamedTuple):
    """A consistent run and state. The history list is shared with the live run, so its length is recorded."""

    run_fields: dict[str, Any]
    state: PyTree
    history_length: int


class RunWriter:
    """Writes the files of one run. Obtain one from `create_run_directory` or `lock_run_directory`."""

    def __init__(self, run_directory: Path, directory: DirectoryHandle) -> None:
        self.run_directory, self._directory = run_directory, directory
        self._run: Run | None = None
        self._manifest_bytes = self._read_manifest_bytes()
        self._pending_snapshot: _Snapshot | None = None
        self._raise_if_interrupted: Callable[[], None] = lambda: None
        self._saved_step_count = 0
        self._metrics_line_count = self._metrics_byte_count = 0
        self._next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def write_manifest(self, manifest: Manifest) -> None:
        manifest_bytes = manifest.to_bytes()
        with self._guard_write():
            try:
                with self._directory.write_atomically(MANIFEST_FILE) as file:
                    file.write(manifest_bytes)
            finally:  # an exception may precede or follow the rename
                self._manifest_bytes = self._read_manifest_bytes()

    def write_initial_checkpoint(self, run: Run, initial_policy: InitialPolicy) -> None:
        state = initial_policy._replace(agent=None)  # ty: ignore[invalid-argument-type]  # stored as `run.policy`
        with self._guard_write(), self._directory.write_atomically(INITIAL_CHECKPOINT_FILE) as file:
            write_checkpoint(file, run, state)

    def rewind_to_checkpoint(self, stored_run: StoredRun, run: Run) -> None:
        """Delete the metrics that are newer than the checkpoint `run` was restored from.

        Newer checkpoints could not be read. They are renamed and not deleted, since the cause may be temporary.
        """
        self._saved_step_count = run.steps
        json_lines = _serialize_metrics(run.history)
        with self._guard_write():
            for name in CHECKPOINT_FILES[: CHECKPOINT_FILES.index(stored_run.checkpoint_name)]:
                self._directory.rename_file(name, name + _CORRUPT_SUFFIX)
            with self._directory.write_atomically(METRICS_FILE) as file:
                file.write(json_lines)
        self._metrics_line_count, self._metrics_byte_count = len(run.history), len(json_lines)

    def record_state(self, run: Run, state: PyTree) -> None:
        """Take a snapshot of `run` and `state`, which must be consistent, and save it if a checkpoint is due."""
        self._run = run
        self._pending_snapshot = _Snapshot(vars(run).copy(), state, len(run.history))
        self._raise_if_interrupted()
        if time.monotonic() >= self._next_checkpoint_time:
            self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Write the last snapshot from `record_state`, unless it is already saved."""
        if (snapshot := self._pending_snapshot) is None:
            return
        run = Run(**snapshot.run_fields)
        with self._guard_write():
            self._append_metrics(run.history, snapshot.history_length)
            start_time = time.monotonic()  # excludes the metrics, whose total cost is independent of the interval
            with self._directory.write_atomically(LATEST_CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE) as file:
                write_checkpoint(file, run, snapshot.state)
        self._pending_snapshot, self._saved_step_count = None, run.steps
        end_time = time.monotonic()
        self._next_checkpoint_time = end_time + max(
            CHECKPOINT_INTERVAL_SECONDS, (end_time - start_time) / _MAX_CHECKPOINT_TIME_FRACTION
        )

    @contextmanager
    def save_on_exit(self, run: Run) -> Generator[None]:
        """Save a checkpoint when the block exits: normally, by an exception, on SIGINT or on SIGTERM."""
        self._run = run
        self.update_location()
        try:
            with handle_interrupts() as self._raise_if_interrupted:
                yield
                self.save_checkpoint()
        except BaseException:
            try:
                self.save_checkpoint()
            except RunError as error:  # must not mask the original exception
                log.warning(str(error))
            if self._saved_step_count and self._has_original_manifest():
                log.warning(
                    f"The run is stored in {self.run_directory} up to step {self._saved_step_count:,}. "
                    "Use resume to continue it."
                )
            raise

    def update_location(self) -> None:
        """Update `run_directory` and `Run.folder`, which a rename, a deletion or `os.chdir` invalidates."""
        path = self._directory.find_path()
        self.run_directory = path or self.run_directory
        if self._run:
            self._run.folder = path

    def should_discard_run(self, error: BaseException) -> bool:
        """Return whether a new run that ended with `error` has left nothing to resume."""
        if self._saved_step_count or not self._has_original_manifest():
            return False
        failed_to_start = isinstance(error, Exception) and INITIAL_CHECKPOINT_FILE not in self._directory.list_names()
        return self._manifest_bytes is None or failed_to_start or isinstance(error, InputError)

    def _append_metrics(self, history: list[Metrics], history_length: int) -> None:
        """Append the unwritten entries of `history[:history_length]`. On failure the file is rolled back."""
        with self._directory.open_file(METRICS_FILE, "ab", buffering=0) as file:
            if file.tell() < self._metrics_byte_count:  # the file was deleted or truncated
                self._metrics_line_count = self._metrics_byte_count = 0
            byte_count = self._metrics_byte_count
            json_lines = _serialize_metrics(history[self._metrics_line_count : history_length])
            file.truncate(byte_count)  # an interrupted save may already have appended these lines
            try:
                remaining_bytes = memoryview(json_lines)
                while remaining_bytes:
                    remaining_bytes = remaining_bytes[file.write(remaining_bytes) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(byte_count)
                raise
        self._metrics_line_count, self._metrics_byte_count = history_length, byte_count + len(json_lines)

    def _read_manifest_bytes(self) -> bytes | None:
        with suppress(OSError), self._directory.open_file(MANIFEST_FILE, "rb") as file:
            return file.read()
        return None

    def _has_original_manifest(self) -> bool:
        return self._read_manifest_bytes() == self._manifest_bytes

    @contextmanager
    def _guard_write(self) -> Generator[None]:
        """Raise `RunError` if the directory no longer holds this run, or on an `OSError`. No write is retried."""
        self.update_location()
        if not self._has_original_manifest():
            self._pending_snapshot = None
            raise RunError(
                f"Cannot write to {self.run_directory}: the directory or its {MANIFEST_FILE} was deleted or replaced "
                "during training. In Python, the trained policy is error.run.policy."
            )
        try:
            yield
        except OSError as error:
            self._pending_snapshot = None
            message = f"Cannot write to {self.run_directory}: {error}."
            with suppress(InputError):  # there is no checkpoint yet
                step_count = StoredRun.read(self.run_directory).checkpoint.progress["steps"]
                message += f" The last good checkpoint, from step {step_count:,}, can be resumed."
            raise RunError(message) from error


@contextmanager
def create_run_directory(run_directory: Path) -> Generator[RunWriter]:
    """Create and lock `run_directory`, which must be new or empty. Roll back if the run fails to start."""
    with ExitStack() as stack:
        with _translate_directory_errors(run_directory):
            absolute_directory = run_directory.absolute()
            created_paths = [path for path in (absolute_directory, *absolute_directory.parents) if not path.exists()]
            run_directory.mkdir(parents=True, exist_ok=True)
            for path in created_paths:
                with suppress(PermissionError), DirectoryHandle.open(path.parent) as parent:
                    parent.sync()
            directory = stack.enter_context(DirectoryHandle.open(run_directory))
            existing_names = directory.list_names()
        _check_directory_unused(run_directory, existing_names)
        writer = stack.enter_context(_open_writer(run_directory, directory))
        # Another process may have written a run before the lock was acquired.
        _check_directory_unused(run_directory, directory.list_names())
        try:
            yield writer
        except BaseException as error:
            with suppress(OSError):  # `rmdir` fails on a directory that is not empty, which is then kept
                if writer.should_discard_run(error):
                    for name in {*RUN_FILES} - existing_names:
                        directory.delete_file(name)
                    if directory.find_path() in (run_directory, absolute_directory):
                        for path in created_paths:
                            path.rmdir()
            raise


@contextmanager
def lock_run_directory(run_directory: Path) -> Generator[RunWriter]:
    """Hold the lock of `run_directory`. The operating system releases it if the process is killed."""
    with ExitStack() as stack:
        with _translate_directory_errors(run_directory):
            directory = stack.enter_context(DirectoryHandle.open(run_directory))
        yield stack.enter_context(_open_writer(run_directory, directory))


@contextmanager
def _open_writer(run_directory: Path, directory: DirectoryHandle) -> Generator[RunWriter]:
    with ExitStack() as stack:
        with _translate_directory_errors(run_directory):
            stack.enter_context(directory.lock(LOCK_FILE))
        writer = RunWriter(run_directory, directory)
        stack.callback(writer.update_location)  # an env's `close` may have called `os.chdir`
        yield writer


@contextmanager
def _translate_directory_errors(run_directory: Path) -> Generator[None]:
    try:
        yield
    except BlockingIOError:
        raise InputError(f"The run in {run_directory} is locked: another process is writing it.") from None
    except OSError as error:
        raise InputError(f"A run cannot be stored in {run_directory}: {error}") from error


def _check_directory_unused(run_directory: Path, names: set[str]) -> None:
    if MANIFEST_FILE in names:
        raise InputError(f"{run_directory} already holds a run. Resume it, or set out to a new directory.")
    if names - {LOCK_FILE, MANIFEST_FILE + PARTIAL_SUFFIX}:
        raise InputError(f"{run_directory} exists and is not empty. Set out to a new or empty directory.")


def _serialize_metrics(history: list[Metrics]) -> bytes:
    # At thousands of updates per second, the standard `json` module would take over 3% of the training time.
    return b"".join([orjson.dumps(metrics, default=float, option=orjson.OPT_APPEND_NEWLINE) for metrics in history])
