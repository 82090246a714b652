"""Timeouts on the calls to a Gymnasium env, for a worker process."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any, override

import gymnasium as gym

from rpgrad.parallel.watchdog import Watchdog
from rpgrad.simulators.instances import EnvSupervisor


class TimeoutSupervisor(EnvSupervisor):
    """Subjects each reset and step to the timeout of `watchdog`, and each build and close to its build timeout."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._step_timeout: ExitStack | None = None

    @override
    @contextmanager
    def supervise_steps(self) -> Generator[None]:
        with ExitStack() as self._step_timeout:
            try:
                self._step_timeout.enter_context(self._watchdog.enforce_timeout())
                yield
            finally:
                self._step_timeout = None

    @override
    def wrap_env(self, env: gym.Env) -> gym.Env:
        return _TimerResettingWrapper(env, self._watchdog.reset_timer)

    @override
    def run_slow_call[T](self, function: Callable[[], T]) -> T:
        # The two timeouts share the process's timers, so they cannot be nested.
        if self._step_timeout is not None:
            self._step_timeout.close()
        result = self._watchdog.wrap_with_build_timeout(function)()
        if self._step_timeout is not None:
            self._step_timeout.enter_context(self._watchdog.enforce_timeout())
        return result


class _TimerResettingWrapper(gym.Wrapper):
    def __init__(self, env: gym.Env, reset_timer: Callable[[], None]) -> None:
        super().__init__(env)
        self._reset_timer = reset_timer

    def reset(self, **keywords: Any) -> Any:
        self._reset_timer()
        result = self.env.reset(**keywords)
        self._reset_timer()
        return result

    def step(self, action: Any) -> Any:
        self._reset_timer()
        result = self.env.step(action)
        self._reset_timer()
        return result
