"""The static description of a policy, and the forward pass that every compiled program shares."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rpgrad.compilation.programs import infer_shapes
from rpgrad.compilation.templates import Template
from rpgrad.errors import InputError
from rpgrad.policies.actor import Actor, ActorFactory, DistributionFunction, FeedForwardActor
from rpgrad.policies.distributions import Distribution
from rpgrad.spaces import Spaces
from rpgrad.spaces.converter import FastSpaceConverter
from rpgrad.type_aliases import ParameterVector


@dataclass(frozen=True)
class PolicySpec:
    """A policy without its arrays. Programs take those as `flat_variables`: parameters, shift and scale."""

    template: Template
    spaces: Spaces
    actor_factory: ActorFactory = FeedForwardActor

    @staticmethod
    def split_module(
        module: eqx.Module, spaces: Spaces, actor_factory: ActorFactory = FeedForwardActor
    ) -> tuple[PolicySpec, ParameterVector]:
        """Return the spec of `module`, and its floating-point arrays as one float32 vector."""
        template, _ = Template.split(module, eqx.is_inexact_array)
        return _validate_and_intern(PolicySpec(template, spaces, actor_factory)), flatten_parameters(module)

    def __hash__(self) -> int:
        return hash(self.template)

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.template.shapes))

    @property
    def variable_count(self) -> int:
        return self.parameter_count + 2 * self.spaces.observation.continuous_size

    @property
    def module_type(self) -> type:
        return type(self.template.static)

    @property
    def is_feed_forward(self) -> bool:
        return self.actor_factory is FeedForwardActor

    @functools.cached_property
    def converter(self) -> FastSpaceConverter:
        return FastSpaceConverter(self.spaces)

    @property
    def noise_size(self) -> int:
        return self.spaces.action.encoded_size

    def build_module(self, parameters: Any) -> Any:
        """Return the module with `parameters`, or with other vectors of that length, such as gradients.

        Unlike the inverse of `ravel_pytree`, this keeps float64 NumPy arrays on the host, and allows leading axes.
        """
        ends = np.cumsum([math.prod(shape) for shape in self.template.shapes], dtype=int)
        split: Any = np.split if isinstance(parameters, np.ndarray) else jnp.split
        pieces = zip(split(parameters, ends, axis=-1), self.template.shapes, strict=False)
        return self.template.join([piece.reshape(piece.shape[:-1] + shape) for piece, shape in pieces])

    def unpack_variables(self, flat_variables: jax.Array) -> tuple[Any, jax.Array]:
        """Return the module, and the normaliser as the two rows shift and scale."""
        parameter_count = self.parameter_count
        return self.build_module(flat_variables[:parameter_count]), flat_variables[parameter_count:].reshape(2, -1)

    def bind_variables(self, flat_variables: jax.Array) -> DistributionFunction:
        return functools.partial(self.compute_distribution, *self.unpack_variables(flat_variables))

    def create_actor(self, flat_variables: jax.Array) -> Actor:
        return self.actor_factory(self.bind_variables(flat_variables))

    def create_zero_actor_states(self, env_count: int) -> PyTree:
        """Return arrays of zeros that can hold the actor state of `env_count` rollouts."""
        return jax.tree.map(lambda leaf: np.zeros((env_count, *leaf.shape), leaf.dtype), self._actor_state_shapes)

    def compute_distribution(self, module: Any, normaliser: jax.Array, flat_observation: jax.Array) -> Distribution:
        """Return the distribution of the action for one flat observation, with its mask applied."""
        spaces, layout = self.spaces, self.spaces.observation
        distribution = module(
            flat_observation[0].astype(jnp.int32) if layout.is_index else layout.encode(flat_observation, *normaliser)
        )
        if not isinstance(distribution, Distribution):
            raise InputError(
                f"The policy module {type(module).__name__} must return one of rpgrad's distributions, not "
                f"{type(distribution).__name__}. To use it as an observation -> action rule, wrap it in a function."
            )
        return distribution.masked(spaces.get_allowed_options(flat_observation)) if spaces.masked else distribution

    @functools.cached_property
    def _actor_state_shapes(self) -> PyTree:
        flat_variables = jax.ShapeDtypeStruct((self.variable_count,), np.float32)
        return infer_shapes(lambda variables: self.create_actor(variables).init_state(), flat_variables)


def flatten_parameters(module: eqx.Module) -> ParameterVector:
    arrays = jax.tree.leaves(eqx.filter(module, eqx.is_inexact_array))
    return np.concatenate([np.empty(0), *map(np.ravel, arrays)], dtype=np.float32)


@functools.lru_cache(maxsize=256)
def _validate_and_intern(spec: PolicySpec) -> PolicySpec:
    """Check `spec` against its spaces, and return the first equal spec, so that program lookup compares by identity."""
    action, name = spec.spaces.action, spec.module_type.__name__
    expected_outline = action.continuous_size, action.option_counts

    def sample_action(flat_variables: jax.Array, flat_observation: jax.Array, noise: jax.Array) -> Any:
        distribution = spec.bind_variables(flat_variables)(flat_observation)
        if (outline := distribution.outline()) != expected_outline:
            raise InputError(
                f"The policy {name} gives {_describe_action(*outline)}, "
                f"but the env takes {_describe_action(*expected_outline)}."
            )
        return distribution.sample(noise), distribution.mode()

    sizes = (spec.variable_count, spec.spaces.flat_observation_size, spec.noise_size)
    try:
        flat_actions = infer_shapes(sample_action, *(jax.ShapeDtypeStruct((size,), np.float32) for size in sizes))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The policy {name} does not fit the env's spaces: {error}") from error
    for flat_action in flat_actions:
        if flat_action.shape != (action.size,):
            raise InputError(f"The policy {name} gives actions of shape {flat_action.shape}, not ({action.size},).")
    return spec


def _describe_action(continuous_size: int, option_counts: tuple[int, ...]) -> str:
    continuous = [f"{continuous_size} continuous number{'s' * (continuous_size > 1)}"] * bool(continuous_size)
    return " and ".join(continuous + [f"a choice among {option_count}" for option_count in option_counts])
