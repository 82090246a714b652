"""The overhead of storing a run, and the latency of `Agent.act`."""

import argparse
import functools
import tempfile
import time
import timeit

import gymnasium as gym

import rpgrad
from rpgrad.runs.storage.writer import RunWriter

TRAINING_CASES: list[tuple[str, int, dict]] = [
    ("rpgrad/Pendulum", 200_000, {}),
    ("rpgrad/Pendulum", 5_000_000, {}),
    ("rpgrad/Pendulum", 1_000_000, {"rollouts": 4, "update": "plain", "step_size": 1e-5, "critic": False}),
    ("Pendulum-v1", 200_000, {}),
]
LATENCY_ENVS = ["Pendulum-v1", "CartPole-v1", "Taxi-v4", "Blackjack-v1"]


class WriterTimer:
    """Accumulates the time in the methods of `RunWriter`, counting nested calls once."""

    def __init__(self):
        self.seconds, self.is_running = 0.0, False
        for name in ("write_manifest", "write_initial_checkpoint", "record_state", "save_checkpoint"):
            setattr(RunWriter, name, self.wrap_method(getattr(RunWriter, name)))

    def wrap_method(self, method):
        @functools.wraps(method)
        def call_with_timer(*arguments, **keywords):
            is_outermost = not self.is_running
            self.is_running = True
            start_time = time.perf_counter()
            method(*arguments, **keywords)
            if is_outermost:
                self.seconds += time.perf_counter() - start_time
                self.is_running = False

        return call_with_timer


def print_storage_table(scale):
    print("| env | steps | updates a second | training, s | storing, ms | share |\n|---|---|---|---|---|---|")
    timer = WriterTimer()
    for env, steps, settings in TRAINING_CASES:
        timer.seconds = 0.0
        with tempfile.TemporaryDirectory(dir=".") as run_directory:  # /tmp may be a tmpfs
            run = rpgrad.train(env, gamma=0.97, steps=round(steps * scale), out=run_directory, **settings)
        cells = f"{run.seconds:.2f} | {1000 * timer.seconds:.0f} | {timer.seconds / run.seconds:.1%}"
        name = f"{env}, the smallest updates" if settings else env
        print(f"| {name} | {run.steps:,} | {run.updates / run.seconds:,.0f} | {cells} |", flush=True)


def print_latency_table():
    print("| policy for | one `act`, µs |\n|---|---|")
    for env in LATENCY_ENVS:
        policy = rpgrad.train(env, gamma=0.9, steps=1, score=False).policy
        observation, info = gym.make(env).reset(seed=0)
        act = functools.partial(policy.act, observation, mask=info.get("action_mask"))
        print(f"| {env} | {min(timeit.repeat(act, number=200, repeat=50)) / 200 * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a multiplier of the step budgets")
    print_storage_table(parser.parse_args().scale)
    print()
    print_latency_table()
