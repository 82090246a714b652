"""The sampling rate against the number of workers, and the latency of one communication round.

    python benchmarks/scaling.py computes    # 1 ms a step on two workers, each of which needs a free core
    python benchmarks/scaling.py waits       # 5 ms a step on eight workers
    python benchmarks/scaling.py rounds      # one round, on local workers and on Ray

Rates include learning, and exclude compilation and worker startup.
"""

import argparse
import time
from statistics import median

import gymnasium as gym
import numpy as np

import rpgrad
from rpgrad.analysis.returns import estimate_value, plan_evaluation
from rpgrad.learners.initial_policy import create_untrained_agent
from rpgrad.objectives.discounted import Discounted
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.training.settings import Settings


class SlowEnv(gym.Env):
    """A non-terminating random walk. Each step uses `cpu_seconds` of CPU time, then sleeps for `sleep_seconds`."""

    observation_space = gym.spaces.Box(-10, 10, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, cpu_seconds=0.0, sleep_seconds=0.0):
        self.cpu_seconds, self.sleep_seconds = cpu_seconds, sleep_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(4, np.float32)
        return self.position, {}

    def step(self, action):
        deadline = time.thread_time() + self.cpu_seconds
        while time.thread_time() < deadline:
            pass
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        self.position = (0.9 * self.position + self.np_random.normal(action - 0.5, 0.3, 4)).astype(np.float32)
        return self.position, -abs(float(self.position[0])), False, False, {}


def make_training_benchmark(gamma, steps, rollouts=None):
    def measure_rate(options):
        run = rpgrad.train(SlowEnv, gamma=gamma, steps=steps, rollouts=rollouts, score=False, **options)
        return run.steps / run.seconds

    return measure_rate


def make_evaluation_benchmark(gamma, rollouts):
    def measure_rate(options):
        with open_simulator(SlowEnv, Options(**options)) as simulator:
            agent = create_untrained_agent(simulator, Settings())
            simulator.sample(agent, make_one_step_requests(4 * options["workers"]))
            start_time = time.perf_counter()
            objective = Discounted(gamma)
            requests = plan_evaluation(objective, rollouts, 0, "evaluate", deterministic=False)
            estimate = estimate_value(simulator, agent, requests, objective)
            return estimate.steps / (time.perf_counter() - start_time)

    return measure_rate


# The env argument, its value, the worker count and the benchmarks of each table.
RATE_TABLES = {
    "computes": ("cpu_seconds", 0.001, 2, {
        "`train`, γ 0.99": make_training_benchmark(0.99, 10_000),
        "`train`, γ 0.9": make_training_benchmark(0.9, 6000),
        "`train`, γ 0.9, `rollouts=64`": make_training_benchmark(0.9, 6000, 64),
        "`evaluate`, γ 0.9, 128 rollouts": make_evaluation_benchmark(0.9, 128),
    }),
    "waits": ("sleep_seconds", 0.005, 8, {
        "`train`, γ 0.9": make_training_benchmark(0.9, 2000),
        "`train`, γ 0.9, `rollouts=64`": make_training_benchmark(0.9, 4000, 64),
        "`evaluate`, γ 0.9, 64 rollouts": make_evaluation_benchmark(0.9, 64),
    }),
}  # fmt: skip
BATCH_SECONDS = (0.1, 1, 10, 100)


def print_rate_table(table_name, ray):
    env_argument, seconds, workers, benchmarks = RATE_TABLES[table_name]
    print(f"| Each step {table_name} {1000 * seconds:g} ms | Steps/s of one worker | Steps/s of {workers} | Ratio |")
    print("|---|--:|--:|--:|")
    for label, measure_rate in benchmarks.items():
        serial_rate = measure_rate({"env_args": {env_argument: seconds}, "workers": 1})
        parallel_rate = measure_rate({"env_args": {env_argument: seconds}, "workers": workers, "ray": ray})
        print(
            f"| {label} | {serial_rate:,.0f} | {parallel_rate:,.0f} | {parallel_rate / serial_rate:.2f} |", flush=True
        )


def make_one_step_requests(rollout_count):
    return Requests.of(make_rng(0, "round"), np.zeros(rollout_count))


def measure_overheads(workers, ray):
    """Return the startup seconds, and the median seconds to send each worker a new policy and 8 one-step rollouts."""
    start_time = time.perf_counter()
    with open_simulator(SlowEnv, Options(workers=workers, ray=ray)) as simulator:
        simulator.prepare_sampling()
        startup_seconds, round_seconds = time.perf_counter() - start_time, []
        for seed in range(60):
            agent, start_time = create_untrained_agent(simulator, Settings(), seed), time.perf_counter()
            simulator.sample(agent, make_one_step_requests(8 * workers))
            round_seconds.append(time.perf_counter() - start_time)
    return startup_seconds, median(round_seconds)


def print_round_table():
    """Print the overheads and the optimal worker count for each of `BATCH_SECONDS`.

    A batch of W seconds takes W/N + cN on N workers with an overhead of c each, which is minimal at N = √(W/c).
    """
    optimum_headings = " | ".join(f"Most useful workers, W = {seconds:g} s" for seconds in BATCH_SECONDS)
    print(
        f"| Workers | Start, s | One round, ms | c, ms | {optimum_headings} |\n|---|{'--:|' * (3 + len(BATCH_SECONDS))}"
    )
    for ray in (None, "local"):
        for workers in (2, 8):
            startup_seconds, seconds = measure_overheads(workers, ray)
            seconds_per_worker = seconds / workers
            optimum_cells = " | ".join(
                f"{np.sqrt(batch_seconds / seconds_per_worker):.0f}" for batch_seconds in BATCH_SECONDS
            )
            location = "on Ray" if ray else "local"
            timing_cells = f"{startup_seconds:.1f} | {1000 * seconds:.1f} | {1000 * seconds_per_worker:.1f}"
            print(f"| {workers} {location} | {timing_cells} | {optimum_cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=[*RATE_TABLES, "rounds"])
    parser.add_argument("--ray", action="store_const", const="local", help="measure rates on a local Ray cluster")
    options = parser.parse_args()
    if options.table == "rounds":
        print_round_table()
    else:
        print_rate_table(options.table, options.ray)


if __name__ == "__main__":
    main()
