"""Operations research and control simulators, written as a user would, each with its exact solution."""

from functools import cache
from itertools import product

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import simpy
from scipy import linalg, optimize, stats

from rpgrad import CompiledEnv, TabularPolicy, Transition


class Stock(gym.Env):
    """An inventory with zero lead time, Poisson demand and backorders. `fixed` is the cost of placing an order."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, mean_demand=20, fixed=0.0, holding_cost=1.0, shortage_cost=9.0, whole=False):
        self.mean_demand, self.order_cost = mean_demand, fixed
        self.holding_cost, self.shortage_cost = holding_cost, shortage_cost
        self.action_space = gym.spaces.Discrete(3001) if whole else gym.spaces.Box(0, 3000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 0.0
        return np.array([self.level], np.float32), {}

    def step(self, action):
        order = np.asarray(action).item()
        self.level += order - self.np_random.poisson(self.mean_demand)
        cost = self.order_cost * (order > 0) + max(self.holding_cost * self.level, -self.shortage_cost * self.level)
        return np.array([self.level], np.float32), -cost, False, False, {"short": self.level < 0}

    def compute_exact_value(self, s, S, gamma):
        """Return the exact value of ordering up to `S` whenever the inventory level is at most `s`."""
        demands = np.arange(5 * self.mean_demand + 1)
        probabilities = stats.poisson.pmf(demands, self.mean_demand)
        levels = np.arange(min(s, 0) - demands[-1], max(S, 0) + 1)
        levels_after_order = np.where(levels <= s, np.maximum(S, levels), levels)
        next_levels = levels_after_order[:, None] - demands
        inventory_costs = np.maximum(self.holding_cost * next_levels, -self.shortage_cost * next_levels)
        costs = self.order_cost * (levels_after_order > levels) + inventory_costs @ probabilities
        transitions = np.zeros((len(levels), len(levels)))
        np.put_along_axis(transitions, next_levels - levels[0], probabilities, axis=1)
        return -np.linalg.solve(np.eye(len(levels)) - gamma * transitions, costs)[-levels[0]]

    def find_optimum(self, gamma, reorder_points, order_up_to_levels):
        """Return (value, s, S) of the best (s, S) policy on the grid."""
        return max(
            (self.compute_exact_value(s, S, gamma), s, S)
            for s, S in product(reorder_points, order_up_to_levels)
            if s < S
        )


def reorder(observation, s, S):
    return max(S - observation[0], 0) if observation[0] <= s else 0


class Plant(gym.Env):
    """Two first-order lags in series with a drifting disturbance. The observation is the error from the set point."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    STATE_MATRIX = np.array([[0.9, 0.1, 0.1], [0, 0.7, 0], [0, 0, 0.98]])  # the state is (error, actuator, disturbance)
    INPUT_VECTOR = np.array([0, 0.3, 0])
    NOISE_STDS = np.array([0.05, 0, 0.2])
    CONTROL_COST = 0.02

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.standard_normal(3) * [1, 0, 1]
        return self.state[:1], {}

    def step(self, action):
        cost = self.state[0] ** 2 + self.CONTROL_COST * action[0] ** 2
        noise = self.NOISE_STDS * self.np_random.standard_normal(3)
        self.state = self.STATE_MATRIX @ self.state + self.INPUT_VECTOR * action[0] + noise
        return self.state[:1], -cost, False, False, {}

    @classmethod
    def compute_exact_value(cls, kp, ki, gamma):
        """Return the exact value of `PI(kp, ki)`. The controller's integral is a fourth state variable."""
        feedback_gain = np.array([-kp - ki, 0, 0, -ki])
        closed_loop = linalg.block_diag(cls.STATE_MATRIX, 1) + np.outer([*cls.INPUT_VECTOR, 0], feedback_gain)
        closed_loop[3, 0] = 1
        if gamma * np.abs(np.linalg.eigvals(closed_loop)).max() ** 2 >= 1:
            return -np.inf
        costs = np.diag([1.0, 0, 0, 0]) + cls.CONTROL_COST * np.outer(feedback_gain, feedback_gain)
        cost_to_go = np.diag(linalg.solve_discrete_lyapunov(gamma**0.5 * closed_loop.T, costs))[:3]
        return -cost_to_go @ ([1, 0, 1] + gamma / (1 - gamma) * cls.NOISE_STDS**2)

    @classmethod
    @cache
    def find_optimum(cls, gamma):
        """Return (value, kp, ki) of the optimal `PI` controller."""
        result = optimize.minimize(
            lambda gains: -cls.compute_exact_value(*gains, gamma), [1, 0.1], method="Nelder-Mead"
        )
        return -result.fun, *result.x


class PI:
    def __init__(self, kp, ki):
        self.kp, self.ki, self.integral = kp, ki, 0.0

    def __call__(self, error):
        self.integral += error[0]
        return -self.kp * error[0] - self.ki * self.integral


ARRIVAL_RATE = 4.0
SERVICE_RATE = 2.0
ADMISSION_REWARD = 2.0
QUEUE_CAPACITY = 12
QUEUE_GAMMA = 0.85
DISCOUNT_RATE = -np.log(QUEUE_GAMMA)


class Admission(gym.Env):
    """A SimPy model of a single-server queue. A step admits or rejects an arrival, and runs until the next arrival.

    An admission earns `ADMISSION_REWARD`. Each customer in the system costs 1 per unit of time, discounted to the
    start of the step.
    """

    observation_space, action_space = gym.spaces.Discrete(QUEUE_CAPACITY + 1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arrival_rng, self.service_rng = self.np_random.spawn(2)
        self.simulation, self.queue_length = simpy.Environment(), 0
        self.server = simpy.Resource(self.simulation)
        return 0, {}

    def serve_customer(self, service_time):
        with self.server.request() as request:
            yield request
            yield self.simulation.timeout(service_time)
        self.departure_times.append(self.simulation.now)

    def step(self, action):
        duration = self.arrival_rng.exponential(1 / ARRIVAL_RATE)
        service_time = self.service_rng.exponential(1 / SERVICE_RATE)
        if is_admitted := bool(action) and self.queue_length < QUEUE_CAPACITY:
            self.simulation.process(self.serve_customer(service_time))
        start_time, self.departure_times = self.simulation.now, []
        self.simulation.run(start_time + duration)
        self.queue_length += is_admitted - len(self.departure_times)
        sojourn_times = np.array([time - start_time for time in self.departure_times] + [duration] * self.queue_length)
        cost = -np.expm1(-DISCOUNT_RATE * sojourn_times).sum() / DISCOUNT_RATE
        info = {"dt": duration, "refused": not is_admitted, "present": sojourn_times.sum()}
        return self.queue_length, ADMISSION_REWARD * is_admitted - cost, False, False, info


class CompiledAdmission(CompiledEnv):
    """`Admission` as a compiled env."""

    observation_space, action_space = Admission.observation_space, Admission.action_space

    def reset(self, key):
        return jnp.int32(0)

    def step(self, queue_length, action, key):
        exponentials = jax.random.exponential(key, (QUEUE_CAPACITY + 1,))
        duration = exponentials[0] / ARRIVAL_RATE
        departure_times = jnp.cumsum(exponentials[1:]) / SERVICE_RATE
        is_admitted = (action == 1) & (queue_length < QUEUE_CAPACITY)
        is_occupied = jnp.arange(QUEUE_CAPACITY) < queue_length + is_admitted
        sojourn_times = is_occupied * jnp.minimum(departure_times, duration)
        cost = -jnp.expm1(-DISCOUNT_RATE * sojourn_times).sum() / DISCOUNT_RATE
        info = {"dt": duration, "refused": ~is_admitted, "present": sojourn_times.sum()}
        return Transition(
            (is_occupied & (departure_times > duration)).sum(), ADMISSION_REWARD * is_admitted - cost, False, info
        )


def admit(queue_length, limit):
    return int(queue_length < limit)


def compute_admission_value(probabilities, per_event=False, rewards=None):
    """Return the exact value of admitting with the probability `probabilities[queue_length]`.

    With `per_event`, the discount applies per step instead of per unit of time.
    """
    probabilities = np.append(probabilities[:QUEUE_CAPACITY], 0)
    queue_lengths = np.arange(QUEUE_CAPACITY + 1)
    generator = SERVICE_RATE * (np.eye(QUEUE_CAPACITY + 1, k=-1) - np.diag(queue_lengths > 0))

    def compute_resolvent(discount_rate):
        return np.linalg.inv((ARRIVAL_RATE + discount_rate) * np.eye(QUEUE_CAPACITY + 1) - generator)

    admission_matrix = np.diag(1 - probabilities) + np.diag(probabilities[:-1], 1)
    discounted_transitions = ARRIVAL_RATE * (
        QUEUE_GAMMA * compute_resolvent(0) if per_event else compute_resolvent(DISCOUNT_RATE)
    )
    if rewards is None:
        rewards = ADMISSION_REWARD * probabilities - admission_matrix @ compute_resolvent(DISCOUNT_RATE) @ queue_lengths
    return np.linalg.solve(np.eye(QUEUE_CAPACITY + 1) - admission_matrix @ discounted_transitions, rewards)[0]


def make_admission_flags(limit):
    return (np.arange(QUEUE_CAPACITY + 1) < limit).astype(float)


def make_threshold_policy(limit):
    return TabularPolicy(50 * np.column_stack([1 - make_admission_flags(limit), make_admission_flags(limit)]))


def compute_admission_averages(limit):
    """Return the exact long-run averages of the measures, for an M/M/1 queue with the capacity `limit`."""
    stationary_distribution = (ARRIVAL_RATE / SERVICE_RATE) ** np.arange(limit + 1)
    stationary_distribution /= stationary_distribution.sum()
    return {
        "refused": ARRIVAL_RATE * stationary_distribution[-1],
        "present": stationary_distribution @ np.arange(limit + 1),
    }
