"""RLtools' PPO, which is C++ compiled on first use, tuned for each task and stepping the Gymnasium env."""

from itertools import count

import gymnasium as gym
import numpy as np
import rltools
from protocol import TrainingMonitor

ENV_COUNT, STEPS_PER_ENV = 16, 64
COMMON_SETTINGS = {
    "N_ENVIRONMENTS": ENV_COUNT,
    "ON_POLICY_RUNNER_STEPS_PER_ENV": STEPS_PER_ENV,
    "TOTAL_STEP_LIMIT": 10**8,
    "BATCH_SIZE": 128,
    "N_EPOCHS": 8,
    "OPTIMIZER_ALPHA": 5e-3,
    "ACTION_ENTROPY_COEFFICIENT": 0.0,
    **{f"{network}_HIDDEN_DIM": 32 for network in ("ACTOR", "CRITIC")},
    **{f"{network}_ACTIVATION_FUNCTION": "FAST_TANH" for network in ("ACTOR", "CRITIC")},
}
SETTINGS_BY_TASK = {
    "Pendulum-v1": {"GAMMA": 0.93, "LAMBDA": 0.9},
    "InvertedPendulum-v5": {"INITIAL_ACTION_STD": 0.3},
}
REWARD_SCALES = {"Pendulum-v1": 0.03}


def main(monitor):
    max_action = gym.make(monitor.task).action_space.high
    seeds = count(100_000 * monitor.seed)

    def build_env():
        env = gym.make(monitor.task)
        env.reset(seed=next(seeds))  # RLtools does not seed its envs
        if scale := REWARD_SCALES.get(monitor.task):
            env = gym.wrappers.TransformReward(env, lambda reward: scale * reward)
        unit_box = gym.spaces.Box(-1, 1, max_action.shape)  # RLtools supports only actions in [-1, 1]
        return gym.wrappers.TransformAction(env, lambda action: max_action * action, unit_box)

    def select_actions(observations):
        return max_action * np.array([learner.action(observation) for observation in observations.astype(np.float32)])

    learner = rltools.PPO(
        build_env, enable_evaluation=False, **COMMON_SETTINGS, **SETTINGS_BY_TASK[monitor.task]
    ).State(monitor.seed)
    monitor.start_timer()
    for update_count in count(1):
        learner.step()
        if monitor.should_stop(update_count * ENV_COUNT * STEPS_PER_ENV, select_actions):
            break
    monitor.write_result()


if __name__ == "__main__":
    main(TrainingMonitor())
