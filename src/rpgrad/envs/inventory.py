"""Perishable inventory, after De Moor, Gijsbrechts and Boute (2022)."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import equinox as eqx
import numpy as np
from jaxtyping import Float

from rpgrad.envs.compiled import Transition
from rpgrad.envs.counting import CountingEnv, Counts, Indices, Scalar, check_non_negative_scalar
from rpgrad.errors import InputError, check_choice, check_count, check_positive

_MAX_PERIOD_COUNT = 10_000
_MAX_DEMAND = 10_000_000
_TAIL_PROBABILITY = 1e-12  # this upper tail is assigned to the largest demand


class PerishableInventory(CountingEnv):
    """Order from 0 to `max_order` units each period. Unmet demand is lost.

    The observation lists units by age: the orders in transit, then the stock from freshest to oldest.
    Demand is gamma-distributed, and rounded to the nearest integer. Costs are per unit.
    """

    shelf_life: int = eqx.field(static=True)
    lead_time: int = eqx.field(static=True)
    issuing: str = eqx.field(static=True)
    order_cost: Scalar
    shortage_cost: Scalar
    waste_cost: Scalar
    holding_cost: Scalar

    def __init__(
        self,
        shelf_life: int = 2,
        lead_time: int = 1,
        issuing: str = "lifo",
        max_order: int = 10,
        demand_mean: float = 4.0,
        demand_cv: float = 0.5,
        order_cost: float = 3.0,
        shortage_cost: float = 5.0,
        waste_cost: float = 7.0,
        holding_cost: float = 1.0,
    ) -> None:
        self.shelf_life = check_count("shelf_life", shelf_life)
        self.lead_time = check_count("lead_time", lead_time, minimum=0)
        if not 2 <= (period_count := self.shelf_life + self.lead_time) <= _MAX_PERIOD_COUNT:
            raise InputError(f"shelf_life + lead_time must be from 2 to {_MAX_PERIOD_COUNT:,}, not {period_count:,}.")
        self.issuing = str(issuing).lower()
        check_choice("issuing", self.issuing, ("lifo", "fifo"))
        self.order_cost = check_non_negative_scalar("order_cost", order_cost)
        self.shortage_cost = check_non_negative_scalar("shortage_cost", shortage_cost)
        self.waste_cost = check_non_negative_scalar("waste_cost", waste_cost)
        self.holding_cost = check_non_negative_scalar("holding_cost", holding_cost)
        max_order = check_count("max_order", max_order)
        demand_probabilities = _compute_demand_probabilities(
            check_positive("demand_mean", demand_mean), check_positive("demand_cv", demand_cv)
        )
        super().__init__((max_order,) * (period_count - 1), max_order + 1, demand_probabilities)

    def advance(self, state: Counts, action: Indices, event: Indices, xp: ModuleType) -> Transition:
        units = xp.concatenate([action[..., None], state], axis=-1)
        in_transit, stock = units[..., : self.lead_time], units[..., self.lead_time :]
        total_stock, cumulative_stock = stock.sum(axis=-1), xp.cumsum(stock, axis=-1)
        # The stock that is issued before each age class: all fresher units under LIFO, and all older ones under FIFO.
        issued_earlier = (
            cumulative_stock - stock if self.issuing == "lifo" else total_stock[..., None] - cumulative_stock
        )
        remaining_stock = stock - xp.clip(event[..., None] - issued_earlier, 0, stock)
        carried_stock, waste = remaining_stock[..., :-1], remaining_stock[..., -1]
        shortage, held = xp.maximum(event - total_stock, 0), carried_stock.sum(axis=-1)
        cost = self.order_cost * action + self.shortage_cost * shortage
        cost = cost + self.waste_cost * waste + self.holding_cost * held
        info = {"cost": cost, "order": action, "demand": event, "shortage": shortage, "waste": waste}
        return Transition(xp.concatenate([in_transit, carried_stock], axis=-1), -cost, info=info | {"held": held})

    def rule(self, level: int | None = None) -> Callable[[Counts], int]:
        """Return the base-stock rule: order up to `level`, by default the mean demand over `lead_time` + 1 periods."""
        if level is None:
            level = round(self.event_probabilities @ np.arange(len(self.event_probabilities)) * (self.lead_time + 1))
        return partial(_apply_base_stock_rule, check_count("level", level, minimum=0), self.action_count - 1)


def _apply_base_stock_rule(level: int, max_order: int, observation: Counts) -> int:
    return min(max(level - int(np.sum(observation)), 0), max_order)


def _compute_demand_probabilities(mean: float, cv: float) -> Float[np.ndarray, " demand"]:
    """Discretise the gamma distribution with this `mean` and coefficient of variation `cv` on 0, 1, 2, …"""
    from scipy import special

    shape, scale = cv**-2, mean * cv**2
    if not (max_demand := special.gammainccinv(shape, _TAIL_PROBABILITY) * scale) <= _MAX_DEMAND:
        raise InputError(
            f"With demand_mean={mean:g} and demand_cv={cv:g}, demand could exceed {_MAX_DEMAND:,} units. "
            "Use a larger unit."
        )
    return np.diff(special.gammainc(shape, (np.arange(np.ceil(max_demand)) + 0.5) / scale), prepend=0, append=1)
