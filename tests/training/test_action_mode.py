"""A trained policy acts, is evaluated and is stored in one action mode and under one objective."""

import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Discrete
from stored_runs import FIXTURE_DIRECTORY

import rpgrad

GAMMA = 0.95


def step_corridor(state, action, key):
    state = jnp.maximum(state + jnp.where((action == 1) != (state == 1), 1, -1), 0)
    return state, -1.0, state == 3


# The three states share one observation, and the middle one reverses the actions, so a deterministic policy never ends.
CORRIDOR = rpgrad.compiled_env(lambda key: 0, step_corridor, Discrete(1), Discrete(2), observe=lambda state: 0)
BANDIT = rpgrad.TabularMDP(np.ones((1, 2, 1)), np.array([[0.0, 1.0]]))


def compute_corridor_value(policy):
    right = policy.probabilities([0])[0, 1]
    transitions = np.array([[1 - right, right, 0], [right, 0, 1 - right], [0, 1 - right, 0]])
    return np.linalg.solve(np.eye(3) - GAMMA * transitions, -np.ones(3))[0]


@pytest.fixture(scope="module")
def corridor_run(tmp_path_factory):
    return rpgrad.train(CORRIDOR, GAMMA, 6000, out=tmp_path_factory.mktemp("corridor") / "run")


@pytest.fixture(scope="module")
def bandit_run():
    return rpgrad.train(BANDIT, 0.8, 1500)


def test_sampling_is_selected_only_where_it_is_better(corridor_run, bandit_run):
    assert (corridor_run.to_json()["actions"], bandit_run.to_json()["actions"]) == ("sampled", "deterministic")
    expected = compute_corridor_value(corridor_run.policy)
    for estimate in (corridor_run.value, rpgrad.evaluate(CORRIDOR, corridor_run.policy)):
        assert abs(estimate.mean - expected) < 4.5 * estimate.stderr < abs(estimate.mean + 1 / (1 - GAMMA))
    assert rpgrad.evaluate(CORRIDOR, corridor_run.policy, deterministic=True).mean == pytest.approx(-20, rel=1e-4)


def test_policy_is_deterministic_without_selection():
    policies = []
    run = rpgrad.train(CORRIDOR, GAMMA, 1000, score=False, callback=lambda run: policies.append(run.policy))
    assert {(policy.deterministic, policy.objective.gamma) for policy in (*policies, run.policy)} == {(True, GAMMA)}


def test_every_way_to_act_samples(corridor_run, tmp_path):
    policy, count = corridor_run.policy, 300
    actor = policy.create_actor(rng=0)
    rpgrad.export(corridor_run.folder, onnx=tmp_path / "policy.onnx")
    inputs = {"observation": np.zeros(count, int), "noise": np.random.default_rng(1).random((count, 2), np.float32)}
    for actions in (
        [policy.act(0, rng=seed) for seed in range(count)],
        policy.act_batch([0] * count, rng=0),
        [actor(0) for _ in range(count)],
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0],
    ):
        assert abs(np.mean(actions) - policy.probabilities([0])[0, 1]) < 4.5 * 0.5 / count**0.5
    assert {int(policy.act(0)) for _ in range(100)} == {0, 1}
    assert len({int(policy.act(0, deterministic=True)) for _ in range(100)}) == 1


def test_mode_and_objective_survive_copying(corridor_run):
    policy = corridor_run.policy
    for copy in (
        pickle.loads(pickle.dumps(policy)),
        rpgrad.load(corridor_run.folder).policy,
        policy.on(replace(policy.spaces, masked=True)),
    ):
        assert (copy.deterministic, copy.objective.gamma) == (False, GAMMA)
    run = rpgrad.load(FIXTURE_DIRECTORY / "format-1")
    assert (run.policy.deterministic, run.policy.objective.gamma) == (True, 0.9)


def test_compare_runs_each_policy_in_its_own_mode(corridor_run):
    policy = corridor_run.policy
    difference = rpgrad.compare(CORRIDOR, policy, replace(policy, deterministic=True))
    assert abs(difference.mean - compute_corridor_value(policy) - 20) < 4.5 * difference.stderr < 2
    for other in (policy.act, policy.create_actor(), policy.module):
        assert rpgrad.compare(CORRIDOR, policy, other, rollouts=20).mean == 0


def test_calls_default_to_the_training_discount(bandit_run, corridor_run):
    policy = bandit_run.policy
    assert rpgrad.evaluate(BANDIT, policy, rollouts=20).mean == pytest.approx(5)
    assert rpgrad.evaluate(BANDIT, policy, 0.5, rollouts=20).mean == pytest.approx(2)
    assert rpgrad.compare(BANDIT, lambda _: 0, policy, rollouts=20).mean == pytest.approx(-5)
    assert rpgrad.sample(BANDIT, policy).steps == rpgrad.sample(BANDIT, policy.module, 0.8).steps
    assert rpgrad.train(BANDIT, steps=500, start_from=policy, score=False).settings.gamma == 0.8
    with pytest.raises(rpgrad.InputError, match=r"gamma 0\.8 and other with gamma 0\.95"):
        rpgrad.compare(BANDIT, policy, corridor_run.policy)


def test_gain_evaluates_the_initial_policy_in_its_own_mode(corridor_run):
    gain = rpgrad.train(CORRIDOR, steps=6000, start_from=corridor_run.policy).gain
    assert abs(gain.mean) < 4.5 * gain.stderr < 8  # against its deterministic actions the gain would be about 12
