"""`sweep`: train a grid of settings and seeds, and rank the settings."""

from rpgrad.runs.sweep.runner import sweep

__all__ = ["sweep"]
