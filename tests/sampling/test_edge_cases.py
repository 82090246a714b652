"""Edge cases of sampling for which users of other libraries have reported bugs."""

import itertools
import random

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import is_within_tolerance
from problems import make_random_mdp
from toy_envs import (
    ONE_OPTION,
    REAL_LINE,
    TWO_OPTIONS,
    UNIFORM_POLICY,
    make_ending_step,
    make_requests,
    make_toy_env,
    sample_batch,
)

import rpgrad
from rpgrad.compilation import programs
from rpgrad.rollouts.requests import make_rng

LINEAR_POLICY = rpgrad.LinearGaussianPolicy([[0.0]])
FIVE_STEP_RETURN, TEN_STEP_RETURN = ((1 - 0.99**step_count) / 0.01 for step_count in (5, 10))


def make_counter_env(
    reward_fn=lambda t: 1.0,
    last_step=10**9,
    observation_fn=lambda t: 0,
    observation_space=ONE_OPTION,
    action_space=TWO_OPTIONS,
    **keywords,
):
    """Return a compiled env whose state is its step count."""
    step_fn = lambda t, action, key: (t + 1, reward_fn(t + 1), t + 1 >= last_step)
    return rpgrad.compiled_env(lambda key: 0, step_fn, observation_space, action_space, observation_fn, **keywords)


def estimate_value(env, **options):
    return rpgrad.evaluate(env, UNIFORM_POLICY, 0.99, 20, **options).mean


TIME_LIMITED_ENV_FACTORY = make_toy_env(lambda env, action: 1.0, limit=10)


@pytest.mark.parametrize(
    "env",
    [
        TIME_LIMITED_ENV_FACTORY,
        TIME_LIMITED_ENV_FACTORY(),
        lambda: gym.wrappers.RecordEpisodeStatistics(TIME_LIMITED_ENV_FACTORY()),
        make_counter_env(episode_steps=10),
    ],
    ids=["factory", "instance", "wrapped", "compiled"],
)
def test_time_limit_terminates_only_with_truncation_end(env):
    assert estimate_value(env) == pytest.approx(100)
    assert estimate_value(env, truncation="end") == pytest.approx(TEN_STEP_RETURN)


def test_termination_takes_precedence_over_truncation():
    def set_both_flags(env, action):
        env.terminated = env.truncated = env.t == 5
        return 1.0

    time_limited_env = make_toy_env(make_ending_step(5), limit=5)
    value = estimate_value(make_toy_env(set_both_flags))
    assert value == estimate_value(time_limited_env) == pytest.approx(FIVE_STEP_RETURN)


@pytest.mark.parametrize("analysis_function", [rpgrad.evaluate, rpgrad.gradient, rpgrad.certify])
def test_env_truncation_raises_no_value(analysis_function):
    with pytest.raises(rpgrad.NoValue, match=r'step 5.*truncation="end"'):
        analysis_function(make_toy_env(make_ending_step(5, "truncated")), UNIFORM_POLICY, 0.99, 200)


def test_truncation_end_treats_env_truncation_as_termination():
    env = make_toy_env(make_ending_step(5, "truncated"))
    assert estimate_value(env, truncation="end") == pytest.approx(FIVE_STEP_RETURN)


def test_gradient_includes_discount_factor():
    def run_step(env, action):
        env.terminated = env.t == 2
        return action * (1 if env.t == 1 else -1.5)

    estimate = rpgrad.gradient(make_toy_env(run_step), UNIFORM_POLICY, 0.5, 4_000)
    probability_gradient = np.array([-0.25, 0.25])  # of P(action 1), with respect to the logits
    assert is_within_tolerance(estimate, 0.25 * probability_gradient)
    assert not is_within_tolerance(estimate, -0.5 * probability_gradient)


@pytest.mark.parametrize(
    "env", [make_toy_env(make_ending_step(3)), make_counter_env(last_step=3)], ids=["host", "compiled"]
)
def test_reset_is_not_recorded_as_step(env):
    batch = sample_batch(env, UNIFORM_POLICY, make_requests(np.arange(100) % 5))
    assert batch.lengths.tolist() == [1, 2, 3, 3, 3] * 20
    assert (batch.rewards == 1).all()


@pytest.mark.parametrize(
    "env",
    [
        make_toy_env(lambda env, action: 0.0, lambda env: [env.uniform_sample], REAL_LINE, REAL_LINE),
        rpgrad.compiled_env(
            lambda key: jax.random.uniform(key, (1,)), lambda state, action, key: (state, 0.0), REAL_LINE, REAL_LINE
        ),
    ],
    ids=["host", "compiled"],
)
def test_initial_states_and_noise_are_reproducible_and_distinct(env):
    batch, same_seed_batch, other_seed_batch = (
        sample_batch(env, LINEAR_POLICY, make_requests(np.zeros(100), seed)) for seed in (0, 0, 1)
    )
    for name in ("observations", "actions"):
        assert getattr(batch, name).tolist() == getattr(same_seed_batch, name).tolist()
        assert len(np.unique([getattr(batch, name), getattr(other_seed_batch, name)])) == 200


def test_rng_streams_are_distinct():
    rngs = [make_rng(*arguments) for arguments in itertools.product((0, 1), ("train", "score"), (0, 1))]
    assert len({number for rng in rngs for number in rng.random(50)}) == 400


def inject_at_step_seven(value, default):
    return lambda t: jnp.where(t == 7, value, default)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            make_toy_env(lambda env, action: np.nan if env.t == 7 else 0.0, lambda env: [0], REAL_LINE, REAL_LINE),
            "create_toy_env, the reward",
        ),
        (
            make_toy_env(lambda env, action: 0.0, lambda env: [np.inf if env.t == 7 else 0], REAL_LINE, REAL_LINE),
            "create_toy_env, the observation",
        ),
        (
            make_counter_env(inject_at_step_seven(jnp.nan, 0.0), observation_space=REAL_LINE, action_space=REAL_LINE),
            "FunctionEnv, the reward",
        ),
        (
            make_counter_env(
                observation_fn=inject_at_step_seven(jnp.inf, 0.0), observation_space=REAL_LINE, action_space=REAL_LINE
            ),
            "FunctionEnv, the observation",
        ),
    ],
)
@pytest.mark.parametrize("horizon", [6, 20])
def test_non_finite_value_error_names_field_and_step(env, message, horizon):
    with pytest.raises(rpgrad.RunError, match=f"{message} is not finite.* at step 7 "):
        sample_batch(env, LINEAR_POLICY, make_requests([2, horizon]))


def test_reward_may_be_single_element_array():
    assert estimate_value(make_toy_env(lambda env, action: np.ones(1))) == pytest.approx(100)


def test_taxi_never_receives_masked_action():
    class MaskAssertingWrapper(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    taxi = MaskAssertingWrapper(gym.make("Taxi-v4"))
    run = rpgrad.train(taxi, 0.9, 1_500, score=False)
    for seed in range(20):
        state, info = taxi.reset(seed=seed)
        for deterministic in (True, False):
            assert info["action_mask"][run.policy.act(state, deterministic, info["action_mask"], seed)]


def make_masked_env(mask_fn):
    return make_toy_env(lambda env, action: action, info=lambda env: {"action_mask": mask_fn(env.t)})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_masked_env(lambda t: [t < 3, False]), "allows no action"),
        (make_counter_env(action_mask=lambda t: jnp.array([t < 3, False])), "allows no action at step 3"),
        (make_masked_env(lambda t: [1, 0] if t else None), "from step but not from reset"),
        (make_masked_env(lambda t: None if t else [1, 0]), "at some steps only"),
        (make_masked_env(lambda t: [1, 0, 1]), "3 flags for 2 options"),
    ],
)
def test_invalid_action_mask_is_rejected(env, message):
    with pytest.raises(rpgrad.Error, match=message):
        estimate_value(env)


def test_action_mask_may_be_part_of_observation():
    observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(2))
    env = make_toy_env(
        lambda env, action: float(action == env.t % 2),
        lambda env: {"action_mask": np.eye(2)[1 - env.t % 2]},
        observation_space,
    )
    assert rpgrad.train(env, 0.5, 1, policy="linear").value.mean == pytest.approx(2)


def test_reused_observation_buffer_does_not_change_training():
    shared_buffer = np.zeros(1, np.float32)

    def overwrite_buffer(env):
        shared_buffer[0] = env.uniform_sample + env.t
        return shared_buffer

    step_fn = lambda env, action: env.uniform_sample * action
    parameters, expected_parameters = (
        rpgrad.train(
            make_toy_env(step_fn, observation_fn, REAL_LINE), 0.8, 1_500, policy="linear", score=False
        ).policy.parameters
        for observation_fn in (overwrite_buffer, lambda env: overwrite_buffer(env).copy())
    )
    assert parameters.any()
    assert parameters.tolist() == expected_parameters.tolist()


def test_global_generators_are_seeded_and_restored():
    env = make_toy_env(lambda env, action: random.random() + np.random.random())
    estimates = []
    for seed, global_seed in ((0, 1), (0, 2), (1, 2)):
        random.seed(global_seed)
        np.random.seed(global_seed)
        estimates.append(rpgrad.evaluate(env, UNIFORM_POLICY, 0.5, 200, seed))
        assert random.random() == random.Random(global_seed).random()
        assert np.random.random() == np.random.RandomState(global_seed).random()
    assert estimates[0] == estimates[1] != estimates[2]
    assert is_within_tolerance(estimates[0], 2)


def test_weakly_typed_state_and_varying_horizons_compile_once():
    env = rpgrad.compiled_env(lambda key: 0.0, lambda state, action, key: (state + action[0], 1), REAL_LINE, REAL_LINE)
    initial_program_count = programs.compilation_stats.program_count
    rng = np.random.default_rng(0)
    for rollout_count in range(1, 51):
        horizons = rng.geometric(0.02, rollout_count) - 1
        assert sample_batch(env, LINEAR_POLICY, make_requests(horizons)).lengths.tolist() == (horizons + 1).tolist()
    assert programs.compilation_stats.program_count == initial_program_count + 1


def test_programs_are_reused_across_discounts_seeds_and_sizes():
    def train_and_count_programs(seed, gamma, rollout_count):
        mdp = make_random_mdp(seed)
        policy = rpgrad.train(mdp, gamma, 20 * rollout_count, seed).policy
        rpgrad.gradient(mdp, policy, gamma, rollout_count, seed)
        return programs.compilation_stats.program_count

    assert train_and_count_programs(0, 0.8, 100) == train_and_count_programs(1, 0.95, 700)
