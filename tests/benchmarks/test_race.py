"""The stopping rule and results table of benchmarks/race.py, with fake contestants and no peer libraries."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def create_monitor(import_benchmark, monkeypatch):
    def create_with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["contestant", "CartPole-v1", *arguments])
        return import_benchmark("contestants.protocol").TrainingMonitor()

    return create_with_arguments


def always_push_left(observations):
    return np.zeros(len(observations), int)


def push_toward_pole(observations):
    return (observations[:, 2] > 0).astype(int)


def test_training_stops_at_the_first_evaluation_that_reaches_the_threshold(create_monitor):
    monitor = create_monitor("--threshold=30")
    assert not monitor.should_stop(1000, always_push_left)
    assert not monitor.should_stop(1049, push_toward_pole)  # too soon after the previous evaluation
    assert monitor.result["score"] < 12
    assert monitor.should_stop(1050, push_toward_pole)
    assert (monitor.result["reached"], monitor.result["steps"]) == (True, 1050)


def test_run_fails_after_the_timeout_regardless_of_the_policy(create_monitor):
    monitor = create_monitor("--threshold=30", "--cap=5")
    assert monitor.should_stop(1000, push_toward_pole, train_seconds=6)
    assert not monitor.result["reached"]


def test_fixed_step_run_is_evaluated_only_at_its_last_step(create_monitor):
    monitor = create_monitor("--steps=2000")
    assert (monitor.should_stop(1000, always_push_left), monitor.result["score"]) == (False, None)
    assert monitor.should_stop(2000, always_push_left)
    assert 8 < monitor.result["score"] < 12


def test_the_table_counts_failures_and_compares_the_latest_runs_with_the_fastest_peer(import_benchmark, tmp_path):
    def format_result_line(contestant, seed, seconds):
        result = {"reached": False, "error": "CalledProcessError"}
        if seconds:
            result = {"reached": True, "train_s": seconds, "steps": 1000, "score": 500, "peak_mb": 9}
            result |= {"process_s": seconds + 10, "scoring_s": 4}
        return json.dumps({"task": "CartPole-v1", "contestant": contestant, "seed": seed, "warm": None, **result})

    times = {"sb3-ppo": [8, 8, 8], "sb3-trpo": [3, 4, 5], "rpgrad": [1, 2, None], "rejax": [0.1] * 3}
    lines = [format_result_line(name, seed, seconds) for name in times for seed, seconds in enumerate(times[name])]
    (path := tmp_path / "results.jsonl").write_text("\n".join([format_result_line("rpgrad", 0, 99), *lines]))
    results_table = import_benchmark("contestants.results_table")
    text = results_table.format_table(results_table.read_latest_runs(path), ["CartPole-v1"])
    rows = {cells[1]: cells[3:] for cells in (line.split(" | ") for line in text.splitlines()[2:-2])}
    assert rows["rpgrad"][:2] == ["2/3, 1 crashed", "2 (1 to ∞)"]
    assert rows["sb3-trpo"][3:5] == ["14 (13 to 15)", "10 (9 to 11)"]
    assert [rows[name][-2] for name in ("sb3-ppo", "sb3-trpo", "rejax")] == ["0.25", "**0.5**", ""]


def test_crashed_process_is_recorded_as_a_failed_run(import_benchmark):
    result = import_benchmark("race").run_process([sys.executable, "-c", "raise SystemExit(3)"], None)
    assert result == {"reached": False, "error": "CalledProcessError"}
