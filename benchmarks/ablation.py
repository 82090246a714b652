"""python benchmarks/ablation.py [RULE ...]: the on-policy learner on compiled envs, with one adaptive rule removed.

Each cell is the mean over the seeds: of the exact gap in percent for the operations problems, and otherwise of the
final policy's value.
"""

import argparse
from contextlib import ExitStack
from unittest.mock import patch

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import rpgrad
from rpgrad.compilation import programs
from rpgrad.learners import batch_schedule, on_policy
from rpgrad.learners.plateau import PlateauState
from rpgrad.updates import natural


def step_mountain_car(state, action, key):
    speed = jnp.clip(state[1] + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
    position = jnp.maximum(state[0] + speed, -1.2)
    return jnp.stack([position, jnp.where(position > -1.2, speed, 0)]), -1.0, position >= 0.5


def create_mountain_car():
    def reset(key):
        return jnp.array([-0.6, 0]) + jnp.array([0.2, 0]) * jax.random.uniform(key)

    return rpgrad.compiled_env(reset, step_mountain_car, gym.spaces.Box(-2, 2, (2,)), gym.spaces.Discrete(3))


# The env and the steps, at γ 0.99.
OPERATIONS_PROBLEMS = {
    "inventory": ("rpgrad/PerishableInventory", 500_000),
    "routing": ("rpgrad/RoutingQueues", 500_000),
}
CONTROL_PROBLEMS = {
    "Pendulum": ("rpgrad/Pendulum", 100_000),
    "Acrobot": ("rpgrad/Acrobot", 50_000),
    "CartPole": ("rpgrad/CartPole", 20_000),
    "MountainCar": (create_mountain_car(), 100_000),
}
# The keywords, and the arguments of `patch.object`.
ABLATIONS = {
    "none": ({}, []),
    "plateau search": ({}, [(PlateauState, "needs_random_search", False)]),
    "step size": ({}, [(natural, "KL_ADAPTATION_RATE", 0.0)]),
    "batch size": ({}, [(batch_schedule, "MAX_BATCH_STEPS", 600)]),
    "horizon law": ({"estimator_args": {"flat": 1.5}}, []),
    "coupling": ({"estimator_args": {"group_size": 1}}, []),
    "damping": ({"update_args": {"damping": 0.1}}, []),
    "exploration": ({"update_args": {"exploration": 0}}, []),
    "barrier": ({}, [(natural, "MIN_PROBABILITY_RATIO", 1e-30)]),
    "averaging": ({}, [(natural.NaturalStep, "get_result", lambda self, state, parameters: parameters)]),
    "normaliser": ({}, [(on_policy, "RENORMALISATION_THRESHOLD", np.inf)]),
}


def format_mean(values):
    return f"{np.mean(values):.3g} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2g}"


def measure_cells(keywords, seeds):
    for name, (env, steps) in (OPERATIONS_PROBLEMS | CONTROL_PROBLEMS).items():
        policies = [rpgrad.train(env, steps=steps, seed=seed, score=False, **keywords).policy for seed in seeds]
        if name in OPERATIONS_PROBLEMS:
            yield format_mean([rpgrad.gap(env, policy, 0.99).percent for policy in policies])
        else:
            yield format_mean([rpgrad.evaluate(env, policy, rollouts=50).mean for policy in policies])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rules", nargs="*", choices=ABLATIONS, metavar="RULE", help=", ".join(ABLATIONS))
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    print(f"| removed | {' | '.join(OPERATIONS_PROBLEMS | CONTROL_PROBLEMS)} |\n|---|{'--:|' * 6}")
    for rule in options.rules or ABLATIONS:
        keywords, patches = ABLATIONS[rule]
        with ExitStack() as stack:
            for arguments in patches:
                stack.enter_context(patch.object(*arguments))
            if rule == "barrier":  # it is part of a compiled program
                stack.callback(programs._compile_once.cache_clear)
                programs._compile_once.cache_clear()
            print(f"| {rule} | {' | '.join(measure_cells(keywords, range(101, 101 + options.seeds)))} |", flush=True)
