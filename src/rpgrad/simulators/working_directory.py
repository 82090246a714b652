"""The working directory, which an env may change and then rely on."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym

_ATTRIBUTE_NAME = "_rpgrad_working_directory"


def get_working_directory() -> Path | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


@contextmanager
def preserve_directory(directory: Path | None = None) -> Generator[None]:
    """Change to `directory` if it is given. On exit, change back to the current working directory."""
    original_directory = get_working_directory()
    try:
        if directory is not None:
            os.chdir(directory)
        yield
    finally:
        if original_directory is not None and get_working_directory() != original_directory:
            os.chdir(original_directory)


@contextmanager
def enter_env_directory(env: gym.Env) -> Generator[None]:
    """Run the body in the directory in which `env` last left the process, and then return to the caller's."""
    with preserve_directory(get_env_directory(env)):
        initial_directory = get_working_directory()
        try:
            yield
        finally:
            record_env_directory(env, initial_directory)


def get_env_directory(env: gym.Env) -> Path | None:
    directory = vars(env.unwrapped).get(_ATTRIBUTE_NAME)
    return directory if directory and directory.is_dir() else None


def record_env_directory(env: gym.Env, initial_directory: Path | None) -> None:
    """Record the working directory as that of `env`, if it differs from `initial_directory`."""
    if (directory := get_working_directory()) != initial_directory:
        vars(env.unwrapped)[_ATTRIBUTE_NAME] = directory
