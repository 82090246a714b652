"""Validation of the user's `env_args`, and the call that passes them to an env's constructor or factory."""

import argparse
import copy
import dataclasses
import inspect
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from rpgrad.errors import Error, InputError, RunError, check_choice
from rpgrad.simulators.global_rng import is_global_generator, seed_temporarily

MAX_COPIED_BYTES = 2**23  # a larger array is a data set, which the instances share


def get_argument_names(builder: Callable[..., object]) -> list[str]:
    """Return the names of the parameters that `builder` accepts as keywords."""
    return [
        parameter.name
        for parameter in _get_parameters(builder)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def check_builder_arguments(
    env_name: str, builder: Callable[..., object], arguments: Mapping[str, Any], extra_names: Iterable[str] = ()
) -> None:
    """Raise `InputError` for a key of `arguments` that is neither a parameter of `builder` nor in `extra_names`."""
    if arguments and not _accepts_any_keyword(builder):
        check_argument_names(env_name, arguments, [*get_argument_names(builder), *extra_names])


def check_argument_names(env_name: str, arguments: Mapping[str, Any], valid_names: list[str]) -> None:
    """Raise `InputError` for a key of `arguments` that is not in `valid_names`."""
    for argument_name in arguments:
        if not valid_names:
            raise InputError(f"{env_name} takes no arguments, but was given {argument_name!r}.")
        check_choice(f"{env_name} argument", argument_name, valid_names)


def raise_if_arguments_given(env_name: str, arguments: Mapping[str, Any]) -> None:
    if arguments:
        raise InputError(
            f"{env_name} is already built, so it cannot take env_args ({', '.join(arguments)}). "
            "Pass its id, class or factory instead."
        )


def call_builder[T](name: str, builder: Callable[..., T], arguments: Mapping[str, Any], seed: int = 0) -> T:
    """Return `builder(**arguments)`. The call gets its own copy of the data in `arguments`.

    `seed` seeds the global generators. An exception from the user's code is wrapped in an error that cites `name`.
    """
    try:
        with seed_temporarily(seed):
            return builder(**_copy_data(dict(arguments), {}))
    except Error:
        raise
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"{name} requires a package that is not installed: {error}") from error
    except SystemExit as error:
        raise RunError(f"{name} called sys.exit({error.code!r}) while it was built.") from error
    except Exception as error:
        raise InputError(f"{name} could not be built. {type(error).__name__}: {error}") from error


def _copy_data(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the containers, records, arrays and generators in `value`. `copies` holds earlier results by id.

    Any other object may be a handle to a resource, and an empty list may receive a log, so these are not copied.
    """
    if id(value) in copies:
        return copies[id(value)]
    match value:
        case np.ndarray() if value.nbytes <= MAX_COPIED_BYTES and value.flags.writeable:
            result = copies[id(value)] = value.copy("K")
        case set() | bytearray():
            result = copies[id(value)] = copy.copy(value)
        case np.random.Generator() | np.random.RandomState() if not is_global_generator(value):
            result = copies[id(value)] = copy.deepcopy(value)
        case dict() | UserDict():
            result = copies[id(value)] = copy.copy(value)
            for key, item in value.items():
                if (item_copy := _copy_data(item, copies)) is not item:
                    result[key] = item_copy
        case list() | deque() if value:
            result = copies[id(value)] = copy.copy(value)
            result.clear()
            result.extend(item if type(item) in (int, float, str) else _copy_data(item, copies) for item in value)
        case _ if type(value) is tuple:
            result = tuple(_copy_data(item, copies) for item in value)
        case _ if _is_record(value):
            result = copies[id(value)] = copy.copy(value)
            vars(result).update({name: _copy_data(item, copies) for name, item in vars(value).items()})
        case _:
            result = value
    return result


def _is_record(value: object) -> bool:
    is_dataclass = (
        dataclasses.is_dataclass(value) and not isinstance(value, type | gym.Env) and hasattr(value, "__dict__")
    )
    return is_dataclass or isinstance(value, SimpleNamespace | argparse.Namespace)


def _get_parameters(builder: Callable[..., object]) -> list[inspect.Parameter]:
    if not isinstance(builder, type):
        return list(inspect.signature(builder).parameters.values())
    # A metaclass can shadow the signature of a class, so inspect `__init__`.
    constructor = builder.__init__
    return [] if constructor is object.__init__ else _get_parameters(constructor)[1:]


def _accepts_any_keyword(builder: Callable[..., object]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _get_parameters(builder))
