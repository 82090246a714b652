"""The registry of named estimators."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from rpgrad.errors import InputError, check_choice
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import Estimator
from rpgrad.estimators.companion import RPGTD, RPGAdvantage
from rpgrad.estimators.paper import RPG
from rpgrad.estimators.references import GAE, Reinforce

type EstimatorLike = Literal["all-steps", "rpg", "rpg-advantage", "rpg-td", "reinforce", "gae"] | Estimator

ESTIMATORS: dict[str, Callable[..., Estimator]] = {
    "all-steps": AllSteps,
    "rpg": RPG,
    "rpg-advantage": RPGAdvantage,
    "rpg-td": RPGTD,
    "reinforce": Reinforce,
    "gae": GAE,
}


def resolve_estimator(estimator: EstimatorLike, arguments: Mapping[str, Any] | None = None) -> Estimator:
    """Return `estimator` if it is an `Estimator`, and otherwise build the one that it names with `arguments`."""
    if not isinstance(arguments, Mapping | None):
        raise InputError(f"estimator_args must map argument names to values, not {arguments!r}.")
    if isinstance(estimator, Estimator):
        if arguments:
            raise InputError(f"estimator_args={arguments!r} requires estimator to be a name, not an estimator object.")
        return estimator
    check_choice("estimator", estimator, ESTIMATORS)
    factory = ESTIMATORS[estimator]
    for name in arguments or {}:
        check_choice(f"argument of the estimator {estimator}", name, inspect.signature(factory).parameters)
    return factory(**arguments or {})
