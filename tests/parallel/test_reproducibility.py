"""Results do not depend on the worker count, and unusable parallelism options are rejected."""

import random
import sys
import threading
import types
from functools import partial

import numpy as np
import pytest
from faulty_envs import Drift, is_alive, list_worker_pids
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import are_batches_equal

import rpgrad
from rpgrad.learners.initial_policy import create_untrained_agent
from rpgrad.parallel.serialization import deserialize, serialize
from rpgrad.rollouts.requests import Requests, make_rng
from rpgrad.sampling.simulator import open_simulator
from rpgrad.sampling.workers import partition_rollouts
from rpgrad.simulators.options import Options
from rpgrad.training.settings import Settings


def make_grouped_requests(seed):
    rng = make_rng(seed, "test")
    return Requests.of(rng, rng.geometric(0.1, 20) - 1, group_size=2)


def test_training_with_workers_is_bitwise_equal_and_leaves_no_process(pid_directory):
    single_process = rpgrad.train(Drift, gamma=0.9, steps=3000)
    distributed = rpgrad.train(Drift, gamma=0.9, steps=3000, workers=2, env_args={"pid_directory": pid_directory})
    assert np.array_equal(single_process.policy.parameters, distributed.policy.parameters)
    assert (single_process.value, single_process.steps) == (distributed.value, distributed.steps)
    assert len(list_worker_pids(pid_directory)) == 2
    assert not any(map(is_alive, list_worker_pids(pid_directory)))


def test_global_generators_are_reproducible_in_workers():
    python_random, numpy_normal = random.random, np.random.normal  # as after `from random import random`
    env = partial(Drift, noise_fn=lambda: python_random() - 0.5 + numpy_normal())
    rng = np.random.default_rng(0)
    rules = (lambda position: np.random.uniform(-1, 1, 1), lambda position: rng.uniform(-1, 1, 1))
    initial_rng_states = random.getstate(), np.random.get_state()[1].tolist()
    with open_simulator(env, Options()) as single_process, open_simulator(env, Options(workers=2)) as distributed:
        for policy in (create_untrained_agent(single_process, Settings()), *rules):
            batch = distributed.sample(policy, make_grouped_requests(0))
            assert are_batches_equal(batch, single_process.sample(policy, make_grouped_requests(0)))
            assert are_batches_equal(batch, distributed.sample(policy, make_grouped_requests(0)))
            assert not np.isin(distributed.sample(policy, make_grouped_requests(1)).rewards, batch.rewards).any()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == initial_rng_states


@pytest.mark.parametrize("env", [Drift, "rpgrad/Pendulum"])
def test_rollout_is_independent_of_env_index_and_other_rollouts(env):
    with open_simulator(env, Options()) as simulator:
        agent, requests = create_untrained_agent(simulator, Settings()), make_grouped_requests(0)
        chunks = partition_rollouts(requests.horizons + 1, 5)
        parts = [(chunk, simulator.sample(agent, requests[chunk])) for chunk in chunks]
        assert are_batches_equal(rpgrad.Batch.merge(requests, parts), simulator.sample(agent, requests))


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=300), st.integers(1, 16))
def test_chunks_partition_batch_and_have_bounded_cost(costs, worker_count):
    costs = np.array(costs, float)
    chunks = partition_rollouts(costs, worker_count)
    assert sorted(np.concatenate(chunks)) == list(range(len(costs)))
    assert all(len(chunk) == 1 or costs[chunk].sum() <= costs.sum() / (2 * worker_count) for chunk in chunks)


def test_unimportable_module_is_pickled_by_value(tmp_path, monkeypatch):
    module = types.ModuleType("loaded_from_a_path")
    module.__file__ = str(tmp_path / "loaded_from_a_path.py")
    exec("RATE = 3\ndef make():\n    return RATE", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        payload = serialize("The env", module.make, None)
    assert deserialize("the env", payload)() == 3


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Drift(), {"workers": 2}, "a single instance, which is never copied"),
        (Drift(), {"ray": "local"}, "a single instance, which is never copied"),
        (partial(Drift, noise_fn=threading.Lock()), {"workers": 2}, "cannot be sent to a worker.*lock"),
        (Drift, {"devices": 2}, "shards a compiled env"),
        (Drift, {"workers": 0}, "workers must be"),
        (Drift, {"workers": 10**6}, "at most 4,096"),
    ],
)
def test_unusable_parallelism_option_is_rejected(env, options, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.train(env, **options)


@pytest.mark.parametrize("address", ["auto", "ray://head:10001", "head", True])
def test_ray_address_must_be_host_and_port(address):
    with pytest.raises(rpgrad.InputError, match="HOST:PORT"):
        Options(ray=address)
