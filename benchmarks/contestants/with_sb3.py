"""Stable-Baselines3's PPO (--variant ppo) or SB3-Contrib's TRPO (--variant trpo), tuned for each task."""

from functools import partial

import gymnasium as gym
import torch
from protocol import TrainingMonitor
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

RELU_SETTINGS = {"policy_kwargs": {"activation_fn": torch.nn.ReLU}}
COMMON_SETTINGS = {"envs": 32, "n_steps": 32, "batch_size": 256, "learning_rate": 3e-3, "gamma": 0.99}
SHORT_HORIZON_SETTINGS = {"gamma": 0.95, "gae_lambda": 0.9}
LANDER_SETTINGS = {"envs": 16, "gamma": 0.999, "gae_lambda": 0.97, **RELU_SETTINGS}
SETTINGS_BY_ALGORITHM = {
    "ppo": {"n_epochs": 4},
    "trpo": {"n_critic_updates": 5, "cg_max_steps": 10, "target_kl": 0.03},
}
SETTINGS_BY_TASK = {
    ("ppo", "Pendulum-v1"): {**SHORT_HORIZON_SETTINGS, "n_epochs": 8},
    ("ppo", "CartPole-v1"): {"gamma": 0.98},
    ("ppo", "LunarLander-v3"): {**LANDER_SETTINGS, "n_steps": 64, "n_epochs": 8, "learning_rate": 2e-3},
    ("trpo", "Pendulum-v1"): SHORT_HORIZON_SETTINGS,
    ("trpo", "LunarLander-v3"): {**LANDER_SETTINGS, "n_steps": 128, "target_kl": 0.02},
}


def main(monitor):
    torch.set_num_threads(1)
    settings: dict = (
        COMMON_SETTINGS
        | SETTINGS_BY_ALGORITHM[monitor.variant]
        | SETTINGS_BY_TASK.get((monitor.variant, monitor.task), {})
    )
    # SB3's make_vec_env enables rendering, which slows LunarLander down many times over.
    envs = DummyVecEnv([partial(gym.make, monitor.task)] * settings.pop("envs"))
    envs = VecNormalize(envs, gamma=settings["gamma"])
    algorithm = PPO
    if monitor.variant == "trpo":
        from sb3_contrib import TRPO as algorithm
    model = algorithm("MlpPolicy", envs, seed=monitor.seed, device="cpu", **settings)

    def select_actions(observations):
        return model.predict(envs.normalize_obs(observations), deterministic=True)[0]

    def update_and_evaluate():
        run_update()
        if monitor.should_stop(model.num_timesteps, select_actions):
            raise StopIteration

    run_update, model.train = model.train, update_and_evaluate
    monitor.start_timer()
    try:
        model.learn(10**9)
    except StopIteration:
        monitor.write_result()


if __name__ == "__main__":
    main(TrainingMonitor())
