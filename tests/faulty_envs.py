"""An env with fault injection, and helpers for testing how worker processes handle the faults."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import psutil

from rpgrad.parallel import watchdog
from rpgrad.parallel.tasks import deserialize_task

_FAULT_STEP = 3
_allocated_arrays = []


class Drift(gym.Env):
    """A controlled random walk with a quadratic cost, which terminates when its distance from 0 exceeds 3.

    Args:
        fault: the key in `_FAULTS` of the fault to inject at step 3 of each episode.
        pid_directory: a directory in which each process that takes a step creates a file named by its PID.
        noise_fn: a function that replaces the env's own Gaussian noise.
        pause: the seconds to sleep in each step.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, fault=None, pid_directory=None, noise_fn=None, pause=0.0):
        self.fault, self.pid_directory, self.noise_fn, self.pause = fault, pid_directory, noise_fn, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.normal(size=1), 0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        if self.pid_directory and self.step_count == 1:
            Path(self.pid_directory, str(os.getpid())).touch()
        is_validation = self.np_random_seed <= 10  # it runs in one worker, with seeds 0 to 10
        if self.fault and self.step_count == _FAULT_STEP and not is_validation:
            _FAULTS[self.fault](self)
        if self.pause:
            time.sleep(self.pause)
        self.position = self.position + 0.5 * action + 0.3 * (self.noise_fn or self.np_random.normal)()
        return self.position.astype(np.float32), -float(self.position[0] ** 2), abs(self.position[0]) > 3, False, {}


class ResourceOwner(Drift):
    """Owns a thread until `close`. In a worker it also prints, and leaks another thread and a child process."""

    def __init__(self, pid_directory, fault=None):
        super().__init__(fault, pid_directory)
        self.marker_path = Path(pid_directory).with_name(f"open-{os.getpid()}-{id(self)}")
        self.marker_path.touch()
        self.close_event = threading.Event()
        self.thread = threading.Thread(target=self.close_event.wait)
        self.thread.start()
        if watchdog.is_enabled:
            print("output of the env")
            threading.Thread(target=time.sleep, args=(600,)).start()
            child_pid = os.posix_spawnp("sleep", ["sleep", "600"], os.environ)  # inherits the worker's descriptors
            Path(pid_directory, str(child_pid)).touch()

    def close(self):
        self.close_event.set()
        self.thread.join()
        self.marker_path.unlink(missing_ok=True)


def list_open_envs(pid_directory):
    """Return the PID of the process of each `ResourceOwner` that was not closed."""
    return [int(path.name.split("-")[1]) for path in pid_directory.parent.glob("open-*")]


def run_serialized_task(_shared_payload, payload):
    return deserialize_task(payload)()


def allocate_memory(_shared_payload, byte_count):
    """Hold `byte_count` bytes until loky has checked the memory, which it does once a second. Return the PID."""
    _allocated_arrays.append(np.ones(byte_count, np.uint8))
    time.sleep(1.1 if byte_count else 0)
    return os.getpid()


def read_configuration():
    return jax.random.normal(jax.random.key(0), (2,)).tolist(), os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")


def _crash_once_or_stall(env):
    """Stall in the first worker that calls this, and kill the second."""
    if not watchdog.is_enabled:
        return
    try:
        Path(env.pid_directory).with_name("stalled").touch(exist_ok=False)
    except FileExistsError:
        Path(env.pid_directory).with_name("killed").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    _block_in_retry_loop(env)


def _raise_key_error(env):
    raise KeyError("no such valve")


def _block_in_retry_loop(env):
    while True:
        try:
            time.sleep(600)
        except Exception:
            continue


def _block_in_native_code(env):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    ctypes.PyDLL(None).sleep(600)  # holds the GIL


def _spawn_child_and_block(env):
    child = subprocess.Popen(["sleep", "600"])
    Path(env.pid_directory, str(child.pid)).touch()
    Path(env.pid_directory).with_name("stalled").touch()
    _block_in_native_code(env)


def _kill_process_once(env):
    """Kill the first process that calls this, and no other."""
    try:
        Path(env.pid_directory).with_name("killed").touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


_FAULTS = {
    "raises": _raise_key_error,
    "exits": lambda env: sys.exit(7),
    "crashes": lambda env: os._exit(9),
    "stalls": _block_in_retry_loop,
    "stalls_natively": _block_in_native_code,
    "stalls_with_a_child": _spawn_child_and_block,
    "crashes_once_or_stalls": _crash_once_or_stall,
    "is_killed_once": _kill_process_once,
}


def list_worker_pids(pid_directory):
    return {int(path.name) for path in pid_directory.iterdir()}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    """Return whether `condition()` becomes true. The timeout of 2 minutes only keeps a failing test from hanging."""
    for _ in range(2400):
        if condition():
            return True
        time.sleep(0.05)
    return False
