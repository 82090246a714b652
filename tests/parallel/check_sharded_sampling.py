"""Checks that need four JAX devices. The device count is fixed at startup, so `test_devices.py` runs this script."""

import jax
import numpy as np
from checks import is_within_tolerance
from problems import make_random_mdp
from toy_envs import are_batches_equal, make_requests

import rpgrad
from rpgrad.exact import lqg, tabular
from rpgrad.sampling.simulator import open_simulator

GAMMA = 0.7

mdp, logits = make_random_mdp(0), np.random.default_rng(2).normal(0, 0.5, (7, 3))
tabular_policy = rpgrad.TabularPolicy(logits)
lqg_env, linear_policy = rpgrad.LQG(), rpgrad.LinearGaussianPolicy([[0.5, -0.2]], -0.3)
problems = [
    (
        mdp,
        tabular_policy,
        tabular.compute_gradient(mdp, logits, GAMMA),
        tabular.compute_value(mdp, tabular.compute_softmax(mdp, logits), GAMMA),
    ),
    (lqg_env, linear_policy, lqg.gradient(lqg_env, linear_policy, GAMMA), lqg.value(lqg_env, linear_policy, GAMMA)),
]
for env, policy, exact_gradient, exact_value in problems:
    assert is_within_tolerance(rpgrad.evaluate(env, policy, GAMMA, 5_000, devices=4), exact_value)
    estimate = rpgrad.gradient(env, policy, GAMMA, 30_000, critic=False, devices=4)
    assert is_within_tolerance(estimate, exact_gradient)
    assert not is_within_tolerance(estimate, jax.tree.map(lambda leaf: GAMMA * leaf, exact_gradient))

with open_simulator(mdp, rpgrad.Options()) as unsharded, open_simulator(mdp, rpgrad.Options(devices=4)) as sharded:
    agent = sharded.prepare_policy(tabular_policy)
    assert all(array.devices() == set(jax.devices()) for array in sharded.get_sampler(agent).env_arrays)
    # Fewer rollouts than devices; one that spans several buffers while other devices idle; more than the queues hold.
    for horizons in ([0], [3, 5000, 1], np.arange(5003) % 17):
        requests = make_requests(horizons)
        assert are_batches_equal(unsharded.sample(agent, requests), sharded.sample(agent, requests))
