"""The keywords that every call on an env shares: those of its objective, and those of `Options`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rpgrad.errors import check_choice
from rpgrad.objectives.base import Objective
from rpgrad.objectives.settings import OBJECTIVE_KEYWORD_NAMES, ObjectiveKeywords, ProblemDefaults
from rpgrad.simulators.options import Options, SimulatorKeywords


class ProblemKeywords(ObjectiveKeywords, SimulatorKeywords, closed=True):
    """It is closed so that every type checker rejects an unknown keyword."""


def parse_problem(
    gamma: float | None, keywords: Mapping[str, Any], defaults: ProblemDefaults | None = None
) -> tuple[Objective, Options]:
    """Validate `keywords`, and split them into the objective and the simulator's options."""
    for name in keywords:
        check_choice("setting", name, [*OBJECTIVE_KEYWORD_NAMES, *(field.name for field in fields(Options))])
    objective, remaining = (defaults or ProblemDefaults()).split_keywords({"gamma": gamma, **keywords})
    return objective, Options.given(remaining)
