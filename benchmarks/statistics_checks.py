"""Coverage and cost of `evaluate`, and variance × steps of `gradient` against the paper's estimator."""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from measurements import (
    make_bimodal_length_mdp,
    measure_cost_against_truncation,
    measure_coverage,
    measure_gain_over_rpg,
)
from problems import make_queue_mdp, make_random_mdp


def run_checks(repeat_count, rollout_count):
    continuing_problems = {"random, γ 0.97": (make_random_mdp(0), 0.97), "queue, γ 0.99": (make_queue_mdp(), 0.99)}
    episodic_problems = {"episodes of 1 or 100 steps, γ 0.97": (make_bimodal_length_mdp(), 0.97)}
    for name, (mdp, gamma) in (continuing_problems | episodic_problems).items():
        yield f"Coverage at 100 rollouts: {name}", f"{measure_coverage(mdp, gamma, 100, repeat_count):.1%}"
    for name, (mdp, gamma) in continuing_problems.items():
        for reward_offset in (0, 10):
            cost = measure_cost_against_truncation(mdp, gamma, rollout_count, reward_offset)
            yield f"Cost against cutting at γ^t = 0.001: {name}, rewards + {reward_offset}", f"{cost:.2f}"
    for label, arguments in (("defaults", {}), ("group_size 4", {"group_size": 4})):
        gains = [measure_gain_over_rpg(make_random_mdp(seed), 0.97, rollout_count, arguments) for seed in range(10)]
        yield f"Gain over rpg, {label}: median of 10 random problems", f"{np.median(gains):,.0f}"
        queue_gain = measure_gain_over_rpg(make_queue_mdp(), 0.99, rollout_count, arguments)
        yield f"Gain over rpg, {label}: queue", f"{queue_gain:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000, help="confidence intervals per coverage estimate")
    parser.add_argument("--rollouts", type=int, default=10_000)
    options = parser.parse_args()
    print("| Check | Result |\n|---|---|")
    for check, result in run_checks(options.repeats, options.rollouts):
        print(f"| {check} | {result} |", flush=True)
