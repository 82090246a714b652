"""The checks of what `reset` and `step` return, which the sampler and `check` share."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class EnvContractError(Exception):
    """A contract violation after which the env cannot be stepped. `args` holds the fields of a `Finding`."""


def unpack_reset_result(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvContractError(
            "api", "reset must return (observation, info), with info a dict, not a bare observation."
        )
    return result


def check_step_result(result: Any) -> None:
    value_count = len(result) if isinstance(result, tuple | list) else 1
    if value_count != 5 or not isinstance(result[4], Mapping):
        descriptions = {4: "four values, as in the old gym", 5: "an info that is not a dict"}
        actual = descriptions.get(value_count, f"{value_count} value(s)")
        raise EnvContractError(
            "api", f"step must return (observation, reward, terminated, truncated, info), not {actual}."
        )


def convert_reward(reward: Any) -> float:
    """Return `reward` as a float. It may be any real number, or an array or a sequence that holds one."""
    if isinstance(reward, int | float | np.floating | np.integer):
        return float(reward)
    try:
        if not isinstance(value := np.asarray(reward).item(), str | bytes):
            return float(value)
    except TypeError, ValueError:
        pass
    raise EnvContractError("api", f"The reward must be one number, not {reward!r:.200}.")
