"""Compare the time to a threshold return of rpgrad and tuned peers, one process at a time on one core (Linux).

Every result is appended to a JSON Lines file, and the table shows the latest result in that file for
each task, contestant and seed. So the peers can be run once, and rpgrad again after each change:

    python benchmarks/race.py
    python benchmarks/race.py --contestants rpgrad rpgrad-compiled
    python benchmarks/race.py --tasks Pendulum-v1 --seeds 1 2 3 --results /tmp/trial.jsonl
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from contestants.registry import CONTESTANTS, LONG_TASKS, SHORT_TASKS, TASKS, THRESHOLDS
from contestants.results_table import format_table, read_latest_runs

SEEDS = range(101, 111)  # held out: no contestant was tuned on these
LONG_TASK_SEEDS = SEEDS[:5]
# Scoring would otherwise take several times as long as training.
EVALUATION_OPTIONS = {task: {"episodes": 10, "growth": 1.15} for task in LONG_TASKS} | {
    "LunarLander-v3": {"growth": 1.15}
}
TRAINING_TIMEOUT_SECONDS = 150
PROCESS_TIMEOUT_SECONDS = 3600
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
CACHE_ALL_ENVIRONMENT = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_argument = parser.add_argument
    add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="TASK", help=", ".join(TASKS))
    add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    add_argument("--seeds", nargs="+", type=int, help="default: 101 to 110, or 101 to 105 on the long and slow tasks")
    add_argument("--results", type=Path, default=Path(__file__).with_name(".peers") / "results.jsonl")
    add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    add_argument("--cold-only", action="store_true", help="do not repeat each run with a warm cache")
    add_argument("--keep", action="store_true", help="skip the runs that the results file already holds")
    add_argument("--table-only", action="store_true", help="print the table without running anything")
    return parser.parse_args()


def run_process(command, environment):
    """Run `command`, and return its JSON result with the wall time of the process added as `process_s`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        result_path = Path(temporary_directory) / "result.json"
        start_time = time.perf_counter()
        try:
            subprocess.run(
                [*command, f"--out={result_path}"],
                env=environment,
                capture_output=True,
                text=True,
                check=True,
                timeout=PROCESS_TIMEOUT_SECONDS,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            print(error.stderr, file=sys.stderr)
            return {"reached": False, "error": type(error).__name__}
        return {**json.loads(result_path.read_text()), "process_s": time.perf_counter() - start_time}


def run_cold_and_warm(contestant, arguments, cold_only):
    command = [*contestant.build_command(), *arguments]
    environment = {**os.environ, **SINGLE_THREAD_ENVIRONMENT, **({} if contestant.is_rpgrad else CACHE_ALL_ENVIRONMENT)}
    environment["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")  # RLtools links its modules to libpython
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # an inherited cache would warm a cold run
    if not contestant.cache_variable:  # without compilation, cold and warm runs are identical
        return (result := run_process(command, environment)) | {"warm": result}
    with tempfile.TemporaryDirectory() as cache_directory:
        environment[contestant.cache_variable] = cache_directory
        result = run_process(command, environment)
        should_repeat = result["reached"] and not cold_only
        return result | {"warm": run_process(command, environment) if should_repeat else None}


def run_task(task, options):
    for name, contestant in CONTESTANTS.items():
        if name not in options.contestants or task not in contestant.tasks:
            continue
        for seed in options.seeds or (SEEDS if task in SHORT_TASKS else LONG_TASK_SEEDS):
            if options.keep and seed in read_latest_runs(options.results).get((task, name), {}):
                continue
            settings = {"seed": seed, "threshold": THRESHOLDS[task], "cap": TRAINING_TIMEOUT_SECONDS}
            settings |= EVALUATION_OPTIONS.get(task, {})
            arguments = [task, *(f"--{key}={value}" for key, value in settings.items())]
            result = run_cold_and_warm(contestant, arguments, options.cold_only)
            line = json.dumps({"task": task, "contestant": name, **settings, **result})
            print(line, file=sys.stderr)
            with options.results.open("a") as results_file:
                print(line, file=results_file)


def main():
    options = parse_options()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    if not options.table_only:
        os.sched_setaffinity(0, {options.core})  # inherited by the child processes
        for task in options.tasks:
            run_task(task, options)
    print(format_table(read_latest_runs(options.results), options.tasks))


if __name__ == "__main__":
    main()
