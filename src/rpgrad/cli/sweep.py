"""`rpgrad sweep FILE.toml --out DIR`"""

import argparse
from pathlib import Path

from rpgrad.cli.arguments import add_max_envs_flag, add_max_seconds_flag, get_provided_flags
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.progress import open_progress_bar


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The same command resumes an interrupted sweep. The exit code is 1 if any run failed."
    parser.add_argument("file", metavar="FILE.toml", type=Path, help="the settings of train, and lists under [grid]")
    parser.add_argument("--out", metavar="DIR", help="the output directory for the runs and their summary")
    parser.add_argument("--workers", metavar="N", type=int, help="the number of concurrent runs")
    parser.add_argument("--ray", metavar="local|ADDRESS", help="distribute the runs over this Ray cluster")
    add_max_envs_flag(parser)
    add_max_seconds_flag(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.runs.sweep import sweep

    keywords = get_provided_flags(arguments, "out", "workers", "ray", "max_envs", "max_seconds")
    with open_progress_bar(unit="run") as update_progress:
        result = sweep(arguments.file, progress=update_progress, **keywords)
    return CommandOutput(result.to_json(), str(result), exit_code=1 if result.failed else 0)
