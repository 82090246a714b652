"""Remark 1: EstQ with its horizon sampled from Geom(1 − γ^½), against Geom(1 − γ)."""

from collections.abc import Iterator

import numpy as np

from rpgrad.analysis.restart import sample_q_estimates
from rpgrad.envs.tabular import TabularMDP
from rpgrad.estimators.paper import Q_LAW, STATE_LAW
from rpgrad.paper import pendulum
from rpgrad.paper.points import ExperimentConfig, Point
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options

HORIZON_LAWS = {"Geom(1 − √γ), the paper's": Q_LAW, "Geom(1 − γ)": STATE_LAW}
PROBLEMS = ("reward 1", "pendulum")
STATISTICS = ("largest |estimate|", "variance", "variance × steps")
GAMMAS = (0.9, 0.97, 0.99)


def run_remark_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Yield `STATISTICS` of 1,000 estimates per run of one Q(s, a), for each problem, horizon law and γ.

    The pendulum starts horizontal and at rest, with zero torque.
    """
    samples_per_run = config.scale_count(1000)
    with open_simulator(pendulum.ENV, Options()) as simulator:
        untrained_agent = pendulum.create_initial_agents(simulator, config)[0]
    cases = (
        (TabularMDP([[[1.0]]], [[1.0]]), TabularPolicy([[0.0]]), 0, 0),
        (pendulum.ENV, untrained_agent, (np.pi / 2, 0.0), [0.0]),
    )
    for problem, (env, policy, state, action) in zip(PROBLEMS, cases, strict=True):
        for series, law in HORIZON_LAWS.items():
            for gamma in GAMMAS:
                estimates, step_count = sample_q_estimates(
                    env, policy, state, action, gamma, config.run_count * samples_per_run, config.seed, Options(), law
                )
                estimates_by_run = estimates.reshape(config.run_count, samples_per_run)
                steps_per_estimate = step_count / estimates.size
                variances = estimates_by_run.var(axis=1, ddof=1)
                statistics = (np.abs(estimates_by_run).max(axis=1), variances, variances * steps_per_estimate)
                for name, samples in zip(STATISTICS, statistics, strict=True):
                    yield Point.from_samples(f"{problem}: {name}", series, gamma, samples, steps_per_estimate)
