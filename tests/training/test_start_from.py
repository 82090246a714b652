"""Training from a rule or from an existing policy, with `start_from`."""

from functools import partial

import equinox as eqx
import gymnasium as gym
import numpy as np
import pytest
from checks import is_within_tolerance
from operations import PI, Plant, Stock, reorder
from problems import as_gymnasium, make_queue_mdp

import rpgrad
from rpgrad.learners.initial_policy import create_initial_policy
from rpgrad.sampling.simulator import open_simulator

GAMMA = 0.9


def make_base_stock_rule(level):
    return partial(reorder, s=level, S=level)


def imitate_rule(env, rule, **keywords):
    """Return the initial policy of a run on `env` with `start_from=rule`."""
    settings = rpgrad.Settings(gamma=GAMMA, start_from=rule, **keywords)
    with open_simulator(env, settings) as simulator:
        initial = create_initial_policy(simulator, settings, settings.objective, settings.seed)
    assert initial.step_count > 0 and not initial.is_untrained
    return initial.agent


def select_orders(agent, level, deterministic=True):
    rng, level = np.random.default_rng(0), np.array([level], np.float32)
    return np.ravel([agent.act(level, deterministic, rng=rng) for _ in range(1 if deterministic else 50)])


class AffinePolicy(eqx.Module):
    weights: np.ndarray

    def __call__(self, features):
        return rpgrad.Gaussian(self.weights[0] + self.weights[1] * features, self.weights[2:])


@pytest.mark.parametrize(
    "keywords",
    [{}, {"env_args": {"whole": True}}, {"distribution": "truncated"}, {"policy": AffinePolicy(np.zeros(3))}],
    ids=["box", "discrete", "truncated", "custom module"],
)
def test_imitation_matches_the_rule_and_explores_on_its_scale(keywords):
    agent = imitate_rule(Stock, make_base_stock_rule(32), **keywords)
    for level in (5, 12, 18):
        assert select_orders(agent, level) == pytest.approx(32 - level, abs=1)
    assert 0.5 < select_orders(agent, 12, deterministic=False).std() < 4  # the action's range is 3,000


def test_action_at_its_bound_is_imitated_exactly():
    agent = imitate_rule(Stock, partial(reorder, s=14, S=62))
    assert select_orders(agent, 25) == select_orders(agent, 45) == 0 and select_orders(agent, 5) == pytest.approx(
        57, abs=3
    )


def test_a_constant_rule_still_explores():
    assert 0.5 < select_orders(imitate_rule(Stock, lambda level: 20), 0, deterministic=False).std() < 4


@pytest.mark.parametrize("convert_env", [lambda env: env, as_gymnasium], ids=["compiled", "host"])
def test_tabular_imitation_covers_unvisited_states(convert_env):
    agent = imitate_rule(convert_env(make_queue_mdp()), lambda length: min(length, 2))
    assert agent.act_batch(range(30)).tolist() == [0, 1] + [2] * 28
    assert agent.probabilities(range(30)).min() > 0.01


def test_unordered_options_are_imitated_and_keep_positive_probability():
    balance_pole = lambda state: int(state[2] + 0.5 * state[3] > 0)
    agent, states = imitate_rule("rpgrad/CartPole", balance_pole), [[0, 0, 0, 0.2], [0, 0, 0, -0.2]]
    assert agent.act_batch(states).tolist() == [1, 0] and agent.probabilities(states).min() > 0.01


class MaskedTupleEnv(gym.Env):
    """The action is a Box and two categorical coordinates. The observation determines one masked option of each."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Tuple([gym.spaces.Box(0, 1, (1,)), gym.spaces.MultiDiscrete([3, 4])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(self.np_random.integers(2))

    def step(self, action):
        observation, info = self.observe(self.np_random.integers(2))
        return observation, 0.0, False, False, info

    @staticmethod
    def observe(masked_index):
        return np.array([masked_index], np.float32), {
            "action_mask": (np.arange(3) != masked_index, np.arange(4) != 3 - masked_index)
        }


def test_imitation_explores_exactly_the_unmasked_options():
    agent, rng = imitate_rule(MaskedTupleEnv, lambda masked_index: (0.5, [2, 0])), np.random.default_rng(0)
    for masked_index in (0, 1):
        observation, info = MaskedTupleEnv.observe(masked_index)
        sampled_options = np.array(
            [agent.act(observation, False, mask=info["action_mask"], rng=rng)[1] for _ in range(250)]
        )
        assert set(sampled_options[:, 0]) == {0, 1, 2} - {masked_index} and set(sampled_options[:, 1]) == {
            0,
            1,
            2,
            3,
        } - {3 - masked_index}
        assert (sampled_options == [2, 0]).mean(axis=0) == pytest.approx([1 - 0.15 / 2, 1 - 0.15 * 2 / 3], abs=0.07)


def test_gain_is_relative_to_the_stateful_rule():
    run = rpgrad.train(Plant, GAMMA, steps=3000, start_from=rpgrad.Rule(PI, kp=1.0, ki=0.1))
    initial = rpgrad.Estimate(run.value.mean - run.gain.mean, run.value.stderr + run.gain.stderr, None, None)
    assert is_within_tolerance(initial, Plant.compute_exact_value(1.0, 0.1, GAMMA))


def test_training_improves_on_a_suboptimal_rule():
    run = rpgrad.train(Stock, GAMMA, steps=15_000, start_from=make_base_stock_rule(32.5))
    assert run.gain.low > 0


def test_no_gain_is_reported_over_the_optimal_rule(caplog):
    assert max(range(24, 29), key=lambda level: Stock().compute_exact_value(level, level, GAMMA)) == 26
    run = rpgrad.train(Stock, GAMMA, steps=6000, start_from=make_base_stock_rule(26))
    assert run.gain.low <= 0 and "Nothing better was found" in caplog.text


def test_an_agent_is_continued_without_imitation():
    first_run = rpgrad.train(make_queue_mdp(), GAMMA, steps=2000)
    assert first_run.gain is None
    continued_runs = [
        rpgrad.train(make_queue_mdp(), GAMMA, 2000, start_from=policy)
        for policy in (first_run.policy, first_run.policy.act)
    ]
    assert continued_runs[0].gain == continued_runs[1].gain is not None
