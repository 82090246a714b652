"""The policy with which a run starts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rpgrad.errors import InputError
from rpgrad.learners.imitation import imitate_rule
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent, unwrap_act_method
from rpgrad.policies.network import Network
from rpgrad.policies.settings import PolicySettings
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import Simulator


class InitialPolicy(NamedTuple):
    """If `is_untrained`, the normaliser of `agent` may be replaced. Creating it took `step_count` env steps."""

    agent: Agent
    is_untrained: bool
    step_count: int = 0


def create_initial_policy(
    simulator: Simulator, settings: PolicySettings, objective: Objective, seed: int
) -> InitialPolicy:
    if settings.start_from is None:
        agent = create_untrained_agent(simulator, settings, seed)
        return InitialPolicy(replace(agent, deterministic=True), not isinstance(settings.policy, Agent))
    policy = simulator.prepare_policy(unwrap_act_method(settings.start_from))
    if isinstance(policy, Agent):  # it keeps its action mode, in which `Run.gain` evaluates it
        return InitialPolicy(policy, is_untrained=False)
    agent = create_untrained_agent(simulator, settings, seed)
    agent, step_count = imitate_rule(simulator, settings, policy, agent, objective, seed)
    return InitialPolicy(replace(agent, deterministic=True), is_untrained=False, step_count=step_count)


def create_untrained_agent(simulator: Simulator, settings: PolicySettings, seed: int = 0) -> Agent:
    """Return the policy that `settings.policy` selects, with initial weights drawn from `seed`."""
    spaces, choice = simulator.spaces, settings.policy
    if not isinstance(choice, str):
        return simulator.prepare_agent(choice)
    if choice == "tabular" and not spaces.is_tabular:
        raise InputError("A tabular policy needs a Discrete observation space and a Discrete action space.")
    if choice in ("auto", "tabular") and spaces.is_tabular:
        spaces.check_policy_size(is_tabular=True)
        logits = np.zeros(spaces.observation.option_counts + spaces.action.option_counts)
        return simulator.prepare_agent(TabularPolicy(logits))
    rng = make_rng(seed, "policy")
    return simulator.prepare_agent(Network.initialise(spaces, rng, *settings.get_layers(), settings.distribution))
