"""A file that is upsampled in tiles matches the same file upsampled in memory."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import laspy
import numpy as np
import pyproj
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial import KDTree
from shapes import SPHERE, compute_distances, compute_nn_distance_cv, compute_nn_distances
from street import make_street, simulate_sweep

import pointup
from pointup import jobs
from pointup.cli.app import main
from pointup.errors import InputError, ReadError, WriteError
from pointup.io import chunks
from pointup.models.registry import WEIGHTS_DIRECTORY
from pointup.tiling import partition, tasks

ORIGIN = np.array([500_000.0, 5_400_000.0, 0.0])


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "MAX_IN_MEMORY_INPUT_POINTS", 100)
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 300)
    monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", 250)
    return tmp_path


@pytest.fixture
def tile_graphs(monkeypatch):
    """Record the neighborhoods and the core indices of each tile that is upsampled."""
    recorded, generate_chunks = [], tasks.generate_chunks

    def record_graph(backend, cloud, axis_scale, neighborhoods, *arguments):
        recorded.append((neighborhoods, np.flatnonzero(neighborhoods.core_mask)))
        return generate_chunks(backend, cloud, axis_scale, neighborhoods, *arguments)

    monkeypatch.setattr(tasks, "generate_chunks", record_graph)
    return recorded


def compute_ground_height(x, y):
    return 300 + 2 * np.sin(x / 9) * np.cos(y / 7)


def sample_terrain(count, seed=0):
    """Sample 4 points per square meter."""
    x, y = np.random.default_rng(seed).uniform(0, np.sqrt(count / 4), (2, count))
    return np.round(np.column_stack([x, y, compute_ground_height(x, y)]), 3) + ORIGIN


def compute_max_interior_error(points):
    """Return the largest height error at least 1 m from the boundary."""
    x, y, z = points[((points[:, :2] > 1) & (points[:, :2] < points[:, :2].max() - 1)).all(axis=1)].T
    return np.abs(z - compute_ground_height(x, y)).max()


def upsample_in_memory(input_path, output_path, **options):
    return pointup.write(output_path, pointup.upsample(pointup.read(input_path), **options))


def list_filenames(directory):
    return sorted(path.name for path in directory.iterdir())


def interrupt_after_two_tiles(**options):
    fractions = []

    def progress(fraction):
        fractions.extend([fraction] if fraction else [])
        if len(fractions) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interruption:
        pointup.upsample_file("in.ply", "out.ply", threads=1, progress=progress, **options)
    return interruption


@pytest.mark.parametrize("options", [{"ratio": 4}, {"spacing": 0.25, "resample": True}])
def test_tiles_have_no_seam_in_density_or_surface(monkeypatch, tile_graphs, options):
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 3200)
    sparse = sample_terrain(12_000)
    pointup.write("in.laz", sparse)
    pointup.upsample_file("in.laz", "out.laz", **options)
    actual, expected = pointup.read("out.laz").points, pointup.upsample(sparse, **options)
    assert len(tile_graphs) == 4
    assert len(actual) == pytest.approx(len(expected), rel=0.005)
    assert compute_max_interior_error(actual - ORIGIN) < 0.02

    core_points = [graph.points[core_indices] for graph, core_indices in tile_graphs]
    tile_indices = np.repeat(np.arange(4), list(map(len, core_points)))
    tree = KDTree(np.concatenate(core_points))
    seam_mask, expected_seam_mask = (
        np.ptp(tile_indices[tree.query(p, 8)[1]], axis=1) > 0 for p in (actual, expected)
    )
    assert seam_mask.sum() == pytest.approx(
        expected_seam_mask.sum(), rel=0.06
    )  # block seams and sampling noise
    assert compute_nn_distances(actual)[seam_mask].mean() == pytest.approx(
        compute_nn_distances(expected)[expected_seam_mask].mean(), rel=0.03
    )
    assert compute_nn_distances(actual)[seam_mask].std() < 1.25 * compute_nn_distances(expected).std()
    assert compute_nn_distance_cv(actual) < 1.05 * compute_nn_distance_cv(expected)


@pytest.mark.parametrize(
    ("options", "count"),
    [({"ratio": 1.002}, 702), ({"ratio": 11.7}, 8202), ({"count": 1234, "resample": True}, 1234)],
)
def test_tiles_produce_the_exact_count_independently_of_threads(directory, options, count):
    pointup.write("in.ply", sample_terrain(701))
    for threads in (1, 7):
        report = pointup.upsample_file("in.ply", f"{threads}.ply", threads=threads, **options)
    assert (report.measured, report.written, len(pointup.read("1.ply"))) == (701, count, count)
    assert (directory / "1.ply").read_bytes() == (directory / "7.ply").read_bytes()
    assert list_filenames(directory) == ["1.ply", "7.ply", "in.ply"]


@pytest.mark.parametrize("filename", ["out.laz", "out.las", "out.ply"])
def test_tiles_preserve_las_attributes_and_header(filename, tile_graphs):
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.offsets, header.scales = ORIGIN, [0.001] * 3
    header.add_crs(pyproj.CRS(32632))
    header.add_extra_dims([laspy.ExtraBytesParams("row", "u2"), laspy.ExtraBytesParams("three", "3i1")])
    header.vlrs.append(laspy.VLR("maker", 7, "settings", b"kept"))
    las = laspy.LasData(header)
    las.xyz = sample_terrain(700)
    east_mask = las.x > ORIGIN[0] + 6
    las.classification, las.row, las.withheld = (
        np.where(east_mask, 6, 2),
        np.where(east_mask, 7, 900),
        np.arange(700) < 5,
    )
    las.red = np.where(np.arange(700) < 600, 200, 40_000)  # the first chunks could pass for 8-bit
    las.write("in.laz")

    *notes, idle_note = pointup.upsample_file("in.laz", filename).notes
    assert idle_note.startswith("5 input points generated nothing")
    assert len(tile_graphs) == 3
    assert tuple(notes) == upsample_in_memory("in.laz", f"in-memory-{filename}")
    actual, expected = pointup.read(filename), pointup.read(f"in-memory-{filename}")
    assert (len(actual), actual.crs, list(actual.attributes)) == (
        2800,
        expected.crs,
        list(expected.attributes),
    )
    assert_array_equal(actual.points[:700], las.xyz)
    for name, values in expected.attributes.items():
        assert_array_equal(actual.attributes[name][:700], values[:700], strict=True)
    assert_array_equal(actual.attributes["synthetic"], np.arange(2800) >= 700)
    assert_array_equal(actual.attributes["row"], np.where(actual.attributes["classification"] == 6, 7, 900))
    assert np.mean((actual.attributes["row"] == 7) == (actual.points[:, 0] > ORIGIN[0] + 6)) > 0.97
    if filename != "out.ply":
        out = laspy.read(filename)
        assert out.vlrs.get_by_id("maker")[0].record_data == b"kept"
        assert out.points.array[:700].tobytes() == las.points.array.tobytes()
        assert_array_equal(out.header.maxs, out.xyz.max(axis=0))


@pytest.mark.parametrize("filename", ["out.laz", "out.ply"])
def test_tiles_preserve_ply_normals_and_count_invalid_rows(directory, filename):
    points = SPHERE.sample_even(700).astype(np.float32)
    intensity = np.where(points[:, 2] > 0, 0.5, 0).astype(np.float32)
    pointup.write("in.ply", pointup.PointCloud(points, {"normal": -points, "intensity": intensity}))
    data = bytearray((directory / "in.ply").read_bytes())
    data[-28:-24] = np.float32(np.nan).tobytes()
    (directory / "in.ply").write_bytes(data)

    report = pointup.upsample_file("in.ply", filename, normals=True)
    assert report.notes[-1] == "dropped 1 of 700 rows with no valid point"
    dense = pointup.read(filename)
    assert len(dense) == 4 * 699
    assert np.einsum("nx,nx->n", dense.attributes["normal"], dense.points).max() < -0.99
    assert_array_equal(dense.attributes["intensity"][:699], intensity[:699], strict=True)


def test_tiles_upsample_degrees_in_meters():
    meters = sample_terrain(700) - ORIGIN
    scale = np.array([1 / 55_800, 1 / 111_412, 1])
    pointup.write("in.laz", pointup.PointCloud(meters * scale + [10, 60, 0], crs=pyproj.CRS(4326).to_wkt()))
    pointup.upsample_file("in.laz", "out.laz")
    assert compute_max_interior_error((pointup.read("out.laz").points - [10, 60, 0]) / scale) < 0.02


def test_tiles_are_bounded_and_have_exact_neighbors_at_any_density(monkeypatch, tile_graphs):
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 2000)
    monkeypatch.setattr("pointup.upsampling.pipeline.generate_points", lambda *arguments: (_ for _ in ()))
    rng = np.random.default_rng(0)
    radius, angle = (
        300 ** rng.random(30_000),
        rng.uniform(0, 2 * np.pi, 30_000),
    )  # as from a terrestrial scanner
    disk = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(30_000)])
    corridor = rng.random((10_000, 3)) * [5000, 4, 0] + [400, 0, 1]
    duplicates = np.repeat([disk[0], [0, 0, 0]], 5000, axis=0)
    pointup.write("in.ply", rng.permutation(np.concatenate([disk, corridor, duplicates, [[1e6, 3, 9]]])))
    pointup.upsample_file("in.ply", "out.ply")

    core_points = np.concatenate([graph.points[core_indices] for graph, core_indices in tile_graphs])
    assert 39_900 < len(core_points) == len(np.unique(core_points, axis=0)) <= 40_000
    assert core_points.max() < 6000
    tree = KDTree(core_points)
    for graph, core_indices in tile_graphs:
        assert len(core_indices) <= 2000
        assert len(graph.points) < 12_000
        exact_mask = np.isclose(
            graph.mean_knn_distance, tree.query(graph.points, range(2, 18))[0].mean(axis=1)
        )
        core_and_neighbors = np.union1d(core_indices, graph.neighbors[core_indices])
        assert exact_mask[core_and_neighbors].all()
        assert exact_mask[graph.neighbors[core_and_neighbors]].mean() > 0.99


def test_halo_size_is_bounded(monkeypatch, tile_graphs):
    monkeypatch.setattr(partition, "MAX_HALO_POINTS", 150)
    pointup.write("in.ply", sample_terrain(700))
    pointup.upsample_file("in.ply", "out.ply")
    assert all(50 < len(graph.points) - len(core_indices) <= 150 for graph, core_indices in tile_graphs)


def test_tiles_keep_outliers_and_duplicates_without_upsampling_them():
    terrain = sample_terrain(600)
    sparse = np.concatenate([[ORIGIN + 1e6], terrain, np.repeat(terrain[:1], 700, axis=0), np.zeros((99, 3))])
    pointup.write("in.ply", sparse)
    report = pointup.upsample_file("in.ply", "out.ply", 2)
    assert (report.method, report.idle_count) == ("surface", 800)
    dense = pointup.read("out.ply").points
    assert len(dense) == 2800
    assert_array_equal(dense[:1400], sparse)
    assert compute_distances(dense[1400:], terrain).max() < 1


def test_upsample_file_tiles_a_small_input_with_a_large_output(monkeypatch, tile_graphs):
    monkeypatch.setattr(jobs, "MAX_IN_MEMORY_OUTPUT_POINTS", 1000)
    monkeypatch.setattr(partition, "MAX_TILE_OUTPUT_POINTS", 1000)
    pointup.write("in.ply", sample_terrain(90))
    pointup.upsample_file("in.ply", "in-memory.ply", 10)
    assert not tile_graphs
    assert pointup.upsample_file("in.ply", "tiled.ply", 20).written == 1800
    assert len(tile_graphs) == 2


@pytest.mark.parametrize(
    ("cloud", "filename", "options", "cause"),
    [
        (lambda: SPHERE.sample_even(400), "out.ply", {"normals": True}, "normals"),
        (lambda: SPHERE.sample_even(400), "out.pcd", {}, "only LAS"),
        (lambda: simulate_sweep(make_street(), beams=4), "out.ply", {}, "sweep"),
    ],
)
def test_upsample_file_falls_back_to_memory(directory, cloud, filename, options, cause):
    pointup.write("in.ply", cloud())
    assert cause in " ".join(pointup.upsample_file("in.ply", filename, **options).notes)
    upsample_in_memory("in.ply", f"in-memory-{filename}", **options)
    assert (directory / filename).read_bytes() == (directory / f"in-memory-{filename}").read_bytes()


def test_upsample_file_rejects_a_job_that_fits_neither_tiles_nor_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e9))
    pointup.write("in.ply", sample_terrain(30_000))
    with pytest.raises(InputError, match=r"GB of memory.*tiles cannot be used.*normals"):
        pointup.upsample_file("in.ply", "out.ply", 1000, normals=True)


def test_killed_run_leaves_no_output_and_resumes(directory, capsys, tile_graphs):
    pointup.write("in.laz", sample_terrain(1000))
    script = """
import os, signal, pointup
from pointup import jobs
from pointup.io import chunks
from pointup.tiling import partition
jobs.MAX_IN_MEMORY_INPUT_POINTS, partition.MAX_TILE_POINTS, chunks.CHUNK_ROW_COUNT = 100, 300, 250
kill = lambda fraction: fraction == 0.5 and os.kill(os.getpid(), signal.SIGKILL)
pointup.upsample_file("in.laz", "out.laz", threads=1, progress=kill)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert list_filenames(directory)[1:] == ["in.laz", "out.laz.pointup-tiles"]  # after a stale lock file
    finished = len(list(directory.glob("*/*/*.summary")))
    assert 2 <= finished < 4

    assert main(["upsample", "in.laz", "out.laz"]) == 0
    assert f"{finished} of 4 tiles were kept" in capsys.readouterr().out
    assert len(tile_graphs) == 4 - finished
    pointup.upsample_file("in.laz", "uninterrupted.laz")
    assert (directory / "out.laz").read_bytes() == (directory / "uninterrupted.laz").read_bytes()
    assert list_filenames(directory) == ["in.laz", "out.laz", "uninterrupted.laz"]


@pytest.mark.parametrize("change", ["nothing", "input", "model", "seed", "ratio"])
def test_resume_requires_the_same_fingerprint(directory, change):
    pointup.write("in.ply", sample_terrain(600))
    shutil.copytree(WEIGHTS_DIRECTORY / "default", "model")
    interrupt_after_two_tiles(model="model")
    if change == "input":  # with the same name, size and date
        before = (directory / "in.ply").stat()
        pointup.write("in.ply", sample_terrain(600, seed=1), overwrite=True)
        os.utime("in.ply", ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "model":
        (directory / "model/model.json").write_text((directory / "model/model.json").read_text() + "\n")
    options = {change: 2} if change in ("seed", "ratio") else {}
    notes = pointup.upsample_file("in.ply", "out.ply", model="model", **options).notes
    assert ("earlier run" in "".join(notes)) == (change == "nothing")
    assert list_filenames(directory) == ["in.ply", "model", "out.ply"]


def test_interrupted_run_starts_no_further_tile(monkeypatch, tile_graphs):
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 100)
    pointup.write("in.ply", sample_terrain(600))
    threads = threading.active_count()
    interruption = interrupt_after_two_tiles()  # whose traceback keeps the run's frames alive
    assert (interruption.type, threading.active_count()) == (KeyboardInterrupt, threads)
    assert len(tile_graphs) < 5


def test_invalid_options_keep_completed_tiles():
    pointup.write("in.ply", sample_terrain(600))
    interrupt_after_two_tiles()
    with pytest.raises(InputError, match="must be above"):
        pointup.upsample_file("in.ply", "out.ply", count=500)
    assert "earlier run" in pointup.upsample_file("in.ply", "out.ply").notes[0]


@pytest.mark.parametrize("failing_filename", ["0.input", "1.result", "out.laz"])
def test_full_disk_prints_one_error_line_and_resumes(directory, monkeypatch, capsys, failing_filename):
    pointup.write("in.laz", sample_terrain(600))
    fsync = os.fsync

    def fail_fsync(descriptor):
        if any(directory.rglob(f".pointup-*/{failing_filename}")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert main(["upsample", "in.laz", "out.laz", "--threads", "1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in line
    assert not (directory / "out.laz").exists()
    monkeypatch.setattr(os, "fsync", fsync)
    report = pointup.upsample_file("in.laz", "out.laz")
    assert (report.written, len(report.notes)) == (2400, failing_filename != "0.input")


@pytest.mark.parametrize(
    ("points", "options", "truncated_bytes", "error", "cause"),
    [
        (sample_terrain(600), {}, 50, ReadError, "truncated"),
        (sample_terrain(600), {"spacing": 1e-4}, 0, InputError, "the limits are"),
        (sample_terrain(600), {"spacing": 1e4, "resample": True}, 0, InputError, "produces 0 points"),
        (sample_terrain(10).repeat(70, axis=0), {}, 0, InputError, "at least 17 distinct"),
        (np.zeros((600, 3)), {}, 0, InputError, "at least 17 distinct"),
    ],
)
def test_invalid_input_leaves_no_files(
    directory, monkeypatch, points, options, truncated_bytes, error, cause
):
    monkeypatch.setattr(jobs, "MAX_SWEEP_POINTS", 0)  # otherwise sweep detection raises the error first
    pointup.write("in.ply", points)
    os.truncate("in.ply", (directory / "in.ply").stat().st_size - truncated_bytes)
    with pytest.raises(error, match=cause):
        pointup.upsample_file("in.ply", "out.ply", **options)
    assert list_filenames(directory) == ["in.ply"]


def test_upsample_file_rejects_the_input_as_output():
    pointup.write("in.ply", sample_terrain(600))
    with pytest.raises(WriteError, match="is the input"):
        pointup.upsample_file("in.ply", "in.ply", overwrite=True)


@pytest.mark.parametrize("resample", [False, True])
def test_tiles_select_classes_and_bounds_as_in_memory(resample):
    points = sample_terrain(900)
    classes = np.where(np.arange(900) % 3, 2, 5).astype(np.uint8)
    points[classes == 5, 2] += 3
    pointup.write("in.laz", pointup.PointCloud(points, {"classification": classes}))
    bounds = (*ORIGIN[:2], ORIGIN[0] + 7, ORIGIN[1] + 99)
    options = {"classes": [2], "bounds": bounds, "resample": resample, "uncertainty": True}
    report = pointup.upsample_file("in.laz", "out.laz", **options)
    actual, expected = pointup.read("out.laz"), pointup.upsample(pointup.read("in.laz"), **options)

    selected_count = np.count_nonzero((classes == 2) & (points[:, 0] <= bounds[2]))
    assert report.written == len(actual) == len(expected) == 900 + 3 * selected_count
    kept_count = 900 - resample * selected_count
    assert_array_equal(actual.points[:kept_count], expected.points[:kept_count])
    assert_array_equal(actual.attributes["uncertainty"] > 0, np.arange(len(actual)) >= kept_count)
    generated = actual[kept_count:]
    assert set(generated.attributes["classification"]) == {2}
    assert generated.points[:, 0].max() < bounds[2] + 1
    assert compute_max_interior_error(generated.points - ORIGIN) < 0.02


def test_tiles_reject_degrees_without_crs_and_accept_the_option():
    meters, scale = sample_terrain(700) - ORIGIN, np.array([1 / 55_800, 1 / 111_412, 1])
    pointup.write("in.ply", meters * scale + [10, 60, 0])
    with pytest.raises(InputError, match="--crs"):
        pointup.upsample_file("in.ply", "out.laz")
    pointup.upsample_file("in.ply", "out.laz", crs="EPSG:4326")
    actual = pointup.read("out.laz")
    assert pyproj.CRS(actual.crs).to_epsg() == 4326
    assert compute_max_interior_error((actual.points - [10, 60, 0]) / scale) < 0.02


def test_second_run_to_the_same_output_is_rejected_and_the_first_completes():
    pointup.write("in.ply", sample_terrain(600))
    errors = []

    def run_again(fraction):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(pointup.upsample_file, "in.ply", "out.ply", seed=1).exception())

    assert pointup.upsample_file("in.ply", "out.ply", progress=run_again).written == 2400
    assert len(errors) > 3
    assert all("another run" in str(error) for error in errors)


def test_tile_threads_share_one_backend(monkeypatch):
    pointup.write("in.ply", sample_terrain(900))
    backends, generate_chunks = set(), tasks.generate_chunks
    monkeypatch.setattr("pointup.tiling.fingerprints.load_backend", None)
    monkeypatch.setattr(
        tasks, "generate_chunks", lambda b, *rest: backends.add(b) or generate_chunks(b, *rest)
    )
    pointup.upsample_file("in.ply", "out.ply", threads=3)
    assert len(backends) == 1
