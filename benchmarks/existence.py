"""How often `evaluate` covers, or withholds, infinite values, long-run averages and values with rare events."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from final_evaluation import create_breakdown, create_initial_cost, create_step_cost
from gymnasium.spaces import Discrete
from tables import print_selected_table

import rpgrad
from rpgrad.analysis.averages import AverageRollouts
from rpgrad.analysis.returns import plan_evaluation
from rpgrad.objectives.discounted import Discounted
from rpgrad.rollouts.batch import Batch
from rpgrad.sampling.simulator import Simulator
from rpgrad.simulators.options import Options
from rpgrad.spaces import Layout, Spaces

GAMMA = 0.9
POLICY = rpgrad.TabularPolicy(np.zeros((1, 1)))
TIMES = np.arange(1000.0)


def make_env(transition, output=lambda state, key: state, initial_state=1.0, stop_probability=0.0):
    """Return an uncontrolled process whose reward is `output`."""

    def step(state, action, key):
        transition_key, output_key, stop_key = jax.random.split(key, 3)
        value, terminated = 1.0 * output(state, output_key), jax.random.bernoulli(stop_key, stop_probability)
        return transition(state, transition_key), value, terminated

    return rpgrad.compiled_env(lambda key: initial_state, step, Discrete(1), Discrete(1), observe=lambda state: 0)


def make_clock_env(output):
    return make_env(lambda time, key: time + 1, output, 0.0)


def make_payout_env(payout, stop_probability=0.2, max_time=math.inf, terminates=True):
    """Return a process that pays `payout(time, key)` once, when it stops. It then terminates, or else pays 0."""

    def step(time, action, key):
        stop_key, payout_key = jax.random.split(key)
        stops = (time >= 0) & (jax.random.bernoulli(stop_key, stop_probability) | (time >= max_time))
        reward = jnp.where(stops, payout(time, payout_key), 0.0)
        return jnp.where(stops | (time < 0), -1.0, time + 1), reward, stops & terminates

    return rpgrad.compiled_env(lambda key: 0.0, step, Discrete(1), Discrete(1), observe=lambda state: 0)


def compute_payout_value(payouts, max_time=math.inf):
    """Return the value of `make_payout_env` at its default `stop_probability`, given the payout at each time."""
    probabilities = np.where(max_time > TIMES, 0.2, max_time == TIMES) * 0.8**TIMES
    return probabilities * GAMMA**TIMES @ payouts


def multiply_by_either(low, high, cap=math.inf):
    return lambda state, key: jnp.minimum(state * jnp.where(jax.random.bernoulli(key), high, low), cap)


def step_queue(load):
    return lambda length, key: jnp.maximum(length + jnp.where(jax.random.bernoulli(key, load / (1 + load)), 1, -1), 0)


def compute_queue_value(load):
    probabilities, value = np.eye(len(TIMES))[0], 0.0
    for time in TIMES[:400]:
        value += GAMMA**time * probabilities @ TIMES
        arrivals, departures = load * probabilities / (1 + load), probabilities / (1 + load)
        probabilities = np.append(departures[0], arrivals[:-1]) + np.append(departures[1:], 0)
    return value


def list_value_cases():
    """Yield (label, env, exact value)."""
    normal, noisy, horizon = jax.random.normal, multiply_by_either(0.6, 1.7), 1 / (1 - GAMMA)
    yield "1000 + 1.12^t", make_clock_env(lambda t, key: 1000 + 1.12**t), math.inf
    yield "10^6 − 1.12^t + noise of 1000", make_clock_env(lambda t, k: 1e6 - 1.12**t + 1e3 * normal(k)), math.inf
    yield "× 0.6 or 1.7", make_env(noisy), math.inf
    yield "× 0.6 or 1.7, + 1000", make_env(noisy, lambda x, key: 1000 + x), math.inf
    yield "× 0.6 or 1.7, observed with noise", make_env(noisy, lambda x, k: x * jax.random.exponential(k)), math.inf
    yield "× 0.3 or 2", make_env(multiply_by_either(0.3, 2.0)), math.inf
    yield "× 0.9 or 1.35", make_env(multiply_by_either(0.9, 1.35)), math.inf
    yield "× 1.4, terminating at 0.1", make_env(lambda x, key: 1.4 * x, stop_probability=0.1), math.inf
    yield "Pareto, index 0.5", make_clock_env(lambda t, key: jax.random.pareto(key, 0.5)), math.inf
    yield "1.5^t at termination", make_payout_env(lambda t, key: 1.5**t), math.inf
    yield "1.5^t with noise at termination", make_payout_env(lambda t, k: 1.5**t * jax.random.exponential(k)), math.inf
    yield "1000 − 1.5^t at termination", make_payout_env(lambda t, key: 1000 - 1.5**t), math.inf
    yield "1.5^t once, and then 0", make_payout_env(lambda t, key: 1.5**t, terminates=False), math.inf
    yield "2.25^t at termination, with probability 0.5", make_payout_env(lambda t, key: 2.25**t, 0.5), math.inf
    yield "1.2^t at termination", make_payout_env(lambda t, key: 1.2**t), compute_payout_value(1.2**TIMES)
    yield "t⁴ at termination", make_payout_env(lambda t, key: t**4), compute_payout_value(TIMES**4)
    bounded_payout_env = make_payout_env(lambda t, key: 1.5**t, max_time=20)
    yield "1.5^t at termination, by t = 20", bounded_payout_env, compute_payout_value(1.5**TIMES, 20)
    yield "× 0.6 or 1.5", make_env(multiply_by_either(0.6, 1.5)), 1 / (1 - 1.05 * GAMMA)
    yield "× 0.8 or 1.25", make_env(multiply_by_either(0.8, 1.25)), 1 / (1 - 1.025 * GAMMA)
    yield "× 1.15, terminating at 0.1", make_env(lambda x, key: 1.15 * x, stop_probability=0.1), 1 / (1 - 1.035 * GAMMA)
    yield "× 0.5 or 2, capped at 1024", make_env(multiply_by_either(0.5, 2.0, 1024)), compute_capped_value(10)
    yield "t²", make_clock_env(lambda t, key: t**2), GAMMA**TIMES @ TIMES**2
    yield "t⁴ with noise", make_clock_env(lambda t, k: t**4 * jax.random.exponential(k)), GAMMA**TIMES @ TIMES**4
    yield "overloaded queue", make_env(step_queue(1.5), initial_state=0.0), compute_queue_value(1.5)
    yield "Pareto, index 1.5", make_clock_env(lambda t, key: jax.random.pareto(key, 1.5)), 3 * horizon
    yield "lognormal, σ = 2", make_clock_env(lambda t, key: jnp.exp(2 * normal(key))), math.exp(2) * horizon
    yield "10^6 at 1 step in 1000", make_clock_env(lambda t, k: 1e6 * jax.random.bernoulli(k, 1e-3)), 1e3 * horizon
    yield "2^(t mod 12)", make_clock_env(lambda t, key: 2 ** (t % 12)), GAMMA**TIMES @ 2 ** (TIMES % 12)


def compute_capped_value(max_exponent):
    exponents = np.arange(-400, max_exponent + 1)
    transitions = (np.eye(len(exponents), k=1) + np.eye(len(exponents), k=-1)) / 2
    transitions[-1, -1] = 0.5
    return np.linalg.solve(np.eye(len(exponents)) - GAMMA * transitions, 2.0**exponents)[400]


class PathSimulator(Simulator):
    """Generates the measure "x" of a whole rollout at once, as `generate_path(rng, times)`. Stepping is far slower."""

    def __init__(self, generate_path):
        self.generate_path, self.name, self.options = generate_path, "paths", Options(measures=("x",))
        self.spaces = Spaces(*[Layout.from_space(Discrete(1))] * 2)

    def sample(self, policy, requests):
        lengths, count = requests.horizons.astype(int) + 1, len(requests)
        rngs = map(np.random.default_rng, requests.env_keys)
        values = np.concatenate(list(map(self.generate_path, rngs, map(np.arange, lengths), strict=True)), dtype=float)
        self.step_count += len(values)
        zeros = np.zeros((len(values), 1))
        return Batch(requests, lengths, np.zeros(count, int), zeros[:count], zeros, zeros, zeros[:, 0], {"x": values})

    def estimate_measure(self, seed, warm_up=None):
        """Return the average that `evaluate` gives with its default `rollouts`, or the reason why there is none."""
        requests = plan_evaluation(Discounted(GAMMA), 1000, seed, "evaluate", False)
        step_count = int((requests.horizons.astype(int) + 1).sum())
        rollouts = AverageRollouts.plan_for_budget(requests, step_count, warm_up, math.inf)
        return rollouts.sample_averages(self, None, False, math.inf).results["x"]


def generate_queue_path(load, rng, times):
    walk = np.cumsum(2 * (rng.random(len(times)) < load / (1 + load)) - 1)
    return walk - np.minimum(np.minimum.accumulate(walk), 0)


def list_average_cases():
    """Yield (label, path generator, exact average)."""
    for load in (0.5, 0.8, 0.9, 0.93, 0.95, 1.0, 1.02):
        yield f"queue at load {load}", partial(generate_queue_path, load), load / (1 - load) if load < 1 else math.inf
    yield "lognormal, σ = 2", lambda rng, t: rng.lognormal(0, 2, len(t)), math.exp(2)
    yield "Pareto, index 1.5", lambda rng, t: rng.pareto(1.5, len(t)), 2
    yield "1 step in 1000", lambda rng, t: rng.random(len(t)) < 1e-3, 1e-3
    yield "period 7", lambda rng, t: t % 7, 3
    yield "period 365", lambda rng, t: t % 365, 182
    yield "0.9^t", lambda rng, t: 0.9**t, 0
    yield "a mean drawn at reset", lambda rng, t: rng.normal(rng.normal(), 0.1, len(t)), 0


def format_outcomes(estimates, expected):
    """Return the number of `estimates` that are None, and the coverage of the others."""
    reported = [estimate.low <= expected <= estimate.high for estimate in estimates if estimate]
    return len(estimates) - len(reported), f"{np.mean(reported):.1%}" if reported else ""


def evaluate_seeds(env, seed_count, policy=POLICY, **keywords):
    """Return the value for each seed, or None where it is withheld."""

    def evaluate(seed):
        try:
            return rpgrad.evaluate(env, policy, GAMMA, seed=seed, **keywords)
        except rpgrad.NoValue:
            return None

    return list(map(evaluate, range(seed_count)))


def measure_values(seed_count):
    yield "reward", "value", f"withheld, of {seed_count}", "coverage of the others"
    for label, env, expected in list_value_cases():
        yield label, f"{expected:.4g}", *format_outcomes(evaluate_seeds(env, seed_count), expected)


def measure_rare_events(seed_count):
    cases = {
        "cost at 1 step in 500": create_step_cost(250, 1 / 500),
        "cost at 1 step in 2,000": create_step_cost(1000, 1 / 2000),
        "cost at 1 start in 50": create_initial_cost(200, 1 / 50),
        "termination at 1 step in 2,000": create_breakdown(0, 1 / 2000),
        "breakdown at 1 step in 1,000": create_breakdown(-50, 1 / 1000),
    }
    policy = rpgrad.TabularPolicy(np.zeros((1, 2)))
    yield "event", "withheld", "coverage at the default 1,000 rollouts", "withheld", "coverage at 100"
    for label, (env, expected) in cases.items():
        samples = (evaluate_seeds(env, seed_count, policy, rollouts=count) for count in (1000, 100))
        yield label, *(cell for estimates in samples for cell in format_outcomes(estimates, expected))


def measure_averages(seed_count):
    def format_results(results, expected):
        estimates = [None if isinstance(result, str) else result.to_estimate(0) for result in results]
        return f"{expected:.4g}", *format_outcomes(estimates, expected)

    yield "measure", "average", f"withheld, of {seed_count}", "coverage of the others"
    for label, generate_path, expected in list_average_cases():
        estimate_measure = PathSimulator(generate_path).estimate_measure
        results = list(map(estimate_measure, range(seed_count)))
        yield label, *format_results(results, expected)
        if label == "queue at load 0.95":
            reason = next(result for result in results if isinstance(result, str))
            warm_up = float(re.search(r"warm_up=(\d+)", reason)[1])
            results = [estimate_measure(seed, warm_up) for seed in range(seed_count)]
            yield f"the same, with the suggested `warm_up={warm_up:g}`", *format_results(results, expected)


if __name__ == "__main__":
    tables = {"values": measure_values, "averages": measure_averages, "rare": measure_rare_events}
    print_selected_table(tables, __doc__, "seeds", 200)
