"""`rpgrad compare POLICY OTHER`"""

import argparse

from rpgrad.cli.output import CommandOutput, format_measure_lines
from rpgrad.cli.problem import POLICY_METAVAR, add_problem_flags, get_estimate_metadata, resolve_problem
from rpgrad.runs.terminal_text import escape_line


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help=f"{POLICY_METAVAR}: a run directory, or a rule")
    parser.add_argument("other", metavar="OTHER", help="as for POLICY; its value is subtracted")
    add_problem_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.analysis.value import compare, format_comparison

    problem, (policy, other) = resolve_problem(arguments, arguments.policy, arguments.other)
    difference = compare(problem.env, policy, other, **problem.keywords)
    data = {"difference": difference.to_json(), **get_estimate_metadata(difference, problem, (policy, other))}
    lines = [
        escape_line(format_comparison(difference, f"the policy {arguments.policy}", arguments.other)),
        *format_measure_lines(difference, "difference in "),
        f"Steps: {difference.steps:,}, at gamma {data['gamma']:.10g} with {data['actions']} actions",
    ]
    return CommandOutput(data, "\n".join(lines))
