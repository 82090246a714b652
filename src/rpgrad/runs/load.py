"""Load a stored run, and the problem that it was trained on."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import equinox as eqx

from rpgrad.errors import InputError
from rpgrad.fingerprint.comparison import Comparison, Outcome, format_names
from rpgrad.policies.agent import Agent
from rpgrad.runs.identity import ENV_PARTS, Identity, compute_ids_digest
from rpgrad.runs.storage.directory import StoredRun, log, parse_path, read_manifest
from rpgrad.runs.storage.manifest import SECRET_LABEL, Manifest, is_run_path
from rpgrad.simulators.arguments import call_builder
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.resolve import EnvLike, EnvSource, import_user_module, is_table_file, resolve_env
from rpgrad.training.run import Run
from rpgrad.type_aliases import StrPath

PROBLEM_SETTINGS = ("env_args", "truncation", "duration", "measures", "failure_reward")


def load(folder: StrPath, policy: eqx.Module | Agent | None = None) -> Run:
    """Load a run that is finished, in progress or was killed. This needs no env and executes no stored code.

    Args:
        folder: the run directory, which was the `out` of `train`.
        policy: if the run trained a custom module, an instance with the same structure and array shapes.
    """
    stored_run = StoredRun.read(folder)
    return stored_run.to_run(stored_run.load_policy(policy))


def load_problem(
    run_directory: StrPath, env: EnvLike | None = None, env_args: Mapping[str, Any] | None = None
) -> tuple[Run, EnvLike, dict[str, Any]]:
    """Return the stored run, its env unless `env` is given, and the `Options` keywords that define its problem.

    The stored env is returned as a reference. Resolving a `module:factory` reference imports that module.
    `env_args` override and complete the stored ones.
    """
    stored_run = StoredRun.read(run_directory)
    run, manifest = stored_run.to_run(stored_run.load_policy()), stored_run.manifest
    options = {name: manifest.settings[name] for name in PROBLEM_SETTINGS if name in manifest.settings}
    options = {name: value for name, value in options.items() if value is not None or name == "duration"}
    if max_envs := manifest.settings.get("max_envs"):  # a licence applies to every call
        options["max_envs"] = max_envs
    if env is None:
        env = get_env_reference(manifest, stored_run.run_directory)
    elif not _takes_stored_env_args(manifest, stored_run.run_directory, env):
        return run, env, options | {"env_args": dict(env_args or {})}
    return run, env, options | {"env_args": merge_env_args(manifest, env_args)}


def _takes_stored_env_args(manifest: Manifest, run_directory: Path, env: EnvLike) -> bool:
    """Return whether `env`, which the caller gave in place of the run's, has the same constructor."""
    if manifest.reference is None:
        return "env_args" not in manifest.own and set(manifest.unstored_env_args.values()) <= {SECRET_LABEL}
    return get_env_reference(manifest, run_directory) in (env, isinstance(env, str) and os.path.realpath(env))


def merge_env_args(manifest: Manifest, env_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the stored `env_args` updated with the given ones. Raise `InputError` if an unstored one is missing."""
    if "env_args" in manifest.own and not env_args:  # format 1 stores either all of them or none
        raise InputError(f"The env_args of {manifest.env} contained objects, which are not stored. Pass them again.")
    if missing := {name: label for name, label in manifest.unstored_env_args.items() if name not in (env_args or {})}:
        raise InputError(
            f"A run stores no secrets or objects, so the env_args of {manifest.env} lack "
            f"{', '.join(f'{name} ({label})' for name, label in missing.items())}. "
            f"Pass env_args={{{', '.join(f'{name!r}: ...' for name in missing)}}} again, or --env-arg NAME=VALUE."
        )
    merged = dict(manifest.settings.get("env_args", {}))
    for name, value in (env_args or {}).items():
        if not (type(value) in (int, float) and merged.get(name) == value):  # 10 in place of 10.0 is no change
            merged[name] = value
    return merged


def get_env_reference(manifest: Manifest, run_directory: Path) -> str:
    """Return the id, `module:factory` or path of the run's env. Raise `InputError` if none was stored.

    A table that was moved or copied together with `run_directory` takes precedence over one at the original path.
    """
    if manifest.reference is None:
        raise InputError(
            f"The run's env, {manifest.env}, was passed as an object or function, which is not stored. "
            "Pass it again: env=... in Python, or --env module:factory."
        )
    if manifest.relative_reference and os.path.isfile(path := run_directory / manifest.relative_reference):  # noqa: PTH113
        return str(path.resolve())
    return manifest.reference


def check_table_ids(run_directory: StrPath, manifest: Manifest, source: EnvSource) -> None:
    """Raise `InputError` if the indices of the run's policy may stand for other ids in the table `source`."""
    if manifest.table_ids:
        if compute_ids_digest(source) in (None, manifest.table_ids):
            return
        cause = "has changed its state or action ids, or their order,"
    elif manifest.checksum and source.reference == manifest.reference and source.checksum != manifest.checksum:
        cause = "has changed, possibly in its ids,"  # format 1 has no digest of them
    else:
        return
    raise InputError(
        f"The table {source.name} {cause} since the run in {run_directory} was trained. Its policy would select "
        "actions for the wrong states. Restore the table, or train a new run."
    )


def compare_with_manifest(
    manifest: Manifest, identity: Identity, source: EnvSource | None, parts: Iterable[str]
) -> Comparison:
    """Compare `parts` of `identity`, whose env is `source`, with those of a stored run."""
    if source:
        identity.add_table(source)
    if manifest.fingerprint:
        return manifest.fingerprint.compare(identity.fingerprint, list(parts))
    if manifest.checksum and source and source.checksum not in (None, manifest.checksum):
        return Comparison(Outcome.CHANGED, (f"the table file {source.name}",))
    return Comparison(Outcome.UNKNOWN, ("a run of format 1",))


def check_stored_problem(run_directories: Sequence[StrPath], env: EnvLike, env_args: Mapping[str, Any]) -> EnvLike:
    """Log a notice for each run that was trained on another env than `env`, and reject a table with other ids.

    Return `env`, resolved if it is a table, so that it is read only once.
    """
    identity = Identity(env, env_args)
    source = None
    for run_directory in run_directories:
        manifest = read_manifest(parse_path(run_directory))
        if source is None and (manifest.table_ids or is_table_file(env)):
            with limit_open_envs(1):
                source = resolve_env(env, env_args)
        if source:
            check_table_ids(run_directory, manifest, source)
        comparison = compare_with_manifest(manifest, identity, source, ENV_PARTS)
        if comparison.outcome is Outcome.CHANGED:
            log.warning(
                f"The env has changed since the run in {run_directory} was trained: {format_names(comparison.names)}. "
                "The result is for the env as it is now."
            )
    return source or env


def load_named_policy(reference: StrPath) -> Agent | Callable[..., Any]:
    """Return the policy that `reference` identifies. It is a run directory or `module:function`."""
    if is_run_path(reference):
        return load(reference).policy
    module_name, _, attribute_path = str(reference).rpartition(":")
    return call_builder(str(reference), lambda: attrgetter(attribute_path)(import_user_module(module_name)), {})
