"""The base class of the groups into which the settings of a call are divided."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from rpgrad.errors import InputError, check_choice


@dataclass(frozen=True, kw_only=True)
class SettingsGroup:
    """The settings that one component owns. A subclass validates them in `__post_init__`, and calls `super()`."""

    def __post_init__(self) -> None:
        pass

    @classmethod
    def given(cls, keywords: Mapping[str, Any]) -> Self:
        """Create an instance from a user's `keywords`. None selects the default, and an unknown name is an error."""
        for name in keywords:
            check_choice("setting", name, (field.name for field in fields(cls)))
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def _set_fields(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _check_booleans(self, *names: str) -> None:
        for name in names:
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")

    def _check_mappings(self, *names: str) -> None:
        for name in names:
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must map argument names to values, not {getattr(self, name)!r}.")
