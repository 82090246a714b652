"""`report`: a self-contained HTML report on one or more runs."""

import base64
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from gymnasium.spaces import Discrete

from rpgrad.errors import InputError
from rpgrad.fingerprint.redaction import PLACEHOLDER, redact_json, redact_text
from rpgrad.policies.agent import Agent
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.runs.report import charts
from rpgrad.runs.report.findings import Finding, diagnose_run
from rpgrad.runs.report.gif import GifResult, render_episode_gif
from rpgrad.runs.report.policy_plot import plot_policy
from rpgrad.runs.storage.directory import (
    INITIAL_CHECKPOINT_FILE,
    MANIFEST_FILE,
    StoredRun,
    log,
    make_missing_run_error,
    parse_path,
    translate_read_errors,
    write_output_file,
)
from rpgrad.runs.storage.manifest import SECRET_LABEL, Manifest
from rpgrad.runs.summary import format_summary_rows
from rpgrad.simulators.resolve import EnvLike
from rpgrad.spaces import Layout, Spaces
from rpgrad.training.run import Run
from rpgrad.type_aliases import StrPath

_MAX_VISUALISED_POLICIES = 12  # later runs get no policy plot and no GIF


class RunSection(NamedTuple):
    """The template data of one run."""

    run: Run
    colour: str
    summary_rows: list[tuple[str, str]]
    findings: list[Finding]
    policy_png: bytes | None
    gif_result: GifResult
    settings: dict[str, str]


class _LoadedRun(NamedTuple):
    """`policy` is None for a user-defined module, which cannot be loaded without a template."""

    run: Run
    manifest: Manifest
    policy: Agent | None


def report(
    runs: Run | StrPath | Sequence[Run | StrPath],
    out: StrPath | None = None,
    env: EnvLike | None = None,
    gif: bool = True,
) -> Path:
    """Write an HTML page with the learning curves, policy, settings and findings of stored runs. Return its path.

    Args:
        runs: a run directory, a directory of run directories, or a list of either. Among several runs, one that
            has no checkpoint yet or is corrupt is named on the page and omitted.
        out: the output file. Defaults to report.html in the directory, or comparison.html in the first of several.
        env: an env with `render_mode="rgb_array"`, or a factory or name of one, in which to render the GIF.
            Not required for a run on a Gymnasium id.
        gif: whether to include a GIF of the policy, if the env supports rendering.
    """
    directories = [_get_directory(run) for run in (runs if isinstance(runs, list | tuple) else [runs])]
    if not directories:
        raise InputError(f"runs must contain at least one run, not {runs!r}.")
    default_name = "report.html" if len(directories) == 1 else "comparison.html"
    output_path = directories[0] / default_name if out is None else parse_path(out)
    run_directories = [path for directory in directories for path in _find_run_directories(directory)]
    loaded_runs, omitted_runs = _load_runs(run_directories)
    sections = [_build_section(loaded_run, run_index, env, gif) for run_index, loaded_run in enumerate(loaded_runs)]
    setting_names = dict.fromkeys(name for section in sections for name in section.settings)
    html = _load_template().render(
        sections=sections,
        omitted_runs={directory: redact_text(str(error)) for directory, error in omitted_runs.items()},
        charts=charts.render_charts([section.run for section in sections]),
        settings={name: [section.settings.get(name, "") for section in sections] for name in setting_names},
    )
    return write_output_file(output_path, html.encode(errors="backslashreplace"))


def _get_directory(run: Any) -> Path:
    if not isinstance(run, Run):
        return parse_path(run)
    if run.folder is None:
        raise InputError("report requires a stored run, but run.folder is None. Train with out=... first.")
    return parse_path(run.folder)


def _find_run_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a run, and otherwise the runs directly under it."""
    if _has_run_files(directory):
        return [directory]
    if run_directories := sorted(filter(_has_run_files, directory.glob("*/"))):
        return run_directories
    raise make_missing_run_error(directory)


def _has_run_files(directory: Path) -> bool:
    return any(os.path.lexists(directory / name) for name in (MANIFEST_FILE, INITIAL_CHECKPOINT_FILE))


def _load_runs(run_directories: list[Path]) -> tuple[list[_LoadedRun], dict[Path, InputError]]:
    """Return the runs that can be read, and the error of each other one. Raise the first error if none can."""
    loaded_runs, errors = [], {}
    for run_directory in run_directories:
        try:
            with translate_read_errors(run_directory):
                stored_run = StoredRun.read(run_directory)
                policy_data = stored_run.checkpoint.policy.data
                policy = None if "own" in policy_data else stored_run.load_policy()
                run = stored_run.to_run(policy or _create_placeholder_policy(policy_data["deterministic"]))
            loaded_runs.append(_LoadedRun(run, stored_run.manifest, policy))
        except InputError as error:
            errors[run_directory] = error
    if not loaded_runs:
        raise next(iter(errors.values()))
    for run_directory, error in errors.items():
        log.warning(f"The report omits {run_directory}. {error}")
    return loaded_runs, errors


def _create_placeholder_policy(deterministic: bool) -> Agent:
    """Return a `Run.policy` for the summary and the charts, which read only its action mode."""
    layout = Layout.from_space(Discrete(1))
    return Agent.from_module(TabularPolicy([[0.0]]), Spaces(layout, layout), deterministic=deterministic)


def _build_section(loaded_run: _LoadedRun, run_index: int, env: EnvLike | None, include_gif: bool) -> RunSection:
    run, manifest, policy = loaded_run
    visualised_policy = policy if run_index < _MAX_VISUALISED_POLICIES else None
    return RunSection(
        run,
        charts.get_colour(run_index),
        format_summary_rows(run),
        diagnose_run(run, manifest.spaces, policy),
        plot_policy(visualised_policy) if visualised_policy else None,
        render_episode_gif(visualised_policy, manifest, env) if visualised_policy and include_gif else GifResult(),
        _format_settings(manifest),
    )


def _format_settings(manifest: Manifest) -> dict[str, str]:
    # A manifest of format 1 holds the secrets in `env_args`.
    settings = {name: json.dumps(redact_json(value), ensure_ascii=False) for name, value in manifest.settings.items()}
    settings |= {
        name: PLACEHOLDER if label == SECRET_LABEL else f"your own {label}" for name, label in manifest.own.items()
    }
    return settings | {f"{name} version": version for name, version in manifest.versions.items()}


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.from_string(resources.files(__name__).joinpath("page.html").read_text("utf-8"))
