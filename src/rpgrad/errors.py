"""The errors that rpgrad raises, and the shared checks of arguments."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# box2d-py has no wheel, and does not declare the tools that its build needs.
_BUILD_COMMANDS = {"box2d": "pip install swig setuptools && pip install --no-build-isolation box2d-py && "}


class Error(Exception):
    """The base class of rpgrad's errors. If one ends training, `run` is the partial run."""

    run: Any = None


class InputError(Error, ValueError):
    """A setting, file, env or policy cannot be used as given. The command exits with 2."""


class RunError(Error, RuntimeError):
    """A computation failed after it had started. The command exits with 1."""


class NonFiniteError(RunError):
    """The env or the policy produced a NaN or an infinity, or raised an OverflowError."""


class NoValue(InputError):
    """No unbiased value estimate with a confidence interval exists for this env and policy."""

    truncation_step = 0  # the step at which the env itself truncated a rollout, if that is the cause


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known_names`, which suggests the closest matches."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if matches := difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=3):
        hint = f"Did you mean {' or '.join(repr(names_by_lowercase[match]) for match in matches)}?"
    else:
        hint = f"The choices are {', '.join(names_by_lowercase.values())}." if 0 < len(names_by_lowercase) <= 30 else ""
    return InputError(f"Unknown {kind} {name!r}. {hint}".strip())


def make_run_error(message: str, cause: BaseException) -> RunError:
    """Return the error to raise for `cause`, an exception in the user's code. Its type survives pickling."""
    return (NonFiniteError if isinstance(cause, OverflowError) else RunError)(message)


def check_choice(kind: str, name: object, known_names: Iterable[str]) -> None:
    known_names = list(known_names)
    if not (isinstance(name, str) and name in known_names):
        raise make_unknown_name_error(kind, name, known_names)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int. Raise `InputError` unless it is integral, as 1e6 is, and at least `minimum`."""
    if not is_finite_number(value) or value != int(value) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if not is_finite_number(value) or value <= 0:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def check_gamma(gamma: Any) -> float:
    if not is_finite_number(gamma) or not 0 < gamma < 1:
        raise InputError(f"The discount gamma must be a number strictly between 0 and 1, not {gamma!r}.")
    return float(gamma)


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the partial result, not {callback!r}.")


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import the optional dependency `module_name`, or raise `InputError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"This needs {module_name}, which could not be imported ({error}). "
            f'In the rpgrad checkout, run: {_BUILD_COMMANDS.get(extra, "")}pip install ".[{extra}]"'
        ) from error


def is_finite_number(value: Any) -> bool:
    try:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an int of over 308 digits
        return False
