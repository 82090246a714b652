"""What identifies the problem and the method of a run, for `resume`, sweeps and the commands that open a run."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import equinox as eqx
import gymnasium as gym
from gymnasium.envs import registration

from rpgrad.envs.tabular import TabularMDP
from rpgrad.fingerprint.comparison import Fingerprint
from rpgrad.fingerprint.files import compute_path_digest, compute_text_digest
from rpgrad.fingerprint.traversal import INDIRECT_PREFIX, Components, TraversalOptions, compute_components
from rpgrad.policies.agent import Agent, unwrap_act_method
from rpgrad.runs.storage.manifest import round_trip_json
from rpgrad.simulators.resolve import EnvLike, EnvSource, find_env_definition
from rpgrad.training.settings import Settings

ENV_PARTS = ("env", "env_args")
METHOD_PARTS = ("update", "update_args", "estimator", "estimator_args", "policy")
INITIAL_POLICY_PARTS = ("initial policy", "start_from")  # a run depends on them only until its first checkpoint


class Identity:
    """The objects that define a run, and their fingerprint at the time of construction.

    Construct it before the env is opened, which may modify those objects or change the working directory.
    A copy in another process has no objects, and sees only changes of the data files.
    """

    def __init__(self, env: EnvLike, env_args: Mapping[str, Any], settings: Settings | None = None) -> None:
        self._working_directory = Path.cwd()
        self._roots = {
            "env": _get_env_roots(find_env_definition(env)),
            "env_args": {"env_args": _normalise_arguments(env_args)},
        } | (_get_method_roots(settings) if settings else {})
        self._file_paths: dict[tuple[str, str], Path] = {}
        self.fingerprint = Fingerprint({})
        self.fingerprint = self.compute_fingerprint()

    def __copy__(self) -> Identity:
        duplicate = object.__new__(Identity)
        vars(duplicate).update(vars(self))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_roots": {}}

    @property
    def file_names(self) -> set[str]:
        """The names of the components that are data files."""
        return {name for _, name in self._file_paths}

    def add_table(self, source: EnvSource) -> None:
        """Add the contents of `source` if it was read from a table file. The file's name and format do not count."""
        if source.checksum and "env" in self._roots:
            del self._roots["env"]  # the arrays are never read again, so one digest suffices
            self.fingerprint.parts["env"] = self._compute_part("env", _get_env_roots(source.env))

    def mark_state(self) -> None:
        """Exclude from `fingerprint` whatever has changed since it was computed."""
        self.fingerprint = self.fingerprint.mark_state(self.fingerprint, self.compute_fingerprint())

    def compute_fingerprint(self) -> Fingerprint:
        """Return the fingerprint of the objects and the data files as they are now."""
        parts = {part: dict(components) for part, components in self.fingerprint.parts.items()}
        for (part, name), path in self._file_paths.items():
            if part not in self._roots and path.exists():  # a remote worker may lack the file
                prefix = INDIRECT_PREFIX if str(parts[part].get(name)).startswith(INDIRECT_PREFIX) else ""
                parts[part][name] = (digest := compute_path_digest(path)) and prefix + digest
        return Fingerprint(parts | {part: self._compute_part(part, roots) for part, roots in self._roots.items()})

    def _compute_part(self, part: str, roots: Mapping[str, object]) -> Components:
        options = TraversalOptions(True, part == "env_args", self._working_directory)
        components: Components = {}
        for name, value in roots.items():
            root_components, file_paths = compute_components(value, name, options)
            components |= root_components
            self._file_paths |= {(part, file_name): path for file_name, path in file_paths.items()}
        return components


def compute_ids_digest(source: EnvSource) -> str | None:
    """Return the digest of the state and action ids of a table, in the order of their indices."""
    if not isinstance(source.env, TabularMDP):
        return None
    return compute_text_digest(repr([list(map(str, ids)) for ids in (source.env.ids.states, source.env.ids.actions)]))


def _get_env_roots(definition: object) -> dict[str, object]:
    """Return the objects that define an env. Their names depend on its form, since two forms are not comparable."""
    match definition:
        case None:
            return {}
        case registration.EnvSpec():
            entry_point = definition.entry_point
            with suppress(Exception):  # opening the env reports the error
                entry_point = (
                    registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
                )
            fields = {
                name: getattr(definition, name) for name in ("kwargs", "max_episode_steps", "additional_wrappers")
            }
            return _get_env_roots(entry_point) | {"env spec": fields}
        case gym.vector.VectorEnv():  # only what builds its envs is used
            vector_env = definition.unwrapped
            return {"env functions": list(dict.fromkeys(getattr(vector_env, "env_fns", [vector_env.spec])))}
        case type():
            return {"env type": definition.__name__, "env class": definition}
        case gym.Env():
            return {"env type": type(definition.unwrapped).__name__, "env object": definition}
    is_lambda = getattr(definition, "__name__", None) == "<lambda>"
    return {"env lambda" if is_lambda else "env factory" if callable(definition) else "env object": definition}


def _get_method_roots(settings: Settings) -> dict[str, dict[str, object]]:
    values = {name: getattr(settings, name) for name in (*METHOD_PARTS, "start_from")}
    for name in ("update_args", "estimator_args"):
        values[name] = _normalise_arguments(values[name])
    if not isinstance(policy := settings.policy, str):
        values["initial policy"] = policy
        values["policy"] = eqx.filter(policy.module if isinstance(policy, Agent) else policy, eqx.is_array, True)
    return {name: {name: _get_agent_contents(value)} for name, value in values.items() if not _is_named(value)}


def _normalise_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Sort `arguments`, and convert each as storing it would, such as an `IntEnum` to an int."""
    normalised = {name: arguments[name] for name in sorted(arguments, key=str)}
    for name, value in normalised.items():
        with suppress(TypeError, ValueError):
            normalised[name] = round_trip_json(value)
    return normalised


def _is_named(value: object) -> bool:
    """Return whether a setting is a name or absent, so that the stored settings identify it."""
    return isinstance(value, str | None) or (isinstance(value, dict) and not value)


def _get_agent_contents(value: object) -> object:
    if isinstance(agent := unwrap_act_method(value), Agent):
        return agent.spec.template.static, agent.numbers, agent.allowed, agent.deterministic
    return value
