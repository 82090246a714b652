"""Time 32 seeds of compiled Pendulum to a return of −200, against vmapped rejax: cold processes on one core (Linux).

    python benchmarks/many_seeds.py

Vmapped seeds all train until the slowest reaches the threshold, and a few of rejax's take very long. It is stopped
after --peer-steps, which can only shorten its time, and is also timed until half its seeds reach the threshold.
rpgrad is timed with each seed stopping independently, and as a sweep that also stores, evaluates and ranks the runs.
"""

import argparse
import os
import sys
import tempfile
from statistics import median

from contestants.registry import CONTESTANTS_DIRECTORY, ensure_peer_python
from race import SINGLE_THREAD_ENVIRONMENT, run_process


def time_method(python, method, *arguments):
    """Run contestants/seeds.py. Return its total seconds, and the sorted steps and seconds to the threshold."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, **SINGLE_THREAD_ENVIRONMENT, "RPGRAD_CACHE_DIR": cache_directory}
        result = run_process([str(python), str(CONTESTANTS_DIRECTORY / "seeds.py"), method, *arguments], environment)
    if "error" in result:
        sys.exit(f"The method {method} failed with {result['error']}.")
    total_seconds = result["process_s"] - result["scoring_s"]
    seconds_to_threshold = [total_seconds - remaining_seconds for remaining_seconds in result["since_arrival_s"]]
    return total_seconds, sorted(filter(None, result["steps"])), seconds_to_threshold


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--peer-steps", type=int, default=100_000)
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.sched_setaffinity(0, {options.core})
    seeds_argument = f"--seeds={options.seeds}"
    peer_seconds, step_counts, seconds_to_threshold = time_method(
        ensure_peer_python("rejax"), "rejax_vmapped", seeds_argument, f"--steps={options.peer_steps}"
    )
    rows = {f"rejax PPO, vmapped, at most {options.peer_steps:,} steps": (peer_seconds, step_counts)}
    if len(step_counts) >= (half_count := (options.seeds + 1) // 2):
        rows["the same, until half are there"] = seconds_to_threshold[half_count - 1], step_counts[:half_count]
    seconds, step_counts, _ = time_method(sys.executable, "rpgrad_train", seeds_argument)
    rows["`train`, each seed stopping at −200"] = seconds, step_counts
    step_budget = min(max(step_counts), options.peer_steps)
    seconds, _, _ = time_method(sys.executable, "rpgrad_sweep", seeds_argument, f"--steps={step_budget}")
    rows[f"`sweep`, {step_budget:,} steps for all"] = seconds, [count for count in step_counts if count <= step_budget]
    print("| | seeds that got there | steps, median | steps, most | seconds | share of rejax's |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (seconds, step_counts) in rows.items():
        cells = f"{len(step_counts)} | {median(step_counts or [0]):,.0f} | {max(step_counts, default=0):,}"
        print(f"| {name} | {cells} | {seconds:.1f} | {seconds / peer_seconds:.2f} |")


if __name__ == "__main__":
    main()
