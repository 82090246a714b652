"""An env and helpers for the tests of stored runs.

`python tests/stored_runs.py` writes the fixture of the current format. Never regenerate the fixture of a released
format, since every later version must load it as it was written.
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np

import rpgrad
from rpgrad.runs.storage.checkpoint import Checkpoint
from rpgrad.runs.storage.migrations import FORMAT

FIXTURE_DIRECTORY = Path(__file__).parent / "runs" / "fixtures"
QUICK_SETTINGS = {"gamma": 0.9, "hidden": (8,)}
_NONDETERMINISTIC_KEYS = ("seconds", "compile_seconds", "out")


class Drift(gym.Env):
    """Regulate a noisy state to 0. The observation is 1000 + state / 100, so a policy needs its normaliser."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(10, 30, (1,))

    def __init__(self, truncation_step=None):
        self.truncation_step = truncation_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal()
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.state = 0.8 * self.state + (action[0] - 20) / 10 + self.np_random.normal(0, 0.3)
        self.step_count += 1
        truncated = self.step_count == self.truncation_step
        return self.get_observation(), -(self.state**2), False, truncated, {"error": abs(self.state)}

    def get_observation(self):
        return np.array([1000 + self.state / 100], np.float32)


def proportional_rule(observation):
    return np.clip(20 - 500 * (observation - 1000), 10, 30)


def read_run_snapshot(run_directory):
    """Return the deterministic contents of `run_directory`, in a form that `==` compares bitwise."""
    run = rpgrad.load(run_directory)
    checkpoint = Checkpoint.read(Path(run_directory, "checkpoint.npz"))
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return {
        "summary": _drop_nondeterministic_keys(run.to_json()),
        "metrics": json.dumps([_drop_nondeterministic_keys(json.loads(line)) for line in lines]),
        "state": json.dumps(checkpoint.state.data),
        "arrays": {name: array.tobytes() for name, array in checkpoint.state.arrays.items()},
    }


def _drop_nondeterministic_keys(data):
    return {name: value for name, value in data.items() if name not in _NONDETERMINISTIC_KEYS}


def write_fixture():
    run_directory = FIXTURE_DIRECTORY / f"format-{FORMAT}"
    shutil.rmtree(run_directory, ignore_errors=True)
    run = rpgrad.train("rpgrad/Pendulum", steps=20_000, critic=False, out=run_directory, **QUICK_SETTINGS)
    for name in ("lock", "previous.npz"):
        (run_directory / name).unlink(missing_ok=True)
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    expected = {"observations": observations, "actions": run.policy.act_batch(observations), "value": run.value.mean}
    (run_directory / "expected.json").write_text(json.dumps(expected, default=np.ndarray.tolist) + "\n")


if __name__ == "__main__":
    write_fixture()
