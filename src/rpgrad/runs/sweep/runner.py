"""`sweep`: train the unfinished trials, rank the settings, and re-evaluate the winner of each ranking."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from rpgrad.errors import Error, InputError, RunError
from rpgrad.fingerprint.comparison import Fingerprint, Outcome, format_names
from rpgrad.fingerprint.redaction import find_secrets, remove_secrets
from rpgrad.keywords import expand_keywords
from rpgrad.parallel.pool import WorkerLostError
from rpgrad.runs.identity import Identity
from rpgrad.runs.settings_file import read_settings
from rpgrad.runs.storage.directory import log, parse_path
from rpgrad.runs.sweep import store
from rpgrad.runs.sweep.executor import JobExecutor
from rpgrad.runs.sweep.grid import SWEEP_SETTINGS, Trial, expand_grid, format_choices, to_canonical_json
from rpgrad.runs.sweep.jobs import (
    EvaluationJob,
    FingerprintJob,
    TrainingJob,
    TrainingResult,
    read_run_files,
    write_run_files,
)
from rpgrad.runs.sweep.ranking import Ranking, RankingEntry, Winner, summarize_seeds
from rpgrad.runs.sweep.result import Failure, Sweep
from rpgrad.runs.terminal_text import escape_line
from rpgrad.sampling.workers import format_worker_loss, make_borrowed_env_error
from rpgrad.simulators import global_rng
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.factory import EnvFactory
from rpgrad.simulators.host import HostEnv
from rpgrad.simulators.resolve import EnvLike, EnvSource, find_env_definition, resolve_env
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings, SettingsKeywords
from rpgrad.type_aliases import StrPath

_BEST_RUN_ROLLOUT_MULTIPLIER = 4  # the best run's policy is the one that gets deployed, so it needs a narrower interval

type ProgressCallback = Callable[[int, int], object]


class SweepKeywords(SettingsKeywords, total=False, closed=True):
    env: EnvLike | None
    gamma: float | None
    steps: int | None
    seed: int | None
    grid: Mapping[str, Iterable[Any] | Mapping[str, Iterable[Any]]] | None


@expand_keywords
def sweep(
    plan: StrPath | Mapping[str, Any] | None = None,
    out: StrPath | None = None,
    progress: ProgressCallback | None = None,
    **keywords: Unpack[SweepKeywords],
) -> Sweep:
    """Train every combination of a grid, and rank the settings. Repeating the call resumes an interrupted sweep.

    Args:
        plan: a TOML file or a mapping, with `env`, the settings of `train`, and lists under `grid`.
        out: the output directory of the sweep.
        progress: called with the number of completed runs and the total number of runs.
        keywords: override `plan`. `workers` is the number of concurrent runs, and `ray` selects a Ray cluster.
            `max_envs` and `max_seconds` are limits for all runs together.
    """
    merged_plan = dict(plan or {}) if isinstance(plan, Mapping | None) else read_settings(parse_path(plan))
    merged_plan |= {name: value for name, value in {"out": out, **keywords}.items() if value is not None}
    sweep_settings = Settings.given({name: merged_plan.pop(name, None) for name in SWEEP_SETTINGS})
    deadline = sweep_settings.max_seconds and time.time() + sweep_settings.max_seconds
    if (output_directory := merged_plan.pop("out", None)) is None:
        raise InputError("A sweep requires an output directory: set out (--out DIR).")
    given_directory = parse_path(output_directory)
    sweep_directory = given_directory.absolute()  # an env may change the working directory
    runner = _SweepRunner(expand_grid(merged_plan), sweep_directory, sweep_settings, deadline)
    with store.lock_sweep_directory(sweep_directory), runner.create_executor() as executor:
        runner.run_trials(executor, progress or (lambda completed_count, total_count: None))
        is_given_path_valid = given_directory.absolute() == sweep_directory
        result = runner.build_result(executor, given_directory if is_given_path_valid else sweep_directory)
        store.write_summary(result, sweep_directory)
    return result


class _SweepRunner:
    """The state of one call of `sweep`.

    Attributes:
        outcomes: the run or the error of each completed trial.
        stopped_runs: the runs that the deadline stopped.
    """

    def __init__(self, trials: list[Trial], sweep_directory: Path, settings: Settings, deadline: float | None) -> None:
        self.trials, self.sweep_directory, self.deadline = trials, sweep_directory, deadline
        self.ray_address, self.max_envs = settings.ray, settings.max_envs
        self.worker_count = min(settings.workers, settings.max_envs or settings.workers)
        self.outcomes: dict[Trial, Run | Error] = {}
        self.stopped_runs: dict[Trial, Run] = {}
        self.run_directories = {trial: sweep_directory / trial.relative_path for trial in trials}
        self.identities = self._share_results(trials, lambda trial: trial.choices, _create_identity)
        resolve_source = partial(_resolve_source, max_envs=self.max_envs)
        self.sources = self._share_results(self.identities, lambda trial: trial.problem, resolve_source)
        for trial, source in self.sources.items():
            self.identities[trial].add_table(source)
        for identity in set(self.identities.values()):
            identity.mark_state()  # resolving an env may have called its constructor

    def _share_results[T](
        self, trials: Iterable[Trial], get_key: Callable[[Trial], object], compute: Callable[[Trial], T]
    ) -> dict[Trial, T]:
        """Return `compute(trial)` for each trial, called once for each key. An error becomes the trial's outcome."""
        results: dict[Trial, T] = {}
        results_by_key: dict[str, T | Error] = {}
        for trial in trials:
            if (key := to_canonical_json(get_key(trial))) not in results_by_key:
                try:
                    results_by_key[key] = compute(trial)
                except Error as error:
                    results_by_key[key] = error
            if isinstance(result := results_by_key[key], Error):
                self._record_error(trial, result)
            else:
                results[trial] = result
        return results

    def create_executor(self) -> JobExecutor:
        host_envs = [(source.name, source.env) for source in self.sources.values() if isinstance(source.env, HostEnv)]
        borrowed_names = [name for name, env in host_envs if env.is_borrowed]
        if self.worker_count > 1 or self.ray_address is not None:
            if borrowed_names:
                raise make_borrowed_env_error(borrowed_names[0])
            return JobExecutor(self.worker_count, self.ray_address, self.max_envs)
        # A Python env can crash or hang its process, so it is isolated in a worker where possible.
        use_worker = bool(host_envs) and not borrowed_names and os.name == "posix"
        return JobExecutor(1 if use_worker else 0, None)

    def run_trials(self, executor: JobExecutor, report_progress: ProgressCallback) -> None:
        """Train the unfinished trials. If every trial fails with an `InputError`, raise that of the first."""
        locator = store.RunLocator(self.sweep_directory)
        for trial in self.sources:
            self.run_directories[trial] = locator.find_run_directory(trial, self.identities[trial].fingerprint)
            self._load_outcome(trial)
        for reason, count in locator.rejection_reasons.items():
            log.warning(escape_line(f"Training {count:,} of the runs again, beside the stored ones: {reason}."))
        pending_trials = [trial for trial in self.trials if trial not in self.outcomes]
        report_progress(len(self.outcomes), len(self.trials))
        self._check_worker_envs(pending_trials, executor)
        jobs = [self._create_training_job(trial, executor, trial is pending_trials[0]) for trial in pending_trials]
        for job_index, result in executor.run_jobs(jobs):
            trial = pending_trials[job_index]
            self._record_result(trial, result if isinstance(result, TrainingResult) else TrainingResult(result))
            report_progress(len(self.outcomes), len(self.trials))
        input_errors = {trial: error for trial, error in self.outcomes.items() if isinstance(error, InputError)}
        if len(input_errors) == len(self.trials):
            raise input_errors[self.trials[0]]

    def build_result(self, executor: JobExecutor, displayed_directory: Path) -> Sweep:
        """Rank the outcomes. The paths in the result start with `displayed_directory`."""
        runs, run_choices, failures, unfinished = [], [], [], []
        trials_by_problem: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in self.trials:
            trials_by_problem[trial.ranking_key][to_canonical_json(trial.choices)].append(trial)
            choices = trial.choices | {"seed": trial.settings.seed}
            run_directory = displayed_directory / self.run_directories[trial].relative_to(self.sweep_directory)
            if trial not in self.outcomes:
                unfinished.append(choices)
            if isinstance(outcome := self.outcomes.get(trial, self.stopped_runs.get(trial)), Run):
                outcome.folder = run_directory
                runs.append(outcome)
                run_choices.append(choices)
            elif outcome is not None:
                failures.append(Failure(choices, run_directory, outcome))
        rankings = [self._rank_settings(list(groups.values()), executor) for groups in trials_by_problem.values()]
        return Sweep(displayed_directory, runs, run_choices, failures, rankings, unfinished)

    def _check_worker_envs(self, trials: list[Trial], executor: JobExecutor) -> None:
        """Run the jobs in this process if a worker would import another env than the one that was fingerprinted."""
        if not executor.uses_local_workers:
            return
        definitions = {id(trial.env): find_env_definition(trial.env) for trial in trials}.values()
        jobs = [FingerprintJob(definition) for definition in definitions if callable(definition)]
        for job_index, result in list(executor.run_jobs(jobs)):
            if isinstance(result, Fingerprint):
                comparison = jobs[job_index]().compare(result)
                if comparison.outcome is Outcome.CHANGED and executor.uses_local_workers:
                    log.warning(
                        f"The runs are trained in this process, one at a time, since a worker that imports the env "
                        f"gets another {escape_line(format_names(comparison.names))}."
                    )
                    executor.disable_workers()

    def _create_training_job(self, trial: Trial, executor: JobExecutor, is_first: bool) -> TrainingJob:
        keywords, run_directory, files = trial.keywords, self.run_directories[trial], None
        if self.max_envs:
            keywords = keywords | {"max_envs": self.max_envs // executor.get_concurrent_job_count()}
        if self.ray_address is not None:  # a remote worker cannot read a local directory, as `start_from` may be
            keywords, files = keywords | {"start_from": trial.initial_policy}, read_run_files(run_directory)
        source, identity = self.sources[trial], self.identities[trial]
        return TrainingJob(source, identity, keywords, run_directory, self.deadline, is_first, files)

    def _record_result(self, trial: Trial, result: TrainingResult) -> None:
        with store.translate_write_errors(self.run_directories[trial]):
            write_run_files(self.run_directories[trial], result.files)
        if (error := result.error) is None:
            self._load_outcome(trial)
            return
        if isinstance(error, WorkerLostError):
            error = RunError(format_worker_loss(error, self.sources[trial].name, trial.settings))
        self._record_error(trial, error)

    def _record_error(self, trial: Trial, error: Error) -> None:
        """Set the outcome of `trial` to `error`, without the secrets that an env's exception may quote."""
        if (message := remove_secrets(str(error), find_secrets(trial.settings.env_args))) != str(error):
            error.args = (message,)
        self.outcomes[trial] = error

    def _load_outcome(self, trial: Trial) -> None:
        """Set the outcome of `trial` if its run directory holds a finished run or is unreadable."""
        try:
            run = store.load_run(trial, self.run_directories[trial])
        except Error as error:
            self._record_error(trial, RunError(str(error)))
            return
        if run and store.is_finished(trial, run):
            self.outcomes[trial] = run
        elif run:
            self.stopped_runs[trial] = run

    def _rank_settings(self, trial_groups: list[list[Trial]], executor: JobExecutor) -> Ranking:
        """Rank `trial_groups`, which share one problem. The trials within a group differ only in the seed."""
        first_trial, entries = trial_groups[0][0], []
        for trials in trial_groups:
            settings = {name: value for name, value in trials[0].choices.items() if name not in first_trial.problem}
            outcomes = (self.outcomes.get(trial) for trial in trials)
            runs = [outcome if isinstance(outcome, Run) else None for outcome in outcomes]
            entries.append(RankingEntry.from_runs(settings, runs))
        entries.sort(key=lambda entry: entry.sort_key, reverse=True)
        env_name = self.sources[first_trial].name if first_trial in self.sources else str(first_trial.env)
        problem = {"env": env_name, **first_trial.settings.objective.to_keywords()} | first_trial.problem
        winner = self._reevaluate_winner(entries[0], first_trial, executor) if entries[0].value else None
        return Ranking(problem, entries, winner)

    def _reevaluate_winner(self, entry: RankingEntry, trial: Trial, executor: JobExecutor) -> Winner | None:
        """Evaluate the runs of `entry` on the env of `trial`. Return None if any evaluation fails."""
        values = [run.value.mean if run.value else 0 for run in entry.runs]
        best_index, options = values.index(max(values)), trial.settings.in_worker()
        if self.max_envs:
            options = replace(options, max_envs=self.max_envs // executor.get_concurrent_job_count())
        run_directories = {id(outcome): self.run_directories[key] for key, outcome in self.outcomes.items()}
        jobs = [
            EvaluationJob(
                self.sources[trial],
                options,
                run.policy,
                run.settings.objective,
                run.settings.seed,
                run.steps,
                store.load_extremes(run_directories[id(run)]),
                rollout_multiplier=_BEST_RUN_ROLLOUT_MULTIPLIER if run_index == best_index else 1,
            )
            for run_index, run in enumerate(entry.runs)
        ]
        estimates = {}
        for run_index, result in list(executor.run_jobs(jobs)):  # drain the pool before any early return
            if isinstance(result, Error):
                message = f"Re-evaluation of the winner ({format_choices(entry.settings)}) failed. {result}"
                log.warning(escape_line(remove_secrets(message, find_secrets(trial.settings.env_args))))
                return None
            estimates[run_index] = result
        value = summarize_seeds(list(estimates.values()))
        return Winner(entry.settings, value, entry.runs[best_index], estimates[best_index])


def _create_identity(trial: Trial) -> Identity:
    if isinstance(trial.initial_policy, Error):
        raise trial.initial_policy
    return Identity(trial.env, trial.settings.env_args, replace(trial.settings, start_from=trial.initial_policy))


def _resolve_source(trial: Trial, max_envs: int | None) -> EnvSource:
    """Resolve the env of `trial` in this process, so that workers need no access to local files."""
    with global_rng.preserve_state(), limit_open_envs(max_envs):
        source = resolve_env(trial.env, trial.settings.env_args)
    if isinstance(source.env, HostEnv) and isinstance(source.env.make, EnvFactory):
        source.env.make.close_cached_envs()  # they would hold licence seats while the workers run
    return source
