"""A z-test of an estimate against an exact value. Unbiased estimators must pass it, and biased variants fail."""

import jax
import numpy as np

TOLERANCE = 4.5  # standard errors; the false positive rate with 21 coordinates is about 1 in 1,500 seeds


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compute_max_z_score(estimate, expected):
    """Return the maximum over coordinates of |estimate.mean − expected| / estimate.stderr."""
    errors = np.abs(flatten_tree(estimate.mean) - flatten_tree(expected))
    return np.max(errors / np.maximum(flatten_tree(estimate.stderr), 1e-12))


def is_within_tolerance(estimate, expected):
    return compute_max_z_score(estimate, expected) < TOLERANCE
