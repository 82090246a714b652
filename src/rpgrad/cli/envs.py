"""`rpgrad envs`"""

import argparse

from rpgrad.cli.output import CommandOutput

_FOOTER = (
    "ENV may also be any Gymnasium id, gymnax/<id>, brax/<id>, module:factory or the path of a table file.\n"
    "Set an env's arguments with --env-arg NAME=VALUE."
)


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add no flags: this command has only `--json`."""


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.envs.registry import BUILTINS

    id_width = max(map(len, BUILTINS))
    lines = [f"{env_id:<{id_width}}  {builtin.description}" for env_id, builtin in BUILTINS.items()]
    envs = [{"id": env_id, "description": builtin.description} for env_id, builtin in BUILTINS.items()]
    return CommandOutput({"envs": envs}, "\n".join([*lines, "", _FOOTER]))
