"""A program without user code is loaded without tracing, and never after anything that determines it has changed."""

import functools

import jax
import numpy as np
import pytest

import rpgrad
from rpgrad.compilation import programs, source_key
from rpgrad.compilation.source_key import compute_source_key
from rpgrad.compilation.templates import Template
from rpgrad.envs.pendulum import Pendulum
from rpgrad.policies import network, noise
from rpgrad.sampling import compiled, numpy_actor


class CustomPendulum(Pendulum):
    pass


@functools.cache
def get_constant():
    return 1


def compute_pendulum_key(env=None):
    return compute_source_key(compiled._fill_buffers, Template.split(env or Pendulum())[0], network.Network)


@pytest.mark.parametrize("env", ["CartPole-v1", "rpgrad/Pendulum"])
def test_warm_training_lowers_nothing_and_gives_the_same_policy(env, monkeypatch):
    def train_with_empty_memory_cache():
        monkeypatch.setattr(programs, "_compile_once", functools.cache(programs._compile_once.__wrapped__))
        return rpgrad.train(env, 0.5, 500, score=False).policy.parameters

    expected = train_with_empty_memory_cache()
    monkeypatch.delattr(jax.stages.Traced, "lower")
    np.testing.assert_array_equal(train_with_empty_memory_cache(), expected)


def test_patched_constant_does_not_load_the_stored_program(monkeypatch):
    policy = rpgrad.train("CartPole-v1", 0.5, 500, score=False).policy
    arguments = numpy_actor._generate_noise_buffer, policy.spec, policy.numbers, np.zeros((2, 5), np.uint32)
    monkeypatch.setattr(programs, "_compile_once", programs._compile_once.__wrapped__)
    for length in (3, 4, 3):
        monkeypatch.setattr(numpy_actor, "NOISE_BUFFER_LENGTH", length)
        assert len(programs.run_program(*arguments)) == length


@pytest.mark.parametrize(
    "apply_change",
    [
        lambda patch: patch.setattr(source_key, "_SOURCE_FILE_VERSIONS", source_key._SOURCE_FILE_VERSIONS[1:]),
        lambda patch: patch.setattr(source_key, "_get_library_versions", functools.partial(list, "1")),
        lambda patch: patch.setitem(network.ACTIVATIONS, "tanh", jax.numpy.sin),
        lambda patch: patch.setattr(Pendulum, "observe", Pendulum.reset),
        lambda patch: patch.setattr(Pendulum, "step", lambda *arguments: None),
        lambda patch: patch.setattr(noise._mix_bits, "__code__", (lambda word: word).__code__),
    ],
    ids=["source file", "library version", "table entry", "method", "user's method", "reloaded function"],
)
def test_change_of_the_library_changes_the_key(apply_change):
    original_key = compute_pendulum_key()
    with pytest.MonkeyPatch.context() as patch:
        apply_change(patch)
        assert compute_pendulum_key() != original_key
    assert compute_pendulum_key() == original_key is not None


def test_jax_option_and_static_argument_change_the_key():
    with jax.threefry_partitionable(False):
        keys = {compute_pendulum_key()}
    keys |= {compute_pendulum_key(), compute_pendulum_key(Pendulum(max_torque=3.0))}
    assert len(keys - {None}) == 3


@pytest.mark.parametrize(
    "value", [CustomPendulum(), compute_pendulum_key, get_constant, jax.jit(get_constant), {"key": [lambda: 0]}]
)
def test_user_code_has_no_key(value):
    assert compute_source_key(compiled._fill_buffers, value) is None
