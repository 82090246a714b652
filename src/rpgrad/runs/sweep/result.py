"""The result of a sweep, with its JSON and text representations."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rpgrad.errors import Error
from rpgrad.estimate import Estimate
from rpgrad.runs.sweep.grid import format_choices
from rpgrad.runs.sweep.ranking import Ranking
from rpgrad.runs.terminal_text import escape_line
from rpgrad.training.run import Run


class Failure(NamedTuple):
    """A failed trial: its grid values, its run directory and its error."""

    settings: dict[str, Any]
    folder: Path
    error: Error


@dataclass(frozen=True)
class Sweep:
    """A finished sweep.

    Attributes:
        folder: the sweep directory.
        runs: the finished runs, in grid order.
        choices: the grid values of each of `runs`.
        failed: the failed trials, each with its error.
        rankings: one ranking for each env and γ, because values of different problems are not comparable.
        unfinished: the grid values of each trial that `max_seconds` stopped or left unstarted. A stopped run is also
            in `runs`, with its own evaluation, but no ranking includes it.
    """

    folder: Path
    runs: list[Run] = field(repr=False)
    choices: list[dict[str, Any]] = field(repr=False)
    failed: list[Failure]
    rankings: list[Ranking] = field(repr=False)
    unfinished: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "out": str(self.folder),
            "runs": [
                run.to_json() | {"settings": choices} for run, choices in zip(self.runs, self.choices, strict=True)
            ],
            "failed": [
                {"settings": failure.settings, "out": str(failure.folder), "error": str(failure.error)}
                for failure in self.failed
            ],
            "rankings": [ranking.to_json() for ranking in self.rankings],
            "unfinished": self.unfinished,
        }

    def __str__(self) -> str:
        lines = [line for ranking in self.rankings for line in (*_format_ranking(ranking), "")]
        lines += [f"No value: {reason}" for reason in dict.fromkeys(run.value_missing for run in self.runs) if reason]
        lines += [f"Failed with {format_choices(failure.settings)}: {failure.error}" for failure in self.failed]
        if self.unfinished:
            lines.append("max_seconds stopped the sweep. Repeat the call to continue it.")
        finished_count = sum(choices not in self.unfinished for choices in self.choices)
        counts = f"{finished_count:,} of {finished_count + len(self.failed) + len(self.unfinished):,} runs finished"
        lines.append(f"{counts}. They are in {self.folder}, with summary.csv and summary.png.")
        return "\n".join(map(escape_line, lines))


def _format_ranking(ranking: Ranking) -> list[str]:
    lines = [f"Interquartile mean of the value over seeds, for {format_choices(ranking.problem)}"]
    for rank, entry in enumerate(ranking.standings, 1):
        rank_label = rank if entry.value else "-"
        seed_label = f"{len(entry.runs)} of {len(entry.runs) + entry.missing} seeds"
        lines.append(
            f"{rank_label:>4}  {format_choices(entry.settings)}: {_format_estimate(entry.value)}, {seed_label}"
        )
    if winner := ranking.winner:
        lines.append(f"The winner on fresh rollouts: {_format_estimate(winner.value)}")
        lines.append(f"Its best run on fresh rollouts: {winner.run_value}, in {winner.run.folder}")
    return lines


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "no value"
    return f"{estimate.mean:.6g} (no interval)" if estimate.low is None else str(estimate)
