"""Conversion between Gymnasium spaces and flat vectors, for the samplers, `Agent.act` and the exporter."""

from rpgrad.spaces.interface import MASK_KEY, Spaces
from rpgrad.spaces.layout import MAX_OPTION_COUNT, Layout, Part

__all__ = ["MASK_KEY", "MAX_OPTION_COUNT", "Layout", "Part", "Spaces"]
