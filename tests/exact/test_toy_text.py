"""The validation of a Gymnasium env's table `P` against its `reset` and `step`."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv

from rpgrad.errors import InputError, RunError
from rpgrad.exact.solve import gap, solve

COIN_VALUE = 0.8 / (1 - 0.9 * 0.8)


class CoinEnv(gym.Env):
    """Each step has the reward 1 with probability 0.8, and otherwise terminates."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(1)
    success_probability = 0.8

    def __init__(self):
        self.P = {0: {0: [(0.8, 0, 1, False), (0.2, 1, 0, True)]}, 1: {0: [(1, 1, 0, True)]}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        is_success = self.np_random.random() < self.success_probability
        return int(not is_success), self.sample_reward(is_success), not is_success, False, {}

    def sample_reward(self, is_success):
        return float(is_success)


class NoisyRewardEnv(CoinEnv):
    def sample_reward(self, is_success):
        return is_success * self.np_random.exponential()


class MeanRewardEnv(CoinEnv):
    def __init__(self):
        self.P = {0: {0: [(0.8, 0, 0.8, False), (0.2, 1, 0.8, True)]}, 1: {0: [(1, 1, 0, True)]}}


class AbsorbingStateEnv(CoinEnv):
    def __init__(self):
        self.P = {0: {0: [(0.8, 0, 1, False), (0.2, 1, 0, False)]}, 1: {0: [(1, 1, 0, False)]}}


class TableOnlyEnv(CoinEnv):
    step = gym.Env.step


class GlobalTableEnv(TableOnlyEnv):
    def __init__(self):
        super().__init__()
        self.P[0][0][0] = (0.8, 0, np.random.random(), False)


class CurriculumEnv(CoinEnv):
    """It follows its table for more episodes than the comparison with the table takes."""

    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.episode_count += 1
        return super().reset(seed=seed)

    def sample_reward(self, is_success):
        return float(is_success) * (1 + (self.episode_count > 5000))


class MaskMethodEnv(CoinEnv):
    action_space = gym.spaces.Discrete(2)

    def action_masks(self):
        return self.action_mask(0)

    def action_mask(self, state):
        return np.array([True, False])


@pytest.mark.parametrize(
    "env", [CoinEnv, NoisyRewardEnv, MeanRewardEnv, AbsorbingStateEnv, TableOnlyEnv, MaskMethodEnv]
)
def test_equivalent_descriptions_have_the_same_value(env):
    assert solve(env, 0.9).value == pytest.approx(COIN_VALUE)


class OtherProbabilityEnv(CoinEnv):
    success_probability = 0.72


class BiasedNoisyRewardEnv(CoinEnv):
    def sample_reward(self, is_success):
        return is_success + self.np_random.normal(0.2)


class OtherRewardFrequencyEnv(CoinEnv):
    def __init__(self):
        self.P = {0: {0: [(0.5, 0, 1, False), (0.5, 0, 0, False)]}, 1: {0: [(1, 1, 0, True)]}}

    def step(self, action):
        return 0, float(self.np_random.random() < 0.8), False, False, {}


class GoalBonusEnv(FrozenLakeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 10 * reward, *rest


class OtherStartEnv(FrozenLakeEnv):
    def reset(self, **keywords):
        super().reset(**keywords)
        self.s = 14
        return 14, {}


class RandomTablePerResetEnv(CoinEnv):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.P[1][0] = [(1, 1, self.np_random.random(), True)]
        return 0, {}


INSTANCE_COUNTER = itertools.count()


class StartPerInstanceEnv(TableOnlyEnv):
    def __init__(self):
        super().__init__()
        self.initial_state = next(INSTANCE_COUNTER) % 2

    def reset(self, *, seed=None, options=None):
        return self.initial_state, {}


class TablePerInstanceEnv(FrozenLakeEnv):
    def __init__(self):
        super().__init__(desc=[["SFG"], ["SHG"]][next(INSTANCE_COUNTER) % 2])


class InternalTerminationEnv(TaxiEnv):
    def reset(self, **keywords):
        self.step_count = 0
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.step_count += 1
        return observation, reward, terminated or self.step_count == 200, truncated, info


class DeadEndEnv(AbsorbingStateEnv):
    def reset(self, **keywords):
        return 0, {"action_mask": self.action_mask(0)}

    def action_mask(self, state):
        return np.array([state == 0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (OtherProbabilityEnv, "step from state 0, action 0, led to .* probability"),
        (BiasedNoisyRewardEnv, "mean reward of"),
        (OtherRewardFrequencyEnv, "mean reward of"),
        (GoalBonusEnv, "state 14.* P lists the rewards"),
        (OtherStartEnv, "reset led to the state"),
        (RandomTablePerResetEnv, "P .* differs between resets"),
        (StartPerInstanceEnv, "initial state, which differs"),
        (TablePerInstanceEnv, "P .* differs between instances"),
        (GlobalTableEnv, "P .* differs between instances"),
        (CurriculumEnv, "earlier episodes.*env.episode_count"),
        (InternalTerminationEnv, "led to the state 'terminal'"),
        (DeadEndEnv, "no allowed action .* state 1"),
    ],
)
def test_table_that_does_not_describe_the_env_is_rejected(env, message):
    with pytest.raises(InputError, match=message):
        solve(env, 0.9)


def test_gap_validates_the_table():
    with pytest.raises(InputError, match="does not describe"):
        gap(OtherProbabilityEnv, lambda state: 0, 0.9)


def test_exception_in_step_is_a_run_error():
    class FailingEnv(CoinEnv):
        def step(self, action):
            raise KeyError("solver")

    with pytest.raises(RunError, match=r"FailingEnv raised KeyError\('solver'\)"):
        solve(FailingEnv, 0.9)


@pytest.mark.parametrize("is_factory", [False, True])
def test_one_instance_is_open_at_a_time(is_factory):
    open_counts = [0]

    class LicensedEnv(CoinEnv):
        def __init__(self):
            super().__init__()
            open_counts.append(open_counts[-1] + 1)

        def close(self):
            open_counts.append(open_counts[-1] - 1)

    env = (lambda: LicensedEnv()) if is_factory else LicensedEnv
    assert solve(env, 0.9).value == pytest.approx(COIN_VALUE)
    assert gap(env, lambda state: 0, 0.9).value == pytest.approx(COIN_VALUE)
    assert (max(open_counts), open_counts[-1]) == (1, 0)
