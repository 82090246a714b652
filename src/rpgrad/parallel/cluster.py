"""Workers on a Ray cluster. Each is an actor, so that its envs can be counted and closed."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

from rpgrad.errors import InputError, RunError, import_extra
from rpgrad.parallel.forks import hide_from_forks
from rpgrad.parallel.pool import EXIT_TIMEOUT_SECONDS, Pool
from rpgrad.parallel.worker_process import initialize_worker, interrupt_worker

MAX_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 10
_STARTUP_TIMEOUT_SECONDS = 20  # a busy cluster may never schedule some of the actors
_connected_addresses: list[str] = []  # the `address` argument of `connect_to_ray`, while its own connection is open
_open_pools: list[Pool] = []


class _WorkerActor:
    def initialize(self, shared_payload: bytes, start_method: str | None) -> tuple[str, int]:
        """Return the node id and the PID of this process."""
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        pipe_reader, pipe_writer = os.pipe()  # it reaches EOF when this process exits, for any reason
        self._process_stack = ExitStack()
        self._process_stack.enter_context(hide_from_forks(pipe_writer))
        initialize_worker(shared_payload, start_method, pipe_reader)
        return import_extra("ray", "ray").get_runtime_context().get_node_id(), os.getpid()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def exit(self) -> None:
        # Once an actor is exiting, `ray.kill` no longer ends its process, which may wait forever for an env's thread.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, EXIT_TIMEOUT_SECONDS)
        import_extra("ray", "ray").actor.exit_actor()


class ClusterWorker:
    """A `Worker` that reserves `cpu_count` CPUs of the connected cluster."""

    def __init__(self, ray: ModuleType, shared_payload_ref: Any, cpu_count: int) -> None:
        self._ray = ray
        self._actor = ray.remote(num_cpus=cpu_count, scheduling_strategy="SPREAD")(_WorkerActor).remote()
        self._exit_futures: list[Future[Any]] = []
        start_method = multiprocessing.get_start_method(allow_none=True)
        self.startup: Future[Any] = self._actor.initialize.remote(shared_payload_ref, start_method).future()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._actor.call.remote(function, *arguments).future()

    def describe_loss(self, future: Future[Any]) -> str | None:
        if not future.done() or (error := future.exception()) is None:
            return None
        if isinstance(error, self._ray.exceptions.RayTaskError):
            return None
        return f"Ray lost the worker, and tries a job {MAX_RETRIES + 1} times ({type(error).__name__})"

    def interrupt(self) -> None:
        # `ray.cancel` does not interrupt the running method of a synchronous actor.
        node_id, pid = self.startup.result()
        strategy = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(interrupt_worker).remote(pid).future()

    def request_exit(self) -> None:
        self._exit_futures.append(self._actor.exit.remote().future())

    def kill(self, deadline: float) -> None:
        wait(self._exit_futures, max(deadline - time.monotonic(), 0))
        self._ray.kill(self._actor)


@contextmanager
def open_cluster_pool(shared_payload: bytes, worker_count: int, address: str) -> Generator[Pool]:
    """Yield a pool on the cluster at `address`. If `worker_count` is 1, its size is the cluster's CPU count."""
    with connect_to_ray(address, worker_count) as ray:
        size = worker_count if worker_count > 1 else max(int(ray.cluster_resources().get("CPU", 0)), 1)
        # A call from a callback would wait forever for the CPUs that the outer call has reserved and is not using.
        start_worker = partial(ClusterWorker, ray, ray.put(shared_payload), 0 if _open_pools else 1)
        with Pool(size, start_worker, MAX_RETRIES, _STARTUP_TIMEOUT_SECONDS) as pool:
            _open_pools.append(pool)
            try:
                yield pool
            finally:
                _open_pools.remove(pool)


@contextmanager
def restrict_to_loopback() -> Generator[None]:
    """Make the Ray nodes that start in this context listen on loopback and contact no other host.

    Connecting to a cluster also needs this, or Ray would connect a socket to a public DNS server to find this
    machine's address.
    """
    import_extra("ray", "ray")
    # The variables apply to the processes that Ray starts. This process has read them already, so it is patched.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        _override_environment(variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics disabled, this server queries cloud metadata addresses, and no
        # setting prevents that. Tasks do not need it.
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        yield


@contextmanager
def connect_to_ray(address: str, worker_count: int = 1) -> Generator[ModuleType]:
    """Yield the `ray` module, connected to `address`. An existing connection is reused and left open."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        current_address = ray.get_runtime_context().gcs_address
        if address not in (*_connected_addresses, current_address):
            raise InputError(
                f"This process is connected to the Ray cluster at {current_address}, not to {address!r}. "
                f"Pass ray={current_address!r}, or call ray.shutdown() first."
            )
        yield ray
        return
    with ExitStack() as exit_stack:
        exit_stack.enter_context(restrict_to_loopback())
        exit_stack.enter_context(_redirect_ray_output(ray))
        exit_stack.callback(ray.shutdown)
        _initialize_ray(ray, address, worker_count)
        _connected_addresses.append(address)
        exit_stack.callback(_connected_addresses.clear)
        yield ray


def _redirect_ray_output(ray: ModuleType) -> AbstractContextManager[object]:
    """Return a context in which Ray prints to stderr. It reports a lost worker on stdout, which may carry a result."""
    print_logs = ray._private.worker.print_worker_logs
    return mock.patch(
        "ray._private.worker.print_worker_logs",
        lambda data, _file, *arguments: print_logs(data, sys.stderr, *arguments),
    )


def _initialize_ray(ray: ModuleType, address: str, worker_count: int) -> None:
    """Connect to the cluster at `address`, or start one on this machine if `address` is "local"."""
    init_arguments: dict[str, Any] = {}
    variables = {}
    if address == "local":
        cpu_count = worker_count if worker_count > 1 else None
        # Ray would query a cloud metadata address about any TPU that it detected.
        init_arguments = {"include_dashboard": False, "resources": {"TPU": 0}, "num_cpus": cpu_count}
        variables = {"PYTHONPATH": os.pathsep.join(sys.path)}
    previous_handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "local":  # fail fast, since Ray would retry for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        with _override_environment(variables), warnings.catch_warnings():
            # JAX warns about any fork, but Ray calls exec immediately after each one.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
            ray.init(address, logging_level="ERROR", **init_arguments)
    except Exception as error:
        error_type = RunError if address == "local" else InputError
        raise error_type(f"No connection to the Ray cluster {address!r}. {type(error).__name__}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, previous_handler)  # Ray replaces it


@contextmanager
def _override_environment(variables: dict[str, str]) -> Generator[None]:
    """Set `variables`, and on exit restore only those, since Ray and the user's code may set others meanwhile."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
