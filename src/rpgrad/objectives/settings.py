"""From the keywords of a call to its objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from typing_extensions import TypedDict

from rpgrad.errors import InputError
from rpgrad.objectives import horizons
from rpgrad.objectives.base import Objective
from rpgrad.objectives.discounted import Discounted
from rpgrad.settings_group import SettingsGroup

DEFAULT_OBJECTIVE = Discounted()


class ObjectiveKeywords(TypedDict, total=False):
    """The keywords that select an objective, apart from `gamma`, which is also positional."""

    half_life: float | None


OBJECTIVE_KEYWORD_NAMES = ("gamma", *sorted(ObjectiveKeywords.__optional_keys__))


def resolve_objective(
    gamma: float | None, default: Objective | None = DEFAULT_OBJECTIVE, **keywords: Unpack[ObjectiveKeywords]
) -> Objective:
    """Return the objective that `gamma` and `keywords` select, or `default` if all of them are None."""
    if (half_life := keywords.get("half_life")) is not None:
        if gamma is not None:
            raise InputError(f"Give gamma or half_life, not both (gamma={gamma!r}, half_life={half_life!r}).")
        return Discounted(horizons.half_life(half_life))
    if gamma is not None:
        return Discounted(gamma)
    if default is None:
        raise InputError("Give the discount, as gamma or half_life.")
    return default


def split_objective_keywords(
    keywords: Mapping[str, Any], default: Objective = DEFAULT_OBJECTIVE
) -> tuple[Objective, dict[str, Any]]:
    """Return the objective that `keywords` select, and the other keywords."""
    remaining = dict(keywords)
    selected = {name: remaining.pop(name, None) for name in OBJECTIVE_KEYWORD_NAMES}
    return resolve_objective(default=default, **selected), remaining


@dataclass(frozen=True)
class ProblemDefaults:
    """What a call uses for the keywords that it is not given. A trained policy supplies those of its training."""

    objective: Objective = DEFAULT_OBJECTIVE
    duration: str | None = None
    truncation: str | None = None

    def split_keywords(self, keywords: Mapping[str, Any]) -> tuple[Objective, dict[str, Any]]:
        """Return the objective that `keywords` select, and the other keywords with these defaults applied."""
        objective, remaining = split_objective_keywords(keywords, self.objective)
        # `duration` is the unit of time of `self.objective`, so it applies only together with that.
        defaults = {"duration": self.duration if objective is self.objective else None, "truncation": self.truncation}
        return objective, remaining | {name: value for name, value in defaults.items() if remaining.get(name) is None}


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(SettingsGroup):
    """The stored form of an objective."""

    gamma: float = DEFAULT_OBJECTIVE.gamma

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(**self.objective.to_keywords())

    @property
    def objective(self) -> Objective:
        return Discounted(self.gamma)
