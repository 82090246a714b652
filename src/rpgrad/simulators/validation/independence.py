"""Test that an episode depends only on its seed and its actions, as the independence of rollouts requires.

`check` and every call that samples use `assess_independence`.
"""

from dataclasses import dataclass, field, replace

import gymnasium as gym

from rpgrad.simulators import env_state, global_rng
from rpgrad.simulators.host import iter_wrappers
from rpgrad.simulators.instances import EnvPool
from rpgrad.simulators.validation.construction import (
    are_instances_random,
    depends_on_global_rng,
    do_noisy_instances_differ,
    has_drawn_entropy,
)
from rpgrad.simulators.validation.cursors import Counters, find_cursors
from rpgrad.simulators.validation.diagnosis import (
    INSTANCES_DIFFER,
    diagnose_mismatch,
    has_solver_noise,
    make_carried_state_finding,
)
from rpgrad.simulators.validation.isolation import Isolation, apply_isolation
from rpgrad.simulators.validation.probes import Probe, Prober, Trace, find_mismatch, has_mismatch
from rpgrad.simulators.validation.random_episodes import Finding
from rpgrad.simulators.validation.random_state import isolate_random_state
from rpgrad.simulators.working_directory import get_env_directory

_EXTRA_DIAGNOSIS_STEPS = 2  # after the first mismatch
_ENTROPY_INSTANCE_COUNT = 12  # two instances may draw the same value of a discrete parameter
_INTERLEAVING_COUNT = 2  # a mismatch that does not recur is a rare random event


@dataclass(frozen=True)
class Assessment:
    """How an env can be sampled.

    Attributes:
        fault: the reason why no way of sampling gives valid estimates, if there is one.
        is_random: whether it has independent randomness that no seed controls.
        uses_global_rng: whether it draws from Python's or NumPy's global generator.
        shares_state: whether one instance affects another.
        shares_hidden_state: whether that state is outside Python, so that separate processes may share it too.
        isolation: what must precede each reset.
        step_count: the env steps that the assessment took.
    """

    fault: Finding | None = None
    is_random: bool = False
    uses_global_rng: bool = False
    shares_state: bool = False
    shares_hidden_state: bool = False
    isolation: Isolation = field(default_factory=Isolation)
    step_count: int = 0

    @property
    def needs_single_instance(self) -> bool:
        # Randomness would hide shared state from the test for it.
        return self.shares_state or self.is_random or bool(self.isolation)


def assess_independence(pool: EnvPool, probe_step_count: int, channels: tuple[str, ...] = ()) -> Assessment:
    """Repeat `probe_step_count` random steps in several ways. An ordinary env takes six times that many steps."""
    with global_rng.preserve_state(), pool.activate(1):
        if fault := _find_normalising_wrapper(pool.instances[0].original):
            return Assessment(fault)
        prober = Prober(pool, channels)
        assessment = _assess_with_isolation(prober, *prober.record_probes(probe_step_count))
    return replace(assessment, uses_global_rng=prober.uses_global_rng, step_count=prober.step_count)


def _find_normalising_wrapper(env: gym.Env) -> Finding | None:
    for wrapper in iter_wrappers(env):
        is_normaliser = isinstance(wrapper, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward)
        if is_normaliser and wrapper.update_running_mean:
            return Finding(
                "seed",
                f"The wrapper {type(wrapper).__name__} normalises with statistics of earlier episodes, so the problem "
                "changes while it is sampled. Remove it, since rpgrad normalises by itself and reports values in the "
                "env's units, or set its update_running_mean to False.",
            )
    return None


def _assess_with_isolation(prober: Prober, probes: list[Probe], traces: list[Trace]) -> Assessment:
    """Isolate episodes from the leftover randomness and from the constructor, and test what dependence remains."""
    pool = prober.pool
    if isolation := isolate_random_state(prober, probes):
        traces = [prober.run_probe(probe) for probe in probes]
    factory = None if pool.host_env.is_borrowed else pool.factory
    has_modified_arguments = factory is not None and factory.checkpoint.is_modified()
    if factory and has_modified_arguments:
        factory.close_cached_envs()  # only an instance that is built after `traces` shows the effect of a build
    assessment = _assess_probes(prober, probes, traces)
    if factory and pool.host_env.variant_count == 1 and assessment.fault is INSTANCES_DIFFER:
        if has_modified_arguments:
            apply_isolation(prober, isolation := replace(isolation, restores_arguments=True))
            pool.replace_instance(0)
            assessment = _assess_probes(prober, probes, [prober.run_probe(probe) for probe in probes])
        if assessment.fault is INSTANCES_DIFFER and are_instances_random(prober, probes):
            return Assessment(is_random=True, isolation=replace(isolation, rebuilds_instance=True))
    if factory and not assessment.fault:
        is_noisy = assessment.is_random and not has_solver_noise(prober, probes[0])
        if depends_on_global_rng(prober, probes) or (is_noisy and do_noisy_instances_differ(prober, probes[0])):
            isolation = replace(isolation, rebuilds_instance=True)
    return replace(assessment, isolation=isolation)


def _assess_probes(prober: Prober, probes: list[Probe], traces: list[Trace]) -> Assessment:
    pool = prober.pool
    variables = Counters.capture(pool.instances[0].original)
    if assessment := _repeat_probes(prober, probes, traces, env_index=0, is_repeated=False):
        return assessment
    if cursor_names := find_cursors(prober, probes, traces, variables):
        return Assessment(make_carried_state_finding(cursor_names))
    if pool.host_env.is_borrowed:
        for _ in range(pool.host_env.variant_count - 1):
            pool.close_instances()
            pool.open_instances(1)
            if has_mismatch(traces, [prober.run_probe(probe) for probe in probes]):
                return Assessment(INSTANCES_DIFFER)
        return Assessment()
    env_index = min(pool.capacity - 1, 1)
    instance_index, instance_count = 0, max(pool.host_env.variant_count - 1, 1)
    while (instance_index := instance_index + 1) <= instance_count:
        if env_index < len(pool.instances):
            pool.replace_instance(env_index)
        pool.open_instances(env_index + 1)
        if env_index and get_env_directory(pool.instances[0].original) != get_env_directory(pool.instances[1].original):
            return Assessment(shares_state=True)  # a process has one working directory
        if instance_index == 1 and any(variables) and has_drawn_entropy(pool.instances[env_index].original):
            instance_count += _ENTROPY_INSTANCE_COUNT
        # The reverse order exposes what an instance keeps from its first episode.
        if assessment := _repeat_probes(prober, probes[::-1], traces[::-1], env_index, is_repeated=True):
            return assessment
    if not env_index or prober.uses_global_rng:
        return Assessment()
    if _has_shared_generator(pool) or _is_state_reset_by_other_instance(prober, probes[0]):
        return Assessment(shares_state=True)
    for _ in range(_INTERLEAVING_COUNT):
        if not has_mismatch(traces[:2], [_run_interleaved(prober, *pair) for pair in (probes[:2], probes[1::-1])]):
            return Assessment()
    if has_solver_noise(prober, probes[0]):
        return Assessment(is_random=True)
    return Assessment(shares_state=True, shares_hidden_state=True)


def _repeat_probes(
    prober: Prober, probes: list[Probe], traces: list[Trace], env_index: int, is_repeated: bool
) -> Assessment | None:
    """Return None if each of `probes` gives its trace again, and otherwise the diagnosis."""
    for probe, trace in zip(probes, traces, strict=True):
        if (row_index := find_mismatch(trace, prober.run_probe(probe, env_index))) is not None:
            prober.pool.close_instances(remaining_count=1)
            short_probe = probe.shorten(row_index + _EXTRA_DIAGNOSIS_STEPS)
            diagnosis = diagnose_mismatch(prober, short_probe, trace if is_repeated else None)
            # If the mismatch did not recur, the cause is open, and one instance is right for more causes.
            return Assessment(diagnosis.fault, diagnosis.is_random, shares_state=not any(diagnosis))
    return None


def _has_shared_generator(pool: EnvPool) -> bool:
    # Instances often share a space, whose generator the caller may have used.
    first_ids, second_ids = (
        {id(generator) for path, generator in (instance.generators or {}).items() if not path.endswith(".np_random")}
        for instance in pool.instances[:2]
    )
    return bool(first_ids & second_ids)


def _is_state_reset_by_other_instance(prober: Prober, probe: Probe) -> bool:
    """Return whether resetting the second instance undoes a step of the first. It never undoes a counter or a log."""
    snapshots = []
    for current_probe, env_index in ((probe.shorten(0), 0), (probe, 0), (probe.shorten(0), 1)):
        prober.run_probe(current_probe, env_index)
        snapshots.append(env_state.capture_values(prober.pool.instances[0].original))
    after_reset, after_steps, after_other_reset = snapshots
    return any(after_steps.get(path) != value == after_other_reset.get(path) for path, value in after_reset.items())


def _run_interleaved(prober: Prober, probe: Probe, other_probe: Probe) -> Trace:
    """Return the trace of `probe`, while the second instance starts `other_probe` again and again."""
    trace, other_rows = [], iter(())
    for row in prober.iter_rows(probe, 0):
        trace.append(row)
        if next(other_rows, None) is None:
            other_rows = prober.iter_rows(other_probe.shorten(max(len(probe.actions) // 2, 1)), 1)
            next(other_rows, None)
    return trace
