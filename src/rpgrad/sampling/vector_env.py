"""Vector envs: indexed copies of an env, which the host sampler resets and steps."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from rpgrad.simulators.instances import EnvPool, ResetResult

type StepResult = tuple[Any, ...]
"""The observation, reward, terminated, truncated and info, as the env returned them and without validation."""


class VectorEnv(Protocol):
    def activate(self, env_count: int) -> AbstractContextManager[None]:
        """Return a context in which the first `env_count` envs can be used."""

    def reset(self, env_index: int, env_key: np.ndarray) -> ResetResult:
        """Start the rollout with `env_key` in env `env_index`."""

    def seed_step_noise(self, env_index: int, noise_key: np.ndarray) -> None:
        """Let `noise_key` determine the noise of the remaining steps in env `env_index`."""

    def step(self, active_indices: Sequence[int], actions: Any) -> Iterable[StepResult]:
        """Step each env in `active_indices`. `actions` is indexed by env."""


class StepError:
    """What `VectorEnv.step` yields instead of a `StepResult` if the env raises `error`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class GymVectorEnv:
    """The instances of `pool`. One that raised an exception is replaced before its next rollout."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool

    def activate(self, env_count: int) -> AbstractContextManager[None]:
        return self._pool.activate(env_count)

    def reset(self, env_index: int, env_key: np.ndarray) -> ResetResult:
        return self._pool.reset(env_index, get_reset_seed(env_key))

    def seed_step_noise(self, env_index: int, noise_key: np.ndarray) -> None:
        self._pool.instances[env_index].seed_all_generators(get_reset_seed(noise_key))

    def step(self, active_indices: Sequence[int], actions: Any) -> Iterable[StepResult]:
        # A generator, so that each observation is read before the next env can overwrite a shared buffer.
        instances = self._pool.instances
        for env_index in active_indices:
            try:
                result: Any = instances[env_index].env.step(actions[env_index])
            except (Exception, SystemExit) as error:
                instances[env_index].has_failed, result = True, StepError(error)
            yield result


def get_reset_seed(env_key: np.ndarray) -> int:
    """Return 31 bits of `env_key`, because some envs pass their seed to generators that accept no more."""
    return int(env_key[0]) >> 1
