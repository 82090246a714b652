"""The keywords of the public calls: their signatures, their static types, and `half_life`."""

import inspect
import subprocess
import sys
from dataclasses import fields
from importlib import metadata

import jax
import numpy as np
import pytest
from problems import make_random_mdp

import rpgrad

MDP, POLICY = make_random_mdp(0), rpgrad.TabularPolicy(np.zeros((7, 3)))
PUBLIC_FUNCTIONS = [name for name in rpgrad.__all__ if inspect.isfunction(getattr(rpgrad, name))]
CALLS = {
    "train": lambda **discount: rpgrad.train(MDP, steps=1000, **discount).value.mean,
    "evaluate": lambda **discount: rpgrad.evaluate(MDP, POLICY, rollouts=10, **discount).mean,
    "compare": lambda **discount: rpgrad.compare(MDP, POLICY, lambda _: 0, rollouts=10, **discount).mean,
    "gradient": lambda **discount: rpgrad.gradient(MDP, POLICY, rollouts=10, **discount).mean,
    "certify": lambda **discount: rpgrad.certify(MDP, POLICY, rollouts=40, **discount).mean,
    "audit": lambda **discount: rpgrad.audit(MDP, POLICY, rollouts=40, **discount).value.mean,
    "sample": lambda **discount: rpgrad.sample(MDP, POLICY, **discount).lengths,
    "rollout_gradients": lambda **discount: rpgrad.rollout_gradients(MDP, POLICY, rollouts=4, **discount),
    "est_q": lambda **discount: rpgrad.est_q(MDP, POLICY, 0, 0, rollouts=10, **discount).mean,
    "est_v": lambda **discount: rpgrad.est_v(MDP, POLICY, 0, rollouts=10, **discount).mean,
    "tune": lambda **discount: rpgrad.tune(MDP, lambda s, k: s > k, {"k": (3, 0, 6)}, steps=200, **discount).value.mean,
    "solve": lambda **discount: rpgrad.solve(MDP, **discount).value,
    "gap": lambda **discount: rpgrad.gap(MDP, POLICY, **discount).value,
    "Bounds": lambda **discount: rpgrad.Bounds(1, 1, 1, **discount).lipschitz,
    "Bounds.of_table": lambda **discount: rpgrad.Bounds.of_table(MDP, **discount).lipschitz,
}


def get_parameter_names(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", CALLS)
def test_half_life_is_equivalent_to_its_gamma(name):
    actual, expected = CALLS[name](half_life=3), CALLS[name](gamma=0.5 ** (1 / 3))
    np.testing.assert_array_equal(jax.tree.leaves(actual), jax.tree.leaves(expected))
    with pytest.raises(rpgrad.InputError, match="not both"):
        CALLS[name](gamma=0.9, half_life=3)


def test_resume_accepts_only_the_stored_half_life(tmp_path):
    rpgrad.train(MDP, half_life=3, steps=500, out=tmp_path, score=False)
    assert rpgrad.resume(tmp_path, 2000, MDP, half_life=3).steps >= 2000
    with pytest.raises(rpgrad.InputError, match="gamma"):
        rpgrad.resume(tmp_path, 4000, MDP, half_life=4)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_signature_lists_every_keyword(name):
    parameters = inspect.signature(getattr(rpgrad, name)).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert ("half_life" in parameters) == ("gamma" in parameters) or name == "td_errors"


def test_typed_keywords_match_the_settings():
    setting_names = {field.name for field in fields(rpgrad.Settings)}
    assert get_parameter_names(rpgrad.train) - {"env", "out", "callback", "half_life"} == setting_names
    assert get_parameter_names(rpgrad.evaluate) >= {field.name for field in fields(rpgrad.Options)}


def test_type_checker_rejects_unknown_keywords_and_wrong_types(tmp_path):
    lines = [
        "import gymnasium, optax, rpgrad",
        "run = rpgrad.train('CartPole-v1', half_life=9, hidden=[8], update=optax.adam(0.1), workers=2)",
        "rpgrad.evaluate(lambda: gymnasium.make('CartPole-v1'), run.policy, measures=['cost'])",
        "rpgrad.train('CartPole-v1', gama=0.9)",
        "rpgrad.evaluate('CartPole-v1', run.policy, worker=2)",
        "rpgrad.train('CartPole-v1', estimator='all_steps')",
        "rpgrad.evaluate(3, run.policy)",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "ty", "check", "--python", sys.executable, "--output-format", "concise"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert {int(line.split(":")[1]) for line in output.splitlines() if line.startswith("script.py")} == {4, 5, 6, 7}


def test_version_matches_the_package_metadata():
    assert rpgrad.__version__ == metadata.version("rpgrad")
