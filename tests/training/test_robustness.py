"""With default settings, `train` improves the policy for any space, scale and kind of episode end."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces as gs
from toy_envs import REAL_LINE, TWO_OPTIONS, make_ending_step, make_toy_env

import rpgrad


@pytest.mark.parametrize(("cost", "is_action_1_optimal"), [(1.5, True), (2.5, False)])
def test_training_follows_the_discounted_gradient(cost, is_action_1_optimal):
    """Two aliased states alternate. At γ = 0.5, action 1 is optimal if `cost` < 2; without γ^t, only if `cost` < 1."""
    env = make_toy_env(lambda env, action: (2 * action - 1) * (1 if env.t % 2 else -cost))
    assert rpgrad.train(env, 0.5, 20_000, score=False).policy.probabilities([0])[0, int(is_action_1_optimal)] > 0.8


@pytest.mark.parametrize(("truncation", "expected_action"), [("continue", 1), ("end", 0)])
def test_truncation_setting_decides_whether_rewards_beyond_the_time_limit_count(truncation, expected_action):
    def step(env, action):
        env.terminated = env.t == 20 or (env.t == 1 and action == 0)
        return 10.0 if env.t == 20 else float(env.terminated)

    env = make_toy_env(step, lambda env: min(env.t, 1), TWO_OPTIONS, limit=10)
    assert rpgrad.train(env, 0.99, 3_000, truncation=truncation, score=False).policy.act(0) == expected_action


def test_self_truncating_env_trains_but_has_no_value_estimate():
    def step(env, action):
        return action * make_ending_step(10, "truncated")(env, action)

    run = rpgrad.train(make_toy_env(step), 0.9, 5_000)
    assert (run.policy.act(0), run.value, run.episode_return.mean) == (1, None, 10)
    assert 'truncation="end"' in run.value_missing
    assert run.lost_weight == pytest.approx(0.9**10, abs=0.1)


@pytest.mark.parametrize(
    ("reward", "settings"),
    [(1.0, {"rollouts": 1}), (0.0, {}), (1.0, {"rollouts": 1, "estimator": "rpg"}), (1.0, {"update": "adam"})],
)
@pytest.mark.parametrize("feature", [0.0, 5000.0])
def test_constant_inputs_and_single_rollout_batches_give_no_nan(reward, settings, feature):
    env = make_toy_env(lambda env, action: reward, lambda env: np.array([feature]), REAL_LINE)
    run = rpgrad.train(env, 0.5, 200 if settings else 3_000, policy="linear", **settings)
    assert np.isfinite([value for metrics in run.history for value in metrics.values()]).all()
    assert np.isfinite(run.policy.probabilities([[feature], [feature + 1]])).all()
    assert run.value.mean == pytest.approx(2 * reward)


def test_composite_actions_stay_in_their_space_and_are_learnt():
    action_space = gs.Dict(
        odd=gs.Box(np.float32([-np.inf, 0, 2]), np.float32([np.inf, np.inf, 2])),
        picks=gs.Tuple([gs.Discrete(3, start=-1), gs.Discrete(1, start=2), gs.MultiBinary(1)]),
        grid=gs.MultiDiscrete([[13, 13], [9, 8]]),
        count=gs.Box(0, 3, (), np.int64),
    )
    observation_space = gs.Dict(b=gs.Discrete(2, start=5), a=gs.Box(0, 255, (2, 2), np.uint8))

    def step(env, action):
        assert action in action_space
        env.terminated = True
        return float(action["picks"][0] == -1) + float(action["count"] == 3)

    observation = {"b": 6, "a": np.eye(2, dtype=np.uint8)}
    greedy_action = rpgrad.train(
        make_toy_env(step, lambda env: observation, observation_space, action_space), 0.5, 3_000
    ).policy.act(observation)
    assert greedy_action in action_space
    assert (greedy_action["picks"][:2], greedy_action["count"]) == ((-1, 2), 3)


def test_blackjack_learns_to_stick_on_twenty_and_draw_on_eight():
    policy = rpgrad.train("Blackjack-v1", 0.99, 8_000, score=False).policy
    assert [policy.act((total, 7, 0)) for total in (20, 8)] == [0, 1]


@pytest.mark.parametrize("distribution", ["gaussian", "truncated"])
def test_an_action_far_from_zero_is_learnt(distribution):
    env = make_toy_env(lambda env, action: -((action - 27) ** 2), actions=gs.Box(10, 30, (1,)))
    run = rpgrad.train(env, 0.5, 20_000, policy="linear", distribution=distribution, score=False)
    assert run.policy.act(0) == pytest.approx([27], abs=0.5)


def make_threshold_env(centre, half_range, reward_scale=1.0, dtype=np.float64):
    """Return an env that gives `reward_scale` if the action indicates whether the observation exceeds `centre`."""
    observe = lambda env: np.array([centre + half_range * (2 * env.uniform_sample - 1)], dtype)
    return make_toy_env(
        lambda env, action: reward_scale * (action == (env.uniform_sample > 0.5)),
        observe,
        gym.spaces.Box(-np.inf, np.inf, (1,), dtype),
    )


@pytest.mark.parametrize(
    ("centre", "half_range", "reward_scale"),
    [(1000, 0.01, 1), (1e6, 1, 1), (0, 1e-12, 1e-12), (0, 1e12, 1e12), (1e9, 1e4, 1e30)],
)
def test_training_handles_extreme_observation_and_reward_scales(centre, half_range, reward_scale):
    policy = rpgrad.train(
        make_threshold_env(centre, half_range, reward_scale), 0.5, 4_000, policy="linear", score=False
    ).policy
    assert policy.act_batch([[centre - half_range / 2], [centre + half_range / 2]]).tolist() == [0, 1]


@pytest.mark.parametrize(("centre", "half_range"), [(1e9, 1), (0.5, 1e-9), (-1e6, 0.01), (1000, 1e-4)])
def test_variation_below_float32_precision_is_rejected_unless_the_env_uses_float32(centre, half_range):
    with pytest.raises(rpgrad.InputError, match=r"coordinate 0 of observation stays within.*Subtract"):
        rpgrad.train(make_threshold_env(centre, half_range), 0.5, 1, policy="linear")
    assert (
        rpgrad.train(
            make_threshold_env(centre, half_range, dtype=np.float32), 0.5, 1, policy="linear", score=False
        ).updates
        == 1
    )
