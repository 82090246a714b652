import csv
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from faulty_envs import Drift
from hypothesis import given
from hypothesis import strategies as st
from problems import make_queue_mdp

import rpgrad
from rpgrad.cli.main import main
from rpgrad.compilation import programs
from rpgrad.learners.on_policy import OnPolicyLearner
from rpgrad.runs.sweep.grid import expand_grid

SMALL_PLAN = {"env": make_queue_mdp(6), "gamma": 0.9, "steps": 3000}


def read_summary_rows(sweep_directory):
    with (sweep_directory / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_values(result):
    return [run.value for run in result.runs]


def test_command_matches_train_and_ranks_each_gamma_separately(tmp_path, capsys):
    (file := tmp_path / "sweep.toml").write_text(
        'env = "rpgrad/Pendulum"\nsteps = 6000\n[grid]\nseed = [0, 1]\nstep_size = [1e-6, 0.05]\ngamma = [0.8, 0.9]'
    )
    assert main(["sweep", str(file), "--out", str(tmp_path / "out"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected_run = rpgrad.train("rpgrad/Pendulum", gamma=0.9, steps=6000, seed=1, step_size=0.05)
    last_run = result["runs"][-1]
    assert len(result["runs"]) == 8
    assert last_run["settings"] == {"step_size": 0.05, "gamma": 0.9, "seed": 1}
    assert last_run["value"] == expected_run.value.to_json() == rpgrad.load(last_run["out"]).value.to_json()
    rows = read_summary_rows(tmp_path / "out")
    assert [(row["gamma"], row["rank"]) for row in rows] == [("0.8", "1"), ("0.8", "2"), ("0.9", "1"), ("0.9", "2")]
    assert float(rows[2]["iqm"]) > float(rows[3]["iqm"])
    assert (tmp_path / "out" / "summary.png").read_bytes().startswith(b"\x89PNG")


def test_seeds_and_numeric_settings_do_not_trigger_recompilation(tmp_path):
    plan = {"env": "rpgrad/MachineReplacement", "steps": 2000, "gamma": 0.9}
    rpgrad.sweep(plan, tmp_path / "first")
    program_count = programs.compilation_stats.program_count
    grid = {"seed": [1, 2], "gamma": [0.8, 0.95], "step_size": [0.01, 0.03], "rollouts": [52]}
    assert len(rpgrad.sweep(plan, tmp_path / "second", grid=grid | {"env_args": {"running_cost": [0.5]}}).runs) == 8
    assert programs.compilation_stats.program_count == program_count


def test_reevaluated_winner_has_no_selection_bias(tmp_path):
    """With one action every run has the same policy, so the ranking reflects only evaluation noise."""
    mdp = rpgrad.TabularMDP(np.full((2, 1, 2), 0.5), np.array([[[1.0, -1.0]]] * 2))
    result = rpgrad.sweep(env=mdp, gamma=0.9, steps=1, grid={"seed": range(40)}, out=tmp_path)
    winner = result.rankings[0].winner
    assert winner.run.value.mean == max(run.value.mean for run in result.runs)
    assert winner.run.value.mean > 3 * winner.run_value.stderr
    assert abs(winner.run_value.mean) < 3 * winner.run_value.stderr
    assert winner.value.mean != result.rankings[0].standings[0].value.mean


def test_interrupted_sweep_resumes_from_its_checkpoints(tmp_path, monkeypatch):
    plan = SMALL_PLAN | {"grid": {"seed": [0, 1, 2]}}
    uninterrupted = rpgrad.sweep(plan, tmp_path / "uninterrupted")
    update_state, update_seeds = OnPolicyLearner.update_state, []

    def interrupt_second_update_of_seed_1(learner, state, *arguments):
        if state.needs_warm_up:
            return update_state(learner, state, *arguments)
        update_seeds.append(learner._seed)
        if update_seeds.count(1) == 2 and update_seeds[-1] == 1:
            raise KeyboardInterrupt
        return update_state(learner, state, *arguments)

    monkeypatch.setattr(OnPolicyLearner, "update_state", interrupt_second_update_of_seed_1)
    with pytest.raises(KeyboardInterrupt):
        rpgrad.sweep(plan, tmp_path / "interrupted")
    assert get_values(rpgrad.sweep(plan, tmp_path / "interrupted")) == get_values(uninterrupted)
    assert len(update_seeds) == 1 + sum(run.updates for run in uninterrupted.runs)  # no update was repeated


def test_sweep_can_be_extended_and_trains_again_with_changed_settings(tmp_path):
    rpgrad.sweep(SMALL_PLAN, tmp_path / "extended", grid={"seed": [1]})
    extended_plan = SMALL_PLAN | {"steps": 5000, "grid": {"seed": [0, 1]}}
    assert get_values(rpgrad.sweep(extended_plan, tmp_path / "extended")) == get_values(
        rpgrad.sweep(extended_plan, tmp_path / "direct")
    )
    directories = set()
    for overrides in ({"gamma": 0.8}, {"steps": 1}, {"env": make_queue_mdp(5)}, {}):
        (run,) = rpgrad.sweep(extended_plan | overrides, tmp_path / "extended", grid={"seed": [0]}).runs
        keywords = {name: value for name, value in (extended_plan | overrides).items() if name != "grid"}
        assert run.value == rpgrad.train(**keywords).value
        directories.add(run.folder.name)
    assert directories == {"seed-0", "seed-0.2", "seed-0.3", "seed-0.4"}


def test_modified_table_file_is_trained_again_and_the_earlier_run_is_kept(tmp_path):
    header, file = "idstatefrom,idaction,idstateto,probability,reward\n", tmp_path / "table.csv"
    runs = []
    for reward in (1, 2, 1):
        file.write_text(f"{header}0,0,0,1,{reward}")
        runs += rpgrad.sweep(SMALL_PLAN, tmp_path / "out", env=file, steps=1).runs
    assert [run.value.mean for run in runs] == pytest.approx([10, 20, 10], rel=0.01)
    assert (runs[2].folder, runs[2].seconds) == (runs[0].folder, runs[0].seconds)


def test_failed_runs_are_reported_and_do_not_abort_the_sweep(tmp_path):
    expected_messages = {
        "raises": "no such valve",
        "exits": "sys.exit(7)",
        "stalls": "Drift stalled",
        "stalls_natively": "stalled in native code",
    }
    grid = {"env_args": {"fault": [*expected_messages, ""]}}
    result = rpgrad.sweep(env=Drift, gamma=0.9, steps=500, step_timeout=0.5, grid=grid, out=tmp_path)
    assert [run.value is not None for run in result.runs] == [True]
    for failure, expected_message in zip(result.failed, expected_messages.values(), strict=True):
        assert expected_message in str(failure.error)
        assert expected_message in str(result)


def test_worker_crash_does_not_fail_a_concurrent_run(tmp_path):
    grid = {"env_args": [{"pause": 0.001}, {"fault": "crashes"}]}
    result = rpgrad.sweep(env=Drift, gamma=0.9, steps=500, grid=grid, out=tmp_path, workers=2, score=False)
    assert [failure.settings["env_args"] for failure in result.failed] == [{"fault": "crashes"}]
    expected_run = rpgrad.train(Drift, gamma=0.9, steps=500, score=False)
    assert np.array_equal(result.runs[0].policy.parameters, expected_run.policy.parameters)


def test_grid_values_are_escaped_in_the_csv_and_in_paths(tmp_path):
    names = ["=cmd|' /C calc'!A0", "../../$\\frac{$", '@a,"b"\n']
    result = rpgrad.sweep(SMALL_PLAN, tmp_path / "out", grid={"estimator": ["all-steps", *names]})
    expected_cells = ["all-steps", f"'{names[0]}", names[1], f"'{names[2]}"]
    assert [row["estimator"] for row in read_summary_rows(tmp_path / "out")] == expected_cells
    assert all(failure.folder.resolve().parent.parent == tmp_path / "out" for failure in result.failed)


@given(st.lists(st.text(max_size=80), min_size=1, max_size=6, unique=True))
def test_each_trial_has_a_unique_ascii_directory(names):
    paths = [trial.relative_path for trial in expand_grid({"grid": {"env": names, "seed": [0, 1]}})]
    assert len({str(path).lower() for path in paths}) == 2 * len(names)
    assert all(len(path.parts) == 2 and str(path).isascii() and path.parts[0].startswith("env") for path in paths)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grid": {"seeds": [0, 1]}}, "Did you mean 'seed'"),
        ({"grid": {"seed": 3}}, "must be a list"),
        ({"grid": {"seed": []}}, "must be a list"),
        ({"grid": {"seed": [0, 1, 1.0]}}, "twice"),
        ({"grid": {"gamma": [0.9, 1.5]}}, "between 0 and 1"),
        ({"grid": {"workers": [1, 2]}}, "whole sweep"),
        ({"grid": {"seed": range(10**30)}}, "at most 100,000"),
        ({"grid": {"seed": range(1000), "steps": range(1, 1000)}}, "at most 100,000"),
        ({"grid": [0, 1]}, "table of lists"),
        ({"seed": [0, 1]}, r"under \[grid\]"),
        ({"env": None}, "Name the env"),
        ({"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"estimator": "all-step"}, "Did you mean 'all-steps'"),
        ({"env": Drift(), "workers": 2}, "never copied"),
    ],
)
def test_invalid_plan_is_rejected_and_creates_no_files(overrides, message, tmp_path):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.sweep(SMALL_PLAN | overrides, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_non_empty_output_directory_is_rejected_and_unmodified(tmp_path):
    Path(tmp_path, "summary.csv").write_text("user data")
    with pytest.raises(rpgrad.InputError, match="not empty"):
        rpgrad.sweep(SMALL_PLAN, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_workers_share_max_envs_and_an_env_that_logs_is_reused(tmp_path, monkeypatch):
    class LicensedEnv(gym.Env):  # it is pickled by value, like a class in a script
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

        def __init__(self):
            self.log_seat_change(1)

        def log_seat_change(self, change, name="seats"):
            with Path(f"logs/{name}.txt").open("a") as file:
                file.write(f"{os.getpid()} {change}\n")

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, float(action), False, False, {}

        def close(self):
            self.log_seat_change(-1)

    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    plan = {"env": LicensedEnv, "gamma": 0.5, "steps": 500, "grid": {"seed": [0, 1]}}
    assert len(rpgrad.sweep(plan, "out", workers=2, max_envs=3).runs) == 2
    process_ids, changes = np.loadtxt("logs/seats.txt", dtype=int).T
    assert len(set(process_ids) - {os.getpid()}) == 2
    assert changes.cumsum().max() <= 3
    assert changes.sum() == 0
    assert [run.folder.name for run in rpgrad.sweep(plan, "out").runs] == ["seed-0", "seed-1"]
