"""An env's observation space, action space and action masks."""

from dataclasses import asdict, dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from rpgrad.errors import InputError
from rpgrad.spaces.layout import Layout, Part
from rpgrad.spaces.limits import MAX_POLICY_INPUT_SIZE, MAX_POLICY_OUTPUT_SIZE, MAX_TABLE_SIZE, check_size
from rpgrad.spaces.masks import INVALID_FLAG_MESSAGE, find_ternary_leaves, flatten_mask, iter_mask_items

MASK_KEY = "action_mask"

type _FlatObservations = Float[np.ndarray, "*batch observation_size"]


@dataclass(frozen=True)
class Spaces:
    """The layouts of an env's two spaces. If `masked`, a flat observation ends with its flat mask."""

    observation: Layout
    action: Layout
    masked: bool = False

    @cached_property
    def flat_observation_size(self) -> int:
        return self.observation.size + self.masked * self.action.option_count

    @cached_property
    def mask_in_observation(self) -> bool:
        return any(part.path[:1] == (MASK_KEY,) for part in self.observation.parts)

    @property
    def is_tabular(self) -> bool:
        return self.observation.is_index and self.action.is_index

    @property
    def dimension(self) -> float:
        """A measure of a problem's size: the continuous coordinates of both spaces, plus the bits of the others."""
        layouts = self.observation, self.action
        return sum(layout.continuous_size + float(np.log2(layout.option_counts).sum()) for layout in layouts)

    @cached_property
    def mask_parts(self) -> dict[Part, bool]:
        """The parts of the observation's mask in the order of a flat mask, and whether each is a ternary leaf."""
        part_tree = self.observation.assemble_value(list(self.observation.parts))
        parts, nestings = zip(*iter_mask_items(part_tree[MASK_KEY], self.action, self.action.nesting), strict=True)
        return dict(zip(parts, find_ternary_leaves([part.size for part in parts], nestings, self.action), strict=True))

    def check_policy_size(self, is_tabular: bool = False) -> None:
        """Raise `InputError` if these spaces are too large for training a network or, if `is_tabular`, a table."""
        observation, action = self.observation, self.action
        advice = "Describe a quantity as a Box, and split a combination of choices into a MultiDiscrete."
        description = "The action space has {} options and continuous coordinates"
        check_size(description, action.encoded_size, MAX_POLICY_OUTPUT_SIZE, advice)
        if is_tabular:
            description = "A tabular policy for these observation and action spaces has {} entries"
            check_size(description, observation.option_count * action.option_count, MAX_TABLE_SIZE, advice)
        elif not observation.is_index:
            description = "The observation space has {} options and continuous coordinates"
            advice = "Downsample an image in the env, and describe a quantity as a Box."
            check_size(description, observation.encoded_size, MAX_POLICY_INPUT_SIZE, advice)

    def sort_keys(self) -> Spaces:
        """Return these spaces with the keys of each `Dict` declared in sorted order."""
        return Spaces(self.observation.sort_keys(), self.action.sort_keys(), self.masked)

    def get_allowed_options(
        self, flat_observations: Float[Any, "*batch observation_size"]
    ) -> Bool[Any, "*batch option"]:
        """Return the masks of NumPy or JAX `flat_observations` in the order of a policy's logits."""
        is_allowed = flat_observations[..., self.observation.size : self.flat_observation_size] != 0
        indices = self.action.declared_option_indices
        return is_allowed if indices is None else is_allowed[..., indices]

    def find_validation_error(self, flat_observations: _FlatObservations) -> str | None:
        """Return the reason why `flat_observations` or their masks are invalid, or None if they are valid."""
        if self.masked and (flat_observations[..., self.observation.size :] < 0).any():
            return INVALID_FLAG_MESSAGE
        if observation_error := self.find_observation_error(flat_observations):
            return observation_error
        return "the action mask allows no action" if self.masked and self.has_empty_mask(flat_observations) else None

    def find_observation_error(self, flat_observations: _FlatObservations) -> str | None:
        """Like `find_validation_error`, but accept any mask. Use it for observations that no action follows."""
        layout = self.observation
        if not np.isfinite(flat_observations).all():
            return "the observation is not finite"
        if layout.option_counts:
            indices = flat_observations[..., layout.continuous_size : layout.size]
            if ((indices < 0) | (indices >= layout.option_counts)).any():
                return "the observation is outside its space"
        return None

    def has_empty_mask(self, flat_observations: _FlatObservations) -> bool:
        """Return whether any mask in `flat_observations` allows no option of some action coordinate."""
        flags, indices = flat_observations[..., self.observation.size :], self.action.declared_option_indices
        return not np.add.reduceat(flags if indices is None else flags[..., indices], self._mask_offsets, axis=-1).all()

    @cached_property
    def _mask_offsets(self) -> Int[np.ndarray, " coordinate"]:
        return np.cumsum((0, *self.action.option_counts[:-1]))

    @cached_property
    def is_observation_flat(self) -> bool:
        """Whether an observation can be copied into a flat observation without conversion."""
        part = self.observation.parts[0]
        is_part_flat = len(part.shape) <= 1 and not (part.categorical and any(part.low))
        return self.observation.nesting == 0 and is_part_flat and not self.masked

    def flatten_observation(
        self, observation: Any, mask: Any = None, xp: ModuleType = np
    ) -> Float[Any, " observation_size"]:
        """Return `observation`, followed by its mask if the env has masks, as a float32 vector of the library `xp`.

        Raise `InputError` if either has the wrong shape, or if the mask has a value other than 0 and 1.
        """
        flat_mask = None
        if self.masked:
            flat_mask = flatten_mask(observation[MASK_KEY] if mask is None else mask, self.action, xp)
        leaves = [xp.asarray(part.get_leaf(observation)) for part in self.observation.parts]
        for part, leaf in zip(self.observation.parts, leaves, strict=True):
            if not part.accepts_shape(leaf.shape):
                name = part.format_name("observation")
                raise InputError(f"{name} has the shape {leaf.shape}, but its space has the shape {part.shape}")
        flat_value = self.observation.concatenate_leaves(leaves, xp)
        return flat_value if flat_mask is None else xp.concatenate([flat_value, flat_mask])

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values. An infinite bound becomes the string "inf" or "-inf"."""
        return jax.tree.map(lambda leaf: str(leaf) if leaf in (np.inf, -np.inf) else leaf, asdict(self))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spaces:
        return cls(_parse_layout(data["observation"]), _parse_layout(data["action"]), data["masked"])


def _parse_layout(data: dict[str, Any]) -> Layout:
    return Layout(tuple(map(_parse_part, data["parts"])), _convert_to_tuples(data["nesting"]))


def _parse_part(data: dict[str, Any]) -> Part:
    bounds: dict[str, Any] = {name: tuple(map(float, data[name])) for name in ("low", "high")}
    return Part(**{name: _convert_to_tuples(value) for name, value in data.items()} | bounds)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value
