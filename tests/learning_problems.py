"""Gymnasium envs on which a learner can go wrong in a known way. The benchmarks use them too."""

import gymnasium as gym
import numpy as np

UNIT_BOX = gym.spaces.Box(-1, 1, (1,))


class DelayedPenalty(gym.Env):
    """Action 1 pays 1 at step 0 and −3 at step 12, behind one observation. At γ 0.9 it is the better action.

    A Q-function weights the two steps equally, and so prefers action 0.
    """

    action_space, gamma, best_action = gym.spaces.Discrete(2), 0.9, 1

    def __init__(self, is_box=False):
        self.observation_space = UNIT_BOX if is_box else gym.spaces.Discrete(2)
        self.observations = [np.float32([0]), np.float32([1])] if is_box else [0, 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.observations[0], {}

    def step(self, action):
        reward = action * {0: 1.0, 12: -3.0}.get(self.step_index, 0.0)
        self.step_index += 1
        return self.observations[self.step_index != 12], reward, self.step_index > 12, False, {}


class AlternatingStates(DelayedPenalty):
    """Action 1 pays 1 and −1.5 in turn, and action 0 the opposite, behind one observation. At γ 0.5, 1 is better."""

    gamma = 0.5

    def step(self, action):
        self.step_index += 1
        return self.observations[0], (2 * action - 1) * (1.0 if self.step_index % 2 else -1.5), False, False, {}


class CurrentLimit(gym.Env):
    """A current must track a target. Passing its limit ends the episode with −10, which beats poor tracking."""

    observation_space, action_space = gym.spaces.Box(-3, 3, (2,)), UNIT_BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.current, self.target = 0.0, self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.current, self.target]), {}

    def step(self, action):
        self.current = 0.9 * self.current + 1.5 * float(action[0]) - 0.4
        has_tripped = abs(self.current) > 1
        reward = -10.0 if has_tripped else -abs(self.current - self.target) / 2
        return np.float32([self.current, self.target]), reward, has_tripped, False, {}


class Regulator(gym.Env):
    """x′ = 0.9 x + 0.2 a + `noise` · N(0, 1), at the cost x² + `offset`. A step lasts 0.5 units of `info["dt"]`."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), UNIT_BOX

    def __init__(self, noise=0.0, offset=0.0):
        self.noise, self.offset = noise, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.x]), {}

    def step(self, action):
        self.x = 0.9 * self.x + 0.2 * float(action[0]) + self.noise * self.np_random.normal()
        return np.float32([self.x]), -(self.x**2) - self.offset, False, False, {"dt": 0.5}
