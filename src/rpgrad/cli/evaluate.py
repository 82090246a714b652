"""`rpgrad evaluate POLICY`"""

import argparse

from rpgrad.cli.output import CommandOutput, format_measure_lines
from rpgrad.cli.problem import POLICY_METAVAR, add_problem_flags, get_estimate_metadata, resolve_problem


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar=POLICY_METAVAR, help="a run directory, or a rule")
    add_problem_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.analysis.value import evaluate

    problem, policies = resolve_problem(arguments, arguments.policy)
    value = evaluate(problem.env, policies[0], **problem.keywords)
    data = {"value": value.to_json(), **get_estimate_metadata(value, problem, policies)}
    value_line = f"Value at gamma {data['gamma']:.10g}: {value}, for {data['actions']} actions"
    return CommandOutput(data, "\n".join([value_line, *format_measure_lines(value), f"Steps: {value.steps:,}"]))
