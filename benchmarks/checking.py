"""Error rates of `certify`, `until_stationary` and `bias_test`, and the tightness of the paper's bounds."""

import sys
from pathlib import Path

import numpy as np
from tables import print_selected_table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from problems import make_random_mdp
from stationary_points import GAMMA, LOGITS, compute_exact_squared_norm, scale_advantages

import rpgrad
from rpgrad.estimators.registry import ESTIMATORS
from rpgrad.exact import tabular


def make_near_optimal_logits(mdp, margin):
    """Return logits that favour each state's best action by `margin`."""
    return margin * np.eye(3)[rpgrad.solve(mdp, GAMMA).policy]


def measure_certify_coverage(repeats):
    yield "policy", "median ‖∇J‖²", "coverage", "width / truth, median", "width / truth, largest"
    cases = {
        "at a stationary point": lambda mdp: (scale_advantages(mdp, 0), LOGITS),
        "near: advantages × 0.04": lambda mdp: (scale_advantages(mdp, 0.04), LOGITS),
        "near: best logits 6 ahead": lambda mdp: (mdp, make_near_optimal_logits(mdp, 6)),
        "near: best logits 10 ahead": lambda mdp: (mdp, make_near_optimal_logits(mdp, 10)),
        "near: best logits 20 ahead": lambda mdp: (mdp, make_near_optimal_logits(mdp, 20)),
        "far": lambda mdp: (mdp, LOGITS),
    }
    for name, make_case in cases.items():
        rows = []
        for seed in range(repeats):
            mdp, logits = make_case(make_random_mdp(seed))
            estimate = rpgrad.certify(mdp, rpgrad.TabularPolicy(logits), GAMMA, 4000, seed)
            rows.append((compute_exact_squared_norm(mdp, logits), estimate.low, estimate.high))
        exact, low, high = np.array(rows).T
        widths = [f"{statistic((high - low) / exact):.2f}" if exact.all() else "" for statistic in (np.median, np.max)]
        yield name, f"{np.median(exact):.2g}", f"{np.mean((low <= exact) & (exact <= high)):.1%}", *widths


def measure_stop_rate(repeats):
    """Count early stops with a frozen policy. Any stop with `epsilon` below the true ‖∇J‖² is a false positive."""
    yield "EPS / true ‖∇J‖²", "runs that stop"
    mdp = make_random_mdp(0)
    frozen_settings: dict = {
        "start_from": rpgrad.TabularPolicy(LOGITS),
        "update": "plain",
        "step_size": 1e-12,
        "rollouts": 400,
    }
    for ratio in (0.999, 2):
        epsilon = ratio * compute_exact_squared_norm(mdp, LOGITS)
        runs = (
            rpgrad.train(mdp, GAMMA, 200_000, seed, until_stationary=epsilon, score=False, **frozen_settings)
            for seed in range(repeats)
        )
        yield ratio, f"{sum(run.stationary is not None for run in runs)} of {repeats}"


def run_bias_tests(_repeats):
    yield "estimator", "passes", "largest error, in standard errors"
    for name in ESTIMATORS:
        report = rpgrad.bias_test(name)
        yield f"`{name}`", "yes" if report else "no", f"{max(finding.max_z_score for finding in report.findings):.1f}"


def measure_bound_tightness(repeats):
    ratios = []
    for seed in range(repeats):
        mdp = make_random_mdp(seed)
        logits, direction = np.random.default_rng(seed).normal(0, 2, (2, 7, 3))
        bounds = rpgrad.Bounds.of_table(mdp, GAMMA)
        sampled_gradients = rpgrad.rollout_gradients(mdp, rpgrad.TabularPolicy(logits), GAMMA, 200, seed, "rpg").logits
        gradient = tabular.compute_gradient(mdp, logits, GAMMA)
        perturbed_gradient = tabular.compute_gradient(mdp, logits + direction / 100, GAMMA)
        slope = np.linalg.norm(gradient - perturbed_gradient) / np.linalg.norm(direction / 100)
        measurements = np.linalg.norm(sampled_gradients, axis=(1, 2)).max(), np.linalg.norm(gradient), slope
        ratios.append(np.divide(measurements, (bounds.estimate, bounds.gradient, bounds.lipschitz)))
    yield "quantity", "largest, as a share of its bound"
    names = ("an `rpg` estimate", "‖∇J‖", "the slope of ∇J")
    yield from ((name, f"{ratio:.2g}") for name, ratio in zip(names, np.max(ratios, axis=0), strict=True))


if __name__ == "__main__":
    row_generators = {
        "certify": measure_certify_coverage,
        "stops": measure_stop_rate,
        "bias": run_bias_tests,
        "bounds": measure_bound_tightness,
    }
    print_selected_table(row_generators, __doc__, "repeats", 200)
