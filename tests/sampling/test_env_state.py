"""Envs with state or randomness outside `reset(seed=...)` are sampled correctly or rejected."""

import itertools
import logging
import random
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stateful_envs
from checks import is_within_tolerance
from stateful_envs import (
    ACTION_1_POLICY,
    FLAT_PREFIX_REWARDS,
    SPIKE_REWARDS,
    SYSTEM_RNG,
    BanditEnv,
    CursorEnv,
    CycleEnv,
    DeckEnv,
    GeneratorEnv,
    GlobalParameterEnv,
    IndexedBufferEnv,
)
from toy_envs import UNIFORM_POLICY, are_batches_equal, make_requests, sample_batch

import rpgrad
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators import env_state


class ConstructorRngEnv(BanditEnv):
    def __init__(self, make_rng=lambda: np.random.default_rng(42)):
        self.model = {"rng": make_rng()}

    def draw_reward(self):
        return 2 * self.model["rng"].random()


def evaluate(env, rollouts=200, **keywords):
    return rpgrad.evaluate(env, ACTION_1_POLICY, gamma=0.9, rollouts=rollouts, **keywords)


MODULE_RNG = np.random.default_rng(7)


@pytest.mark.parametrize(
    "make_rng",
    [lambda: np.random.default_rng(42), lambda: np.random.RandomState(1), lambda: random.Random(1), lambda: MODULE_RNG],
    ids=["generator", "legacy", "python", "shared"],
)
def test_constructor_generator_gives_each_rollout_its_own_reproducible_stream(make_rng):
    env, requests, module_state = (
        partial(ConstructorRngEnv, make_rng),
        make_requests(np.zeros(64)),
        MODULE_RNG.bit_generator.state,
    )
    batch = sample_batch(env, ACTION_1_POLICY, requests)
    assert len(set(batch.rewards)) == 64
    assert sample_batch(env, ACTION_1_POLICY, requests[10:20]).rewards.tolist() == batch.rewards[10:20].tolist()
    assert MODULE_RNG.bit_generator.state == module_state


def test_constructor_generator_that_cannot_be_found_is_rejected(monkeypatch):
    monkeypatch.setattr(env_state, "find_generators", lambda env: {})
    with pytest.raises(rpgrad.InputError, match=r"earlier episodes.*env\.model\['rng'\]"):
        evaluate(ConstructorRngEnv)


@pytest.mark.parametrize("env", stateful_envs.ISOLATED_ENVS)
def test_leftover_randomness_is_redrawn_from_the_seed_of_each_rollout(env):
    requests = make_requests(np.zeros(60))
    rewards = sample_batch(env, ACTION_1_POLICY, requests).rewards
    assert abs(rewards.mean() - 1) < 4.5 * rewards.std() / np.sqrt(len(rewards))  # frozen state has no variance
    assert sample_batch(env, ACTION_1_POLICY, requests[:49:-1]).rewards.tolist() == rewards[:49:-1].tolist()


def test_isolation_applies_in_workers_and_to_an_env_object():
    expected = evaluate(stateful_envs.ShoeEnv, 40).mean
    assert evaluate(stateful_envs.ShoeEnv, 40, workers=2).mean == expected
    assert is_within_tolerance(evaluate(DeckEnv(), 60), 1)


@pytest.mark.parametrize("env", [stateful_envs.EntropyParameterEnv, stateful_envs.NoisyParameterEnv])
def test_parameter_from_the_operating_system_is_redrawn_for_each_rollout(env, caplog):
    with caplog.at_level(logging.WARNING, "rpgrad"):
        estimate = evaluate(env, 100)
    assert is_within_tolerance(estimate, 1) and estimate.high - estimate.low > 0.2
    assert "constructor draws random numbers" in caplog.text


def test_check_names_the_state_that_is_redrawn():
    (finding,) = rpgrad.check(DeckEnv, steps=5)
    assert finding.kind == "seed" and "env.deck" in finding.message


def test_discrete_parameter_from_the_operating_system_is_found_although_two_instances_agree():
    class ThirdInstanceEnv(GlobalParameterEnv):
        def initialise_state(self):
            self.np_random.random()
            self.reward = next(rewards)

    rewards = itertools.cycle([0, 0, 3])
    with open_simulator(ThirdInstanceEnv, rpgrad.Options()) as simulator:
        assert simulator._assessment.isolation.rebuilds_instance


class SelfSeededEnv(GlobalParameterEnv):
    def initialise_state(self):
        np.random.seed(3)
        super().initialise_state()


class RedrawnParameterEnv(GlobalParameterEnv):
    start_episode = GlobalParameterEnv.initialise_state


class ArrivalStreamEnv(BanditEnv):
    def initialise_state(self):
        self.arrivals = (self.np_random.random() < 0.02 for _ in itertools.count())

    def draw_reward(self):
        return next(self.arrivals)


@pytest.mark.parametrize("env", [SelfSeededEnv, RedrawnParameterEnv, ArrivalStreamEnv, stateful_envs.LoggingEnv])
def test_harmless_state_and_constructor_draws_need_no_isolation(env):
    with open_simulator(env, rpgrad.Options()) as simulator:
        assert not simulator._assessment.isolation


SHUFFLED_REWARDS = tuple(np.random.default_rng(0).random(500))


class ClassCursorEnv(CursorEnv):
    def start_episode(self):
        ClassCursorEnv.cursor += 1


class SortedDataEnv(BanditEnv):
    """`step` advances a cursor over rows that are sorted by their reward."""

    def __init__(self):
        self.loader = SimpleNamespace(index=0)

    def draw_reward(self):
        self.loader.index = (self.loader.index + 1) % len(FLAT_PREFIX_REWARDS)
        return FLAT_PREFIX_REWARDS[self.loader.index]


class IteratorEnv(BanditEnv):
    rewards = itertools.count()

    def draw_reward(self):
        return next(self.rewards)


class PoppedDataEnv(BanditEnv):
    def initialise_state(self):
        self.rows = [{"day": day, "reward": reward} for day, reward in enumerate(SPIKE_REWARDS)]

    def draw_reward(self):
        return self.rows.pop()["reward"]


class StridedDataEnv(CursorEnv):
    """Each episode reads the first hour of the next day."""

    hourly_rewards = np.repeat(SPIKE_REWARDS, 24)

    def draw_reward(self):
        return self.hourly_rewards[24 * (self.cursor % 1000)]


class RotatedDataEnv(DeckEnv):
    def start_episode(self):
        self.deck.append(self.deck.pop(0))


class RandomWalkEnv(GeneratorEnv):
    level = 0.0

    def draw_reward(self):
        self.level += self.rng.normal()
        return self.level


class LeftoverQueueEnv(BanditEnv):
    def initialise_state(self):
        self.queue = []

    def draw_reward(self):
        self.queue += self.np_random.random(8).tolist()
        return len(self.queue)


class SeasonalBufferEnv(IndexedBufferEnv):
    """Starting each rollout at a refill would sample only the first season."""

    def refill_buffer(self):
        super().refill_buffer()
        self.buffer += np.sin(np.linspace(0, 2 * np.pi, len(self.buffer)))


class NoisyDataEnv(IndexedBufferEnv):
    """One index runs over data and over a buffer of noise."""

    prices = np.linspace(0, 2, 1000)

    def draw_reward(self):
        return super().draw_reward() * self.prices[self.index - 1]


class NumberedInstanceEnv(GlobalParameterEnv):
    instance_numbers = itertools.count()

    def initialise_state(self):
        self.reward = next(self.instance_numbers)


class ConfigEnv(GlobalParameterEnv):
    def __init__(self, config):
        self.reward = config.pop("reward", 1.0)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: CursorEnv, r"earlier episodes \(reset leaves different values in env.cursor\)"),
        (lambda: CursorEnv(rewards=SHUFFLED_REWARDS), "env.cursor"),
        (lambda: partial(CursorEnv, noise=0.3), "env.cursor"),
        (lambda: partial(ClassCursorEnv, rewards=SHUFFLED_REWARDS), "ClassCursorEnv.cursor"),
        (lambda: partial(CursorEnv, rewards=FLAT_PREFIX_REWARDS), "env.cursor"),
        (lambda: SortedDataEnv, "env.loader.index"),
        (lambda: IteratorEnv, "earlier episodes"),
        (lambda: partial(CursorEnv, rewards=SPIKE_REWARDS), "env.cursor"),
        (lambda: StridedDataEnv, "env.cursor"),
        (lambda: partial(CursorEnv, rewards=dict(enumerate(SPIKE_REWARDS))), "env.cursor"),
        (lambda: CycleEnv, "env.rewards"),
        (lambda: partial(CycleEnv, rewards=SPIKE_REWARDS), "env.rewards"),
        (lambda: PoppedDataEnv, "env.rows"),
        (lambda: RotatedDataEnv, "env.deck"),
        (lambda: RandomWalkEnv, "env.level"),
        (lambda: LeftoverQueueEnv, "env.queue"),
        (lambda: SeasonalBufferEnv, "env.index"),
        (lambda: NoisyDataEnv, "env.index"),
        (lambda: stateful_envs.CounterDriftEnv, "env.level"),
        (lambda: NumberedInstanceEnv, "fresh copy.*constructor"),
        (lambda: lambda: gym.wrappers.NormalizeReward(ConfigEnv({})), "NormalizeReward"),
    ],
)
def test_dependent_episodes_are_rejected_at_once_and_reported_by_check(make_env, message):
    with pytest.raises(rpgrad.InputError, match=message), open_simulator(make_env(), rpgrad.Options()):
        pass
    assert [finding.kind for finding in rpgrad.check(make_env(), steps=5)] == ["seed"]


def test_episode_counter_is_accepted_and_stays_correct():
    class LoggingEnv(CursorEnv):
        def start_episode(self):
            super().start_episode()
            log.append(None)

    log, env = [], LoggingEnv(rewards=(3,))
    assert evaluate(env).mean == pytest.approx(3)
    assert env.cursor == len(log)


def test_data_with_two_references_is_unchanged_by_validation():
    env = CursorEnv(rewards=(3,))
    env.holidays = env.closing_days = np.array(SPIKE_REWARDS)
    assert evaluate(env, 20).mean == pytest.approx(3)
    assert env.holidays.tolist() == list(SPIKE_REWARDS)


def test_vector_env_of_different_problems_is_rejected():
    env = gym.vector.SyncVectorEnv([lambda reward=reward: ConfigEnv({"reward": reward}) for reward in (1, 1, 1, 2)])
    with pytest.raises(rpgrad.InputError, match="not the same problem"):
        evaluate(env)


def test_vector_env_of_existing_instances_is_compared_and_not_closed():
    def make_vector_env(*rewards):
        envs = [ConfigEnv({"reward": reward}) for reward in rewards]
        for env in envs:
            env.close = partial(closed_envs.append, env)
        return gym.vector.SyncVectorEnv([lambda env=env: env for env in envs])

    closed_envs = []
    vector_envs = [make_vector_env(3, 3), make_vector_env(3, 4)]
    assert evaluate(vector_envs[0]).mean == pytest.approx(3)
    with pytest.raises(rpgrad.InputError, match="not the same problem"):
        evaluate(vector_envs[1])
    assert not closed_envs


def test_each_instance_gets_its_own_env_args():
    env_args = {"config": {"reward": 5.0}}
    assert evaluate(ConfigEnv, env_args=env_args).mean == pytest.approx(5)
    assert env_args == {"config": {"reward": 5.0}}


class Config:
    price = 5.0


class DiscountedPriceEnv(BanditEnv):
    def __init__(self, config):
        config.price *= 0.8
        self.config = config

    def draw_reward(self):
        return self.config.price


@pytest.mark.parametrize("is_bound", [False, True], ids=["env_args", "closure"])
def test_config_object_that_the_constructor_modifies_is_restored(is_bound):
    config = Config()
    env, env_args = (lambda: DiscountedPriceEnv(config), {}) if is_bound else (DiscountedPriceEnv, {"config": config})
    assert evaluate(env, 20, env_args=env_args).mean == pytest.approx(4)
    assert config.price == 5


def test_dict_that_a_factory_consumes_is_restored():
    config = {"reward": 5.0}
    assert evaluate(lambda: ConfigEnv(config), 20).mean == pytest.approx(5)


class SharedStockEnv(BanditEnv):
    """All instances sell from one stock of 10."""

    stock = 0

    def start_episode(self):
        SharedStockEnv.stock = 10

    def step(self, action):
        sold = min(int(action), SharedStockEnv.stock)
        SharedStockEnv.stock -= sold
        return 0, float(sold), False, False, {}


class FileStockEnv(BanditEnv):
    """The stock is in a file, which all processes share."""

    def __init__(self, path):
        self.path = path

    def start_episode(self):
        self.path.write_text("3")

    def step(self, action):
        stock = int(self.path.read_text() or 0)
        self.path.write_text(str(max(stock - 1, 0)))
        return 0, float(stock > 0), stock <= 1, False, {}


def test_state_shared_between_instances_gives_the_exact_value():
    assert evaluate(SharedStockEnv, rollouts=30).mean == pytest.approx((1 - 0.9**10) / 0.1)


@pytest.mark.parametrize("workers", [1, 2])
def test_simulator_shared_between_processes_gives_the_exact_value(tmp_path, workers):
    estimate = evaluate(FileStockEnv, 40, env_args={"path": tmp_path / "stock"}, workers=workers)
    assert estimate.mean == pytest.approx(2.71)


class CurriculumEnv(BanditEnv):
    """The reward doubles after `threshold` episodes, counted for each instance or for the class."""

    episode_count = 0

    def __init__(self, threshold, is_shared):
        self.threshold, self.counter = threshold, CurriculumEnv if is_shared else self

    def start_episode(self):
        self.counter.episode_count += 1

    def draw_reward(self):
        return 1.0 + (self.episode_count > self.threshold)


@pytest.mark.parametrize(("threshold", "is_shared"), [(40, False), (300, True)])
def test_state_that_builds_up_over_many_episodes_is_rejected(threshold, is_shared, monkeypatch):
    monkeypatch.setattr(CurriculumEnv, "episode_count", 0)
    with pytest.raises(rpgrad.InputError, match="earlier episodes"):
        evaluate(partial(CurriculumEnv, threshold, is_shared), rollouts=1000)


class RareActionCursorEnv(CursorEnv):
    """The cursor matters only for an action that random play does not find."""

    action_space = gym.spaces.Discrete(10_000)

    def step(self, action):
        return super().step(action == 1234)


def test_state_that_only_the_policy_exposes_is_rejected():
    with pytest.raises(rpgrad.InputError, match=r"env\.cursor"):
        rpgrad.evaluate(RareActionCursorEnv, lambda _: 1234, gamma=0.9)


@pytest.mark.parametrize("probability", [0.5, 0.05])
def test_independent_entropy_is_accepted(probability, monkeypatch):
    monkeypatch.setattr(stateful_envs.EntropyEnv, "probability", probability)
    assert is_within_tolerance(evaluate(stateful_envs.EntropyEnv, rollouts=2000), 1)


def test_drift_that_no_variable_shows_is_rejected_during_sampling():
    class LogLengthEnv(stateful_envs.EntropyEnv):
        def draw_reward(self):
            self.log.append(None)
            return len(self.log) / 1000 + SYSTEM_RNG.gauss()

    with pytest.raises(rpgrad.InputError, match="drift from one rollout to the next"):
        evaluate(LogLengthEnv, rollouts=1500)


def test_ordinary_env_keeps_interleaving_and_validation_stays_within_five_percent():
    class CountingEnv(gym.Wrapper):
        step_count = 0

        def __init__(self):
            super().__init__(gym.make("CartPole-v1"))

        def step(self, action):
            CountingEnv.step_count += 1
            return super().step(action)

    with open_simulator(CountingEnv, rpgrad.Settings(steps=1000)) as simulator:
        assert 0 < simulator.step_count == CountingEnv.step_count <= 50
        policy = simulator.prepare_policy(lambda observation: int(observation[2] + observation[3] > 0))
        initial_count, batch = simulator.step_count, simulator.sample(policy, make_requests(np.full(200, 99)))
        assert batch.steps < simulator.step_count - initial_count <= 1.011 * batch.steps
        assert simulator.step_count == CountingEnv.step_count
        assert not simulator._agent_sampler.is_sequential


def test_results_do_not_depend_on_max_envs():
    requests, batches = make_requests(np.zeros(40)), []
    for max_envs in (None, 3, 1):
        with open_simulator(ConstructorRngEnv, rpgrad.Options(max_envs=max_envs)) as simulator:
            batches.append(simulator.sample(simulator.prepare_policy(UNIFORM_POLICY), requests))
    assert are_batches_equal(batches[0], batches[1]) and are_batches_equal(batches[0], batches[2])


@pytest.mark.parametrize("env_id", ["BipedalWalker-v3", "LunarLander-v3", "Hopper-v5", "Taxi-v4"])
def test_gymnasium_envs_are_accepted(env_id):
    with open_simulator(env_id, rpgrad.Options()) as simulator:
        assert simulator.step_count < 500


@pytest.mark.parametrize("rng", [np.random, random, np.random.default_rng(0)], ids=["numpy", "python", "generator"])
def test_compiled_env_that_draws_outside_jax_is_rejected(rng):
    spaces = BanditEnv.observation_space, BanditEnv.action_space
    env = rpgrad.compiled_env(lambda key: 0, lambda state, action, key: (state, rng.random(), True), *spaces)
    with pytest.raises(rpgrad.InputError, match=r"jax\.random"):
        evaluate(env)
