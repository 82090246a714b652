"""Atomic file writes: a file is complete or absent, even after a crash of the process or the machine."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rpgrad.runs.storage.directory_handle import DirectoryHandle


@contextmanager
def write_atomically(path: Path) -> Generator[BinaryIO]:
    """Yield a temporary file that is synced and renamed to `path`."""
    with DirectoryHandle.open(path.parent) as directory, directory.write_atomically(path.name) as file:
        yield file
