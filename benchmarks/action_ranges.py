"""How close the default learner comes to an optimal action of any magnitude, in 50,000 steps.

python benchmarks/action_ranges.py
"""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import rpgrad

SEED_COUNT, STEP_COUNT, GAMMA = 5, 50_000, 0.9
CASES = [  # the upper bound, and the optimal actions
    (np.inf, [[1.5], [1e3], [1e6]]),
    (5e9, [[1e3], [2e9]]),
    (np.inf, [[1e3, 2e3, 500], [1e3, 3, 2e4]]),
    (1e6, [[1e3], [4e5]]),
    (1e8, [[1e3], [3e7]]),
]


class TargetEnv(rpgrad.CompiledEnv):
    """The cost is the sum of the relative distances of the action's coordinates from `target`."""

    target: np.ndarray
    max_action: float

    @property
    def observation_space(self) -> gym.Space:
        return gym.spaces.Box(0, 1, (1,))

    @property
    def action_space(self) -> gym.Space:
        return gym.spaces.Box(0, self.max_action, self.target.shape)

    def reset(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(1)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> rpgrad.Transition:
        return rpgrad.Transition(state, -jnp.abs(action / self.target - 1).sum())


def measure_error(env: TargetEnv, seed: int) -> float:
    """Return the largest relative error of any coordinate of the trained action."""
    policy = rpgrad.train(env, GAMMA, STEP_COUNT, seed=seed, score=False).policy
    return float(np.abs(policy.act([0.0]) / env.target - 1).max())


def main() -> None:
    for max_action, targets in CASES:
        for target in targets:
            env = TargetEnv(np.array(target, np.float32), max_action)
            errors = [measure_error(env, seed) for seed in range(SEED_COUNT)]
            print(f"Box(0, {max_action:g}), optimum {target}: median {np.median(errors):.2%}, worst {max(errors):.2%}")


if __name__ == "__main__":
    main()
