"""The results of race.py as a Markdown table."""

import json
import math
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from contestants.registry import CONTESTANTS


class Column(NamedTuple):
    heading: str
    uses_warm_run: bool
    get_value: Callable[[dict], float]


def subtract_evaluation_time(run):
    return run["process_s"] - run["scoring_s"]


COLUMNS = (
    Column("training s", False, lambda run: run["train_s"]),
    Column("thousand steps", False, lambda run: run["steps"] / 1000),
    Column("cold process s", False, lambda run: run["process_s"]),
    Column("cold, less scoring", False, subtract_evaluation_time),
    Column("warm process s", True, lambda run: run["process_s"]),
    Column("warm, less scoring", True, subtract_evaluation_time),
)
RATIO_COLUMNS = {"rpgrad ÷ peer, training": COLUMNS[0], "rpgrad ÷ peer, cold less scoring": COLUMNS[3]}
DEFAULT_RPGRAD_CONTESTANTS = ("rpgrad", "rpgrad-compiled")
LEGEND = (
    "Each cell is the median (range) over seeds. A run that failed counts as infinitely long (∞). Ratios "
    "compare medians on the same kind of env, over the seeds that both ran; the one against the fastest peer "
    "is bold."
)


def read_latest_runs(path):
    """Return the last result in the JSON Lines file `path`, keyed by (task, contestant) and then by seed."""
    runs = {}
    for run in map(json.loads, path.read_text().splitlines()):
        runs.setdefault((run["task"], run["contestant"]), {})[run["seed"]] = run
    return runs


def format_table(runs, tasks):
    headings = ["task", "contestant", "return", "reached", *(column.heading for column in COLUMNS), "peak MB"]
    rows = [[*headings, *RATIO_COLUMNS], ["---"] * (len(headings) + len(RATIO_COLUMNS))]
    for task in tasks:
        for is_compiled in (False, True):
            names = [name for name, contestant in CONTESTANTS.items() if contestant.is_compiled == is_compiled]
            runs_by_contestant = {name: runs[task, name] for name in names if (task, name) in runs}
            ratio_columns = [_format_ratios(runs_by_contestant, column) for column in RATIO_COLUMNS.values()]
            task_label = f"{task}, compiled" if is_compiled else task
            for name, runs_by_seed in runs_by_contestant.items():
                ratio_cells = (ratios.get(name, "") for ratios in ratio_columns)
                rows.append([task_label, name, *_format_cells(runs_by_seed.values()), *ratio_cells])
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", LEGEND])


def _format_cells(runs):
    crash_count = sum("error" in run for run in runs)
    crash_suffix = f", {crash_count} crashed" if crash_count else ""
    return [
        _format_median_and_range([run["score"] for run in runs if run.get("score") is not None]),
        f"{sum(run['reached'] for run in runs)}/{len(runs)}{crash_suffix}",
        *(_format_median_and_range(_extract_values(runs, column)) for column in COLUMNS),
        _format_median_and_range([run["peak_mb"] for run in runs if "peak_mb" in run]),
    ]


def _extract_values(runs, column):
    """Return the value of `column` for each of `runs` that measured it, and infinity for each failed run."""
    if column.uses_warm_run and not any(run["reached"] and run["warm"] for run in runs):
        return []
    selected_runs = (run["warm"] if column.uses_warm_run and run["reached"] else run for run in runs)
    return [column.get_value(run) if run["reached"] else math.inf for run in selected_runs if run]


def _format_ratios(runs_by_contestant, column):
    """Return, for each peer, the median of `column` for default rpgrad divided by the peer's, over common seeds."""
    rpgrad_runs = next((runs for name, runs in runs_by_contestant.items() if name in DEFAULT_RPGRAD_CONTESTANTS), {})
    ratios, peer_medians = {}, {}
    for name, peer_runs in runs_by_contestant.items():
        if not CONTESTANTS[name].is_rpgrad and (seeds := rpgrad_runs.keys() & peer_runs.keys()):
            rpgrad_median, peer_medians[name] = (
                median(_extract_values([runs[seed] for seed in seeds], column)) for runs in (rpgrad_runs, peer_runs)
            )
            both_failed = rpgrad_median == peer_medians[name] == math.inf
            ratios[name] = "both failed" if both_failed else _format_number(rpgrad_median / peer_medians[name])
    fastest_peer = min(peer_medians, key=lambda name: peer_medians[name], default=None)
    return {name: f"**{ratio}**" if name == fastest_peer else ratio for name, ratio in ratios.items()}


def _format_median_and_range(values):
    if len(values) < 2:
        return "".join(map(_format_number, values))
    return f"{_format_number(median(values))} ({_format_number(min(values))} to {_format_number(max(values))})"


def _format_number(value):
    return "∞" if value == math.inf else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
