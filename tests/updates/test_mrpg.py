"""The step schedule and the result of the MRPG update."""

from types import SimpleNamespace

import numpy as np
import pytest
from problems import make_random_mdp

import rpgrad
from rpgrad.updates.base import UpdateInputs
from rpgrad.updates.mrpg import MRPG


def run_updates(update, update_count, rng):
    """Return the last iterate and the result of `update`, for a constant gradient of 1."""
    agent = SimpleNamespace(parameters=np.zeros(1))
    state = update.init_state(agent)
    for update_index in range(update_count):
        inputs = UpdateInputs(agent, np.ones(1), None, None, update_index, rng)
        parameters, state, _ = update.apply_gradient(state, inputs)
        agent = SimpleNamespace(parameters=parameters)
    return agent.parameters[0], update.get_result(state, agent.parameters)[0]


def test_the_result_is_uniform_over_the_iterates_at_the_large_steps():
    rng = np.random.default_rng(0)
    last_iterates, results = np.array([run_updates(MRPG(1, 10, period=3), 11, rng) for _ in range(2000)]).T
    assert (last_iterates == 4 * 10 + 7).all()
    iterates, counts = np.unique(results, return_counts=True)
    assert iterates.tolist() == [0, 12, 24, 36]
    assert np.abs(counts - 500).max() < 4 * np.sqrt(2000 * 3 / 16)


def test_train_takes_the_large_steps_and_returns_a_stored_iterate():
    results = []
    settings = {"estimator": "rpg", "update": "mrpg", "update_args": {"period": 4}, "rollouts": 1, "score": False}
    record_result = lambda run: results.append(run.policy.parameters)
    run = rpgrad.train(make_random_mdp(0), 0.9, 3000, callback=record_result, **settings)
    assert [metrics["step_size"] for metrics in run.history[:5]] == pytest.approx([0.1, 0.01, 0.01, 0.01, 0.1])
    change_indices = 1 + np.flatnonzero(np.diff(results, axis=0).any(axis=1))
    assert len(change_indices) > 0
    assert not (change_indices % 4).any()


@pytest.mark.parametrize("arguments", [{"large_step": 0.001}, {"period": 0}])
def test_error_names_the_invalid_argument(arguments):
    with pytest.raises(rpgrad.InputError, match=next(iter(arguments))):
        MRPG(**arguments)
