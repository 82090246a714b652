import json

import pytest
from operations import QUEUE_GAMMA, Admission, Stock, reorder

import rpgrad
from rpgrad.cli.main import main

QUEUE_FLAGS = ["--env", "operations:Admission", "--gamma", str(QUEUE_GAMMA), "--duration", "dt"]
THRESHOLD_RULE = "admission_rules:admit_below_two"


def run_cli(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    stdout = capsys.readouterr().out
    return json.loads(stdout) if "--json" in arguments else stdout


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "a"
    return rpgrad.train(
        "operations:Admission", QUEUE_GAMMA, 1000, out=run_directory, duration="dt", measures=["refused"]
    )


@pytest.fixture(autouse=True)
def rule_module(tmp_path, monkeypatch):
    (tmp_path / "admission_rules.py").write_text(
        "def admit_below_two(length): return length < 2\ndef admit_all(length): return 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_evaluate_defaults_to_stored_problem(trained_run, capsys):
    data = run_cli(capsys, "evaluate", trained_run.folder, "--rollouts", 10, "--json")
    expected = rpgrad.evaluate(Admission, trained_run.policy, QUEUE_GAMMA, 10, duration="dt", measures=["refused"])
    assert data["value"] == expected.to_json() and data["actions"] == (
        "deterministic" if trained_run.policy.deterministic else "sampled"
    )
    assert data["measures"] == {"refused": expected.measures["refused"].to_json()}
    flags = ("--rollouts", 10, "--half-life", 1, "--deterministic", "--warm-up", 7)
    text = run_cli(capsys, "evaluate", trained_run.folder, *flags)
    assert "gamma 0.5:" in text and "deterministic" in text and "refused, average after time 7" in text


def test_sampled_flag_overrides_the_action_mode(trained_run, capsys):
    data = run_cli(capsys, "evaluate", trained_run.folder, "--rollouts", 10, "--sampled", "--json")
    expected = rpgrad.evaluate(Admission, trained_run.policy, rollouts=10, deterministic=False, duration="dt")
    assert (data["value"], data["actions"]) == (expected.to_json(), "sampled")


def test_compare_accepts_runs_and_rules(trained_run, capsys):
    data = run_cli(capsys, "compare", THRESHOLD_RULE, trained_run.folder, "--rollouts", 10, "--json")
    expected = rpgrad.compare(Admission, lambda length: length < 2, trained_run.policy, QUEUE_GAMMA, 10, duration="dt")
    assert data["difference"] == expected.to_json()
    text = run_cli(capsys, "compare", THRESHOLD_RULE, "admission_rules:admit_all", "--rollouts", 20, *QUEUE_FLAGS)
    assert f"{THRESHOLD_RULE} beats admission_rules:admit_all" in text


def test_tune_matches_python_api(capsys):
    flags = ["--parameter", "s=30,0,100", "--parameter", "S=[60,0,200]", "--whole", "s", "--gamma", 0.8]
    data = run_cli(capsys, "tune", "operations:Stock", "operations:reorder", *flags, "--steps", 500, "--json")
    assert data == rpgrad.tune(Stock, reorder, {"s": (30, 0, 100), "S": (60, 0, 200)}, 0.8, 500, whole="s").to_json()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", THRESHOLD_RULE], "--env"),
        (["evaluate", "missing_directory"], "missing_directory"),
        (["evaluate", "admission_rules:missing_rule", *QUEUE_FLAGS], "missing_rule"),
        (["evaluate", THRESHOLD_RULE, *QUEUE_FLAGS, "--measure", "refusd"], "Did you mean 'refused'"),
        (["evaluate", THRESHOLD_RULE, *QUEUE_FLAGS, "--gamma", "1"], "between 0 and 1"),
        (["tune", "operations:Stock", "operations:reorder"], "--parameter"),
        (["tune", "operations:Stock", "operations:reorder", "--parameter", "s=a,b"], "START,LOW,HIGH"),
    ],
)
def test_invalid_input_exits_with_2_and_reports_cause(arguments, message, capsys):
    assert main(arguments) == 2 and message in capsys.readouterr().err
