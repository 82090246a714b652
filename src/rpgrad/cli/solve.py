"""`rpgrad solve FILE --gamma G`"""

import argparse
import itertools
import logging
import sys
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

from rpgrad.cli.arguments import add_discount_flags, add_env_arg_flag
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.problem import load_stored_problem
from rpgrad.errors import InputError

_MAX_PRINTED_STATES = 50


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --run, the env, its arguments and the discount factor default to those of the run."
    parser.add_argument(
        "env", metavar="FILE", nargs="?", help="a table file, or the id of a toy-text env or a small built-in problem"
    )
    add_discount_flags(parser)
    add_env_arg_flag(parser)
    parser.add_argument(
        "--run", metavar="DIR", dest="run_directory", help="also compute the exact value of this run's policy"
    )


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.exact.models import resolve_single_env
    from rpgrad.exact.solution import LinearSolution
    from rpgrad.exact.solve import gap, solve

    run, env = None, arguments.env
    stored_keywords: dict[str, Any] = {}
    if arguments.run_directory:
        run, env, stored_keywords = load_stored_problem(arguments.run_directory, env)
    if stored_keywords.get("truncation") == "end":
        print('The run used truncation="end", but these values are computed without the time limit.', file=sys.stderr)
    if duration := stored_keywords.get("duration"):
        raise InputError(f"The run discounts by duration={duration!r}, which a table does not model. Use evaluate.")
    if env is None:
        raise InputError("Pass a table file or an env id as FILE, or a run directory as --run.")
    if (gamma := stored_keywords.get("gamma") if arguments.gamma is None else arguments.gamma) is None:
        raise InputError("Pass the discount factor as --gamma or --half-life.")
    with _suppress_state_notice():
        source = resolve_single_env(env, stored_keywords.get("env_args", {}) | dict(arguments.env_args))
    solution = solve(source, gamma)
    data: dict[str, Any] = {"env": source.name, "gamma": gamma, "value": solution.value}
    if isinstance(solution, LinearSolution):
        data["gain"] = solution.gain.tolist()
        lines = [f"The best action is -gain @ state, with gain {solution.gain.round(6).tolist()}"]
        lines.append(f"Optimum at the start: {solution.value:.8g}")
    else:
        states, values = list(solution.ids.states), solution.values.tolist()
        actions = [solution.ids.actions[action_index] for action_index in solution.policy.tolist()]
        terminal_states = list(itertools.compress(states, solution.terminal))
        data |= {"states": states, "values": values, "policy": actions, "terminal": terminal_states}
        data["start"] = [[states[state], solution.start[state].item()] for state in solution.start.nonzero()[0]]
        lines = _format_policy_table(states, actions, values)
        if terminal_states:  # a misspelt next state has no transitions of its own, so it is listed here
            lines.append(solution.ids.format_terminal(solution.terminal))
        lines.append(f"Optimum at the start, in {solution.ids.format_start(solution.start)}: {solution.value:.8g}")
    if run:
        for action_mode in sorted(("sampled", "deterministic"), key=lambda mode: mode != run.policy.action_mode):
            result = gap(source, run.policy, gamma, deterministic=action_mode == "deterministic")
            data[action_mode] = {"value": result.value, "gap": result.gap, "percent": result.percent}
            percentage = "" if result.percent is None else f" ({result.percent:.2f}%)"
            label = "The run's policy, with" if action_mode == run.policy.action_mode else "Instead with"
            lines.append(f"{label} {action_mode} actions: {result.value:.8g}, gap {result.gap:.4g}{percentage}")
        data |= {"actions": run.policy.action_mode, "run": data[run.policy.action_mode]}
    return CommandOutput(data, "\n".join(lines))


@contextmanager
def _suppress_state_notice() -> Generator[None]:
    """Suppress the reader's record of the start and terminal states, which the output of this command names."""
    logger, log_filter = logging.getLogger("rpgrad.simulators.table_files"), lambda record: False
    logger.addFilter(log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)


def _format_policy_table(states: Sequence[object], actions: Sequence[object], values: Sequence[float]) -> list[str]:
    entries = itertools.islice(zip(states, actions, values, strict=True), _MAX_PRINTED_STATES)
    rows = [("state", "action", "value")]
    # repr() escapes any terminal control characters in an id.
    rows += [(repr(state), repr(action), f"{value:.8g}") for state, action, value in entries]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, column_widths, strict=True)) for row in rows]
    if len(states) > _MAX_PRINTED_STATES:
        lines.append(f"... and {len(states) - _MAX_PRINTED_STATES:,} more states, which --json lists")
    return lines
