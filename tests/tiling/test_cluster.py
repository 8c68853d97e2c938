"""Tiles on a real Dask scheduler and workers, all on loopback."""

import json
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from shapes import TORUS

import pointup
from pointup import PointupError, jobs
from pointup.cli.app import main
from pointup.tiling import executors, partition, storage

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "MAX_IN_MEMORY_INPUT_POINTS", 100)
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 300)
    points = TORUS.sample_random(3000, np.random.default_rng(0))
    pointup.write("in.laz", pointup.PointCloud(points, {"label": (points[:, 0] > 0).astype(np.uint8)}))
    return tmp_path


@pytest.fixture
def cluster(tmp_path_factory):
    """Start a scheduler, to which tests add workers. Their directory differs from the client's."""
    distributed = pytest.importorskip("distributed")
    cluster_directory, processes = tmp_path_factory.mktemp("cluster"), []

    def start_process(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        processes.append(subprocess.Popen(command, cwd=cluster_directory, stderr=subprocess.DEVNULL))
        return processes[-1]

    def add_worker(name):
        return start_process("worker", address, "--name", name, "--nthreads", "1", "--no-nanny")

    try:
        scheduler, scheduler_file = (
            start_process("scheduler", "--port", "0", "--scheduler-file", "scheduler.json"),
            cluster_directory / "scheduler.json",
        )
        while not (scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.1)
        address = json.loads(scheduler_file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            yield SimpleNamespace(address=address, client=client, scheduler=scheduler, add_worker=add_worker)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_output_matches_local_output_after_a_worker_is_killed(directory, cluster, monkeypatch):
    pointup.upsample_file("in.laz", "local.laz")
    # From here on, only a worker can decode a chunk, upsample a tile or encode a chunk.
    for name in (
        "laspy.LasReader.read_points",
        "pointup.tiling.tasks.generate_chunks",
        "lazrs.compress_points",
    ):
        monkeypatch.delattr(name)
    processes = {name: cluster.add_worker(name) for name in ("one", "two")}
    cluster.client.wait_for_workers(2, 120)
    names = {address: info["name"] for address, info in cluster.client.scheduler_info()["workers"].items()}
    kill_fractions = []

    def kill_busy_worker(fraction):
        busy_addresses = [address for address, keys in cluster.client.processing().items() if keys]
        if fraction and busy_addresses and not kill_fractions:
            processes[names[busy_addresses[0]]].kill()
            kill_fractions.append(fraction)

    pointup.upsample_file(
        "in.laz", "cluster.laz", method="surface", scheduler=cluster.address, progress=kill_busy_worker
    )
    assert kill_fractions[0] < 1
    assert (directory / "cluster.laz").read_bytes() == (directory / "local.laz").read_bytes()
    assert sorted(path.name for path in directory.iterdir()) == ["cluster.laz", "in.laz", "local.laz"]


def test_cluster_failures_report_their_cause(directory, cluster, monkeypatch, capsys):
    command = ["upsample", "in.laz", "out.laz", "--scheduler", cluster.address]
    with monkeypatch.context() as patch:
        patch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 0.2)
        assert main(command) == 1
        assert "has no workers" in capsys.readouterr().err

    cluster.add_worker("one")
    with monkeypatch.context() as patch:
        patch.setattr("pointup.tiling.fingerprints.__version__", "another")
        assert main(command) == 1
        assert "another version" in capsys.readouterr().err

    with monkeypatch.context() as patch:  # the workers receive a directory that does not exist
        patch.setattr("pointup.tiling.pipeline.TileStore", MisplacedTileStore)
        assert main(command) == 1
        assert "every worker must see" in capsys.readouterr().err

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "MAX_IN_MEMORY_INPUT_POINTS", 10_000)
        assert main(["upsample", "in.laz", "small.laz", "--scheduler", cluster.address]) == 0
        assert "processed on this machine" in capsys.readouterr().out

    with pytest.raises(PointupError, match="lost the connection to the scheduler"):
        pointup.upsample_file(
            "in.laz",
            "out.laz",
            scheduler=cluster.address,
            progress=lambda fraction: fraction and cluster.scheduler.kill(),
        )
    assert "earlier run" in pointup.upsample_file("in.laz", "out.laz").notes[-1]


class MisplacedTileStore(storage.TileStore):
    """A store that is deserialized with a nonexistent directory."""

    def __reduce__(self):
        return storage.TileStore, (self.directory / "absent", self.schema)


def test_unreachable_scheduler_prints_one_error_line(directory, monkeypatch, capsys):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))  # and never listens
        address = f"tcp://127.0.0.1:{unconnected_socket.getsockname()[1]}"
        assert main(["upsample", "in.laz", "out.laz", "--scheduler", address]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{address}: cannot connect to a Dask scheduler" in line
    assert [path.name for path in directory.iterdir()] == ["in.laz"]


def test_missing_cluster_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["upsample", "in.laz", "out.laz", "--scheduler", "unused"]) == 1
    assert "[cluster]" in capsys.readouterr().err
