"""What depends on the state of a whole process: imports, JAX's options and the locale."""

import os
import subprocess
import sys

from rpgrad.cli.main import COMMANDS


def python(script, **variables):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_needs_no_numerical_library_and_no_greek():
    script = f"""
import contextlib, sys, rpgrad
from rpgrad.cli.main import main
for command in [[], *zip({list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print("\\u03b3", sorted({{"jax", "numpy", "gymnasium", "scipy"}} & set(sys.modules)))
"""
    printed = python(script, PYTHONIOENCODING="ascii")
    assert printed.count("usage: rpgrad") == 1 + len(COMMANDS)
    assert printed.endswith("\\u03b3 []\n")


def test_both_samplers_train_with_x64_on():
    script = """
import jax, rpgrad
for env in "rpgrad/CartPole", "CartPole-v1":
    print(rpgrad.train(env, 0.9, 15_000, policy="linear").episode_return.mean)
assert jax.numpy.zeros(1).dtype == "float64"
"""
    compiled, host = map(float, python(script, JAX_ENABLE_X64="1").split())
    assert min(compiled, host) > 60  # pushing at random lasts 22 steps


def test_export_imports_no_sampler_and_leaves_garbage_collection_as_it_was():
    script = """
import gc, sys, rpgrad
rpgrad.export
import rpgrad.runs.export.model
print(gc.isenabled(), gc.get_freeze_count(), sorted({"rpgrad.sampling", "scipy", "optax"} & set(sys.modules)))
"""
    assert python(script) == "True 0 []\n"
