"""Continue a stored run from its last checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import equinox as eqx
from jaxtyping import PyTree

from rpgrad.errors import InputError, check_callback
from rpgrad.fingerprint.comparison import Outcome, format_names
from rpgrad.keywords import expand_keywords
from rpgrad.learners.base import Learner
from rpgrad.learners.initial_policy import InitialPolicy, create_initial_policy
from rpgrad.objectives.settings import split_objective_keywords
from rpgrad.policies.agent import Agent
from rpgrad.runs.identity import ENV_PARTS, INITIAL_POLICY_PARTS, METHOD_PARTS, Identity
from rpgrad.runs.legacy_masks import open_run_simulator
from rpgrad.runs.load import check_table_ids, compare_with_manifest, get_env_reference, merge_env_args
from rpgrad.runs.record import ManifestRecorder
from rpgrad.runs.session import Callback, load_start_from, run_training_loop, start_training
from rpgrad.runs.storage.checkpoint import Checkpoint
from rpgrad.runs.storage.directory import (
    CHECKPOINT_FILES,
    INITIAL_CHECKPOINT_FILE,
    StoredRun,
    get_known_settings,
    log,
    parse_path,
    read_manifest,
    translate_read_errors,
)
from rpgrad.runs.storage.manifest import Manifest, get_library_versions, is_run_path, serialize_env_args
from rpgrad.runs.storage.policy import unpack_policy
from rpgrad.runs.storage.trees import unpack_tree
from rpgrad.runs.storage.writer import lock_run_directory
from rpgrad.sampling.simulator import Simulator
from rpgrad.simulators.resolve import EnvLike
from rpgrad.training.learner_choice import create_learner
from rpgrad.training.loop import TrainingState, create_training_state
from rpgrad.training.run import Run
from rpgrad.training.settings import Settings, SettingsKeywords
from rpgrad.type_aliases import StrPath

# These are never read from a run directory. A stored `ray` could otherwise cause a connection to a cluster.
CALL_SETTINGS = ("workers", "ray", "devices", "max_seconds")
_PERSISTED_OVERRIDES = ("steps", "score", "until_stationary", "failure_reward", "max_envs")
_OVERRIDABLE_SETTINGS = frozenset({*CALL_SETTINGS, *_PERSISTED_OVERRIDES, "step_timeout", "start_from", "env_args"})


class ResumeKeywords(SettingsKeywords, total=False, closed=True):
    gamma: float | None
    seed: int | None


@expand_keywords
def resume(
    folder: StrPath,
    steps: int | None = None,
    env: EnvLike | None = None,
    callback: Callback = None,
    allow_env_change: bool = False,
    **keywords: Unpack[ResumeKeywords],
) -> Run:
    """Continue a stored run. On the same machine and versions, the result equals that of an uninterrupted run.

    Args:
        folder: the run directory, which was the `out` of `train`.
        steps: the new total step budget. The default is the stored budget.
        env: the env again, if it was passed as an object or a function.
        callback: as for `train`.
        allow_env_change: whether to continue although the code, the data or the arguments of the env have changed,
            or those of a custom `policy`, `update` or `estimator`. The change is recorded in run.json.
        keywords: the run's custom `policy`, `update`, `estimator` or `start_from` again, and the secrets and objects
            in its `env_args`, if it had any; and `workers`, `ray`, `devices`, `step_timeout`, `max_envs`,
            `max_seconds`, `failure_reward`, `score` or `until_stationary`.
    """
    check_callback(callback)
    if not isinstance(allow_env_change, bool):
        raise InputError(f"allow_env_change must be true or false, not {allow_env_change!r}.")
    overrides = {name: value for name, value in {"steps": steps, **keywords}.items() if value is not None}
    return resume_run(parse_path(folder), env, overrides, callback, allow_env_change)


def resume_run(
    run_directory: Path,
    env: EnvLike | None,
    overrides: dict[str, Any],
    callback: Callback = None,
    allow_env_change: bool = False,
    identity: Identity | None = None,
) -> Run:
    """Implement `resume`. A sweep passes the `identity` that it computed before it resolved `env`."""
    read_manifest(run_directory)  # fail before creating a lock file in a directory that is not a run
    with lock_run_directory(run_directory) as writer:
        manifest = read_manifest(run_directory)
        has_checkpoint = any((run_directory / name).exists() for name in CHECKPOINT_FILES)
        settings = _merge_settings(manifest, overrides, has_checkpoint)
        stored_run = StoredRun.read(run_directory) if has_checkpoint else None
        if stored_run:
            _check_step_budget(settings, stored_run)
        env = get_env_reference(manifest, run_directory) if env is None else env
        initial_policy = None if stored_run else load_start_from(settings).start_from
        identity = identity or Identity(env, settings.env_args, replace(settings, start_from=initial_policy))
        recorder = ManifestRecorder(writer, identity)
        with (
            recorder.track_state(callback) as tracked_callback,
            open_run_simulator(env, settings, manifest) as simulator,
        ):
            changed_names = _check_changes(run_directory, manifest, identity, simulator, settings, has_checkpoint)
            if changed_names and not allow_env_change:
                raise InputError(
                    f"The env or the method has changed since the run started: {format_names(changed_names)}. To "
                    "continue regardless, pass allow_env_change=True (--allow-env-change). Or train a new run with "
                    "start_from set to this run's directory."
                )
            current_manifest = recorder.create_manifest(simulator.source, simulator.spaces, settings, {})
            step_count = stored_run.checkpoint.progress["steps"] if stored_run else 0
            updated_manifest = _update_manifest(manifest, current_manifest, changed_names, step_count)
            if stored_run is None:
                recorder.write_manifest(updated_manifest)
                return start_training(simulator, replace(settings, start_from=initial_policy), tracked_callback, writer)
            policy_template = overrides.get("policy", overrides.get("start_from"))
            learner, state, run = _restore_training(stored_run, simulator, settings, policy_template)
            if updated_manifest.changes != manifest.changes:
                run.clear_evaluation()
                run.stationary = None
            _warn_if_versions_differ(manifest)
            recorder.write_manifest(updated_manifest)
            writer.rewind_to_checkpoint(stored_run, run)
            return run_training_loop(simulator, learner, state, run, tracked_callback, writer)


def _merge_settings(manifest: Manifest, overrides: dict[str, Any], has_checkpoint: bool) -> Settings:
    """Apply `overrides` to the stored settings. Reject a change to a fixed setting, and a missing custom object."""
    stored_values = {name: value for name, value in get_known_settings(manifest).items() if name not in CALL_SETTINGS}
    stored_settings = Settings.given(stored_values)
    objective, overrides = split_objective_keywords(overrides, default=stored_settings.objective)
    overrides = {
        name: value
        for name, value in (overrides | objective.to_keywords()).items()
        if name not in manifest.ignored or isinstance(value, eqx.Module | Agent)
    }
    settings = Settings.given(stored_values | overrides)
    for name in (overrides.keys() & stored_values.keys()) - _OVERRIDABLE_SETTINGS:
        is_policy_template = name == "policy" and "start_from" in manifest.own
        if not is_policy_template and getattr(settings, name) != getattr(stored_settings, name):
            raise InputError(
                f"A resumed run keeps its {name}={stored_values[name]!r}. To change it, train a new run with "
                "start_from set to this run's directory."
            )
    restored_names = ("policy", "start_from") if has_checkpoint else ()
    own_names = [name for name in manifest.own if not name.startswith("env_args")]
    if missing_names := [name for name in own_names if name not in (*overrides, *restored_names)]:
        raise InputError(
            f"The run used a custom {' and '.join(f'{name} ({manifest.own[name]})' for name in missing_names)}, "
            f"which cannot be stored. Pass {', '.join(f'{name}=...' for name in missing_names)} to rpgrad.resume."
        )
    learner = stored_values.get("learner", settings.learner)  # a later `until_stationary` does not change its state
    return replace(settings, learner=learner, env_args=merge_env_args(manifest, overrides.get("env_args")))


def _check_step_budget(settings: Settings, stored_run: StoredRun) -> None:
    completed_steps = stored_run.checkpoint.progress["steps"]
    # The last batch of a finished run may exceed the stored budget, which therefore stays valid.
    if settings.steps < min(stored_run.manifest.settings["steps"], completed_steps):
        raise InputError(
            f"steps={settings.steps:,} is the total step budget, but the run has already taken "
            f"{completed_steps:,} steps."
        )


def _check_changes(
    run_directory: Path,
    manifest: Manifest,
    identity: Identity,
    simulator: Simulator,
    settings: Settings,
    has_checkpoint: bool,
) -> tuple[str, ...]:
    """Return the names of what has changed. Raise `InputError` for a change with which the policy is unusable."""
    if simulator.spaces.sort_keys() != manifest.spaces.sort_keys():  # format 1 stores sorted keys
        raise InputError(f"The env {simulator.name} has other spaces than the run's env, {manifest.env}.")
    check_table_ids(run_directory, manifest, simulator.source)
    parts = (*ENV_PARTS, *METHOD_PARTS, *(() if has_checkpoint else INITIAL_POLICY_PARTS))
    comparison = compare_with_manifest(manifest, identity, simulator.source, parts)
    if comparison.outcome is Outcome.CHANGED:
        return comparison.names
    if manifest.fingerprint or "env_args" not in manifest.settings:
        return ()
    stored_args, current_args = (
        serialize_env_args(args) for args in (manifest.settings["env_args"], settings.env_args)
    )
    return () if stored_args == current_args else ("env_args",)


def _update_manifest(stored: Manifest, current: Manifest, changed_names: tuple[str, ...], step_count: int) -> Manifest:
    """Return `stored` with the overrides in `current`, and with a record of any change to the problem."""
    settings = stored.settings | {name: current.settings[name] for name in (*_PERSISTED_OVERRIDES, "env_args")}
    own = {name: label for name, label in stored.own.items() if not name.startswith("env_args")}
    own |= {f"env_args.{name}": label for name, label in current.unstored_env_args.items()}
    manifest = replace(stored, settings=settings, own=own, spaces=current.spaces)  # with the declared key order
    if changed_names or (stored.checksum and current.checksum):
        location_fields = ("env", "reference", "relative_reference", "checksum", "table_ids")
        manifest = replace(manifest, **{name: getattr(current, name) for name in location_fields})
    if changed_names and current.fingerprint:
        stored_parts = stored.fingerprint.parts if stored.fingerprint else {}
        fingerprint = replace(current.fingerprint, parts=stored_parts | current.fingerprint.parts)
        manifest = replace(manifest, fingerprint=fingerprint)
    if (previous_reward := stored.settings.get("failure_reward")) != settings["failure_reward"]:
        changed_names += (f"failure_reward, from {previous_reward} to {settings['failure_reward']}",)
    new_changes = [{"steps": step_count, "changed": list(changed_names)}] if changed_names else []
    return replace(manifest, changes=stored.changes + new_changes)


def _restore_training(
    stored_run: StoredRun, simulator: Simulator, settings: Settings, policy_template: object
) -> tuple[Learner[PyTree], TrainingState, Run]:
    """Recreate the learner from the initial checkpoint, and its state and the run from the loaded checkpoint."""
    initial_policy = _read_initial_policy(stored_run, simulator, settings, policy_template)
    settings = _restore_start_from(settings, stored_run.manifest, initial_policy.agent)
    learner = create_learner(simulator, settings, initial_policy)
    state = create_training_state(learner, initial_policy)
    if stored_run.checkpoint_name != INITIAL_CHECKPOINT_FILE:
        with translate_read_errors(stored_run.run_directory / stored_run.checkpoint_name):
            try:
                state = unpack_tree(stored_run.checkpoint.state, state, "The learner state of this version and update")
            except InputError as error:
                raise InputError(
                    f"{error} To continue from the stored policy, train a new run with start_from set to this "
                    "run's directory."
                ) from None
    return learner, state, stored_run.to_run(stored_run.load_policy(policy_template).on(simulator.spaces), settings)


def _read_initial_policy(
    stored_run: StoredRun, simulator: Simulator, settings: Settings, policy_template: object
) -> InitialPolicy:
    path, manifest = stored_run.run_directory / INITIAL_CHECKPOINT_FILE, stored_run.manifest
    try:
        checkpoint = Checkpoint.read(path)
    except Exception as error:  # zipfile, NumPy and json raise many unrelated exception types
        message = f"{path} cannot be read ({type(error).__name__}: {error})."
        if manifest.settings.get("start_from") or manifest.own.keys() & {"start_from", "policy"}:
            raise InputError(
                f"{message} To continue from the stored policy, train a new run with start_from set to this run's "
                "directory."
            ) from error
        log.warning(f"{message} The initial policy is recreated from the run's seed.")
        return create_initial_policy(simulator, replace(settings, start_from=None), settings.objective, settings.seed)
    with translate_read_errors(path):
        agent = unpack_policy(checkpoint.policy, simulator.spaces, policy_template)
        template = InitialPolicy(agent, is_untrained=False)
        return unpack_tree(checkpoint.state, template, "The InitialPolicy of this version")._replace(agent=agent)


def _restore_start_from(settings: Settings, manifest: Manifest, initial_agent: Agent) -> Settings:
    """Return `settings` with `start_from` resolved. A resumed run uses it only to estimate `Run.gain`."""
    started_from_agent = manifest.own.get("start_from") in ("Agent", type(initial_agent.module).__name__)
    if started_from_agent or is_run_path(settings.start_from):
        return replace(settings, start_from=initial_agent)
    if settings.start_from is None and "start_from" in manifest.own:
        log.warning(f"Pass start_from={manifest.own['start_from']} again to estimate the gain over it.")
    return load_start_from(settings)


def _warn_if_versions_differ(manifest: Manifest) -> None:
    differences = [
        f"{name} {manifest.versions.get(name)} (now {version})"
        for name, version in get_library_versions().items()
        if manifest.versions.get(name) != version
    ]
    if differences:
        log.warning(
            f"The run started with {', '.join(differences)}, so it may not be bitwise equal to an uninterrupted run."
        )
