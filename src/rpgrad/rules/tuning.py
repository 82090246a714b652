"""Optimisation of a rule's parameters by parameter-based exploration (Sehnke et al. 2010)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from rpgrad.analysis.budget import Deadline, check_step_budget, warn_if_overrun
from rpgrad.analysis.divergence import has_exploding_rewards
from rpgrad.analysis.final_evaluation import FinalEvaluation
from rpgrad.analysis.rare_events import record_extremes
from rpgrad.analysis.value import format_gain
from rpgrad.errors import NonFiniteError, RunError, check_callback, check_count
from rpgrad.estimate import Estimate
from rpgrad.keywords import expand_keywords
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.progress import show_progress
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.rules.parameters import ParameterSpace
from rpgrad.rules.search import GROUP_SIZE, SearchState
from rpgrad.sampling.batch_validation import raise_if_truncated
from rpgrad.sampling.callables import PARAMETER_NOTE_PREFIX, Rule, wrap_class_in_rule
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike
from rpgrad.type_aliases import RolloutArray

_SEARCH_LAW = HorizonLaw(power=1, flat=0.5)  # per step, many short rollouts are more informative than a few long ones


@dataclass
class Tuned:
    """The result of `tune`.

    Attributes:
        parameters: the tuned values, in the units of the `parameters` argument.
        rule: the rule with those values bound, for `evaluate`, `compare` or `start_from`.
        steps: the simulator steps that the search took.
        total_steps: `steps`, plus those of validation and of the final evaluation.
        history: the cumulative step count and the parameters after each iteration.
        value: the value of `rule`, without parameter noise, on independent rollouts.
        value_missing: the reason why `value` is None.
        gain: the paired difference in value from the start values. None if their value is not finite.
    """

    parameters: dict[str, float]
    rule: Callable[[Any], Any] = field(repr=False)
    steps: int = 0
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list, repr=False)
    value: Estimate | None = None
    value_missing: str | None = "The rule has not been evaluated."
    gain: Estimate | None = None
    total_steps: int = 0

    def to_json(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters,
            "steps": self.steps,
            "total_steps": self.total_steps,
            "value": self.value and self.value.to_json(),
            "value_missing": self.value_missing,
            "gain": self.gain and self.gain.to_json(),
            "measures": self.value.measures_to_json() if self.value else {},
        }

    def __str__(self) -> str:
        lines = [", ".join(f"{name} = {value:.6g}" for name, value in self.parameters.items())]
        lines.append(f"Value: {self.value}" if self.value else f"Value: none. {self.value_missing}")
        if self.value and self.value.failure_rate:
            lines.append(f"Failures per step: {self.value.failure_rate}")
        if self.gain:
            lines.append(format_gain(self.gain, "the tuned rule", "the start values"))
        return "\n".join(lines)


@expand_keywords
def tune(
    env: EnvLike,
    rule: Callable[..., Any],
    parameters: Mapping[str, Sequence[float]],
    gamma: float | None = None,
    steps: int = 200_000,
    seed: int = 0,
    whole: Collection[str] = (),
    callback: Callable[[Tuned], Any] | None = None,
    score: bool = True,
    max_seconds: float | None = None,
    **keywords: Unpack[ProblemKeywords],
) -> Tuned:
    """Search for the `parameters` that maximise the value of `rule`, which need not be differentiable or continuous.

    Args:
        env: any env that `train` accepts.
        rule: a function `rule(observation, **parameters)`. For a stateful rule, a `Rule` or a class, which is
            instantiated for each rollout with the parameters as keyword arguments.
        parameters: a mapping from each name to (start, low, high), in any units.
        gamma: the discount factor; 0.99 by default.
        steps: the budget of simulator steps. The search stops after the iteration that reaches it.
        seed: the random seed. The same seed gives the same result.
        whole: the names of the integer parameters.
        callback: called with the current result after each iteration. A truthy return value stops the search.
        score: whether to evaluate the tuned rule, and compare it with the start values, on independent rollouts.
        max_seconds: the wall time after which the search stops, at the end of an iteration.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.
    """
    objective, options = parse_problem(gamma, keywords)
    steps = check_count("steps", steps)
    seed = check_count("seed", seed, minimum=0)
    check_callback(callback)
    deadline = Deadline(max_seconds)
    rule = wrap_class_in_rule(rule)
    space = ParameterSpace.parse_ranges(parameters, whole)
    space.check_rule_signature(rule)
    initial_rule = _bind_parameters(rule, space.get_start_values())
    state = SearchState.create_initial(space.initial_point, space.initial_stds)
    tuned = Tuned(space.get_start_values(), initial_rule)
    with open_simulator(env, options) as simulator, show_progress("tune"):
        rollout_count = state.sample_points(make_rng(seed, "tune"))[..., 0].size
        with suppress(NonFiniteError):  # the search can recover from start values that overflow
            horizon = objective.estimate_rollout_length(_SEARCH_LAW)
            check_step_budget(simulator, initial_rule, objective, steps, rollout_count, horizon)
        extremes = None
        while tuned.steps < steps:
            rng = make_rng(seed, "tune", len(tuned.history))
            state, step_count, batch = _run_iteration(simulator, rule, space, state, rng, objective)
            if batch is not None:
                extremes = record_extremes(extremes, [batch], objective, options.measures, GROUP_SIZE)
            if not tuned.history:
                warn_if_overrun(objective, step_count, steps)
            tuned.steps, tuned.total_steps = tuned.steps + step_count, simulator.step_count
            tuned.parameters = space.decode_point(state.mean)
            tuned.rule = _bind_parameters(rule, tuned.parameters)
            tuned.history.append((tuned.steps, tuned.parameters))
            if (callback and callback(tuned)) or deadline.report_if_passed(tuned.steps, steps):
                break
        if score:
            evaluation = FinalEvaluation.prepare(simulator, tuned.rule, objective, seed, tuned.steps, extremes)
            tuned.value, tuned.value_missing, tuned.gain, _ = evaluation.estimate_value(initial_rule)
        tuned.total_steps = max(simulator.step_count, tuned.steps)
    return tuned


def _bind_parameters(rule: Callable[..., Any], values: dict[str, float]) -> Callable[[Any], Any]:
    return Rule(rule.make, **rule.parameters | values) if isinstance(rule, Rule) else partial(rule, **values)


def _run_iteration(
    simulator: Simulator,
    rule: Callable[..., Any],
    space: ParameterSpace,
    state: SearchState,
    rng: np.random.Generator,
    objective: Objective,
) -> tuple[SearchState, int, Batch | None]:
    """Run one rollout per sampled point, with common random numbers per group.

    Return the next state, the step count, and the batch unless it overflowed.
    """
    points = state.sample_points(rng)
    group_requests = Requests.of(rng, objective.draw_horizons(rng, len(points), _SEARCH_LAW, stratified=True))
    notes = {PARAMETER_NOTE_PREFIX + name: values.ravel() for name, values in space.decode_points(points).items()}
    requests = replace(group_requests[np.repeat(np.arange(len(points)), GROUP_SIZE)], notes=notes)
    try:
        returns, batch = _sample_returns(simulator, rule, requests, objective)
        step_count = batch.steps
    except NonFiniteError:
        returns, step_count = _sample_returns_individually(simulator, rule, requests, objective)
        batch, step_count = None, 2 * step_count  # also count the failed batch
    return state.update_distribution(points, returns.reshape(-1, GROUP_SIZE)), step_count, batch


def _sample_returns(
    simulator: Simulator, rule: Callable[..., Any], requests: Requests, objective: Objective
) -> tuple[RolloutArray, Batch]:
    batch = simulator.sample(rule, requests)
    raise_if_truncated(batch, simulator.name)
    return batch.totals(objective.compute_weights(batch, _SEARCH_LAW) * batch.rewards), batch


def _sample_returns_individually(
    simulator: Simulator, rule: Callable[..., Any], requests: Requests, objective: Objective
) -> tuple[RolloutArray, int]:
    """Run each request as a separate batch. Exploding rewards give the return −inf; other errors propagate."""
    returns, total_step_count = np.full(len(requests), -np.inf), 0
    for index in range(len(requests)):
        request = requests[index : index + 1]
        try:
            (returns[index],), batch = _sample_returns(simulator, rule, request, objective)
            step_count = batch.steps
        except RunError as error:
            if not has_exploding_rewards(simulator, rule, request, error):
                raise
            step_count = int(request.horizons[0]) + 1
        total_step_count += step_count
    return returns, total_step_count
