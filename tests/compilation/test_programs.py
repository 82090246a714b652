"""The JAX options under which programs are traced."""

import re

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpgrad
from rpgrad.compilation import programs


def test_every_matrix_product_is_lowered_with_the_highest_precision(monkeypatch):
    texts, load_or_compile = [], programs.load_or_compile

    def record_text(lower, *arguments):
        texts.append(lower().as_text())
        return load_or_compile(lower, *arguments)

    monkeypatch.setattr(programs, "load_or_compile", record_text)
    matrix, space = 0.5 * np.eye(5, dtype=np.float32), gym.spaces.Box(-1, 1, (5,))
    step = lambda state, action, key: (matrix @ state + action, -state @ state, False)
    with jax.default_matmul_precision("bfloat16"):
        rpgrad.train(rpgrad.compiled_env(lambda key: jnp.ones(5), step, space, space), 0.5, 1000, hidden=[7])
    products = re.findall(r"stablehlo.dot_general.*", "\n".join(texts))
    assert any("tensor<5x5xf32>" in product for product in products)  # the env's
    assert any("tensor<5x7xf32>" in product for product in products)  # the policy's
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("env", ["CartPole-v1", "rpgrad/CartPole"])
def test_debugging_options_change_no_result(env):
    train = lambda width: rpgrad.train(env, 0.5, 500, hidden=[width])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        run = train(3)
        action = run.policy.act(np.zeros(4))
    expected = train(3)
    assert (run.value, action) == (expected.value, expected.policy.act(np.zeros(4)))


def test_program_is_compiled_again_when_x64_is_enabled():
    add_one = lambda _, value: (value.astype(float) + 1) - value
    value = np.array(1e9, np.float32)
    assert programs.run_program(add_one, None, value) == 0
    with jax.enable_x64(True):
        assert programs.run_program(add_one, None, value) == 1
