"""`rpgrad export DIR --onnx FILE`"""

import argparse

from rpgrad.cli.arguments import add_action_mode_flags, get_provided_flags
from rpgrad.cli.output import CommandOutput


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", metavar="DIR", help="a run directory")
    parser.add_argument("--onnx", metavar="FILE", help="write the policy, as a model from raw observations to actions")
    parser.add_argument("--tensorboard", metavar="DIR", help="write the metrics as an event file")
    add_action_mode_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.runs.export import export

    output_paths = get_provided_flags(arguments, "onnx", "tensorboard")
    export(arguments.run_directory, deterministic=arguments.deterministic, **output_paths)
    return CommandOutput(output_paths, "\n".join(f"Wrote {path}" for path in output_paths.values()))
