"""A plot of a policy's actions over a one- or two-dimensional observation space."""

from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rpgrad.policies.agent import Agent
from rpgrad.runs.part_names import format_part_name
from rpgrad.runs.report.charts import get_colour, render_png
from rpgrad.runs.report.probes import compute_actions, get_observation_ranges
from rpgrad.spaces import Layout

_MAX_ACTION_COORDINATES = 3
_GRID_POINTS_PER_AXIS = {1: 1000, 2: 80}  # by observation size


class _Coordinate(NamedTuple):
    name: str
    is_integer: bool


def plot_policy(policy: Agent) -> bytes | None:
    """Return a PNG with one subplot per action coordinate, or None if the observation size exceeds 2."""
    if policy.spaces.observation.size > 2:
        return None
    observation_coordinates = _list_coordinates("observation", policy.spaces.observation)
    action_coordinates = _list_coordinates("action", policy.spaces.action)[:_MAX_ACTION_COORDINATES]
    observation_size = len(observation_coordinates)
    grids = [
        _create_grid(coordinate, low, high, _GRID_POINTS_PER_AXIS[observation_size], policy.deterministic)
        for coordinate, (low, high) in zip(observation_coordinates, get_observation_ranges(policy).T, strict=True)
    ]
    points = np.stack(np.meshgrid(*grids), axis=-1).reshape(-1, observation_size)
    is_integer = [coordinate.is_integer for coordinate in observation_coordinates]
    actions = compute_actions(policy, np.where(is_integer, points.round(), points))
    line_style = "-" if policy.deterministic and not any(is_integer) else "."
    with matplotlib.rc_context({"text.parse_math": False}):  # the keys of a Dict space may contain a literal $
        figure = Figure(figsize=(5.2, 3.1 * len(action_coordinates)), layout="constrained")
        for action_index, action_coordinate in enumerate(action_coordinates):
            axes, values = figure.add_subplot(len(action_coordinates), 1, action_index + 1), actions[:, action_index]
            if observation_size == 1:
                axes.plot(grids[0], values, line_style, color=get_colour(0), alpha=1 if policy.deterministic else 0.15)
            else:
                mesh = axes.pcolormesh(*grids, values.reshape(len(grids[1]), -1), shading="nearest")
                figure.colorbar(mesh, label=action_coordinate.name, ticks=_create_locator(action_coordinate))
            axis_coordinates = [*observation_coordinates, action_coordinate]
            for axis, coordinate in zip((axes.xaxis, axes.yaxis), axis_coordinates, strict=False):
                axis.set_label_text(coordinate.name)
                axis.set_major_locator(_create_locator(coordinate))
        return render_png(figure)


def _create_grid(coordinate: _Coordinate, low: float, high: float, point_count: int, deterministic: bool) -> np.ndarray:
    """Return the positions on an axis. A stochastic policy gets several around each integer, one for each sample."""
    margin = 0.4 if coordinate.is_integer and not deterministic else 0
    grid = np.linspace(low - margin, high + margin, point_count)
    return np.unique(grid.round() if coordinate.is_integer and deterministic else grid)


def _create_locator(coordinate: _Coordinate) -> MaxNLocator:
    return MaxNLocator("auto", steps=[1, 2, 5, 10], integer=coordinate.is_integer, min_n_ticks=1)


def _list_coordinates(prefix: str, layout: Layout) -> list[_Coordinate]:
    return [
        _Coordinate(format_part_name(prefix, part)[:60] + (f"[{index}]" if part.size > 1 else ""), part.is_integer)
        for part in layout.parts
        for index in range(part.size)
    ]
