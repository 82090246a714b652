"""Detect a constructor that draws the problem at random, so that one instance is only one sample of the env."""

from itertools import combinations

import gymnasium as gym
import numpy as np

from rpgrad.simulators import env_state
from rpgrad.simulators.factory import get_construction_draws
from rpgrad.simulators.validation.probes import Probe, Prober, Trace, has_mismatch
from rpgrad.simulators.validation.serial_dependence import has_drift

_CONSTRUCTION_SEEDS = (1, 2, 3, 0)  # the last one is the default
_MAX_SEED_BITS = 96  # NumPy takes 128 bits from the operating system
_SERIES_LENGTH, _NOISY_INSTANCE_COUNT = 48, 3


def depends_on_global_rng(prober: Prober, probes: list[Probe]) -> bool:
    """Return whether the constructor draws from a global generator, unless it seeds that or `reset` redraws it all."""
    pool = prober.pool
    if not get_construction_draws(pool.instances[0].original):
        return False
    draws, initial_states, final_states, traces = set(), [], [], []
    for seed in _CONSTRUCTION_SEEDS:
        pool.replace_instance(0, construction_seed=seed)
        draws.add(get_construction_draws(pool.instances[0].original))
        initial_states.append(env_state.capture_values(pool.instances[0].original))
        traces.append([prober.run_probe(probe) for probe in probes])
        final_states.append(env_state.capture_values(pool.instances[0].original))
    if len(draws) == 1:
        return False
    paths = [path for path, value in initial_states[0].items() if any(s.get(path) != value for s in initial_states)]
    # Without a visible difference, the draw may select a rare variant or be stored outside Python.
    return (
        not paths
        or any(state.get(path) != final_states[0].get(path) for state in final_states for path in paths)
        or any(has_mismatch(traces[0], other) for other in traces)
    )


def has_drawn_entropy(env: gym.Env) -> bool:
    """Return whether the new instance `env` has drawn from a NumPy generator that the operating system seeded."""
    return any(
        isinstance(entropy := getattr(generator.seed_seq, "entropy", None), int)
        and entropy.bit_length() > _MAX_SEED_BITS
        and repr(generator.state) != repr(type(generator)(generator.seed_seq).state)
        for generator in env_state.find_objects(env, np.random.BitGenerator).values()
    )


def are_instances_random(prober: Prober, probes: list[Probe]) -> bool:
    """Return whether new instances keep differing from each other, without a trend."""
    series: list[list[Trace]] = []
    for _ in range(_SERIES_LENGTH):
        prober.pool.replace_instance(0)
        series.append([prober.run_probe(probe) for probe in probes])
    is_varied = any(has_mismatch(series[-1], traces) for traces in series[_SERIES_LENGTH // 2 :])
    return is_varied and not any(has_drift(prober.stack_traces(traces)) for traces in zip(*series, strict=True))


def do_noisy_instances_differ(prober: Prober, probe: Probe) -> bool:
    """Return whether the level of an output depends on the instance, in an env with unseeded noise."""
    series = []
    for _ in range(_NOISY_INSTANCE_COUNT):
        prober.pool.replace_instance(0)
        series.append([prober.run_probe(probe) for _ in range(_SERIES_LENGTH)])
    return any(has_drift(prober.stack_traces(first + second)) for first, second in combinations(series, 2))
