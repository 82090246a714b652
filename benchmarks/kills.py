"""Kill a run with SIGKILL at random times, resume it each time, and compare the result with an uninterrupted run."""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from stored_runs import read_run_snapshot

import rpgrad

ENVS_BY_SAMPLER = {"compiled": "rpgrad/Pendulum", "host": "Pendulum-v1"}
# With a checkpoint after every update, far more kills interrupt a checkpoint write than they would in practice.
TRAINING_SCRIPT = """
import pathlib, sys, unittest.mock, rpgrad, rpgrad.runs.storage.writer as writer
unittest.mock.patch.multiple(writer, CHECKPOINT_INTERVAL_SECONDS=0, _MAX_CHECKPOINT_TIME_FRACTION=float("inf")).start()
env, run_directory = sys.argv[1:]
print_steps = lambda run: print(run.steps, flush=True)
if pathlib.Path(run_directory, "run.json").exists():
    rpgrad.resume(run_directory, callback=print_steps)
else:
    rpgrad.train(env, gamma=0.97, steps=10**9, out=run_directory, callback=print_steps)
"""


def start_and_kill_run(env, run_directory, rng):
    """Kill a training process within 0.25 s of its first update.

    Return whether that interrupted a file write, and whether the last checkpoint is from the off-policy phase.
    """
    with subprocess.Popen(
        [sys.executable, "-c", TRAINING_SCRIPT, env, run_directory], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout is not None
        process.stdout.readline()
        time.sleep(rng.uniform(0, 0.25))
        process.kill()
    if process.returncode != -signal.SIGKILL:
        sys.exit(f"The run on env={env} exited before SIGKILL, with status {process.returncode}.")
    phases = rpgrad.load(run_directory).phases
    return any(run_directory.glob("*.partial")), bool(phases) and phases[-1].learner == "off-policy"


def main(kill_count, seed):
    print(
        "| sampler | kills | in a checkpoint | off-policy | updates | equal to the unbroken run |\n" + "|---" * 6 + "|"
    )
    rng, all_equal = random.Random(seed), True
    for sampler, env in ENVS_BY_SAMPLER.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            killed_directory = Path(temporary_directory, "killed")
            reference_directory = Path(temporary_directory, "reference")
            outcomes = [start_and_kill_run(env, killed_directory, rng) for _ in range(kill_count)]
            counts = " | ".join(str(sum(flags)) for flags in zip(*outcomes, strict=True))
            steps = rpgrad.load(killed_directory).steps + 10_000
            run = rpgrad.resume(killed_directory, steps=steps)
            rpgrad.train(env, gamma=0.97, steps=steps, out=reference_directory)
            is_equal = read_run_snapshot(killed_directory) == read_run_snapshot(reference_directory)
            all_equal &= is_equal
        print(
            f"| {sampler} | {kill_count} | {counts} | {run.updates} | {'yes' if is_equal else 'NO'} |",
            flush=True,
        )
    return 0 if all_equal else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit(main(options.kills, options.seed))
