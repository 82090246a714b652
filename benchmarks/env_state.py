"""Measure the coverage of intervals on envs with state outside `reset(seed=...)`, and the cost of validation.

Usage: python benchmarks/env_state.py coverage [SEED_COUNT [ENV_NAME...]]
       python benchmarks/env_state.py cost ENV...
"""

import logging
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import rpgrad
from rpgrad.sampling import simulator
from rpgrad.sampling.replay_audit import ReplayAudit
from rpgrad.sampling.simulator import Simulator

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import stateful_envs as envs

FAILURE_PROBABILITY, FAILURE_REWARD, GAMMA, ROLLOUT_COUNT = 1 / 500, -50, 0.8, 50


class FailingEnv(envs.BanditEnv):
    """Pays 1 a step until it fails."""

    def step(self, action):
        if self.np_random.random() < FAILURE_PROBABILITY:
            raise ArithmeticError("the solver diverged")
        return 0, 1.0, False, False, {}


def measure_coverage(seed_count, names):
    valid_envs = [envs.GeneratorEnv, *envs.ISOLATED_ENVS, envs.EntropyParameterEnv, envs.SharedSimulatorEnv]
    valid_envs += [envs.EntropyEnv, envs.LoggingEnv]
    cases = {env.__name__: (env, 1.0, {}) for env in (*valid_envs, envs.CycleEnv, envs.CounterDriftEnv)}
    cases["CursorEnv"] = partial(envs.CursorEnv, rewards=envs.SPIKE_REWARDS), 1.0, {}
    failing_value = (1 + FAILURE_PROBABILITY * (FAILURE_REWARD - 1)) / (1 - GAMMA * (1 - FAILURE_PROBABILITY))
    cases["FailingEnv"] = FailingEnv, failing_value, {"failure_reward": FAILURE_REWARD, "max_envs": 4}
    for name in names or cases:
        env, expected, keywords = cases[name]
        covered_count = rejected_count = 0
        for seed in range(seed_count):
            try:
                estimate = rpgrad.evaluate(
                    partial(env, seed), envs.ACTION_1_POLICY, GAMMA, ROLLOUT_COUNT, seed, **keywords
                )
            except rpgrad.InputError, rpgrad.NoValue:
                rejected_count += 1
            else:
                covered_count += estimate.low <= expected <= estimate.high
        print(f"{name}: {covered_count} cover and {rejected_count} are rejected, of {seed_count}", flush=True)


def measure_cost(env_reference):
    totals = {"seconds": 0.0, "steps": 0}
    simulators = []

    def add_measurement(function):
        def run_measured(owner, *arguments):
            if isinstance(owner, Simulator):
                simulators.append(owner)
            start_time, start_count = time.thread_time(), simulators[-1].step_count
            result = function(owner, *arguments)
            totals["seconds"] += time.thread_time() - start_time
            totals["steps"] += simulators[-1].step_count - start_count
            return result

        return run_measured

    rpgrad.train(env_reference, steps=2000)  # compiles
    with (
        mock.patch.object(Simulator, "_validate_host_env", add_measurement(Simulator._validate_host_env)),
        mock.patch.object(ReplayAudit, "audit_batch", add_measurement(ReplayAudit.audit_batch)),
        mock.patch.object(simulator, "has_batch_drift", add_measurement(simulator.has_batch_drift)),
    ):
        start_time = time.thread_time()
        rpgrad.train(env_reference)
        seconds = time.thread_time() - start_time
    step_share, time_share = totals["steps"] / simulators[-1].step_count, totals["seconds"] / seconds
    print(f"{env_reference}: {step_share:.1%} of the steps, and {time_share:.1%} of {seconds:.1f} CPU s", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1] == "coverage":
        measure_coverage(int(sys.argv[2]) if len(sys.argv) > 2 else 200, sys.argv[3:])
    else:
        for argument in sys.argv[2:]:
            measure_cost(argument)
