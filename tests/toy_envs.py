"""Minimal Gymnasium envs that are defined by functions, and helpers for sampling their rollouts."""

import gymnasium as gym
import numpy as np

import rpgrad
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import open_simulator

ONE_OPTION, TWO_OPTIONS = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
REAL_LINE = gym.spaces.Box(-np.inf, np.inf, (1,))
UNIFORM_POLICY = rpgrad.TabularPolicy([[0.0, 0.0]])


class ToyEnv(gym.Env):
    """`step_fn(env, action)` returns the reward, and may set `env.terminated` or `env.truncated`.

    `t` counts the steps, including the current one. `uniform_sample` is drawn from U(0, 1) at each reset.
    """

    def __init__(self, step_fn, observation_fn, observation_space, action_space, info_fn):
        self.step_fn, self.observation_fn, self.info_fn = step_fn, observation_fn, info_fn
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.uniform_sample, self.terminated, self.truncated = 0, self.np_random.random(), False, False
        return self.observation_fn(self), self.info_fn(self)

    def step(self, action):
        self.t += 1
        reward = self.step_fn(self, action)
        return self.observation_fn(self), reward, self.terminated, self.truncated, self.info_fn(self)


def make_toy_env(
    step_fn,
    observation_fn=lambda env: 0,
    observation_space=ONE_OPTION,
    actions=TWO_OPTIONS,
    info=lambda env: {},
    limit=None,
):
    """Return a factory of `ToyEnv`s with the action space `actions`, and a time limit of `limit` steps if given."""

    def create_toy_env():
        env = ToyEnv(step_fn, observation_fn, observation_space, actions, info)
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    return create_toy_env


def make_ending_step(last_step, flag_name="terminated"):
    """Return a `step_fn` whose reward is 1, and which sets the flag `flag_name` from step `last_step` on."""

    def run_step(env, action):
        setattr(env, flag_name, env.t >= last_step)
        return 1.0

    return run_step


def make_requests(horizons, seed=0):
    return rpgrad.Requests.of(make_rng(seed, "test"), np.asarray(horizons))


def sample_batch(env, policy, requests):
    with open_simulator(env, rpgrad.Options()) as simulator:
        return simulator.sample(simulator.prepare_policy(policy), requests)


def are_batches_equal(first_batch, second_batch):
    field_names = ("lengths", "endings", "last_observations", "observations", "actions", "rewards")
    return all(np.array_equal(getattr(first_batch, name), getattr(second_batch, name)) for name in field_names)
