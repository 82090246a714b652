"""CPU time of short whole processes, and of steps with a plain function on a compiled env (Linux).

python benchmarks/startup.py processes
python benchmarks/startup.py functions

To compare two versions, run each table with PYTHONPATH set to either's `src`.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rpgrad

TABLE_CSV = "idstatefrom,idaction,idstateto,probability,reward\n0,0,1,1,1\n0,1,0,1,0.3\n1,0,0,1,0\n"
BASELINE = "-c 'import jax'"
PYTHON_ARGUMENTS = [
    BASELINE,
    "-m rpgrad export run --onnx policy.onnx",
    "-m rpgrad solve table.csv --gamma 0.9",
    """-c 'import rpgrad; rpgrad.load("run").policy.act([0, 0, 0, 0])'""",
    """-c 'import rpgrad; rpgrad.train("rpgrad/Pendulum", 0.9, 1000, score=False)'""",
]


def measure_process_seconds(arguments):
    def get_child_seconds():
        times = os.times()
        return times.children_user + times.children_system

    start_seconds = get_child_seconds()
    subprocess.run([sys.executable, *shlex.split(arguments)], check=True, capture_output=True)
    return get_child_seconds() - start_seconds


def measure_step_seconds(call):
    start_seconds = time.process_time()
    step_count = call().steps
    return (time.process_time() - start_seconds) / step_count


def measure_minima(measure, jobs, repeat_count):
    """Return the minimum for each job over interleaved rounds. One further round fills the caches."""
    rounds = [list(map(measure, jobs)) for _ in range(1 + repeat_count)]
    return list(map(min, zip(*rounds[1:], strict=True)))


def print_process_table(repeat_count):
    Path("table.csv").write_text(TABLE_CSV)
    rpgrad.train("rpgrad/CartPole", 0.9, 1000, out="run", score=False)
    minima = measure_minima(measure_process_seconds, PYTHON_ARGUMENTS, repeat_count)
    print("| python … | CPU s | ÷ importing JAX |\n|---|--:|--:|")
    for arguments, seconds in zip(PYTHON_ARGUMENTS, minima, strict=True):
        print(f"| `{arguments}` | {seconds:.2f} | {seconds / minima[PYTHON_ARGUMENTS.index(BASELINE)]:.2f} |")


def order_up_to_level(observation):
    return min(max(8 - int(observation[0]) - int(observation[1]), 0), 10)


def damp_velocity(observation):
    return -observation[2:]


def should_replace(observation, wear):
    return int(observation[0] >= wear)


def print_function_table(repeat_count):
    calls = {
        "`evaluate`, PerishableInventory": lambda: rpgrad.evaluate(
            "rpgrad/PerishableInventory", order_up_to_level, 0.97
        ),
        "`evaluate`, Pendulum": lambda: rpgrad.evaluate("rpgrad/Pendulum", damp_velocity, 0.9),
        "`tune`, MachineReplacement": lambda: rpgrad.tune(
            "rpgrad/MachineReplacement", should_replace, {"wear": (6, 0, 15)}, 0.97, 30_000, score=False
        ),
    }
    print("| call | µs a step |\n|---|--:|")
    for name, seconds in zip(calls, measure_minima(measure_step_seconds, calls.values(), repeat_count), strict=True):
        print(f"| {name} | {1e6 * seconds:.1f} |")


def main():
    tables = {"processes": print_process_table, "functions": print_function_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        os.environ["RPGRAD_CACHE_DIR"] = str(Path(working_directory, "cache"))
        tables[arguments.table](arguments.repeats)


if __name__ == "__main__":
    main()
