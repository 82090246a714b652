"""SBX's SAC, with small networks and batched updates. One set of settings, from no search, serves every task."""

from functools import partial

import gymnasium as gym
import jax
from protocol import TrainingMonitor
from sbx import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

ENV_COUNT = 8
SETTINGS = {
    "learning_rate": 1e-3,
    "qf_learning_rate": 2e-3,
    "learning_starts": 1000,
    "batch_size": 128,
    "tau": 0.02,
    "train_freq": 16,
    "gradient_steps": 32,
    "policy_delay": 2,
    "n_steps": 3,
    "ent_coef": "auto_0.1",
    "policy_kwargs": {"net_arch": {"pi": [64, 64], "qf": [128, 128]}, "layer_norm": True},
}


def main(monitor):
    envs = VecNormalize(DummyVecEnv([partial(gym.make, monitor.task)] * ENV_COUNT), norm_reward=False)
    model = SAC("MlpPolicy", envs, seed=monitor.seed, **SETTINGS)
    update_count = 0

    def select_actions(observations):
        return model.predict(envs.normalize_obs(observations), deterministic=True)[0]

    def update_and_evaluate(*arguments, **keywords):
        nonlocal update_count
        run_update(*arguments, **keywords)
        jax.block_until_ready(model.policy.actor_state.params)
        update_count += 1
        if update_count <= 2:  # these compile, so they and the random steps before them are not timed
            monitor.start_timer()
        elif monitor.should_stop(model.num_timesteps, select_actions):
            raise StopIteration

    run_update, model.train = model.train, update_and_evaluate
    try:
        model.learn(10**9)
    except StopIteration:
        monitor.write_result()


if __name__ == "__main__":
    main(TrainingMonitor())
