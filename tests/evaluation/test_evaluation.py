"""Metrics match values computed by hand, and benchmarks are reproducible."""

import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import cdist
from shapes import CUBE, SPHERE, compute_nn_distance_cv

import pointup
from pointup.cli.app import main
from pointup.ops.mesh import Mesh

X_AXIS = np.array([1.0, 0, 0])


def test_evaluate_distinguishes_hausdorff_distance_from_squared_sum():
    actual = pointup.evaluate(np.outer([0, 1], X_AXIS), np.outer([0, 3], X_AXIS))
    assert actual == {"hausdorff": 2, "hd": 5, "cd": 2.5, "uneven": 0}


def test_evaluate_normalizes_by_protocol():
    truth = np.outer([0, 4], X_AXIS)
    expected = {"frame": 2, "pu-gcn": 0, "unit-cube": 2 / 16}
    actual = {name: pointup.evaluate(truth + X_AXIS, truth, protocol=name)["cd"] for name in expected}
    assert actual == expected
    with pytest.raises(pointup.PointupError, match="frame, pu-gcn, unit-cube"):
        pointup.evaluate(truth, truth, protocol="unknown")
    with pytest.raises(pointup.PointupError, match="two distinct"):
        pointup.evaluate(truth[:1], truth)


def test_evaluate_command_measures_distance_to_faces(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trimesh.creation.box([2, 2, 2]).export("cube.off")
    points = np.random.default_rng(0).normal(size=(200, 3))
    np.save("points.npy", points)
    assert main(["evaluate", "points.npy", "--truth", "points.npy", "--mesh", "cube.off", "--json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert actual["p2f"] == pytest.approx(CUBE.compute_distance(points).mean())
    assert actual["p2f_std"] == pytest.approx(CUBE.compute_distance(points).std())
    assert actual["uneven"] == pytest.approx(compute_nn_distance_cv(points))


def test_mesh_poisson_disk_sample_is_exact_even_and_reproducible():
    box = trimesh.creation.box([2, 2, 2])
    first, second = (
        Mesh(box.vertices, box.faces).sample_poisson_disk(8192, np.random.default_rng(3)) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 8192
    assert CUBE.compute_distance(first).max() < 1e-12
    assert compute_nn_distance_cv(first) < 0.1


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("predicted", "truth", "meshes"):
        (tmp_path / name).mkdir()
    for name, scale in [("small", 1), ("large", 2)]:
        pointup.write(f"predicted/{name}.xyz", CUBE.sample_even(300) * scale)
        pointup.write(f"truth/{name}.npy", CUBE.sample_even(300, seed=1) * scale)
        trimesh.creation.box([2 * scale] * 3).export(f"meshes/{name}.off")
    return tmp_path


def test_evaluate_command_matches_directories_by_stem_and_requires_every_shape(dataset_directory, capsys):
    command = ["evaluate", "predicted", "--truth", "truth", "--mesh", "meshes"]
    assert main([*command, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    small, large = (scores["shapes"][name] for name in ("small", "large"))
    assert large["cd"] == pytest.approx(4 * small["cd"])
    assert scores["mean"]["cd"] == pytest.approx(2.5 * small["cd"])
    assert scores["mean"]["p2f"] < 1e-9
    (dataset_directory / "predicted/large.xyz").unlink()
    assert main(command) == 1
    assert "no file for large" in capsys.readouterr().err


def test_benchmark_command_is_seeded_and_scores_noise_and_low_ratios_worse(dataset_directory, capsys):
    options = "--points 256 --input even --input 2% --ratio 8 --ratio 2"
    command = ["benchmark", "meshes", *options.split()]
    assert main([*command, "--json", "--plot", "errors.svg"]) == 0
    rows = {(row["input"], row["ratio"]): row for row in json.loads(capsys.readouterr().out)}
    assert rows["even", 8]["cd"] < rows["even", 2]["cd"] / 2
    assert rows["even", 8]["p2f"] < rows["2%", 8]["p2f"] / 2
    assert "2%, 256 points" in (dataset_directory / "errors.svg").read_text()
    assert main(command) == 0
    stdout = capsys.readouterr().out
    assert f"{1e3 * rows['2%', 8]['cd']:.4f}" in stdout
    assert "cd against ratio" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("meshes --input noisy", "input must be even, random or"),
        ("meshes --ratio 1", "ratio above 1"),
        ("meshes --points 900000", "at most 1,000,000"),
        ("meshes --plot errors.gif", ".png"),
        ("truth", "no meshes"),
        ("meshes --export meshes/data", "must be outside"),
        ("meshes --predictions predicted", "output_4096: expected a directory"),
    ],
)
def test_benchmark_command_rejects_bad_arguments(dataset_directory, capsys, arguments, expected_message):
    assert main(["benchmark", *arguments.split()]) == 1
    assert expected_message in capsys.readouterr().err


def test_evaluate_counts_duplicates_like_brute_force():
    rng = np.random.default_rng(0)
    predicted, truth = (rng.random((40, 3))[rng.integers(40, size=count)] for count in (60, 90))
    distances = cdist(predicted, truth)
    nn_distances = np.sort(cdist(predicted, predicted))[:, 1]
    box = trimesh.creation.box([2, 2, 2])
    actual = pointup.evaluate(predicted, truth, Mesh(box.vertices, box.faces))
    assert actual["cd"] == pytest.approx(np.mean(distances.min(0) ** 2) + np.mean(distances.min(1) ** 2))
    assert actual["uneven"] == pytest.approx(nn_distances.std() / nn_distances.mean())
    assert actual["p2f"] == pytest.approx(CUBE.compute_distance(predicted).mean())


def test_evaluate_is_not_quadratic_in_duplicates():
    sphere = SPHERE.sample_random(20_000, np.random.default_rng(0))
    points = np.vstack([sphere, np.zeros((200_000, 3))])  # equidistant from the sphere: a search's worst case
    start_time = time.process_time()
    assert pointup.evaluate(points, sphere, threads=1)["cd"] == pytest.approx(200 / 220)
    assert time.process_time() - start_time < 10  # quadratic searches take minutes


def test_pu_gcn_protocol_pools_surface_distances_of_all_shapes(dataset_directory, capsys):
    rng, distances = np.random.default_rng(0), []
    for name, scale, count in [("small", 1, 100), ("large", 2, 300)]:
        points = CUBE.sample_even(count) + rng.normal(0, 0.05 * scale, (count, 3))
        pointup.write(f"predicted/{name}.xyz", scale * points, overwrite=True)
        distances.extend(scale * CUBE.compute_distance(points))
    assert (
        main(
            [
                "evaluate",
                "predicted",
                "--truth",
                "truth",
                "--mesh",
                "meshes",
                "--protocol",
                "pu-gcn",
                "--json",
            ]
        )
        == 0
    )
    actual = json.loads(capsys.readouterr().out)["mean"]
    assert [actual["p2f"], actual["p2f_std"]] == pytest.approx([np.mean(distances), np.std(distances)])


def test_benchmark_command_scores_outputs_for_exported_inputs_like_its_own(dataset_directory, capsys):
    command = [
        "benchmark",
        "meshes",
        "--points",
        "64",
        "--input",
        "1%",
        "--ratio",
        "2",
        "--ratio",
        "3",
        "--model",
        "fast",
        "--threads",
        "1",
        "--json",
    ]
    assert main([*command, "--export", "data"]) == 0
    expected = json.loads(capsys.readouterr().out)
    for name, ratio in product(("small", "large"), (2, 3)):
        points = np.loadtxt(f"data/noise_1/input_64/input_64/{name}.xyz")
        output_path = Path(f"other/noise_1/input_64/output_{64 * ratio}/{name}.npy")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(output_path, pointup.upsample(points, ratio, model="fast", resample=True))

    assert main([*command, "--predictions", "other"]) == 0
    actual = [row for row in json.loads(capsys.readouterr().out) if row["model"] == "other/"]
    assert actual == [pytest.approx(row | {"model": "other/"}) for row in expected]
    evaluate_arguments = [
        "--truth",
        "data/noise_1/input_64/gt_192",
        "--mesh",
        "data/normalized_meshes",
        "--json",
    ]
    assert main(["evaluate", str(output_path.parent), *evaluate_arguments]) == 0
    for name, value in json.loads(capsys.readouterr().out)["mean"].items():
        assert value == pytest.approx(expected[1][name])

    assert main([*command, "--export", "data"]) == 1
    assert "already exists" in capsys.readouterr().err
    np.save(output_path, points)
    assert main([*command, "--predictions", "other"]) == 1
    assert "expected 192 points, got 64" in capsys.readouterr().err
