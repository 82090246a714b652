"""Natural-gradient steps (Kakade 2001) whose KL divergence adapts to the alignment of successive gradients."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpgrad.compilation import programs
from rpgrad.errors import InputError, check_positive, is_finite_number
from rpgrad.policies.agent import Agent
from rpgrad.policies.distributions import Categorical, Distribution, Gaussian, Mixed, get_continuous_part
from rpgrad.policies.spec import PolicySpec
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.spaces.scaling import Scaling
from rpgrad.type_aliases import ParameterVector
from rpgrad.updates.action_scale import ActionScale
from rpgrad.updates.base import Update, UpdateInputs, UpdateOutputs

FISHER_SAMPLE_SIZE = 256  # the number of states on which the Fisher matrix is estimated
CONJUGATE_GRADIENT_ITERATIONS = 8
KL_ADAPTATION_RATE = 0.3
KL_DECAY, SIGNAL_WEIGHT = 0.06, 0.5  # the divergence decays under pure noise; a strong signal offsets oscillation
MIN_KL_FRACTION = 0.02  # of the maximum divergence
MAX_AVERAGING_RATE = 0.7
MAX_KL, MAX_KL_EXPONENT = 0.07, 0.3  # the default maximum is MAX_KL · action_size^MAX_KL_EXPONENT
CONTINUOUS_DAMPING, CATEGORICAL_DAMPING = 0.1, 0.25
MIN_PROBABILITY_RATIO, BARRIER_WEIGHT = 0.02, 1.0  # of an option to a uniform choice, below which the barrier acts
TABULAR_DAMPING = 0.02  # the curvature in a tabular policy's state is about that state's fraction of the visits

type _ConjugateGradientState = tuple[jax.Array, jax.Array, jax.Array]


class NaturalGradientState(NamedTuple):
    """The state of `NaturalStep`.

    Attributes:
        kl: the target KL divergence of the next step.
        direction: the direction of the previous step, with unit norm in the Fisher metric.
        average_offset: the parameters minus their moving average.
        initial_entropy: the entropy of the policy before the first step.
    """

    kl: float
    direction: ParameterVector
    average_offset: ParameterVector
    initial_entropy: float | None = None


@dataclass(frozen=True)
class NaturalStep(Update):
    """θ ← θ + α (F + damping · I)⁻¹ (ĝ + bonus · ∇H), with α such that the policy moves by a KL divergence `kl`.

    `kl` grows while gradients have a strong signal and align with the previous step, and shrinks otherwise. The
    result is an exponential moving average of the iterates, whose window lengthens as `kl` shrinks.

    Attributes:
        step_size: the maximum `kl`. By default 0.07 · d^0.3 for an action of d coordinates.
        damping: added to the diagonal of the Fisher matrix F. By default 0.25 if the action has a categorical
            coordinate, min(0.1 · √d, 0.25) if it has none, and 0.02 for a tabular policy.
        exploration: the coefficient of the entropy bonus ∇H, in standard errors of ĝ. An action's probability thus
            vanishes only under a significant gradient, and the bonus decays as batches grow. It is 0 above the initial
            entropy. The same coefficient applies to a penalty on means that lie outside the action's bounds.
    """

    step_size: float | None = None
    damping: float | None = None
    exploration: float = 0.5
    is_trust_region: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("step_size", "damping"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if not (is_finite_number(self.exploration) and self.exploration >= 0):
            raise InputError(f"exploration must be 0 or more, not {self.exploration!r}.")

    def init_state(self, agent: Agent) -> NaturalGradientState:
        direction, average_offset = np.zeros((2, agent.spec.parameter_count), np.float32)
        return NaturalGradientState(self._get_max_kl(agent.spec), direction, average_offset)

    def apply_gradient(self, state: NaturalGradientState, inputs: UpdateInputs) -> UpdateOutputs[NaturalGradientState]:
        agent, gradient_norm = inputs.agent, float(np.linalg.norm(inputs.gradient))
        if not gradient_norm:
            return agent.parameters, state, {}
        unit_gradient = (inputs.gradient / gradient_norm).astype(np.float32)
        damping, max_kl = self.damping or _get_default_damping(agent.spec), self._get_max_kl(agent.spec)
        bonus_weight = self.exploration * inputs.noise_scale / gradient_norm
        max_entropy = -math.inf if state.initial_entropy is None else state.initial_entropy
        hyperparameters = np.array([state.kl, damping, bonus_weight, max_entropy], np.float32)
        arrays = agent.numbers, unit_gradient, state.direction, _sample_states(inputs), hyperparameters
        outputs = programs.run_program(_compute_natural_step, agent.spec, *arrays)
        (direction, step), (slope, kl, entropy) = outputs[:-3].reshape(2, -1), outputs[-3:].tolist()
        if not (slope > 0 and np.isfinite(outputs).all()):  # the policy's variance is too small for float32
            return agent.parameters, state, {}
        kl_fraction = state.kl / max_kl
        cosine = min(max(float(unit_gradient @ state.direction) / slope, -1), 1)
        # Cosines are smaller in more dimensions, so the term that is added to them is scaled down too.
        cosine_offset = (SIGNAL_WEIGHT * inputs.signal - KL_DECAY) / agent.spaces.action.size
        growth_factor = math.exp(KL_ADAPTATION_RATE * (cosine + cosine_offset))
        state = NaturalGradientState(
            max_kl * min(max(kl_fraction * growth_factor, MIN_KL_FRACTION), 1),
            direction,
            (state.average_offset + step) * (1 - MAX_AVERAGING_RATE * math.sqrt(kl_fraction)),
            entropy if state.initial_entropy is None else state.initial_entropy,
        )
        return agent.parameters + step, state, {"kl": kl, "entropy": entropy}

    def get_result(self, state: NaturalGradientState, parameters: ParameterVector) -> ParameterVector:
        return parameters - state.average_offset

    def reparameterise_state(
        self, state: NaturalGradientState, parameters: ParameterVector, result: ParameterVector
    ) -> NaturalGradientState:
        return state._replace(average_offset=parameters - result)

    def _get_max_kl(self, spec: PolicySpec) -> float:
        return self.step_size or MAX_KL * float(spec.spaces.action.size**MAX_KL_EXPONENT)


def _get_default_damping(spec: PolicySpec) -> float:
    if spec.module_type is TabularPolicy:
        return TABULAR_DAMPING
    if spec.spaces.action.option_counts:
        return CATEGORICAL_DAMPING
    return min(CONTINUOUS_DAMPING * math.sqrt(spec.spaces.action.size), CATEGORICAL_DAMPING)


def _sample_states(inputs: UpdateInputs) -> Float[np.ndarray, "sample observation_size"]:
    """Return a systematic sample of `inputs.observations`, weighted by `inputs.visits`."""
    cumulative_visits = np.cumsum(inputs.visits)
    positions = (np.arange(FISHER_SAMPLE_SIZE) + inputs.rng.random()) * (cumulative_visits[-1] / FISHER_SAMPLE_SIZE)
    return inputs.observations[np.searchsorted(cumulative_visits, positions)]


def _compute_natural_step(
    spec: PolicySpec,
    flat_variables: jax.Array,
    gradient: Float[Array, " parameter"],
    previous_direction: Float[Array, " parameter"],
    flat_observations: Float[Array, "sample observation_size"],
    hyperparameters: Float[Array, " 4"],
) -> Float[Array, " 2*parameter+3"]:
    """Return the unit direction, followed by the step, the directional derivative, the KL and the entropy."""
    parameters, normaliser = flat_variables[: spec.parameter_count], spec.unpack_variables(flat_variables)[1]
    target_kl, damping, bonus_weight, max_entropy = hyperparameters

    def compute_distributions(parameters: jax.Array) -> Distribution:
        module = spec.build_module(parameters)
        return jax.vmap(partial(spec.compute_distribution, module, normaliser))(flat_observations)

    distributions, jvp_fn = jax.linearize(compute_distributions, parameters)
    vjp_fn = jax.linear_transpose(jvp_fn, parameters)

    def compute_mean_kl(new_distributions: Distribution) -> jax.Array:
        return jax.vmap(lambda old, new: old.kl(new))(distributions, new_distributions).mean()

    _, kl_hvp_fn = jax.linearize(jax.grad(compute_mean_kl), distributions)
    entropy = jax.vmap(lambda distribution: distribution.entropy())(distributions).mean()

    def compute_bonus(distribution: Distribution) -> jax.Array:
        entropy_bonus = (entropy < max_entropy) * distribution.entropy()
        bounds_penalty = _compute_bounds_penalty(distribution, spec.spaces.action.scaling)
        return entropy_bonus - bounds_penalty - _compute_probability_barrier(distribution)

    bonus_gradient = jax.grad(lambda batched: jax.vmap(compute_bonus)(batched).mean())(distributions)
    gradient += bonus_weight * vjp_fn(bonus_gradient)[0]
    action_scale = ActionScale.measure(spec, parameters, distributions) if ActionScale.is_needed(spec) else None
    units = action_scale.compute_parameter_units() if action_scale else 1.0

    def iterate_conjugate_gradient(_: jax.Array, carry: _ConjugateGradientState) -> _ConjugateGradientState:
        solution, residual, search_direction = carry
        fisher_product = units * vjp_fn(kl_hvp_fn(jvp_fn(units * search_direction)))[0] + damping * search_direction
        previous_squared_norm = residual @ residual
        alpha = previous_squared_norm / (search_direction @ fisher_product + 1e-30)
        residual = residual - alpha * fisher_product
        solution = solution + alpha * search_direction
        beta = residual @ residual / (previous_squared_norm + 1e-30)
        return solution, residual, residual + beta * search_direction

    initial_carry = 0 * gradient, units * gradient, units * gradient
    direction = (
        units * jax.lax.fori_loop(0, CONJUGATE_GRADIENT_ITERATIONS, iterate_conjugate_gradient, initial_carry)[0]
    )
    slope = jnp.sqrt(direction @ gradient)
    direction, step_length = direction / slope, jnp.sqrt(2 * target_kl)
    kl = compute_mean_kl(compute_distributions(parameters + step_length * direction))
    step_length *= jnp.sqrt(target_kl / jnp.maximum(kl, target_kl))  # in case the quadratic model underestimated `kl`
    step = step_length * direction
    if action_scale:
        step += step_length * action_scale.compute_std_direction(jvp_fn(direction), jvp_fn(previous_direction))
    return jnp.concatenate([direction, step, jnp.stack([slope, jnp.minimum(kl, target_kl), entropy])], dtype="f")


def _compute_bounds_penalty(distribution: Distribution, scaling: Scaling) -> jax.Array | float:
    """Return a penalty on means so far out of bounds that nearly all samples are clipped and the gradient vanishes."""
    gaussian = get_continuous_part(distribution)
    if not isinstance(gaussian, Gaussian):
        return 0.0
    low, high = scaling.policy_bounds
    excess = jnp.maximum(low - gaussian.mean, gaussian.mean - high) * jax.lax.stop_gradient(jnp.exp(-gaussian.log_std))
    return 2 * jnp.sum(jax.nn.relu(excess - 0.5) ** 2)


def _compute_probability_barrier(distribution: Distribution) -> jax.Array | float:
    """Return a penalty on options so improbable that the gradient and the entropy bonus vanish with them."""
    categorical = distribution.categorical if isinstance(distribution, Mixed) else distribution
    if not isinstance(categorical, Categorical):
        return 0.0
    uniform = categorical.scale_logits(0.0)
    log_ratios = categorical.compute_log_probabilities() - uniform.compute_log_probabilities()
    shortfalls = jax.nn.relu(math.log(MIN_PROBABILITY_RATIO) - log_ratios)
    return BARRIER_WEIGHT * jnp.exp(uniform.compute_log_probabilities()) @ shortfalls
