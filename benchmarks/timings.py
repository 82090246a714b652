"""Seconds for each public call and command, and how training time scales with the problem size (Linux).

python benchmarks/timings.py calls
python benchmarks/timings.py commands
python benchmarks/timings.py growth
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import rpgrad

ENV, GAMMA = "rpgrad/MachineReplacement", 0.97
RULES_MODULE = "def limit(observation, wear=6):\n    return int(observation[0] >= wear)\n"
SWEEP_TOML = f'env = "{ENV}"\nsteps = 50_000\n[grid]\nseed = [0, 1, 2, 3]\n'
COMMANDS = [
    "--help",
    "envs",
    f"check {ENV}",
    f"train {ENV} --gamma {GAMMA} --steps 50_000 --out run",
    "resume run --steps 100_000",
    "evaluate run",
    "compare run rules:limit",
    f"tune {ENV} rules:limit --gamma {GAMMA} --parameter wear=6,0,15",
    "certify run",
    f"audit {ENV} --gamma {GAMMA}",
    "report run",
    "export run --onnx policy.onnx",
    f"solve {ENV} --gamma {GAMMA}",
    "sweep sweep.toml --out sweep",
]


def measure_seconds(function, *arguments, **keywords):
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def should_replace(observation, wear=6):
    return int(observation[0] >= wear)


def print_call_table():
    unique_names, run_directories = map(str, count()), {}
    policy = rpgrad.train(ENV, GAMMA, 20_000, policy="linear", score=False).policy

    def train_and_store(steps):
        run_directories[steps] = rpgrad.train(ENV, GAMMA, steps, out=next(unique_names)).folder

    def bind_policies(function, *policies):
        return lambda rollouts: function(ENV, *policies, gamma=GAMMA, rollouts=rollouts)

    def run_sweep(seed_count):
        grid = {"seed": [*range(seed_count)]}
        rpgrad.sweep({"env": ENV, "gamma": GAMMA, "steps": 20_000, "grid": grid}, next(unique_names))

    benchmarks = {
        "train": (100_000, "steps", train_and_store),
        "load": (100_000, "steps stored", lambda steps: rpgrad.load(run_directories[steps])),
        "report": (100_000, "steps stored", lambda steps: rpgrad.report(run_directories[steps])),
        "export": (
            100_000,
            "steps stored",
            lambda steps: rpgrad.export(run_directories[steps], onnx=f"{next(unique_names)}.onnx"),
        ),
        "resume": (
            100_000,
            "steps more",
            lambda steps: rpgrad.resume(run_directories[steps], steps + rpgrad.load(run_directories[steps]).steps),
        ),
        "evaluate": (2000, "rollouts", bind_policies(rpgrad.evaluate, policy)),
        "compare": (200, "rollouts, with a function", bind_policies(rpgrad.compare, policy, should_replace)),
        "gradient": (2000, "rollouts", bind_policies(rpgrad.gradient, policy)),
        "certify": (2000, "rollouts", bind_policies(rpgrad.certify, policy)),
        "audit": (500, "rollouts", bind_policies(rpgrad.audit, policy)),
        "sample": (2000, "rollouts", bind_policies(rpgrad.sample, policy)),
        "tune": (
            20_000,
            "steps",
            lambda steps: rpgrad.tune(ENV, should_replace, {"wear": (6, 0, 15)}, gamma=GAMMA, steps=steps),
        ),
        "solve": (10_000, "states", lambda states: rpgrad.solve(ENV, GAMMA, env_args={"max_wear": states - 1})),
        "check": (1000, "steps", lambda steps: rpgrad.check(ENV, steps=steps)),
        "sweep": (2, "runs", run_sweep),
    }
    print("| call | size | first, s | again, s | ten times the size, s |\n|---|---|--:|--:|--:|")
    for name, (size, unit, function) in benchmarks.items():
        cells = " | ".join(f"{measure_seconds(function, call_size):.3f}" for call_size in (size, size, 10 * size))
        print(f"| `{name}` | {size:,} {unit} | {cells} |", flush=True)


def print_command_table():
    arguments_by_label = {'python -c "import rpgrad"': ["-c", "import rpgrad"]}
    arguments_by_label |= {
        f"rpgrad {line.replace(ENV, 'ENV')}": ["-m", "rpgrad", *shlex.split(line)] for line in COMMANDS
    }
    for directory in map(Path, ("cold", "warm")):
        directory.mkdir()
        (directory / "rules.py").write_text(RULES_MODULE)
        (directory / "sweep.toml").write_text(SWEEP_TOML)
    print("| command | cold cache, s | warm cache, s |\n|---|--:|--:|")
    for name, arguments in arguments_by_label.items():
        environment = os.environ | {"RPGRAD_CACHE_DIR": tempfile.mkdtemp(dir=Path.cwd())}
        command = [sys.executable, *arguments]
        run_command = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
        cells = " | ".join(f"{measure_seconds(run_command, cwd=directory):.2f}" for directory in ("cold", "warm"))
        print(f"| `{name}` | {cells} |", flush=True)


def make_lqg(size):
    """Return an LQG problem with `size` state coordinates and one input that drives them equally."""
    return rpgrad.LQG(A=0.9 * np.eye(size), B=np.full((size, 1), 0.2), Q=1 / size, R=0.1, noise=0.1, start=1)


def measure_training(env, gamma, steps, keywords):
    env = make_lqg(env) if isinstance(env, int) else env
    run = rpgrad.train(env, gamma, steps, seed=101, **keywords)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    result = f"episode return {run.episode_return.mean:.0f}" if run.episode_return else f"value {run.value.mean:.1f}"
    return f"{run.steps:,} | {run.seconds:.2f} | {1e6 * run.seconds / run.steps:.1f} | {peak_mb:.0f} | {result}"


def print_growth_table():
    jobs = {
        "CartPole, γ 0.99": ("rpgrad/CartPole", 0.99, 200_000, {}),
        "CartPole, γ 0.999": ("rpgrad/CartPole", 0.999, 2_000_000, {}),
        "Pendulum, γ 0.999": ("rpgrad/Pendulum", 0.999, 5_000_000, {}),
        "Pendulum, γ 0.97, 200 rollouts a batch": ("rpgrad/Pendulum", 0.97, 500_000, {"rollouts": 200}),
        "Pendulum, γ 0.97, 2,000 rollouts a batch": ("rpgrad/Pendulum", 0.97, 5_000_000, {"rollouts": 2000}),
        "LQG, γ 0.97, 10 observations": (10, 0.97, 500_000, {}),
        "LQG, γ 0.97, 100 observations": (100, 0.97, 500_000, {}),
    }
    print("| compiled job | steps | training s | µs a step | peak MB | result |\n|---|--:|--:|--:|--:|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, job in jobs.items():
            print(f"| {name} | {pool.submit(measure_training, *job).result()} |", flush=True)


def main():
    tables = {"calls": print_call_table, "commands": print_command_table, "growth": print_growth_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    print_table = tables[parser.parse_args().table]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        os.environ["RPGRAD_CACHE_DIR"] = str(Path(working_directory, "cache"))
        print_table()


if __name__ == "__main__":
    main()
