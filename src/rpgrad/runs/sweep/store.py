"""The sweep directory, which holds one run directory for each trial and the summary files."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rpgrad.analysis.rare_events import ExtremesTable
from rpgrad.errors import InputError, RunError
from rpgrad.fingerprint.comparison import Fingerprint, Outcome, format_names
from rpgrad.runs.resume import CALL_SETTINGS
from rpgrad.runs.storage.atomic_write import write_atomically
from rpgrad.runs.storage.directory import (
    LATEST_CHECKPOINT_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    StoredRun,
    get_known_settings,
    read_manifest,
)
from rpgrad.runs.storage.manifest import serialize_settings
from rpgrad.runs.storage.trees import PackedTree, unpack_tree
from rpgrad.runs.storage.writer import lock_run_directory
from rpgrad.runs.sweep.grid import Trial
from rpgrad.runs.sweep.result import Sweep
from rpgrad.runs.sweep.summary import write_plot, write_table
from rpgrad.training.run import Run

SWEEP_FILE = "sweep.json"
# These affect no result, except for the last two, which the fingerprint covers.
_UNCOMPARED_SETTINGS = (*CALL_SETTINGS, "step_timeout", "max_envs", "score", "env_args", "start_from")


@contextmanager
def lock_sweep_directory(sweep_directory: Path) -> Generator[None]:
    """Lock `sweep_directory`, which must be new, empty or that of an earlier sweep.

    A new directory is removed again if an `InputError` is raised before any run is written.
    """
    is_new = not sweep_directory.exists()
    try:
        sweep_directory.mkdir(parents=True, exist_ok=True)
        if not (sweep_directory / SWEEP_FILE).exists() and _list_file_names(sweep_directory) - {LOCK_FILE}:
            raise InputError(f"out={sweep_directory} is not empty and has no {SWEEP_FILE}. Choose a new directory.")
        (sweep_directory / SWEEP_FILE).touch()
    except OSError as error:
        raise InputError(f"Cannot store a sweep in out={sweep_directory}: {error}") from error
    with lock_run_directory(sweep_directory):
        try:
            yield
        except InputError:
            if is_new and _list_file_names(sweep_directory) == {SWEEP_FILE, LOCK_FILE}:
                for name in (SWEEP_FILE, LOCK_FILE):
                    (sweep_directory / name).unlink()
                with suppress(OSError):
                    sweep_directory.rmdir()
            raise


class RunLocator:
    """Finds the directory of each trial: `seed-N`, or `seed-N.2` and so on if earlier runs had another problem."""

    def __init__(self, sweep_directory: Path) -> None:
        self._sweep_directory = sweep_directory
        self._list_names = functools.cache(lambda path: _list_file_names(path) if path.is_dir() else set())
        self.rejection_reasons: Counter[str] = Counter()

    def find_run_directory(self, trial: Trial, fingerprint: Fingerprint) -> Path:
        """Return the directory of a stored run that is known to be that of `trial`, or else an unused one."""
        path, reason = self._sweep_directory / trial.relative_path, None
        names = [name for name in self._list_names(path.parent) if name.partition(".")[0] == path.name]
        for name in sorted(names, key=lambda name: (len(name), name)):
            if not (path.with_name(name) / MANIFEST_FILE).exists():
                if _list_file_names(path.with_name(name)) <= {LOCK_FILE}:
                    names.remove(name)
            elif (reason := _find_difference(trial, fingerprint, path.with_name(name))) is None:
                return path.with_name(name)
        self.rejection_reasons.update([reason] if reason else [])
        candidates = itertools.chain([path.name], (f"{path.name}.{number}" for number in itertools.count(2)))
        return path.with_name(next(name for name in candidates if name not in names))


def _find_difference(trial: Trial, fingerprint: Fingerprint, run_directory: Path) -> str | None:
    """Return why the run in `run_directory` may not be that of `trial`, or None if it is known to be."""
    try:
        manifest = read_manifest(run_directory)
    except InputError as error:
        return str(error)
    if manifest.fingerprint is None or manifest.changes:
        return "those have no fingerprint, or were resumed with a change"
    if trial.is_ambiguous:
        return "only secrets, which are not stored, distinguish their grid values"
    comparison = manifest.fingerprint.compare(fingerprint)
    expected_settings, _ = serialize_settings(trial.settings)
    changed_names = [
        name
        for name, stored_value in get_known_settings(manifest).items()
        if name not in (*_UNCOMPARED_SETTINGS, *manifest.ignored)
        # A custom object is absent from `expected_settings`, and must differ from any stored value.
        and (
            stored_value > trial.settings.steps if name == "steps" else stored_value != expected_settings.get(name, ...)
        )
    ]
    if changed_names or comparison.outcome is Outcome.CHANGED:
        changed_names += comparison.names if comparison.outcome is Outcome.CHANGED else ()
        return f"{format_names(changed_names)} changed"
    return f"{format_names(comparison.names)} may have changed" if comparison.outcome is Outcome.UNKNOWN else None


def load_run(trial: Trial, run_directory: Path) -> Run | None:
    """Return the run in `run_directory`, or None if it has completed no update."""
    if not (run_directory / LATEST_CHECKPOINT_FILE).exists():
        return None
    stored_run, settings = StoredRun.read(run_directory), trial.settings
    policy_template = settings.start_from if isinstance(settings.policy, str) else settings.policy
    return stored_run.to_run(stored_run.load_policy(policy_template))


def load_extremes(run_directory: Path) -> ExtremesTable | None:
    """Return `TrainingState.extremes` of the run in `run_directory`, without restoring its learner."""
    state = StoredRun.read(run_directory).checkpoint.state
    return unpack_tree(PackedTree({"": state.data[".extremes"]}, state.arrays), None, "The table of extremes")


def is_finished(trial: Trial, run: Run) -> bool:
    """Return whether `run` needs no more training or evaluation."""
    settings = trial.settings
    is_trained = run.steps >= settings.steps or run.stationary is not None
    needs_evaluation = settings.score and run.value_missing == Run.value_missing
    return is_trained and not needs_evaluation


def write_summary(sweep: Sweep, sweep_directory: Path) -> None:
    writers: dict[str, Callable[[BinaryIO], object]] = {
        SWEEP_FILE: lambda file: file.write(json.dumps(sweep.to_json(), indent=1).encode()),
        "summary.csv": lambda file: write_table(file, sweep.rankings),
        "summary.png": lambda file: write_plot(file, sweep.rankings),
    }
    for name, write_content in writers.items():
        with translate_write_errors(sweep_directory / name), write_atomically(sweep_directory / name) as file:
            write_content(file)


@contextmanager
def translate_write_errors(path: Path) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error}. The stored runs are intact, and repeating the call continues the sweep."
        ) from error


def _list_file_names(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir()}
