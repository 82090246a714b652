"""Independent runs vectorised into one compiled batch, using the library's sampler, estimators and updates.

Each rollout belongs to one run. The observation includes the run index, which selects the policy's parameters.
The gradient of the stacked parameters is then the stack of the runs' gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.estimators.base import Estimator, predict_zero_values
from rpgrad.estimators.scores import sum_weighted_scores
from rpgrad.policies.agent import Agent
from rpgrad.policies.distributions import Distribution
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.updates.base import Update, UpdateInputs

MAX_POPULATION_SIZE = 1024  # the run index is stored in the low bits of a rollout's env key


class RunIndexedEnv(CompiledEnv):
    """A wrapper of `env` whose observation is the run index followed by the flat observation."""

    env: CompiledEnv
    spec: PolicySpec = eqx.field(static=True)

    @property
    def observation_space(self) -> gym.Space:
        return gym.spaces.Box(-np.inf, np.inf, (1 + self.spec.spaces.flat_observation_size,))

    @property
    def action_space(self) -> gym.Space:
        return self.env.action_space

    def reset(self, key: jax.Array) -> PyTree:
        return jax.random.key_data(key)[0] % MAX_POPULATION_SIZE, self.env.reset(key)

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> Transition:
        run_index, env_state = state
        transition = Transition(*self.env.step(env_state, action, key))
        return transition._replace(state=(run_index, transition.state))

    def observe(self, state: PyTree) -> jax.Array:
        run_index, env_state = state
        flat_observation = self.spec.spaces.flatten_observation(self.env.observe(env_state), None, jnp)
        return jnp.concatenate([run_index[None], flat_observation], dtype=jnp.float32)


class StackedPolicy(eqx.Module):
    """One policy of type `spec` per run, for the observations of a `RunIndexedEnv`."""

    parameters: Float[np.ndarray | jax.Array, "run parameter"]
    spec: PolicySpec = eqx.field(static=True)

    def __call__(self, observation: jax.Array) -> Distribution:
        run_parameters = jnp.asarray(self.parameters).at[observation[0].astype(jnp.int32)].get(mode="clip")
        identity_normaliser = jnp.arange(2.0)  # shift 0, scale 1
        return self.spec.compute_distribution(
            self.spec.build_module(run_parameters), identity_normaliser, observation[1:]
        )


class Iterate(NamedTuple):
    """The `parameters` after one iteration, and the cumulative env steps, for each update rule and run."""

    parameters: Float[np.ndarray, "update run parameter"]
    step_counts: Int[np.ndarray, "update run"]


def assign_run_indices(requests: Requests) -> Requests:
    """Return `requests` with env keys that assign group i to run i."""
    env_keys = requests.env_keys.copy()
    env_keys[:, 0] -= env_keys[:, 0] % MAX_POPULATION_SIZE
    env_keys[:, 0] += (np.arange(len(requests)) // requests.group_size).astype(np.uint32)
    return replace(requests, env_keys=env_keys)


def train_population(
    env: CompiledEnv,
    initial_agents: Sequence[Agent],
    estimator: Estimator,
    updates: Sequence[Update],
    gamma: float,
    iteration_count: int,
    rng: np.random.Generator,
) -> Iterator[Iterate]:
    """Yield θ_0 … θ_`iteration_count` for each of `initial_agents` under each of `updates`.

    Each iteration uses one gradient estimate per run, as in Algorithm 2. An update receives the parameters of all its
    runs as one vector, so it must be elementwise.
    """
    spec, initial_parameters = initial_agents[0].spec, np.array([agent.parameters for agent in initial_agents])
    parameters = np.array([initial_parameters] * len(updates))
    step_counts = np.zeros((len(updates), len(initial_agents)), int)
    with open_simulator(RunIndexedEnv(env, spec), Options()) as simulator:
        population_agent = simulator.prepare_agent(StackedPolicy(np.concatenate(parameters), spec))
        per_update_agent = simulator.prepare_agent(StackedPolicy(initial_parameters, spec))
        update_states = [update.init_state(per_update_agent) for update in updates]
        yield Iterate(parameters, step_counts)
        for iteration in range(iteration_count):
            population_agent = replace(population_agent, parameters=parameters.ravel())
            requests = assign_run_indices(estimator.plan(rng, step_counts.size, gamma))
            batch = simulator.sample(population_agent, requests)
            credit = estimator.terms(batch, gamma, predict_zero_values).credit
            gradients = sum_weighted_scores(population_agent, batch, credit).reshape(len(updates), -1)
            parameters = parameters.copy()
            for index, update in enumerate(updates):
                agent = replace(per_update_agent, parameters=parameters[index].flatten())
                inputs = UpdateInputs(agent, gradients[index], batch.observations, np.ones(batch.steps), iteration, rng)
                next_parameters, update_states[index], _ = update.apply_gradient(update_states[index], inputs)
                parameters[index] = next_parameters.reshape(initial_parameters.shape)
            step_counts = step_counts + batch.lengths.reshape(*step_counts.shape, -1).sum(axis=2)
            yield Iterate(parameters, step_counts)
