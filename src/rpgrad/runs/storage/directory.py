"""Read a run directory. No module or function that it refers to is imported or executed."""

import errno
import logging
import math
import os
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import orjson

from rpgrad.errors import Error, InputError, RunError
from rpgrad.learners.base import Metrics
from rpgrad.policies.agent import Agent
from rpgrad.runs.storage.atomic_write import write_atomically
from rpgrad.runs.storage.checkpoint import Checkpoint
from rpgrad.runs.storage.manifest import Manifest
from rpgrad.runs.storage.policy import unpack_policy
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings
from rpgrad.type_aliases import StrPath

MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
LOCK_FILE = "lock"
LATEST_CHECKPOINT_FILE = "checkpoint.npz"
PREVIOUS_CHECKPOINT_FILE = "previous.npz"
INITIAL_CHECKPOINT_FILE = "start.npz"
CHECKPOINT_FILES = (LATEST_CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, INITIAL_CHECKPOINT_FILE)  # newest first
RUN_FILES = (MANIFEST_FILE, METRICS_FILE, *CHECKPOINT_FILES, LOCK_FILE)

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)  # failures that are not caused by the path

log = logging.getLogger("rpgrad")


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run directory.

    Attributes:
        run_directory: the absolute path, which stays valid if an env calls `os.chdir`.
        checkpoint_name: the file that `checkpoint` was read from.
        given_path: the path as the caller gave it, which becomes `Run.folder`.
    """

    run_directory: Path
    manifest: Manifest
    checkpoint: Checkpoint
    checkpoint_name: str
    given_path: Path

    @classmethod
    def read(cls, path: StrPath) -> Self:
        """Read the manifest and the newest valid checkpoint. Raise `InputError` if two checkpoints are corrupt."""
        run_directory = parse_path(path)
        manifest = read_manifest(run_directory)
        error_messages: list[str] = []
        for name in CHECKPOINT_FILES:
            try:
                checkpoint = Checkpoint.read(run_directory / name)
            except FileNotFoundError:
                continue
            except Exception as error:  # zipfile, NumPy and json raise many unrelated exception types
                error_messages.append(f"{run_directory / name} is damaged ({type(error).__name__}: {error}).")
                if len(error_messages) == 2:
                    break
                continue
            if error_messages:
                step_count = checkpoint.progress["steps"]
                log.warning(f"{error_messages[0]} Using the last good checkpoint, {name}, from step {step_count:,}.")
            return cls(run_directory.absolute(), manifest, checkpoint, name, run_directory)
        raise InputError(
            " ".join(error_messages) or f"The run in {run_directory} has no checkpoint yet. Retry later, or resume it."
        )

    def load_policy(self, template: object = None) -> Agent:
        """Return the checkpoint's policy. A custom module takes its structure from `template`."""
        with translate_read_errors(self.run_directory / self.checkpoint_name):
            return unpack_policy(self.checkpoint.policy, self.manifest.spaces, template)

    def read_history(self) -> list[Metrics]:
        """Return the metrics of each update up to the checkpoint. A line that cannot be parsed is skipped."""
        path, update_count = self.run_directory / METRICS_FILE, self.checkpoint.progress["updates"]
        history: list[Metrics] = []
        with translate_read_errors(path), suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError):
                    if (metrics := orjson.loads(line))["update"] <= update_count:
                        history.append({name: _parse_metric(value) for name, value in metrics.items()})
        if len(history) < update_count:
            log.warning(f"{path} holds only {len(history):,} of the run's {update_count:,} updates.")
        return history

    def to_run(self, policy: Agent, settings: Settings | None = None) -> Run:
        """Return the `Run` at the checkpoint. `settings` defaults to the stored settings."""
        with translate_read_errors(self.run_directory / MANIFEST_FILE):
            settings = settings or Settings.given(get_known_settings(self.manifest))
        history, progress = self.read_history(), self.checkpoint.progress
        return Run(self.manifest.env, settings, policy, history=history, folder=self.given_path, **progress)


def _parse_metric(value: object) -> float:
    """Return `value`, or NaN if it is not a number. A non-finite metric is stored as null."""
    return value if isinstance(value, int | float) else math.nan


def parse_path(path: StrPath) -> Path:
    """Return `path` with `~` expanded. Raise `InputError` if it has another type, is empty or contains a null byte."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"Expected a path, not {path!r}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  # `Path.expanduser` raises on a name such as ~draft


def read_manifest(run_directory: Path) -> Manifest:
    path = run_directory / MANIFEST_FILE
    with translate_read_errors(path):
        if not path.is_file():
            raise make_missing_run_error(run_directory)
        return Manifest.parse(path.read_bytes())


def make_missing_run_error(directory: Path) -> InputError:
    return InputError(f"There is no run in {directory}: it has no {MANIFEST_FILE}.")


def get_known_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the stored settings that are fields of `Settings`, so that a run with a removed setting still loads."""
    return {field.name: manifest.settings[field.name] for field in fields(Settings) if field.name in manifest.settings}


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Convert an exception from reading or parsing `path` to an `InputError` that names the file."""
    try:
        yield
    except Error:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({type(error).__name__}: {error}).") from error


def write_output_file(path: Path, content: bytes) -> Path:
    """Write a report or an export to `path` atomically, and return `path`. It must not be one of a run's files."""
    try:
        resolved_path = path.resolve()
        if resolved_path.name in RUN_FILES and (resolved_path.parent / MANIFEST_FILE).exists():
            raise InputError(f"The output path {path} is part of a run. Choose another file name.")
        if resolved_path.exists() and not resolved_path.is_file():
            raise InputError(f"The output path {path} exists and is not a file.")
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(resolved_path) as file:
            file.write(content)
    except OSError as error:
        error_type = RunError if error.errno in _STORAGE_ERRNOS else InputError
        raise error_type(f"Cannot write {path}: {error}") from error
    return path
