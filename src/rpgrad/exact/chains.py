"""The values of a Markov reward process: the solution of V = r + γ P V.

No single method suits every chain. Value iteration is fastest for a rapidly mixing chain, whose LU factors have
too much fill-in to fit in memory. For a queue the opposite holds. So the methods are tried in order of increasing
cost, and the residual alone determines convergence.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, sparse

from rpgrad.errors import RunError

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_RELATIVE_TOLERANCE = 1e-13
_SWEEP_COUNT = 8
_MAX_ESTIMATE_BANDWIDTH = 6
_MAX_BANDWIDTH = 32
_MAX_DENSE_STATE_COUNT = 3_000
_REFINEMENT_COUNT = 4

type StateVector = Float[np.ndarray, " state"]
type Matrix = np.ndarray | sparse.csr_array
type _LinearSolver = Callable[[StateVector], StateVector]
"""Maps b to an approximate solution x of (I − γP) x = b."""

_factorise_lu, _solve_lu = linalg.get_lapack_funcs(("getrf", "getrs"), dtype=np.float64)


class MarkovRewardProcess(NamedTuple):
    """A Markov chain with a reward for each state. `discounted_transitions` is γP."""

    discounted_transitions: Matrix
    rewards: StateVector
    gamma: float

    def compute_tolerances(self, values: StateVector) -> StateVector:
        """Return the residual tolerance of each state, so that a large penalty in one does not loosen the others."""
        magnitudes = np.abs(self.rewards)
        scales = self.discounted_transitions @ np.abs(values) + magnitudes + min(1.0, magnitudes.max())
        return _RELATIVE_TOLERANCE * scales

    def estimate_values(self, initial_values: StateVector) -> StateVector:
        """Return a cheap improvement on `initial_values`, without a convergence check."""
        solver = self._create_direct_solver(_MAX_ESTIMATE_BANDWIDTH)
        return solver(self.rewards) if solver else self._run_sweeps(initial_values)[0]

    def compute_values(self, initial_values: StateVector | None = None) -> StateVector:
        """Return V to within the tolerances, by iterative refinement of `initial_values`."""
        values = np.zeros(len(self.rewards))
        if not self.rewards.any():
            return values
        values = self._run_value_iteration(values if initial_values is None else initial_values)
        solvers = self._iter_solvers()
        while (residual := self._compute_residual(values)).any():
            if (solver := next(solvers, None)) is None:
                raise RunError(f"The values did not converge at gamma={self.gamma}. Use a smaller gamma.")
            scale = np.abs(residual).max()
            if np.isfinite(correction := solver(residual / scale)).all():
                values = values + scale * correction
        return values

    def _run_sweeps(self, values: StateVector) -> tuple[StateVector, float]:
        """Return `values` after `_SWEEP_COUNT` Bellman backups, and the span seminorm of the last change."""
        for _ in range(_SWEEP_COUNT):
            previous_values, values = values, self.discounted_transitions @ values
            values += self.rewards
        change = values - previous_values
        min_change, max_change = change.min(), change.max()
        # The change that is common to all states decays by γ in each sweep, so add its geometric series.
        values += min(max(min_change, 0), max_change) * self.gamma / (1 - self.gamma)
        return values, max_change - min_change

    def _run_value_iteration(self, values: StateVector) -> StateVector:
        """Repeat `_run_sweeps` while the span exceeds the tolerance and shrinks by more than a factor of 4."""
        previous_span, tolerance = np.inf, self.compute_tolerances(values).min()
        while True:
            values, span = self._run_sweeps(values)
            if not tolerance < span < previous_span / 4:
                return values
            previous_span = span

    def _compute_residual(self, values: StateVector) -> StateVector:
        """Return the Bellman residual of `values`, or zeros if every state is within its tolerance."""
        residual = self.rewards + self.discounted_transitions @ values - values
        if not np.isfinite(residual).all():
            raise RunError("The values overflow float64. Scale the rewards down.")
        # Zeroing only entries below a tenth of the tolerance leaves a margin for the correction's rounding error.
        relative_residual = np.abs(residual) / self.compute_tolerances(values)
        return residual * (relative_residual > 0.1) * (relative_residual.max() > 1)

    def _create_direct_solver(self, max_bandwidth: int) -> _LinearSolver | None:
        if isinstance(self.discounted_transitions, np.ndarray):
            return _create_dense_solver(self.discounted_transitions)
        return _create_banded_solver(self.discounted_transitions, max_bandwidth)

    def _iter_solvers(self) -> Iterator[_LinearSolver]:
        """Yield the solver for each refinement step, in order of increasing cost."""
        if direct_solver := self._create_direct_solver(_MAX_BANDWIDTH):
            yield from [direct_solver] * _REFINEMENT_COUNT
            return
        transitions, state_count = self.discounted_transitions, len(self.rewards)
        assert not isinstance(transitions, np.ndarray)  # a dense matrix always has a direct solver
        system = sparse.eye_array(state_count, format="csr") - transitions
        yield from _iter_krylov_solvers(system, None)
        if state_count <= _MAX_DENSE_STATE_COUNT:
            yield from [_create_dense_solver(transitions.toarray())] * _REFINEMENT_COUNT
        else:
            yield from _iter_krylov_solvers(system, _create_ilu_preconditioner(system))


def _create_dense_solver(discounted_transitions: Float[np.ndarray, "state state"]) -> _LinearSolver:
    system = -discounted_transitions
    system.flat[:: len(system) + 1] += 1
    # Direct LAPACK calls avoid SciPy's overhead on small tables, and factorising the transpose avoids a copy.
    factors, pivots, _ = _factorise_lu(system.T, overwrite_a=True)
    return lambda residual: _solve_lu(factors, pivots, residual, trans=1)[0]


def _create_banded_solver(discounted_transitions: sparse.csr_array, max_bandwidth: int) -> _LinearSolver | None:
    """Return a banded solver, or None if the bandwidth of `discounted_transitions` exceeds `max_bandwidth`."""
    state_count = discounted_transitions.shape[0]
    column_indices, row_offsets = discounted_transitions.indices, discounted_transitions.indptr
    if np.abs(column_indices[row_offsets[:-1:16]] - np.arange(0, state_count, 16)).max() > max_bandwidth:
        return None  # the first entry of every 16th row rules out most matrices
    diagonal_offsets = np.repeat(np.arange(state_count), np.diff(row_offsets)) - column_indices
    lower_bandwidth, upper_bandwidth = max(diagonal_offsets.max(), 0), max(-diagonal_offsets.min(), 0)
    if lower_bandwidth + upper_bandwidth > max_bandwidth:
        return None
    bands = np.zeros((lower_bandwidth + upper_bandwidth + 1, state_count))
    bands[upper_bandwidth + diagonal_offsets, column_indices] = -discounted_transitions.data
    bands[upper_bandwidth] += 1
    return partial(linalg.solve_banded, (lower_bandwidth, upper_bandwidth), bands, check_finite=False)


def _iter_krylov_solvers(system: sparse.csr_array, preconditioner: LinearOperator | None) -> Iterator[_LinearSolver]:
    """Yield a BiCGSTAB solver for `system` repeatedly, while each call reduces the residual by a factor of 10."""
    from scipy.sparse.linalg import bicgstab
    from threadpoolctl import threadpool_limits

    is_converging = True

    def solve_system(residual: StateVector) -> StateVector:
        nonlocal is_converging
        # The residual check detects a breakdown. BLAS threads slow these small products, especially under load.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            correction, _ = bicgstab(system, residual, rtol=1e-7, maxiter=200, M=preconditioner)
            is_converging = np.linalg.norm(residual - system @ correction) < 0.1 * np.linalg.norm(residual)
        return correction if is_converging else np.zeros_like(residual)

    for _ in range(_REFINEMENT_COUNT**2):
        if is_converging:
            yield solve_system


def _create_ilu_preconditioner(system: sparse.csr_array) -> LinearOperator:
    """Return an incomplete LU factorisation of `system` with bounded fill-in. It is exact for cycles and trees."""
    from scipy.sparse.linalg import LinearOperator, spilu

    factors = spilu(system.tocsc(), drop_tol=1e-10, fill_factor=20, diag_pivot_thresh=0)
    return LinearOperator(system.shape, factors.solve)
