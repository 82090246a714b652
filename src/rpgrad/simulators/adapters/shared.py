"""The base class and the helper functions of the adapters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rpgrad.simulators.arguments import check_argument_names
from rpgrad.simulators.functions import DescribedEnv


class ObservedState(NamedTuple):
    """A wrapped env's state and its observation, which is stored because it may include sampled noise."""

    env_state: PyTree
    observation: Any


class AdaptedEnv(DescribedEnv):
    """Wraps `env`, an env of another library. The state is an `ObservedState`."""

    env: Any = eqx.field(static=True)

    def observe(self, state: ObservedState) -> Any:
        return state.observation


def get_parameter_names(params: object) -> list[str]:
    return [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []


def override_parameters(env: object, params: PyTree, arguments: Mapping[str, Any]) -> PyTree:
    """Return `params`, the dataclass of the parameters of `env`, with the fields in `arguments` replaced."""
    check_argument_names(type(env).__name__, arguments, get_parameter_names(params))
    return dataclasses.replace(params, **arguments) if arguments else params


def select_scalars(info: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Return the scalar entries of `info`, which can be used as a duration or a measure."""
    return {name: value for name, value in info.items() if eqx.is_array_like(value) and not jnp.ndim(value)}
