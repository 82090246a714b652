"""The static part of a pytree, as a hashable key of compiled programs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rpgrad.compilation.programs import start_backend
from rpgrad.fingerprint.traversal import CacheKey, compute_cache_key


@dataclass(frozen=True, eq=False)
class Template:
    """A pytree without its dynamic arrays. Equal templates share compiled programs.

    Attributes:
        static: the pytree, with None in place of each dynamic array.
        structure: the structure of the dynamic arrays.
        shapes: the shape of each dynamic array.
        cache_key: the fingerprint of the code in `static` and of the values that it captured at the time of `split`.
    """

    static: PyTree
    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    cache_key: CacheKey | None = None

    @classmethod
    def split(cls, tree: PyTree, is_dynamic: Callable[[Any], bool] = eqx.is_array) -> tuple[Self, list[Any]]:
        """Return the template of `tree`, and the leaves for which `is_dynamic` is true."""
        start_backend()
        dynamic, static = eqx.partition(tree, is_dynamic)
        arrays, structure = jax.tree.flatten(dynamic)
        template, cache_key = cls(static, structure, tuple(array.shape for array in arrays)), compute_cache_key(static)
        previous_keys = _get_previous_keys(template)
        if previous_keys and previous_keys.pop().digest != cache_key.digest:
            jax.clear_caches()  # JAX would reuse the traces of functions that the user passes to `jit` or `scan`
        previous_keys.append(cache_key)
        return replace(template, cache_key=cache_key), arrays

    def join(self, arrays: Sequence[Any]) -> PyTree:
        """Return the pytree with `arrays` as its dynamic arrays."""
        return eqx.combine(self.structure.unflatten(arrays), self.static)

    def __hash__(self) -> int:
        return hash(self.shapes)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Template)
            and (self.cache_key, self.structure, self.shapes) == (other.cache_key, other.structure, other.shapes)
            and bool(eqx.tree_equal(self.static, other.static, typematch=True))
        )


@functools.lru_cache(maxsize=256)
def _get_previous_keys(template: Template) -> list[CacheKey]:
    """Return a list that holds the cache key with which a template equal to `template` was last split, if any."""
    return []
