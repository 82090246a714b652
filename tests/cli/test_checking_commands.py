import json

import pytest

import rpgrad
from rpgrad.cli.main import main

ENV = "rpgrad/LQG"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return rpgrad.train(ENV, 0.8, 2000, out=tmp_path_factory.mktemp("runs") / "run", score=False)


def test_certify_defaults_to_stored_env_and_gamma(trained_run, capsys):
    assert main(["certify", str(trained_run.folder), "--rollouts", "200", "--json"]) == 0
    squared_norm = json.loads(capsys.readouterr().out)["squared_norm"]
    assert squared_norm == rpgrad.certify(ENV, trained_run.policy, 0.8, 200).to_json()
    assert main(["certify", str(trained_run.folder), "--rollouts", "200"]) == 0
    assert "does not mean optimal" in capsys.readouterr().out


def test_audit_accepts_run_directory_as_env_or_policy(trained_run, capsys):
    expected = rpgrad.audit(ENV, trained_run.policy, 0.8, 80).to_json()
    for arguments in ([str(trained_run.folder)], [ENV, "--policy", str(trained_run.folder)]):
        assert main(["audit", *arguments, "--rollouts", "80", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == expected


def test_audit_of_untrained_policy_writes_plot_and_json(tmp_path, capsys):
    assert main(["audit", ENV, "--gamma", "0.8", "--rollouts", "80", "--horizons", "7", "--out", str(tmp_path)]) == 0
    assert "cut at 7, bootstrapped" in capsys.readouterr().out
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "audit.json").read_text())["gamma"] == 0.8


@pytest.mark.parametrize("command", ["certify", "audit"])
def test_directory_without_run_exits_with_2(command, tmp_path):
    assert main([command, str(tmp_path)]) == 2
