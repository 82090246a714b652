"""An update that applies any Optax optimiser."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import equinox as eqx
import jax
from jax.flatten_util import ravel_pytree
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rpgrad.compilation import programs
from rpgrad.errors import InputError, check_positive
from rpgrad.fingerprint.traversal import CacheKey, compute_cache_key
from rpgrad.policies.agent import Agent
from rpgrad.policies.spec import PolicySpec
from rpgrad.updates.base import Update, UpdateInputs, UpdateOutputs


class Optimiser(Protocol):
    """The members of an `optax.GradientTransformation`. Importing Optax for its type would slow down start-up."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class OptaxStep(Update):
    """The optimiser minimises −J, and receives the parameters in the pytree structure of the policy module."""

    optimiser: Optimiser
    cache_key: CacheKey = field(init=False, repr=False)  # a changed global of the optimiser needs a new program

    def __post_init__(self) -> None:
        if not all(callable(getattr(self.optimiser, name, None)) for name in ("init", "update")):
            raise InputError(f"update must be a name or an Optax optimiser, not {self.optimiser!r}.")
        object.__setattr__(self, "cache_key", compute_cache_key(self.optimiser))

    def init_state(self, agent: Agent) -> PyTree:
        return programs.run_program(_init_optimiser_state, (self, agent.spec), agent.parameters)

    def apply_gradient(self, state: PyTree, inputs: UpdateInputs) -> UpdateOutputs[PyTree]:
        state_leaves, state_treedef = jax.tree.flatten(state)
        static = self, inputs.agent.spec, state_treedef
        parameters, state = programs.run_program(
            _apply_optimiser, static, inputs.agent.parameters, inputs.gradient.astype("f"), *state_leaves
        )
        return parameters, state, {}


def create_adam_step(step_size: float = 0.01) -> OptaxStep:
    return OptaxStep(_get_adam_optimiser(check_positive("step_size", step_size)))


@functools.cache  # an optimiser is part of a program's cache key, and compares by the identity of its functions
def _get_adam_optimiser(step_size: float) -> Optimiser:
    import optax

    return optax.adam(step_size)


def _unflatten_parameters(spec: PolicySpec, vector: jax.Array) -> PyTree:
    return eqx.filter(spec.build_module(vector), eqx.is_inexact_array)


def _init_optimiser_state(static: tuple[OptaxStep, PolicySpec], parameters: jax.Array) -> PyTree:
    update, spec = static
    return update.optimiser.init(_unflatten_parameters(spec, parameters))


def _apply_optimiser(
    static: tuple[OptaxStep, PolicySpec, PyTreeDef],
    parameters: jax.Array,
    gradient: jax.Array,
    *state_leaves: jax.Array,
) -> tuple[jax.Array, PyTree]:
    update, spec, state_treedef = static
    loss_gradient, state = _unflatten_parameters(spec, -gradient), state_treedef.unflatten(state_leaves)
    parameter_tree = _unflatten_parameters(spec, parameters)
    try:
        updates, state = update.optimiser.update(loss_gradient, state, parameter_tree)
    except TypeError as error:
        raise InputError(
            f"The optimiser must compute its update from the gradient and the parameters alone: {error}"
        ) from error
    return parameters + ravel_pytree(updates)[0], state
