"""`reproduce`: run the experiments, and write their data, figures and claims."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rpgrad.errors import InputError, check_choice, check_count, check_positive
from rpgrad.paper import bernoulli, pendulum, remark
from rpgrad.paper.claims import Claim, evaluate_claims, format_results_page
from rpgrad.paper.figures import plot_figures
from rpgrad.paper.points import ExperimentConfig, read_points, write_points
from rpgrad.type_aliases import StrPath

RESULTS_FILE = "results.md"
EXPERIMENTS = {
    "literal": pendulum.run_literal_experiment,
    "changed": pendulum.run_changed_experiment,
    "default": pendulum.run_default_experiment,
    "theorems": bernoulli.run_theorems_experiment,
    "remark": remark.run_remark_experiment,
    "saddle": bernoulli.run_saddle_experiment,
}
_MAX_RUNS = 128  # population.MAX_POPULATION_SIZE divided by the eight update rules of the largest experiment


def reproduce(
    out: StrPath,
    runs: int = 30,
    scale: float = 1.0,
    seed: int = 0,
    only: Sequence[str] | None = None,
    callback: Callable[[str], object] | None = None,
) -> list[Claim]:
    """Rerun the paper's experiments, and return each claim with its measurement.

    Args:
        out: the output directory for one CSV file per part, the PNG figures, and `results.md`.
            Existing files of those names are overwritten.
        runs: the number of independent runs of each method, from 2 to 128.
        scale: the fraction of the full iteration count to run.
        seed: the random seed. Equal seeds give equal results.
        only: the parts to rerun, among literal, changed, default, theorems, remark and saddle.
            The results of the others are read from `out`.
        callback: called with the name of each part before it runs.
    """
    config = ExperimentConfig(
        check_count("runs", runs, 2), check_positive("scale", scale), check_count("seed", seed, 0)
    )
    if config.run_count > _MAX_RUNS:
        raise InputError(f"runs must be at most {_MAX_RUNS}, not {runs}.")
    output_directory = Path(out)
    selected_names = list(EXPERIMENTS) if only is None else [only] if isinstance(only, str) else only
    for name in selected_names:
        check_choice("part", name, EXPERIMENTS)
    results = {
        name: read_points(output_directory / f"{name}.csv") for name in EXPERIMENTS if name not in selected_names
    }
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the output directory out={output_directory}: {error}") from error
    for name in dict.fromkeys(selected_names):
        if callback:
            callback(name)
        results[name] = list(EXPERIMENTS[name](config))
        write_points(output_directory / f"{name}.csv", results[name])
    figures = plot_figures(results)
    for name, figure in figures.items():
        figure.savefig(output_directory / f"{name}.png", dpi=100)
    claims = evaluate_claims(results)
    min_run_count = min(max(point.runs for point in points) for points in results.values())
    (output_directory / RESULTS_FILE).write_text(
        format_results_page(claims, list(figures), min_run_count), encoding="utf-8"
    )
    return claims
