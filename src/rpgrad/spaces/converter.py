"""The fast path that flattens one observation and unflattens actions, in as few NumPy operations as possible.

Between compiled calls each distinct NumPy operation costs about 4 µs, so the general path through `Spaces` takes
longer than the policy itself. Unusual or invalid input falls back to the general path.
"""

import math
from operator import lt
from typing import Any

import numpy as np
from jaxtyping import Float

from rpgrad.spaces import MASK_KEY, Spaces


class FastSpaceConverter:
    def __init__(self, spaces: Spaces) -> None:
        layout, mask_sizes = spaces.observation, spaces.action.option_counts if spaces.masked else ()
        self._spaces = spaces
        self._is_single_leaf = layout.nesting == 0 and not spaces.masked
        self._leaf_shapes = [part.shape for part in layout.parts] + [(sum(mask_sizes),)] * spaces.masked
        offsets = [part.bounds[0] if part.categorical else np.zeros(part.size) for part in layout.parts]
        self._offsets = np.concatenate([*offsets, np.zeros(sum(mask_sizes))]) if any(map(np.any, offsets)) else None
        mask_boundaries = np.cumsum([layout.size, *mask_sizes]).tolist()
        self._mask_slices = list(map(slice, mask_boundaries[:-1], mask_boundaries[1:], strict=True))
        self._is_supported = not spaces.masked or spaces.action.declared_option_indices is None
        action_part, is_action_leaf = spaces.action.parts[0], spaces.action.nesting == 0
        self._is_action_vector = is_action_leaf and action_part.dtype == "float32" and len(action_part.shape) == 1
        self._is_action_discrete = is_action_leaf and action_part.categorical and not action_part.shape
        self._action_type = np.dtype(action_part.dtype).type
        self._action_offset = int(action_part.low[0]) if self._is_action_discrete else 0

    def flatten_observation(self, observation: Any, mask: Any) -> Float[np.ndarray, " observation_size"] | None:
        """Return the result of `Spaces.flatten_observation`, or None if `observation` or `mask` may be invalid."""
        spaces, layout = self._spaces, self._spaces.observation
        leaves = [observation] if self._is_single_leaf else self._get_leaves(observation, mask)
        try:
            if not self._is_supported or list(map(_get_shape, leaves)) != self._leaf_shapes:
                return None
            if self._offsets is None:
                flat_observation = np.concatenate(leaves, axis=None, dtype=np.float32)
            else:
                concatenated = np.concatenate(leaves, axis=None)
                flat_observation = (concatenated - self._offsets).astype(np.float32)
        except TypeError, ValueError:
            return None
        values = flat_observation.tolist()
        if not math.isfinite(sum(values)):
            return None
        if layout.option_counts:
            indices = values[layout.continuous_size : layout.size]
            if min(indices) < 0 or not all(map(lt, indices, layout.option_counts, strict=True)):
                return None
        if spaces.masked and not {0, 1}.issuperset(values[layout.size :]):
            return None
        for mask_slice in self._mask_slices:
            if 1 not in values[mask_slice]:
                return None
        return flat_observation

    def unflatten_action(self, flat_action: Float[Any, " action_size"]) -> Any:
        """Return the result of `Layout.unflatten` for one `flat_action`."""
        if self._is_action_discrete:
            return self._action_type(int(np.asarray(flat_action).item()) + self._action_offset)
        flat_action = np.array(flat_action)
        return flat_action if self._is_action_vector else self._spaces.action.unflatten(flat_action)

    def unflatten_actions(self, flat_actions: Float[np.ndarray, "env action_size"]) -> Any:
        """Return the result of `Layout.unflatten_each` for `flat_actions`."""
        if self._is_action_discrete and not self._action_offset:
            return flat_actions.astype(self._action_type, copy=False).ravel()
        return flat_actions if self._is_action_vector else self._spaces.action.unflatten_each(flat_actions)

    def _get_leaves(self, observation: Any, mask: Any) -> list[Any]:
        """Return the leaves of `observation`, followed by the mask if the env has masks."""
        leaves = [part.get_leaf(observation) for part in self._spaces.observation.parts]
        if self._spaces.masked:
            leaves.append(observation[MASK_KEY] if mask is None else mask)
        return leaves


def _get_shape(leaf: Any) -> tuple[int, ...]:
    return () if type(leaf) is int else np.shape(leaf)  # `np.shape` would convert an int to an array
