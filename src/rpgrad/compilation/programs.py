"""Compile a function ahead of time, once for each static argument and shape, and measure the time that takes."""

import functools
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered

from rpgrad.compilation.disk_cache import load_or_compile
from rpgrad.compilation.source_key import compute_source_key

# These reduce the compile time of small programs by a third, and do not change their speed.
_CPU_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 1}


class CompilationStats(threading.local):
    """The number of programs that this thread has compiled or loaded, and the seconds spent on that and on tracing."""

    program_count = 0
    seconds = 0.0

    @contextmanager
    def measure_time(self) -> Generator[None]:
        start_time = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start_time


compilation_stats = CompilationStats()


@functools.cache
def start_backend() -> None:
    """Start JAX with synchronous CPU dispatch, unless it has started already.

    Dispatching a call to another thread costs several times as much as evaluating a policy. JAX reads the option
    only while it creates the CPU client, so restoring it afterwards affects no other thread.
    """
    previous_value = jax.config.values["jax_cpu_enable_async_dispatch"]
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        with compilation_stats.measure_time():
            jax.devices()
    finally:
        jax.config.update("jax_cpu_enable_async_dispatch", previous_value)


@functools.cache
def get_host_device() -> jax.Device:
    """Return the CPU, on which small programs run faster than they could be sent to an accelerator."""
    start_backend()
    is_cpu_enabled = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.local_devices(backend="cpu" if is_cpu_enabled else None)[0]


def find_accelerator() -> jax.Device | None:
    """Return the first GPU, if JAX has one. TPUs lack the float64 that sums over a batch need."""
    start_backend()
    return jax.local_devices()[0] if jax.default_backend() == "gpu" else None


@contextmanager
def configure_tracing(device: jax.Device | None = None) -> Generator[None]:
    """Set the JAX options under which the library traces its own and the user's code, for this thread only."""
    with (
        jax.default_device(device or get_host_device()),
        jax.default_matmul_precision("highest"),  # a GPU's default keeps only three digits, which biases values
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


def infer_shapes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `jax.eval_shape(function, *arguments)`, traced as a compiled program would be."""
    with configure_tracing(), compilation_stats.measure_time():
        return jax.eval_shape(function, *arguments)


def compile_program(
    function: Callable[..., Any],
    static: Hashable,
    *examples: Any,
    device: jax.Device | None = None,
    use_disk_cache: bool = True,
) -> Callable[..., Any]:
    """Return `function(static, *arrays)` as an executable for arrays like `examples`, by default on the CPU."""
    previous_count = compilation_stats.program_count
    signature = tuple((array.shape, array.dtype) for array in examples)
    executable = _compile_once(function, static, signature, device, use_disk_cache, jax.enable_x64.value)
    if jax.config.jax_disable_jit:  # JAX refuses to call an executable under this option
        executable = _enable_jit(executable)
    if compilation_stats.program_count > previous_count:
        with compilation_stats.measure_time():  # the first call finishes loading the executable
            jax.block_until_ready(executable(*examples))
    return executable


def run_program(function: Callable[..., Any], static: Hashable, *arrays: Any, **options: Any) -> Any:
    """Compile and call `function(static, *arrays)`, and return NumPy arrays. `options` are for `compile_program`."""
    return jax.tree.map(np.asarray, compile_program(function, static, *arrays, **options)(*arrays))


def iter_padded_chunks(chunk_size: int, *arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Split equally long `arrays` into chunks of `chunk_size` rows, so that one program serves any length.

    The last chunk is padded with its own last row, which is always valid input.
    """
    for start in range(0, len(arrays[0]), chunk_size):
        chunks = tuple(array[start : start + chunk_size] for array in arrays)
        if len(chunks[0]) < chunk_size:
            chunks = tuple(chunk.take(np.arange(chunk_size), axis=0, mode="clip") for chunk in chunks)
        yield chunks


def _enable_jit(executable: Callable[..., Any]) -> Callable[..., Any]:
    def call_executable(*arrays: Any) -> Any:
        with jax.disable_jit(False):
            return executable(*arrays)

    return call_executable


@functools.lru_cache(maxsize=256)
def _compile_once(
    function: Callable[..., Any],
    static: Hashable,
    signature: tuple[Any, ...],
    device: jax.Device | None,
    use_disk_cache: bool,
    is_x64_enabled: bool,  # it changes the traced program, so it is part of the cache key
) -> Any:
    shapes, device = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in signature], device or get_host_device()
    compilation_stats.program_count += 1
    options = _CPU_COMPILER_OPTIONS if device.platform == "cpu" else {}

    def lower() -> Lowered:
        # With `keep_unused`, the lowered text, which is a key of the disk cache, shows every argument.
        return jax.jit(functools.partial(function, static), keep_unused=True).lower(*shapes)

    with configure_tracing(device), compilation_stats.measure_time():
        if not use_disk_cache:
            return lower().compile(options)
        return load_or_compile(lower, compute_source_key(function, static, signature), options, device)
