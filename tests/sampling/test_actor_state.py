"""Both samplers carry an `Actor`'s state from step to step, and reset it at the start of each rollout."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from toy_envs import REAL_LINE, make_requests, make_toy_env

import rpgrad
from rpgrad.policies.actor import DistributionFunction
from rpgrad.rollouts.batch import Ending
from rpgrad.sampling.compiled import CompiledSampler
from rpgrad.sampling.gym_samplers import HOST_ENV_COUNT
from rpgrad.sampling.host import HostSampler
from rpgrad.sampling.simulator import COMPILED_ENV_COUNT, open_simulator

INITIAL_COUNT = 100  # nonzero, so that the samplers' zero-filled state arrays differ from the initial state
TERMINAL_STEP = 20

# There are more rollouts than envs, and than the compiled sampler queues for one call.
MIXED_HORIZONS = np.arange(20 * max(COMPILED_ENV_COUNT, HOST_ENV_COUNT)) ** 2 % 29
# The long rollout spans several calls of the compiled program, while the other envs start new rollouts.
LONG_HORIZONS = np.array([1500, *MIXED_HORIZONS])


class CountingActor(NamedTuple):
    """Its action is a step counter plus the sum of the earlier observations of the rollout."""

    compute_distribution: DistributionFunction

    def init_state(self):
        return {"count": jnp.int32(INITIAL_COUNT), "observation_sum": jnp.zeros(1)}

    def select_action(self, state, flat_observation, noise):
        next_state = {"count": state["count"] + 1, "observation_sum": state["observation_sum"] + flat_observation}
        return state["count"] + state["observation_sum"], next_state


def make_compiled_env(terminal_step):
    """Return an env whose observation is its step count modulo 3, and whose reward is the action."""
    return rpgrad.compiled_env(
        lambda key: 0,
        lambda t, action, key: (t + 1, action[0], t + 1 >= terminal_step),
        REAL_LINE,
        REAL_LINE,
        lambda t: jnp.array([t % 3], jnp.float32),
    )


def make_host_env(terminal_step):
    """Return a factory of Gymnasium envs that are equivalent to `make_compiled_env(terminal_step)`."""

    def run_step(env, action):
        env.terminated = env.t >= terminal_step
        return float(action[0])

    return make_toy_env(run_step, lambda env: np.array([env.t % 3], np.float32), REAL_LINE, REAL_LINE)


def compute_expected_actions(length):
    observations = np.arange(length) % 3
    return INITIAL_COUNT + np.arange(length) + np.cumsum(observations) - observations


@pytest.mark.parametrize(
    ("make_env", "sampler_type"),
    [
        (make_compiled_env, CompiledSampler),
        (make_host_env, HostSampler),
        (lambda terminal_step: make_host_env(terminal_step)(), HostSampler),
    ],
    ids=["compiled", "host", "sequential host"],
)
@pytest.mark.parametrize(
    ("horizons", "terminal_step", "expected_endings"),
    [(MIXED_HORIZONS, TERMINAL_STEP, {Ending.HORIZON, Ending.TERMINATED}), (LONG_HORIZONS, 10**9, {Ending.HORIZON})],
    ids=["mixed endings", "long rollout"],
)
def test_actor_state_persists_within_rollout_and_resets_between_rollouts(
    make_env, sampler_type, horizons, terminal_step, expected_endings
):
    expected_lengths = np.minimum(horizons + 1, terminal_step)
    expected_actions = np.concatenate([compute_expected_actions(length) for length in expected_lengths])
    with open_simulator(make_env(terminal_step), rpgrad.Options()) as simulator:
        module = rpgrad.LinearGaussianPolicy([[0.0]])
        agent = rpgrad.Agent.from_module(module, simulator.spaces, actor_factory=CountingActor)
        assert isinstance(simulator.get_sampler(agent), sampler_type)
        for seed in (0, 1):  # the second batch must not inherit the state of the first
            batch = simulator.sample(agent, make_requests(horizons, seed))
            assert set(batch.endings) == expected_endings
            np.testing.assert_array_equal(batch.lengths, expected_lengths)
            np.testing.assert_array_equal(batch.actions[:, 0], expected_actions)
            np.testing.assert_array_equal(batch.rewards, expected_actions)  # the env received the recorded actions


def test_each_actor_of_an_agent_carries_its_own_state():
    with open_simulator(make_compiled_env(TERMINAL_STEP), rpgrad.Options()) as simulator:
        module = rpgrad.LinearGaussianPolicy([[0.0]])
        agent = rpgrad.Agent.from_module(module, simulator.spaces, actor_factory=CountingActor)
    actors = [agent.create_actor(), agent.create_actor(deterministic=True)]
    actions = np.array([[actor([step_index % 3])[0] for actor in actors] for step_index in range(7)])
    np.testing.assert_array_equal(actions.T, [compute_expected_actions(7)] * 2)
