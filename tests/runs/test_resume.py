"""A resumed run is bitwise equal to an uninterrupted run, however it was stopped."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from problems import make_random_mdp
from stored_runs import QUICK_SETTINGS, Drift, proportional_rule, read_run_snapshot

import rpgrad
from rpgrad.runs import session
from rpgrad.runs.storage import writer

ENV = "stored_runs:Drift"
SETTINGS = {"steps": 6000, **QUICK_SETTINGS}


@pytest.fixture(scope="module")
def expected_snapshot(tmp_path_factory):
    """Return the snapshot of an uninterrupted run."""
    return read_run_snapshot(rpgrad.train(ENV, out=tmp_path_factory.mktemp("uninterrupted"), **SETTINGS).folder)


@pytest.fixture
def checkpoint_every_update(monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("env", "settings"),
    [(ENV, {}), (ENV, {"update": "adam"}), (ENV, {"update": "mrpg"}), (make_random_mdp(0), {})],
    ids=["host", "adam", "mrpg", "compiled"],
)
def test_resuming_after_five_updates_equals_ten_updates(tmp_path, env, settings):
    settings = {"rollouts": 16, **QUICK_SETTINGS, **settings}
    rpgrad.train(env, out=tmp_path / "uninterrupted", callback=lambda run: run.updates == 10, **settings)
    partial_run = rpgrad.train(env, out=tmp_path / "resumed", callback=lambda run: run.updates == 5, **settings)
    run = rpgrad.resume(partial_run.folder, env=env, callback=lambda run: run.updates == 10)
    assert read_run_snapshot(tmp_path / "resumed") == read_run_snapshot(tmp_path / "uninterrupted")
    assert run.policy.parameters.tolist() != partial_run.policy.parameters.tolist() or settings.get("update") == "mrpg"
    assert run.seconds > partial_run.seconds


def test_raised_budget_is_stored_and_finished_run_is_unchanged(expected_snapshot, tmp_path):
    rpgrad.train(ENV, out=tmp_path, **SETTINGS | {"steps": 2000})
    values = []
    rpgrad.resume(tmp_path, steps=6000, callback=lambda run: values.append(run.value) or True)
    assert values == [None]
    for _ in range(2):
        rpgrad.resume(tmp_path)
        assert read_run_snapshot(tmp_path) == expected_snapshot


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gamma": 0.5}, "keeps its gamma"),
        ({"half_life": 3}, "gamma"),
        ({"steps": 10}, "already taken"),
        ({"env": "CartPole-v1"}, "other spaces"),
        ({"stepz": 1}, "Did you mean"),
    ],
    ids=str,
)
def test_incompatible_override_is_rejected(tmp_path, overrides, message):
    rpgrad.train(ENV, out=tmp_path, **SETTINGS | {"steps": 100})
    original_state = read_run_snapshot(tmp_path), (tmp_path / "run.json").read_bytes()
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.resume(tmp_path, **overrides)
    assert (read_run_snapshot(tmp_path), (tmp_path / "run.json").read_bytes()) == original_state


def test_modified_table_file_is_rejected(tmp_path):
    table_path = tmp_path / "table.csv"
    header = "idstatefrom,idaction,idstateto,probability,reward\n"
    table_path.write_text(header + "0,0,0,1,1\n0,1,0,1,2\n")
    rpgrad.train(table_path, steps=1, gamma=0.9, score=False, out=tmp_path / "run")
    rpgrad.resume(tmp_path / "run")
    table_path.write_text(header + "0,0,0,1,1\n0,1,0,1,-2\n")
    with pytest.raises(rpgrad.InputError, match="has changed"):
        rpgrad.resume(tmp_path / "run")


@pytest.mark.parametrize("function_name", ["create_initial_policy", "iter_updates", "evaluate_run"])
def test_resume_after_interrupt_before_first_update_or_during_evaluation(
    expected_snapshot, tmp_path, monkeypatch, function_name
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session, function_name, raise_keyboard_interrupt)
        rpgrad.train(ENV, out=tmp_path, **SETTINGS)
    if function_name != "create_initial_policy":  # it can be expensive, so it must not be called again
        monkeypatch.setattr(session, "create_initial_policy", None)
    rpgrad.resume(tmp_path)
    assert read_run_snapshot(tmp_path) == expected_snapshot


@pytest.mark.parametrize(
    ("signal_number", "error_type"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("is_suppressed", [False, True])
def test_signal_saves_checkpoint_and_stops(
    expected_snapshot, tmp_path, caplog, signal_number, error_type, is_suppressed
):
    def send_signal(run):
        try:
            if run.updates == 2:
                signal.raise_signal(signal_number)
        except error_type:
            if not is_suppressed:
                raise

    original_handler = signal.signal(
        signal_number, signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    )
    default_handler = signal.getsignal(signal_number)
    try:
        with pytest.raises(error_type):
            rpgrad.train(ENV, out=tmp_path, callback=send_signal, **SETTINGS)
        assert signal.getsignal(signal_number) == default_handler
    finally:
        signal.signal(signal_number, original_handler)
    assert rpgrad.load(tmp_path).updates == 2 + is_suppressed
    assert "is stored in" in caplog.text
    rpgrad.resume(tmp_path)
    assert read_run_snapshot(tmp_path) == expected_snapshot


def test_resume_after_sigkill_during_checkpoint_write(expected_snapshot, tmp_path):
    """SIGKILL arrives between the two renames, when metrics.jsonl is ahead and checkpoint.npz does not exist."""
    script = f"""
import os, signal, sys, rpgrad, rpgrad.runs.storage.writer as writer
writer.CHECKPOINT_INTERVAL_SECONDS, writer._MAX_CHECKPOINT_TIME_FRACTION = 0, 1e9
renames = []
def kill_on_third_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoint.npz"):
        renames.append(arguments)
        if len(renames) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_on_third_rename)
rpgrad.train({ENV!r}, out=sys.argv[1], **{SETTINGS!r})
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent.parent, check=False)
    assert process.returncode == -signal.SIGKILL
    assert rpgrad.load(tmp_path).updates == 2
    rpgrad.resume(tmp_path)
    assert read_run_snapshot(tmp_path) == expected_snapshot


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:900] + b"\xff\xfe" + data[902:]],
    ids=["truncated", "empty", "overwritten"],
)
def test_corrupt_checkpoint_falls_back_to_previous(
    expected_snapshot, tmp_path, checkpoint_every_update, caplog, corrupt
):
    rpgrad.train(ENV, out=tmp_path, callback=lambda run: run.updates == 3, score=False, **SETTINGS)
    checkpoint_path = tmp_path / "checkpoint.npz"
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    assert rpgrad.load(tmp_path).updates == 2
    assert "checkpoint.npz is damaged" in caplog.text
    rpgrad.resume(tmp_path, score=True)
    assert read_run_snapshot(tmp_path) == expected_snapshot


@pytest.mark.parametrize("successful_sync_count", [0, 1], ids=["metrics write fails", "checkpoint write fails"])
def test_full_disk_keeps_last_valid_checkpoint(
    expected_snapshot, tmp_path, checkpoint_every_update, monkeypatch, successful_sync_count
):
    synced_descriptors = []

    def mock_fsync(descriptor):
        synced_descriptors.append(descriptor)
        if len(synced_descriptors) > successful_sync_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def simulate_full_disk(run):
        if run.updates == 2:
            patch.setattr(os, "fsync", mock_fsync)

    with monkeypatch.context() as patch, pytest.raises(rpgrad.RunError, match=r"No space.*last good checkpoint"):
        rpgrad.train(ENV, out=tmp_path, callback=simulate_full_disk, **SETTINGS)
    assert rpgrad.load(tmp_path).updates == 2
    assert not list(tmp_path.glob("*.partial"))
    rpgrad.resume(tmp_path)
    assert read_run_snapshot(tmp_path) == expected_snapshot


def test_active_run_is_readable_but_locked_for_writing(tmp_path, checkpoint_every_update):
    def check_concurrent_access(run):
        assert rpgrad.load(tmp_path).history == run.history
        with pytest.raises(rpgrad.InputError, match="another process"):
            rpgrad.resume(tmp_path)
        with pytest.raises(rpgrad.InputError, match="already holds"):
            rpgrad.train(Drift, out=tmp_path)
        return run.updates == 2

    run = rpgrad.train(ENV, out=tmp_path, callback=check_concurrent_access, **SETTINGS)
    assert run.updates == rpgrad.load(tmp_path).updates == 2


@pytest.mark.parametrize("start_type", ["policy", "rule"])
def test_run_with_start_from_resumes(tmp_path, monkeypatch, start_type):
    start_from = proportional_rule if start_type == "rule" else rpgrad.train(ENV, steps=2000, **QUICK_SETTINGS).policy
    expected_run = rpgrad.train(ENV, start_from=start_from, out=tmp_path / "uninterrupted", **SETTINGS)
    rpgrad.train(ENV, start_from=start_from, out=tmp_path / "resumed", callback=lambda run: True, **SETTINGS)
    monkeypatch.setattr(session, "create_initial_policy", None)
    rpgrad.resume(tmp_path / "resumed", start_from=proportional_rule if start_type == "rule" else None)
    assert read_run_snapshot(tmp_path / "resumed") == read_run_snapshot(tmp_path / "uninterrupted")
    assert rpgrad.load(tmp_path / "resumed").gain == expected_run.gain
    assert expected_run.gain or start_type == "policy"
