"""The path that keeps large batches on a GPU. Without one, the CPU stands in for it."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import is_within_tolerance
from problems import make_random_mdp

import rpgrad
from rpgrad.analysis.bias_test import create_test_problems
from rpgrad.compilation import programs
from rpgrad.critics.base import create_critic
from rpgrad.estimators import device_gradient
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.scores import sum_weighted_scores_by_block
from rpgrad.exact import lqg
from rpgrad.objectives.discounted import Discounted
from rpgrad.rollouts.device_batch import TracedBatch
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling import accelerator
from rpgrad.sampling.simulator import open_simulator
from rpgrad.updates.base import Update

GAMMA = 0.9
_, (_, ENDING_MDP, ENDING_POLICY, ENDING_GRADIENT, _), _, _, (_, LQG, LQG_POLICY, _, _) = create_test_problems()


@pytest.fixture(autouse=True)
def small_accelerator(monkeypatch):
    """Return the list of the device batches that are sampled. Small buffers make a call span several."""
    device, batches = jax.local_devices()[0], []
    monkeypatch.setattr(programs, "find_accelerator", lambda: device)
    for name, value in {"MAX_STEP_CAPACITY": 2**14, "ROLLOUT_CAPACITY": 2**10, "LIGHT_ENV_COUNT": 256}.items():
        monkeypatch.setattr(accelerator, name, value)
    monkeypatch.setattr(accelerator, "UNROLL", 1)
    monkeypatch.setattr(accelerator, "MIN_STEPS_PER_ENV", 4)
    monkeypatch.setattr(device_gradient, "CHUNK_SIZE", 1000)
    sample = accelerator.AcceleratorSampler._sample
    record_sample = lambda *arguments: batches.append(sample(*arguments)) or batches[-1]
    monkeypatch.setattr(accelerator.AcceleratorSampler, "_sample", record_sample)
    return batches


class GradientRecorder(Update):
    def __init__(self):
        self.gradients = []

    def apply_gradient(self, state, inputs):
        self.gradients.append(inputs.gradient)
        return inputs.agent.parameters, state, {}


def estimate_training_gradient():
    recorder = GradientRecorder()
    settings = {"rollouts": 1500, "update": recorder, "start_from": ENDING_POLICY, "score": False}
    rpgrad.train(ENDING_MDP, GAMMA, callback=lambda run: run.updates == 40, steps=10**9, **settings)
    return rpgrad.Estimate.of(np.array(recorder.gradients))


@pytest.mark.parametrize(
    ("env", "policy", "group_size"), [(ENDING_MDP, ENDING_POLICY, 3), (LQG, LQG_POLICY, 1)], ids=["table", "lqg"]
)
def test_device_computes_what_the_host_does(env, policy, group_size):
    estimator, objective = AllSteps(group_size, power=0.7, flat=1, baseline=0.8), Discounted(GAMMA)
    requests = estimator.plan_rollouts(make_rng(0, "test"), 200, objective)
    with open_simulator(env, rpgrad.Options()) as simulator:
        agent = simulator.prepare_agent(policy)
        expected = simulator.sample(agent, requests)
        (batch,) = simulator.get_accelerator(requests).iter_batches(agent, requests)
    actual = batch.copy_to_host()
    for name in ("lengths", "endings", "last_observations", "observations", "actions", "rewards"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)

    critic = create_critic(agent.spaces.observation, make_rng(0, "critic")).refit(expected, objective, memory=1)
    terms = estimator.compute_terms(actual, objective, critic)
    sums = device_gradient.sum_device_gradient(agent, batch, estimator, objective, critic.get_predictor())
    half_sums = sum_weighted_scores_by_block(agent, actual, terms.credit, np.array([0, 100]))
    np.testing.assert_allclose(sums.half_sums, half_sums, atol=1e-4 * abs(half_sums).max())
    np.testing.assert_allclose(sums.values, terms.values, atol=1e-3)
    assert sums.squared_credit == pytest.approx(terms.credit @ terms.credit, rel=1e-4)


def test_training_gradient_is_unbiased(small_accelerator):
    assert is_within_tolerance(estimate_training_gradient(), ENDING_GRADIENT)
    assert len(small_accelerator) > 80


def test_gradient_without_the_horizon_weights_is_biased(monkeypatch):
    monkeypatch.setattr(TracedBatch, "times", property(lambda batch: 0 * batch.step_numbers))
    programs._compile_once.cache_clear()
    try:
        assert not is_within_tolerance(estimate_training_gradient(), ENDING_GRADIENT)
    finally:
        programs._compile_once.cache_clear()


def test_value_is_unbiased_and_pairs_with_a_callable(small_accelerator):
    value = rpgrad.evaluate(LQG, LQG_POLICY, GAMMA, rollouts=4000)
    assert is_within_tolerance(value, lqg.value(LQG, LQG_POLICY, GAMMA))
    assert not is_within_tolerance(value, lqg.value(LQG, LQG_POLICY, 0.88))
    assert value.steps == sum(batch.steps for batch in small_accelerator)
    mdp, logits = make_random_mdp(0), np.tile([50.0, 0, 0], (7, 1))
    assert abs(rpgrad.compare(mdp, rpgrad.TabularPolicy(logits), lambda _: 0, GAMMA, rollouts=100).high) < 1e-6


@pytest.mark.parametrize(
    ("next_state", "reward", "message"),
    [
        (lambda state: state + 1, lambda state: jnp.where(state == 6, jnp.nan, 1.0), r"reward is not finite.*step 7"),
        (lambda state: state + 1000, lambda state: 1.0, r"outside its space"),
    ],
    ids=["reward", "observation"],
)
def test_invalid_step_raises_the_error_of_the_host(next_state, reward, message, small_accelerator):
    step = lambda state, action, key: (next_state(state), reward(state), False)
    env = rpgrad.compiled_env(lambda key: 0, step, gym.spaces.Discrete(500), gym.spaces.Discrete(2))
    with pytest.raises(rpgrad.RunError, match=message):
        rpgrad.evaluate(env, rpgrad.TabularPolicy(np.zeros((500, 2))), GAMMA, rollouts=100)


def test_update_reads_three_small_results_for_each_device_batch_and_compiles_once(small_accelerator, monkeypatch):
    train = lambda gamma: rpgrad.train(
        "rpgrad/Pendulum", gamma, 100_000, rollouts=400, estimator=AllSteps(2), score=False
    )
    run, program_count = train(0.9), programs.compilation_stats.program_count
    assert run.steps > sum(batch.steps for batch in small_accelerator) > 0.85 * run.steps
    transferred_sizes, device_get = [], jax.device_get

    def record_device_get(tree):
        transferred_sizes.append(sum(leaf.size for leaf in jax.tree.leaves(tree)))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", record_device_get)
    small_accelerator.clear()
    train(0.85)
    assert programs.compilation_stats.program_count == program_count
    # The lengths, the extremes and, after the first update, the gradient.
    assert len(transferred_sizes) == 3 * len(small_accelerator) - 1
    assert max(transferred_sizes) < accelerator.MAX_STEP_CAPACITY / 4


def test_resume_gives_the_same_bits(tmp_path):
    settings = {"gamma": 0.9, "rollouts": 400, "score": False}
    expected = rpgrad.train("rpgrad/Pendulum", steps=60_000, **settings)
    rpgrad.train("rpgrad/Pendulum", steps=30_000, out=tmp_path, **settings)
    np.testing.assert_array_equal(rpgrad.resume(tmp_path, 60_000).policy.parameters, expected.policy.parameters)


def test_small_requests_and_other_estimators_stay_on_the_host(small_accelerator):
    rpgrad.evaluate(LQG, LQG_POLICY, GAMMA, rollouts=20)
    rpgrad.evaluate(LQG, LQG_POLICY, 0.1, rollouts=100)
    rpgrad.train(LQG, GAMMA, 1000, rollouts=400, estimator="rpg", score=False)
    assert not small_accelerator
