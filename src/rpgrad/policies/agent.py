"""A policy module together with the spaces and the normaliser that it needs to act on an env."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rpgrad.compilation import programs
from rpgrad.errors import InputError
from rpgrad.objectives.base import Objective
from rpgrad.objectives.settings import ProblemDefaults
from rpgrad.policies.actor import ActorFactory, FeedForwardActor
from rpgrad.policies.distributions import Categorical
from rpgrad.policies.noise import ActionNoise
from rpgrad.policies.normaliser import Normaliser
from rpgrad.policies.spec import PolicySpec, flatten_parameters
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.spaces import Spaces
from rpgrad.type_aliases import ParameterVector

type RandomSource = np.random.Generator | int | None

MIN_UNIFORM = 2.0**-24  # the noise of an action keeps this distance from 0 and 1
_CHUNK_SIZE = 128
# The disk cache holds pickles, and a deployed policy must not unpickle anything.
_run_program = partial(programs.run_program, use_disk_cache=False)


@dataclass(frozen=True, eq=False)
class Agent:
    """A policy whose observations and actions are values of the env's own spaces. `run.policy` is an `Agent`.

    Attributes:
        allowed: the known mask of each state, if observations are Discrete. `act` then needs no `mask`.
        objective: what the policy was trained for, which is the default of every call that evaluates it.
        deterministic: the action mode, that is, whether the policy takes the most likely action or samples one.
        duration: the key in `info` of the time in whose units `objective` discounts, or None for steps.
        truncation: the `truncation` that the policy was trained with, if it was trained.
    """

    spec: PolicySpec = field(repr=False)
    parameters: ParameterVector
    normaliser: Normaliser
    allowed: Bool[np.ndarray, "state option"] | None = None
    objective: Objective | None = None
    deterministic: bool = False
    duration: str | None = None
    truncation: str | None = None

    @classmethod
    def from_module(
        cls,
        module: eqx.Module,
        spaces: Spaces,
        normaliser: Normaliser | None = None,
        allowed: Bool[np.ndarray, "state option"] | None = None,
        actor_factory: ActorFactory = FeedForwardActor,
        objective: Objective | None = None,
        deterministic: bool = False,
        duration: str | None = None,
        truncation: str | None = None,
    ) -> Agent:
        expected_shape = (*spaces.observation.option_counts, *spaces.action.option_counts)
        if isinstance(module, TabularPolicy) and not (spaces.is_tabular and module.logits.shape == expected_shape):
            reason = (
                f"the env needs {expected_shape}" if spaces.is_tabular else "the env's spaces are not both Discrete"
            )
            raise InputError(f"The tabular policy has logits of shape {module.logits.shape}, but {reason}.")
        spec, parameters = PolicySpec.split_module(module, spaces, actor_factory)
        if not np.isfinite(parameters).all():
            raise InputError(f"The policy {type(module).__name__} has parameters that are not finite.")
        normaliser = normaliser or Normaliser.identity(spaces.observation.continuous_size)
        return cls(spec, parameters, normaliser, allowed, objective, deterministic, duration, truncation)

    @property
    def spaces(self) -> Spaces:
        return self.spec.spaces

    @property
    def action_mode(self) -> str:
        """`deterministic` as text: "deterministic" or "sampled"."""
        return "deterministic" if self.deterministic else "sampled"

    @property
    def module(self) -> Any:
        """The Equinox module, which maps features to a distribution."""
        return self.spec.build_module(self.parameters)

    @cached_property
    def numbers(self) -> Float[np.ndarray, " variable"]:
        """The parameters and the normaliser as one vector, which compiled programs take as `flat_variables`."""
        return np.concatenate([self.parameters, *self.normaliser], dtype=np.float32)

    @cached_property
    def resident(self) -> Float[Array, " variable"]:
        """`numbers` on the device. The transfer is amortised after a few dozen calls."""
        return jax.device_put(self.numbers, programs.get_host_device())

    def act(
        self, observation: Any, deterministic: bool | None = None, mask: Any = None, rng: RandomSource = None
    ) -> Any:
        """Return the action for `observation`.

        Args:
            observation: a value of the env's observation space.
            deterministic: True for the most likely action, False for a sample. By default, the policy's action mode.
            mask: the env's `info["action_mask"]`.
            rng: the generator or the seed for sampling. By default each call draws fresh entropy.
        """
        flat_observation = self._flatten_observation(observation, mask)
        if resolve_action_mode(self, deterministic):
            return self.spec.converter.unflatten_action(self._mode_program(self.resident, flat_observation))
        flat_action = _run_program(_select_action, self.spec, self.resident, flat_observation, self._draw_uniforms(rng))
        return self.spaces.action.unflatten(flat_action)

    __call__ = act

    def act_batch(
        self, observations: Any, masks: Any = None, deterministic: bool | None = None, rng: RandomSource = None
    ) -> Any:
        """Return the action that `act` gives for each of the sequence `observations`, stacked along the first axis."""
        uniforms = [] if resolve_action_mode(self, deterministic) else [self._draw_uniforms(rng, len(observations))]
        return self.spaces.action.unflatten(self._run_in_chunks(_select_actions, observations, masks, *uniforms))

    def create_actor(self, deterministic: bool | None = None, rng: RandomSource = None) -> EpisodeActor:
        """Return `actor(observation, mask=None)`, which acts for one episode. The arguments are those of `act`."""
        is_deterministic = resolve_action_mode(self, deterministic)
        policy = self if is_deterministic == self.deterministic else replace(self, deterministic=is_deterministic)
        return EpisodeActor(policy, np.random.default_rng(rng))

    def probabilities(self, observations: Any, masks: Any = None) -> Float[np.ndarray, "observation action"]:
        """Return π(a | s) for each of `observations`. The action space must be Discrete."""
        if not self.spaces.action.is_index:
            raise InputError("probabilities requires a policy with a Discrete action space.")
        probabilities = self._run_in_chunks(_compute_probabilities, observations, masks).astype(float)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def on(self, spaces: Spaces) -> Agent:
        """Return this policy for an env with `spaces`, whose observations and actions must have the same meaning."""
        if spaces == self.spaces:
            return self
        for name, compare_bounds in (("observation", False), ("action", True)):
            if not getattr(self.spaces, name).matches(getattr(spaces, name), compare_bounds):
                raise InputError(f"The policy was made for another {name} space than this env has.")
        spec, _ = PolicySpec.split_module(self.module, spaces, self.spec.actor_factory)
        # `allowed` holds flat masks, whose order follows the declared keys.
        keeps_masks = spaces.masked and spaces.action.nesting == self.spaces.action.nesting
        return replace(self, spec=spec, allowed=self.allowed if keeps_masks else None)

    def renormalised(self, new: Normaliser) -> Agent:
        """Return an agent with the normaliser `new` and the same actions, or `self` if the module cannot compensate."""
        module, old = self.module, self.normaliser
        if not hasattr(module, "reparameterise"):
            return self
        module = module.reparameterise(new.scale / old.scale, (new.shift - old.shift) / old.scale)
        return replace(self, parameters=flatten_parameters(module), normaliser=new)

    def with_variables(self, flat_variables: Float[np.ndarray, " variable"]) -> Agent:
        """Return this agent with the parameters and the normaliser of another's `numbers`."""
        parameters, normaliser = np.split(flat_variables, [self.spec.parameter_count])
        return replace(self, parameters=parameters, normaliser=Normaliser(*normaliser.reshape(2, -1)))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.module, self.spaces, self.normaliser, self.allowed, self.spec.actor_factory
        return Agent.from_module, (*arguments, self.objective, self.deterministic, self.duration, self.truncation)

    @cached_property
    def _mode_program(self) -> Callable[..., jax.Array]:
        flat_observation = np.zeros(self.spaces.flat_observation_size, np.float32)
        return programs.compile_program(_select_action, self.spec, self.numbers, flat_observation, use_disk_cache=False)

    def _draw_uniforms(self, rng: RandomSource, *batch_shape: int) -> Float[np.ndarray, "... noise_size"]:
        shape = (*batch_shape, self.spec.noise_size)
        return np.random.default_rng(rng).uniform(MIN_UNIFORM, 1 - MIN_UNIFORM, shape).astype(np.float32)

    def _run_in_chunks(
        self, function: Callable[..., jax.Array], observations: Any, masks: Any, *arrays: np.ndarray
    ) -> np.ndarray:
        masks = [None] * len(observations) if masks is None else masks
        if not len(observations) or len(masks) != len(observations):
            raise InputError(
                "observations must hold at least one observation, and masks one mask for each, "
                f"but their lengths are {len(observations)} and {len(masks)}."
            )
        flat_observations = np.array(list(map(self._flatten_observation, observations, masks, strict=True)))
        chunks = programs.iter_padded_chunks(_CHUNK_SIZE, flat_observations, *arrays)
        outputs = [_run_program(function, self.spec, self.numbers, *chunk) for chunk in chunks]
        return np.concatenate(outputs)[: len(flat_observations)]

    def _flatten_observation(self, observation: Any, mask: Any) -> Float[np.ndarray, " observation_size"]:
        spaces = self.spaces
        try:
            if spaces.masked and mask is None and not spaces.mask_in_observation:
                mask = self._get_known_mask(observation)
            if (flat_observation := self.spec.converter.flatten_observation(observation, mask)) is not None:
                return flat_observation
            flat_observation = spaces.flatten_observation(observation, mask)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"The policy cannot act on the observation {observation!r}: {error}") from error
        if validation_error := spaces.find_validation_error(flat_observation):
            raise InputError(f"The policy cannot act on the observation {observation!r}: {validation_error}.")
        return flat_observation

    def _get_known_mask(self, observation: Any) -> Bool[np.ndarray, " option"]:
        if self.allowed is not None:
            mask = self.allowed[int(self.spaces.observation.flatten(observation)[0])]
            if mask.any():
                return mask
        raise ValueError('the env has action masks, so pass mask=info["action_mask"].')


class EpisodeActor:
    """The result of `Agent.create_actor`: a policy with the `Actor` state and the generator of one episode."""

    def __init__(self, policy: Agent, rng: np.random.Generator) -> None:
        self.policy, self._rng = policy, rng
        self._state_leaves = _run_program(_init_actor_state, policy.spec, policy.resident)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """Return the action for the episode's next `observation`. `mask` is the env's `info["action_mask"]`."""
        policy = self.policy
        flat_observation = policy._flatten_observation(observation, mask)
        uniforms = [] if policy.deterministic else [policy._draw_uniforms(self._rng)]
        flat_action, self._state_leaves = _run_program(
            _step_actor, policy.spec, policy.resident, flat_observation, *self._state_leaves, *uniforms
        )
        return policy.spaces.action.unflatten(flat_action)


type Policy = Agent | Callable[[Any], Any]
"""What a sampler runs: an agent, or an observation -> action callable."""

type PolicyLike = Agent | eqx.Module | Callable[..., Any]
"""What a user may pass as a policy. The callable may also be a `Rule`, or a class that builds one."""


def unwrap_act_method[T](policy: T) -> T | Agent:
    """Return the agent if `policy` is its bound `act` method or one of its actors, and otherwise `policy`."""
    if isinstance(policy, MethodType) and policy.__func__ is Agent.act:
        return cast(Agent, policy.__self__)
    return policy.policy if isinstance(policy, EpisodeActor) else policy


def get_problem_defaults(*policies: object) -> ProblemDefaults:
    """Return the problem that the first trained one of `policies` was trained on, or else the default problem."""
    for agent in map(unwrap_act_method, policies):
        if isinstance(agent, Agent) and agent.objective is not None:
            return ProblemDefaults(agent.objective, agent.duration, agent.truncation)
    return ProblemDefaults()


def resolve_action_mode(policy: object, deterministic: bool | None = None) -> bool:
    """Return whether `policy` takes its most likely action in a call that was given `deterministic`.

    None selects the policy's own mode. A module is sampled, and an `act` method always keeps its agent's mode.
    """
    if isinstance(policy, Agent):
        return policy.deterministic if deterministic is None else bool(deterministic)
    agent = unwrap_act_method(policy)
    return agent.deterministic if isinstance(agent, Agent) else bool(deterministic)


def _init_actor_state(spec: PolicySpec, flat_variables: jax.Array) -> list[jax.Array]:
    return jax.tree.leaves(spec.create_actor(flat_variables).init_state())


def _step_actor(
    spec: PolicySpec, flat_variables: jax.Array, flat_observation: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Return the action in the env's units, and the leaves of the actor's next state.

    `arrays` are the leaves of its state, followed by the uniform noise. Without noise the action is the mode.
    """
    actor = spec.create_actor(flat_variables)
    structure = jax.tree.structure(actor.init_state())
    state, uniforms = structure.unflatten(arrays[: structure.num_leaves]), arrays[structure.num_leaves :]
    flat_action, state = actor.select_action(state, flat_observation, ActionNoise(uniforms[0]) if uniforms else None)
    return spec.spaces.action.scaling.to_env(flat_action), jax.tree.leaves(state)


def _select_action(
    spec: PolicySpec, flat_variables: jax.Array, flat_observation: jax.Array, *uniforms: jax.Array
) -> jax.Array:
    """Return the first action of a rollout."""
    return _step_actor(spec, flat_variables, flat_observation, *_init_actor_state(spec, flat_variables), *uniforms)[0]


def _select_actions(spec: PolicySpec, flat_variables: jax.Array, *batched_arguments: jax.Array) -> jax.Array:
    return jax.vmap(partial(_select_action, spec, flat_variables))(*batched_arguments)


def _compute_probabilities(spec: PolicySpec, flat_variables: jax.Array, flat_observations: jax.Array) -> jax.Array:
    def compute_softmax(flat_observation: jax.Array) -> jax.Array:
        distribution = cast(Categorical, spec.bind_variables(flat_variables)(flat_observation))
        return jax.nn.softmax(jnp.asarray(distribution.logits))

    return jax.vmap(compute_softmax)(flat_observations)
