"""The coverage of `run.value` on problems with rare costs, and the width that the margin for them adds elsewhere."""

import argparse
import logging
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete

import rpgrad
from rpgrad.analysis.rare_events import RareEvents

GAMMA, STEP_COUNT = 0.9, 10_000
ORDINARY_PROBLEMS = {
    "Pendulum": ("rpgrad/Pendulum", 0.97),
    "CartPole": ("rpgrad/CartPole", 0.99),
    "Acrobot": ("rpgrad/Acrobot", 0.99),
    "PerishableInventory": ("rpgrad/PerishableInventory", 0.95),
    "CliffWalking-v1": ("CliffWalking-v1", 0.95),
    "LQG": ("rpgrad/LQG", 0.95),
    "LQG, unstable at the start": (rpgrad.LQG(A=[[1.05]], B=[[1.0]], Q=[[1.0]], R=[[1.0]]), 0.95),
}


class HostStepCost(gym.Env):
    """`create_step_cost(250, 1 / 500)` as a Gymnasium env, on which a rule runs faster."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 - 250 * (self.np_random.random() < 1 / 500), False, False, {}


def create_env(step: Callable[..., Any]) -> Any:
    return rpgrad.compiled_env(lambda key: 0, step, Discrete(1), Discrete(2), observe=lambda state: 0)


def create_step_cost(cost: float, probability: float, std: float = 0.0) -> tuple[Any, float]:
    def step(state, action, key):
        cost_key, noise_key = jax.random.split(key)
        reward = 1 + std * jax.random.normal(noise_key) - cost * jax.random.bernoulli(cost_key, probability)
        return state, reward, False

    return create_env(step), (1 - cost * probability) / (1 - GAMMA)


def create_initial_cost(cost: float, probability: float) -> tuple[Any, float]:
    def step(state, action, key):
        return 1, 1 - cost * (state == 0) * jax.random.bernoulli(key, probability), False

    return create_env(step), 1 / (1 - GAMMA) - cost * probability


def create_breakdown(reward: float, probability: float) -> tuple[Any, float]:
    """After the breakdown every step gives `reward`. With a reward of 0 it is a termination."""

    def step(state, action, key):
        next_state = jnp.maximum(state, jax.random.bernoulli(key, probability))
        return next_state, jnp.where(state, reward, 1.0), (next_state == 1) & (reward == 0)

    working_time = 1 / (1 - GAMMA * (1 - probability))
    return create_env(step), working_time + reward * (1 / (1 - GAMMA) - working_time)


def create_risky_action(cost: float, probability: float) -> tuple[Any, Callable[[Any], float]]:
    def step(state, action, key):
        return state, action * (1 - cost * jax.random.bernoulli(key, probability)), False

    def compute_value(policy):
        frequency = policy.act(0) if policy.deterministic else policy.probabilities([0])[0, 1]
        return frequency * (1 - cost * probability) / (1 - GAMMA)

    return create_env(step), compute_value


def create_episodes(cost: float, probability: float, length: int) -> tuple[Any, float]:
    def step(state, action, key):
        return state + 1, 1 - cost * jax.random.bernoulli(key, probability), state + 1 == length

    return create_env(step), length * (1 - cost * probability)


def train_policy(env: Any, seed: int) -> Any:
    return rpgrad.train(env, GAMMA, STEP_COUNT, seed)


def tune_rule(env: Any, seed: int) -> Any:
    return rpgrad.tune(env, lambda _, level: int(level > 0.5), {"level": (0.5, 0, 1)}, GAMMA, STEP_COUNT, seed)


def run_with_raw_estimates(function: Callable[..., Any], *arguments: Any) -> tuple[Any, list[rpgrad.Estimate]]:
    """Return the result of `function`, and its value and any episode return before they were widened."""
    with mock.patch.object(RareEvents, "widen_estimate", autospec=True, side_effect=RareEvents.widen_estimate) as spy:
        return function(*arguments), [call.args[1] for call in spy.call_args_list]


def report_coverage(seed_count: int, name_prefix: str) -> None:
    cases = {
        "cost at 1 step in 500": (*create_step_cost(250, 1 / 500), train_policy, "value"),
        "cost at 1 step in 2,000": (*create_step_cost(1000, 1 / 2000), train_policy, "value"),
        "gain at 1 step in 1,000": (*create_step_cost(-500, 1 / 1000), train_policy, "value"),
        "cost of 30 σ at 1 step in 500": (*create_step_cost(30, 1 / 500, std=1), train_policy, "value"),
        "cost at 1 start in 50": (*create_initial_cost(200, 1 / 50), train_policy, "value"),
        "termination at 1 step in 500": (*create_breakdown(0, 1 / 500), train_policy, "value"),
        "breakdown at 1 step in 1,000": (*create_breakdown(-50, 1 / 1000), train_policy, "value"),
        "cost of the best action, 1 in 1,000": (*create_risky_action(200, 1 / 1000), train_policy, "value"),
        "episode return, 1 step in 500": (*create_episodes(250, 1 / 500, 20), train_policy, "episode_return"),
        "tune, cost at 1 step in 500": (HostStepCost, 0.5 / (1 - GAMMA), tune_rule, "value"),
    }
    print("| problem | covered | without training's margin | withheld | further steps, median | most |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (env, expected, function, field_name) in cases.items():
        if not name.startswith(name_prefix):
            continue
        rows, overheads = [], []
        for seed in range(seed_count):
            result, raw_estimates = run_with_raw_estimates(function, env, seed)
            value = expected(result.policy) if callable(expected) else expected
            overheads.append(result.total_steps / result.steps - 1)
            if estimate := getattr(result, field_name):
                rows.append([interval.low <= value <= interval.high for interval in (estimate, raw_estimates[-1])])
        coverage, raw_coverage = np.mean(rows, axis=0)
        print(
            f"| {name} | {coverage:.1%} | {raw_coverage:.1%} | {seed_count - len(rows)} "
            f"| {np.median(overheads):.0%} | {max(overheads):.0%} |",
            flush=True,
        )


def report_widths(seed_count: int, name_prefix: str) -> None:
    print("| problem | half-width, of the value | without the margin | steps after training | sampled |")
    print("|---|--:|--:|--:|--:|")
    for name, (env, gamma) in ORDINARY_PROBLEMS.items():
        if not name.startswith(name_prefix):
            continue
        rows = []
        for seed in range(seed_count):
            run, (raw_value, *_) = run_with_raw_estimates(rpgrad.train, env, gamma, None, seed)
            widths = [(value.high - value.low) / abs(2 * value.mean) for value in (run.value, raw_value)]
            rows.append([*widths, run.total_steps / run.steps - 1, not run.policy.deterministic])
        width, raw_width, overhead, _ = np.median(rows, axis=0)
        sampled_count = sum(row[-1] for row in rows)
        print(f"| {name} | {width:.2%} | {raw_width:.2%} | {overhead:.0%} | {sampled_count} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("coverage", "widths"))
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--problem", default="", help="run only the problems whose name starts with this")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    {"coverage": report_coverage, "widths": report_widths}[arguments.table](arguments.seeds, arguments.problem)
