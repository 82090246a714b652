"""The disk cache never returns the executable of another program, and stays within its size limit."""

import os

import jax
import numpy as np
import pytest

from rpgrad.compilation import disk_cache, programs

VECTOR = np.arange(100, dtype=np.float32)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RPGRAD_CACHE_DIR", str(tmp_path))
    return tmp_path


def run_new_program(function, *arrays):
    """Wrap `function` anew, so that the in-memory cache misses."""
    return programs.run_program(lambda _, *arrays: function(*arrays), None, *arrays)


def test_equal_program_is_loaded_without_compiling(monkeypatch):
    run_new_program(lambda x: x + VECTOR, VECTOR)
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    np.testing.assert_array_equal(run_new_program(lambda x: x + VECTOR, VECTOR), 2 * VECTOR)


def test_programs_that_differ_only_in_a_constant_or_an_unused_argument_are_distinct():
    for factor in (1, 2):
        constant = factor * VECTOR
        np.testing.assert_array_equal(run_new_program(lambda x, c=constant: x + c, VECTOR), VECTOR + constant)
    assert run_new_program(lambda x, y: x + 1, VECTOR, -VECTOR)[5] == 6
    assert run_new_program(lambda x, y: y + 1, VECTOR, -VECTOR)[5] == -4


def test_program_with_a_python_callback_is_not_cached():
    for offset in (1, 2):
        callback = lambda x, offset=offset: x + offset
        assert run_new_program(lambda x, f=callback: jax.pure_callback(f, x, x), VECTOR)[0] == offset


def test_corrupt_entry_is_replaced(cache_directory):
    run_new_program(lambda x: 3 * x, VECTOR)
    (path,) = cache_directory.iterdir()
    path.write_bytes(truncated := path.read_bytes()[:100])
    assert run_new_program(lambda x: 3 * x, VECTOR)[1] == 3
    assert path.read_bytes() != truncated


def test_least_recently_used_entry_is_evicted(cache_directory, monkeypatch):
    run_new_program(lambda x: 2 * x, VECTOR)
    (reused_path,) = cache_directory.iterdir()
    run_new_program(lambda x: 3 * x, VECTOR)
    (unused_path,) = set(cache_directory.iterdir()) - {reused_path}
    os.utime(reused_path, (1, 1))
    os.utime(unused_path, (2, 2))
    run_new_program(lambda x: 2 * x, VECTOR)
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 2.5 * reused_path.stat().st_size)
    run_new_program(lambda x: 4 * x, VECTOR)
    assert reused_path.exists() and not unused_path.exists()


def test_unwritable_cache_does_not_fail_the_call(cache_directory, monkeypatch):
    (cache_directory / "file").touch()
    monkeypatch.setenv("RPGRAD_CACHE_DIR", str(cache_directory / "file" / "cache"))
    assert run_new_program(lambda x: 5 * x, VECTOR)[1] == 5
