import json
import sys

from rpgrad.cli.main import main
from rpgrad.envs.registry import BUILTINS

ENV_MODULE_SOURCE = """
from gymnasium.envs.classic_control import PendulumEnv

def make(speed):
    print("building")
    env = PendulumEnv()
    env.observation_space.high[2] = speed
    return env
"""


def test_envs_lists_every_builtin(capsys):
    assert main(["envs", "--json"]) == 0
    assert [env["id"] for env in json.loads(capsys.readouterr().out)["envs"]] == list(BUILTINS)
    assert main(["envs"]) == 0
    assert "rpgrad/PaperPendulum " in capsys.readouterr().out


def test_check_exit_code_reflects_findings(tmp_path, monkeypatch, capsys):
    (tmp_path / "bounded_env.py").write_text(ENV_MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["check", "bounded_env:make", "--env-arg", "speed=8", "--steps", "100"]) == 0
    assert "no fault" in capsys.readouterr().out
    assert main(["check", "bounded_env:make", "--env-arg", "speed=1", "--json"]) == 1
    assert [finding["kind"] for finding in json.loads(capsys.readouterr().out)["findings"]] == ["space"]
    assert main(["check", "bounded_env:make", "--env-arg", "sped=1"]) == 2
    assert "Did you mean 'speed'" in capsys.readouterr().err
