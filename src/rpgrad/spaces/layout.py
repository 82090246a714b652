"""The layout of one Gymnasium space in a flat vector.

A flat value holds the continuous coordinates, followed by one zero-based index for each categorical one. Within each
group the keys of a `Dict` are sorted, so a policy's features do not depend on the order in which they were declared.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from rpgrad.errors import InputError
from rpgrad.spaces.limits import MAX_SPACE_SIZE, check_size
from rpgrad.spaces.scaling import Scaling

MAX_NESTING_DEPTH = 32
MAX_OPTION_COUNT = 2**24  # float32 represents every integer up to this

type KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    """One leaf of a space. `low` and `high` are inclusive, one for each coordinate."""

    path: KeyPath
    categorical: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def bounds(self) -> Float[np.ndarray, "2 coordinate"]:
        return np.array([self.low, self.high], np.float64)

    @cached_property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @cached_property
    def option_count(self) -> int:
        """The number of options of all coordinates together, which is 0 for a Box."""
        return int(np.sum(self.bounds[1] - self.bounds[0] + 1)) if self.categorical else 0

    def format_name(self, root_name: str) -> str:
        """Return the expression that selects this leaf from a variable called `root_name`."""
        return root_name + "".join(f"[{key!r}]" for key in self.path)

    def get_leaf(self, value: Any) -> Any:
        """Return this leaf of `value`, which is an element of the root space."""
        for key in self.path:
            value = value[key]
        return value

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether a leaf may have `shape`. A single number is unambiguous with any number of axes."""
        return shape == self.shape or self.size == 1 == math.prod(shape)

    def convert_values(self, flat_values: Float[Any, "*batch coordinate"], xp: ModuleType) -> Any:
        """Return the flat values of a Box in its dtype. Neither rounding nor overflow takes them out of bounds."""
        dtype = np.dtype(self.dtype) if xp is np else jax.dtypes.canonicalize_dtype(self.dtype)
        if dtype == np.float32:
            return flat_values.astype(dtype)
        values = flat_values.astype(float)
        low, high = self._float64_limits if xp is np else self._compute_limits(values.dtype, dtype)
        return xp.minimum(xp.maximum(values, low), high).astype(dtype)

    @cached_property
    def _float64_limits(self) -> Float[np.ndarray, "2 coordinate"]:
        return self._compute_limits(np.dtype(float), np.dtype(self.dtype))

    def _compute_limits(self, float_dtype: np.dtype, target_dtype: np.dtype) -> Float[np.ndarray, "2 coordinate"]:
        """Return bounds of `float_dtype` between which a conversion to `target_dtype` stays in the space."""
        if target_dtype.kind not in "iu":
            return self.bounds.astype(float_dtype)
        dtype_info = np.iinfo(target_dtype)
        limits = self.bounds.clip(float(dtype_info.min), float(dtype_info.max)).astype(float_dtype)
        # An integer this large may have been rounded outwards, as 2**63 - 1 is to 2**63.
        is_inexact = np.abs(limits) >= 2 / np.finfo(float_dtype).eps
        return np.where(is_inexact, np.nextafter(limits, limits[::-1]), limits)


@dataclass(frozen=True)
class Layout:
    """A flattened space.

    `nesting` is an index into `parts`, or ("dict" or "tuple", ((key, nesting), ...)) with the keys in declared order.
    """

    parts: tuple[Part, ...]
    nesting: Any

    @classmethod
    def from_space(cls, space: gym.Space) -> Layout:
        leaves = list(_iter_leaves(space, ()))
        size = sum(math.prod(leaf.shape or ()) for _, leaf in leaves)
        advice = "Reduce it in the env, for example by downsampling an image."
        check_size("An observation or action space has {} coordinates", size, MAX_SPACE_SIZE, advice)
        parts = sorted((_create_part(path, leaf) for path, leaf in leaves), key=lambda part: part.categorical)
        if not sum(part.size for part in parts):
            raise InputError(f"The space {space} is empty.")
        part_indices = {part.path: index for index, part in enumerate(parts)}
        return cls(tuple(parts), _build_nesting(space, (), part_indices))

    @cached_property
    def slices(self) -> tuple[slice, ...]:
        ends = np.cumsum([part.size for part in self.parts]).tolist()
        return tuple(slice(end - part.size, end) for part, end in zip(self.parts, ends, strict=True))

    @cached_property
    def size(self) -> int:
        return self.slices[-1].stop

    @cached_property
    def continuous_size(self) -> int:
        """The number of continuous coordinates."""
        return self.size - len(self.option_counts)

    @cached_property
    def option_counts(self) -> tuple[int, ...]:
        """The number of options of each categorical coordinate."""
        counts = (part.bounds[1] - part.bounds[0] + 1 for part in self.parts if part.categorical)
        return tuple(int(count) for part_counts in counts for count in part_counts)

    @cached_property
    def option_count(self) -> int:
        return sum(self.option_counts)

    @cached_property
    def declared_option_indices(self) -> Int[np.ndarray, " option"] | None:
        """The index of each option in the declared order of the parts, or None if that is the order of `parts`."""
        declared_ranks = np.argsort(list_part_indices(self.nesting))
        option_ranks = np.repeat(declared_ranks, [part.option_count for part in self.parts])
        return np.argsort(np.argsort(option_ranks, kind="stable")) if (np.diff(option_ranks) < 0).any() else None

    @cached_property
    def one_hot_indices(self) -> tuple[Int[np.ndarray, " option"], Int[np.ndarray, " option"]]:
        """For each option of each categorical coordinate, the coordinate's column and the option's index."""
        columns = np.repeat(np.arange(self.continuous_size, self.size), np.array(self.option_counts, int))
        return columns, np.concatenate([np.empty(0, int), *map(np.arange, self.option_counts)])

    @cached_property
    def encoded_size(self) -> int:
        """The number of continuous coordinates plus the number of options of the categorical ones."""
        return self.continuous_size + self.option_count

    @cached_property
    def is_index(self) -> bool:
        """Whether the whole space is one categorical coordinate, such as the state of a tabular env."""
        return self.size == 1 and not self.continuous_size

    @cached_property
    def scaling(self) -> Scaling:
        boxes = [part for part in self.parts if not part.categorical]
        low, high = np.concatenate([np.empty((2, 0)), *(part.bounds for part in boxes)], axis=1)
        is_integer = np.array([part.is_integer for part in boxes for _ in range(part.size)], bool)
        return Scaling.from_bounds(low, high, is_integer)

    def matches(self, other: Layout, compare_bounds: bool) -> bool:
        """Return whether flat values have the same meaning in `other`. Box bounds count only if `compare_bounds`."""

        def get_signature(part: Part) -> tuple[Any, ...]:
            bounds = part.bounds.astype(np.float32).tolist() if compare_bounds or part.categorical else None
            return part.path, part.categorical, part.shape, bounds, compare_bounds and part.is_integer

        return list(map(get_signature, self.parts)) == list(map(get_signature, other.parts))

    def sort_keys(self) -> Layout:
        """Return the layout of this space with the keys of each `Dict` declared in sorted order."""
        return Layout(self.parts, _sort_nesting(self.nesting))

    def order_keys(self, value: Any) -> Any:
        """Return `value` with its dicts in declared order, which passing through a JAX transformation loses."""
        return self.assemble_value([part.get_leaf(value) for part in self.parts])

    def assemble_value(self, leaves: list[Any]) -> Any:
        """Return `leaves`, one for each of `parts`, nested in dicts and tuples like the space."""
        return _assemble_value(self.nesting, leaves)

    def flatten(self, value: Any, xp: ModuleType = np, dtype: Any = np.float32) -> Float[Any, " size"]:
        """Return `value`, an element of the space, as a vector. `xp` is numpy or jax.numpy."""
        return self.concatenate_leaves([xp.asarray(part.get_leaf(value)) for part in self.parts], xp, dtype)

    def concatenate_leaves(self, leaves: list[Any], xp: ModuleType, dtype: Any = np.float32) -> Float[Any, " size"]:
        """Return the flat value of `leaves`, which holds one array for each of `parts`."""
        leaves = [
            leaf.reshape(part.size) - part.bounds[0].astype(int) if part.categorical else leaf.reshape(part.size)
            for part, leaf in zip(self.parts, leaves, strict=True)
        ]
        return (leaves[0] if len(leaves) == 1 else xp.concatenate(leaves)).astype(dtype)

    def encode(self, flat_values: Float[Any, "*batch size"], shift: Any, scale: Any) -> Float[Any, "*batch feature"]:
        """Return the features of NumPy or JAX `flat_values`: (continuous − `shift`) / `scale`, and then one-hot."""
        continuous = (flat_values[..., : self.continuous_size] - shift) / scale
        if not self.option_counts:
            return continuous
        one_hot = self.encode_one_hot(flat_values).astype(flat_values.dtype)
        return continuous.__array_namespace__().concatenate([continuous, one_hot], axis=-1)

    def encode_one_hot(self, flat_values: Float[Any, "*batch size"]) -> Bool[Any, "*batch option"]:
        """Return one boolean for each option of each categorical coordinate of `flat_values`."""
        columns, options = self.one_hot_indices
        return flat_values[..., columns] == options

    def flatten_each(self, values: Any) -> Float[np.ndarray, "batch size"]:
        """Flatten each of the sequence `values`. This is the inverse of `unflatten_each`."""
        if self.nesting != 0:
            return np.array([self.flatten(value) for value in values])
        part, flat_values = self.parts[0], np.reshape(values, (len(values), self.size))
        return (flat_values - part.bounds[0].astype(int) if part.categorical else flat_values).astype(np.float32)

    def unflatten(self, flat_values: Float[Any, "*batch size"], xp: ModuleType = np) -> Any:
        """Return `flat_values` as an element of the space. Its leading axes become leading axes of each leaf."""
        leaves = []
        for part, columns in zip(self.parts, self.slices, strict=True):
            flat_leaf = flat_values[..., columns]
            if part.categorical:
                dtype = part.dtype if xp is np else jax.dtypes.canonicalize_dtype(part.dtype)
                flat_leaf = (flat_leaf.astype(int) + part.bounds[0].astype(int)).astype(dtype)
            else:
                flat_leaf = part.convert_values(flat_leaf, xp)
            leaf = flat_leaf.reshape(flat_values.shape[:-1] + part.shape)
            leaves.append(leaf[()] if part.categorical else leaf)
        return self.assemble_value(leaves)

    def unflatten_each(self, flat_values: Float[np.ndarray, "batch size"]) -> Any:
        """Return a sequence with one element of the space for each of `flat_values`."""
        if self.nesting == 0:
            return self.unflatten(flat_values)
        return [self.unflatten(flat_value) for flat_value in flat_values]


def list_part_indices(nesting: Any) -> list[int]:
    """Return the indices of the parts in `nesting`, in declared order."""
    if isinstance(nesting, int):
        return [nesting]
    return [index for _, child in nesting[1] for index in list_part_indices(child)]


def _iter_leaves(space: gym.Space, path: KeyPath) -> Iterator[tuple[KeyPath, gym.Space]]:
    if len(path) > MAX_NESTING_DEPTH:
        raise InputError(f"A space is nested more than {MAX_NESTING_DEPTH} levels deep.")
    if (children := _get_children(space)) is not None:
        for key, child in _sort_by_key(children) if isinstance(space, gym.spaces.Dict) else children:
            yield from _iter_leaves(child, (*path, key))
    else:
        yield path, space


def _create_part(path: KeyPath, space: gym.Space) -> Part:
    low: Any
    high: Any
    match space:
        case gym.spaces.Box():
            low, high = space.low.astype(float), space.high.astype(float)
        case gym.spaces.Discrete():
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        case gym.spaces.MultiDiscrete():
            low, high = space.start.astype(int), space.start.astype(int) + space.nvec.astype(int) - 1
        case gym.spaces.MultiBinary():
            low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
        case _:
            raise InputError(
                f"The space {space} ({type(space).__name__}) is not supported. Use Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
            )
    is_categorical = not isinstance(space, gym.spaces.Box)
    if is_categorical and np.any(high - low >= MAX_OPTION_COUNT):
        raise InputError(f"The space {space} has over {MAX_OPTION_COUNT:,} options. Describe it as a Box.")
    bounds = (tuple(np.ravel(bound).tolist()) for bound in (low, high))
    return Part(path, is_categorical, space.shape or (), np.dtype(space.dtype).name, *bounds)


def _get_children(space: gym.Space) -> list[tuple[Any, gym.Space]] | None:
    if isinstance(space, gym.spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, gym.spaces.Tuple) else None


def _sort_by_key[Value](items: list[tuple[Any, Value]]) -> list[tuple[Any, Value]]:
    return sorted(items, key=lambda item: str(item[0]))


def _sort_nesting(nesting: Any) -> Any:
    if isinstance(nesting, int):
        return nesting
    kind, children = nesting
    children = [(key, _sort_nesting(child)) for key, child in children]
    return kind, tuple(_sort_by_key(children) if kind == "dict" else children)


def _build_nesting(space: gym.Space, path: KeyPath, part_indices: dict[KeyPath, int]) -> Any:
    if (children := _get_children(space)) is None:
        return part_indices[path]
    kind = "dict" if isinstance(space, gym.spaces.Dict) else "tuple"
    return kind, tuple((key, _build_nesting(child, (*path, key), part_indices)) for key, child in children)


def _assemble_value(nesting: Any, leaves: list[Any]) -> Any:
    if isinstance(nesting, int):
        return leaves[nesting]
    kind, children = nesting
    values = {key: _assemble_value(child, leaves) for key, child in children}
    return values if kind == "dict" else tuple(values.values())
