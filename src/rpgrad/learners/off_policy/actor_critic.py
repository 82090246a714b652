"""The compiled program of the off-policy learner: a fixed number of Adam steps for the critic and the actor."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rpgrad.learners.off_policy.q_network import QNetwork
from rpgrad.learners.off_policy.replay import Transitions
from rpgrad.policies.distributions import Categorical, Mixed, get_continuous_part
from rpgrad.policies.spec import PolicySpec

ACTOR_STEP_COUNT, CRITIC_STEP_COUNT = 4, 2  # in one call, and for each step of the actor
TEMPERATURE_RATE = 5  # the last parameter of the actor is log(temperature) / TEMPERATURE_RATE
ENTROPY_FRACTION = 0.5  # of the maximum entropy of the options, which the temperature maintains
BARRIER_WEIGHT = 0.02  # about the least total probability of the options that are not the best
TARGET_SHARPNESS = 4.0  # the factor on the logits of the policy whose value the critic learns
CENTRING_WEIGHT = 0.1  # of the pull on each mean towards the centre, relative to the RMS slope of Q
BOUNDARY_WIDTH = 0.5  # the distance from a bound within which the slope towards that bound fades


class Optimiser[ArrayType](NamedTuple):
    """Flat parameters and the state of Adam."""

    parameters: Float[ArrayType, " parameter"]
    count: Int[ArrayType, ""]
    first_moments: Float[ArrayType, " parameter"]
    second_moments: Float[ArrayType, " parameter"]


class Networks[ArrayType](NamedTuple):
    actor: Optimiser[ArrayType]
    critic: Optimiser[ArrayType]
    target_critic: Float[ArrayType, " parameter"]


class Coefficients[Scalar](NamedTuple):
    """The numbers of one call.

    Attributes:
        target_rate: the fraction by which the call moves the target critic to the critic.
        discount_power: the exponent of each discount. Above 1 it shortens the horizon.
        smoothing_std: the noise on continuous actions, so that the actor cannot exploit a narrow peak of the critic.
        value_offset, value_scale: the critic predicts (Q − `value_offset`) / `value_scale`.
    """

    critic_step_size: Scalar
    actor_step_size: Scalar
    target_rate: Scalar
    discount_power: Scalar
    smoothing_std: Scalar
    value_offset: Scalar
    value_scale: Scalar


class ActionFrame[ArrayType](NamedTuple):
    """In the policy's units: how the critic standardises continuous actions, and the range of those actions."""

    centre: Float[ArrayType, " continuous_size"]
    scale: Float[ArrayType, " continuous_size"]
    low: Float[ArrayType, " continuous_size"]
    high: Float[ArrayType, " continuous_size"]


def train_networks(
    static: tuple[PolicySpec, QNetwork],
    rows: Float[Array, "actor_step critic_step row column"],
    noise: Float[Array, "actor_step critic_step row continuous_size"],
    normalisers: Float[Array, "2 2 coordinate"],
    action_frame: Float[Array, "4 continuous_size"],
    coefficient_vector: Float[Array, " coefficient"],
    *leaves: Array,
) -> list[Array]:
    """Return the `leaves` of `Networks` after training on minibatches of replay `rows`.

    `noise` is standard normal, and `normalisers` are the actor's and the critic's.
    """
    networks, coefficients = unflatten_networks(leaves), Coefficients(*coefficient_vector)
    model = _ActorCritic(*static, normalisers, ActionFrame(*action_frame))
    noise *= coefficients.smoothing_std
    transitions = Transitions.split(rows.reshape(-1, rows.shape[-1]), model.spec.spaces)
    next_values = model.compute_state_values(networks, transitions.next_observations, noise)
    rewards = (transitions.rewards - coefficients.value_offset * (1 - transitions.discounts)) / coefficients.value_scale
    targets = (rewards + transitions.discounts**coefficients.discount_power * next_values).reshape(rows.shape[:-1])

    def step_critic(critic: Optimiser[Array], minibatch: tuple[Array, Array]) -> tuple[Optimiser[Array], None]:
        gradient = jax.grad(model.compute_critic_loss)(critic.parameters, *minibatch)
        return _apply_adam(critic, gradient, coefficients.critic_step_size), None

    def step_actor(networks: Networks[Array], inputs: tuple[Array, Array, Array]) -> tuple[Networks[Array], None]:
        rows, targets, noise = inputs
        critic, _ = jax.lax.scan(step_critic, networks.critic, (rows, targets))
        gradient = jax.grad(model.compute_actor_loss)(networks.actor.parameters, critic.parameters, rows[0], noise[-1])
        actor = _apply_adam(networks.actor, gradient, coefficients.actor_step_size)
        return networks._replace(actor=actor, critic=critic), None

    (actor, critic, target_critic), _ = jax.lax.scan(step_actor, networks, (rows, targets, noise))
    return jax.tree.leaves((actor, critic, target_critic + coefficients.target_rate * (critic[0] - target_critic)))


def unflatten_networks[ArrayType](leaves: tuple[ArrayType, ...]) -> Networks[ArrayType]:
    return Networks(Optimiser(*leaves[:4]), Optimiser(*leaves[4:8]), leaves[8])


@dataclass(frozen=True)
class _ActorCritic:
    """The losses. An action is a pair: its continuous part, and the probability of each option."""

    spec: PolicySpec
    q_network: QNetwork
    normalisers: Array
    frame: ActionFrame[Array]

    def compute_state_values(self, networks: Networks[Array], observations: Array, noise: Array) -> Array:
        means, categorical = self._compute_policy(networks.actor.parameters, observations)
        action = self._smooth_action(means, categorical and categorical.scale_logits(TARGET_SHARPNESS), noise)
        return self._compute_q(networks.target_critic, observations, action)

    def compute_critic_loss(self, critic: Array, rows: Array, targets: Array) -> Array:
        layout, (observations, _, actions, *_) = self.spec.spaces.action, Transitions.split(rows, self.spec.spaces)
        continuous_actions = actions[:, : layout.continuous_size].clip(self.frame.low, self.frame.high)
        options = layout.encode_one_hot(actions) if layout.option_counts else None
        return jnp.square(self._compute_q(critic, observations, (continuous_actions, options)) - targets).mean()

    def compute_actor_loss(self, actor: Array, critic: Array, rows: Array, noise: Array) -> Array:
        """Return a surrogate whose gradient raises Q, keeps the means in range, and maintains the options' entropy."""
        observations = Transitions.split(rows, self.spec.spaces).observations
        means, categorical = self._compute_policy(actor, observations)
        action = self._smooth_action(means, categorical, noise)
        slopes, option_values = jax.grad(lambda action: self._compute_q(critic, observations, action).sum())(
            jax.lax.stop_gradient(action)
        )
        gain = (jax.lax.stop_gradient(self._constrain_slopes(slopes, means)) * means).sum(axis=1).mean()
        if categorical is None:
            return -gain
        gain += (option_values * action[1]).sum(axis=1).mean()
        uniform = categorical.scale_logits(0.0)
        entropy, max_entropy = (jax.vmap(Categorical.entropy)(part).mean() for part in (categorical, uniform))
        # Unlike the entropy, this barrier bounds each probability in each state, so that no logit saturates.
        is_allowed = _compute_probabilities(uniform) > 0
        value_ranges = option_values.max(1, where=is_allowed, initial=-jnp.inf) - option_values.min(
            1, where=is_allowed, initial=jnp.inf
        )
        gain -= BARRIER_WEIGHT * (value_ranges * jax.vmap(Categorical.kl)(uniform, categorical)).mean()
        temperature = jax.lax.stop_gradient(jnp.exp(TEMPERATURE_RATE * actor[-1]))
        entropy_surplus = jax.lax.stop_gradient(entropy - ENTROPY_FRACTION * max_entropy)
        return actor[-1] * entropy_surplus - temperature * entropy - gain

    def _constrain_slopes(self, slopes: Array, means: Array) -> Array:
        """Fade each slope near the bound that it points to, and reverse it beyond (Hausknecht and Stone 2016)."""
        centre, scale, low, high = self.frame
        rms_slope = jnp.sqrt(jnp.square(slopes * scale).mean()) / scale
        factors = (jnp.where(slopes > 0, high - means, means - low) / (BOUNDARY_WIDTH * scale)).clip(-3, 1)
        slopes = jnp.where(factors < 0, jnp.sign(slopes) * jnp.maximum(jnp.abs(slopes), rms_slope), slopes)
        return factors * slopes - CENTRING_WEIGHT * rms_slope * (means - centre) / scale

    def _compute_policy(self, actor: Array, observations: Array) -> tuple[Array, Categorical | None]:
        """Return the means of the continuous coordinates, and the distributions of the options."""
        module = self.spec.build_module(actor[:-1])
        policy = jax.vmap(partial(self.spec.compute_distribution, module, self.normalisers[0]))(observations)
        if isinstance(policy, Categorical):
            return observations[:, :0], policy
        return get_continuous_part(policy).mean, policy.categorical if isinstance(policy, Mixed) else None

    def _smooth_action(self, means: Array, categorical: Categorical | None, noise: Array) -> tuple[Array, Array | None]:
        noisy_means = means + self.frame.scale * noise.reshape(means.shape)
        probabilities = None if categorical is None else _compute_probabilities(categorical)
        return noisy_means.clip(self.frame.low, self.frame.high), probabilities

    def _compute_q(self, critic: Array, observations: Array, action: tuple[Array, Array | None]) -> Array:
        features = self.spec.spaces.observation.encode(observations, *self.normalisers[1])
        inputs = jnp.concatenate([features, (action[0] - self.frame.centre) / self.frame.scale], axis=1)
        return self.q_network.compute_values(critic, inputs, action[1])


def _compute_probabilities(categorical: Categorical) -> Float[Array, "row option"]:
    return jnp.exp(jax.vmap(Categorical.compute_log_probabilities)(categorical))


def _apply_adam(optimiser: Optimiser[Array], gradient: Array, step_size: Array) -> Optimiser[Array]:
    import optax  # a stored program does not need it

    direction, *state = jax.tree.leaves(optax.scale_by_adam().update(gradient, optax.ScaleByAdamState(*optimiser[1:])))
    return Optimiser(optimiser.parameters - step_size * direction, *state)
