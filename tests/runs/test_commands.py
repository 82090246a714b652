"""The train, resume, report and export commands."""

import json
from pathlib import Path

import pytest

import rpgrad
from rpgrad.cli.main import main

TRAIN_ARGUMENTS = ["train", "stored_runs:Drift", "--gamma", "0.9", "--steps", "2e3", "--set", "hidden=[8]"]
SETTINGS_TOML = """
env = "stored_runs:Drift"
half_life = 50
steps = 1
seed = 3
hidden = [2]

[env_args]
truncation_step = 5
"""


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_resume_export_and_report(capsys):
    assert main([*TRAIN_ARGUMENTS, "--out", "a", "--json"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["value"] == rpgrad.load("a").value.to_json()
    assert "step" in captured.err
    assert main(["resume", "a", "--steps", "4000"]) == 0
    assert f"{rpgrad.load('a').value}, for deterministic actions" in capsys.readouterr().out
    assert rpgrad.load("a").steps >= 4000
    assert main(["export", "a", "--onnx", "models/a.onnx"]) == main(["report", "a"]) == 0
    assert Path("models/a.onnx").stat().st_size
    assert Path("a/report.html").stat().st_size


def test_default_run_directories_are_unique():
    assert main(TRAIN_ARGUMENTS) == main(TRAIN_ARGUMENTS) == 0
    assert [rpgrad.load(path).settings.hidden for path in Path("runs").iterdir()] == [(8,), (8,)]


def test_flags_override_settings_file():
    Path("run.toml").write_text(SETTINGS_TOML, "utf-8-sig")
    assert main(["train", "--config", "run.toml", "--gamma", "0.9", "--set", "hidden=[8]", "--out", "a"]) == 0
    run = rpgrad.load("a")
    assert (run.settings.gamma, run.settings.seed, run.settings.hidden) == (0.9, 3, (8,))
    assert run.value is None
    assert run.lost_weight > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TRAIN_ARGUMENTS, "--set", "sed=1"], "Did you mean 'seed'"),
        ([*TRAIN_ARGUMENTS, "--set", "callback=1"], "Unknown setting"),
        ([*TRAIN_ARGUMENTS, "--set", "out=1"], "Expected a path"),
        ([*TRAIN_ARGUMENTS, "--config", "missing.toml"], "missing.toml"),
        ([*TRAIN_ARGUMENTS, "--start-from", "missing"], "no run in missing"),
        ([*TRAIN_ARGUMENTS, "--start-from", "stored_runs:undefined_rule"], "undefined_rule"),
        (["train"], "Name the env"),
        (["resume", "missing"], "no run in missing"),
        (["export", "missing"], "Say what to export"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_invalid_input_exits_with_2_and_writes_nothing(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())
