"""Vector envs, `action_masks()`, and the values on which `check` and the samplers must agree."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import UNIFORM_POLICY, are_batches_equal, make_requests, make_toy_env, sample_batch

import rpgrad


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_vector_env_gives_the_rollouts_of_its_single_env(mode):
    vector_env = gym.make_vec("CartPole-v1", 2, vectorization_mode=mode, sutton_barto_reward=True)
    policy, requests = lambda observation: int(observation[2] > 0), make_requests([3, 80])
    expected = sample_batch(partial(gym.make, "CartPole-v1", sutton_barto_reward=True), policy, requests)
    try:
        assert are_batches_equal(sample_batch(vector_env, policy, requests), expected)
        assert not vector_env.closed
    finally:
        vector_env.close()


class AlternatingMaskEnv(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_index = 0
        return 0, {}

    def step(self, action):
        assert self.action_masks()[action]
        self.step_index += 1
        return 0, float(action), False, False, {}

    def action_masks(self):
        return [self.step_index % 2 == action for action in range(2)]


@pytest.mark.parametrize(
    "env",
    [AlternatingMaskEnv, AlternatingMaskEnv(), lambda: gym.wrappers.TimeLimit(gym.Wrapper(AlternatingMaskEnv()), 2)],
    ids=["class", "instance", "wrapped"],
)
def test_action_masks_method_is_applied(env):
    assert sample_batch(env, UNIFORM_POLICY, make_requests([5])).rewards.tolist() == [0, 1] * 3
    assert rpgrad.check(env, steps=10) == []


def test_action_masks_property_is_applied():
    class PropertyMaskEnv(AlternatingMaskEnv):
        action_masks = property(AlternatingMaskEnv.action_masks)

        def step(self, action):
            self.step_index += 1
            return 0, float(action), False, False, {}

    for env in (PropertyMaskEnv, lambda: gym.Wrapper(PropertyMaskEnv())):
        assert sample_batch(env, UNIFORM_POLICY, make_requests([11])).rewards.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("space_shape", "observation"),
    [((3,), np.zeros(1)), ((3,), 0.0), ((3,), np.zeros(4)), ((1,), np.zeros(2)), ((2, 3), np.zeros((3, 2)))],
)
def test_wrong_observation_shape_is_rejected_by_sampler_and_check(space_shape, observation):
    observation_fn = lambda env: observation if env.t == 50 else np.zeros(space_shape)
    env = make_toy_env(lambda env, action: 0.0, observation_fn, gym.spaces.Box(0, 1, space_shape))
    with pytest.raises(rpgrad.InputError, match="shape"):
        sample_batch(env, lambda _: 0, make_requests([60]))
    assert [finding.kind for finding in rpgrad.check(env, steps=60)] == ["space"]


@pytest.mark.parametrize("reward", [[2.0], (2,), np.full((1, 1), 2.0), np.float32(2)])
def test_reward_that_holds_one_number_is_accepted_by_sampler_and_check(reward):
    env = make_toy_env(lambda env, action: reward)
    assert sample_batch(env, UNIFORM_POLICY, make_requests([1])).rewards.tolist() == [2, 2]
    assert rpgrad.check(env, steps=5) == []


@pytest.mark.parametrize("reward", [[1.0, 2.0], None, "2"])
def test_other_reward_is_rejected_by_sampler_and_check(reward):
    env = make_toy_env(lambda env, action: reward)
    with pytest.raises(rpgrad.InputError, match="reward must be one number"):
        sample_batch(env, UNIFORM_POLICY, make_requests([1]))
    assert [finding.kind for finding in rpgrad.check(env, steps=5)] == ["api"]
