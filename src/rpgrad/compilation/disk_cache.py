"""Compiled executables on disk, keyed by their lowered program. A source key refers to such an entry.

JAX's persistent cache can be enabled only for the whole process, which would change how other threads compile.
"""

import hashlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef
from numpy._core._multiarray_umath import __cpu_features__

MAX_CACHE_BYTES = 512 * 2**20
_MAX_ENTRY_COUNT = 4096  # each write lists the directory
_SUFFIX = ".executable"


def load_or_compile(
    lower: Callable[[], Lowered], source_key: str | None, compiler_options: dict[str, Any], device: jax.Device
) -> Compiled:
    """Return the executable for `lower()` from the cache, or compile it and store it there.

    `lower` is not called if an executable is stored under `source_key`.
    """
    directory = os.environ.get("RPGRAD_CACHE_DIR", platformdirs.user_cache_dir("rpgrad"))
    if not directory or jax.config.values["jax_compilation_cache_dir"]:
        return lower().compile(compiler_options)

    def get_path(key: str) -> Path:
        versions = jax.__version__, jaxlib.__version__, device.client.platform_version
        target = device.device_kind, device.id, __cpu_features__, os.environ.get("XLA_FLAGS"), compiler_options
        return Path(
            directory, hashlib.sha256(repr((key, versions, target)).encode()).hexdigest() + _SUFFIX
        ).expanduser()

    if source_key:
        with suppress(Exception):  # a missing or corrupt entry is replaced
            lowered_key, in_tree, out_tree = _read_entry(get_path(source_key))
            return _load_executable(get_path(lowered_key), in_tree, out_tree, device)
    lowered = lower()
    if not (lowered_key := _compute_lowered_key(lowered)):
        return lowered.compile(compiler_options)
    if source_key:
        _write_entry(get_path(source_key), (lowered_key, lowered.in_tree, lowered.out_tree))
    with suppress(Exception):
        return _load_executable(get_path(lowered_key), lowered.in_tree, lowered.out_tree, device)
    executable = lowered.compile(compiler_options)
    device_ids = [device.id for device in executable.runtime_executable().local_devices()]  # ty: ignore[missing-union-attribute]
    _write_entry(get_path(lowered_key), (serialize_executable.serialize(executable)[0], device_ids))
    return executable


def _compute_lowered_key(lowered: Lowered) -> str | None:
    """Return a digest of the program and its constants, or None if part of that, such as a callback, is opaque."""
    text = lowered.as_text()
    # JAX passes large constants at run time. If a later JAX keeps them elsewhere, such programs are not cached.
    constants = getattr(lowered._lowering, "const_args", ())
    if "_callback" in text or text.count("jax.const = true") > len(constants) == 0:
        return None
    digest = hashlib.sha256(text.encode())
    for constant in constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def _load_executable(path: Path, in_tree: PyTreeDef, out_tree: PyTreeDef, device: jax.Device) -> Compiled:
    payload, device_ids = _read_entry(path)
    devices = [other for other in device.client.local_devices() if other.id in device_ids]
    return serialize_executable.deserialize_and_load(payload, in_tree, out_tree, device.client, devices)


def _read_entry(path: Path) -> Any:
    entry = pickle.loads(zlib.decompress(path.read_bytes()))
    with suppress(OSError):
        path.touch()
    return entry


def _write_entry(path: Path, entry: object) -> None:
    """Write `path` atomically, and delete the least recently used entries that exceed the cache's limits."""
    with suppress(OSError, pickle.PicklingError):  # an entry that cannot be stored only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete_on_close=False) as file:
            file.write(zlib.compress(pickle.dumps(entry), 1))
            file.close()
            Path(file.name).replace(path)
        statuses = {other: other.stat() for other in path.parent.glob(f"*{_SUFFIX}")}
        total_bytes = 0
        for rank, other in enumerate(sorted(statuses, key=lambda other: statuses[other].st_mtime, reverse=True)):
            total_bytes += statuses[other].st_size
            if total_bytes > MAX_CACHE_BYTES or rank >= _MAX_ENTRY_COUNT:
                other.unlink(missing_ok=True)
