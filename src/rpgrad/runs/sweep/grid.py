"""Expansion of a sweep's grid into one trial for each combination of values."""

import functools
import hashlib
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rpgrad.errors import Error, InputError
from rpgrad.fingerprint.redaction import redact_json
from rpgrad.objectives.settings import OBJECTIVE_KEYWORD_NAMES, split_objective_keywords
from rpgrad.runs.load import PROBLEM_SETTINGS, load_named_policy
from rpgrad.runs.storage.directory import parse_path
from rpgrad.runs.storage.manifest import get_object_name, is_run_path, round_trip_json
from rpgrad.simulators.resolve import EnvLike
from rpgrad.training.settings import Settings
from rpgrad.type_aliases import StrPath

MAX_RUNS = 100_000
SWEEP_SETTINGS = ("workers", "ray", "max_envs", "max_seconds")  # they apply to all runs together
_MAPPING_SETTINGS = ("env_args", "estimator_args", "update_args")
_SCALAR_SETTINGS = ("env", "seed", *OBJECTIVE_KEYWORD_NAMES, "steps", "step_size", "rollouts", "estimator", "update")
_PROBLEM_KEYS = {"env", *OBJECTIVE_KEYWORD_NAMES, *PROBLEM_SETTINGS} - {"measures"}


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a sweep. `choices` holds its grid values in JSON form, excluding the seed and any secret.

    Attributes:
        initial_policy: the policy that `start_from` names, or the error from loading it.
        is_ambiguous: whether only a secret distinguishes one of `choices` from another value of its axis.
    """

    env: EnvLike
    keywords: dict[str, Any]
    choices: dict[str, Any]
    initial_policy: Any = None
    is_ambiguous: bool = False

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.given(self.keywords)

    @property
    def problem(self) -> dict[str, Any]:
        """The choices that define the policy's value. Only trials with equal `problem` are comparable."""
        return {name: value for name, value in self.choices.items() if name.partition(".")[0] in _PROBLEM_KEYS}

    @property
    def ranking_key(self) -> str:
        """It includes the objective, which a trial may inherit from its `start_from`."""
        return to_canonical_json([self.problem, self.settings.objective.to_keywords()])

    @property
    def relative_path(self) -> Path:
        """The run directory within the sweep directory. It is independent of other trials, so a grid can grow."""
        slug = re.sub(r"[^\w.]+", "-", format_choices(self.choices), flags=re.ASCII).strip("-")[:60]
        digest = hashlib.sha256(to_canonical_json(self.choices).encode()).hexdigest()[:10]
        return Path(f"{slug}-{digest}", f"seed-{self.settings.seed}")


class _AxisEntry(NamedTuple):
    """One value of a grid axis. `json_value` is the representation that is displayed and stored."""

    value: Any
    json_value: Any
    is_ambiguous: bool = False


def expand_grid(plan: Mapping[str, Any]) -> list[Trial]:
    """Return a validated trial for each combination in `plan["grid"]`, which overrides the rest of `plan`."""
    base_keywords = dict(plan)
    if not isinstance(grid := base_keywords.pop("grid", {}), Mapping):
        raise InputError(f"grid must be a table of lists, such as seed = [0, 1, 2] under [grid], not {grid!r}.")
    ordered_axes = sorted(_flatten_grid(grid), key=lambda axis: axis[0] == "seed")  # the seed varies fastest
    axes = {name: _parse_axis(name, values) for name, values in ordered_axes}
    if (run_count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"grid expands to {run_count:,} runs, but a sweep supports at most {MAX_RUNS:,}.")
    for name in _SCALAR_SETTINGS:
        if isinstance(base_keywords.get(name), list):
            raise InputError(f"{name}={base_keywords[name]!r} is a list. Put the values to sweep under [grid].")
    Settings.given({name: value for name, value in base_keywords.items() if name != "env"})
    load_policy = functools.cache(_load_initial_policy)
    return [
        _create_trial(base_keywords, dict(zip(axes, entries, strict=True)), load_policy)
        for entries in itertools.product(*axes.values())
    ]


def format_choices(choices: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in choices.items()) or "settings"


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _flatten_grid(grid: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and values of each axis. Nested axes get dotted names, such as `env_args.demand`."""
    for name, values in grid.items():
        if name in (*SWEEP_SETTINGS, "out"):
            raise InputError(f"{name} applies to the whole sweep, so it cannot be under [grid].")
        if name in _MAPPING_SETTINGS and isinstance(values, Mapping):
            yield from ((f"{name}.{argument}", argument_values) for argument, argument_values in values.items())
        else:
            yield str(name), values


def _parse_axis(name: str, values: Any) -> list[_AxisEntry]:
    """Return an entry for each of `values`, which must be a non-empty sequence without duplicates."""
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values[:1]):
        raise InputError(
            f"Under [grid], {name} must be a list of at least one value, not {redact_json(values, name)!r}."
        )
    if len(values[: MAX_RUNS + 1]) > MAX_RUNS:  # sliced because len() overflows on a huge range
        raise InputError(f"Under [grid], {name} has too many values: a sweep supports at most {MAX_RUNS:,} runs.")
    json_values = [_to_json_value(value, index) for index, value in enumerate(values)]
    unique_keys = set()
    for json_value in json_values:
        key = json_value if type(json_value) in (int, float) else to_canonical_json(json_value)
        if key in unique_keys:
            raise InputError(
                f"Under [grid], {name} lists {format_value(redact_json(json_value, name))} twice. "
                "Values must be unique."
            )
        unique_keys.add(key)
    labels = [redact_json(json_value, name) for json_value in json_values]
    label_counts = Counter(map(to_canonical_json, labels))
    return [
        _AxisEntry(value, label)
        if label_counts[to_canonical_json(label)] == 1
        else _AxisEntry(value, f"{format_value(label)} {index + 1}", is_ambiguous=True)
        for index, (value, label) in enumerate(zip(values, labels, strict=True))
    ]


def _to_json_value(value: Any, index: int) -> Any:
    """Return `value` in JSON form or, if it is not serializable, a label from its name and its `index` in the axis."""
    try:
        return round_trip_json(
            str(value) if isinstance(value, Path) else list(value) if type(value) is tuple else value
        )
    except TypeError, ValueError:
        return f"{get_object_name(value)} {index + 1}"


def _load_initial_policy(reference: StrPath) -> Any:
    try:
        return load_named_policy(reference)
    except Error as error:
        return error


def _create_trial(
    base_keywords: Mapping[str, Any], entries: Mapping[str, _AxisEntry], load_policy: Callable[..., Any]
) -> Trial:
    keywords = dict(base_keywords)
    for name, entry in entries.items():
        setting_name, _, argument = name.partition(".")
        if setting_name in _MAPPING_SETTINGS and argument:
            keywords[setting_name] = {**keywords.get(setting_name, {}), argument: entry.value}
        else:
            keywords[name] = entry.value
    if (env := keywords.pop("env", None)) is None:
        raise InputError("env is missing. Name the env in the sweep's settings, or list envs under [grid].")
    if isinstance(initial_policy := keywords.get("start_from"), str | os.PathLike):
        if is_run_path(initial_policy):
            keywords["start_from"] = parse_path(initial_policy).absolute()
        initial_policy = load_policy(keywords["start_from"])
    settings = Settings.given(keywords, initial_policy)
    keywords = split_objective_keywords(keywords)[1] | settings.objective.to_keywords()
    if settings.duration is not None:  # an explicit gamma would not inherit it from `start_from`
        keywords["duration"] = settings.duration
    choices = {name: entry.json_value for name, entry in entries.items() if name != "seed"}
    return Trial(env, keywords, choices, initial_policy, any(entry.is_ambiguous for entry in entries.values()))
