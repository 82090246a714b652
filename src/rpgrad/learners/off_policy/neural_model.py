"""A Q-network and an actor that are trained on minibatches from a replay buffer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from rpgrad.compilation import programs
from rpgrad.errors import RunError
from rpgrad.learners.initial_policy import InitialPolicy
from rpgrad.learners.off_policy import actor_critic, replay
from rpgrad.learners.off_policy.actor_critic import Coefficients, Networks, Optimiser
from rpgrad.learners.off_policy.q_network import QNetwork
from rpgrad.learners.off_policy.scales import Scales
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.policies.normaliser import Normaliser
from rpgrad.policies.spec import flatten_parameters
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import make_rng
from rpgrad.spaces.limits import check_size
from rpgrad.type_aliases import ParameterVector

MAX_INPUT_SIZE, MAX_OPTION_COUNT = 20_000, 10_000
TRANSITION_STEPS = 3  # each step after the first biases a transition by its exploration
MIN_TEMPERATURE = 0.01
REFIT_GROWTH_FACTOR = 1.1  # of the steps between two fits of `Scales`
FROZEN_ACTOR_FACTOR = 5  # times `Preset.first_training_step`, until which only the critic of a given policy learns
_NOISE_POOL_SIZE = 2**16


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The settings that depend on `Spaces.dimension`.

    Attributes:
        train_ratio: critic steps for each env step.
        min_std_factor, max_std_factor: on an untrained policy's σ, at the exploration levels 0 and 1.
        discrete_transition_steps: replaces `TRANSITION_STEPS` if the action has no continuous coordinate.
        time_constant_fraction: of the steps so far. It limits the critic's horizon if `Scales.can_escape_costs`.
        recency: the argument of `replay.sample_rows`.
        average_fraction: the window of the averaged policy, as a fraction of the steps so far.
    """

    critic_width: int = 64
    minibatch_size: int = 64
    train_ratio: float = 0.25
    critic_step_size: float = 4e-3
    actor_step_size: float = 3e-3
    target_rate: float = 0.4
    initial_temperature: float = 0.003
    first_training_step: int = 200
    batch_fraction: float = 0.12
    min_std_factor: float = 0.1
    max_std_factor: float = 0.5
    smoothing_std: float = 0.05
    value_scale_factor: float = 7.0
    discrete_transition_steps: int = TRANSITION_STEPS
    time_constant_fraction: float = 0.006
    recency: float = 1.0
    average_fraction: float = 0.1


MIN_LARGE_DIMENSION = 9
LARGE_HIDDEN = (64, 64)  # of the default policy, from that dimension on
SMALL_PRESET = Preset()
LARGE_PRESET = Preset(
    critic_width=128,
    minibatch_size=128,
    train_ratio=0.125,
    critic_step_size=3e-3,
    actor_step_size=1e-3,
    target_rate=0.35,
    initial_temperature=0.03,
    first_training_step=1000,
    batch_fraction=0.04,
    min_std_factor=0.25,
    max_std_factor=0.4,
    smoothing_std=0.15,
    value_scale_factor=2.0,
    discrete_transition_steps=8,
    time_constant_fraction=0.025,
    recency=2.0,
    average_fraction=0.05,
)


class NeuralState(NamedTuple):
    """The networks, and the replay buffer.

    Attributes:
        pending_critic_steps: those that are due under `Preset.train_ratio`, but have not filled a whole call.
        decay_rate: −log γ for a step of mean duration.
    """

    networks: Networks[np.ndarray]
    average_parameters: ParameterVector
    scales: Scales
    buffer: replay.Rows
    next_refit_step: float = 0.0
    pending_critic_steps: float = 0.0
    decay_rate: float = 0.0


class NeuralModel:
    """The `QModel` of a `Network` policy."""

    def __init__(self, initial_policy: InitialPolicy, seed: int, normalise: bool) -> None:
        self._agent, self._is_untrained, self._seed = initial_policy.agent, initial_policy.is_untrained, seed
        self._normalise, spaces = normalise and initial_policy.is_untrained, initial_policy.agent.spaces
        for description, size, limit in (
            ("The observation space gives the Q-function {} inputs", spaces.observation.encoded_size, MAX_INPUT_SIZE),
            ("The action space gives the Q-function {} options", spaces.action.option_count, MAX_OPTION_COUNT),
        ):
            check_size(description, size, limit, 'Use learner="on-policy".')
        preset = self._preset = LARGE_PRESET if spaces.dimension >= MIN_LARGE_DIMENSION else SMALL_PRESET
        self._q_network, self.batch_fraction = QNetwork(spaces, preset.critic_width), preset.batch_fraction
        self._row_shape = actor_critic.ACTOR_STEP_COUNT, actor_critic.CRITIC_STEP_COUNT, preset.minibatch_size

    def init_state(self) -> NeuralState:
        agent, critic = self._agent, self._q_network.initialise(make_rng(self._seed, "q-network"))
        temperature_parameter = math.log(self._preset.initial_temperature) / actor_critic.TEMPERATURE_RATE
        actor = np.append(agent.parameters, np.float32(temperature_parameter))
        networks = Networks(_create_optimiser(actor), _create_optimiser(critic), critic)
        buffer = np.empty((0, replay.count_columns(agent.spaces)), np.float32)
        return NeuralState(networks, agent.parameters, Scales.initialise(agent.spaces), buffer)

    def store_batch(self, state: NeuralState, batch: Batch, objective: Objective) -> NeuralState:
        spaces = self._agent.spaces
        step_count = TRANSITION_STEPS if spaces.action.continuous_size else self._preset.discrete_transition_steps
        return state._replace(
            buffer=replay.append_rows(state.buffer, replay.extract_transitions(batch, objective, spaces, step_count)),
            pending_critic_steps=state.pending_critic_steps + self._preset.train_ratio * batch.steps,
            decay_rate=float(objective.decay_rate * batch.mean_duration),
        )

    def fit(self, state: NeuralState, step_count: int, rng: np.random.Generator) -> NeuralState:
        if step_count < self._preset.first_training_step or not len(state.buffer):
            return state
        if step_count >= state.next_refit_step:
            state = self._refit_scales(state)._replace(next_refit_step=REFIT_GROWTH_FACTOR * step_count)
        return self._train_networks(state, step_count, rng)

    def has_full_horizon(self, state: NeuralState, step_count: int) -> bool:
        return bool(state.networks.actor.count) and self._get_discount_power(state, step_count) == 1

    def get_policy(self, state: NeuralState) -> Agent:
        return self._create_agent(state, state.average_parameters, level=0.5, temperature=1.0)

    def get_exploring_policy(self, state: NeuralState, level: float) -> Agent:
        return self._create_agent(state, state.networks.actor.parameters[:-1], level, max(level, MIN_TEMPERATURE))

    def _create_agent(self, state: NeuralState, parameters: ParameterVector, level: float, temperature: float) -> Agent:
        spec, std_factor = self._agent.spec, 1.0
        if self._is_untrained and state.networks.actor.count:
            std_factor = self._preset.max_std_factor**level * self._preset.min_std_factor ** (1 - level)
        module = spec.build_module(parameters).scale_noise(std_factor, temperature)
        return Agent(spec, flatten_parameters(module), self._get_normaliser(state))

    def _get_discount_power(self, state: NeuralState, step_count: int) -> float:
        """With a long horizon, a poor policy may do best by terminating at once, and would then learn nothing else."""
        time_constant = self._preset.time_constant_fraction * step_count
        return max(1 / (time_constant * max(state.decay_rate, 1e-9)), 1) if state.scales.can_escape_costs else 1

    def _get_normaliser(self, state: NeuralState) -> Normaliser:
        return state.scales.normaliser if self._normalise else self._agent.normaliser

    def _refit_scales(self, state: NeuralState) -> NeuralState:
        scales = state.scales.refit(state.buffer, self._agent.spaces, self._preset.value_scale_factor)
        actor, critic, target_critic = state.networks
        factor = state.scales.value_scale / scales.value_scale  # which keeps the values that the critic predicts
        critic = critic._replace(parameters=self._q_network.scale_outputs(critic.parameters, factor))
        networks = Networks(actor, critic, self._q_network.scale_outputs(target_critic, factor))
        return state._replace(networks=networks, scales=scales)

    def _train_networks(self, state: NeuralState, step_count: int, rng: np.random.Generator) -> NeuralState:
        preset, scales, spec, row_shape = self._preset, state.scales, self._agent.spec, self._row_shape
        steps_per_call, noise_shape = math.prod(row_shape[:2]), (*row_shape, spec.spaces.action.continuous_size)
        call_count, pending_critic_steps = divmod(state.pending_critic_steps, steps_per_call)
        is_actor_frozen = not self._is_untrained and step_count < FROZEN_ACTOR_FACTOR * preset.first_training_step
        step_sizes = preset.critic_step_size, 0.0 if is_actor_frozen else preset.actor_step_size
        discount_power = self._get_discount_power(state, step_count)
        coefficients = Coefficients(
            *step_sizes,
            preset.target_rate,
            discount_power,
            preset.smoothing_std,
            scales.value_offset,
            scales.value_scale,
        )
        normalisers = self._get_normaliser(state), scales.normaliser
        constants = [np.array(values, np.float32) for values in (normalisers, scales.action_frame, coefficients)]
        leaves, average, program = jax.tree.leaves(state.networks), state.average_parameters, None
        average_rate = min(1.0, steps_per_call / (preset.train_ratio * preset.average_fraction * step_count))
        for noise_start in rng.integers(_NOISE_POOL_SIZE, size=int(call_count)):
            rows = replay.sample_rows(state.buffer, rng, row_shape, preset.recency)
            noise = self._noise_pool[noise_start : noise_start + math.prod(noise_shape)].reshape(noise_shape)
            arrays = rows, noise, *constants, *leaves
            program = program or programs.compile_program(actor_critic.train_networks, (spec, self._q_network), *arrays)
            leaves = program(*arrays)
            average = average + average_rate * (np.asarray(leaves[0])[:-1] - average)
        if not np.isfinite(average).all():
            raise RunError('The off-policy learner reached parameters that are not finite. Use learner="on-policy".')
        networks = actor_critic.unflatten_networks(tuple(map(np.asarray, leaves)))
        return state._replace(networks=networks, average_parameters=average, pending_critic_steps=pending_critic_steps)

    @cached_property
    def _noise_pool(self) -> np.ndarray:
        """Standard normal numbers, of which each call takes a random slice instead of drawing new ones."""
        size = _NOISE_POOL_SIZE + math.prod(self._row_shape) * self._agent.spaces.action.continuous_size
        return make_rng(self._seed, "smoothing").standard_normal(size, np.float32)


def _create_optimiser(parameters: ParameterVector) -> Optimiser[np.ndarray]:
    return Optimiser(parameters, np.zeros((), np.int32), np.zeros_like(parameters), np.zeros_like(parameters))
