"""The adapters preserve an env's dynamics, and remove its time limit and automatic reset."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpgrad
from rpgrad.errors import InputError
from rpgrad.simulators.resolve import resolve_env
from rpgrad.simulators.validation.contract import check

KEY = jax.random.key(0)


@eqx.filter_jit
def run_rollout(env, action, step_count):
    """Return the observations, rewards and termination flags of `step_count` steps with a constant `action`."""

    def step_env(state, key):
        transition = env.step(state, action, key)
        return transition.state, (env.observe(transition.state), transition.reward, transition.terminated)

    return jax.lax.scan(step_env, env.reset(KEY), jax.random.split(KEY, step_count))[1]


def count_distinct_initial_observations(env):
    observations = jax.jit(jax.vmap(lambda key: env.observe(env.reset(key))))(jax.random.split(KEY, 100))
    return len(np.unique(observations, axis=0))


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


@pytest.fixture
def drift_env():
    """Return a Brax env whose position starts in (0, 1), moves by the action and is terminal above 9."""
    envs = pytest.importorskip("brax.envs")

    class DriftEnv(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return envs.State(None, jax.random.uniform(rng, (1,)), 0.0, 0.0, {"displacement": 0.0})

        def step(self, state, action):
            state.metrics.update(displacement=action[0])
            position = state.obs + action
            return state.replace(obs=position, reward=action[0], done=(position[0] > 9).astype(float))

    return DriftEnv()


@pytest.fixture
def func_env():
    pytest.importorskip("flax")
    from gymnasium.envs.phys2d.pendulum import PendulumFunctional

    return PendulumFunctional()


def test_gymnax_runs_past_its_time_limit_without_a_reset(gymnax):
    env = resolve_env("gymnax/Pendulum-v1", {"max_steps_in_episode": 3, "g": 0.0}).env
    observations, _, terminations = run_rollout(env, jnp.ones(1), 10)
    np.testing.assert_allclose(np.diff(observations[:, 2]), 3 * 0.05, atol=1e-5)
    assert (terminations.any(), env.episode_steps, count_distinct_initial_observations(env)) == (False, 3, 100)


def test_gymnax_ids_and_objects_resolve_with_arguments(gymnax):
    assert resolve_env("gymnax/CartPole-v1").env == resolve_env("gymnax/CartPole-v1").env
    env, params = gymnax.make("Pendulum-v1")
    assert resolve_env(env).env == resolve_env(env).env
    for source in (resolve_env(env, {"max_torque": 5.0}), resolve_env((env, params.replace(max_torque=5.0)))):
        assert source.env.action_space.high == 5
    assert resolve_env("gymnax/Catch-bsuite", {"rows": 4}).env.observation_space.shape == (4, 5)
    assert check("gymnax/CartPole-v1") == []


def test_invalid_gymnax_input_error_names_the_cause(gymnax):
    from gymnax.wrappers.purerl import LogWrapper

    for env, arguments, message in [
        ("gymnax/Cartpole-v0", None, "Did you mean 'gymnax/CartPole-v1'"),
        ("Breakout-MinAtar", None, "Did you mean 'gymnax/Breakout-MinAtar'"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "Did you mean 'gravity'"),
        (LogWrapper(gymnax.make("CartPole-v1")[0]), None, "give the env inside"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_env(env, arguments)


def test_gymnax_limit_reported_as_termination_is_disabled_but_still_scales_the_observation(gymnax):
    from gymnax.environments import environment, spaces

    class LegacyEnv(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            time, limit = state.time + 1, params.max_steps_in_episode
            reward = 1.0 - (state.time >= limit)
            return (
                jnp.array([time / limit]),
                state.replace(time=time),
                reward,
                (time >= limit) | (time == 8),
                {},
            )

        def observation_space(self, params):
            return spaces.Box(0, np.inf, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

    observations, rewards, terminations = run_rollout(resolve_env(LegacyEnv(), {"max_steps_in_episode": 4}).env, 0, 8)
    np.testing.assert_allclose(observations[:, 0], np.arange(1, 9) / 4)
    assert (rewards.tolist(), terminations.tolist()) == ([1] * 8, [False] * 7 + [True])


@pytest.mark.parametrize("time_limit", [1, 3, 1000])
def test_gymnax_own_truncation_ends_an_episode_only_on_request(gymnax, time_limit):
    from gymnax.environments import environment, spaces

    class FiveStepEnv(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            reward, _ = action.values()
            return jnp.zeros(1), state.replace(time=state.time + 1), reward, False, {}

        def is_truncated(self, state, params):
            return state.time >= 5

        def observation_space(self, params):
            return spaces.Box(0, 1, (1,))

        def action_space(self, params):
            return spaces.Dict({"reward": spaces.Discrete(2), "other": spaces.Discrete(2)})

    env, rule = (FiveStepEnv(), environment.EnvParams(time_limit)), lambda observation: {"reward": 1, "other": 0}
    for truncation, expected in [("end", 10 * (1 - 0.9**5)), ("continue", 10)]:
        value = rpgrad.evaluate(env, rule, 0.9, rollouts=20, truncation=truncation)
        assert value.mean == pytest.approx(expected, rel=0.01)


def test_brax_training_wrappers_are_removed(drift_env):
    from brax.envs.wrappers import training

    env = resolve_env(training.wrap(drift_env, episode_length=3)).env
    observations, _, terminations = run_rollout(env, jnp.ones(1), 10)
    np.testing.assert_allclose(np.diff(observations[:, 0]), 1, atol=1e-5)
    assert terminations.tolist() == [False] * 8 + [True] * 2
    assert (env.episode_steps, count_distinct_initial_observations(env)) == (3, 100)
    with pytest.raises(InputError, match="EpisodeWrapper cannot be taken off"):
        resolve_env(training.wrap(drift_env, action_repeat=2))


def test_brax_step_returns_metrics_and_does_not_mutate_its_input(drift_env):
    env = resolve_env(drift_env).env
    state = env.reset(KEY)
    assert env.step(state, np.ones(1), KEY).info == {"displacement": 1}
    assert state.env_state.metrics == {"displacement": 0}


def test_brax_id_resolves_with_dict_observations(drift_env):
    env = resolve_env("brax/fast", {"obs_mode": "dict_state"}).env
    assert env == resolve_env("brax/fast", {"obs_mode": "dict_state"}).env
    assert (env.observation_space["state"].shape, env.episode_steps) == ((2,), 1000)
    with pytest.raises(InputError, match="Did you mean 'brax/hopper'"):
        resolve_env("brax/hoper")


@pytest.mark.filterwarnings("ignore:Brax System")
def test_brax_env_with_physics_loads(drift_env):
    if int(pytest.importorskip("mujoco").__version__.split(".")[0]) > 3:
        pytest.skip("Brax loads its models only with MuJoCo 3, which the brax extra installs")
    env = resolve_env("brax/inverted_pendulum").env
    assert (env.observation_space.shape, env.action_space.shape) == ((4,), (1,))


def test_functional_env_matches_its_functions_and_accepts_arguments(func_env):
    env, action = resolve_env(func_env).env, jnp.ones(1)
    state = func_env.initial(KEY)
    next_state = func_env.transition(state, action, KEY)
    observations, rewards, _ = run_rollout(env, action, 1)
    np.testing.assert_allclose(observations[0], func_env.observation(next_state, KEY), atol=1e-6)
    np.testing.assert_allclose(rewards[0], func_env.reward(state, action, next_state, KEY), atol=1e-5)
    zero_gravity_observations = run_rollout(resolve_env(func_env, {"g": 0.0}).env, action, 5)[0]
    np.testing.assert_allclose(np.diff(zero_gravity_observations[:, 2]), 3 * 0.05, atol=1e-5)
    assert count_distinct_initial_observations(env) == 100


def test_functional_env_without_parameters_passes_the_check(func_env):
    from gymnasium.envs.tabular.cliffwalking import CliffWalkingFunctional

    assert check(CliffWalkingFunctional, steps=30) == []
