"""Small problems with exact solutions, and equivalent plain Gymnasium envs."""

import bisect
from functools import partial

import gymnasium as gym
import numpy as np

from rpgrad.envs.tabular import TabularMDP


def make_random_mdp(seed, state_count=7, action_count=3):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(state_count), (state_count, action_count))
    return TabularMDP(transitions, rng.normal(1, 1, (state_count, action_count)))


def make_queue_mdp(state_count=30):
    """Return a birth-death queue. The action selects the service rate. Service and waiting have costs."""
    arrival_rate, service_rates, service_costs = 0.35, np.array([0.2, 0.4, 0.6]), np.array([0.0, 1.0, 3.0])
    transitions = np.zeros((state_count, len(service_rates), state_count))
    for length in range(state_count):
        transitions[length, :, min(length + 1, state_count - 1)] += arrival_rate
        transitions[length, :, max(length - 1, 0)] += service_rates
        transitions[length, :, length] += 1 - arrival_rate - service_rates
    return TabularMDP(transitions, -(0.5 * np.arange(state_count)[:, None] + service_costs))


def as_gymnasium(env):
    """Return a factory of Gymnasium envs with the same dynamics as `env`, a `TabularMDP` or an `LQG`."""
    return partial(GymnasiumTable if isinstance(env, TabularMDP) else GymnasiumLQG, env)


class GymnasiumTable(gym.Env):
    def __init__(self, mdp):
        self.mdp, self.observation_space, self.action_space = mdp, mdp.observation_space, mdp.action_space
        self.offsets, self.cumulative = (
            mdp.outcome_distributions.offsets.tolist(),
            mdp.outcome_distributions.cumulative.tolist(),
        )
        self.successors, self.rewards = mdp.successors.tolist(), mdp.rewards.tolist()
        self.terminal, self.masks = mdp.terminal.tolist(), mdp.allowed.astype(np.int8)
        self.start_cdf, self.action_count = np.cumsum(mdp.start)[:-1].tolist(), mdp.allowed.shape[1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = bisect.bisect(self.start_cdf, self.np_random.random())
        return self.state, self.get_info()

    def step(self, action):
        row_index = self.state * self.action_count + int(action)
        first_index, last_index = self.offsets[row_index], self.offsets[row_index + 1] - 1
        assert first_index <= last_index, f"action {action} is forbidden in state {self.state}"
        entry_index = bisect.bisect(self.cumulative, self.np_random.random(), first_index, last_index)
        self.state = self.successors[entry_index]
        return self.state, self.rewards[entry_index], self.terminal[self.state], False, self.get_info()

    def get_info(self):
        return {"action_mask": self.masks[self.state]} if self.mdp.masked else {}


class GymnasiumLQG(gym.Env):
    def __init__(self, lqg):
        self.lqg, self.observation_space, self.action_space = lqg, lqg.observation_space, lqg.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.lqg.start_root @ self.np_random.standard_normal(len(self.lqg.A))
        return self.state.astype(np.float32), {}

    def step(self, action):
        lqg, state = self.lqg, self.state
        cost = state @ lqg.Q @ state + action @ lqg.R @ action
        noise = lqg.noise_root @ self.np_random.standard_normal(len(state))
        self.state = lqg.A @ state + lqg.B @ action + noise
        return self.state.astype(np.float32), -float(cost), False, False, {}
