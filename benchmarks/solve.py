"""Time rpgrad's exact solver against QuantEcon's DiscreteDP (pip install quantecon), at γ 0.99.

Both start from a table already in memory, and each time is the minimum CPU time of several calls.
QuantEcon uses its fastest method and storage, and its default accuracy of 1e-3. Its policy
iteration is skipped on large random graphs, where one factorisation takes minutes.
"""

import argparse
import math
import resource
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from rpgrad.envs.outcomes import Outcomes
from rpgrad.envs.tabular import TabularMDP
from rpgrad.exact.solve import solve

GAMMA = 0.99


def build_mdp(successors, probabilities, rewards):
    state, action, _ = np.indices(successors.shape)
    columns = np.broadcast_arrays(state, action, successors, probabilities, rewards[..., None])
    return TabularMDP(Outcomes(*map(np.ravel, columns)))


def make_random_graph(state_count):
    rng = np.random.default_rng(0)
    successors = rng.integers(state_count, size=(state_count, 4, 5))
    return build_mdp(successors, rng.dirichlet(np.ones(5), (state_count, 4)), rng.normal(size=(state_count, 4)))


def make_queue(state_count):
    length, service = np.arange(state_count)[:, None], np.array([0.2, 0.35, 0.5, 0.6])
    successors = np.clip(length[..., None] + np.tile([-1, 0, 1], (4, 1)), 0, state_count - 1)
    probabilities = np.stack([service, 0.65 - service, np.full(4, 0.35)], axis=1)
    return build_mdp(successors, probabilities, -(0.1 * length + 10 * service**2))


def make_grid(state_count):
    """Return a square grid world in which the direction is random with probability 0.2."""
    side = math.isqrt(state_count)
    offsets = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
    cells = np.clip(np.indices((side, side)).reshape(2, -1).T[:, None] + offsets, 0, side - 1)
    successors = np.repeat((cells @ [side, 1])[:, None], 4, axis=1)
    rewards = np.random.default_rng(0).normal(size=(side**2, 1))
    return build_mdp(successors, 0.05 + 0.8 * np.eye(4), rewards)


MDP_FACTORIES = {"random_graph": make_random_graph, "queue": make_queue, "grid": make_grid}


def create_quantecon_solvers(mdp, include_policy_iteration):
    from quantecon.markov import DiscreteDP

    state_count, action_count = mdp.allowed.shape
    transition_matrix = sparse.csr_matrix((mdp.probabilities, mdp.successors, mdp.outcome_distributions.offsets))
    transition_matrix.resize(state_count * action_count, state_count)
    state_action_indices = np.indices((state_count, action_count)).reshape(2, -1)
    problems = {"sparse": DiscreteDP(mdp.mean_rewards.ravel(), transition_matrix, GAMMA, *state_action_indices)}
    if state_count <= 1000:
        problems["dense"] = DiscreteDP(
            mdp.mean_rewards, transition_matrix.toarray().reshape(state_count, action_count, -1), GAMMA
        )
    return {
        f"{method}, {storage}": partial(problem.solve, method, max_iter=10_000)
        for storage, problem in problems.items()
        for method in (("mpi", "pi") if include_policy_iteration else ("mpi",))
    }


def measure_min_seconds(function):
    warm_up_seconds = timeit.timeit(function, number=1)
    repeat_count = int(np.clip(1 / warm_up_seconds, 2, 100))
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeat_count))


def measure_row(mdp_name, state_count):
    threadpool_limits(1)
    mdp = MDP_FACTORIES[mdp_name](state_count)
    values = solve(mdp, GAMMA).values
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    is_factorisable = state_count <= 1000 or mdp_name == "queue" or (mdp_name == "grid" and state_count <= 10_000)
    solvers = create_quantecon_solvers(mdp, include_policy_iteration=is_factorisable)
    peer_values = {name: solver().v for name, solver in solvers.items()}
    peer_seconds, solver_name = min((measure_min_seconds(solver), name) for name, solver in solvers.items())
    rpgrad_seconds = measure_min_seconds(partial(solve, mdp, GAMMA))
    return (
        f"| {mdp_name} | {len(values):,} | {1000 * rpgrad_seconds:.2f} | {1000 * peer_seconds:.2f} ({solver_name}) "
        f"| {peer_seconds / rpgrad_seconds:.2f} | {np.abs(peer_values[solver_name] - values).max():.0e} "
        f"| {peak_mb:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="+", default=[100, 10_000, 100_000])
    state_counts = parser.parse_args().states
    print("| table | states | rpgrad, ms | QuantEcon, ms | speed-up | largest difference | our peak MB |")
    print("|---|---|---|---|---|---|---|")
    # One process per row, because peak memory is measured per process.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for mdp_name in MDP_FACTORIES:
            for state_count in state_counts:
                print(pool.submit(measure_row, mdp_name, state_count).result(), flush=True)
