"""The theorems and MRPG, on two small problems whose gradients have closed forms.

The policy samples independent Bernoulli bits and ignores the state. The optimal policy can therefore be stochastic,
and iterates with a constant step size keep fluctuating around it, whereas per-state logits would saturate.
"""

import itertools
from collections.abc import Iterator, Mapping

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rpgrad.analysis.theory import Bounds
from rpgrad.envs.tabular import TabularMDP
from rpgrad.estimators.paper import RPG
from rpgrad.paper.points import ExperimentConfig, Point, select_log_spaced
from rpgrad.paper.population import train_population
from rpgrad.policies.distributions import Categorical
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.updates.base import Update
from rpgrad.updates.mrpg import MRPG
from rpgrad.updates.plain import PlainStep

GAMMA = 0.7
SUCCESS_REWARD = 0.2
BASE_REWARD = 0.1
SINGLE_RUN_DECAY = 0.6  # Assumption 2 requires an exponent above 1/2
DECAYS = (0.25, 0.5, SINGLE_RUN_DECAY, 0.75)
STEP_SIZES = (0.01, 0.03, 0.1, 0.3)

# Quantity and series labels in the CSV files.
SQUARED_NORM = "squared gradient norm"
RUNNING_MEAN = "running mean"
RUNNING_MEAN_BOUND = "bound on the running mean"
PLATEAU = "plateau by step size"
VALUE = "value"
MAX_OVER_RUNS = "largest of all runs"

# The state is the previous action, and an action that differs from it is rewarded. The optimum is p = 1/2.
ALTERNATING_MDP = TabularMDP(np.eye(2)[[[0, 1], [0, 1]]], SUCCESS_REWARD * (1 - np.eye(2)), start=[0.5, 0.5])
BOUNDS = Bounds(reward=SUCCESS_REWARD, score=1, score_lipschitz=0.25, gamma=GAMMA)
# Two equal bits are rewarded, so p = (1/2, 1/2) is a saddle point. BASE_REWARD keeps rewards positive, as MRPG assumes.
MATCHING_MDP = TabularMDP(np.ones((1, 4, 1)), BASE_REWARD + SUCCESS_REWARD * np.array([[1, 0, 0, 1]]))


class BernoulliPolicy(eqx.Module):
    """One independent Bernoulli variable per entry of `logits`. They are the binary digits of the action."""

    logits: Float[np.ndarray | jax.Array, " bit"]

    def __call__(self, state: jax.Array) -> Categorical:
        return Categorical(enumerate_bit_vectors(len(self.logits)) @ self.logits)


def enumerate_bit_vectors(bit_count: int) -> Float[np.ndarray, "action bit"]:
    return np.array(list(itertools.product((0, 1), repeat=bit_count)), np.float32)


def compute_alternating_gradient(logits: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    """Return dJ/dθ for J = SUCCESS_REWARD (1/2 + 2 p (1 − p) γ / (1 − γ)), with p = sigmoid(θ) and θ = `logits`."""
    mean_sign = np.tanh(logits / 2)  # 2p − 1
    return -SUCCESS_REWARD * GAMMA / (1 - GAMMA) * mean_sign * (1 - mean_sign**2) / 2


def compute_matching_value(logits: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch"]:
    """Return the exact J of `BernoulliPolicy(logits)` on `MATCHING_MDP`."""
    return (BASE_REWARD + SUCCESS_REWARD * (1 + np.tanh(logits / 2).prod(axis=-1)) / 2) / (1 - GAMMA)


def run_theorems_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Measure the exact ‖∇J‖² of RPG's iterates, for comparison with Theorems 2 and 3 and Corollary 1."""
    iteration_count = config.scale_count(10_000)
    diminishing_updates = {f"a = {decay}": PlainStep(1, decay) for decay in DECAYS}
    constant_updates = {f"α = {step_size}": PlainStep(step_size) for step_size in STEP_SIZES}
    updates = diminishing_updates | constant_updates
    trajectories = _compute_trajectories(ALTERNATING_MDP, [2.0], updates, iteration_count, config)
    squared_norms = {
        series: compute_alternating_gradient(trajectory[:-1, :, 0]) ** 2 for series, trajectory in trajectories.items()
    }
    recorded_iterations = select_log_spaced(iteration_count, 33)
    for series, update in updates.items():
        running_means = squared_norms[series].cumsum(axis=0) / np.arange(1, iteration_count + 1)[:, None]
        for iteration in recorded_iterations:
            bound = BOUNDS.mean_square(iteration, update.step_size, update.decay)
            yield Point.from_samples(RUNNING_MEAN, series, iteration, running_means[iteration - 1])
            yield Point.from_samples(RUNNING_MEAN_BOUND, series, iteration, bound)
    single_run_norms = squared_norms[f"a = {SINGLE_RUN_DECAY}"]
    for run_number, run_norms in enumerate(single_run_norms.T[:5], 1):
        for iteration in select_log_spaced(iteration_count, 80):
            yield Point.from_samples(SQUARED_NORM, f"run {run_number}", iteration, run_norms[iteration - 1])
    for iteration in recorded_iterations:
        yield Point.from_samples(SQUARED_NORM, MAX_OVER_RUNS, iteration, single_run_norms[iteration - 1].max())
    for series, update in constant_updates.items():
        second_half_means = squared_norms[series][iteration_count // 2 :].mean(axis=0)
        yield Point.from_samples(PLATEAU, "measured", update.step_size, second_half_means)
        yield Point.from_samples(PLATEAU, "Corollary 1", update.step_size, BOUNDS.neighbourhood(update.step_size))


def run_saddle_experiment(config: ExperimentConfig) -> Iterator[Point]:
    """Measure the exact J of the iterates of MRPG and RPG, starting from a saddle point."""
    iteration_count = config.scale_count(6000)
    small_step_size, large_step_size, period = 0.005, 0.25, 50
    mean_step_size = small_step_size + (large_step_size - small_step_size) / period
    mrpg = MRPG(small_step_size, large_step_size, period)
    updates = {
        f"MRPG, α = {small_step_size}, β = {large_step_size} every {period}": mrpg,
        f"RPG, α = {small_step_size}": PlainStep(small_step_size),
        f"RPG, α = {mean_step_size:.2g} (MRPG's mean step)": PlainStep(mean_step_size),
    }
    for series, trajectory in _compute_trajectories(MATCHING_MDP, [0.0, 0.0], updates, iteration_count, config).items():
        for iteration in np.unique(np.linspace(0, iteration_count, 41).astype(int)):
            yield Point.from_samples(VALUE, series, iteration, compute_matching_value(trajectory[iteration]))


def _compute_trajectories(
    mdp: TabularMDP,
    initial_logits: list[float],
    updates: Mapping[str, Update],
    iteration_count: int,
    config: ExperimentConfig,
) -> dict[str, Float[np.ndarray, "iteration run parameter"]]:
    """Return the iterates of RPG from `initial_logits` under each of `updates`."""
    with open_simulator(mdp, Options()) as simulator:
        initial_agents = [simulator.prepare_agent(BernoulliPolicy(np.array(initial_logits)))] * config.run_count
    rng = make_rng(config.seed, "coins", len(initial_logits))
    iterates = train_population(mdp, initial_agents, RPG(), list(updates.values()), GAMMA, iteration_count, rng)
    trajectories = np.stack([iterate.parameters for iterate in iterates], axis=1).astype(float)
    return dict(zip(updates, trajectories, strict=True))
