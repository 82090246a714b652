"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpgrad.training.run import Run

_TERMINAL_REFRESH_SECONDS = 0.1
_LOG_FILE_REFRESH_SECONDS = 10.0  # a log file keeps every refresh


@contextmanager
def open_progress_bar(**tqdm_options: Any) -> Generator[Callable[..., None]]:
    """Yield `update_progress(completed_count, total_count, postfix="")`.

    The first call creates the bar, so that none is printed before an input error.
    """
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    bar: tqdm | None = None

    def update_progress(completed_count: int, total_count: int, postfix: str = "") -> None:
        nonlocal bar
        if bar is None:
            interval = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_FILE_REFRESH_SECONDS
            bar = tqdm(total=total_count, initial=completed_count, mininterval=interval, **tqdm_options)
            stack.enter_context(bar)
            stack.enter_context(logging_redirect_tqdm())
        bar.set_postfix_str(postfix, refresh=False)
        bar.update(completed_count - bar.n)

    with ExitStack() as stack:
        yield update_progress


@contextmanager
def open_training_progress_bar() -> Generator[Callable[[Run], None]]:
    """Yield a `callback` for `train` and `resume` that shows the step count and the latest value estimate."""

    def report_progress(run: Run) -> None:
        step_budget, value = run.settings.steps, run.history[-1].get("value")
        update_progress(min(run.steps, step_budget), step_budget, "" if value is None else f"value {value:.4g}")

    with open_progress_bar(unit="step", unit_scale=True) as update_progress:
        yield report_progress
