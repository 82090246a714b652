"""Keep file descriptors from the children that an env forks, which would hold a lock or a pipe open after we exit."""

import os
from collections.abc import Generator
from contextlib import contextmanager

_private_descriptors: set[int] = set()


@contextmanager
def hide_from_forks(descriptor: int) -> Generator[None]:
    """In a child that is forked in this context, make `descriptor` refer to the null device."""
    _private_descriptors.add(descriptor)
    try:
        yield
    finally:
        _private_descriptors.discard(descriptor)


def _replace_private_descriptors() -> None:
    # Closing them would free their numbers, which objects in the child still hold.
    while _private_descriptors:
        null_descriptor = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null_descriptor, _private_descriptors.pop(), inheritable=False)
        os.close(null_descriptor)


if os.name == "posix":
    os.register_at_fork(after_in_child=_replace_private_descriptors)
