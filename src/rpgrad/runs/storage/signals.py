"""Convert SIGINT and SIGTERM to exceptions, so that a run can be saved before the process exits."""

import signal
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from types import FrameType

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextmanager
def handle_interrupts() -> Generator[Callable[[], None]]:
    """Raise `KeyboardInterrupt` on SIGINT and `SystemExit` on SIGTERM, unless the caller has installed a handler.

    Yield a function that raises the exception again, since a finaliser or an env may have suppressed it.
    """
    received_signals: list[int] = []

    def raise_if_interrupted() -> None:
        if received_signals:
            raise KeyboardInterrupt if received_signals[0] == signal.SIGINT else SystemExit(128 + received_signals[0])

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        raise_if_interrupted()

    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for signal_number, default_handler in _DEFAULT_HANDLERS.items():
            if is_main_thread and signal.getsignal(signal_number) == default_handler:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        try:
            yield raise_if_interrupted
        except Exception:
            raise_if_interrupted()  # the exception may come from a worker that the same signal killed
            raise
