"""No error, lock file or change to the file system loses a run or overwrites another."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from stored_runs import QUICK_SETTINGS, Drift, read_run_snapshot

import rpgrad
from rpgrad.runs.storage import directory_handle, writer
from rpgrad.runs.storage.atomic_write import write_atomically

SETTINGS = {"steps": 1500, "score": False, **QUICK_SETTINGS}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return rpgrad.train(Drift, out=tmp_path_factory.mktemp("reference"), **SETTINGS)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def call_after_first_update(function):
    def callback(run):
        if run.updates == 1:
            function()

    return callback


def raise_no_space_error(_descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize("error_type", [rpgrad.RunError, ZeroDivisionError, KeyboardInterrupt])
def test_any_exception_carries_the_run(out, error_type):
    def raise_error():
        raise error_type

    with pytest.raises(error_type) as caught:
        rpgrad.train(Drift, out=out, callback=call_after_first_update(raise_error), **SETTINGS)
    assert caught.value.run.updates == 1


def test_full_disk_error_carries_the_trained_policy(reference_run, monkeypatch):
    callback = call_after_first_update(lambda: monkeypatch.setattr(os, "fsync", raise_no_space_error))
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_SECONDS", 1e6)
    with pytest.raises(rpgrad.RunError, match=r"No space.*from step 0,") as caught:
        rpgrad.train(Drift, out="run", callback=callback, **SETTINGS)
    assert caught.value.run.policy.parameters.tolist() == reference_run.policy.parameters.tolist()


def test_full_disk_error_on_resume_gives_the_stored_step(reference_run, monkeypatch):
    shutil.copytree(reference_run.folder, "run")
    monkeypatch.setattr(os, "fsync", raise_no_space_error)
    with pytest.raises(rpgrad.RunError, match=f"from step {reference_run.steps:,},"):
        rpgrad.resume("run", steps=3000, env=Drift)
    assert read_files("run") == read_files(reference_run.folder)


def test_writer_follows_its_renamed_directory(reference_run, tmp_path):
    def rename_and_replace():
        Path("run").rename("archived")
        shutil.copytree(reference_run.folder, "run")

    run = rpgrad.train(Drift, out="run", seed=1, callback=call_after_first_update(rename_and_replace), **SETTINGS)
    assert read_files("run") == read_files(reference_run.folder)
    assert rpgrad.load("archived").history == run.history
    assert run.folder == (tmp_path / "archived" if sys.platform == "linux" else None)


@pytest.mark.parametrize("deletes_directory", [True, False])
def test_writer_does_not_modify_a_run_that_replaced_its_own(reference_run, deletes_directory):
    def replace_run():
        if deletes_directory:
            shutil.rmtree("run")
        shutil.copytree(reference_run.folder, "run", dirs_exist_ok=True)

    with pytest.raises(rpgrad.RunError, match="deleted or replaced") as caught:
        rpgrad.train(Drift, out="run", seed=1, callback=call_after_first_update(replace_run), **SETTINGS)
    assert caught.value.run.updates >= 1
    assert read_files("run") == read_files(reference_run.folder)


@pytest.mark.parametrize("remove_directory", [shutil.rmtree, lambda path: Path(path).rename("archived")])
def test_rollback_does_not_delete_a_run_that_replaced_its_own(reference_run, remove_directory):
    class ReplacingEnv(Drift):
        def __init__(self):
            remove_directory("run")
            shutil.copytree(reference_run.folder, "run")
            raise ConnectionError

    with pytest.raises(rpgrad.InputError):
        rpgrad.train(ReplacingEnv, out="run", **SETTINGS)
    assert read_files("run") == read_files(reference_run.folder)


def test_deleted_metrics_file_is_rewritten(reference_run, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    rpgrad.train(Drift, out="run", callback=call_after_first_update(Path("run/metrics.jsonl").unlink), **SETTINGS)
    assert read_run_snapshot("run") == read_run_snapshot(reference_run.folder)


def test_resume_keeps_an_unreadable_checkpoint(reference_run):
    shutil.copytree(reference_run.folder, "run")
    Path("run/checkpoint.npz").write_bytes(b"unreadable")
    rpgrad.resume("run", env=Drift)
    assert Path("run/checkpoint.npz.corrupt").read_bytes() == b"unreadable"
    assert read_run_snapshot("run") == read_run_snapshot(reference_run.folder)


@pytest.mark.parametrize(
    "create_lock",
    [
        lambda path: path.hardlink_to("notes.txt"),
        lambda path: path.symlink_to("../notes.txt"),
        lambda path: path.symlink_to("../missing.txt"),
        Path.mkdir,
        os.mkfifo,
    ],
    ids=["file", "symlink", "dangling symlink", "directory", "fifo"],
)
def test_leftover_lock_is_neither_modified_nor_blocking(create_lock):
    Path("notes.txt").write_text("notes")
    Path("run").mkdir()
    create_lock(Path("run/lock"))
    with pytest.raises(rpgrad.InputError, match="Unknown env"):
        rpgrad.train("Pendulm-v1", out="run")
    assert os.listdir("run") == ["lock"]  # noqa: PTH208
    with writer.create_run_directory(Path("run")), pytest.raises(rpgrad.InputError, match="another process"):
        rpgrad.train(Drift, out="run")
    assert Path("notes.txt").read_text() == "notes"
    assert not Path("missing.txt").exists()


def test_deleting_the_lock_file_admits_no_second_writer():
    with writer.create_run_directory(Path("run")), pytest.raises(rpgrad.InputError, match="another process"):
        Path("run/lock").unlink()
        rpgrad.train(Drift, out="run")


def test_forked_child_of_a_killed_writer_does_not_hold_the_lock():
    script = """
import os, pathlib, signal, sys
from rpgrad.runs.storage.directory_handle import DirectoryHandle
with DirectoryHandle.open(pathlib.Path()) as directory, directory.lock("lock"):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() and process.wait() == -signal.SIGKILL
        assert rpgrad.train(Drift, out=".", **SETTINGS).updates


@pytest.mark.parametrize("has_descriptors", [True, False], ids=["posix", "windows"])
def test_env_that_changes_the_working_directory(reference_run, tmp_path, monkeypatch, has_descriptors):
    class ChangingEnv(Drift):
        def __init__(self):
            super().__init__()
            os.chdir(tmp_path / "model")

    monkeypatch.setattr(directory_handle, "_HAS_DIRECTORY_DESCRIPTORS", has_descriptors)
    Path("model").mkdir()
    run = rpgrad.train(ChangingEnv, out="run", callback=lambda run: True, **SETTINGS)
    assert rpgrad.load(run.folder).updates == 1
    os.chdir(tmp_path)
    run = rpgrad.resume("run", env=ChangingEnv)
    assert read_run_snapshot(run.folder)["metrics"] == read_run_snapshot(reference_run.folder)["metrics"]
    assert not list((tmp_path / "model").iterdir())


def test_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert rpgrad.train(Drift, out="~/run", **SETTINGS).folder == rpgrad.load("~/run").folder == tmp_path / "home/run"


def test_directory_is_synced_after_the_rename(monkeypatch):
    syncs = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: syncs.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), Path("a").exists()))
    )
    with write_atomically(Path("a")) as file:
        file.write(b"content")
    assert syncs == [(False, False), (True, True)]
