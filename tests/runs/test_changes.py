"""Stored runs and sweeps after a change of the env, the method or the location, and with secrets in `env_args`."""

import datetime
import json
import os
import sys
from pathlib import Path

import gymnasium as gym
import optax
import pytest
from stored_runs import Drift, read_run_snapshot

import rpgrad
from rpgrad.cli.main import main

SETTINGS = {"gamma": 0.5, "steps": 200}
TABLE = "state,action,next state,probability,reward\ngood,run,worn,1,10\ngood,mend,good,1,1\nworn,mend,good,1,-1\n"
PRICE = 1.0
STATISTICS = {"steps": 0}


class Shop(gym.Env):
    """Action 1 pays `PRICE` times the day of `date`. The env counts its steps through an alias, and logs them."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, date=datetime.date(2020, 1, 1), log_path=None, fault=None, **connection):
        self.day, self.log_path, self.fault, self.statistics = date.day, log_path, fault, STATISTICS
        if fault == "login":
            raise ConnectionError(f"cannot log in\x1b[2J with {connection}")

    def reset(self, *, seed=None, options=None):
        if self.log_path:
            with Path(self.log_path).open("a") as file:
                file.write("reset\n")
        if self.fault == "chdir":
            os.chdir("/")
        return 0, {}

    def step(self, action):
        self.statistics["steps"] += 1
        if self.fault == "exit":
            sys.exit(0)
        return 0, PRICE * self.day * action, False, False, {}


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shop_reference(monkeypatch):
    monkeypatch.setitem(sys.modules, "shop_module", sys.modules[__name__])
    return "shop_module:Shop"


def read_manifest(run_directory="run"):
    return json.loads(Path(run_directory, "run.json").read_text())


def find_files_with(text):
    return [
        path
        for path in Path().rglob("*")
        if text in str(path) or (path.is_file() and text.encode() in path.read_bytes())
    ]


def test_resume_rejects_a_changed_global_unless_allowed_and_then_records_it(shop_reference, monkeypatch, caplog):
    Path("steps.log").touch()
    run = rpgrad.train(shop_reference, env_args={"log_path": "steps.log"}, out="run", **SETTINGS)
    run = rpgrad.resume("run", steps=run.steps + 1, env=Shop)
    assert read_manifest()["changes"] == []
    monkeypatch.setitem(globals(), "PRICE", 3.0)
    assert main(["evaluate", "run", "--rollouts", "10"]) == 0 and "has changed" in caplog.text
    with pytest.raises(rpgrad.InputError, match=r"PRICE.*allow_env_change"):
        rpgrad.resume("run")
    assert main(["resume", "run", "--allow-env-change"]) == 0
    assert rpgrad.resume("run", failure_reward=-5).value.mean == pytest.approx(6, rel=0.05)
    assert read_manifest()["changes"] == [
        {"steps": run.steps, "changed": ["PRICE in env"]},
        {"steps": run.steps, "changed": ["failure_reward, from None to -5"]},
    ]
    assert rpgrad.load("run").settings.failure_reward == -5


def test_resume_rejects_changed_arguments_of_the_env_and_the_optimiser():
    keywords = {"env_args": {"date": datetime.date(2020, 1, 2)}, "update": optax.adam(0.1)}
    rpgrad.train(Shop, out="run", **keywords, **SETTINGS)
    rpgrad.resume("run", env=Shop, **keywords | {"update": optax.adam(0.1)})
    for name, value in {"env_args": {"date": datetime.date(2020, 1, 3)}, "update": optax.adam(0.2)}.items():
        with pytest.raises(rpgrad.InputError, match=f"has changed.*{name}"):
            rpgrad.resume("run", env=Shop, **keywords | {name: value})


def test_table_moves_with_its_project_but_its_ids_must_not_change(tmp_path, capsys):
    Path("project").mkdir()
    Path("project/pump.csv").write_text(TABLE)
    rpgrad.train("project/pump.csv", env_args={"start": "good"}, out="project/run", **SETTINGS)
    table_path = Path("project").rename("moved") / "pump.csv"
    table_path.write_text(TABLE, newline="\r\n")
    assert rpgrad.resume("moved/run", steps=2000).steps >= 2000
    table_path.write_text(TABLE.replace("worn", "aged"))
    for arguments in (
        ["evaluate", "moved/run"],
        ["certify", "moved/run"],
        ["solve", "--run", "moved/run"],
        ["resume", "moved/run", "--allow-env-change"],
        ["train", str(table_path), "--start-from", "moved/run", "--out", "continued"],
    ):
        assert main(arguments) == 2 and "state or action ids" in capsys.readouterr().err


def test_secrets_are_not_stored_and_are_requested_again(shop_reference, capsys):
    secrets = {"api_key": "made-up-1", "database": {"url": "postgresql://ann:made-up-2@db.invalid/sales"}}
    rpgrad.train(shop_reference, env_args=secrets | {"sort_key": "day"}, out="run", **SETTINGS)
    rpgrad.report("run")
    with pytest.raises(rpgrad.InputError, match=r"api_key \(secret\), database \(secret\)"):
        rpgrad.resume("run")
    run = rpgrad.resume("run", env_args=secrets | {"api_key": "made-up-3"})
    assert run.settings.env_args["sort_key"] == "day" and not find_files_with("made-up")
    with pytest.raises(rpgrad.InputError, match=r"env_args\.database"):
        rpgrad.resume("run", env_args=secrets | {"database": {"url": "postgresql://ann:made-up-2@db.invalid/other"}})
    assert main(["train", shop_reference, "--env-arg", "fault=login", "--env-arg", "password=made-up-4"]) == 2
    assert "log in\\x1b[2J with {'password': '<secret>'}" in capsys.readouterr().err


def test_sweep_hides_secrets_escapes_text_and_reuses_only_known_runs(monkeypatch):
    grid = {
        "env_args.fault": ["north\x1b[2J\nThe winner", "login"],
        "env_args.url": ["mysql://ann:made-up-1@db.invalid"],
    }
    plan = {"env": Shop, "env_args": {"token": "made-up-2"}, "grid": grid, "out": "sweep", **SETTINGS}
    first = rpgrad.sweep(plan)
    assert "cannot log in" in str(first) and "\x1b" not in str(first)
    assert "\nThe winner," not in str(first) and "made-up" not in str(first) and not find_files_with("made-up")
    plan["grid"] = grid | {"env_args.fault": grid["env_args.fault"][:1]}
    monkeypatch.setattr("rpgrad.runs.sweep.jobs.TrainingJob.__call__", None)
    assert rpgrad.sweep(plan).runs[0].folder == first.runs[0].folder


def test_sweep_trains_again_with_another_optimiser():
    plan = {"env": Shop(), "out": "sweep", **SETTINGS}
    first, second, third = (rpgrad.sweep(plan, update=optax.sgd(rate)).runs[0] for rate in (0.1, 1e-7, 0.1))
    assert first.folder == third.folder != second.folder
    assert second.policy.parameters.tolist() != rpgrad.load(first.folder).policy.parameters.tolist()


def test_max_seconds_stops_a_sweep_and_is_not_inherited(tmp_path):
    plan = {"env": Shop(), "gamma": 0.5, "steps": 3000, "grid": {"seed": [0, 1]}}
    stopped = rpgrad.sweep(plan, "stopped", max_seconds=1e-6)
    assert [run.updates for run in stopped.runs] == [1] and stopped.runs[0].value and not stopped.failed
    assert stopped.unfinished == [{"seed": 0}, {"seed": 1}] and "0 of 2 runs finished" in str(stopped)
    assert rpgrad.resume(stopped.runs[0].folder, env=plan["env"]).steps >= 3000
    continued, direct = (rpgrad.sweep(plan, name) for name in ("stopped", "direct"))
    assert [run.value for run in continued.runs] == [run.value for run in direct.runs] and not continued.unfinished


def test_sweep_stays_in_its_directory_when_the_env_changes_directory(tmp_path):
    result = rpgrad.sweep(env=Shop(fault="chdir"), grid={"seed": [0, 1]}, out="sweep", **SETTINGS)
    assert [run.folder.resolve().parent.parent for run in result.runs] == [tmp_path / "sweep"] * 2
    assert (tmp_path / "sweep/summary.csv").exists()


def test_write_error_in_a_sweep_summary_is_a_run_error():
    def block_summary(completed_count, total_count):
        Path("sweep/summary.csv").mkdir(exist_ok=True)

    with pytest.raises(rpgrad.RunError, match=r"summary\.csv"):
        rpgrad.sweep(env=Shop(), out="sweep", progress=block_summary, **SETTINGS)


def test_corrupt_initial_checkpoint_is_recreated():
    for name, callback in {"direct": None, "run": lambda run: True}.items():
        rpgrad.train(Drift, gamma=0.9, hidden=(8,), steps=3000, out=name, callback=callback)
    Path("run/start.npz").write_bytes(b"PK")
    rpgrad.resume("run", env=Drift)
    assert read_run_snapshot("run") == read_run_snapshot("direct")


def test_manifest_has_the_architecture_and_the_discount_of_start_from():
    rpgrad.train(Drift, gamma=0.9, hidden=(8,), steps=1, score=False, out="start")
    run = rpgrad.train(Drift, hidden=(64,), steps=1, score=False, start_from="start", out="run")
    assert (run.settings.hidden, run.settings.gamma, read_manifest()["settings"]["hidden"]) == ((8,), 0.9, [8])
    assert rpgrad.resume("run", env=Drift, hidden=(64,)).settings.hidden == (8,)


def test_command_fails_if_the_env_exits(shop_reference, capsys):
    assert main(["train", shop_reference, "--env-arg", "fault=exit", "--out", "run"]) == 1
    assert not capsys.readouterr().out


def test_windows_path_with_an_unintended_escape_is_rejected(capsys):
    Path("run.toml").write_text(r'env = "data\new.csv"')
    assert main(["train", "--config", "run.toml"]) == 2 and "single quotation marks" in capsys.readouterr().err


def test_tilde_is_expanded_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    (home / "pump.csv").write_text(TABLE)
    (home / "run.toml").write_text('env = "~/pump.csv"\nout = "~/run"\ngamma = 0.5\nsteps = 1')
    assert main(["train", "--config", "~/run.toml"]) == main(["evaluate", "~/run", "--rollouts", "10"]) == 0
    assert main(["sweep", "~/run.toml", "--out", "~/sweep"]) == 0
    assert list(Path().iterdir()) == [Path("home")] and (home / "sweep/summary.csv").exists()
