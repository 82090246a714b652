"""The entry point of training: validate the arguments, create the run directory and start the run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from rpgrad.errors import check_callback
from rpgrad.keywords import expand_keywords
from rpgrad.runs.identity import Identity
from rpgrad.runs.load import check_table_ids
from rpgrad.runs.record import ManifestRecorder, find_ignored_settings
from rpgrad.runs.session import Callback, load_start_from, start_training
from rpgrad.runs.storage.directory import parse_path, read_manifest
from rpgrad.runs.storage.manifest import is_run_path
from rpgrad.runs.storage.writer import RunWriter, create_run_directory
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.resolve import EnvLike
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings, SettingsKeywords
from rpgrad.type_aliases import StrPath


class TrainKeywords(SettingsKeywords, closed=True):
    """It is closed so that every type checker rejects an unknown keyword."""


@expand_keywords
def train(
    env: EnvLike,
    gamma: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    callback: Callback = None,
    **keywords: Unpack[TrainKeywords],
) -> Run:
    """Find a policy with a high discounted value J = E Σ γ^t r_t, and evaluate it on independent rollouts.

    Args:
        env: a Gymnasium id, `rpgrad/<id>`, `gymnax/<id>`, `brax/<id>`, `module:factory`, the path of a table,
            a function or class that returns an env, a compiled env, or a Gymnasium env object.
        gamma: the discount factor. By default, that of the policy in `start_from`, or else 0.99.
        steps: the budget of simulator steps; 200,000 by default.
        seed: the same seed gives the same run; 0 by default.
        out: a new or empty directory in which to store the run. By default nothing is written.
        callback: called with the run after each update. A true return value stops training.
        keywords: see `Settings` and `Options`. `start_from` may also be a run directory or `module:function`.
    """
    settings, initial_policy = parse_settings({"gamma": gamma, "steps": steps, "seed": seed, **keywords})
    check_callback(callback)
    if out is None:
        with open_simulator(env, settings) as simulator:
            return start_training(simulator, prepare_settings(simulator, settings, initial_policy)[0], callback, None)
    with create_run_directory(parse_path(out)) as writer:
        identity = Identity(env, settings.env_args, replace(settings, start_from=initial_policy))
        return start_stored_run(env, settings, initial_policy, callback, writer, identity)


def parse_settings(keywords: Mapping[str, Any]) -> tuple[Settings, Any]:
    """Return the settings, with an absolute path as `start_from` if it is a path, and the policy that it names."""
    initial_policy = load_start_from(Settings.given(keywords)).start_from
    if is_run_path(keywords.get("start_from")):
        keywords = {**keywords, "start_from": parse_path(keywords["start_from"]).absolute()}
    return Settings.given(keywords, initial_policy), initial_policy


def start_stored_run(
    env: EnvLike, settings: Settings, initial_policy: Any, callback: Callback, writer: RunWriter, identity: Identity
) -> Run:
    """Train a new run into the directory of `writer`. `initial_policy` is `settings.start_from`, loaded."""
    recorder = ManifestRecorder(writer, identity)
    with recorder.track_state(callback) as tracked_callback, open_simulator(env, settings) as simulator:
        run_settings, actual = prepare_settings(simulator, settings, initial_policy)
        recorder.write_manifest(recorder.create_manifest(simulator.source, simulator.spaces, settings, actual))
        return start_training(simulator, run_settings, tracked_callback, writer)


def prepare_settings(simulator: Simulator, settings: Settings, initial_policy: Any) -> tuple[Settings, dict[str, Any]]:
    """Return the settings with `initial_policy` and its actual architecture, and `find_ignored_settings` of them."""
    if isinstance(settings.start_from, Path):
        check_table_ids(settings.start_from, read_manifest(settings.start_from), simulator.source)
    settings = replace(settings, start_from=initial_policy)
    actual = find_ignored_settings(settings, simulator.spaces)
    return replace(settings, **{name: value for name, value in actual.items() if value is not None}), actual
