"""Flags that several commands share."""

import argparse
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rpgrad.fingerprint.redaction import redact_text

_ENV_OPTION_NAMES = (
    "truncation", "duration", "measures", "failure_reward", "max_envs", "workers", "step_timeout", "ray", "devices",
)  # fmt: skip

type _FlagContainer = argparse.ArgumentParser | argparse._ArgumentGroup


def add_discount_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--gamma` and `--half-life`, which both set `gamma`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--gamma", metavar="G", type=float, help="the discount factor, between 0 and 1")
    group.add_argument(
        "--half-life", metavar="T", dest="gamma", type=_parse_half_life, help="the discount factor as a half-life"
    )


def add_action_mode_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--deterministic` and `--sampled`, which both set `deterministic`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--deterministic",
        action="store_const",
        const=True,
        help="take the most likely actions; by default a trained policy acts in its own mode",
    )
    group.add_argument("--sampled", dest="deterministic", action="store_const", const=False, help="sample the actions")


def add_seed_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", metavar="S", type=int, help="the same seed gives the same result")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a command that computes an estimate from rollouts."""
    add_discount_flags(parser)
    parser.add_argument("--rollouts", metavar="N", type=parse_count, help="more rollouts give narrower intervals")
    add_seed_flag(parser)
    add_env_option_flags(parser)


def add_env_option_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `get_env_options` reads."""
    group = parser.add_argument_group("env options")
    add_env_arg_flag(group)
    group.add_argument("--truncation", choices=("continue", "end"), help="whether a time limit ends the problem")
    group.add_argument("--duration", metavar="NAME", help="the key of info that holds the duration of a step")
    group.add_argument("--measure", metavar="NAME", dest="measures", action="append", help="a key of info to report")
    group.add_argument(
        "--failure-reward", metavar="R", type=float, help="an exception in step ends the rollout with this reward"
    )
    add_max_envs_flag(group)
    group.add_argument("--workers", metavar="N", type=int, help="the number of processes that step the env")
    group.add_argument("--step-timeout", metavar="SECONDS", type=float, help="the timeout for a stalled worker")
    group.add_argument("--ray", metavar="local|ADDRESS", help="run the workers on this Ray cluster")
    group.add_argument("--devices", metavar="N", type=int, help="the number of JAX devices for a compiled env")


def add_max_envs_flag(parser: _FlagContainer) -> None:
    parser.add_argument("--max-envs", metavar="N", type=int, help="the most env instances open at once, in all workers")


def add_max_seconds_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-seconds", metavar="T", type=float, help="the wall-time budget of this command")


def add_env_arg_flag(parser: _FlagContainer) -> None:
    add_assignment_flag(parser, "--env-arg", "env_args", "an argument for the env's constructor")


def add_assignment_flag(parser: _FlagContainer, flag: str, dest: str, help_text: str) -> None:
    """Add a repeatable NAME=VALUE `flag`, which stores a list of (name, value) pairs in `dest`."""
    parser.add_argument(
        flag, metavar="NAME=VALUE", dest=dest, action="append", type=_parse_assignment, default=[], help=help_text
    )


def get_env_options(arguments: argparse.Namespace, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `defaults` updated with the env options in `arguments`. `env_args` is merged key by key."""
    options = dict(defaults) | get_provided_flags(arguments, *_ENV_OPTION_NAMES)
    if arguments.env_args and isinstance(options.setdefault("env_args", {}), dict):
        options["env_args"] = options["env_args"] | dict(arguments.env_args)
    return options


def get_provided_flags(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the values of `names` in `arguments` that are not None."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def parse_user_path(text: str) -> Path:
    """Parse a path. A shell leaves the `~` of `--out=~/a` unexpanded."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (it never raises)


def parse_count(text: str) -> int:
    """Parse an integer, which may be written as 1e6 or 200_000."""
    try:
        if (value := float(text)).is_integer():
            return int(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer")


def _parse_half_life(text: str) -> float:
    """Return the discount factor for the half-life in `text`."""
    from rpgrad.objectives.horizons import half_life

    try:
        return half_life(float(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. VALUE is parsed as TOML, extended with True and False, and otherwise kept as a string."""
    name, separator, value = (token.strip() for token in text.partition("="))
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"{redact_text(text)!r} is not of the form NAME=VALUE")
    try:
        return name, tomllib.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value
