"""Extraction of the tabular model from an env that has one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Int

from rpgrad.envs.tabular import TabularMDP
from rpgrad.exact.toy_text import extract_table, get_discrete_values, make_no_table_error
from rpgrad.simulators.env_objects import limit_open_envs
from rpgrad.simulators.host import HostEnv
from rpgrad.simulators.resolve import EnvLike, EnvSource, resolve_env


class TabularModel(NamedTuple):
    """An env's MDP, and the observation of each of the env's states. `mdp` may append one terminal state."""

    mdp: TabularMDP
    observations: Int[np.ndarray, "state ..."]
    observation_space: gym.Space
    action_space: gym.Space


def resolve_single_env(env: EnvLike, env_args: Mapping[str, Any] | None) -> EnvSource:
    """Resolve `env` with at most one instance open, which is all that an exact solution needs."""
    with limit_open_envs(1):
        return resolve_env(env, env_args)


def extract_model(source: EnvSource) -> TabularModel:
    env = source.env
    if isinstance(env, TabularMDP):
        return TabularModel(env, np.arange(len(env.allowed)), env.observation_space, env.action_space)
    if isinstance(env, HostEnv):
        mdp, observation_space, action_space = extract_table(source.name, env)
        return TabularModel(mdp, np.array(get_discrete_values(observation_space)), observation_space, action_space)
    if (create_table := getattr(env, "table", None)) is None:
        raise make_no_table_error(source.name)
    mdp, observations = create_table()
    return TabularModel(mdp, observations, env.observation_space, env.action_space)
