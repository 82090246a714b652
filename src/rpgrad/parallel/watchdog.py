"""Enforce a timeout on the calls to an env in a worker process."""

import faulthandler
import signal
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import FrameType

from rpgrad.errors import RunError

BUILD_TIMEOUT_FACTOR = 10  # the timeout for building or closing an env, as a multiple of the step timeout
_GRACE_SECONDS = 3  # between the alarm and the forced exit
_MAX_TIMEOUT_SECONDS = 1e7  # keeps the timers' arguments within range

is_enabled: bool = False
"""True only in worker processes, because the timers are process-wide and one of them terminates the process."""


class _TimeoutInterrupt(BaseException):
    """Not an `Exception`, so that an env's retry loop does not catch it."""


class Watchdog:
    """SIGALRM interrupts Python code and blocking calls. If native code ignores it, `faulthandler` ends the process."""

    def __init__(self, env_name: str, timeout_seconds: float) -> None:
        self._env_name = env_name
        self._timeout_seconds = min(timeout_seconds, _MAX_TIMEOUT_SECONDS)
        self._next_rearm_time = 0.0

    @contextmanager
    def enforce_timeout(self, timeout_factor: float = 1) -> Generator[None]:
        """Raise `RunError` if `timeout_factor` times the timeout elapses in this context without a `reset_timer`."""
        timeout_seconds = timeout_factor * self._timeout_seconds
        previous_handler = signal.signal(signal.SIGALRM, _raise_timeout_interrupt)
        try:
            self._arm_timers(timeout_seconds)
            yield
        except _TimeoutInterrupt as interrupt:
            raise RunError(
                f"The env {self._env_name} stalled: one call took more than {timeout_seconds:g} s, at "
                f"{interrupt}. If it is only slow, increase step_timeout (--step-timeout)."
            ) from interrupt
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
            signal.signal(signal.SIGALRM, previous_handler)

    def reset_timer(self) -> None:
        if time.monotonic() > self._next_rearm_time:
            self._arm_timers(self._timeout_seconds)

    def wrap_with_build_timeout[T](self, function: Callable[[], T]) -> Callable[[], T]:
        return self.enforce_timeout(BUILD_TIMEOUT_FACTOR)(function)

    def _arm_timers(self, timeout_seconds: float) -> None:
        # Arming costs more than a fast step, so the timers get a margin of 10% and are rearmed once it has elapsed.
        self._next_rearm_time = time.monotonic() + 0.1 * timeout_seconds
        signal.setitimer(signal.ITIMER_REAL, 1.1 * timeout_seconds)
        faulthandler.dump_traceback_later(1.1 * timeout_seconds + _GRACE_SECONDS, exit=True, file=2)


def _raise_timeout_interrupt(signal_number: int, frame: FrameType | None) -> None:
    raise _TimeoutInterrupt(f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "an unknown location")
