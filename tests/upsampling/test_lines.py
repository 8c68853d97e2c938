"""Scan lines are joined into a surface. Wires and poles are upsampled along themselves only."""

import numpy as np
import pytest
from shapes import compute_distances, compute_nn_distances

import pointup

WIRE_X = np.arange(0, 40, 0.5)


def upsample_generated(points, classes=None, **options):
    cloud = pointup.PointCloud(points, {} if classes is None else {"classification": classes})
    dense = pointup.upsample(cloud, **{"model": "fast", "threads": 1} | options)
    return dense[dense.attributes["synthetic"]]


def compute_ground_height(xy):
    return 0.6 * np.sin(xy[:, 0] / 4) * np.cos(xy[:, 1] / 5)


def sample_lines(anisotropy, angle=0.0):
    """Sample 16 lines that are 1 apart, with `anisotropy` points per unit length."""
    x, y = np.meshgrid(np.arange(-8, 8, 1 / anisotropy), np.arange(-8, 8))
    return np.c_[x.ravel(), y.ravel()] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]


def sample_zigzag(anisotropy):
    time = np.arange(0, 16, 1 / (16 * anisotropy))
    return np.c_[16 * np.abs(time % 2 - 1) - 8, time - 8]


def add_noise(points, deviation=0.015):
    return points + np.random.default_rng(0).normal(0, deviation, points.shape)


def compute_wire_height(x):
    return 10 + 0.005 * (x - 20) ** 2


def sample_wires(offsets, x=WIRE_X):
    return add_noise(np.concatenate([np.c_[x, np.full_like(x, y), compute_wire_height(x)] for y in offsets]))


def compute_wire_distances(points, offsets):
    return np.hypot(
        np.abs(points[:, 1:2] - offsets).min(axis=1), points[:, 2] - compute_wire_height(points[:, 0])
    )


@pytest.fixture
def ground():
    return np.random.default_rng(1).random((1500, 3)) * [40, 20, 0]


@pytest.mark.parametrize(
    "xy",
    [
        pytest.param(sample_lines(10), id="10:1"),
        pytest.param(sample_lines(30, 0.7), id="30:1 oblique"),
        pytest.param(sample_zigzag(12), id="zigzag"),
        pytest.param(np.r_[sample_lines(20), sample_lines(20, 1.2)], id="crossing"),
    ],
)
def test_scan_lines_are_joined_on_the_surface(xy):
    actual = upsample_generated(add_noise(np.c_[xy, compute_ground_height(xy)])).points
    assert len(actual) == 3 * len(xy)
    assert np.abs(actual[:, 2] - compute_ground_height(actual)).mean() < 0.015
    median_gap = np.median(compute_distances(np.random.default_rng(2).uniform(-5, 5, (2000, 2)), xy))
    interior = actual[np.abs(actual[:, :2]).max(axis=1) < 5, :2]
    assert np.mean(compute_distances(interior, xy) > median_gap) == pytest.approx(0.5, abs=0.1)


def test_raster_of_two_steps_is_a_surface():
    xy = sample_lines(2)
    actual = upsample_generated(np.c_[xy, compute_ground_height(xy)]).points
    assert np.mean(np.abs(actual[:, 1] % 1 - 0.5) < 0.3) > 0.5


def test_scan_lines_keep_a_hole_and_get_the_surface_normal():
    xy = sample_lines(12)
    xy = xy[(np.abs(xy[:, 0]) > 3) | (np.abs(xy[:, 1]) > 2.5)]
    cloud = pointup.PointCloud(add_noise(np.c_[xy, np.zeros(len(xy))], 0.005))
    actual = pointup.upsample(cloud, normals=True, model="fast")
    assert np.linalg.norm(actual.points, axis=1).min() > 2  # the hole's corners are rounded
    assert np.quantile(actual.attributes["normal"][:, 2], 0.02) > 0.95


@pytest.mark.parametrize("offsets", [[10], [9, 10, 11], [7, 10, 13], [5, 7, 9, 11, 13, 15]])
@pytest.mark.parametrize("ground_kind", ["random", "lines"])
def test_wires_are_upsampled_along_themselves(ground, ground_kind, offsets):
    if ground_kind == "lines":
        ground = add_noise(np.c_[sample_lines(10) * [2.5, 1.25] + [20, 10], np.zeros(2560)])
    wires = sample_wires(offsets)
    actual = upsample_generated(np.r_[ground, wires]).points
    actual = actual[actual[:, 2] > 1]
    assert len(actual) == pytest.approx(3 * len(wires), rel=0.05)
    assert compute_wire_distances(actual, offsets).max() < 0.07


def test_wires_without_ground_reach_the_spacing():
    actual = upsample_generated(sample_wires([7, 10, 13]), spacing=0.1, resample=True, uncertainty=True)
    errors = compute_wire_distances(actual.points, [7, 10, 13])
    assert errors.max() < 0.07
    assert np.median(compute_nn_distances(actual.points)) == pytest.approx(0.1, rel=0.1)
    assert actual.attributes["uncertainty"].mean() == pytest.approx(errors.mean(), rel=0.25)


def test_classified_wires_stay_apart_at_one_step(ground):
    rng = np.random.default_rng(3)
    wires = np.concatenate([sample_wires([y], rng.uniform(0, 40, 50)) for y in (9, 10, 11)])
    actual = upsample_generated(np.r_[ground, wires], np.repeat([2, 14], [len(ground), len(wires)]))
    errors = compute_wire_distances(actual.points[actual.attributes["classification"] == 14], [9, 10, 11])
    assert len(errors) > 2.5 * len(wires)
    assert np.mean(errors < 0.1) > 0.98


def test_row_of_poles_does_not_become_a_wall(ground):
    z = np.arange(0.1, 6, 0.1)
    poles = np.concatenate([np.c_[np.full_like(z, x), np.full_like(z, 10), z] for x in range(2, 40, 3)])
    actual = upsample_generated(np.r_[ground, add_noise(poles, 0.01)]).points
    actual = actual[actual[:, 2] > 0.5]
    assert len(actual) > 2 * len(poles)
    assert compute_distances(actual, poles).max() < 0.2


def test_roof_of_few_scan_lines_above_the_ground_is_joined(ground):
    x, y = np.meshgrid(np.arange(15, 23, 0.125), np.arange(6, 14))
    roof = add_noise(np.c_[x.ravel(), y.ravel(), np.full(x.size, 6)], 0.005)
    actual = upsample_generated(np.r_[ground, roof]).points
    assert np.mean(np.abs(actual[actual[:, 2] > 5, 1] % 1 - 0.5) < 0.25) > 0.4


def test_tiles_choose_the_same_neighborhoods(tmp_path, monkeypatch):
    monkeypatch.setattr("pointup.jobs.MAX_IN_MEMORY_INPUT_POINTS", 100)
    monkeypatch.setattr("pointup.tiling.partition.MAX_TILE_POINTS", 2000)
    x, y = np.meshgrid(np.arange(0, 40, 0.1), np.arange(20))
    points = np.r_[add_noise(np.c_[x.ravel(), y.ravel(), np.zeros(x.size)]), sample_wires([7, 10, 13])]
    pointup.write(tmp_path / "in.ply", points)
    report = pointup.upsample_file(tmp_path / "in.ply", tmp_path / "out.ply", model="fast", threads=1)
    assert report.written == 4 * len(points)
    actual = pointup.read(tmp_path / "out.ply").points[len(points) :]
    wire_mask = actual[:, 2] > 1
    assert np.count_nonzero(wire_mask) == pytest.approx(3 * 3 * len(WIRE_X), rel=0.05)
    assert compute_wire_distances(actual[wire_mask], [7, 10, 13]).max() < 0.07
    assert np.mean(np.abs(actual[~wire_mask, 1] % 1 - 0.5) < 0.25) == pytest.approx(0.5, abs=0.07)
