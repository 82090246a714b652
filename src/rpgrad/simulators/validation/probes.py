"""Short episodes with a fixed seed and fixed actions, repeated to see what else an env's outputs depend on."""

import copy
import pickle
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float64

from rpgrad.errors import Error
from rpgrad.simulators import global_rng
from rpgrad.simulators.instances import EnvPool
from rpgrad.simulators.returned_values import convert_reward
from rpgrad.simulators.validation.random_episodes import get_action_mask, sample_action
from rpgrad.spaces import Layout

_MAX_PROBE_COUNT, _MAX_PROBE_LENGTH = 10, 100
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-7

type Trace = Sequence[Float64[np.ndarray, " value"]]
"""The outputs of the reset and of each step of one episode, up to any exception."""


@dataclass
class Probe:
    """A seed and actions. Each action is valid only under the pickled mask at its index in `masks`."""

    seed: int
    actions: list[Any] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)

    def add_action(self, action: Any, observation: Any, info: Any) -> None:
        self.actions.append(copy.deepcopy(action))
        self.masks.append(pickle.dumps(get_action_mask(observation, info)))

    def shorten(self, length: int) -> Probe:
        return Probe(self.seed, self.actions[:length], self.masks[:length])


def find_mismatch(first: Trace, second: Trace) -> int | None:
    """Return the index of the first row in which two traces differ, unless that difference is only rounding.

    Later rows are ignored, because the dynamics may amplify rounding.
    """
    for index, (first_row, second_row) in enumerate(zip(first, second, strict=False)):
        if first_row.tobytes() != second_row.tobytes():
            is_close = np.allclose(first_row, second_row, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
            return None if is_close else index
    return None


def has_mismatch(first_traces: Sequence[Trace], second_traces: Sequence[Trace]) -> bool:
    return any(find_mismatch(*pair) is not None for pair in zip(first_traces, second_traces, strict=True))


class _ProbeRecorder(gym.Wrapper):
    def __init__(self, env: gym.Env, probe: Probe) -> None:
        super().__init__(env)
        self._probe = probe

    def reset(self, **keywords: Any) -> Any:
        self._probe.seed, self._outputs = keywords["seed"], self.env.reset(**keywords)
        return self._outputs

    def step(self, action: Any) -> Any:
        self._probe.add_action(action, self._outputs[0], self._outputs[-1])
        self._outputs = self.env.step(action)
        return self._outputs


@contextmanager
def record_probe(pool: EnvPool) -> Generator[Probe]:
    """Yield a probe that receives the seed and the actions of the one episode that the body runs in `pool`."""
    probe, prepare_episode = Probe(seed=0), pool.prepare_episode

    def install_recorder(seed: int) -> None:
        if prepare_episode:
            prepare_episode(seed)
        if pool.instances[0].has_failed:
            pool.replace_instance(0)
        pool.instances[0].env = _ProbeRecorder(pool.instances[0].env, probe)

    pool.prepare_episode = install_recorder
    try:
        yield probe
    finally:
        pool.prepare_episode = prepare_episode
        if isinstance(recorder := pool.instances[0].env, _ProbeRecorder):
            pool.instances[0].env = recorder.env


class Prober:
    """Runs probes in the instances of an active `pool`, inside `global_rng.preserve_state`.

    An exception only ends the episode: the env may reject a random action that the policy would never take.

    Attributes:
        channels: the keys of `info` whose values end each row of a trace.
        step_count: the env steps taken so far.
        uses_global_rng: whether the env drew from a global generator in `record_probes`.
    """

    def __init__(self, pool: EnvPool, channels: Sequence[str] = ()) -> None:
        self.pool, self.channels = pool, channels
        self.step_count, self.uses_global_rng = 0, False
        env = pool.instances[0].original
        self._layouts = Layout.from_space(env.observation_space), Layout.from_space(env.action_space)
        self._action_space = copy.deepcopy(env.action_space)  # seeding must not affect the env's own space
        self._action_space.seed(0)

    def record_probes(self, step_count: int) -> tuple[list[Probe], list[Trace]]:
        """Run at least two episodes of random actions, with about `step_count` steps in total."""
        probes: list[Probe] = []
        traces: list[Trace] = []
        remaining_count = step_count
        while remaining_count > 0 and len(probes) < _MAX_PROBE_COUNT:
            probes.append(probe := Probe(seed=len(probes) + 1))
            action_count = min(remaining_count, step_count // 2, _MAX_PROBE_LENGTH)
            global_rng.set_seed(probe.seed)
            with global_rng.preserve_state() as has_drawn:
                traces.append(list(self.iter_rows(probe, 0, action_count)))
                self.uses_global_rng |= has_drawn()
            remaining_count -= max(len(probe.actions), 1)
        return probes, traces

    def run_probe(
        self, probe: Probe, env_index: int = 0, global_seed: int = 0, reseeds_generators: bool = True
    ) -> Trace:
        """Return the trace of `probe`, with the global generators seeded as the sampler seeds them."""
        global_rng.set_seed(probe.seed + global_seed)
        return list(self.iter_rows(probe, env_index, reseeds_generators=reseeds_generators))

    def stack_traces(self, traces: Sequence[Trace]) -> Float64[np.ndarray, "trace value"]:
        """Return a row for each trace, of the length that most of them reach. A shorter one is left out."""
        length = int(np.quantile([len(trace) for trace in traces], 0.1, method="lower"))
        if not length:
            return np.zeros((0, 0))
        values = np.array([trace[:length] for trace in traces if len(trace) >= length])
        # A channel may hold a wall time, which drifts.
        return values[:, :, : values.shape[2] - len(self.channels)].reshape(len(values), -1)

    def iter_rows(
        self, probe: Probe, env_index: int, new_action_count: int = 0, reseeds_generators: bool = True
    ) -> Iterator[np.ndarray]:
        """Yield the trace of `probe`. With `new_action_count`, add up to that many random actions to it."""
        try:
            observation, info = self.pool.reset(env_index, probe.seed, reseeds_generators)
            yield self._make_row(observation, 0.0, False, False, {})
            for step_index in range(new_action_count or len(probe.actions)):
                if new_action_count:
                    action = sample_action(self._action_space, *self._layouts, observation, info, "")
                    probe.add_action(action, observation, info)
                elif pickle.dumps(get_action_mask(observation, info)) != probe.masks[step_index]:
                    return
                self.step_count += 1
                result = self.pool.instances[env_index].env.step(copy.deepcopy(probe.actions[step_index]))
                observation, reward, terminated, truncated, info = result
                yield self._make_row(observation, reward, terminated, truncated, info)
                if terminated or truncated:
                    return
        except Error:
            raise
        except Exception, SystemExit:
            self.pool.instances[env_index].has_failed = True

    def _make_row(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> np.ndarray:
        return np.concatenate(
            [
                [convert_reward(reward), bool(terminated), bool(truncated)],
                self._layouts[0].flatten(observation, dtype=float),
                [float(info.get(name, 0)) for name in self.channels],
            ]
        )
