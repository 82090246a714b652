"""Count how often `solve` rejects random Gymnasium envs whose table `P` is correct, or is wrong in one way."""

import argparse

import gymnasium as gym
import numpy as np

import rpgrad

VARIANTS = ("correct", "correct, with reward noise", "rewards off by 0.1", "20% of actions replaced")


class RandomTableEnv(gym.Env):
    """An env with 2 to 200 states, three actions and three outcomes for each action."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, seed, variant):
        rng, self.variant = np.random.default_rng(seed), variant
        state_count = int(rng.integers(2, 201))
        self.observation_space = gym.spaces.Discrete(state_count)
        self.initial_state_distrib = rng.dirichlet(np.ones(state_count))

        def sample_outcomes():
            columns = (
                rng.dirichlet([1] * 3),
                rng.integers(state_count, size=3),
                rng.normal(size=3),
                rng.random(3) < 0.02,
            )
            return list(zip(*(column.tolist() for column in columns), strict=True))

        self.P = [[sample_outcomes() for _ in range(3)] for _ in range(state_count)]
        self.rng = rng

    def reset(self, *, seed=None, options=None):
        self.state = int(np.searchsorted(self.initial_state_distrib.cumsum(), self.rng.random()))
        return self.state, {}

    def step(self, action):
        if self.variant == VARIANTS[3] and self.rng.random() < 0.2:
            action = (action + 1) % 3
        outcomes, uniform = self.P[self.state][action], self.rng.random()
        _, self.state, reward, terminated = outcomes[(uniform > outcomes[0][0]) + (uniform > 1 - outcomes[2][0])]
        reward += self.rng.exponential() - 1 if self.variant == VARIANTS[1] else 0.1 * (self.variant == VARIANTS[2])
        return self.state, reward, terminated, False, {}


def is_rejected(seed, variant):
    try:
        rpgrad.solve(RandomTableEnv(seed, variant), 0.9)
    except rpgrad.InputError:
        return True
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seed_count = parser.parse_args().seeds
    for variant in VARIANTS:
        print(f"{variant}: {sum(is_rejected(seed, variant) for seed in range(seed_count))} of {seed_count} rejected")
