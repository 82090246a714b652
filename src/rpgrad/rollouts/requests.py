"""The specification of the rollouts to run. It determines all randomness of a rollout before the rollout starts."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jaxtyping import Int, Shaped, UInt32

from rpgrad.errors import InputError
from rpgrad.type_aliases import RolloutArray

MAX_STEP_INDEX = np.iinfo(np.int32).max
MAX_TIMED_STEPS = 2_000_000  # per rollout with step durations; more indicates that the simulator time does not advance


def make_rng(seed: int, stream_name: str, update_index: int = 0) -> np.random.Generator:
    """Return a generator whose stream is independent of that of any other `seed`, `stream_name` or `update_index`."""
    spawn_key = (zlib.crc32(stream_name.encode()), update_index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


@dataclass(frozen=True)
class Requests:
    """One entry for each rollout. A rollout is a function of only its entry and the policy.

    Attributes:
        horizons: the step that begins at simulator time t is taken if t ≤ horizon.
        env_keys: the key that determines the initial state and the env's noise.
        action_keys: the key that determines the policy's noise.
        forks: the step index from which the policy's noise is an independent stream. On an env that is reproducible
            from its seed, two rollouts with the same keys are identical up to the earlier fork, and diverge there.
        group_size: consecutive rollouts form groups of this size. Only the groups are independent.
        deterministic: whether the policy selects its most likely action instead of sampling one.
        notes: metadata for each rollout, which the estimator that planned them can read back from the batch.
        step_noise_keys: if given, a Gymnasium env's generators are seeded from these keys after its `reset`.
    """

    horizons: RolloutArray
    env_keys: UInt32[np.ndarray, "rollout 2"]
    action_keys: UInt32[np.ndarray, "rollout 2"]
    forks: Int[np.ndarray, " rollout"]
    group_size: int = 1
    deterministic: bool = False
    notes: Mapping[str, Shaped[np.ndarray, "rollout ..."]] = field(default_factory=dict)
    step_noise_keys: UInt32[np.ndarray, "rollout 2"] | None = None

    @classmethod
    def of(
        cls, rng: np.random.Generator, horizons: np.ndarray, group_size: int = 1, deterministic: bool = False
    ) -> Self:
        """Return one group for each of `horizons`, with keys drawn from `rng`.

        The `group_size` rollouts of a group share the horizon and the env key, and have independent action keys.
        """
        keys = rng.integers(2**32, size=(len(horizons), 1 + group_size, 2), dtype=np.uint32)
        horizons = np.repeat(np.asarray(horizons, float), group_size)
        env_keys, action_keys = np.repeat(keys[:, 0], group_size, axis=0), keys[:, 1:].reshape(-1, 2)
        return cls(horizons, env_keys, action_keys, np.full(len(horizons), MAX_STEP_INDEX), group_size, deterministic)

    def __post_init__(self) -> None:
        if not (is_valid := (self.horizons >= 0) & (self.horizons < MAX_STEP_INDEX)).all():
            raise InputError(
                f"horizons must lie between 0 and {MAX_STEP_INDEX:,}, not {self.horizons[~is_valid][0]:g}. "
                "Is gamma too close to 1?"
            )

    def __len__(self) -> int:
        return len(self.horizons)

    def __getitem__(self, index: slice | np.ndarray | list[int]) -> Requests:
        return Requests(
            horizons=self.horizons[index],
            env_keys=self.env_keys[index],
            action_keys=self.action_keys[index],
            forks=self.forks[index],
            group_size=self.group_size,
            deterministic=self.deterministic,
            notes={name: values[index] for name, values in self.notes.items()},
            step_noise_keys=None if self.step_noise_keys is None else self.step_noise_keys[index],
        )

    @property
    def groups(self) -> int:
        """The group count."""
        return len(self) // self.group_size

    def longest_first(self) -> Int[np.ndarray, " rollout"]:
        """Return the rollout indices by descending horizon. Starting them in this order balances the envs' load."""
        return np.argsort(-self.horizons, kind="stable")

    def noise_words(self) -> UInt32[np.ndarray, "rollout 4"]:
        """Return each rollout's input to `generate_noise`: the action key, the fork and the deterministic flag."""
        words = np.empty((len(self), 4), np.uint32)
        words[:, :2], words[:, 2], words[:, 3] = self.action_keys, self.forks, self.deterministic
        return words
