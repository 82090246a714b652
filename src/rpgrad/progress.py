"""The progress of a long call, in a terminal or a notebook."""

import multiprocessing
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

DELAY_SECONDS = 2.0  # a shorter call shows nothing

_advance_current_bar: ContextVar[Callable[[int], None] | None] = ContextVar("advance_current_bar", default=None)


@contextmanager
def show_progress(description: str, unit: str = "step") -> Generator[None]:
    """Show the sum of this thread's `advance_progress` calls, once the body has run for `DELAY_SECONDS`."""
    display_time, pending_count = time.monotonic() + DELAY_SECONDS, 0
    bar: Any = None

    def advance_bar(count: int) -> None:
        nonlocal bar, pending_count
        if bar is not None:
            bar.update(count)
            return
        pending_count += count
        if time.monotonic() >= display_time:
            from tqdm.auto import tqdm  # slow to import

            # With `disable=None`, tqdm shows nothing outside a terminal or a notebook.
            options = {"unit": unit, "unit_scale": True, "miniters": 1, "leave": False, "disable": None}
            bar = exit_stack.enter_context(tqdm(desc=description, initial=pending_count, **options))

    # The workers of a sweep share one terminal.
    with ExitStack() as exit_stack, _advance_current_bar.set(None if multiprocessing.parent_process() else advance_bar):
        yield


def advance_progress(count: int = 1) -> None:
    """Add `count` to the innermost `show_progress`, if there is one."""
    if advance_bar := _advance_current_bar.get():
        advance_bar(count)
