"""The errors that report an exception or a contract violation of a Gymnasium env."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rpgrad.errors import InputError, RunError, make_run_error
from rpgrad.simulators.returned_values import EnvContractError

_MAX_LISTED_CHARACTERS = 4000


def make_contract_error(env_name: str, error: EnvContractError) -> InputError:
    return InputError(f"The env {env_name} violates Gymnasium's API. {error.args[1]}")


def make_reset_error(env_name: str, cause: BaseException, seed: int) -> RunError:
    error = make_run_error(f"The env {env_name} failed: {_describe(cause)}\nIt failed in reset(seed={seed}).", cause)
    vars(error).update(reset_seed=seed, step_index=None, actions=[])
    return error


def make_step_error(
    env_name: str, cause: BaseException, seed: int, actions: Sequence[Any], disabled_time_limit: int | None
) -> RunError:
    """Return the error for `cause`, which `step(actions[-1])` raised after `reset(seed=seed)` and the other actions."""
    step_index = len(actions) - 1
    lines = [f"The env {env_name} failed: {_describe(cause)}"]
    if disabled_time_limit is not None and step_index >= disabled_time_limit:
        lines.append(format_time_limit_hint(disabled_time_limit))
    elif not isinstance(cause, SystemExit):
        lines.append("To treat such an exception as termination, pass failure_reward (--failure-reward).")
    listing = str([jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), action) for action in actions])
    is_listed = len(listing) <= _MAX_LISTED_CHARACTERS
    lines.append(
        f"It failed at step index {step_index} after reset(seed={seed}). To reproduce that, pass step these actions"
        + (f": {listing}" if is_listed else f", of which error.actions holds all {len(actions):,}: {listing[:200]} ...")
    )
    error = make_run_error("\n".join(lines), cause)
    vars(error).update(reset_seed=seed, step_index=step_index, actions=list(actions))
    if not is_listed:
        error.add_note(f"The actions: {listing}")
    return error


def format_time_limit_hint(time_limit: int) -> str:
    return (
        f"That step is past its time limit of {time_limit} steps, which rpgrad disables. If the task ends "
        'at the time limit, pass truncation="end" (--truncation end).'
    )


def _describe(cause: BaseException) -> str:
    return (
        f"it called sys.exit({cause.code!r})" if isinstance(cause, SystemExit) else f"{type(cause).__name__}: {cause}"
    )
