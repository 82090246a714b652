"""The HTML report and its findings."""

import base64
import io
import json
import shutil
import sys
from dataclasses import replace
from html.parser import HTMLParser

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from PIL import Image
from stored_runs import FIXTURE_DIRECTORY, QUICK_SETTINGS, Drift, proportional_rule

import rpgrad
from rpgrad.analysis.value import format_gain
from rpgrad.policies.network import Network
from rpgrad.runs.report.findings import diagnose_run
from rpgrad.runs.report.policy_plot import plot_policy
from rpgrad.runs.report.probes import compute_actions
from rpgrad.runs.storage import writer
from rpgrad.runs.summary import format_summary_rows
from rpgrad.spaces import Layout, Spaces

SCRIPT_INJECTION = '"></title><script>alert(1)</script>'
DISCRETE_SPACES = Spaces(Layout.from_space(Discrete(2)), Layout.from_space(Discrete(3)))
CONTINUOUS_SPACES = Spaces(*[Layout.from_space(Box(-1, 1, (1,)))] * 2)
COIN_POLICY = rpgrad.Agent.from_module(rpgrad.TabularPolicy([[0.1, 0, -50]] * 2), DISCRETE_SPACES)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self.images = set(), "", [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            self.images[attributes["alt"]] = Image.open(io.BytesIO(base64.b64decode(attributes["src"].split(",")[1])))

    def handle_data(self, text):
        self.text += text


def make_run(policy=COIN_POLICY, **columns):
    history = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    history = [{"steps": 1000 * update_number, **row} for update_number, row in enumerate(history, 1)]
    return rpgrad.Run("env", rpgrad.Settings(steps=1), policy, steps=1, history=history)


def get_finding_titles(run, spaces=DISCRETE_SPACES):
    return {finding.title for finding in diagnose_run(run, spaces, run.policy)}


def test_report_of_several_runs_is_self_contained_and_escapes_html(tmp_path):
    rpgrad.train(type(SCRIPT_INJECTION, (Drift,), {}), steps=3000, out=tmp_path / "<b>", **QUICK_SETTINGS)
    fixture_copy = shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / "other")
    manifest = json.loads((fixture_copy / "run.json").read_text())
    manifest["settings"]["env_args"] = {SCRIPT_INJECTION: 1}
    (fixture_copy / "run.json").write_text(json.dumps(manifest | {"reference": "this:s", "env": "\ud800 Würfel"}))
    page = ParsedPage(rpgrad.report(tmp_path))
    assert "script" not in page.tags
    assert all(link.startswith("data:") for link in page.links)
    for text in (SCRIPT_INJECTION, "<b>", "Würfel", str(rpgrad.load(fixture_copy).value), "jax version"):
        assert text in page.text
    assert {"Value against steps", "Value against seconds", "Policy entropy", "The policy's actions"} <= {*page.images}
    assert "this" not in sys.modules


def test_report_includes_measures_and_the_gain_over_a_rule(tmp_path):
    run = rpgrad.train(
        Drift, steps=3000, measures=["error"], start_from=proportional_rule, out=tmp_path, **QUICK_SETTINGS
    )
    text = ParsedPage(rpgrad.report(run)).text
    measure, measure_gain = run.value.measures["error"], run.gain.measures["error"]
    gain_text = format_gain(run.gain, "the policy", "its start")
    assert f"Gain over the start{gain_text}" in text and str(run.gain) in gain_text
    assert f"error, discounted total{measure.discounted}" in text
    assert f"error, change in discounted total{measure_gain.discounted}" in text
    assert measure.average is None and measure.average_missing in text  # 3,000 steps cannot pay for an average


def test_report_includes_a_gif_if_the_env_renders(tmp_path):
    rpgrad.train("CartPole-v1", steps=1, score=False, out=tmp_path, **QUICK_SETTINGS)
    assert ParsedPage(rpgrad.report(tmp_path)).images["A rollout of the policy"].n_frames > 1
    with pytest.raises(rpgrad.InputError, match="rgb_array"):
        rpgrad.report(tmp_path, env=Drift)


def test_run_without_updates_is_reported_as_unfinished(tmp_path):
    run_directory = shutil.copytree(
        FIXTURE_DIRECTORY / "format-1", tmp_path / "run", ignore=shutil.ignore_patterns("check*", "metr*")
    )
    assert "Unfinished" in ParsedPage(rpgrad.report(run_directory)).text


def test_unfinished_and_corrupt_runs_are_named_and_omitted(tmp_path):
    for name in ("finished", "starting", "corrupt-manifest", "corrupt-metrics", "missing-manifest"):
        shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / name)
    for path in [*tmp_path.glob("starting/*.npz"), tmp_path / "missing-manifest/run.json"]:
        path.unlink()
    (tmp_path / "corrupt-manifest/run.json").write_text("{")
    (tmp_path / "corrupt-metrics/metrics.jsonl").write_text('{"update": 1, "steps": [], "value": "text"}')
    omitted_text, _, included_text = ParsedPage(rpgrad.report(tmp_path)).text.partition("■")
    for name in ("starting", "corrupt-manifest", "missing-manifest"):
        assert str(tmp_path / name) in omitted_text and str(tmp_path / name) not in included_text
    assert str(tmp_path / "finished") in included_text and str(tmp_path / "corrupt-metrics") in included_text
    with pytest.raises(rpgrad.InputError, match="no checkpoint yet"):
        rpgrad.report([tmp_path / "starting", tmp_path / "corrupt-manifest"])
    with pytest.raises(rpgrad.InputError, match="no run in"):
        rpgrad.report([tmp_path / "finished", tmp_path / "misspelt"])


def test_report_omits_the_secrets_of_a_format_1_run(tmp_path, monkeypatch):
    def fail_to_connect(**arguments):
        raise ConnectionError(f"rejected {' '.join(map(str, arguments.values()))}")

    monkeypatch.setitem(gym.registry, "Remote-v0", gym.envs.registration.EnvSpec("Remote-v0", fail_to_connect))
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / "run")
    manifest = json.loads((run_directory / "run.json").read_text())
    manifest["settings"]["env_args"] = {
        "password": "made-up-1",
        "db": "pg://ann:made-up-2@db.invalid",
        "sort_key": "day",
    }
    (run_directory / "run.json").write_text(json.dumps(manifest | {"reference": "Remote-v0"}))
    text = ParsedPage(rpgrad.report(run_directory)).text
    assert "made-up" not in text
    assert '"sort_key": "day"' in text and "rejected <secret> pg://ann:<secret>@db.invalid" in text


class ActionLogEnv(gym.Env):
    """Appends each action to `actions`, and renders the last one and a draw from the global generator."""

    observation_space, action_space, render_mode = Discrete(2), Discrete(3), "rgb_array"

    def __init__(self):
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        return 0, 0.0, len(self.actions) % 30 == 0, False, {}

    def render(self):
        return np.array([[[100 * sum(self.actions[-1:]), np.random.randint(256), 0]]], np.uint8)


@pytest.mark.parametrize(("deterministic", "expected_actions"), [(True, {0}), (False, {0, 1})])
def test_report_shows_the_action_mode_and_is_reproducible(tmp_path, deterministic, expected_actions):
    run = rpgrad.train(ActionLogEnv, gamma=0.5, steps=1, score=False, out=tmp_path)
    run.policy = replace(COIN_POLICY, deterministic=deterministic)
    with writer.lock_run_directory(tmp_path) as run_writer:
        run_writer.record_state(run, None)
        run_writer.save_checkpoint()
    page = ParsedPage(path := rpgrad.report(tmp_path, env=(env := ActionLogEnv())))
    assert set(env.actions) == set(compute_actions(run.policy, np.zeros((30, 1))).flat) == expected_actions
    assert f"with {run.policy.action_mode} actions" in page.text
    assert ("the policy is stochastic" in page.text) != deterministic
    assert path.read_bytes() == rpgrad.report(tmp_path, tmp_path / "second.html", ActionLogEnv()).read_bytes()


def test_trends_are_distinguished_from_noise():
    noise = np.random.default_rng(0).normal(size=(200, 100))
    ramp, plateau = np.arange(100) / 10, np.minimum(np.arange(100), 30)
    for title, curve in {"Still improving": ramp, "Stalled": plateau, "Getting worse": -ramp}.items():
        assert np.mean([get_finding_titles(make_run(value=curve + noise_row)) == {title} for noise_row in noise]) > 0.9
    assert get_finding_titles(make_run(value=[1, 2, np.nan])) == {"No trend yet"}
    assert get_finding_titles(make_run(value=ramp, signal=0 * ramp)) == {"Still improving"}


@pytest.mark.parametrize(
    ("title", "metric", "spaces", "normal_value", "abnormal_value"),
    [
        ("Saturated", "entropy", DISCRETE_SPACES, 0.4, 0.001),
        ("Saturated", "entropy", CONTINUOUS_SPACES, -0.5, -3),
        ("Mostly noise", "signal", DISCRETE_SPACES, 0.5, 0.02),
        ("Discount weight lost to truncation", "lost_weight", DISCRETE_SPACES, 0, 0.3),
    ],
)
def test_finding_appears_only_for_an_abnormal_metric(title, metric, spaces, normal_value, abnormal_value):
    assert title in get_finding_titles(make_run(**{metric: [1] + [abnormal_value] * 20}), spaces)
    assert title not in get_finding_titles(make_run(**{metric: [1] + [normal_value] * 20}), spaces)


@pytest.mark.parametrize(("gain", "is_saturated"), [(1, False), (1000, True)])
def test_actions_at_their_bounds_are_reported_as_saturated(gain, is_saturated):
    policy = rpgrad.Agent.from_module(rpgrad.LinearGaussianPolicy([[gain]]), CONTINUOUS_SPACES)
    assert ("Saturated" in get_finding_titles(make_run(policy), CONTINUOUS_SPACES)) == is_saturated


def test_compute_actions_applies_stored_masks_and_returns_nan_without_one():
    spaces = Spaces(Layout.from_space(Discrete(2, start=5)), Layout.from_space(Discrete(2, start=-1)), masked=True)
    allowed = np.array([[False, True], [False, False]])
    policy = rpgrad.Agent.from_module(rpgrad.TabularPolicy([[9, 0], [9, 0]]), spaces, allowed=allowed)
    np.testing.assert_array_equal(compute_actions(policy, np.array([[5.0], [6.0]])), [[0], [np.nan]])


def test_policy_plot_accepts_mathtext_keys_and_infinite_bounds():
    spaces = Spaces(
        Layout.from_space(Dict({r"$\x$": Box(-np.inf, np.inf, (1,)), "n": Discrete(1)})), DISCRETE_SPACES.action
    )
    policy = rpgrad.Agent.from_module(Network.initialise(spaces, np.random.default_rng(0), hidden=()), spaces)
    assert plot_policy(policy).startswith(b"\x89PNG")


@pytest.mark.parametrize(("low", "high", "is_better"), [(1.0, 2.0, True), (-1.0, 2.0, False), (-2.0, -1.0, False)])
def test_gain_is_claimed_only_if_its_interval_is_positive(low, high, is_better):
    run = make_run()
    run.gain = run.stationary = rpgrad.Estimate((low + high) / 2, 1.0, low, high)
    summary_rows = dict(format_summary_rows(run))
    assert ("Nothing better" not in summary_rows["Gain over the start"]) == is_better
    assert "does not mean optimal" in summary_rows["Squared gradient norm"]
