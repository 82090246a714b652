"""python benchmarks/learners.py TABLE ...: what the default learner reaches, apart from the race.

aliased   how many seeds choose the best action where two states give one observation
hard      CliffWalking, and Pendulum at γ 0.999
default   the seconds of a default call, against the on-policy learner
returns   MuJoCo returns after 100,000 and 300,000 steps
motor     gym-electric-motor's current control, which must be installed
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from learning_problems import AlternatingStates, DelayedPenalty, Regulator

import rpgrad


def format_range(values):
    return f"{median(values):,.4g} ({min(values):,.4g} to {max(values):,.4g})"


def measure_episode_return(env_id, policy, episode_count=10):
    env, total = gym.make(env_id), 0.0
    for seed in range(10_000, 10_000 + episode_count):
        observation, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, is_done = total + float(reward), terminated or truncated
    return total / episode_count


def print_aliased_table(seeds):
    for env_type in (DelayedPenalty, AlternatingStates):
        for is_box in (False, True):
            runs = (rpgrad.train(partial(env_type, is_box), env_type.gamma, seed=seed, score=False) for seed in seeds)
            count = sum(run.policy.act(env_type(is_box).observations[0]) == env_type.best_action for run in runs)
            print(f"| {env_type.__name__}, {'Box' if is_box else 'Discrete'} | {count} of {len(seeds)} |", flush=True)


def print_hard_table(seeds):
    def train_policies(env, gamma):
        return (rpgrad.train(env, gamma, seed=seed, score=False).policy for seed in seeds)

    gaps = [rpgrad.gap("CliffWalking-v1", policy, 0.99).percent for policy in train_policies("CliffWalking-v1", 0.99)]
    print(f"| CliffWalking, % from the optimum | {format_range(np.round(gaps, 3))} |", flush=True)
    returns = [measure_episode_return("Pendulum-v1", policy, 50) for policy in train_policies("Pendulum-v1", 0.999)]
    print(f"| Pendulum at γ 0.999, episode return | {format_range(returns)} |", flush=True)


def print_default_call_table(seeds):
    def measure_seconds(env, **keywords):
        start_time = time.process_time()
        rpgrad.train(env, **keywords)
        return time.process_time() - start_time

    for env in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", Regulator):
        rpgrad.train(env, steps=50_000)  # compiles both learners
        pairs = [[measure_seconds(env, seed=seed, learner=name) for name in ("auto", "on-policy")] for seed in seeds]
        auto, on_policy = np.median(pairs, axis=0)
        print(
            f"| {getattr(env, '__name__', env)} | {auto:.1f} | {on_policy:.1f} | {auto / on_policy:.2f} |", flush=True
        )


def print_return_table(seeds):
    for env_id in ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"):
        returns = {100_000: [], 300_000: []}
        for seed in seeds:

            def record_early_return(run, env_id=env_id, returns=returns):
                if run.steps >= 100_000 and len(returns[100_000]) == len(returns[300_000]):
                    returns[100_000].append(measure_episode_return(env_id, run.policy))

            run = rpgrad.train(env_id, steps=300_000, seed=seed, callback=record_early_return, score=False)
            returns[300_000].append(measure_episode_return(env_id, run.policy))
        print(f"| {env_id} | {' | '.join(map(format_range, returns.values()))} |", flush=True)


def print_motor_table(seeds):
    import gym_electric_motor

    env = partial(gym_electric_motor.make, "Cont-CC-PermExDc-v0", visualization=())
    for seed in seeds:
        policy = rpgrad.train(env, steps=20_000, seed=seed, score=False).policy
        print(f"| {seed} | {rpgrad.evaluate(env, policy, rollouts=16)} |", flush=True)


TABLES = {
    "aliased": (print_aliased_table, 20),
    "hard": (print_hard_table, 5),
    "default": (print_default_call_table, 3),
    "returns": (print_return_table, 3),
    "motor": (print_motor_table, 3),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, help="the number of seeds, from 101")
    options = parser.parse_args()
    for print_table, seed_count in map(TABLES.get, options.tables):
        print_table(range(101, 101 + (options.seeds or seed_count)))
