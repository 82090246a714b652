"""`NumpyVectorActor` selects the same actions for built-in policies as `JaxVectorActor`."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toy_envs import are_batches_equal, make_requests, make_toy_env, sample_batch

import rpgrad
from rpgrad.learners.initial_policy import create_untrained_agent
from rpgrad.policies.normaliser import Normaliser
from rpgrad.policies.numpy_forward import create_forward_function
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling import vector_actor
from rpgrad.sampling.numpy_actor import NOISE_BUFFER_LENGTH
from rpgrad.sampling.simulator import open_simulator
from rpgrad.training.settings import Settings

BOX_SPACE, DISCRETE_SPACE = Box(-np.inf, np.inf, (2,)), Discrete(3, start=-1)
OBSERVATION_MODELS = {
    "box": (lambda env: np.array([1000 + env.uniform_sample, np.sin(env.t)], "f"), BOX_SPACE),
    "mixed": (
        lambda env: {"a": env.t % 3 - 1, "b": np.full(2, env.uniform_sample, "f")},
        Dict(a=DISCRETE_SPACE, b=BOX_SPACE),
    ),
    "discrete": (lambda env: env.t % 3 - 1, DISCRETE_SPACE),
}
HORIZONS = np.arange(40) ** 2 % (3 * NOISE_BUFFER_LENGTH)


def create_env_and_agent(observation_type, action_space, masked=False, **settings):
    """Return an env whose reward is the sum of the action that it received, and an agent with random parameters."""
    info_fn = (lambda env: {"action_mask": np.arange(3) != env.t % 3}) if masked else lambda env: {}
    env = make_toy_env(
        lambda env, action: float(np.sum(action)), *OBSERVATION_MODELS[observation_type], action_space, info_fn
    )
    with open_simulator(env, rpgrad.Options()) as simulator:
        agent = create_untrained_agent(simulator, Settings(**settings))
    parameters = make_rng(0, "parameters").normal(0, 0.4, agent.spec.parameter_count).astype("f")
    normaliser = Normaliser(np.array([1000.5, 0], "f"), np.array([0.3, 2], "f")) if observation_type == "box" else None
    return env, replace(agent, parameters=parameters, normaliser=normaliser or agent.normaliser)


def has_numpy_forward_function(agent):
    return create_forward_function(agent, np.zeros((2, agent.spaces.flat_observation_size), "f")) is not None


@pytest.mark.parametrize(
    ("observation_type", "action_space", "settings"),
    [
        ("box", Box(np.array([10, -np.inf], "f"), np.array([30, 0], "f")), {}),
        ("box", Box(0, 9, (2, 2), np.int64), {"policy": "linear"}),
        ("mixed", DISCRETE_SPACE, {"masked": True, "activation": "relu"}),
        ("discrete", DISCRETE_SPACE, {"masked": True}),
    ],
)
def test_numpy_actions_match_jax_actions(observation_type, action_space, settings, monkeypatch):
    env, agent = create_env_and_agent(observation_type, action_space, **settings)
    forked_requests = replace(make_requests(HORIZONS), forks=HORIZONS // 2)
    request_sets = forked_requests, replace(forked_requests[:3], deterministic=True)
    assert has_numpy_forward_function(agent)
    numpy_batches = [sample_batch(env, agent, requests) for requests in request_sets]
    monkeypatch.setattr(vector_actor, "create_forward_function", lambda *_: None)
    for numpy_batch, requests in zip(numpy_batches, request_sets, strict=True):
        jax_batch = sample_batch(env, agent, requests)
        assert np.isclose(numpy_batch.actions, jax_batch.actions, atol=1e-4).mean() > 0.999  # near ties may differ
        assert np.isclose(numpy_batch.rewards, jax_batch.rewards, atol=1e-3).mean() > 0.999


def test_float64_parameters_give_same_batch_as_float32():
    env, agent = create_env_and_agent("box", DISCRETE_SPACE)
    float64_agent = replace(agent, parameters=agent.parameters.astype(float))
    requests = make_requests([20])
    assert are_batches_equal(sample_batch(env, float64_agent, requests), sample_batch(env, agent, requests))


@pytest.mark.parametrize("hidden", [(), (7, 33), (32, 32)])
@pytest.mark.parametrize("action_size", [1, 3])
def test_rollout_is_independent_of_env_index_and_other_rollouts(action_size, hidden):
    env, agent = create_env_and_agent("box", Box(-1, 1, (action_size,)), hidden=hidden)
    requests, chunks = make_requests(HORIZONS), [np.arange(1), np.arange(1, 6), np.arange(6, 40)]
    merged_batch = rpgrad.Batch.merge(
        requests, [(chunk, sample_batch(env, agent, requests[chunk])) for chunk in chunks]
    )
    assert are_batches_equal(merged_batch, sample_batch(env, agent, requests))


@pytest.mark.parametrize(
    ("observation_type", "action_space", "settings"),
    [
        ("box", MultiDiscrete([2, 3]), {}),
        ("box", Box(-1, 1, (1,)), {"distribution": "truncated"}),
        ("box", DISCRETE_SPACE, {"activation": "softmax"}),
        ("discrete", DISCRETE_SPACE, {"policy": "mlp"}),
    ],
)
def test_unsupported_policies_fall_back_to_jax(observation_type, action_space, settings):
    assert not has_numpy_forward_function(create_env_and_agent(observation_type, action_space, **settings)[1])
