"""Text formatting of a run's results, for the CLI and the report."""

from rpgrad.analysis.value import format_gain
from rpgrad.training.run import Run


def format_summary_rows(run: Run) -> list[tuple[str, str]]:
    """Return a (label, text) pair for each final estimate of `run`, and for its cost."""
    value_text = f"{run.value}, for {run.policy.action_mode} actions" if run.value else f"none. {run.value_missing}"
    rows = [(f"Value at {run.settings.objective}", value_text)]
    if run.episode_return:
        rows.append(("Episode return", f"{run.episode_return}, undiscounted"))
    if run.value:
        rows += run.value.measure_rows()
    if run.gain:
        rows.append(("Gain over the start", format_gain(run.gain, "the policy", "its start")))
        rows += run.gain.measure_rows("change in ")
    if run.stationary:
        caveat = "Stationary does not mean optimal: a better policy may lie further away."
        rows.append(("Squared gradient norm", f"{run.stationary}, so the run stopped. {caveat}"))
    time_text = f"{run.seconds:.3g} s, and {run.compile_seconds:.3g} s of compiling"
    rows.append(("Training", f"{run.steps:,} steps in {run.updates:,} updates; {time_text}"))
    rows += [("Learner", f"{learner} from step {step:,}, because {reason}") for learner, reason, step in run.phases]
    if run.policy_step < run.steps:
        rows.append(("Selected policy", f"that of step {run.policy_step:,}, which did better than the latest"))
    return [*rows, ("Simulator steps", f"{run.total_steps:,} in total, with validation, selection and evaluation")]
