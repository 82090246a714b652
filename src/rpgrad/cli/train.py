"""`rpgrad train ENV`"""

import argparse
import re
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING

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
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.progress import open_training_progress_bar
from rpgrad.errors import InputError
from rpgrad.runs.settings_file import read_settings
from rpgrad.runs.terminal_text import escape_line

if TYPE_CHECKING:
    from rpgrad.training.run import Run

TRAINING_FLAG_NAMES = ("steps", "max_seconds", "until_stationary", "start_from")

_MAX_SLUG_LENGTH = 60


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A flag overrides --set, which overrides the settings file."
    parser.add_argument("env", metavar="ENV", nargs="?", help="an id, module:factory, or the path of a table file")
    add_discount_flags(parser)
    add_training_flags(parser)
    add_seed_flag(parser)
    parser.add_argument("--out", metavar="DIR", help="a new run directory; by default one under runs/")
    parser.add_argument("--config", metavar="FILE.toml", type=Path, help="a file with keywords of rpgrad.train")
    add_assignment_flag(parser, "--set", "settings", "any setting, such as hidden=[64,64]")
    add_env_option_flags(parser)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `train` and `resume` share."""
    parser.add_argument("--steps", metavar="N", type=parse_count, help="the total budget of simulator steps")
    add_max_seconds_flag(parser)
    parser.add_argument(
        "--until-stationary", metavar="EPS", type=float, help="stop once the squared gradient norm is below EPS"
    )
    parser.add_argument("--start-from", metavar="DIR|module:function", help="a run's policy or a rule, to improve on")


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    keywords = (read_settings(arguments.config) if arguments.config else {}) | dict(arguments.settings)
    if arguments.gamma is not None:
        keywords.pop("half_life", None)
    flags = get_provided_flags(arguments, "env", "out", "gamma", "seed", *TRAINING_FLAG_NAMES)
    keywords = get_env_options(arguments, keywords | flags)
    arguments.file_env_args = keywords.get("env_args")  # `main` removes their secrets from messages
    if not isinstance(env := keywords.pop("env", None), str):
        raise InputError("Name the env: pass ENV, or set `env` to a string in the settings file.")
    run_directory = keywords.pop("out", _generate_run_path(env))

    from rpgrad.runs.train import train
    from rpgrad.training.settings import Settings

    Settings.given(keywords)  # rejects the parameters of `train` that are not settings, such as `callback`
    with open_training_progress_bar() as callback:
        return summarise_run(train(env, out=run_directory, callback=callback, **keywords))


def summarise_run(run: Run) -> CommandOutput:
    from rpgrad.runs.summary import format_summary_rows

    rows = [("Env", run.env), *format_summary_rows(run), ("Stored in", run.folder)]
    return CommandOutput(run.to_json(), "\n".join(escape_line(f"{label}: {text}") for label, text in rows))


def _generate_run_path(env: str) -> Path:
    """Return a path under runs/ that consists of a slug of `env`, the time and a random suffix."""
    slug = re.sub(r"\W+", "-", Path(env).name, flags=re.ASCII).strip("-")[:_MAX_SLUG_LENGTH] or "run"
    return Path("runs", f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
