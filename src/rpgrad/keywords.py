"""Run-time signatures for public functions that share their keywords through a TypedDict."""

import inspect
from collections.abc import Callable
from typing import get_args


def expand_keywords[F: Callable[..., object]](function: F) -> F:
    """List the keys of `**keywords: Unpack[SomeTypedDict]` in the signature of `function`.

    Type checkers read the TypedDict. `help`, `inspect` and notebook completion read only the signature.
    """
    signature = inspect.signature(function)
    *parameters, variadic = signature.parameters.values()
    (keywords,) = get_args(variadic.annotation)
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in inspect.get_annotations(keywords).items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function
