"""Sampling and sweeps on Ray clusters that use only the loopback interface."""

import os
import signal
import socket
import tempfile
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
from faulty_envs import Drift, ResourceOwner, is_alive, list_open_envs, list_worker_pids, wait_until

import rpgrad
from rpgrad.parallel import watchdog
from rpgrad.parallel.cluster import connect_to_ray, restrict_to_loopback
from rpgrad.runs.sweep import jobs

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings(r"ignore:os.fork\(\) was called")


@pytest.fixture(scope="module", autouse=True)
def isolate_home_directory():
    """Redirect Ray's token, logs and sockets to a directory whose path is short enough for a Unix socket."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home_directory,
    ):
        patch.setenv("HOME", home_directory)
        patch.setenv("RAY_TMPDIR", home_directory)
        yield


@pytest.fixture(scope="module", autouse=True)
def forbid_address_lookup():
    """Fail if Ray tries to find this machine's address, which it does by connecting to a public DNS server."""
    target = "ray._private.services.node_ip_address_from_perspective"
    with mock.patch(target, side_effect=AssertionError) as address_lookup:
        yield
    address_lookup.assert_not_called()


@pytest.fixture
def unreachable_address():
    """A loopback address whose port this process has bound, but does not listen on."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, tmp_path_factory):
        """The address of a cluster whose nodes have their own working directory and cannot import the test modules."""
        from ray.cluster_utils import Cluster

        with restrict_to_loopback(), pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("nodes"))
            patch.delenv("PYTHONPATH", raising=False)
            cluster = Cluster(shutdown_at_exit=False)
            try:
                cluster.add_node(include_dashboard=False, no_monitor=True, resources={"TPU": 0})
                cluster.add_node(resources={"TPU": 0})
                patch.undo()
                with connect_to_ray(cluster.address):
                    yield cluster.address
            finally:
                cluster.shutdown()

    def test_killed_worker_does_not_change_results(self, address, pid_directory, capsys):
        env_args = {"fault": "is_killed_once", "pid_directory": pid_directory, "pause": 0.0005}
        distributed = rpgrad.train(Drift, gamma=0.9, steps=2000, ray=address, env_args=env_args)
        single_process = rpgrad.train(Drift, gamma=0.9, steps=2000)
        assert pid_directory.with_name("killed").exists()
        assert len(list_worker_pids(pid_directory)) >= 3  # one on each node, and the killed worker's replacement
        assert not capsys.readouterr().out
        assert np.array_equal(single_process.policy.parameters, distributed.policy.parameters)
        assert (single_process.value, single_process.steps) == (distributed.value, distributed.steps)

    def test_registered_env_that_owns_resources_is_closed(self, address, pid_directory, monkeypatch, capsys):
        def act(position):
            assert not watchdog.is_enabled or os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
            return -position.clip(-1, 1)

        env_spec = gym.envs.registration.EnvSpec(
            "Owner-v0", f"faulty_envs:{ResourceOwner.__name__}", kwargs={"pid_directory": pid_directory}
        )
        monkeypatch.setitem(gym.registry, env_spec.id, env_spec)
        rpgrad.evaluate(lambda: gym.make("Owner-v0", disable_env_checker=True), act, gamma=0.5, ray=address)
        assert not list_open_envs(pid_directory)
        assert len(worker_pids := list_worker_pids(pid_directory) - {os.getpid()}) >= 2
        assert wait_until(lambda: not any(map(is_alive, worker_pids)))
        assert not capsys.readouterr().out

    def test_sweep_without_shared_disk_matches_local_sweep(self, address, tmp_path, monkeypatch):
        table_path = tmp_path / "table.csv"
        grid = {"seed": [0, 1], "estimator": ["all-steps", "misspelt"]}
        rows = ("idstatefrom,idaction,idstateto,probability,reward", "0,0,0,1,1", "0,1,1,1,0", "1,0,0,1,5")
        table_path.write_text("\n".join(rows))
        local = rpgrad.sweep(env=table_path, gamma=0.9, steps=4000, grid=grid, out=tmp_path / "local")
        rpgrad.sweep(env=table_path, gamma=0.9, steps=2000, grid=grid, out=tmp_path / "remote")

        def create_job_without_shared_disk(source, identity, keywords, run_directory, *arguments):
            table_path.unlink(missing_ok=True)
            return jobs.TrainingJob(source, identity, keywords, table_path / "unreachable", *arguments)

        monkeypatch.setattr("rpgrad.runs.sweep.runner.TrainingJob", create_job_without_shared_disk)
        remote = rpgrad.sweep(env=table_path, gamma=0.9, steps=4000, grid=grid, out=tmp_path / "remote", ray=address)
        assert [str(failure.error) for failure in remote.failed] == [str(failure.error) for failure in local.failed]
        assert [run.value for run in remote.runs] == [run.value for run in local.runs]
        assert remote.rankings[0].winner.value == local.rankings[0].winner.value
        assert len(remote.runs) == len(remote.failed) == 2
        assert rpgrad.load(remote.runs[0].folder).steps >= 4000


def test_unreachable_address_is_rejected(unreachable_address):
    with pytest.raises(rpgrad.InputError, match=r"No connection to the Ray cluster.*refused"):
        rpgrad.train(Drift, ray=unreachable_address)


def test_local_cluster_uses_only_loopback_and_shuts_down(monkeypatch, unreachable_address):
    monkeypatch.setenv("RAY_ADDRESS", unreachable_address)  # it must not be used
    initial_handler = signal.getsignal(signal.SIGTERM)
    initial_children = set(psutil.Process().children(recursive=True))
    snapshots = []

    def inspect_processes(run):
        for process in set(psutil.Process().children(recursive=True)) - initial_children:
            snapshots.append((process, process.cmdline(), process.net_connections()))
        assert signal.getsignal(signal.SIGTERM) == initial_handler
        with pytest.raises(rpgrad.InputError, match="is connected to the Ray cluster at 127"):
            rpgrad.evaluate(Drift, run.policy, ray=unreachable_address)
        return True

    rpgrad.train(Drift, gamma=0.9, ray="local", workers=2, callback=inspect_processes, score=False)
    assert not ray.is_initialized()
    connections = [connection for _, _, process_connections in snapshots for connection in process_connections]
    hosts = {endpoint.ip for connection in connections for endpoint in (connection.laddr, connection.raddr) if endpoint}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any(argument.endswith("dashboard.py") for _, command, _ in snapshots for argument in command)
    assert not psutil.wait_procs([process for process, _, _ in snapshots], timeout=60)[1]
