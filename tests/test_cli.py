"""The `pointup` command, end to end."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from PIL import Image
from shapes import SPHERE
from street import compute_distance_to_solids, make_street, simulate_sweep

import pointup
from pointup.cli.app import main

IMPORT_MAIN = "import sys; from pointup.cli.app import main"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pointup.write("sphere.ply", SPHERE.sample_even(300))


def read_directory_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_upsample_keeps_las_points_crs_format_and_extra_dimensions(capsys):
    center = np.array([500_000, 5_400_000, 100])
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.offsets, header.scales = center, [0.001] * 3
    header.add_crs(pyproj.CRS(32632))
    header.add_extra_dim(laspy.ExtraBytesParams("tree", "u2"))
    sparse = laspy.LasData(header)
    sparse.xyz = 10 * SPHERE.sample_even(1000) + center
    upper_mask = sparse.z > 100
    sparse.classification, sparse.tree = np.where(upper_mask, 6, 2), np.where(upper_mask, 7, 900)
    sparse.return_number, sparse.number_of_returns = 1 + upper_mask, 1 + 2 * upper_mask
    sparse.red, sparse.gps_time = [40_000] * 1000, np.arange(1000.0)
    sparse.write("sparse.laz")

    assert main(["upsample", "sparse.laz", "dense.laz"]) == 0
    assert capsys.readouterr().out.startswith("dense.laz: 4,000 points from 1,000 in ")
    dense = laspy.read("dense.laz")
    assert (dense.header.point_format.id, dense.header.parse_crs()) == (7, pyproj.CRS(32632))
    np.testing.assert_array_equal(dense.xyz[:1000], sparse.xyz)
    np.testing.assert_array_equal(dense.synthetic, np.arange(4000) >= 1000)
    assert SPHERE.compute_distance((dense.xyz - center) / 10).max() < 0.003
    labels = np.column_stack(
        [dense.classification, dense.tree, dense.return_number, dense.number_of_returns, dense.red]
    )
    assert np.unique(labels, axis=0).tolist() == [[2, 900, 1, 1, 40_000], [6, 7, 2, 3, 40_000]]
    assert np.isin(dense.gps_time, sparse.gps_time).all()


@pytest.mark.parametrize("sensor_source", ["option", "pose"])
def test_upsample_interpolates_between_rings_of_translated_sweep(sensor_source, capsys):
    solids, sensor = make_street(), np.array([700.0, -300, 40])
    sensor_points = simulate_sweep(solids, beams=17)  # 2 degrees apart
    pose = sensor if sensor_source == "pose" else None
    pointup.write(
        "map.pcd", pointup.PointCloud(sensor_points + sensor, {"intensity": sensor_points[:, 2]}, sensor=pose)
    )
    option = ["--sensor", "700,-300,40"] if sensor_source == "option" else []
    assert main(["upsample", "map.pcd", "dense.ply", *option]) == 0
    assert "by the sweep method" in capsys.readouterr().out
    generated = pointup.read("dense.ply").select(slice(len(sensor_points), None))
    points = generated.points - sensor
    elevations = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1)))
    assert np.mean(np.abs(elevations % 2 - 1) < 0.8) > 0.9
    assert np.mean(compute_distance_to_solids(solids, points) > 0.15) < 0.01
    assert np.median(np.abs(generated.attributes["intensity"] - points[:, 2])) < 0.01


def test_upsample_output_is_independent_of_thread_count():
    for name, threads in (("a.ply", "1"), ("b.ply", "2")):
        assert (
            main(["upsample", "sphere.ply", name, "--count", "1234", "--normals", "--threads", threads]) == 0
        )
    assert Path("a.ply").read_bytes() == Path("b.ply").read_bytes()
    assert pointup.read("a.ply").attributes["normal"].shape == (1234, 3)


def test_upsample_directory_keeps_names_and_continues_after_invalid_file(capsys):
    Path("in").mkdir()
    for name in ("a.npy", "c.xyz"):
        pointup.write(Path("in", name), SPHERE.sample_even(100))
    Path("in/b.ply").write_text("not a cloud")
    assert main(["upsample", "in", "out/new", "--ratio", "2.5", "--resample"]) == 1
    assert "b.ply" in capsys.readouterr().err
    assert sorted(path.name for path in Path("out/new").iterdir()) == ["a.npy", "c.xyz"]
    assert np.load("out/new/a.npy").shape == np.loadtxt("out/new/c.xyz").shape == (250, 3)


def test_upsample_reports_dropped_rows_and_fields(capsys):
    points = np.concatenate([SPHERE.sample_even(100), np.full((7, 3), np.nan)])
    np.savez("depth.npz", points=points, label=np.arange(107))
    assert main(["upsample", "depth.npz", "dense.pts"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert all(text in line for text in ("400 points", "7 of 107", "label"))


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("upsample missing.ply new.ply", "no such file"),
        ("upsample short.ply new.ply", "truncated"),
        ("upsample few.xyz new.ply", "at least 17"),
        ("upsample sphere.ply new.ply --ratio 0", "above 1"),
        ("upsample sphere.ply new.ply --ratio four", "--ratio"),
        ("upsample sphere.ply new.ply --ratio 2 --spacing 1", "one of"),
        ("upsample sphere.ply new.ply --sensor 1,2", "three numbers"),
        ("upsample sphere.ply new.ply --classes ground", "--classes expects integers"),
        ("upsample sphere.ply new.ply --classes 2", "classification"),
        ("upsample sphere.ply new.ply --bounds 0,0,1", "four numbers"),
        ("upsample sphere.ply new.ply --bounds 5,5,6,6", "none of the 300 points"),
        ("upsample sphere.ply new.ply --method best", "method"),
        ("upsample sphere.ply new.ply --crs nowhere", "--crs"),
        ("upsample sphere.ply new.ply --adjacent", "directory"),
        ("denoise sphere.ply short.ply", "already exists"),
        ("normals few.xyz new.ply", "at least 17"),
        ("upsample sphere.ply new.ply --model best", "unknown model"),
        ("upsample sphere.ply short.ply", "already exists"),
        ("upsample sphere.ply sphere.ply --overwrite", "is the input"),
        ("upsample sphere.ply nowhere/new.ply", "does not exist"),
        ("upsample sphere.ply new.copc.laz", "COPC"),
        ("upsample . sphere.ply", "is a file"),
        ("upsample sphere.ply", "OUTPUT"),
        ("convert sphere.ply short.ply", "already exists"),
        ("info short.ply", "truncated"),
        ("train nothing --output run", "quick"),
        ("train quick --output .", "not an empty directory"),
        ("train quick --output run --data nowhere", "no such file"),
    ],
)
def test_main_rejects_invalid_input_in_one_line_and_changes_no_file(capsys, command, expected_message):
    Path("short.ply").write_bytes(Path("sphere.ply").read_bytes()[:-100])
    Path("few.xyz").write_text("0 0 0\n1 0 0\n0 1 0\n")
    expected = read_directory_tree()
    assert main(command.split()) != 0
    captured = capsys.readouterr()
    (line,) = [line for line in captured.err.splitlines() if "compiling" not in line]
    assert expected_message in line
    assert not captured.out
    assert read_directory_tree() == expected


def test_upsample_overwrite_replaces_output():
    pointup.write("dense.ply", np.zeros((1, 3)))
    assert main(["upsample", "sphere.ply", "dense.ply", "--overwrite"]) == 0
    assert len(pointup.read("dense.ply")) == 1200


def test_main_escapes_control_characters_in_file_names(capsys):
    main(["info", "a\x1b[2J\nb.ply"])
    assert r"a\x1b[2J\nb.ply" in capsys.readouterr().err


def test_info_summarizes_converted_file(capsys):
    grid = np.mgrid[0:2:5j, 10:12:5j, 3:3:1j].reshape(3, -1).T
    cloud = pointup.PointCloud(grid, {"color": np.ones((25, 3), np.uint8)}, crs=pyproj.CRS(32632).to_wkt())
    pointup.write("grid.npz", cloud)
    assert main(["convert", "grid.npz", "grid.laz"]) == 0
    assert main(["info", "grid.laz"]) == 0
    assert "UTM zone 32N" in capsys.readouterr().out
    main(["info", "grid.laz", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["points"], summary["spacing"], summary["extent"]["y"]) == (25, 0.5, [10, 12])
    assert "color" in summary["attributes"]


def test_demo_writes_clouds_and_image_without_importing_torch():
    script = f"{IMPORT_MAIN}; sys.exit(main(['demo', 'here']) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(pointup.read("here/dense.ply")) == 64 * len(pointup.read("here/sparse.ply"))
    before, after = np.hsplit(np.asarray(Image.open("here/picture.png")).min(axis=2) < 255, 2)
    assert after.sum() > 2 * before.sum() > 0
    assert main(["demo", "here"]) == 1


def test_help_does_not_import_numpy():
    script = f"{IMPORT_MAIN}; main([]); sys.exit('numpy' in sys.modules)"
    assert (
        "upsample"
        in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


def test_main_escapes_characters_that_a_pipe_cannot_encode():
    command = [sys.executable, "-m", "pointup", "convert", "sphere.ply", "Łódź.ply"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert output.decode("cp1252").startswith(r"\u0141ód\u017a.ply: 300 points")


# Each blocks a run at one step, once it has created the file "started".
BLOCKED_STEPS = {
    "python code": "from pointup.io import ply; ply.write = lambda *_: block(time.sleep, 60)",
    "native code": "jobs.run_upsampling = lambda *_: block(hashlib.pbkdf2_hmac, 'sha256', b'', b'', 10**9)",
    "code that holds the GIL": (
        "from pointup.cli.signals import exit_on_signal;"
        "jobs.run_upsampling = exit_on_signal('dense.ply')(lambda *_: block(sum, range(10**12)))"
    ),
    "tile threads": (
        "from pointup.tiling import partition, tasks; jobs.MAX_IN_MEMORY_INPUT_POINTS = 100;"
        "partition.MAX_TILE_POINTS = 100; tasks.build_neighborhoods = lambda *_: block(time.sleep, 60)"
    ),
}


@pytest.mark.parametrize(
    ("step", "signal_number"),
    [
        ("python code", signal.SIGTERM),
        ("native code", signal.SIGINT),
        ("code that holds the GIL", signal.SIGTERM),
        ("tile threads", signal.SIGINT),
    ],
)
def test_main_exits_promptly_on_signal_and_leaves_no_file(step, signal_number):
    script = f"""{IMPORT_MAIN}; import hashlib, signal, time; from pointup import jobs
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
block = lambda function, *arguments: (open("started", "w").close(), function(*arguments))
{BLOCKED_STEPS[step]}
main(["upsample", "sphere.ply", "dense.ply", "--threads", "2", "--model", "fast"])"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        while not Path("started").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(signal_number)
        try:
            assert "Traceback" not in process.communicate(timeout=2)[1]
        finally:
            process.kill()
    assert process.returncode in (-signal_number, 128 + signal_number)
    assert sorted(path.name for path in Path().iterdir()) == ["sphere.ply", "started"]


def test_upsample_of_small_file_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "pointup", "upsample", "sphere.ply", "dense.ply"]
    subprocess.run(command, capture_output=True, check=True)  # compiling imports more
    imports = subprocess.run([*command, "--overwrite"], capture_output=True, check=True, text=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numba" in names
    assert not names & {
        "scipy.spatial",
        "scipy.sparse",
        "scipy.linalg",
        "pydantic",
        "pyproj",
        "trimesh",
        "torch",
    }


def test_program_exits_with_status_of_command():
    assert subprocess.run([sys.executable, "-m", "pointup", "info", "missing.ply"]).returncode == 1
