"""Let an env in a worker pass the functions and classes of the user's script to `multiprocessing`.

`multiprocessing` pickles them by name, but a worker received them by value and has never run that script.
"""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def enable_pickling_by_value() -> None:
    ForkingPickler.reducer_override = _reduce_by_value  # ty: ignore[invalid-assignment]


def _reduce_by_value(_pickler: ForkingPickler, value: Any) -> Any:
    if isinstance(value, type | FunctionType) and (
        value.__module__ == "__main__" or value.__module__ not in sys.modules
    ):
        return _load_by_value, (cloudpickle.dumps(value),)
    return NotImplemented


def _load_by_value(payload: bytes) -> Any:
    enable_pickling_by_value()  # the child process may send instances back
    return pickle.loads(payload)
