"""Denoising and normal estimation give the same kind of result in tiles as in memory."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from shapes import SPHERE

import pointup
from pointup import PointCloud, jobs
from pointup.cli.app import main
from pointup.io import chunks
from pointup.tiling import partition


@pytest.fixture(autouse=True, params=["in tiles", "in memory"])
def directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "in tiles":
        monkeypatch.setattr(jobs, "MAX_IN_MEMORY_INPUT_POINTS", 100)
        monkeypatch.setattr(partition, "MAX_TILE_POINTS", 600)
        monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", 700)


def test_denoise_keeps_order_and_attributes_and_flags_or_removes_outliers(capsys):
    noisy = SPHERE.sample_even(2000) + np.random.default_rng(0).normal(0, 0.02, (2000, 3))
    points = np.concatenate([noisy[:900], [[3, 3, 3]], noisy[900:], noisy[:5]])
    pointup.write("in.laz", PointCloud(points, {"row": np.arange(2006, dtype=np.uint16)}))
    assert main(["denoise", "in.laz", "flagged.laz"]) == 0
    actual = pointup.read("flagged.laz")
    outlier_mask = actual.attributes["outlier"].astype(bool)
    assert f"flagged {outlier_mask.sum()} outliers" in capsys.readouterr().out
    assert_array_equal(actual.attributes["row"], np.arange(2006))
    assert outlier_mask[900]
    assert outlier_mask.sum() < 20
    assert np.linalg.norm(actual.points - points, axis=1).max() < 0.15
    assert (
        SPHERE.compute_distance(actual.points[~outlier_mask]).mean()
        < 0.5 * SPHERE.compute_distance(noisy).mean()
    )

    assert main(["denoise", "in.laz", "removed.ply", "--remove-outliers"]) == 0
    assert_array_equal(pointup.read("removed.ply").attributes["row"], np.flatnonzero(~outlier_mask))


@pytest.mark.parametrize(("option", "expected_sign"), [([], 1), (["--sensor", "0,0,0"], -1)])
def test_normals_of_a_directory_keep_points_and_agree_in_orientation(option, expected_sign):
    Path("in/scans").mkdir(parents=True)
    points = SPHERE.sample_even(2000)
    pointup.write("in/scans/a.ply", points)
    assert main(["normals", "in", "out", *option]) == 0
    actual = pointup.read("out/scans/a.ply")
    assert_array_equal(actual.points, points)
    assert list(actual.attributes) == ["normal"]
    assert (expected_sign * np.einsum("nx,nx->n", actual.attributes["normal"], points)).min() > 0.99
    assert [path.name for path in Path("out/scans").iterdir()] == ["a.ply"]
