"""Python's and NumPy's global random generators, from which some envs and rules sample.

They belong to the whole process. While other threads exist, they are therefore seeded and restored only once the
current thread is about to draw from them.
"""

import random
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any, NamedTuple

import numpy as np

_TOOL_IDS = (4, 3)  # the ids that `sys.monitoring` does not reserve
_PYTHON_GENERATOR, _NUMPY_GENERATOR = (module.random.__self__ for module in (random, np.random))
_NUMPY_SETTERS = (np.random.seed, np.random.set_state, np.random.set_bit_generator)  # these are not methods


class _State(NamedTuple):
    python_state: Any
    bit_generator: np.random.BitGenerator
    numpy_state: Any

    @classmethod
    def capture(cls) -> _State:
        return cls(random.getstate(), np.random.get_bit_generator(), np.random.get_state(legacy=False))

    def restore(self) -> None:
        random.setstate(self.python_state)
        np.random.set_bit_generator(self.bit_generator)
        np.random.set_state(self.numpy_state)

    def is_current(self) -> bool:
        current = _State.capture()
        return current.python_state == self.python_state and _is_equal(current.numpy_state, self.numpy_state)


@dataclass
class _Scope:
    """One `preserve_state` context. Until it `is_exclusive`, `set_seed` only records `pending_seed`."""

    saved_state: _State
    is_exclusive: bool
    pending_seed: int | None = None

    def has_state_changed(self) -> bool:
        # A draw by native code raises no event, so a change counts as this thread's unless another one has drawn.
        # The threads are read last, since one of them may draw during the comparison.
        return not self.saved_state.is_current() and (
            self.is_exclusive or _drawing_thread_ids <= {threading.get_ident()}
        )


_scope_stacks: dict[int, list[_Scope]] = {}  # by thread id
_drawing_thread_ids: set[int] = set()  # the threads that were ever seen to draw


def is_global_generator(value: object) -> bool:
    return value is _PYTHON_GENERATOR or value is _NUMPY_GENERATOR


@contextmanager
def preserve_state(is_exclusive: bool = False) -> Generator[Callable[[], bool]]:
    """Undo this thread's use of both generators on exit. Yield a function that returns whether it has used them.

    Pass `is_exclusive` if the body is known to draw from them.
    """
    thread_id = threading.get_ident()
    scopes = _scope_stacks.setdefault(thread_id, [])
    is_exclusive = is_exclusive or threading.active_count() == 1 or (bool(scopes) and scopes[-1].is_exclusive)
    with ExitStack() as exit_stack:
        is_exclusive = is_exclusive or not exit_stack.enter_context(_call_monitor.enable())
        # The state is captured once the monitor is on, so that it sees each later draw of another thread.
        scope = _Scope(_State.capture(), is_exclusive, scopes[-1].pending_seed if scopes else None)
        scopes.append(scope)
        try:
            yield scope.has_state_changed
        finally:
            if scope.has_state_changed():
                scope.is_exclusive = True
                scope.saved_state.restore()
            scopes.pop()
            if not scopes:
                del _scope_stacks[thread_id]


def set_seed(seed: int) -> None:
    """Seed both generators. Call it inside `preserve_state`."""
    if scope := _get_shared_scope():
        scope.pending_seed = seed
        return
    if type(np.random.get_bit_generator()) is not np.random.MT19937:  # the default, which a worker has
        np.random.set_bit_generator(np.random.MT19937(0))
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def seed_temporarily(seed: int) -> Generator[None]:
    """Seed both generators with `seed`, and restore their states on exit."""
    with preserve_state():
        set_seed(seed)
        yield


def draw_from_used_generators(seed: int) -> tuple[float, ...]:
    """Return the next number of each of the two generators that has left the state which `seed` gave it."""
    initial_draws = random.Random(seed).random(), np.random.RandomState(seed).random()
    draws = _PYTHON_GENERATOR.random(), _NUMPY_GENERATOR.random()
    return tuple(draw for draw, initial_draw in zip(draws, initial_draws, strict=True) if draw != initial_draw)


def create_checkpoint() -> Callable[[], None]:
    """Return a function that rewinds the draws that this thread makes from now on."""
    if (scope := _get_shared_scope()) is None:
        return _State.capture().restore
    if scope.pending_seed is not None:
        return partial(set_seed, scope.pending_seed)
    return lambda: scope.saved_state.restore() if scope.is_exclusive else None


def _get_shared_scope() -> _Scope | None:
    """Return the innermost scope of this thread, unless it is exclusive."""
    scopes = _scope_stacks.get(threading.get_ident())
    return scopes[-1] if scopes and not scopes[-1].is_exclusive else None


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    return np.array_equal(first, second)


def _handle_call(code: CodeType, offset: int, function: Any, first_argument: object) -> object:
    """Make this thread's scope exclusive before `function` draws from a global generator."""
    while type(function) is partial:
        function = function.func
    owner = function.__self__ if type(function) in (MethodType, BuiltinMethodType) else first_argument
    if not any(function is setter for setter in _NUMPY_SETTERS):
        if not is_global_generator(owner):
            # A disabled call site has no overhead. One that has called a generator may later call a global one.
            return None if type(owner) in (random.Random, np.random.RandomState) else sys.monitoring.DISABLE
        if getattr(function, "__name__", None) in ("getstate", "get_state"):
            return None
    _drawing_thread_ids.add(threading.get_ident())
    if scope := _get_shared_scope():
        scope.saved_state, scope.is_exclusive = _State.capture(), True
        if scope.pending_seed is not None:
            set_seed(scope.pending_seed)
    return None


class _CallMonitor:
    """Passes the calls of all threads to `_handle_call`, while any thread has enabled it."""

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._tool_id: int | None = None

    @contextmanager
    def enable(self) -> Generator[bool]:
        """Yield whether calls are monitored, which they are not if other tools hold all of `_TOOL_IDS`."""
        monitoring = sys.monitoring
        with self._lock:
            if not self._user_count:
                self._tool_id = next((tool_id for tool_id in _TOOL_IDS if not monitoring.get_tool(tool_id)), None)
                if self._tool_id is not None:
                    monitoring.use_tool_id(self._tool_id, "rpgrad")
                    monitoring.register_callback(self._tool_id, monitoring.events.CALL, _handle_call)
                    monitoring.set_events(self._tool_id, monitoring.events.CALL)
            self._user_count += 1
        try:
            yield self._tool_id is not None
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count and self._tool_id is not None:
                    monitoring.free_tool_id(self._tool_id)


_call_monitor = _CallMonitor()
