"""A failing worker or a terminated parent causes an error, and neither a hang nor an orphan process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from faulty_envs import Drift, is_alive, list_worker_pids, wait_until

import rpgrad
from rpgrad.parallel.watchdog import Watchdog

SCRIPT = """
import signal, sys, rpgrad, faulty_envs

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

class MainModuleEnv(faulty_envs.Drift):
    pass

env_args = {"pid_directory": "pids", "fault": sys.argv[1], "pause": 0.0002}
rpgrad.train(MainModuleEnv, gamma=0.9, steps=10**9, workers=2, env_args=env_args, out="run",
             callback=lambda run: open("updated", "w").close())
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "The env Drift failed: KeyError: 'no such valve'"),
        ("crashes", r"EXIT\(9\).* while running the env Drift"),
    ],
)
def test_env_failure_in_worker_is_reported(fault, message, pid_directory):
    env_args = {"fault": fault, "pid_directory": pid_directory}
    with pytest.raises(rpgrad.RunError, match=message):
        rpgrad.evaluate(Drift, lambda position: -position, workers=2, env_args=env_args)
    assert list_worker_pids(pid_directory)
    assert not any(map(is_alive, list_worker_pids(pid_directory)))


def test_timeout_applies_to_each_step_and_not_to_their_total():
    watchdog = Watchdog("Drift", 0.5)
    with watchdog.enforce_timeout():
        for _ in range(70):
            time.sleep(0.01)
            watchdog.reset_timer()
    with (
        pytest.raises(rpgrad.RunError, match=r"stalled.*test_worker_failures\.py, line \d+.*step_timeout"),
        watchdog.enforce_timeout(),
    ):
        for _ in range(1000):
            time.sleep(0.01)


@pytest.fixture
def start_script(pid_directory):
    """Start a script without a `__main__` guard in a new process group, as a shell would."""
    (working_directory := pid_directory.parent).joinpath("script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    processes = []

    def start_process(fault):
        command = [sys.executable, "script.py", fault]
        processes.append(
            subprocess.Popen(command, cwd=working_directory, env=environment, process_group=0, stderr=subprocess.PIPE)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def test_killing_parent_ends_stalled_workers_and_their_children(start_script, pid_directory):
    parent = start_script("stalls_with_a_child")
    assert wait_until(pid_directory.with_name("stalled").exists)
    assert sum(map(is_alive, list_worker_pids(pid_directory))) >= 2
    parent.kill()
    assert wait_until(lambda: not any(map(is_alive, list_worker_pids(pid_directory))))


def test_sigint_saves_run_and_ends_workers(start_script, pid_directory):
    parent = start_script("")
    assert wait_until(pid_directory.with_name("updated").exists)
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.communicate(timeout=120)[1].count(b"Traceback") == 1  # none from a worker
    assert parent.returncode == -signal.SIGINT
    assert rpgrad.load(pid_directory.with_name("run")).updates >= 1
    assert not any(map(is_alive, list_worker_pids(pid_directory)))
