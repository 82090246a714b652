"""Initialise a policy by imitating a rule, with exploration noise on the scale of the rule's actions."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from rpgrad.errors import Error
from rpgrad.learners.cloning import RANDOM_ACTION_PROBABILITY, clone_behaviour, convert_to_policy_units
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.policies.agent import Agent, Policy
from rpgrad.policies.network import Network
from rpgrad.policies.settings import PolicySettings
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.callables import Rule, compute_flat_action, is_action_allowed, wrap_class_in_rule
from rpgrad.sampling.simulator import Simulator
from rpgrad.simulators import global_rng
from rpgrad.spaces import Spaces
from rpgrad.type_aliases import FlatActions, FlatObservations

_HORIZON_LAW = HorizonLaw(power=1, flat=1)
_STEPS_PER_FEATURE, _MIN_STEP_COUNT, _MAX_STEP_COUNT = 125, 500, 1500  # from the rule, and from the first fitted policy
_MIN_ROLLOUT_COUNT = 4
_EXPLORATION_STD = 0.35  # relative to the scale of the rule's actions
_MAX_UNORDERED_OPTIONS = 16  # a coordinate with more options is treated as ordinal
_MAX_QUERIED_STATES = 100_000  # of a tabular env, at which the rule is queried without visiting them

type _ActionVector = Float[np.ndarray, " action_size"]


class _Demonstrations(NamedTuple):
    """Flat observations, and the rule's flat actions in the env's units."""

    observations: FlatObservations
    actions: FlatActions

    def concatenate(self, other: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))


def imitate_rule(
    simulator: Simulator, settings: PolicySettings, rule: Policy, agent: Agent, objective: Objective, seed: int
) -> tuple[Agent, int]:
    """Fit the untrained `agent` to `rule`. Return the fitted agent and the number of env steps used."""
    spaces, rng, rule = simulator.spaces, make_rng(seed, "imitation"), wrap_class_in_rule(rule)
    demonstrations = _sample_demonstrations(simulator, rule, rng, objective)
    step_count, is_stateless = len(demonstrations.observations), not isinstance(rule, Rule)
    if isinstance(agent.module, TabularPolicy):
        if is_stateless and not spaces.mask_in_observation:
            demonstrations = demonstrations.concatenate(_query_rule(spaces, rule, _enumerate_states(spaces), seed))
        return _fit_tabular_policy(agent, demonstrations), step_count
    if settings.normalise:
        agent = replace(agent, normaliser=agent.normaliser.refit(demonstrations.observations))
    centres, scales = _estimate_action_scales(spaces, convert_to_policy_units(spaces.action, demonstrations.actions))
    if isinstance(settings.policy, str):
        network = _create_scaled_network(spaces, settings, rng, centres, scales)
        agent = Agent.from_module(network, spaces, agent.normaliser, agent.allowed)
    agent = clone_behaviour(agent, *demonstrations, _EXPLORATION_STD * scales, rng)
    if not is_stateless:
        return agent, step_count
    # Exploration reaches states that the rule does not, so the rule labels those too (DAgger, Ross et al. 2011).
    agent_observations = _sample_demonstrations(simulator, agent, rng, objective).observations
    demonstrations = demonstrations.concatenate(_query_rule(spaces, rule, agent_observations, seed))
    agent = clone_behaviour(agent, *demonstrations, _EXPLORATION_STD * scales, rng)
    return agent, step_count + len(agent_observations)


def _sample_demonstrations(
    simulator: Simulator, policy: Policy, rng: np.random.Generator, objective: Objective
) -> _Demonstrations:
    batches, rollout_count, step_count = list[Batch](), _MIN_ROLLOUT_COUNT, 0
    layout = simulator.spaces.observation
    feature_count = layout.continuous_size + sum(layout.option_counts)
    target_count = min(max(_STEPS_PER_FEATURE * feature_count, _MIN_STEP_COUNT), _MAX_STEP_COUNT)
    max_horizon = _MAX_STEP_COUNT / _MIN_ROLLOUT_COUNT if simulator.options.duration is None else np.inf
    while step_count < target_count:
        horizons = objective.draw_horizons(rng, rollout_count, _HORIZON_LAW, stratified=True)
        batches.append(simulator.sample(policy, Requests.of(rng, np.minimum(horizons, max_horizon))))
        step_count += batches[-1].steps
        completed_count = sum(len(batch.lengths) for batch in batches)
        rollout_count = min(math.ceil(completed_count * (target_count / step_count - 1)), 4 * completed_count)
    return _Demonstrations(
        np.concatenate([batch.observations for batch in batches]), np.concatenate([batch.actions for batch in batches])
    )


def _enumerate_states(spaces: Spaces) -> FlatObservations:
    """Return a flat observation for each state. Its mask allows every action, since the policy applies the real one."""
    state_count = min(spaces.observation.option_counts[0], _MAX_QUERIED_STATES)
    flat_observations = np.ones((state_count, spaces.flat_observation_size), np.float32)
    flat_observations[:, 0] = np.arange(state_count)
    return flat_observations


def _query_rule(spaces: Spaces, rule: Policy, flat_observations: FlatObservations, seed: int) -> _Demonstrations:
    """Label `flat_observations` with `rule`. Skip those where it fails: it may be undefined off its trajectories."""
    flat_actions = np.full((len(flat_observations), spaces.action.size), np.nan)
    with global_rng.preserve_state():
        global_rng.set_seed(seed % 2**32)
        for index, flat_observation in enumerate(flat_observations):
            try:
                flat_action = compute_flat_action(spaces, rule, spaces.observation.unflatten(flat_observation))
            except Error:
                continue
            if not spaces.masked or is_action_allowed(spaces, flat_observation, flat_action):
                flat_actions[index] = flat_action
    is_labelled = ~np.isnan(flat_actions[:, 0])
    return _Demonstrations(flat_observations[is_labelled], flat_actions[is_labelled])


def _fit_tabular_policy(agent: Agent, demonstrations: _Demonstrations) -> Agent:
    """Return a mixture of the empirical action frequencies in `demonstrations` and an exploration distribution."""
    counts = np.zeros(agent.module.logits.shape)
    np.add.at(counts, (demonstrations.observations[:, 0].astype(int), demonstrations.actions[:, 0].astype(int)), 1)
    frequencies, option_count = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), counts.shape[1]
    exploration = np.full(counts.shape, 1 / option_count)
    if option_count > _MAX_UNORDERED_OPTIONS:
        bandwidth = max(1.0, _EXPLORATION_STD * float(demonstrations.actions.std()))
        kernel = np.exp(-np.abs(np.arange(option_count) - counts.argmax(axis=1)[:, None]) / bandwidth) + 1e-6
        is_labelled = counts.any(axis=1, keepdims=True)
        exploration = np.where(is_labelled, kernel / kernel.sum(axis=1, keepdims=True), exploration)
    logits = np.log((1 - RANDOM_ACTION_PROBABILITY) * frequencies + RANDOM_ACTION_PROBABILITY * exploration)
    return Agent.from_module(TabularPolicy(logits), agent.spaces, allowed=agent.allowed)


def _estimate_action_scales(spaces: Spaces, flat_actions: FlatActions) -> tuple[_ActionVector, _ActionVector]:
    """Return the centre and the scale of each coordinate of `flat_actions`, all in the policy's units.

    The scale is the coordinate's standard deviation, or a fraction of its magnitude if it is nearly constant.
    """
    scaling, option_counts = spaces.action.scaling, spaces.action.option_counts
    origins = np.concatenate([-scaling.offset / scaling.scale, np.zeros(len(option_counts))])
    resolutions = np.concatenate([scaling.is_integer / scaling.scale, np.ones(len(option_counts))])
    centres = flat_actions.mean(axis=0)
    stds = 1.25 * np.abs(flat_actions - centres).mean(axis=0)  # robust to a large initial transient
    magnitudes = np.minimum(np.abs(centres - origins), np.concatenate([np.ones(len(scaling.scale)), option_counts]))
    scales = np.maximum(stds, 0.25 * magnitudes * (stds < 0.01 * magnitudes))
    return centres, np.maximum(np.where(scales > 1e-7, scales, 0.1), resolutions * 0.5 / _EXPLORATION_STD)


def _create_scaled_network(
    spaces: Spaces, settings: PolicySettings, rng: np.random.Generator, centres: _ActionVector, scales: _ActionVector
) -> Network:
    """Return an untrained network whose means are `centres` + `scales` · output."""
    tanh_count = spaces.action.continuous_size if settings.distribution == "truncated" else 0  # means that use tanh
    is_ordinal = min(spaces.action.option_counts, default=0) > _MAX_UNORDERED_OPTIONS and not tanh_count
    network = Network.initialise(
        spaces, rng, *settings.get_layers(), settings.distribution, _EXPLORATION_STD, is_ordinal
    )
    mean_count = len(network.log_std)
    tanh_outputs = np.clip(centres[:tanh_count], -0.9999, 0.9999)
    centres, slopes = centres[:mean_count].copy(), np.ones(mean_count)
    centres[:tanh_count] = np.arctanh(tanh_outputs)
    slopes[:tanh_count] = 1 - tanh_outputs**2
    frame = tuple(zip(centres.tolist(), (scales[:mean_count] / slopes).tolist(), strict=True))
    return replace(network, frame=frame, log_std=network.log_std + np.log(slopes))
