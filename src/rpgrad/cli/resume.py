"""`rpgrad resume DIR`"""

import argparse

from rpgrad.cli.arguments import add_env_option_flags, get_env_options, get_provided_flags
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.progress import open_training_progress_bar
from rpgrad.cli.train import TRAINING_FLAG_NAMES, add_training_flags, summarise_run


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If the run's env or rule is a module:name reference, resuming imports that module."
    parser.add_argument("run_directory", metavar="DIR", help="a run directory")
    add_training_flags(parser)
    parser.add_argument("--env", metavar="ENV", help="the env again, if it was passed as an object or has moved")
    parser.add_argument(
        "--allow-env-change", action="store_true", help="continue although the env's code or data has changed"
    )
    add_env_option_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.runs.resume import resume

    flags = get_provided_flags(arguments, "env", "allow_env_change", *TRAINING_FLAG_NAMES)
    with open_training_progress_bar() as callback:
        return summarise_run(resume(arguments.run_directory, callback=callback, **get_env_options(arguments, flags)))
