import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import rpgrad

TEST_DIRECTORY = Path(__file__).parent


def run_script(name, device_count):
    python_path = os.pathsep.join([str(TEST_DIRECTORY.parent), *sys.path])
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "PYTHONPATH": python_path,
    }
    subprocess.run([sys.executable, TEST_DIRECTORY / name], env=environment, check=True)


def test_sharded_rollouts_match_exact_results():
    run_script("check_sharded_sampling.py", 4)


def test_only_large_batches_leave_the_host_device():
    run_script("check_device_placement.py", 2)


def test_device_count_above_available_is_rejected():
    with pytest.raises(rpgrad.InputError, match=f"JAX has {jax.local_device_count()} .*JAX_NUM_CPU_DEVICES=999"):
        rpgrad.train("rpgrad/Pendulum", devices=999)
