"""Access to a directory through its descriptor, which no rename, replacement or `os.chdir` can redirect."""

import errno
import os
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self

import filelock

from rpgrad.parallel.forks import hide_from_forks

PARTIAL_SUFFIX = ".partial"

# Windows has no directory descriptors. There, the open lock file prevents renaming and deleting its directory.
_HAS_DIRECTORY_DESCRIPTORS = os.name == "posix"


class DirectoryHandle:
    """An open directory. Each `name` is that of a file in it."""

    def __init__(self, path: Path, descriptor: int | None) -> None:
        self._descriptor, self._known_paths = descriptor, (path, path.absolute())
        self._prefix = path.absolute() if descriptor is None else Path()
        self._status = os.stat(path if descriptor is None else descriptor)  # noqa: PTH116

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Generator[Self]:
        if not _HAS_DIRECTORY_DESCRIPTORS:
            yield cls(path, None)
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield cls(path, descriptor)
        finally:
            os.close(descriptor)

    def find_path(self) -> Path | None:
        """Return a path that names the directory now, preferably the original one, or None if none is known."""
        for path in (*self._known_paths, Path(f"/proc/self/fd/{self._descriptor}").resolve()):
            with suppress(OSError):
                if os.path.samestat(path.stat(), self._status):
                    return path
        return None

    @contextmanager
    def lock(self, lock_name: str) -> Generator[None]:
        """Hold an exclusive lock, or raise `BlockingIOError`. Whatever exists as `lock_name` is left unmodified."""
        with ExitStack() as stack:
            if self._descriptor is None:
                try:
                    stack.enter_context(filelock.FileLock(self._prefix / lock_name).acquire(blocking=False))
                except filelock.Timeout as error:
                    raise BlockingIOError from error
            else:
                import fcntl

                descriptors = [self._descriptor]
                # NFS shares the locks of files between machines, but not those of directories.
                with suppress(OSError):
                    descriptors.append(self._open_descriptor(lock_name, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK))
                    stack.callback(os.close, descriptors[-1])
                for descriptor in descriptors:
                    stack.enter_context(hide_from_forks(descriptor))
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield

    def list_names(self) -> set[str]:
        return set(os.listdir(self._prefix if self._descriptor is None else self._descriptor))  # noqa: PTH208

    def open_file(self, name: str, mode: Literal["rb", "ab", "xb"], buffering: int = -1) -> BinaryIO:
        """Open `name` as the built-in `open` does, but do not write through a symbolic link."""
        return open(name, mode, buffering, opener=self._open_descriptor)

    def rename_file(self, name: str, new_name: str) -> None:
        """Rename `name`, if it exists, replacing any file `new_name`."""
        with suppress(FileNotFoundError):
            self._replace(name, new_name)

    def delete_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._prefix / name, dir_fd=self._descriptor)

    @contextmanager
    def write_atomically(self, name: str, backup_name: str | None = None) -> Generator[BinaryIO]:
        """Yield a temporary file that is synced and renamed to `name`. An existing `name` becomes `backup_name`."""
        partial_name = name + PARTIAL_SUFFIX
        try:
            self.delete_file(partial_name)
            with self.open_file(partial_name, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if backup_name:
                self.rename_file(name, backup_name)
            self._replace(partial_name, name)
            self.sync()
        finally:
            self.delete_file(partial_name)

    def sync(self) -> None:
        """Make the directory's entries durable. Until then, a power failure can undo a rename."""
        try:
            if self._descriptor is not None:
                os.fsync(self._descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system cannot sync directories
                raise

    def _replace(self, name: str, new_name: str) -> None:
        descriptor = self._descriptor
        os.replace(self._prefix / name, self._prefix / new_name, src_dir_fd=descriptor, dst_dir_fd=descriptor)

    def _open_descriptor(self, name: str, flags: int) -> int:
        if self._descriptor is not None and flags & os.O_CREAT:
            flags |= os.O_NOFOLLOW
        return os.open(self._prefix / name, flags, 0o666, dir_fd=self._descriptor)
