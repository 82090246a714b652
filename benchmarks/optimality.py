"""The optimality gap of training with the defaults on operations problems, at γ 0.99.

python benchmarks/optimality.py gymnasium   # exposed only as a Gymnasium env with a Box observation
python benchmarks/optimality.py compiled
python benchmarks/optimality.py large       # too large to solve: against the best base-stock rule
"""

import argparse
import bisect
from functools import partial
from statistics import median

import gymnasium as gym
import numpy as np

import rpgrad
from rpgrad.envs.inventory import PerishableInventory
from rpgrad.envs.queues import AdmissionQueue, RoutingQueues
from rpgrad.envs.replacement import MachineReplacement

GAMMA = 0.99
PROBLEMS = {
    "perishable inventory": PerishableInventory,
    "machine replacement": MachineReplacement,
    "admission to a queue": AdmissionQueue,
    "routing among queues": RoutingQueues,
}


class GymnasiumProblem(gym.Env):
    """A built-in `problem` as a Gymnasium env. Like a user's simulator, it samples one event per step."""

    def __init__(self, problem):
        self.observation_space, self.action_space = problem.observation_space, problem.action_space
        self.observations = problem.table()[1]
        self.cumulative_probabilities = np.cumsum(problem.event_probabilities)[:-1].tolist()
        state, action, event = np.indices(
            (len(self.observations), problem.action_space.n, len(problem.event_probabilities))
        )
        transition = problem.advance(self.observations[state], action, event, np)
        shape = [max_value + 1 for max_value in problem.max_counts]
        self.successors = np.ravel_multi_index(np.moveaxis(transition.state, -1, 0), shape).tolist()
        self.rewards = transition.reward.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.observations[0], {}

    def step(self, action):
        event = bisect.bisect(self.cumulative_probabilities, self.np_random.random())
        reward = self.rewards[self.state][action][event]
        self.state = self.successors[self.state][action][event]
        return self.observations[self.state], reward, False, False, {}


def measure_gaps(budgets, env, problem, seed):
    """Return the deterministic policy's optimality gap in percent when the run first reaches each of `budgets`.

    `budgets` maps a label to an attribute of `Run` and its limit.
    """
    policies = {}

    def record_policy(run):
        for name, (attribute, limit) in budgets.items():
            if getattr(run, attribute) >= limit:
                policies.setdefault(name, run.policy)
        return len(policies) == len(budgets)

    rpgrad.train(env, GAMMA, 10**9, seed, callback=record_policy, score=False)
    return [max(rpgrad.gap(problem, policies[name], GAMMA, deterministic=True).percent, 0) for name in budgets]


def print_gap_table(budgets, wrap_problem, seeds):
    print(f"| % from the optimum: median (worst) | {' | '.join(budgets)} |\n|---|{'--:|' * len(budgets)}")
    for name, problem_type in PROBLEMS.items():
        problem = problem_type()
        columns = zip(*(measure_gaps(budgets, wrap_problem(problem), problem, seed) for seed in seeds), strict=True)
        print(f"| {name} | {' | '.join(f'{median(gaps):.2f} ({max(gaps):.2f})' for gaps in columns)} |", flush=True)


def print_large_table(seeds):
    print("| issuing | best base stock | its value | seed | gain of the trained policy |\n|---|--:|--:|--:|---|")
    for issuing in ("lifo", "fifo"):
        env = PerishableInventory(shelf_life=5, lead_time=2, issuing=issuing)
        values = {level: rpgrad.evaluate(env, env.rule(level), GAMMA, rollouts=128).mean for level in range(6, 16)}
        best_level = max(values, key=lambda level: values[level])
        for seed in seeds:
            policy = rpgrad.train(env, GAMMA, 5_000_000, seed, score=False).policy
            gain = rpgrad.compare(env, policy, env.rule(best_level), GAMMA, 500, seed, deterministic=True)
            print(f"| {issuing} | {best_level} | {values[best_level]:.0f} | {seed} | {gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["gymnasium", "compiled", "large"])
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    seeds = range(101, 101 + options.seeds)
    step_budgets = {"1 M steps": ("steps", 10**6)}
    if options.table == "gymnasium":
        print_gap_table(step_budgets, lambda problem: partial(GymnasiumProblem, problem), seeds)
    elif options.table == "compiled":
        print_gap_table(
            step_budgets | {"10 s": ("seconds", 10), "10 M steps": ("steps", 10**7)}, lambda problem: problem, seeds
        )
    else:
        print_large_table(seeds)


if __name__ == "__main__":
    main()
