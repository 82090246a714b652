"""The part that `train` and `resume` share: run updates, write checkpoints and evaluate the final policy."""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from jaxtyping import PyTree

from rpgrad.analysis.budget import warn_if_imitation_dominates
from rpgrad.errors import Error
from rpgrad.learners.base import Learner
from rpgrad.learners.initial_policy import create_initial_policy
from rpgrad.runs.load import load_named_policy
from rpgrad.runs.storage.writer import RunWriter
from rpgrad.sampling.simulator import Simulator
from rpgrad.training.evaluation import evaluate_run, select_run_policy
from rpgrad.training.learner_choice import create_learner
from rpgrad.training.loop import Stopwatch, TrainingState, create_training_state, get_latest_policy, iter_updates
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings

type Callback = Callable[[Run], object] | None


def load_start_from(settings: Settings) -> Settings:
    """Return `settings` with `start_from` replaced by the policy, if it is a path or `module:function`."""
    if isinstance(settings.start_from, str | os.PathLike):
        return replace(settings, start_from=load_named_policy(settings.start_from))
    return settings


def start_training(simulator: Simulator, settings: Settings, callback: Callback, writer: RunWriter | None) -> Run:
    """Create the initial policy and the learner, and run the training loop. Without `writer` nothing is stored."""
    simulator.prepare_sampling()
    stopwatch, validation_step_count = Stopwatch(), simulator.step_count
    initial_policy = create_initial_policy(simulator, settings, settings.objective, settings.seed)
    warn_if_imitation_dominates(initial_policy.step_count, settings.steps)
    learner = create_learner(simulator, settings, initial_policy)
    state = create_training_state(learner, initial_policy)
    run_directory = writer.run_directory if writer else None
    run = Run(simulator.name, settings, initial_policy.agent, steps=initial_policy.step_count, folder=run_directory)
    run.validation_steps = validation_step_count
    run.diagnostic_steps = max(simulator.step_count - validation_step_count - run.steps, 0)  # replays during imitation
    stopwatch.add_elapsed_time(run)
    if writer:
        with _attach_run_to_error(run):
            writer.write_initial_checkpoint(run, initial_policy)
    return run_training_loop(simulator, learner, state, run, callback, writer)


def run_training_loop(
    simulator: Simulator,
    learner: Learner[PyTree],
    state: TrainingState,
    run: Run,
    callback: Callback,
    writer: RunWriter | None,
) -> Run:
    """Update `run` in place until training ends or `callback` returns true, then select and evaluate its policy."""
    with _attach_run_to_error(run), writer.save_on_exit(run) if writer else nullcontext():
        simulator.prepare_sampling()
        for state in iter_updates(simulator, learner, state, run):  # noqa: B020
            run.clear_evaluation()  # the estimates of a resumed run belong to an earlier policy
            if writer:
                writer.record_state(run, state)
            if callback and callback(run):
                break
        if writer and run.settings.score:
            writer.save_checkpoint()
        # A certificate of stationarity belongs to the latest policy.
        if run.history and not (run.stationary or run.selection_steps):
            select_run_policy(simulator, get_latest_policy(learner, state, run), state, run)
        if run.settings.score:
            evaluate_run(simulator, state, run)
        if writer and (run.settings.score or run.selection_steps):
            writer.record_state(run, state)
    return run


@contextmanager
def _attach_run_to_error(run: Run) -> Generator[None]:
    """Set `error.run` to `run` on any exception, so that the caller can still reach the policy."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Error) or not hasattr(error, "run"):
            with suppress(AttributeError):  # the exception is immutable
                error.run = run  # ty: ignore[invalid-assignment]
        raise
