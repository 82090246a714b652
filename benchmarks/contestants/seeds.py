"""Train many seeds of compiled Pendulum in one process, until each has reached the threshold once.

Both libraries use the same evaluation: after an update, if the step count has grown by 5%, the deterministic policy
runs 100 episodes of Pendulum-v1. Evaluation time is reported separately, so that it can be subtracted.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from protocol import EVALUATION_EPISODE_COUNT, EVALUATION_GROWTH_FACTOR, FIRST_EVALUATION_SEED

THRESHOLD = -200
FIRST_SEED = 101


class ThresholdEvaluator:
    """Records the step count and the time at which each seed first reaches `THRESHOLD`."""

    def __init__(self, seed_count):
        self.evaluation_seconds = 0.0
        self.steps_to_threshold = [None] * seed_count
        self.threshold_times = []
        self._next_evaluation_steps = [0] * seed_count
        self._evaluate_policy = None

    def read_clock(self):
        """Return the time in seconds on a clock that pauses during evaluations."""
        return time.perf_counter() - self.evaluation_seconds

    def check_threshold(self, seed_index, step_count, select_actions, get_policy):
        """Evaluate the policy if that is due, and return whether the seed has reached `THRESHOLD`.

        `select_actions(get_policy(), observations)` must return the torques.
        """
        if self.steps_to_threshold[seed_index] is None and step_count >= self._next_evaluation_steps[seed_index]:
            start_time = time.perf_counter()
            if self._evaluate_policy is None:
                self._evaluate_policy = jax.jit(partial(compute_mean_return, select_actions, sample_initial_states()))
            self._next_evaluation_steps[seed_index] = EVALUATION_GROWTH_FACTOR * step_count
            has_reached = bool(self._evaluate_policy(get_policy()) >= THRESHOLD)
            self.evaluation_seconds += time.perf_counter() - start_time
            if has_reached:
                self.steps_to_threshold[seed_index] = int(step_count)
                self.threshold_times.append(self.read_clock())
        return self.steps_to_threshold[seed_index] is not None


def sample_initial_states():
    """Return the angles and the angular velocities of Pendulum-v1 after a reset with each evaluation seed."""
    import gymnasium

    env, initial_states = gymnasium.make("Pendulum-v1"), []
    for episode_index in range(EVALUATION_EPISODE_COUNT):
        env.unwrapped.reset(seed=FIRST_EVALUATION_SEED + episode_index)
        initial_states.append(env.get_wrapper_attr("state"))
    return np.array(initial_states, np.float32).T


def compute_mean_return(select_actions, initial_states, policy):
    """Return the mean return of `policy` from `initial_states`, under the dynamics of Pendulum-v1."""

    def step_envs(state, _):
        angle, velocity = state
        observations = jnp.stack([jnp.cos(angle), jnp.sin(angle), velocity], 1)
        torque = jnp.clip(select_actions(policy, observations).ravel(), -2, 2)
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
        velocity = jnp.clip(velocity + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
        return (angle + 0.05 * velocity, velocity), -cost.mean()

    return jax.lax.scan(step_envs, tuple(initial_states), length=200)[1].sum()


def run_rejax_vmapped(evaluator, seed_count, step_budget):
    import rejax
    from with_rejax import COMMON_SETTINGS, SETTINGS_BY_TASK

    agent = rejax.PPO.create(env="Pendulum-v1", **COMMON_SETTINGS | SETTINGS_BY_TASK["Pendulum-v1"])

    def select_actions(state, observations):
        normalised_observations = agent.normalize_obs(state.obs_rms_state, observations)
        return agent.actor.apply(state.actor_ts.params, normalised_observations, method="_action_dist").mode()

    def get_state(seed_index):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[seed_index], states)

    run_update = jax.jit(jax.vmap(agent.train_iteration))
    states = jax.jit(jax.vmap(agent.init_state))(jax.random.split(jax.random.PRNGKey(FIRST_SEED), seed_count))
    # Convert the state to the types that an update returns, or the update would be compiled twice.
    states = jax.tree.map(np.asarray, states)
    states = jax.device_put(states.replace(rew_rms_state=jax.tree.map(np.float32, states.rew_rms_state)))
    for step_count in count(agent.iteration_size, agent.iteration_size):
        states = jax.block_until_ready(run_update(states))
        has_reached = [
            evaluator.check_threshold(seed_index, step_count, select_actions, partial(get_state, seed_index))
            for seed_index in range(seed_count)
        ]
        if all(has_reached) or step_count >= step_budget:
            return


def run_rpgrad_train(evaluator, seed_count, step_budget):
    from with_rpgrad import GAMMAS

    import rpgrad

    def should_stop(seed_index, run: rpgrad.Run):
        def select_actions(flat_variables, observations):
            spec = run.policy.spec
            compute_distribution = spec.bind_variables(flat_variables)
            modes = jax.vmap(lambda observation: compute_distribution(observation).mode())(observations)
            return spec.spaces.action.scaling.to_env(modes)

        return evaluator.check_threshold(seed_index, run.steps, select_actions, lambda: run.policy.numbers)

    gamma = GAMMAS["Pendulum-v1"]
    for seed_index in range(seed_count):
        callback = partial(should_stop, seed_index)
        rpgrad.train("rpgrad/Pendulum", gamma, step_budget, FIRST_SEED + seed_index, callback=callback, score=False)


def run_rpgrad_sweep(_evaluator, seed_count, step_budget):
    """Run a sweep without evaluating. A run is a prefix of any longer run, so `run_rpgrad_train`'s results apply."""
    from with_rpgrad import GAMMAS

    import rpgrad

    gamma, grid = GAMMAS["Pendulum-v1"], {"seed": range(FIRST_SEED, FIRST_SEED + seed_count)}
    with tempfile.TemporaryDirectory() as output_directory:
        result = rpgrad.sweep(env="rpgrad/Pendulum", gamma=gamma, steps=step_budget, grid=grid, out=output_directory)
    assert not result.failed


def main():
    methods = {"rejax_vmapped": run_rejax_vmapped, "rpgrad_train": run_rpgrad_train, "rpgrad_sweep": run_rpgrad_sweep}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=methods)
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1_000_000, help="the step budget of each seed")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    evaluator = ThresholdEvaluator(options.seeds)
    methods[options.method](evaluator, options.seeds, options.steps)
    result = {
        "steps": evaluator.steps_to_threshold,
        "scoring_s": evaluator.evaluation_seconds,
        "since_arrival_s": [evaluator.read_clock() - threshold_time for threshold_time in evaluator.threshold_times],
    }
    options.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
