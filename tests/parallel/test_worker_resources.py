"""Workers close envs that own threads and processes, and inherit the caller's configuration."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import jax
import pytest
from faulty_envs import (
    Drift,
    ResourceOwner,
    allocate_memory,
    is_alive,
    list_open_envs,
    list_worker_pids,
    read_configuration,
    run_serialized_task,
)

import rpgrad
from rpgrad.parallel.launch import open_pool
from rpgrad.parallel.tasks import serialize_task

SCRIPT = """
import dataclasses, multiprocessing, gymnasium as gym, rpgrad

@dataclasses.dataclass
class Reply:
    reward: float

def serve(connection):
    for action in iter(connection.recv, None):
        connection.send(Reply(float(action)))

class ServerEnv(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self):
        self.connection, child_connection = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=serve, args=(child_connection,))
        self.process.start()
        child_connection.close()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.connection.send(int(action))
        return 0, self.connection.recv().reward, True, False, {}

    def close(self):
        self.connection.send(None)
        self.process.join()

if __name__ == "__main__":
    gym.register("Server-v0", entry_point="__main__:ServerEnv")
    print(rpgrad.evaluate(lambda: gym.make("Server-v0"), lambda _: 1, gamma=0.9, rollouts=8, workers=2).mean)
"""


@pytest.fixture(scope="module")
def pool():
    with open_pool(b"", 1, None) as pool:
        yield pool


def call_in_worker(pool, function):
    ((_, result),) = pool.iter_results(run_serialized_task, [serialize_task("The function", function, None)])
    return result


def test_worker_inherits_thread_local_jax_options(pool, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    default_configuration = read_configuration()
    with jax.enable_x64(True), jax.default_prng_impl("rbg"), jax.default_device(jax.devices()[0]):
        array = jax.numpy.array(1 + 1e-12)
        assert call_in_worker(pool, partial(float, array)) == 1 + 1e-12
        assert call_in_worker(pool, read_configuration) == (read_configuration()[0], "false")
        assert read_configuration()[0] != default_configuration[0]
    assert call_in_worker(pool, read_configuration)[0] == default_configuration[0]


def test_worker_inherits_registered_ids_despite_an_unpicklable_one(pool, monkeypatch):
    for env_id, arguments in {"Paused-v0": {"pause": 3}, "Locked-v0": {"noise_fn": threading.Lock()}}.items():
        monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, Drift, kwargs=arguments))
    assert call_in_worker(pool, lambda: gym.make("Paused-v0", disable_env_checker=True).unwrapped.pause) == 3


def test_worker_whose_memory_grows_is_not_restarted(pool):
    assert len({pid for _, pid in pool.iter_results(allocate_memory, [0, 400_000_000, 0])}) == 1


def test_env_from_the_main_script_can_use_multiprocessing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    stdout = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=240)
    assert float(stdout) == pytest.approx(1)


def test_envs_are_closed_and_leaked_threads_and_processes_are_ended(pid_directory):
    rpgrad.evaluate(ResourceOwner, lambda x: -x, gamma=0.5, workers=2, env_args={"pid_directory": pid_directory})
    assert not list_open_envs(pid_directory)
    assert len(list_worker_pids(pid_directory)) >= 4
    assert not any(map(is_alive, list_worker_pids(pid_directory) - {os.getpid()}))


def test_crash_with_a_surviving_child_is_detected_and_the_busy_worker_closes_its_envs(pid_directory):
    env_args = {"pid_directory": pid_directory, "fault": "crashes_once_or_stalls"}
    with pytest.raises(rpgrad.RunError, match=r"worker process ended \(SIGKILL"):
        rpgrad.evaluate(ResourceOwner, lambda x: -x, workers=2, env_args=env_args)
    assert set(list_open_envs(pid_directory)) == {int(Path(pid_directory.with_name("killed")).read_text())}
    assert not any(map(is_alive, list_worker_pids(pid_directory) - {os.getpid()}))
