"""python benchmarks/gpu.py [large] [defaults] [precision]: compiled Pendulum on a machine with a GPU.

Run it again with JAX_PLATFORMS=cpu for the same calls without the GPU. Each call runs once to compile.
"""

import statistics
import sys
import time

import jax
import numpy as np

import rpgrad
from rpgrad.exact import lqg

ENV = "rpgrad/Pendulum"


def measure_seconds(call, repeat_count=3):
    """Return the median seconds of `call` after a first, cold call; the seconds of that one; and the result."""
    seconds = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds[1:]), seconds[0], result


def measure_large_calls(policy):
    scale = 1 if jax.default_backend() == "gpu" else 0.05
    calls = {
        f"train, rollouts={count}": lambda count=count: rpgrad.train(
            ENV, steps=int(3000 * count * scale), rollouts=count, score=False
        )
        for count in (4096, 32_768)
    } | {
        f"evaluate, rollouts={count}": lambda count=count: rpgrad.evaluate(ENV, policy, 0.99, count)
        for count in (2048, int(200_000 * scale))
    }
    for name, call in calls.items():
        seconds, cold_seconds, result = measure_seconds(call, 3 if scale == 1 else 1)
        print(f"{name}: {result.steps / seconds / 1e6:.1f} M steps/s; {seconds:.2f} s, first call {cold_seconds:.1f} s")


def measure_default_calls(policy):
    observation = np.array([1, 0, 0], np.float32)
    calls = {
        "train": lambda: rpgrad.train(ENV),
        "train on Pendulum-v1, 20,000 steps": lambda: rpgrad.train("Pendulum-v1", steps=20_000),
        "evaluate": lambda: rpgrad.evaluate(ENV, policy, 0.99),
        "certify": lambda: rpgrad.certify(ENV, policy, 0.99),
        "10,000 calls of act": lambda: [policy.act(observation) for _ in range(10_000)],
    }
    for name, call in calls.items():
        print(f"{name}: {measure_seconds(call)[0]:.3f} s")


def check_precision(_):
    """A slow decay multiplies the rounding error of each matrix product by hundreds of steps."""
    env, gain = rpgrad.LQG(A=0.9993 * np.eye(2), B=0.1 * np.eye(2), noise=1e-4), np.zeros((2, 2))
    value = rpgrad.evaluate(env, rpgrad.LinearGaussianPolicy(gain), 0.995, 20_000, deterministic=True)
    print(f"LQG: {value}, exactly {lqg.value(env, rpgrad.LinearGaussianPolicy(gain, -np.inf), 0.995):.2f}")


if __name__ == "__main__":
    parts = {"precision": check_precision, "defaults": measure_default_calls, "large": measure_large_calls}
    trained_policy = rpgrad.train(ENV, score=False).policy
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for part in sys.argv[1:] or parts:
        parts[part](trained_policy)
