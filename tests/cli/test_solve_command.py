import json
from pathlib import Path

import pytest

import rpgrad
from rpgrad.cli.main import main


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "pump.csv"
    path.write_text(
        "idstatefrom,idaction,idstateto,probability,reward\ngood,run,worn,1,4\nworn,run,worn,1,0\nworn,mend,good,1,-1\n"
    )
    return str(path)


def test_values_and_policy_are_ordered_by_state_id(table_path, capsys):
    assert main(["solve", table_path, "--gamma", "0.5", "--env-arg", "start=worn", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["states"], result["policy"]) == (["good", "worn"], ["run", "mend"])
    assert [*result["values"], result["value"]] == pytest.approx([14 / 3, 4 / 3, 4 / 3])


@pytest.mark.parametrize("env", ["FrozenLake-v1", "rpgrad/RoutingQueues", "rpgrad/LQG"])
def test_text_and_json_report_same_optimum(env, capsys):
    assert main(["solve", env, "--gamma", "0.9", "--json"]) == 0
    value = json.loads(capsys.readouterr().out)["value"]
    assert main(["solve", env, "--gamma", "0.9"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(value)


def test_misspelt_state_is_listed_as_terminal(table_path, capsys):
    with Path(table_path).open("a") as file:
        file.write("good,mend,goood,1,0\n")
    assert main(["solve", table_path, "--gamma", "0.5"]) == 0
    assert "Terminal states (1): 'goood'" in capsys.readouterr().out


def test_start_state_is_named_once(table_path, capsys, caplog):
    assert main(["solve", table_path, "--gamma", "0.5"]) == 0
    assert "Optimum at the start, in state 'good'" in capsys.readouterr().out
    assert not caplog.records
    assert main(["solve", table_path, "--gamma", "0.5", "--env-arg", "start=worn", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["start"] == [["worn", 1]]


def test_run_flag_reports_optimality_gap(table_path, tmp_path, capsys):
    run = rpgrad.train(table_path, gamma=0.5, steps=500, out=tmp_path / "run")
    repair_probability = run.policy.probabilities([1])[0, 0]
    assert main(["solve", table_path, "--run", str(tmp_path / "run"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["actions"], result["run"]["value"]) == (
        run.policy.action_mode,
        rpgrad.gap(table_path, run.policy).value,
    )
    sampled = result["sampled"]
    expected_value = 4 + 0.5 * repair_probability / (0.5 + 0.25 * repair_probability)
    assert (sampled["value"], sampled["gap"]) == pytest.approx((expected_value, 14 / 3 - expected_value), abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "expected_optimum"), [([], 4 / 3), (["pump.csv"], 4 / 3), (["--env-arg=start=good"], 14 / 3)]
)
def test_run_flag_supplies_default_env_args(table_path, tmp_path, monkeypatch, capsys, flags, expected_optimum):
    monkeypatch.chdir(tmp_path)
    rpgrad.train("pump.csv", gamma=0.5, steps=1, env_args={"start": "worn"}, score=False, out="run")
    assert main(["solve", "--run", "run", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(expected_optimum)


def test_gamma_is_required(table_path, capsys):
    assert main(["solve", table_path]) == 2
    assert "--gamma" in capsys.readouterr().err
