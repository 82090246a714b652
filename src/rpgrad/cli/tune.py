"""`rpgrad tune ENV module:function`"""

import argparse
from typing import Any

from rpgrad.cli.arguments import (
    add_assignment_flag,
    add_discount_flags,
    add_env_option_flags,
    add_max_seconds_flag,
    add_seed_flag,
    get_env_options,
    get_provided_flags,
    parse_count,
)
from rpgrad.cli.output import CommandOutput, format_measure_lines
from rpgrad.errors import InputError


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="an id, module:factory, or the path of a table file")
    parser.add_argument("rule", metavar="module:function", help="rule(observation, **parameters), or a class")
    add_assignment_flag(parser, "--parameter", "parameters", "a parameter to tune, as NAME=START,LOW,HIGH")
    parser.add_argument("--whole", metavar="NAME", action="append", default=[], help="a parameter that is an integer")
    add_discount_flags(parser)
    parser.add_argument("--steps", metavar="N", type=parse_count, default=200_000, help="the budget of simulator steps")
    add_max_seconds_flag(parser)
    add_seed_flag(parser)
    add_env_option_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    if not arguments.parameters:
        raise InputError("Pass at least one --parameter NAME=START,LOW,HIGH.")
    parameters = {name: _parse_parameter_range(name, value) for name, value in arguments.parameters}
    keywords = get_env_options(
        arguments, get_provided_flags(arguments, "gamma", "steps", "max_seconds", "seed", "whole")
    )

    from rpgrad.rules.tuning import tune
    from rpgrad.runs.load import load_named_policy

    result = tune(arguments.env, load_named_policy(arguments.rule), parameters, **keywords)
    lines = [str(result), *(format_measure_lines(result.value) if result.value else []), f"Steps: {result.steps:,}"]
    return CommandOutput(result.to_json(), "\n".join(lines))


def _parse_parameter_range(name: str, value: Any) -> Any:
    """Parse the string START,LOW,HIGH. Any other `value`, such as a TOML array, is left for `tune` to validate."""
    try:
        return [float(token) for token in value.split(",")] if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"The parameter {name} must be given as START,LOW,HIGH, not {value!r}.") from None
