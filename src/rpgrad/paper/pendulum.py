"""Section V: the pendulum as published, with the modifications that make it learn, and with rpgrad's defaults."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import equinox as eqx
import jax
import numpy as np

from rpgrad.analysis.certify import compute_mean_cross_product
from rpgrad.analysis.gradient import estimate_block_gradients
from rpgrad.analysis.returns import estimate_value, plan_evaluation
from rpgrad.envs.pendulum import PaperPendulum
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.registry import resolve_estimator
from rpgrad.objectives.discounted import Discounted
from rpgrad.paper.points import ExperimentConfig, Point, select_log_spaced
from rpgrad.paper.population import train_population
from rpgrad.policies.agent import Agent
from rpgrad.policies.distributions import Distribution
from rpgrad.policies.network import Network
from rpgrad.rollouts.requests import make_rng
from rpgrad.runs.train import train
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.options import Options
from rpgrad.training.run import Run
from rpgrad.updates.base import Update
from rpgrad.updates.optax_step import OptaxStep, create_adam_step
from rpgrad.updates.plain import PlainStep

GAMMA = 0.97
ENV = PaperPendulum()
SIGMA = 1.0
_OBJECTIVE = Discounted(GAMMA)
_VALUE_ROLLOUT_COUNT = 32
_NORM_ROLLOUT_COUNT = 320

# Quantity and series labels in the CSV files.
VALUE = "value"
SQUARED_NORM = "squared gradient norm"
RPG_DIMINISHING_STEP = "RPG, α = 1/√k"
RPG_LARGE_STEP = "RPG, α = 0.05"
RPG_SMALL_STEP = "RPG, α = 0.01"
REINFORCE = "REINFORCE, α = 0.05"
ADVANTAGE_ADAM = "advantage + Adam 0.01"
ADVANTAGE_DECAYED_ADAM = "advantage + Adam 0.01/√(1 + k/1000)"
DEFAULT = "rpgrad's default"
_SERIES_WITH_NORMS = (RPG_DIMINISHING_STEP, RPG_LARGE_STEP, RPG_SMALL_STEP, ADVANTAGE_ADAM, ADVANTAGE_DECAYED_ADAM)


class PaperPolicy(eqx.Module):
    """A truncated Gaussian with fixed σ, whose mean comes from two softmax layers of 10 units and a tanh."""

    network: Network

    def __call__(self, features: jax.Array) -> Distribution:
        return replace(self.network, log_std=np.log([SIGMA / ENV.max_torque]))(features)


def run_literal_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Run RPG and REINFORCE with the published step sizes."""
    iteration_count = config.scale_count(500)
    rpg_updates = {
        RPG_DIMINISHING_STEP: PlainStep(1, 0.5),
        RPG_LARGE_STEP: PlainStep(0.05),
        RPG_SMALL_STEP: PlainStep(0.01),
    }
    yield from _measure_updates("rpg", rpg_updates, iteration_count, config)
    yield from _measure_updates("reinforce", {REINFORCE: PlainStep(0.05)}, iteration_count, config)


def run_changed_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Run the advantage estimator with Adam, and ablations of each of these two modifications."""
    import optax

    iteration_count = config.scale_count(6000)
    advantage_updates = {
        ADVANTAGE_ADAM: create_adam_step(0.01),
        ADVANTAGE_DECAYED_ADAM: OptaxStep(optax.adam(lambda iteration: 0.01 / (1 + iteration / 1000) ** 0.5)),
        "advantage, α = 1e-7": PlainStep(1e-7),
    }
    rpg_updates = {"RPG + Adam 0.01": create_adam_step(0.01), "RPG, α = 1e-8": PlainStep(1e-8)}
    yield from _measure_updates("rpg-advantage", advantage_updates, iteration_count, config)
    yield from _measure_updates("rpg", rpg_updates, iteration_count, config)
    yield from _measure_updates("reinforce", {"REINFORCE + Adam 0.01": create_adam_step(0.01)}, iteration_count, config)


def run_default_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Run `train` with every setting except `gamma` at its default, including the network and σ."""
    step_budget, first_seed = config.scale_count(60_000), config.seed * config.run_count
    histories = [_record_training(step_budget, first_seed + run_index) for run_index in range(config.run_count)]
    with open_simulator(ENV, Options()) as simulator:
        value_iterations = select_log_spaced(min(map(len, histories)), 14)
        for iteration in value_iterations:
            agents, step_counts = zip(*(history[iteration - 1] for history in histories), strict=True)
            values = _estimate_values(simulator, agents, config)
            yield Point.from_samples(VALUE, DEFAULT, iteration, values, step_counts)
            if iteration in value_iterations[::-3]:
                squared_norms = _estimate_squared_norms(simulator, agents, config)
                yield Point.from_samples(SQUARED_NORM, DEFAULT, iteration, squared_norms, step_counts)


def create_initial_agents(simulator: Simulator, config: ExperimentConfig) -> list[Agent]:
    """Return a randomly initialised `PaperPolicy` for each run."""
    rngs = (make_rng(config.seed, "policy", run_index) for run_index in range(config.run_count))
    networks = (Network.initialise(simulator.spaces, rng, (10, 10), "softmax", "truncated") for rng in rngs)
    return [simulator.prepare_agent(PaperPolicy(replace(network, log_std=None))) for network in networks]


def _measure_updates(
    estimator_name: Literal["rpg", "rpg-advantage", "reinforce"],
    updates: Mapping[str, Update],
    iteration_count: int,
    config: ExperimentConfig,
) -> Iterator[Point]:
    """Train under each of `updates`, keyed by series label. Yield J and ‖∇J‖² at log-spaced, then even, intervals."""
    even_iterations = range(0, iteration_count + 1, -(-iteration_count // 5))
    value_iterations = {*select_log_spaced(even_iterations[1], 8), *even_iterations, iteration_count}
    norm_iterations = {0, *select_log_spaced(even_iterations[1], 4), *even_iterations[1::2], iteration_count}
    estimator, rng = resolve_estimator(estimator_name), make_rng(config.seed, estimator_name, iteration_count)
    with open_simulator(ENV, Options()) as simulator:
        initial_agents = create_initial_agents(simulator, config)
        iterates = train_population(ENV, initial_agents, estimator, list(updates.values()), GAMMA, iteration_count, rng)
        for iteration, iterate in enumerate(iterates):
            if iteration not in value_iterations | norm_iterations:
                continue
            for series, parameters, step_counts in zip(updates, iterate.parameters, iterate.step_counts, strict=True):
                agents = [replace(initial_agents[0], parameters=run_parameters) for run_parameters in parameters]
                if iteration in value_iterations:
                    values = _estimate_values(simulator, agents, config)
                    yield Point.from_samples(VALUE, series, iteration, values, step_counts)
                if iteration in norm_iterations and series in _SERIES_WITH_NORMS:
                    squared_norms = _estimate_squared_norms(simulator, agents, config)
                    yield Point.from_samples(SQUARED_NORM, series, iteration, squared_norms, step_counts)


def _estimate_values(simulator: Simulator, agents: Sequence[Agent], config: ExperimentConfig) -> list[float]:
    """Estimate J with sampled actions. Each run uses common random numbers across iterations and methods."""
    values = []
    for run_index, agent in enumerate(agents):
        stream_name = f"run {run_index}"
        requests = plan_evaluation(_OBJECTIVE, _VALUE_ROLLOUT_COUNT, config.seed, stream_name, deterministic=False)
        values.append(estimate_value(simulator, agent, requests, _OBJECTIVE).mean)
    return values


def _estimate_squared_norms(simulator: Simulator, agents: Sequence[Agent], config: ExperimentConfig) -> list[float]:
    """Return an unbiased estimate of ‖∇J‖² for each of `agents`."""
    squared_norms = []
    for seed, agent in enumerate(agents, config.seed * config.run_count):
        gradients, _ = estimate_block_gradients(
            simulator, agent, AllSteps(), _OBJECTIVE, _NORM_ROLLOUT_COUNT, seed, blocks=8
        )
        squared_norms.append(compute_mean_cross_product(gradients, gradients))
    return squared_norms


def _record_training(step_budget: int, seed: int) -> list[tuple[Agent, int]]:
    """Run `train`, and return the policy and the cumulative step count after each update."""
    history: list[tuple[Agent, int]] = []

    def record_update(run: Run) -> None:
        history.append((run.policy, run.steps))

    train(ENV, GAMMA, step_budget, seed, callback=record_update, score=False)
    return history
