"""A stored fingerprint, and its comparison with another."""

import enum
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from rpgrad.fingerprint.traversal import INDIRECT_PREFIX, STATE, Components

_MAX_LISTED_NAMES = 3


class Outcome(enum.Enum):
    SAME = enum.auto()
    CHANGED = enum.auto()
    UNKNOWN = enum.auto()


class Comparison(NamedTuple):
    """`names` are the components that changed or, if the outcome is unknown, those that cannot be compared."""

    outcome: Outcome
    names: tuple[str, ...] = ()


def format_names(names: Sequence[str]) -> str:
    remaining_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {remaining_count} more" * (remaining_count > 0)


@dataclass(frozen=True)
class Fingerprint:
    """The components of each part of a problem and a method, such as `env` and `update`.

    Attributes:
        bytecode_version: the digests of code are comparable only within one version.
    """

    parts: dict[str, Components]
    bytecode_version: str = sys.implementation.cache_tag

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls({part: dict(components) for part, components in data["parts"].items()}, data["bytecode_version"])

    def to_json(self) -> dict[str, Any]:
        return vars(self)

    def compare(self, current: Fingerprint, parts: Collection[str] | None = None) -> Comparison:
        """Compare `parts`, by default all, with those of `current`.

        A component that only `current` has is no change, since the component that refers to it would differ.
        """
        changed_names, unknown_names = [], []
        for part in self.parts.keys() | current.parts.keys() if parts is None else parts:
            if (part in self.parts) != (part in current.parts):
                unknown_names.append(part)
                continue
            for name, digest in self.parts.get(part, {}).items():
                current_digest = current.parts[part].get(name)
                if STATE in (digest, current_digest) or (digest is not None and digest == current_digest):
                    continue
                is_changed = digest and current_digest and not digest.startswith(INDIRECT_PREFIX)
                label = name if name.startswith(part) else f"{name} in {part}"
                (changed_names if is_changed else unknown_names).append(label)
        if changed_names and self.bytecode_version == current.bytecode_version:
            return Comparison(Outcome.CHANGED, tuple(sorted(changed_names)))
        names = tuple(sorted(changed_names + unknown_names))
        return Comparison(Outcome.UNKNOWN if names else Outcome.SAME, names)

    def mark_state(self, earlier: Fingerprint, later: Fingerprint, unknown_names: Collection[str] = ()) -> Self:
        """Mark as state each component that changed from `earlier` to `later`, or as unknown if in `unknown_names`."""

        def mark_component(part: str, name: str, digest: str | None) -> str | None:
            if digest == STATE or earlier.parts.get(part, {}).get(name) == later.parts.get(part, {}).get(name):
                return digest
            return None if name in unknown_names else STATE

        parts = {
            part: {name: mark_component(part, name, digest) for name, digest in components.items()}
            for part, components in self.parts.items()
        }
        return replace(self, parts=parts)
