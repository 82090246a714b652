"""Runs that were written by released versions load and resume."""

import json
import shutil

import gymnasium as gym
import jax
import numpy as np
import pytest
from stored_runs import FIXTURE_DIRECTORY

import rpgrad
from rpgrad.runs import resume as resume_module
from rpgrad.runs.storage.migrations import FORMAT
from rpgrad.training.loop import TrainingState


@pytest.fixture(params=sorted(FIXTURE_DIRECTORY.iterdir()), ids=lambda path: path.name)
def run_directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def read_stored_leaves(checkpoint_path):
    """Return the leaves of a checkpoint's state in their stored order, without using their keys or the migrations."""
    with np.load(checkpoint_path) as archive:
        entries = json.loads(archive["json"].tobytes())["state"].values()
        return [content if tag == "value" else archive[content] for entry in entries for tag, content in entry.items()]


def record_calls(monkeypatch, function_name):
    """Return a list that receives the positional arguments of each call that `resume` makes to `function_name`."""
    calls = []
    function = getattr(resume_module, function_name)

    def record_call(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(resume_module, function_name, record_call)
    return calls


def test_fixture_loads(run_directory):
    run = rpgrad.load(run_directory)
    expected = json.loads((run_directory / "expected.json").read_text())
    np.testing.assert_allclose(run.policy.act_batch(expected["observations"]), expected["actions"], atol=1e-5)
    assert (run.value.mean, len(run.history)) == (expected["value"], run.updates)


def test_migrated_state_equals_stored_values(run_directory, monkeypatch):
    """The migrations keep the order of the leaves, so a key that is mapped to the wrong field fails this test."""
    added_leaves = jax.tree.leaves(TrainingState(None)[3:], is_leaf=lambda leaf: leaf is None)  # new since format 1
    expected_leaves = [*read_stored_leaves(run_directory / "checkpoint.npz"), *added_leaves]
    _, expected_is_untrained, expected_step_count = read_stored_leaves(run_directory / "start.npz")
    learner_calls = record_calls(monkeypatch, "create_learner")
    loop_calls = record_calls(monkeypatch, "run_training_loop")
    rpgrad.resume(run_directory, score=False)

    ((_, _, initial_policy),) = learner_calls
    assert (initial_policy.is_untrained, initial_policy.step_count) == (expected_is_untrained, expected_step_count)
    ((_, _, state, *_),) = loop_calls
    paths_and_leaves = jax.tree.leaves_with_path(state, is_leaf=lambda leaf: leaf is None)
    for (path, leaf), expected_leaf in zip(paths_and_leaves, expected_leaves, strict=True):
        np.testing.assert_array_equal(leaf, expected_leaf, err_msg=jax.tree_util.keystr(path), strict=True)


def test_fixture_resumes_from_latest_checkpoint(run_directory):
    stored_run = rpgrad.load(run_directory)
    # The second call reads a checkpoint.npz of the current format together with the fixture's start.npz.
    for update_count in (1, 2):
        run = rpgrad.resume(run_directory, steps=10 * stored_run.steps, score=False, callback=lambda run: True)
        assert run.updates == len(run.history) == stored_run.updates + update_count
    assert run.history[: stored_run.updates] == stored_run.history
    assert run.policy.parameters.tolist() != stored_run.policy.parameters.tolist()
    assert rpgrad.load(run_directory).policy.parameters.tolist() == run.policy.parameters.tolist()
    assert json.loads((run_directory / "run.json").read_text())["format"] == FORMAT


def test_fixture_resumes_from_initial_checkpoint_alone(run_directory):
    for name in ("checkpoint.npz", "metrics.jsonl"):
        (run_directory / name).unlink()
    initial_run = rpgrad.load(run_directory)
    assert initial_run.updates == 0
    run = rpgrad.resume(run_directory, score=False, callback=lambda run: run.updates == 2)
    assert [metrics["update"] for metrics in run.history] == [1, 2]
    assert run.policy.parameters.tolist() != initial_run.policy.parameters.tolist()
    assert rpgrad.load(run_directory).policy.parameters.tolist() == run.policy.parameters.tolist()


class Choice(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), False, False, {}


class MaskedChoice(Choice):
    def action_masks(self):
        return np.array([True, False])


def test_format_1_run_resumes_without_the_action_masks_that_it_never_used(tmp_path, caplog):
    rpgrad.train(Choice, gamma=0.5, steps=500, out=tmp_path / "run")
    with pytest.raises(rpgrad.Error, match="other spaces"):
        rpgrad.resume(tmp_path / "run", steps=1000, env=MaskedChoice)
    manifest_path = tmp_path / "run" / "run.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format": 1, "fingerprint": None}))
    for steps in (1000, 1500):
        run = rpgrad.resume(tmp_path / "run", steps=steps, env=MaskedChoice)
        assert run.steps >= steps
        assert run.value.mean == pytest.approx(2, rel=0.01)
    assert "continues without it" in caplog.text
