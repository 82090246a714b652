"""Digests of the data files that the user's code and arguments name, and the location of that code."""

import functools
import hashlib
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import unquote

_MAX_DIRECTORY_FILE_COUNT = 10_000
_MAX_DIRECTORY_BYTE_COUNT = 2**30
_TIMESTAMP_RESOLUTION_SECONDS = 2.0  # that of FAT; a newer file can change again without a new timestamp
_MAX_JOINED_DEPTH = 3
_FILE_URL = re.compile(r"(?:file://|(?:sqlite|duckdb)[\w+]*:///)(?P<path>[^?#]+)")
_OWN_DIRECTORIES = (str(Path(__file__).parent.parent) + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_DIRECTORIES = tuple(path + os.sep for path in (*site.getsitepackages(), site.getusersitepackages()))


def is_user_file(filename: str) -> bool:
    """Return whether `filename` is outside rpgrad, the standard library and the installed packages."""
    return not filename.startswith(_OWN_DIRECTORIES) and not is_package_file(filename)


def is_package_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE_DIRECTORIES) and not filename.startswith(_OWN_DIRECTORIES[0])


def get_module_file(module_name: object) -> str:
    """Return the file of a loaded module, a name in angle brackets for a built-in one, and otherwise ""."""
    if module_name == "__main__":  # in a worker, that module is not the script that defined the user's classes
        return ""
    if str(module_name).partition(".")[0] in sys.builtin_module_names:
        return "<frozen built-in>"
    return getattr(sys.modules.get(str(module_name)), "__file__", None) or ""


def find_user_source(module_name: str) -> Path | None:
    """Return the source file of the user's module `module_name`, without importing it or its packages."""
    spec, search_paths = None, None
    for name in module_name.split("."):
        if (spec := PathFinder.find_spec(name, search_paths)) is None:
            return None
        # A namespace package's own list looks up its parent in `sys.modules`.
        search_paths = [str(Path(path, name)) for path in search_paths or sys.path]
    origin = spec.origin if spec else None
    return Path(origin) if origin and origin.endswith(".py") and is_user_file(origin) else None


def is_project_directory(path: Path) -> bool:
    """Return whether `path` holds the user's scripts, as `Path(__file__).parent` does, rather than data."""
    return os.path.isdir(path) and (path == path.parent or any(path.glob("*.py")))  # noqa: PTH112 (it never raises)


def find_joined_directories(base_directory: Path, names: Iterable[str]) -> list[Path]:
    """Return `base_directory` and the existing directories that result from joining some of `names` to it."""
    names = [name for name in names if name.strip("/") not in ("", ".") and "\n" not in name]
    directories = parents = [base_directory]
    for _ in range(_MAX_JOINED_DEPTH):
        parents = [parent / name for parent in parents for name in names if os.path.isdir(parent / name)]  # noqa: PTH112
        directories = [*directories, *parents]
    return list(dict.fromkeys(directories))


def parse_file_url(text: str) -> str | None:
    """Return the path in a URL such as `sqlite:///sales.db`, or None for any other `text`."""
    return unquote(url["path"]) if (url := _FILE_URL.match(text)) else None


def compute_path_digest(path: Path) -> str | None:
    """Return the digest of a file, or of the files under a directory, or None if they are unreadable or too many."""
    try:
        if not path.is_dir():
            return _compute_file_digest(path)
        file_paths: list[Path] = []
        for directory, directory_names, file_names in path.walk():
            directory_names[:] = [name for name in directory_names if not name.startswith((".", "__pycache__"))]
            file_paths += [directory / name for name in file_names if not name.startswith(".")]
            if len(file_paths) > _MAX_DIRECTORY_FILE_COUNT:
                return None
        file_paths = [file for file in file_paths if file.is_file()]
        if sum(file.stat().st_size for file in file_paths) > _MAX_DIRECTORY_BYTE_COUNT:
            return None
        entries = [(str(file.relative_to(path)), _compute_file_digest(file)) for file in file_paths]
        return compute_text_digest(repr(sorted(entries)))
    except OSError:
        return None


def compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


def _compute_file_digest(path: Path) -> str:
    status = path.stat()
    is_recent = time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS
    read_digest = _read_digest.__wrapped__ if is_recent else _read_digest
    return read_digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=_MAX_DIRECTORY_FILE_COUNT)
def _read_digest(path: Path, version: tuple[int, ...]) -> str:  # `version` is part of the cache key
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
