"""A batch whose steps stay on an accelerator. Functions of a `Batch` are compiled and run there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from rpgrad.compilation import programs
from rpgrad.rollouts.batch import Batch, concatenate_ranges
from rpgrad.rollouts.requests import Requests


class StepColumns(NamedTuple):
    """The columns of a stored step: the observation, the action, the reward, the channels and any reward residual."""

    observation_size: int
    action_size: int
    channel_names: tuple[str, ...]
    has_reward_residual: bool

    @property
    def size(self) -> int:
        return self.observation_size + self.action_size + 1 + len(self.channel_names) + self.has_reward_residual

    def split(self, steps: Any) -> tuple[Any, Any, Any, Mapping[str, Any]]:
        """Return the observations, actions, rewards and channels of NumPy or JAX `steps`, as `Batch` takes them."""
        reward_column = self.observation_size + self.action_size
        rewards, *channels = (steps[:, column].astype(float) for column in range(reward_column, self.size))
        if self.has_reward_residual:
            rewards = rewards + channels.pop()
        observations, actions = steps[:, : self.observation_size], steps[:, self.observation_size : reward_column]
        return observations, actions, rewards, dict(zip(self.channel_names, channels, strict=True))


class DeviceArrays(NamedTuple):
    """Buffers of a fixed capacity. Rollout i fills `steps` from `offsets[i]`, and an unused rollout has length 0."""

    steps: Float[Array, "step_capacity column"]
    offsets: Int[Array, " rollout_capacity"]
    lengths: Int[Array, " rollout_capacity"]
    endings: Int[Array, " rollout_capacity"]
    last_observations: Float[Array, "rollout_capacity observation_size"]


@dataclass(frozen=True)
class DeviceBatch:
    """The rollouts of `requests`. Only their `lengths` and `endings` are on the host."""

    requests: Requests
    lengths: np.ndarray
    endings: np.ndarray
    columns: StepColumns
    arrays: DeviceArrays

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())

    def run(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Return `function(batch, *arguments)` as NumPy arrays, where `batch` is a `TracedBatch` of these rollouts.

        It is traced in float64, as NumPy would compute it. The arrays and floats in `arguments` are passed as values,
        and their other leaves must be hashable.
        """
        dynamic, static_arguments = eqx.partition(arguments, lambda leaf: isinstance(leaf, np.ndarray | float))
        leaves, structure = jax.tree.flatten(dynamic)
        static_leaves, static_structure = jax.tree.flatten(static_arguments)
        static = function, structure, tuple(static_leaves), static_structure, self.columns, self.requests.group_size
        arrays = (*self.arrays, *map(np.asarray, leaves))
        with jax.enable_x64(True):
            program = programs.compile_program(_call_on_batch, static, *arrays, device=self.arrays.steps.device)
            return jax.device_get(program(*arrays))

    def copy_to_host(self) -> Batch:
        steps, offsets, _, _, last_observations = jax.device_get(self.arrays)
        rollout_count = len(self.lengths)
        step_arrays = self.columns.split(steps[concatenate_ranges(offsets[:rollout_count], self.lengths)])
        return Batch(self.requests, self.lengths, self.endings, last_observations[:rollout_count], *step_arrays)


class TracedBatch(Batch):
    """A `Batch` of JAX arrays, padded with empty rollouts and with steps that belong to none.

    The sums ignore the padding. A result for each rollout, or each group, has further entries to discard.
    """

    def __init__(self, arrays: DeviceArrays, columns: StepColumns, group_size: int) -> None:
        rollout_capacity = len(arrays.lengths) // group_size * group_size
        offsets, lengths, endings, last_observations = (array[:rollout_capacity] for array in arrays[1:])
        ends = jnp.cumsum(lengths, dtype=jnp.int32)
        step_indices = jnp.arange(len(arrays.steps), dtype=jnp.int32)
        boundaries = jnp.zeros_like(step_indices).at[ends[:-1]].add(1, mode="drop")
        self._rollout_indices = jnp.cumsum(boundaries, dtype=jnp.int32)
        self._group_size, self._ends, self._step_indices = group_size, ends, step_indices
        self.is_step = step_indices < ends[-1]
        # Padding repeats the first step, which is valid input to the policy and the critic.
        buffer_indices = jnp.where(self.is_step, step_indices + self.spread(offsets - ends + lengths), 0)
        steps = columns.split(arrays.steps[buffer_indices])
        super().__init__(None, lengths, endings, last_observations, *steps)  # ty: ignore[invalid-argument-type]

    @override
    def spread(self, per_rollout: Any) -> Any:
        return per_rollout[self._rollout_indices]

    @override
    def following(self, per_step: Any, at_the_end: Any) -> Any:
        final = self.spread(at_the_end) if jnp.ndim(at_the_end) else at_the_end
        return jnp.where(self._step_indices == self.spread(self.lasts), final, jnp.roll(per_step, -1))

    @override
    def totals(self, per_step: Any) -> Any:
        suffix_sums = self._compute_suffix_sums(per_step)
        return suffix_sums[self.starts] - suffix_sums[self._ends]

    @override
    def sums_to_go(self, per_step: Any) -> Any:
        suffix_sums = self._compute_suffix_sums(per_step)
        return suffix_sums[:-1] - self.spread(suffix_sums[self._ends])

    @override
    def sum_over_group(self, per_step: Any) -> Any:
        def gather_member(member_index: int) -> jax.Array:
            rollout_indices = self._rollout_indices // self._group_size * self._group_size + member_index
            is_running = self.step_numbers < self.lengths[rollout_indices]
            return jnp.where(is_running, per_step[self.starts[rollout_indices] + self.step_numbers], 0)

        return sum(map(gather_member, range(self._group_size)))

    def _compute_suffix_sums(self, per_step: jax.Array) -> jax.Array:
        """Unlike a scatter that adds, a cumulative sum gives the same bits in every run on a GPU."""
        masked = jnp.where(self.is_step, per_step.T, 0).T
        return jax.lax.cumsum(jnp.concatenate([masked, jnp.zeros_like(masked[:1])]), reverse=True)


def run_on_batch(batch: Batch | DeviceBatch, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(batch, *arguments)`, computed where the steps of `batch` are."""
    return batch.run(function, *arguments) if isinstance(batch, DeviceBatch) else function(batch, *arguments)


def _call_on_batch(static: tuple[Any, ...], *arrays: jax.Array) -> PyTree:
    function, structure, static_leaves, static_structure, columns, group_size = static
    array_count = len(DeviceArrays._fields)
    batch = TracedBatch(DeviceArrays(*arrays[:array_count]), columns, group_size)
    arguments = eqx.combine(structure.unflatten(arrays[array_count:]), static_structure.unflatten(static_leaves))
    return function(batch, *arguments)
