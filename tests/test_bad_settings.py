"""A setting that cannot be used gets an error that names it."""

import dataclasses

import numpy as np
import pytest
from toy_envs import UNIFORM_POLICY

import rpgrad

MDP = rpgrad.TabularMDP(np.ones((1, 2, 1)), [[0, 1]])


@pytest.mark.parametrize("gamma", [0, 1, -0.5, 99, np.nan, "0.9", True])
def test_a_discount_outside_the_unit_interval(gamma):
    for call, policies in (
        (rpgrad.train, []),
        (rpgrad.solve, []),
        (rpgrad.evaluate, [UNIFORM_POLICY]),
        (rpgrad.gradient, [UNIFORM_POLICY]),
    ):
        with pytest.raises(rpgrad.InputError, match="strictly between 0 and 1"):
            call(MDP, *policies, gamma)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"estimator": "allsteps"}, "Did you mean 'all-steps'"),
        ({"estimator_args": {"groupsize": 2}}, "Did you mean 'group_size'"),
        ({"update": "plain", "update_args": {"decay": 2}}, "decay must lie"),
        ({"update": "adam", "update_args": {"step_size": -1}}, "step_size must be a positive"),
        ({"update": {}}, "a name or an Optax optimiser"),
        ({"steps": 0.5}, "steps must be a whole number"),
        ({"gamma": 0.9, "half_life": 3}, "not both"),
        ({"gamma": 1 - 1e-14}, "too close to 1"),
    ],
)
def test_train_names_the_cause(settings, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.train(MDP, **settings)


def test_an_unknown_env_gets_the_near_name():
    with pytest.raises(rpgrad.InputError, match="Pendulum-v1"):
        rpgrad.train("Pendulm-v1")


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(rpgrad.Settings)])
@pytest.mark.parametrize("junk", [np.nan, [[1]], np.array([1, 2]), object()], ids=["nan", "list", "array", "object"])
def test_no_setting_takes_junk(name, junk):
    with pytest.raises(rpgrad.InputError):
        rpgrad.train(MDP, **{name: junk})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rollouts": 1}, "at least 2"),
        ({"seed": -1}, "seed"),
        ({"estimator_args": 4}, "estimator_args"),
        ({"critic": "yes"}, "critic"),
        ({"critic": lambda rows: 1.0}, "one finite number for each"),
        ({"policy": lambda state: 0}, "no parameters"),
        ({"policy": rpgrad.TabularPolicy(np.zeros((2, 2)))}, r"the env needs \(1, 2\)"),
    ],
)
def test_gradient_names_the_cause(arguments, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.gradient(MDP, **{"policy": UNIFORM_POLICY, "gamma": 0.5, **arguments})
