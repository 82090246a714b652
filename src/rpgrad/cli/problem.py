"""Resolve the env, the policies and the keywords of a command from its flags and a stored run."""

import argparse
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rpgrad.cli.arguments import (
    add_action_mode_flags,
    add_sampling_flags,
    get_env_options,
    get_provided_flags,
    parse_user_path,
)
from rpgrad.errors import InputError

if TYPE_CHECKING:
    from rpgrad.estimate import Estimate
    from rpgrad.policies.agent import PolicyLike
    from rpgrad.simulators.resolve import EnvLike
    from rpgrad.training.run import Run

POLICY_METAVAR = "DIR|module:function"


def add_problem_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `resolve_problem` reads."""
    parser.epilog = "The env, its options and the discount factor default to those of the run."
    parser.add_argument("--env", metavar="ENV", help="an id, module:factory, or the path of a table file")
    add_action_mode_flags(parser)
    parser.add_argument("--warm-up", metavar="T", type=float, help="the initial time that long-run averages exclude")
    add_sampling_flags(parser)


class Problem(NamedTuple):
    """An env and the keywords of a call on it. `env_name` is for output."""

    env_name: str
    env: EnvLike
    keywords: dict[str, Any]


def resolve_problem(arguments: argparse.Namespace, *policy_references: str) -> tuple[Problem, list[PolicyLike]]:
    """Return the problem and the policies for `evaluate` or `compare`.

    The first run directory in `policy_references` supplies the defaults.
    """
    from rpgrad.runs.load import load_named_policy

    policies: list[PolicyLike] = [load_named_policy(reference) for reference in policy_references]
    if run_directories := [reference for reference in policy_references if parse_user_path(reference).is_dir()]:
        _, problem = resolve_stored_problem(arguments, run_directories, arguments.env)
    elif arguments.env is None:
        raise InputError("--env is required when no policy is a run directory.")
    else:
        problem = Problem(arguments.env, arguments.env, get_env_options(arguments, {"gamma": 0.99}))
    flags = get_provided_flags(arguments, "gamma", "rollouts", "seed", "deterministic", "warm_up")
    return problem._replace(keywords=problem.keywords | flags), policies


def resolve_stored_problem(
    arguments: argparse.Namespace, run_directories: Sequence[str], env: str | None
) -> tuple[Run, Problem]:
    """Return the first run and its problem, updated with `env` and the env options. Check each run against it."""
    from rpgrad.runs.load import check_stored_problem, load_problem

    run, reference, options = load_problem(run_directories[0], env, dict(arguments.env_args))
    checked_env = check_stored_problem(run_directories, reference, options["env_args"])
    return run, Problem(
        str(reference), checked_env, get_env_options(arguments, options) | {"gamma": run.settings.gamma}
    )


def load_stored_problem(
    run_directory: str, env: str | None, env_args: Iterable[tuple[str, Any]] = ()
) -> tuple[Run, EnvLike, dict[str, Any]]:
    """Return the result of `resolve_stored_problem` for a command that has no env options and resolves the env."""
    run, problem = resolve_stored_problem(argparse.Namespace(env_args=env_args), [run_directory], env)
    return run, problem.env_name, problem.keywords


def get_estimate_metadata(estimate: Estimate, problem: Problem, policies: Sequence[PolicyLike]) -> dict[str, Any]:
    """Return the fields that accompany `estimate` in the `--json` output."""
    from rpgrad.policies.agent import Agent, resolve_action_mode

    # A rule has no action mode.
    agents = [policy for policy in policies if isinstance(policy, Agent)] or policies
    modes = (resolve_action_mode(agent, problem.keywords.get("deterministic")) for agent in agents)
    return {
        "env": problem.env_name,
        "gamma": problem.keywords["gamma"],
        "actions": " and ".join(dict.fromkeys("deterministic" if mode else "sampled" for mode in modes)),
        "steps": estimate.steps,
        "measures": estimate.measures_to_json(),
    }
