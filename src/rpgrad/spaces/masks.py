"""Action masks. A flat mask has one flag for each option, in the order in which the action space declares them."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float

from rpgrad.errors import InputError
from rpgrad.spaces.layout import Layout, list_part_indices

INVALID_FLAG_MESSAGE = "the action mask has a value other than 1 (allowed) and 0 (forbidden)"
# By value of Gymnasium's mask of a MultiBinary coordinate: 0 and 1 force that value, and 2 allows both.
TERNARY_FLAGS = np.array([[True, False], [False, True], [True, True]])
_INVALID_FLAG = -1


def flatten_mask(mask: Any, action_layout: Layout, xp: ModuleType = np) -> Float[Any, " option"]:
    """Return `mask`, which is flat or nested like the action, as a float32 vector of the library `xp`.

    A value other than 0 and 1 raises `InputError`. A traced one becomes -1, which the batch's validation rejects.
    """
    values = xp.asarray(mask).ravel() if hasattr(mask, "ravel") else None  # the common case, on the hot path
    if values is None or len(values) != action_layout.option_count:
        values = _concatenate_leaves(mask, action_layout, xp)
    if len(values) != action_layout.option_count:
        raise InputError(f"the action mask has {len(values)} flags for {action_layout.option_count} options")
    if values.dtype == bool:
        return values.astype(np.float32)
    if xp is not np:
        return xp.where((values == 0) | (values == 1), values.astype(np.float32), _INVALID_FLAG)
    if invalid_values := set(values.tolist()) - {0, 1}:
        raise InputError(f"{INVALID_FLAG_MESSAGE}: {invalid_values.pop()!r}")
    return values.astype(np.float32)


def find_ternary_leaves(leaf_sizes: Sequence[int], nestings: Sequence[Any], action_layout: Layout) -> list[bool]:
    """Return for each leaf of a mask whether it has Gymnasium's one value for each coordinate of a `MultiBinary`."""
    if sum(leaf_sizes) == action_layout.option_count:
        return [False] * len(leaf_sizes)
    parts = [action_layout.parts[nesting] if isinstance(nesting, int) else None for nesting in nestings]
    return [
        part is not None and part.dtype == "int8" and part.option_count == 2 * part.size == 2 * size
        for part, size in zip(parts, leaf_sizes, strict=True)
    ]


def _concatenate_leaves(mask: Any, action_layout: Layout, xp: ModuleType) -> Any:
    items = list(iter_mask_items(mask, action_layout, action_layout.nesting))
    # As in Gymnasium's `space.sample(mask)`, None leaves a subspace unmasked.
    leaves = [
        xp.ones(_count_options(action_layout, nesting), bool) if leaf is None else xp.asarray(leaf).ravel()
        for leaf, nesting in items
    ]
    is_ternary = find_ternary_leaves([len(leaf) for leaf in leaves], [nesting for _, nesting in items], action_layout)
    for index in np.flatnonzero(is_ternary):
        # Booleans would more likely mean "may be set" than Gymnasium's "must be set", so they stay an error.
        if (leaf := leaves[index]).dtype.kind in "iu":
            valid_leaf = leaf.clip(0, 2)  # an invalid value is kept, so that it is reported
            flags = xp.where((leaf == valid_leaf)[:, None], xp.asarray(TERNARY_FLAGS)[valid_leaf], leaf[:, None])
            leaves[index] = flags.ravel()
    return xp.concatenate([xp.zeros(0, bool), *leaves])


def iter_mask_items(mask: Any, action_layout: Layout, nesting: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the leaves of `mask` in flat order, each with the nesting of the subspace in which it was found.

    `nesting` selects the subspace of `action_layout` that `mask` describes.
    """
    kind, children = ("leaf", ()) if isinstance(nesting, int) else nesting
    is_sequence = isinstance(mask, tuple | list)
    if isinstance(mask, Mapping):
        if kind == "leaf":
            raise InputError("the action mask has a dict where the action space has none")
        for key, child in children:
            if _count_options(action_layout, child):
                if key not in mask:
                    raise InputError(f"the action mask lacks the key {key!r}")
                yield from iter_mask_items(mask[key], action_layout, child)
    elif is_sequence and kind == "tuple" and _has_item_for_each_child(mask, action_layout, children):
        for item, (_, child) in zip(mask, children, strict=True):
            if _count_options(action_layout, child):
                yield from iter_mask_items(item, action_layout, child)
    elif is_sequence and not all(map(np.isscalar, mask)):
        for item in mask:
            if item is not None:
                yield from iter_mask_items(item, action_layout, nesting)
    else:
        yield mask, nesting


def _has_item_for_each_child(mask: Any, action_layout: Layout, children: Any) -> bool:
    """Return whether the sequence `mask` holds one mask for each of `children`, and None for a continuous one."""
    return len(mask) == len(children) and all(
        not np.isscalar(item) and getattr(item, "ndim", 1) if _count_options(action_layout, child) else item is None
        for item, (_, child) in zip(mask, children, strict=True)
    )


def _count_options(action_layout: Layout, nesting: Any) -> int:
    return sum(action_layout.parts[index].option_count for index in list_part_indices(nesting))
