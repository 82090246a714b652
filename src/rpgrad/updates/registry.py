"""The registry of named updates."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from rpgrad.errors import InputError, check_choice
from rpgrad.updates.base import Update
from rpgrad.updates.mrpg import MRPG
from rpgrad.updates.natural import NaturalStep
from rpgrad.updates.optax_step import OptaxStep, Optimiser, create_adam_step
from rpgrad.updates.plain import PlainStep

type UpdateLike = Literal["natural", "plain", "adam", "mrpg"] | Update | Optimiser

UPDATES: dict[str, Callable[..., Update]] = {
    "natural": NaturalStep,
    "plain": PlainStep,
    "adam": create_adam_step,
    "mrpg": MRPG,
}


def resolve_update(update: UpdateLike, arguments: Mapping[str, Any]) -> Update:
    """Return `update` as an `Update`. An Optax optimiser is wrapped, and a name is built with `arguments`."""
    if isinstance(update, Update) or hasattr(update, "update"):
        if arguments:
            raise InputError(
                f"step_size and update_args require update to be a name, not an optimiser object, "
                f"but got {dict(arguments)!r}."
            )
        return update if isinstance(update, Update) else OptaxStep(update)
    check_choice("update", update, UPDATES)
    for name in arguments:
        check_choice(f"argument of the update {update}", name, inspect.signature(UPDATES[update]).parameters)
    return UPDATES[update](**arguments)
