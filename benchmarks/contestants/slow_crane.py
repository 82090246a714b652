"""A gantry crane that moves a swinging load to a target. Each step takes 1 ms of CPU time, except in scoring.

`gym.make("slow_crane:SlowCrane-v0")` imports this module, so every contestant can run it.
"""

import math
import time

import gymnasium as gym
import numpy as np

STEP_SECONDS = 1e-3
TIME_STEP, SUBSTEP_COUNT = 0.1, 10
GRAVITY, ROPE_LENGTH, MAX_ACCELERATION, TROLLEY_DAMPING = 9.81, 3.0, 1.5, 0.5


class SlowCrane(gym.Env):
    """The observation is the trolley's offset from the target, its speed, the rope's angle and its angular speed."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Box(-1, 1, (1,))

    is_slow = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-3, 3), 0.0, self.np_random.uniform(-0.3, 0.3), 0.0
        return np.float32(self.state), {}

    def step(self, action):
        end_time, (offset, speed, angle, angular_speed) = time.perf_counter() + STEP_SECONDS, self.state
        for _ in range(SUBSTEP_COUNT):
            acceleration = MAX_ACCELERATION * min(max(float(action[0]), -1), 1) - TROLLEY_DAMPING * speed
            torque = -GRAVITY * math.sin(angle) - acceleration * math.cos(angle)
            speed += TIME_STEP / SUBSTEP_COUNT * acceleration
            angular_speed += TIME_STEP / SUBSTEP_COUNT * torque / ROPE_LENGTH
            offset += TIME_STEP / SUBSTEP_COUNT * speed
            angle += TIME_STEP / SUBSTEP_COUNT * angular_speed
        self.state = offset, speed, angle, angular_speed
        while self.is_slow and time.perf_counter() < end_time:  # stands for a finer integration
            pass
        return np.float32(self.state), -abs(offset) - ROPE_LENGTH * abs(angle), False, False, {}


gym.register("SlowCrane-v0", SlowCrane, max_episode_steps=100)
