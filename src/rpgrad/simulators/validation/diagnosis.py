"""Find out why one probe gave different traces.

Independent randomness, such as the operating system's, leaves estimates valid. State that outlives an episode, and
instances that differ from each other, do not.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rpgrad.errors import InputError
from rpgrad.simulators import env_state
from rpgrad.simulators.validation.cursors import find_drifting_counters
from rpgrad.simulators.validation.probes import Probe, Prober, Trace, find_mismatch, has_mismatch
from rpgrad.simulators.validation.random_episodes import Finding
from rpgrad.simulators.validation.serial_dependence import has_drift, is_autocorrelated
from rpgrad.simulators.variables import checkpoint_numbers

# With these counts, independent randomness passes for a deterministic pattern in under 1 of 10,000 diagnoses.
_REPEAT_COUNT, _SEQUENCE_COUNT = 8, 5
_SERIES_LENGTH = 64
_MAX_NAMED_ATTRIBUTES = 4


class Diagnosis(NamedTuple):
    """`fault` is set if estimates would be wrong. `is_random` tells whether independent randomness was seen."""

    fault: Finding | None = None
    is_random: bool = False


def make_dependence_error(env_name: str, fault: Finding) -> InputError:
    return InputError(f"No estimate on the env {env_name} would be valid. {fault.message}")


def diagnose_mismatch(prober: Prober, probe: Probe, repeated_trace: Trace | None = None) -> Diagnosis:
    """Repeat `probe` in the first instance and in new ones. `repeated_trace` is one that it has given twice."""
    pool = prober.pool

    def run_sequence() -> list[Trace]:
        return [prober.run_probe(probe) for _ in range(_REPEAT_COUNT)]

    def run_in_new_instance() -> list[Trace]:
        pool.replace_instance(0)
        return run_sequence()

    if has_solver_noise(prober, probe):
        is_dependent = _depends_on_variables(prober, probe, run_sequence)
        return Diagnosis(_describe_carried_state(prober, probe)) if is_dependent else Diagnosis(is_random=True)
    sequence = run_sequence()
    if not pool.host_env.is_borrowed:
        used_sequence, sequence = sequence, run_in_new_instance()
        if _is_constant(sequence):
            traces = [sequence[0], used_sequence[0]] if _is_constant(used_sequence) else [sequence[0]]
            for _ in range(max(_SEQUENCE_COUNT, pool.host_env.variant_count)):
                if not _is_constant(sequence := run_in_new_instance()):
                    break
                traces.append(sequence[0])
            else:
                is_identical = _is_constant(traces if repeated_trace is None else [*traces, repeated_trace])
                return Diagnosis(None if is_identical else INSTANCES_DIFFER)
        elif _is_repeatable(sequence, run_in_new_instance):
            return Diagnosis(_describe_carried_state(prober, probe))
    elif _is_constant(sequence):
        return Diagnosis()
    if _depends_on_variables(prober, probe, run_sequence) or _is_serially_dependent(prober, probe):
        return Diagnosis(_describe_carried_state(prober, probe))
    if counter_names := find_drifting_counters(prober, probe):
        return Diagnosis(make_carried_state_finding(counter_names))
    return Diagnosis(is_random=True)


def has_solver_noise(prober: Prober, probe: Probe) -> bool:
    """Return whether a Box2D world outlives a reset.

    The order in which its iterative solver visits contacts then depends on earlier episodes. Every order approximates
    the same physics, so the differences count as noise.
    """
    world_type = getattr(sys.modules.get("Box2D"), "b2World", None)
    if world_type is None:
        return False
    worlds = env_state.find_objects(prober.pool.instances[0].original, world_type)
    prober.run_probe(probe.shorten(0))
    remaining = env_state.find_objects(prober.pool.instances[0].original, world_type)
    return any(remaining.get(path) is world for path, world in worlds.items())


INSTANCES_DIFFER = Finding(
    "seed",
    "A fresh copy of the env and a used one produced different episodes from one seed, so its instances are not the "
    "same problem. Draw random parameters in reset and not in the constructor, do not modify class attributes "
    "or files there, and clear the state of earlier episodes in reset.",
)


def _is_constant(traces: Sequence[Trace]) -> bool:
    longest = max(traces, key=len)
    return all(find_mismatch(longest, trace) is None for trace in traces)


def _is_repeatable(sequence: list[Trace], run_again: Callable[[], list[Trace]]) -> bool:
    """Return whether `run_again` always gives `sequence`, with the differences between its traces."""
    for _ in range(_SEQUENCE_COUNT - 1):
        if has_mismatch(sequence, repeated := run_again()) or _is_constant(repeated):
            return False
    return True


def _depends_on_variables(prober: Prober, probe: Probe, run_sequence: Callable[[], list[Trace]]) -> bool:
    """Return whether rewinding the env's numeric variables repeats its traces. That finds a global cursor too."""
    with checkpoint_numbers(prober.pool.instances[0].original) as rewind:

        def run_after_rewind() -> list[Trace]:
            prober.run_probe(probe)  # other state that is periodic must not return to the same phase
            rewind()
            return run_sequence()

        sequence = run_sequence()
        return not _is_constant(sequence) and _is_repeatable(sequence, run_after_rewind)


def _is_serially_dependent(prober: Prober, probe: Probe) -> bool:
    series = prober.stack_traces([prober.run_probe(probe) for _ in range(_SERIES_LENGTH)])
    return is_autocorrelated(series) or has_drift(series)


def _describe_carried_state(prober: Prober, probe: Probe) -> Finding:
    snapshots = []
    for _ in range(3):
        prober.run_probe(probe.shorten(0))
        snapshots.append(env_state.capture_values(prober.pool.instances[0].original))
        prober.run_probe(probe)
    paths = [path for path, value in snapshots[0].items() if any(other.get(path) != value for other in snapshots)]
    return make_carried_state_finding(paths)


def make_carried_state_finding(paths: list[str]) -> Finding:
    """Return the fault of an env whose variables at `paths` outlive an episode."""
    names = list(dict.fromkeys(map(env_state.format_path, paths)))
    return Finding(
        "seed",
        "The same seed and actions produced different episodes, because the env keeps state from earlier episodes"
        + (f" (reset leaves different values in {', '.join(names[:_MAX_NAMED_ATTRIBUTES])})" if names else "")
        + ". Initialise all state in reset: draw a position in a data set from self.np_random instead of advancing a "
        "cursor, and remove any wrapper that normalises with running statistics.",
    )
