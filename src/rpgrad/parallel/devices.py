"""Run one program on several JAX devices, each with its own shard of the arguments."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from rpgrad.errors import InputError

_AXIS_NAME = "devices"


def replicate_arrays(device_count: int, arrays: list[jax.Array]) -> list[jax.Array]:
    """Copy `arrays` to each of the first `device_count` devices, so that later calls need not transfer them."""
    if device_count == 1:
        return arrays
    return jax.device_put(arrays, NamedSharding(_get_mesh(device_count), PartitionSpec()))


def run_sharded(
    device_count: int, function: Callable[[PyTree, PyTree], PyTree], replicated: PyTree, sharded: PyTree
) -> PyTree:
    """Call `function(replicated, shard)` on each device. `sharded` is split, and the results are joined, on axis 0."""
    if device_count == 1:
        return function(replicated, sharded)
    first_axis = PartitionSpec(_AXIS_NAME)
    sharded_function = jax.shard_map(
        function,
        mesh=_get_mesh(device_count),
        in_specs=(PartitionSpec(), first_axis),
        out_specs=first_axis,
        check_vma=False,  # the devices never communicate, so their loops may have different iteration counts
    )
    return sharded_function(replicated, sharded)


@functools.cache
def _get_mesh(device_count: int) -> Mesh:
    if device_count > len(devices := jax.local_devices()):
        raise InputError(
            f"devices={device_count}, but JAX has {len(devices)} ({devices[0].platform}). To use CPU cores as devices, "
            f"set the environment variable JAX_NUM_CPU_DEVICES={device_count}."
        )
    return Mesh(np.array(devices[:device_count]), (_AXIS_NAME,))
