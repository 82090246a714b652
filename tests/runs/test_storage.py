"""Writing and loading a run directory."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from stored_runs import QUICK_SETTINGS, Drift

import rpgrad
from rpgrad.runs.load import load_problem
from rpgrad.runs.storage import trees, writer

OBSERVATIONS = np.linspace(999.98, 1000.02, 9, dtype=np.float32)[:, None]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "drift"
    return rpgrad.train("stored_runs:Drift", steps=5000, measures=["error"], out=run_directory, **QUICK_SETTINGS)


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return shutil.copytree(trained_run.folder, tmp_path / "run")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_loaded_run_equals_trained_run(trained_run):
    loaded_run = rpgrad.load(trained_run.folder)
    assert loaded_run.value.measures["error"].discounted.mean > 0
    assert loaded_run.value == trained_run.value
    assert loaded_run.settings == trained_run.settings
    assert loaded_run.history == trained_run.history
    assert loaded_run.to_json() == trained_run.to_json()


def test_new_process_loads_policy_without_env_or_pickle(trained_run):
    script = (
        "import sys, rpgrad\n"
        "sys.addaudithook(lambda event, _: event != 'pickle.find_class' or sys.exit('unpickled'))\n"
        f"print(rpgrad.load(sys.argv[1]).policy.act_batch({OBSERVATIONS.tolist()}).tolist())\n"
        "assert 'stored_runs' not in sys.modules"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, trained_run.folder])
    expected_actions = trained_run.policy.act_batch(OBSERVATIONS)
    assert json.loads(stdout) == expected_actions.tolist()
    assert np.ptp(expected_actions) > 1


def test_pandas_reads_metrics_file(trained_run):
    data_frame = pd.read_json(trained_run.folder / "metrics.jsonl", lines=True)
    assert data_frame["update"].tolist() == list(range(1, trained_run.updates + 1))
    assert data_frame["steps"].iloc[-1] == trained_run.steps


def test_non_finite_metric_is_stored_as_null(trained_run, run_copy):
    history = [{"update": 1, "kl": np.float32(0.1), "value": np.inf}]
    with writer.lock_run_directory(run_copy) as run_writer:
        run_writer.record_state(replace(trained_run, updates=1, history=history), None)
        run_writer.save_checkpoint()
    assert json.loads((run_copy / "metrics.jsonl").read_text())["value"] is None
    np.testing.assert_equal(rpgrad.load(run_copy).history, [history[0] | {"value": np.nan}])


def test_slow_metrics_write_does_not_delay_checkpoints(trained_run, run_copy, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    append_metrics = writer.RunWriter._append_metrics

    def append_metrics_slowly(*arguments):
        append_metrics(*arguments)
        clock.now += 1

    monkeypatch.setattr(writer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(writer.RunWriter, "_append_metrics", append_metrics_slowly)
    with writer.lock_run_directory(run_copy) as run_writer:
        for steps in (1, 2):
            clock.now += writer.CHECKPOINT_INTERVAL_SECONDS
            run_writer.record_state(replace(trained_run, steps=steps), None)
            assert rpgrad.load(run_copy).steps == steps


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 99}', "format 99.*Upgrade"), ("{", "run.json"), ("[]", "run.json"), ("[" * 10**5, "run.json")],
    ids=["newer", "truncated", "not an object", "too deep"],
)
@pytest.mark.parametrize("function", [rpgrad.load, rpgrad.resume, rpgrad.report])
def test_invalid_manifest_is_rejected(run_copy, function, text, message):
    (run_copy / "run.json").write_text(text)
    original_files = read_files(run_copy)
    with pytest.raises(rpgrad.InputError, match=message):
        function(run_copy)
    assert read_files(run_copy) == original_files


@pytest.mark.parametrize("function", [rpgrad.load, rpgrad.resume, rpgrad.report])
def test_directory_without_run_is_not_modified(tmp_path, function):
    with pytest.raises(rpgrad.InputError, match="no run in"):
        function(tmp_path)
    assert not read_files(tmp_path)


def test_checkpoint_with_pickled_array_is_rejected(run_copy):
    for name in ("checkpoint.npz", "previous.npz"):
        with np.load(run_copy / name) as archive:
            members = {**archive, "policy/shift": np.array([{}], object)}
        np.savez(run_copy / name, **members)
    with pytest.raises(rpgrad.InputError, match=r"checkpoint.npz is damaged.*previous.npz is damaged"):
        rpgrad.load(run_copy)


def test_run_with_truncated_metrics_file_loads(trained_run, run_copy, caplog):
    (run_copy / "metrics.jsonl").write_bytes((run_copy / "metrics.jsonl").read_bytes()[:-20])
    assert rpgrad.load(run_copy).history == trained_run.history[:-1]
    assert "holds only" in caplog.text


def test_train_does_not_overwrite_existing_files(run_copy, tmp_path):
    original_files = read_files(run_copy)
    for out, message in [
        (run_copy, "already holds a run"),
        (tmp_path, "not empty"),
        (run_copy / "run.json", "cannot be stored"),
    ]:
        with pytest.raises(rpgrad.InputError, match=message):
            rpgrad.train(Drift, out=out)
    assert read_files(run_copy) == original_files


@pytest.mark.parametrize(
    "invalid_keywords",
    [{"gamma": 1}, {"env": "Pendulm-v1"}, {"sed": 1}, {"update": "unknown"}, {"duration": "missing"}, {"callback": 3}],
    ids=str,
)
def test_invalid_input_leaves_no_directory(tmp_path, invalid_keywords):
    with pytest.raises(rpgrad.InputError):
        rpgrad.train(**{"env": Drift, **QUICK_SETTINGS, **invalid_keywords}, out=tmp_path / "new" / "run")
    assert list(tmp_path.iterdir()) == []


def test_nan_reward_saves_last_completed_update(tmp_path):
    policies = []

    class NanRewardEnv(Drift):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.nan if len(policies) == 2 and self.step_count == 7 else reward, *rest

    with pytest.raises(rpgrad.Error, match="reward"):
        rpgrad.train(NanRewardEnv, out=tmp_path, callback=lambda run: policies.append(run.policy), **QUICK_SETTINGS)
    assert rpgrad.load(tmp_path).policy.parameters.tolist() == policies[1].parameters.tolist()


def test_load_problem_excludes_parallelism_settings(run_copy):
    manifest = json.loads((run_copy / "run.json").read_text())
    manifest["settings"] |= {"ray": "local", "workers": 9}
    (run_copy / "run.json").write_text(json.dumps(manifest))
    _, env, options = load_problem(run_copy)
    assert env == "stored_runs:Drift"
    assert options == {"env_args": {}, "truncation": "continue", "duration": None, "measures": ["error"]}


def test_env_args_without_json_round_trip_must_be_passed_again(tmp_path):
    rpgrad.train("stored_runs:Drift", steps=1, env_args={"truncation_step": {1: 2}}, out=tmp_path, **QUICK_SETTINGS)
    for function in (load_problem, rpgrad.resume):
        with pytest.raises(rpgrad.InputError, match="env_args"):
            function(tmp_path)


def test_start_from_accepts_run_directory(trained_run, tmp_path):
    settings = {"steps": 1, "update": "plain", "step_size": 1e-9, **QUICK_SETTINGS}
    run = rpgrad.train(Drift, start_from=trained_run.folder, out=tmp_path, **settings)
    expected_actions = trained_run.policy.act_batch(OBSERVATIONS)
    np.testing.assert_allclose(run.policy.act_batch(OBSERVATIONS), expected_actions, atol=0.01)
    assert rpgrad.load(tmp_path).settings.start_from == str(trained_run.folder.resolve())


class CustomPolicy(eqx.Module):
    gain: jax.Array
    activation: object = jax.nn.tanh

    def __call__(self, features):
        return rpgrad.Gaussian(self.activation(self.gain * features).sum(keepdims=True), -jax.numpy.ones(1))


def test_custom_objects_must_be_passed_again(tmp_path):
    custom_objects = {"env": Drift, "policy": CustomPolicy(np.zeros(1)), "update": optax.adam(0.1, mu_dtype="bfloat16")}
    expected_run = rpgrad.train(steps=4000, gamma=0.9, **custom_objects)
    rpgrad.train(steps=2000, gamma=0.9, out=tmp_path, **custom_objects)
    for name in custom_objects:
        with pytest.raises(rpgrad.InputError, match=f"{name}="):
            rpgrad.resume(tmp_path, **custom_objects | {name: None})
    for allow_env_change, message in [(False, "has changed"), (True, "another structure")]:
        with pytest.raises(rpgrad.InputError, match=message):
            rpgrad.resume(tmp_path, allow_env_change=allow_env_change, **custom_objects | {"update": optax.sgd(0.1)})
    rpgrad.resume(tmp_path, steps=4000, **custom_objects)
    loaded_run = rpgrad.load(tmp_path, policy=CustomPolicy(np.ones(1)))
    assert loaded_run.policy.module.gain == expected_run.policy.module.gain != 0
    for template, message in [(None, "policy=CustomPolicy"), (CustomPolicy(np.ones(2)), "shapes")]:
        with pytest.raises(rpgrad.InputError, match=message):
            rpgrad.load(tmp_path, policy=template)
    with pytest.raises(rpgrad.InputError, match="CustomPolicy is your own"):
        rpgrad.export(tmp_path, onnx=tmp_path / "policy.onnx")
    assert "your own CustomPolicy" in rpgrad.report(tmp_path).read_text()


DTYPES = st.sampled_from(["f4", "f8", "i4", "?"]).map(np.dtype)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    DTYPES.flatmap(numpy_strategies.from_dtype),
    numpy_strategies.arrays(DTYPES, numpy_strategies.array_shapes(min_dims=0, min_side=0)),
)


def describe_tree(tree):
    return repr(jax.tree.map(lambda leaf: (type(leaf), leaf), tree))


@given(st.recursive(LEAVES, lambda child: st.tuples(child, child) | st.dictionaries(st.text(max_size=3), child)))
def test_tree_round_trip_preserves_values_and_types(tree):
    data, arrays = trees.pack_tree(tree, "tree")
    template = jax.tree.map(lambda _: 0, tree)
    restored_tree = trees.unpack_tree(trees.PackedTree(json.loads(json.dumps(data)), arrays), template, "The tree")
    assert describe_tree(restored_tree) == describe_tree(tree)
