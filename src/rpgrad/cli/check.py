"""`rpgrad check ENV`"""

import argparse

from rpgrad.cli.arguments import add_env_arg_flag, parse_count
from rpgrad.cli.output import CommandOutput
from rpgrad.fingerprint.redaction import find_secrets, remove_secrets
from rpgrad.runs.terminal_text import escape_line


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 1 if there is any finding."
    parser.add_argument("env", metavar="ENV", help="an id, module:factory, or the path of a table file")
    parser.add_argument("--steps", metavar="N", type=parse_count, help="the maximum number of steps in one episode")
    add_env_arg_flag(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.simulators.validation.contract import check

    findings = check(arguments.env, dict(arguments.env_args), steps=arguments.steps)
    secrets = find_secrets(dict(arguments.env_args))  # a finding may quote the env's exception
    findings = [finding._replace(message=remove_secrets(finding.message, secrets)) for finding in findings]
    data = {"env": arguments.env, "findings": [finding._asdict() for finding in findings]}
    if not findings:
        return CommandOutput(data, f"Episodes with random actions showed no fault in {arguments.env}.")
    lines = [escape_line(f"{finding.kind}: {finding.message}") for finding in findings]
    return CommandOutput(data, "\n".join(lines), exit_code=1)
