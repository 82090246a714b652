"""The settings that describe the policy to train."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import equinox as eqx
from typing_extensions import TypedDict

from rpgrad.errors import InputError, check_choice, check_count
from rpgrad.policies.agent import Agent, PolicyLike
from rpgrad.policies.network import ACTIVATIONS, DISTRIBUTIONS
from rpgrad.settings_group import SettingsGroup
from rpgrad.type_aliases import StrPath

MAX_WIDTH, MAX_DEPTH, MAX_HIDDEN_WEIGHTS = 4096, 32, 5_000_000
DEFAULT_HIDDEN, DEFAULT_ACTIVATION = (32, 32), "tanh"

type PolicyChoice = Literal["auto", "mlp", "linear", "tabular"] | eqx.Module | Agent


class PolicyKeywords(TypedDict, total=False):
    policy: PolicyChoice | None
    hidden: Sequence[int] | None
    activation: Literal["tanh", "relu", "softmax"] | None
    distribution: Literal["gaussian", "truncated"] | None
    start_from: PolicyLike | StrPath | None
    normalise: bool | None


@dataclass(frozen=True, kw_only=True)
class PolicySettings(SettingsGroup):
    """`Settings` documents the fields."""

    policy: PolicyChoice = "auto"
    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    distribution: str = "gaussian"
    start_from: PolicyLike | StrPath | None = None
    normalise: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            self._set_fields(hidden=_check_widths(self.hidden))
        self._check_booleans("normalise")
        if isinstance(self.policy, str):
            check_choice("policy", self.policy, ("auto", "mlp", "linear", "tabular"))
        if self.activation is not None:
            check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("distribution", self.distribution, DISTRIBUTIONS)

    def get_layers(self) -> tuple[tuple[int, ...], str]:
        """Return the widths of a built-in network's hidden layers, and their activation."""
        hidden = DEFAULT_HIDDEN if self.hidden is None else self.hidden
        return () if self.policy == "linear" else hidden, self.activation or DEFAULT_ACTIVATION


def _check_widths(hidden: object) -> tuple[int, ...]:
    if not isinstance(hidden, list | tuple):
        raise InputError(f"hidden must be a list of widths, such as [32, 32], not {hidden!r}.")
    hidden = tuple(check_count("A width in hidden", width) for width in hidden)
    weight_count = sum(map(math.prod, pairwise(hidden)))
    if max(hidden, default=0) > MAX_WIDTH or len(hidden) > MAX_DEPTH or weight_count > MAX_HIDDEN_WEIGHTS:
        raise InputError(
            f"hidden may have at most {MAX_DEPTH} layers, each at most {MAX_WIDTH:,} wide, with at most "
            f"{MAX_HIDDEN_WEIGHTS:,} weights between them, not {reprlib.repr(hidden)}."
        )
    return hidden
