"""`rpgrad report DIR`"""

import argparse
import os

from rpgrad.cli.output import CommandOutput


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", metavar="DIR", nargs="+", help="run directories, or their parents, to compare")
    parser.add_argument("--out", metavar="FILE.html", help="the output file; by default in the first DIR")
    parser.add_argument("--env", metavar="ENV", help="the env to render, if the run's env is not a Gymnasium id")
    parser.add_argument("--no-gif", dest="gif", action="store_false", help="do not create the env to render an episode")


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.runs.report import report

    for variable in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # otherwise pygame probes for audio and display devices
        os.environ.setdefault(variable, "dummy")
    report_path = report(arguments.directories, out=arguments.out, env=arguments.env, gif=arguments.gif)
    return CommandOutput({"report": str(report_path)}, f"Wrote {report_path}")
