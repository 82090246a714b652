"""Run with two CPU devices. Device 1 stands for a GPU: it is JAX's default device, and the accelerator."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import rpgrad
from rpgrad.compilation import programs
from rpgrad.sampling import accelerator

host_device, other_device = jax.local_devices()
jax.config.update("jax_default_device", other_device)
programs.find_accelerator = lambda: other_device
accelerator.MAX_STEP_CAPACITY, accelerator.ROLLOUT_CAPACITY = 2**12, 2**9
accelerator.LIGHT_ENV_COUNT, accelerator.MIN_STEPS_PER_ENV, accelerator.UNROLL = 256, 4, 1

devices, load_or_compile = [], programs.load_or_compile


def record_device(*arguments):
    executable = load_or_compile(*arguments)
    devices.extend(executable.runtime_executable().local_devices())
    return executable


programs.load_or_compile = record_device
matrix, space = 0.5 * jnp.eye(6), gym.spaces.Box(-1, 1, (6,))  # a captured constant on the default device
env = rpgrad.compiled_env(lambda key: jnp.ones(6), lambda x, a, key: (matrix @ x + a, -x @ x, False), space, space)

policy = rpgrad.train(env, 0.5, 600, policy="linear", score=False).policy
small_value = rpgrad.evaluate(env, policy, rollouts=40)
assert set(devices) == {host_device} == policy.resident.devices()
assert policy.act(np.ones(6)).shape == (6,)

large_value = rpgrad.evaluate(env, policy, rollouts=300)
rpgrad.train(env, 0.5, 3000, rollouts=600, estimator_args={"group_size": 1, "flat": 2}, start_from=policy, score=False)
assert other_device in devices
assert abs(large_value.mean - small_value.mean) < 0.01
