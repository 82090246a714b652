"""Exact solvers for tabular and linear-quadratic problems."""
