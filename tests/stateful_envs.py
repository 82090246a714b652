"""One-step envs with state or randomness outside `reset(seed=...)`. Action 1 has the value 1, unless stated.

benchmarks/env_state.py also measures the coverage of intervals on them.
"""

import itertools
import random
import time
from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np

import rpgrad

ACTION_1_POLICY = rpgrad.TabularPolicy([[-20.0, 20.0]])
SYSTEM_RNG = random.SystemRandom()


class BanditEnv(gym.Env):
    """The reward is the action times `draw_reward()`. `seed` seeds whatever generator the constructor creates."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, seed=42):
        self.constructor_seed = seed
        self.initialise_state()

    def initialise_state(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start_episode()
        return 0, {}

    def start_episode(self):
        pass

    def step(self, action):
        return 0, action * float(self.draw_reward()), True, False, {}


class GeneratorEnv(BanditEnv):
    def initialise_state(self):
        self.rng = np.random.default_rng(self.constructor_seed)

    def draw_reward(self):
        return self.rng.normal(1, 1)


class LazyGeneratorEnv(BanditEnv):
    rng = None

    def draw_reward(self):
        self.rng = self.rng or np.random.default_rng(self.constructor_seed)
        return self.rng.normal(1, 1)


class JaxKeyEnv(BanditEnv):
    create_key = staticmethod(jax.random.key)

    def initialise_state(self):
        self.key = self.create_key(self.constructor_seed)

    def draw_reward(self):
        self.key, key = jax.random.split(self.key)
        return 2 * float(jax.random.uniform(key))


class RawJaxKeyEnv(JaxKeyEnv):
    create_key = staticmethod(jax.random.PRNGKey)


class IndexedBufferEnv(GeneratorEnv):
    def initialise_state(self):
        super().initialise_state()
        self.refill_buffer()

    def refill_buffer(self):
        self.buffer, self.index = self.rng.normal(1, 1, 1000), 0

    def draw_reward(self):
        if self.index == len(self.buffer):
            self.refill_buffer()
        self.index += 1
        return self.buffer[self.index - 1]


class EagerBufferEnv(IndexedBufferEnv):
    """It refills right after the last read, so that the buffer is never empty."""

    def draw_reward(self):
        reward, self.index = self.buffer[self.index], self.index + 1
        if self.index == len(self.buffer):
            self.refill_buffer()
        return reward


class TwoBuffersEnv(BanditEnv):
    def initialise_state(self):
        self.sources = SimpleNamespace(rng=np.random.default_rng(1)), SimpleNamespace(rng=np.random.default_rng(2))
        for source in self.sources:
            source.buffer, source.index = source.rng.random(64), 0

    def draw_reward(self):
        for source in self.sources:
            source.index += 1
            if source.index == len(source.buffer):
                source.buffer, source.index = source.rng.random(64), 0
        return sum(source.buffer[source.index] for source in self.sources)


class PoppedBufferEnv(BanditEnv):
    buffer = ()

    def draw_reward(self):
        self.buffer = self.buffer or self.np_random.normal(1, 1, 500).tolist()
        return self.buffer.pop()


class IteratorBufferEnv(BanditEnv):
    draws = iter(())

    def draw_reward(self):
        if (reward := next(self.draws, None)) is None:
            self.draws = iter(np.random.normal(1, 1, 300))
            return next(self.draws)
        return reward


class DeckEnv(BanditEnv):
    def initialise_state(self):
        self.deck = np.linspace(0, 2, 52).tolist()

    def start_episode(self):
        self.np_random.shuffle(self.deck)

    def draw_reward(self):
        return self.deck[0]


class LateShuffleEnv(BanditEnv):
    """It shuffles after it deals."""

    def initialise_state(self):
        self.deck = np.linspace(0, 2, 52)

    def draw_reward(self):
        reward = self.deck[0]
        self.np_random.shuffle(self.deck)
        return reward


class ShoeEnv(LateShuffleEnv):
    """It deals through the deck, and shuffles at its end."""

    index = 0

    def draw_reward(self):
        if self.index == len(self.deck):
            self.np_random.shuffle(self.deck)
            self.index = 0
        self.index += 1
        return self.deck[self.index - 1]


class GlobalParameterEnv(BanditEnv):
    def initialise_state(self):
        self.reward = np.random.normal(1, 1)

    def draw_reward(self):
        return self.reward


class RareVariantEnv(GlobalParameterEnv):
    def initialise_state(self):
        self.reward = 10 * (random.random() < 0.1)


ISOLATED_ENVS = (
    LazyGeneratorEnv, JaxKeyEnv, RawJaxKeyEnv, IndexedBufferEnv, EagerBufferEnv, PoppedBufferEnv, IteratorBufferEnv,
    TwoBuffersEnv, DeckEnv, LateShuffleEnv, ShoeEnv, GlobalParameterEnv, RareVariantEnv,
)  # fmt: skip


class EntropyParameterEnv(GlobalParameterEnv):
    def initialise_state(self):
        self.reward = np.random.default_rng().normal(1, 1)


class NoisyParameterEnv(EntropyParameterEnv):
    def draw_reward(self):
        return self.reward + SYSTEM_RNG.gauss(0, 0.01)


class SharedSimulatorEnv(BanditEnv):
    reward = 0.0

    def start_episode(self):
        SharedSimulatorEnv.reward = self.np_random.normal(1, 1)

    def draw_reward(self):
        return SharedSimulatorEnv.reward


class EntropyEnv(BanditEnv):
    """Its rewards come from the operating system. It also counts and logs its calls."""

    call_count, probability = 0, 0.2

    def initialise_state(self):
        self.log = []

    def draw_reward(self):
        EntropyEnv.call_count += 1
        self.log.append(time.time())
        return (SYSTEM_RNG.random() < self.probability) / self.probability


class LoggingEnv(BanditEnv):
    """It is well-behaved, with counters, ids, a table and a ring buffer that do not affect its episodes."""

    def initialise_state(self):
        self.episode_count, self.total_reward, self.ids = 0, 0.0, itertools.count()
        self.rewards, self.recent_rewards, self.log = np.linspace(0, 2, 101), np.zeros(16), deque(maxlen=100)

    def start_episode(self):
        self.episode_count, self.episode_id = self.episode_count + 1, next(self.ids)

    def draw_reward(self):
        self.recent_rewards[self.episode_count % 16] = reward = self.np_random.choice(self.rewards)
        self.total_reward += reward
        self.log.append(reward)
        return reward


# No estimate on the envs below would be valid.

SPIKE_REWARDS = tuple(500.0 * (index in (613, 877)) for index in range(1000))
FLAT_PREFIX_REWARDS = (0,) * 500 + (2,) * 500


class CursorEnv(BanditEnv):
    cursor = 0

    def __init__(self, seed=42, rewards=tuple(range(1000)), noise=0.0):
        self.rewards, self.noise = rewards, noise

    def start_episode(self):
        self.cursor += 1

    def draw_reward(self):
        return self.rewards[self.cursor % len(self.rewards)] + self.noise * SYSTEM_RNG.gauss()


class CycleEnv(BanditEnv):
    def __init__(self, seed=42, rewards=FLAT_PREFIX_REWARDS):
        self.rewards = itertools.cycle(rewards)

    def draw_reward(self):
        return next(self.rewards)


class CounterDriftEnv(BanditEnv):
    level = 0.0

    def draw_reward(self):
        self.level += 0.001
        return self.level + SYSTEM_RNG.gauss()
