"""Steps per second on one core of the samplers and of training, against a minimal loop over the same env."""

import os
import time

import gymnasium as gym
import jax
import jax.numpy as jnp

import rpgrad
from rpgrad.envs.pendulum import Pendulum
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.learners.initial_policy import create_untrained_agent
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import COMPILED_ENV_COUNT, open_simulator
from rpgrad.simulators.options import Options
from rpgrad.training.settings import Settings

GAMMA = 0.97


def measure_peak_rate(run_steps, repeat_count=5):
    """Return the highest steps per second of `run_steps`, which returns its step count. A warm-up call is excluded."""
    run_steps()
    rates = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        rates.append(run_steps() / (time.perf_counter() - start_time))
    return max(rates)


def measure_sampler_rate(env, rollout_count):
    with open_simulator(env, Options()) as simulator:
        agent = create_untrained_agent(simulator, Settings())
        requests = AllSteps(flat=1).plan(make_rng(0, "rates"), rollout_count, GAMMA)
        return measure_peak_rate(lambda: simulator.sample(agent, requests).steps)


def measure_scan_rate(env_count, step_count=1000):
    """Return the rate of the same policy and env under `scan` over `vmap`, without resets and counting every step."""
    env = Pendulum()
    with open_simulator(env, Options()) as simulator:
        module = create_untrained_agent(simulator, Settings()).module

    def step_env(module, state, key):
        action_key, env_key = jax.random.split(key)
        observation = env.observe(state)
        gaussian = module(observation)
        action = gaussian.mean + jnp.exp(gaussian.log_std) * jax.random.normal(action_key, (1,))
        state, reward, *_ = env.step(state, jnp.clip(2 * action, -2, 2), env_key)
        return state, (observation, action, reward)

    @jax.jit
    def run_scan(module, key):
        def step_vector_env(carry, _):
            states, key = carry
            key, step_key = jax.random.split(key)
            states, transitions = jax.vmap(step_env, (None, 0, 0))(
                module, states, jax.random.split(step_key, env_count)
            )
            return (states, key), transitions

        initial_states = jax.vmap(env.reset)(jax.random.split(key, env_count))
        return jax.lax.scan(step_vector_env, (initial_states, key), length=step_count)[1]

    return measure_peak_rate(lambda: jax.block_until_ready(run_scan(module, jax.random.key(0)))[2].size)


def measure_env_step_rate(env):
    """Return the rate of `env.step` on pre-sampled actions, with a reset after each episode."""
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(20_000)]

    def run_steps():
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return len(actions)

    return measure_peak_rate(run_steps, 3)


def measure_training_rate(env, steps):
    run = rpgrad.train(env, gamma=GAMMA, steps=steps, score=False)
    return run.steps / run.seconds


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("| Compiled Pendulum, 32×32 policy | Million steps/s |\n|---|--:|")
    for env_count in (COMPILED_ENV_COUNT, 256):
        print(f"| plain `scan` over `vmap`, {env_count} lanes | {measure_scan_rate(env_count) / 1e6:.2f} |")
    compiled_rate = measure_sampler_rate("rpgrad/Pendulum", 1000)
    print(f"| our sampler, {COMPILED_ENV_COUNT} lanes, useful steps | {compiled_rate / 1e6:.2f} |")
    for steps in (200_000, 10_000_000):
        print(f"| whole training, {steps:,} steps | {measure_training_rate('rpgrad/Pendulum', steps) / 1e6:.2f} |")
    print("\n| Thousand steps/s | `gym.make` | unwrapped | our sampler | training, 500k steps | ÷ `gym.make` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in ("CartPole-v1", "Pendulum-v1"):
        wrapped_rate = measure_env_step_rate(gym.make(name))
        unwrapped_rate = measure_env_step_rate(gym.make(name).unwrapped)
        rates = (
            wrapped_rate,
            unwrapped_rate,
            measure_sampler_rate(name, 200),
            train_rate := measure_training_rate(name, 500_000),
        )
        print(f"| {name} | {' | '.join(f'{rate / 1e3:.0f}' for rate in rates)} | {train_rate / wrapped_rate:.0%} |")


if __name__ == "__main__":
    main()
