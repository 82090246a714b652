"""`rpgrad certify DIR`"""

import argparse

from rpgrad.cli.arguments import add_sampling_flags, get_provided_flags
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.problem import resolve_stored_problem

_CAVEAT = "Stationary does not mean optimal: a saddle is stationary, and so is a policy saturated on a poor action."


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _CAVEAT
    parser.add_argument("run_directory", metavar="DIR", help="a run directory")
    parser.add_argument("--env", metavar="ENV", help="the env; by default the run's")
    add_sampling_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.analysis.certify import certify

    run, (env_name, env, keywords) = resolve_stored_problem(arguments, [arguments.run_directory], arguments.env)
    keywords |= get_provided_flags(arguments, "gamma", "rollouts", "seed")
    squared_norm = certify(env, run.policy, **keywords)
    data = {
        "env": env_name,
        "gamma": keywords["gamma"],
        "squared_norm": squared_norm.to_json(),
        "steps": squared_norm.steps,
    }
    return CommandOutput(data, f"‖∇J‖² = {squared_norm}, from {squared_norm.steps:,} steps.\n{_CAVEAT}")
