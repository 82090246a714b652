"""`rpgrad audit ENV`"""

import argparse
import json
from typing import TYPE_CHECKING, Any

from rpgrad.cli.arguments import add_sampling_flags, get_env_options, get_provided_flags, parse_count, parse_user_path
from rpgrad.cli.output import CommandOutput
from rpgrad.cli.problem import resolve_stored_problem

if TYPE_CHECKING:
    from rpgrad.policies.agent import Agent
    from rpgrad.simulators.resolve import EnvLike


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="an id, module:factory, a table file, or a run directory")
    parser.add_argument("--policy", metavar="DIR", help="a run directory; by default the untrained policy is used")
    parser.add_argument("--horizons", metavar="H", type=parse_count, nargs="+", help="the steps at which to truncate")
    parser.add_argument("--lams", metavar="L", type=float, nargs="+", help="the values of lambda to audit")
    parser.add_argument(
        "--out", metavar="DIR", type=parse_user_path, help="the output directory for audit.png and audit.json"
    )
    add_sampling_flags(parser)


def run_command(arguments: argparse.Namespace) -> CommandOutput:
    from rpgrad.analysis.audit import audit

    is_env_a_run = arguments.policy is None and parse_user_path(arguments.env).is_dir()
    run_directory = arguments.env if is_env_a_run else arguments.policy
    if run_directory is None:
        run, env, keywords = None, arguments.env, get_env_options(arguments, {})
    else:
        run, (_, env, keywords) = resolve_stored_problem(
            arguments, [run_directory], None if is_env_a_run else arguments.env
        )
    keywords |= get_provided_flags(arguments, "gamma", "seed")
    policy = run.policy if run else _create_untrained_policy(env, keywords)
    if output_directory := arguments.out:
        output_directory.mkdir(parents=True, exist_ok=True)
    result = audit(env, policy, **keywords, **get_provided_flags(arguments, "rollouts", "horizons", "lams"))
    data, plot_note = result.to_json(), "Pass --out DIR for a plot."
    if output_directory:
        result.plot(output_directory / "audit.png")
        (output_directory / "audit.json").write_text(json.dumps(data, indent=1), encoding="utf-8")
        plot_note = f"The plot is {output_directory / 'audit.png'}"
    policy_label = f"the policy of {run_directory}" if run else "the untrained policy (--policy DIR takes a run's)"
    return CommandOutput(data, f"{result.env} at γ = {result.gamma:g}, under {policy_label}\n{result}\n{plot_note}")


def _create_untrained_policy(env: EnvLike, keywords: dict[str, Any]) -> Agent:
    from rpgrad.learners.initial_policy import create_untrained_agent
    from rpgrad.sampling.simulator import open_simulator
    from rpgrad.training.settings import Settings

    settings = Settings.given(keywords)
    with open_simulator(env, settings) as simulator:
        return create_untrained_agent(simulator, settings, settings.seed)
