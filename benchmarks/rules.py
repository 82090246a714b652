"""Rule tuning and evaluation against exact solutions. All results are step counts or errors, independent of hardware.

`tuning` needs the cma package (pip install cma). It gets the same env, initial values, bounds and initial
standard deviations as `tune`, and the candidates of a generation use common random numbers.
"""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from tables import print_selected_table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import operations as ops

import rpgrad
from rpgrad.rules.parameters import ParameterSpace

GAMMA, STEP_BUDGET = 0.95, 40_000
STEP_GRID = np.arange(1000, STEP_BUDGET + 1, 1000)
CMA_SETTINGS = [(2, 0.05), (4, 0.05), (8, 0.05), (4, 0.2)]  # rollouts per candidate, and γ^t at truncation


@dataclass(frozen=True)
class Problem:
    name: str
    make_env: Callable
    rule: Callable
    ranges: dict
    integer_names: tuple
    compute_exact_value: Callable
    optimal_value: float
    tolerance: float

    def compute_gap(self, parameters):
        return self.compute_exact_value(**parameters) / self.optimal_value - 1

    def compute_gap_curve(self, history):
        """Return the gap of the latest parameters in `history` at each of `STEP_GRID`."""
        step_counts, gaps = zip(*((steps, self.compute_gap(parameters)) for steps, parameters in history), strict=True)
        return np.array([math.inf, *gaps])[np.searchsorted(step_counts, STEP_GRID, side="right")]


def iter_problems():
    stock = ops.Stock(fixed=64)
    yield Problem(
        name="(s, S), 0.5%",
        make_env=partial(ops.Stock, fixed=64),
        rule=ops.reorder,
        ranges={"s": (30, 0, 100), "S": (100, 0, 200)},
        integer_names=("s", "S"),
        compute_exact_value=cache(partial(stock.compute_exact_value, gamma=GAMMA)),
        optimal_value=stock.find_optimum(GAMMA, range(8, 22), range(20, 75))[0],
        tolerance=0.005,
    )
    yield Problem(
        name="PI, 1%",
        make_env=ops.Plant,
        rule=ops.PI,
        ranges={"kp": (1, 0, 10), "ki": (0.1, 0, 2)},
        integer_names=(),
        compute_exact_value=partial(ops.Plant.compute_exact_value, gamma=GAMMA),
        optimal_value=ops.Plant.find_optimum(GAMMA)[0],
        tolerance=0.01,
    )


def tune_with_rpgrad(problem, seed):
    arguments = (problem.make_env, problem.rule, problem.ranges, GAMMA, STEP_BUDGET, seed, problem.integer_names)
    return rpgrad.tune(*arguments, score=False).history


def tune_with_cma(problem, seed, rollout_count, min_discount):
    import cma

    env, rng = problem.make_env(), np.random.default_rng(seed)
    space = ParameterSpace.parse_ranges(problem.ranges, problem.integer_names)
    horizon = math.ceil(math.log(min_discount) / math.log(GAMMA))

    def simulate_cost(parameters, env_seed):
        is_class = isinstance(problem.rule, type)
        rule = problem.rule(**parameters) if is_class else partial(problem.rule, **parameters)
        observation, total_cost = env.reset(seed=env_seed)[0], 0.0
        for step_index in range(horizon):
            observation, reward, *_ = env.step([rule(observation)])
            total_cost -= GAMMA**step_index * reward
        return total_cost

    options = {"bounds": [0, 1], "CMA_stds": space.initial_stds, "seed": seed + 1, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(space.initial_point, 1, options)
    history, steps = [], 0
    while steps < STEP_BUDGET:
        points, env_seeds = strategy.ask(), rng.integers(2**31, size=rollout_count).tolist()
        strategy.tell(
            points,
            [sum(simulate_cost(space.decode_point(point), env_seed) for env_seed in env_seeds) for point in points],
        )
        steps += len(points) * rollout_count * horizon
        history.append((steps, space.decode_point(strategy.result.xfavorite)))
    return history


def compare_tuners(seed_count):
    yield "problem", "method", "half stay within", "three quarters", "first touch", "within at the end", "median gap"
    methods = {"`tune`": tune_with_rpgrad} | {
        f"cma, {rollout_count} cut at {min_discount}": partial(
            tune_with_cma, rollout_count=rollout_count, min_discount=min_discount
        )
        for rollout_count, min_discount in CMA_SETTINGS
    }
    for problem in iter_problems():
        for name, method in methods.items():
            gaps = np.array([problem.compute_gap_curve(method(problem, seed)) for seed in range(seed_count)])
            is_within = gaps <= problem.tolerance
            reversed_rates = is_within.mean(axis=0)[::-1]
            stays_within = (np.logical_and.accumulate(reversed_rates >= fraction)[::-1] for fraction in (0.5, 0.75))
            has_been_within = np.logical_or.accumulate(is_within, axis=1).mean(axis=0) >= 0.5
            masks = (*stays_within, has_been_within)
            step_cells = (f"{STEP_GRID[mask][0]:,}" if mask.any() else f"over {STEP_BUDGET:,}" for mask in masks)
            final_count = f"{is_within[:, -1].sum()} of {seed_count}"
            yield problem.name, name, *step_cells, final_count, f"{np.median(gaps[:, -1]):.2%}"


def measure_warm_start_gain(seed_count):
    yield "base stock at the start", "seeds that claim a gain", "gain: least, median, most", "greatest possible gain"
    logging.disable(logging.WARNING)
    exact_values = {level: ops.Stock().compute_exact_value(level, level, 0.99) for level in (26, 32, 33)}
    # Demand is an integer, so the value is linear between integer levels.
    for level, initial_value in ((32.5, (exact_values[32] + exact_values[33]) / 2), (26, exact_values[26])):
        train = partial(rpgrad.train, ops.Stock, 0.99, 300_000, start_from=partial(ops.reorder, s=level, S=level))
        gains = [train(seed=seed).gain for seed in range(seed_count)]
        significant_count = f"{sum(gain.low > 0 for gain in gains)} of {seed_count}"
        gain_quantiles = ", ".join(
            f"{quantile:.1f}" for quantile in np.quantile([gain.mean for gain in gains], [0, 0.5, 1])
        )
        yield level, significant_count, gain_quantiles, f"{exact_values[26] - initial_value:.1f}"


def check_queue_results(seed_count):
    yield "SimPy admission queue", "result", "exact"
    exact_value = ops.compute_admission_value(ops.make_admission_flags(2))
    rule = partial(ops.admit, limit=2)
    evaluate = partial(rpgrad.evaluate, ops.Admission, rule, ops.QUEUE_GAMMA, 100, duration="dt")
    values = [evaluate(seed=seed) for seed in range(seed_count)]
    pooled = rpgrad.Estimate.of(np.array([value.mean for value in values]))
    yield f"value of the threshold 2, over {100 * seed_count:,} rollouts", pooled, f"{exact_value:.6g}"
    tune = partial(
        rpgrad.tune, ops.Admission, ops.admit, {"limit": (6, 0, ops.QUEUE_CAPACITY)}, ops.QUEUE_GAMMA, 20_000
    )
    for duration in ("dt", None):
        limits = [tune(seed, "limit", score=False, duration=duration).parameters["limit"] for seed in range(seed_count)]
        limit_counts = ", ".join(
            f"{limit} ({count} of {seed_count})" for limit, count in sorted(Counter(limits).items())
        )
        optimal_limit = np.argmax(
            [
                ops.compute_admission_value(ops.make_admission_flags(limit), per_event=not duration)
                for limit in range(ops.QUEUE_CAPACITY + 1)
            ]
        )
        yield f"tuned threshold, discounting {'in time' if duration else 'per event'}", limit_counts, optimal_limit


def measure_average_coverage(seed_count):
    repeat_count = 100 * seed_count
    yield "room", "rollouts", "measure", f"of {repeat_count:,} intervals, those that cover", "those withheld"
    evaluate = partial(rpgrad.evaluate, ops.CompiledAdmission(), gamma=ops.QUEUE_GAMMA, duration="dt")
    for limit, rollouts in ((3, 100), (8, 100), (8, 24)):
        exact_averages = ops.compute_admission_averages(limit)
        policy, names = ops.make_threshold_policy(limit), list(exact_averages)
        values = [evaluate(policy, rollouts=rollouts, seed=seed, measures=names) for seed in range(repeat_count)]
        for name, exact_average in exact_averages.items():
            averages = [average for value in values if (average := value.measures[name].average)]
            coverage = np.mean([average.low <= exact_average <= average.high for average in averages])
            yield limit, rollouts, name, f"{coverage:.1%}", repeat_count - len(averages)


if __name__ == "__main__":
    row_generators = {
        "tuning": compare_tuners,
        "starting": measure_warm_start_gain,
        "queue": check_queue_results,
        "averages": measure_average_coverage,
    }
    print_selected_table(row_generators, __doc__, "seeds", 10)
