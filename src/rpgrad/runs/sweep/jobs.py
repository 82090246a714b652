"""The jobs of a sweep: training one run, and re-evaluating one policy."""

import copy
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rpgrad.analysis.final_evaluation import reevaluate_policy
from rpgrad.analysis.rare_events import ExtremesTable
from rpgrad.errors import Error, RunError
from rpgrad.estimate import Estimate
from rpgrad.fingerprint.comparison import Fingerprint
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.runs.identity import Identity
from rpgrad.runs.resume import resume_run
from rpgrad.runs.storage.atomic_write import write_atomically
from rpgrad.runs.storage.directory import (
    INITIAL_CHECKPOINT_FILE,
    LATEST_CHECKPOINT_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    PREVIOUS_CHECKPOINT_FILE,
)
from rpgrad.runs.storage.writer import create_run_directory
from rpgrad.runs.train import parse_settings, start_stored_run
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.simulators.resolve import EnvSource

# In this order, a run directory is resumable at every stage of a copy.
_COPIED_FILES = (MANIFEST_FILE, INITIAL_CHECKPOINT_FILE, METRICS_FILE, PREVIOUS_CHECKPOINT_FILE, LATEST_CHECKPOINT_FILE)


class TrainingResult(NamedTuple):
    """The result of a `TrainingJob`. `files` holds the run directory's contents if a remote worker wrote them."""

    error: Error | None
    files: Mapping[str, bytes] = {}


@dataclass(frozen=True)
class TrainingJob:
    """Train or resume one run. A worker without access to `run_directory` receives its contents as `files`.

    Attributes:
        deadline: the value of `time.time()` after which training stops at the next update boundary.
        is_first: whether the job starts even after `deadline`, so that every call of a sweep makes progress.
    """

    source: EnvSource
    identity: Identity
    keywords: dict[str, Any]
    run_directory: Path
    deadline: float | None = None
    is_first: bool = False
    files: Mapping[str, bytes] | None = None

    def __call__(self) -> TrainingResult:
        if self.files is None:
            return TrainingResult(self._train_or_resume(self.run_directory))
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_directory = Path(temporary_directory)
            write_run_files(run_directory, self.files)
            return TrainingResult(self._train_or_resume(run_directory), read_run_files(run_directory))

    def _train_or_resume(self, run_directory: Path) -> Error | None:
        keywords, identity = dict(self.keywords), copy.copy(self.identity)
        if self.deadline is not None:
            if time.time() >= self.deadline and not self.is_first:
                return None
            keywords["max_seconds"] = max(self.deadline - time.time(), sys.float_info.min)
        try:
            identity.fingerprint = identity.compute_fingerprint()  # a data file may have changed since the sweep began
            if (run_directory / MANIFEST_FILE).exists():
                overrides = {name: value for name, value in keywords.items() if value is not None}
                resume_run(run_directory, self.source, overrides, identity=identity)
            else:
                settings, initial_policy = parse_settings(keywords)
                with create_run_directory(run_directory) as writer:
                    start_stored_run(self.source, settings, initial_policy, None, writer, identity)
        except Error as error:
            return error
        except Exception as error:  # a user-defined optimiser or estimator may raise any exception
            return RunError(f"{type(error).__name__}: {error}")
        return None


@dataclass(frozen=True)
class EvaluationJob:
    """Call `reevaluate_policy`, whose rollouts are independent of training and ranking."""

    source: EnvSource
    options: Options
    policy: Agent
    objective: Objective
    seed: int
    training_step_count: int
    extremes: ExtremesTable | None
    rollout_multiplier: int

    def __call__(self) -> Estimate:
        with open_simulator(self.source, self.options) as simulator:
            policy = simulator.prepare_agent(self.policy)
            return reevaluate_policy(
                simulator,
                policy,
                self.objective,
                self.seed,
                self.training_step_count,
                self.extremes,
                self.rollout_multiplier,
            )


@dataclass(frozen=True)
class FingerprintJob:
    """Compute the fingerprint of an env as a worker has it. A worker imports the user's modules anew."""

    definition: Any

    def __call__(self) -> Fingerprint:
        return Identity(self.definition, {}).fingerprint


def read_run_files(run_directory: Path) -> dict[str, bytes]:
    return {name: (run_directory / name).read_bytes() for name in _COPIED_FILES if (run_directory / name).exists()}


def write_run_files(run_directory: Path, files: Mapping[str, bytes]) -> None:
    for name in _COPIED_FILES:
        if name in files:
            run_directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(run_directory / name) as file:
                file.write(files[name])
