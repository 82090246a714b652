from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import is_within_tolerance
from operations import PI, Plant
from problems import as_gymnasium

import rpgrad
from rpgrad.analysis.growth import estimate_tail_index

GAMMA = 0.8
UNIFORM_POLICY = rpgrad.TabularPolicy(np.zeros((1, 2)))


class CostEnv(gym.Env):
    """A single-state env whose step cost is `cost_function(self)`."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def __init__(self, cost_function):
        self.cost_function = cost_function

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.rollout_draw = -1, self.np_random.random()
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, -self.cost_function(self), False, False, {"dt": 0.5}


def evaluate_cost_env(cost_function, **keywords):
    return rpgrad.evaluate(
        partial(CostEnv, cost_function), lambda state: 0, **{"gamma": GAMMA, "rollouts": 60} | keywords
    )


@pytest.mark.parametrize(
    "cost_function",
    [
        lambda env: GAMMA**-env.t,  # the boundary of convergence
        lambda env: 1.5**env.t * env.np_random.exponential(),
        lambda env: 1000 + 1.5**env.t,
        lambda env: 1e9 - 1.26**env.t,
        lambda env: env.np_random.normal(1000, 5) + 1.4**env.t,
        lambda env: (env.t % 3 == 0) * 1.4**env.t,
        lambda env: 1 + (env.rollout_draw < 0.1) * 1.5**env.t,
        lambda env: -(2.0**env.t),
        lambda env: 1e20 ** float(env.t),  # Python raises OverflowError
    ],
)
def test_costs_that_grow_faster_than_the_discount_decays_raise_no_value(cost_function):
    with pytest.raises(rpgrad.NoValue, match="may be infinite"):
        evaluate_cost_env(cost_function)


@pytest.mark.parametrize(
    "cost_function",
    [
        lambda env: env.t,
        lambda env: env.t**2,
        lambda env: env.t**6,
        lambda env: 1.1**env.t,
        lambda env: min(2.0**env.t, 1e4),
        lambda env: 100 * (env.t == 12),
    ],
)
def test_slower_growth_gives_the_exact_value(cost_function):
    env = CostEnv(cost_function)
    expected = -sum(GAMMA**env.t * cost_function(env) for env.t in range(400))
    assert is_within_tolerance(evaluate_cost_env(cost_function, rollouts=200), expected)


def test_heavy_tails_and_rare_penalties_are_not_detected_as_divergence():
    for seed in range(25):
        assert evaluate_cost_env(lambda env: env.np_random.pareto(1.1), rollouts=10, seed=seed).high
        assert evaluate_cost_env(lambda env: 1e6 * (env.np_random.random() < 0.01), rollouts=10, seed=seed).steps


def test_the_growth_rate_is_per_unit_of_duration():
    assert is_within_tolerance(evaluate_cost_env(lambda env: 1.05**env.t, duration="dt"), -1 / (1 - 1.05 * GAMMA**0.5))
    with pytest.raises(rpgrad.NoValue, match="units of time"):
        evaluate_cost_env(lambda env: 1.12**env.t, duration="dt")


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
@pytest.mark.parametrize("convert_env", [lambda env: env, as_gymnasium], ids=["compiled", "host"])
@pytest.mark.parametrize("gain", [0.0, -30.0], ids=["grows", "overflows"])
def test_compare_with_an_unstable_closed_loop_raises_no_value(convert_env, gain):
    env = convert_env(rpgrad.LQG([[1.3]], [[1.0]], [[1.0]], [[0.1]]))
    stable_policy = rpgrad.LinearGaussianPolicy([[1.0]])
    for unstable_policy in (rpgrad.LinearGaussianPolicy([[gain]]), lambda state: -gain * state):
        with pytest.raises(rpgrad.NoValue, match="may be infinite"):
            rpgrad.compare(env, stable_policy, unstable_policy, GAMMA, rollouts=30)


def test_an_unstable_integral_gain_raises_no_value():
    assert Plant.compute_exact_value(0.0, 5.0, 0.9) == -np.inf
    with pytest.raises(rpgrad.NoValue, match="may be infinite"):
        rpgrad.evaluate(Plant, rpgrad.Rule(PI, kp=0.0, ki=5.0), 0.9, rollouts=20)


def test_a_nan_without_prior_growth_raises_run_error():
    with pytest.raises(rpgrad.RunError, match=r"reward is not finite.*step 7"):
        evaluate_cost_env(lambda env: np.nan if env.t == 6 else env.t)


def test_train_reports_divergence_in_value_missing():
    run = rpgrad.train(partial(CostEnv, lambda env: 1.3**env.t), GAMMA, steps=100)
    assert run.value is None and "may be infinite" in run.value_missing


def make_growth_env(low_factor, high_factor, cap=np.inf, stop_probability=0.0, reward_weight=1.0):
    """The measure "size" is multiplied by either factor at each step, and the reward is 1000 + that × its weight."""
    parameters = jnp.array([low_factor, high_factor, cap, stop_probability, reward_weight])

    def step(size, action, key):
        low, high, max_size, probability, weight = parameters
        factor_draw, stop_draw = jax.random.uniform(key, (2,))
        next_size = jnp.minimum(size * jnp.where(factor_draw < 0.5, low, high), max_size)
        return next_size, 1000 + weight * size, stop_draw < probability, {"size": size}

    spaces = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    return rpgrad.compiled_env(lambda key: 1.0, step, *spaces, observe=lambda size: 0)


@pytest.mark.parametrize("arguments", [(0.6, 1.7), (0.3, 2.0), (1.4, 1.4, np.inf, 0.1)])
def test_a_mean_that_diverges_while_most_rollouts_do_not_raises_no_value(arguments):
    with pytest.raises(rpgrad.NoValue, match="may be infinite"):
        rpgrad.evaluate(make_growth_env(*arguments), UNIFORM_POLICY, 0.9)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.8, 1.25), 1 / (1 - 0.9 * 1.025)),
        ((1.15, 1.15, np.inf, 0.1), 1000 / (1 - 0.81) + 1 / (1 - 0.81 * 1.15) - 10_000),
        ((2.0, 2.0, 1024.0), sum(0.9**t * min(2.0**t, 1024) for t in range(300))),
    ],
)
def test_noisy_growth_with_a_finite_mean_gives_the_exact_value(arguments, expected):
    assert is_within_tolerance(rpgrad.evaluate(make_growth_env(*arguments), UNIFORM_POLICY, 0.9), 10_000 + expected)


@pytest.mark.parametrize("factors", [(1.12, 1.12), (0.6, 1.7), (1.5, 1.5)], ids=["steady", "noisy", "probe overflows"])
def test_a_divergent_measure_is_withheld_and_the_value_is_kept(factors):
    value = rpgrad.evaluate(make_growth_env(*factors, reward_weight=0.0), UNIFORM_POLICY, 0.9, measures="size")
    measure = value.measures["size"]
    assert is_within_tolerance(value, 10_000)
    assert measure.discounted is None and measure.average is None
    assert "info['size']" in measure.discounted_missing
    assert "may be infinite" in value.measure_rows()[0][1]


class PayoutEnv(CostEnv):
    """Costs `cost_function(self)` once, at a geometric time up to `max_time`. It then terminates, or else costs 0."""

    def __init__(self, cost_function, terminates=True, max_time=np.inf):
        self.cost_function, self.terminates, self.max_time = cost_function, terminates, max_time

    def step(self, action):
        self.t += 1
        stops = self.t == min(np.log(self.rollout_draw) // np.log(0.8), self.max_time)
        return 0, -self.cost_function(self) * stops, stops and self.terminates, False, {}


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda env: 1.5**env.t,),
        (lambda env: 1000 - 1.5**env.t,),
        (lambda env: 1.5**env.t * env.np_random.exponential(),),
        (lambda env: 1.5**env.t, False),
    ],
)
def test_a_final_payout_with_an_infinite_mean_raises_no_value(arguments):
    with pytest.raises(rpgrad.NoValue, match="at the end of an episode"):
        rpgrad.evaluate(partial(PayoutEnv, *arguments), lambda state: 0, 0.9, rollouts=600)


@pytest.mark.parametrize(("factor", "max_time"), [(1.2, 300), (1.5, 15)])
def test_a_final_payout_with_a_finite_mean_gives_the_exact_value(factor, max_time):
    env, ratio = partial(PayoutEnv, lambda env: factor**env.t, max_time=max_time), 0.8 * 0.9 * factor
    expected = -0.2 * (1 - ratio**max_time) / (1 - ratio) - ratio**max_time
    assert is_within_tolerance(rpgrad.evaluate(env, lambda state: 0, 0.9), expected)


def test_only_a_power_law_tail_without_a_mean_has_a_tail_index():
    rng = np.random.default_rng(0)
    assert estimate_tail_index(rng.pareto(0.4, 1000)) == pytest.approx(0.4, abs=0.1)
    for _ in range(50):
        assert estimate_tail_index(rng.pareto(1.5, 1000)) is None
        assert estimate_tail_index(rng.normal(size=1000) + 1e9 * (rng.random(1000) < 0.01)) is None


@pytest.mark.parametrize("estimate", [rpgrad.gradient, rpgrad.certify])
@pytest.mark.parametrize("factors", [(1.12, 1.12), (0.6, 1.7)])
def test_an_infinite_value_has_no_gradient(estimate, factors):
    with pytest.raises(rpgrad.NoValue, match="may be infinite"):
        estimate(make_growth_env(*factors), UNIFORM_POLICY, 0.9)
