"""The contents of run.json: the env, the settings, their fingerprint and the library versions."""

import functools
import json
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np

from rpgrad.errors import InputError
from rpgrad.fingerprint.comparison import Fingerprint
from rpgrad.fingerprint.redaction import redact_json
from rpgrad.runs.storage.migrations import FORMAT
from rpgrad.spaces import Spaces
from rpgrad.training.settings import Settings

SECRET_LABEL = "secret"

_LIBRARIES = ("rpgrad", "jax", "jaxlib", "numpy", "scipy", "equinox", "optax", "gymnasium")


@dataclass(frozen=True)
class Manifest:
    """The description of a run. The field names are keys of run.json.

    Attributes:
        env: the env's name, for display.
        reference: the id, `module:factory` or path from which the env can be recreated, if there is one.
        settings: the JSON-serializable settings, including defaults.
        own: for each other setting, and for each other entry of `env_args` as `env_args.NAME`, the class or function
            name of the user's object, or `SECRET_LABEL`.
        versions: the versions of Python and the libraries when the run started.
        checksum: the SHA-256 of the env's file, if it is a table file.
        relative_reference: the path of that file from the run directory.
        table_ids: the digest of a table's state and action ids.
        fingerprint: that of the env and the method. Format 1 has none.
        ignored: the settings that had no effect on the policy. `settings` holds the policy's own values, or None.
        changes: a record of each change of the problem or the method that `resume` was told to accept.
    """

    env: str
    reference: str | None
    settings: dict[str, Any]
    own: dict[str, str]
    versions: dict[str, str]
    spaces: Spaces
    checksum: str | None
    relative_reference: str | None = None
    table_ids: str | None = None
    fingerprint: Fingerprint | None = None
    ignored: list[str] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parse the `content` of run.json. Raise `InputError` if its format is newer than `FORMAT`."""
        data = json.loads(content)
        if data["format"] > FORMAT:
            raise InputError(
                f"The run is stored in format {data['format']}, but this version of rpgrad reads formats up to "
                f"{FORMAT}. Upgrade rpgrad to load it."
            )
        return cls(
            env=str(data["env"]),
            reference=data["reference"] and str(data["reference"]),
            settings=dict(data["settings"]),
            own=dict(data["own"]),
            versions=dict(data["versions"]),
            spaces=Spaces.from_json(data["spaces"]),
            checksum=data["checksum"],
            relative_reference=data.get("relative_reference") and str(data["relative_reference"]),
            table_ids=data.get("table_ids"),
            fingerprint=data.get("fingerprint") and Fingerprint.from_json(data["fingerprint"]),
            ignored=list(data.get("ignored", ())),
            changes=list(data.get("changes", ())),
        )

    @property
    def unstored_env_args(self) -> dict[str, str]:
        """The label in `own` of each entry of `env_args` that `settings` lacks."""
        prefix = "env_args."
        return {name.removeprefix(prefix): label for name, label in self.own.items() if name.startswith(prefix)}

    def to_bytes(self) -> bytes:
        fingerprint = self.fingerprint and self.fingerprint.to_json()
        data = {"format": FORMAT, **vars(self), "spaces": self.spaces.to_json(), "fingerprint": fingerprint}
        return f"{json.dumps(data, indent=1)}\n".encode()


def serialize_settings(settings: Settings) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `Manifest.settings` and `Manifest.own` for `settings`."""
    json_settings, object_names = {}, {}
    for name in (setting.name for setting in fields(settings)):
        value = getattr(settings, name)
        if name == "start_from" and is_run_path(value):
            value = os.path.realpath(os.path.expanduser(value))  # noqa: PTH111 (it never raises)
        elif name == "env_args":
            value, env_object_names = serialize_env_args(value)
            object_names |= env_object_names
        try:
            json_settings[name] = round_trip_json(list(value) if type(value) is tuple else value)
        except TypeError, ValueError:
            object_names[name] = get_object_name(value)
    return json_settings, object_names


def serialize_env_args(env_args: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the entries that JSON holds and that contain no secret, and `Manifest.own` for the others."""
    json_args, object_names = {}, {}
    for name, value in env_args.items():
        try:
            json_value = round_trip_json(value)
        except TypeError, ValueError:
            object_names[f"env_args.{name}"] = get_object_name(value)
            continue
        if redact_json(json_value, name) == json_value:
            json_args[name] = json_value
        else:
            object_names[f"env_args.{name}"] = SECRET_LABEL
    return json_args, object_names


def get_object_name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def get_relative_path(path: str, run_directory: Path) -> str | None:
    try:
        return os.path.relpath(path, run_directory.resolve())
    except ValueError:  # it is on another Windows drive
        return None


def is_run_path(value: object) -> bool:
    """Return whether `value` is a path, as opposed to `module:function` or a policy object."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and (":" not in value or os.sep in value))


@functools.cache
def get_library_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in _LIBRARIES}}


def round_trip_json(value: Any) -> Any:
    """Return `value` after a JSON round trip. Raise `TypeError` or `ValueError` if it does not round-trip."""
    if (decoded_value := json.loads(json.dumps(value, default=np.generic.item))) != value or _has_default(value):
        raise ValueError(f"A value of type {type(value).__name__} changes in JSON.")
    return decoded_value


def _has_default(value: object) -> bool:
    """Return whether `value` contains a dict with a default, such as a `defaultdict`, which `==` ignores."""
    if isinstance(value, dict):
        return hasattr(value, "__missing__") or any(map(_has_default, value.values()))
    return isinstance(value, list) and any(map(_has_default, value))
