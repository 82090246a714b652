"""Serialize any pytree as JSON and named arrays, and restore it with a template of the same structure."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rpgrad.errors import InputError


class PackedTree(NamedTuple):
    """`data` is JSON-serializable, and refers to `arrays` by name."""

    data: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


def pack_tree(tree: PyTree, array_prefix: str) -> PackedTree:
    """Serialize the leaves of `tree` by key path. Of a leaf such as a function, only the type name is stored."""
    data: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    leaves, _ = _flatten_with_key_paths(tree)
    for key_path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            array_name = f"{array_prefix}/{len(arrays)}"
            tag = "jax" if isinstance(leaf, jax.Array) else "scalar" if isinstance(leaf, np.generic) else "array"
            data[key_path] = {tag: array_name}
            arrays[array_name] = np.asarray(leaf)
        elif isinstance(leaf, bool | int | float | str | None):
            data[key_path] = {"value": leaf}
        else:
            data[key_path] = {"code": type(leaf).__name__}
    return PackedTree(data, arrays)


def unpack_tree[Tree](packed: PackedTree, template: Tree, description: str) -> Tree:
    """Invert `pack_tree`.

    Args:
        packed: the result of `pack_tree`.
        template: supplies the structure, and the leaves of which only the type name was stored.
        description: the subject of the error message if the structures differ.
    """
    template_leaves, structure = _flatten_with_key_paths(template)
    if mismatched_paths := sorted(template_leaves.keys() ^ packed.data.keys()):
        raise InputError(
            f"{description} has another structure than the stored one: only one has the leaf {mismatched_paths[0]}."
        )
    return structure.unflatten(
        _unpack_leaf(packed.data[key_path], packed.arrays, leaf) for key_path, leaf in template_leaves.items()
    )


def _flatten_with_key_paths(tree: PyTree) -> tuple[dict[str, Any], PyTreeDef]:
    """Return the leaves of `tree` by key path, and its structure. None counts as a leaf."""
    paths_and_leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda leaf: leaf is None)
    return {jax.tree_util.keystr(path): leaf for path, leaf in paths_and_leaves}, structure


def _unpack_leaf(entry: dict[str, Any], arrays: Mapping[str, np.ndarray], template_leaf: Any) -> Any:
    ((tag, content),) = entry.items()
    if tag == "value":
        return content
    if tag == "code":
        return template_leaf
    array = arrays[content]
    if array.dtype.kind == "V":  # the .npy format keeps the bytes of a bfloat16 array, but not its dtype
        array = array.view(template_leaf.dtype)
    return jax.device_put(array) if tag == "jax" else array[()] if tag == "scalar" else array
