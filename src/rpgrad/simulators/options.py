"""The simulator options that every call on an env accepts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from typing_extensions import TypedDict

from rpgrad.errors import InputError, check_choice, check_count, check_positive, is_finite_number
from rpgrad.settings_group import SettingsGroup

_MAX_WORKER_COUNT = 4096


class SimulatorKeywords(TypedDict, total=False):
    """The fields of `Options`, as optional keyword arguments."""

    env_args: Mapping[str, Any] | None
    truncation: Literal["continue", "end"] | None
    duration: str | None
    measures: str | Sequence[str] | None
    workers: int | None
    step_timeout: float | None
    ray: str | None
    devices: int | None
    failure_reward: float | None
    max_envs: int | None


@dataclass(frozen=True, kw_only=True)
class Options(SettingsGroup):
    """Keyword arguments of `train`, `evaluate` and every other call that runs an env.

    Attributes:
        env_args: keyword arguments for the env's constructor.
        truncation: "continue": a time limit is not part of the problem, so rollouts run past it.
            "end": a time limit, or any truncation by the env itself, terminates the task.
        duration: the key in `info` of each step's duration. γ is then the discount per unit of time.
        measures: the keys of additional `info` entries to record.
        workers: the number of processes that step the env. Results do not depend on it.
        step_timeout: the time in seconds after which a worker that has not finished a step is treated as stalled.
        ray: "local", or the address of a Ray cluster on which to run the workers.
            There is then one worker for each CPU of the cluster, unless `workers` is above 1.
        devices: the number of JAX devices over which a compiled env's rollouts are sharded.
        failure_reward: if given, an exception in the env's `step` terminates the rollout with this reward.
        max_envs: the maximum number of env instances that are open at once, over all workers.
    """

    env_args: Mapping[str, Any] = field(default_factory=dict)
    truncation: str = "continue"
    duration: str | None = None
    measures: tuple[str, ...] = ()
    workers: int = 1
    step_timeout: float = 60.0
    ray: str | None = None
    devices: int = 1
    failure_reward: float | None = None
    max_envs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_mappings("env_args")
        check_choice("truncation", self.truncation, ("continue", "end"))
        is_sequence = isinstance(self.measures, list | tuple)
        self._set_fields(
            measures=tuple(self.measures) if is_sequence else (self.measures,),
            workers=check_count("workers", self.workers),
            devices=check_count("devices", self.devices),
            step_timeout=check_positive("step_timeout", self.step_timeout),
        )
        if self.max_envs is not None:
            self._set_fields(max_envs=check_count("max_envs", self.max_envs))
        if self.failure_reward is not None and not is_finite_number(self.failure_reward):
            raise InputError(f"failure_reward must be a finite number, not {self.failure_reward!r}.")
        if self.workers > _MAX_WORKER_COUNT:
            raise InputError(f"workers must be at most {_MAX_WORKER_COUNT:,}, not {self.workers:,}.")
        if self.ray is not None and not (
            isinstance(self.ray, str) and re.fullmatch(r"local|[^\s/]+:\d{1,5}", self.ray)
        ):
            raise InputError(f'ray must be "local" or the address of a cluster, as HOST:PORT, not {self.ray!r}.')
        for name in (self.duration, *self.measures):
            if not isinstance(name, str | None):
                raise InputError(f"duration and measures must be string keys of the env's info, not {name!r}.")

    @property
    def channels(self) -> tuple[str, ...]:
        """The keys of `info` to record, with `duration` first if it is set."""
        return tuple(dict.fromkeys(name for name in (self.duration, *self.measures) if name is not None))

    @property
    def worker_count(self) -> int:
        """`workers`, reduced so that each worker can open an env. With `ray`, 1 means one worker for each CPU."""
        if self.max_envs is None:
            return self.workers
        return self.max_envs if self.ray is not None and self.workers == 1 else min(self.workers, self.max_envs)

    def in_worker(self) -> Options:
        """Return the options for a worker process, which receives the env with `env_args` already applied."""
        inherited_names = {option.name for option in fields(Options)} - {"env_args", "workers", "ray", "max_envs"}
        max_envs = None if self.max_envs is None else self.max_envs // self.worker_count
        return Options(**{name: getattr(self, name) for name in inherited_names}, max_envs=max_envs)
