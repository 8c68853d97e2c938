"""Denoising moves points onto the true surface at any noise level, and changes nothing else."""

import numpy as np
import pyproj
import pytest
from shapes import CUBE, SPHERE, SQUARE, TORUS, compute_nn_distance_cv

import pointup
from pointup import PointCloud
from pointup.errors import InputError
from pointup.upsampling import blocks
from pointup.upsampling.denoising import denoise_cloud
from pointup.upsampling.depth_steps import smooth_depth_steps

BACKEND = pointup.Upsampler().backend


def denoise(cloud, threads=1):
    return denoise_cloud(PointCloud.from_array(cloud), BACKEND, threads, lambda fraction: None)


def sample_noisy(shape, count, noise_level):
    """Return even points with Gaussian noise of `noise_level` spacings, and the spacing."""
    spacing = shape.compute_spacing(count)
    return shape.sample_even(count) + np.random.default_rng(1).normal(
        0, noise_level * spacing, (count, 3)
    ), spacing


@pytest.mark.parametrize("shape", [TORUS, CUBE, SQUARE], ids=["torus", "cube", "square"])
def test_denoise_leaves_clean_points(shape):
    for points in (shape.sample_even(2000), shape.sample_random(2000, np.random.default_rng(0))):
        actual = denoise(points)
        assert np.linalg.norm(actual.points - points, axis=1).max() < 0.02 * shape.compute_spacing(2000)
        assert not actual.attributes["outlier"].any()


@pytest.mark.parametrize("noise_level", [0.1, 0.5, 1.5, 3])
def test_denoise_removes_most_noise_without_shrinking(noise_level):
    points, spacing = sample_noisy(SPHERE, 5000, noise_level)
    actual = denoise(points)
    errors = np.linalg.norm(actual.points, axis=1) - 1
    assert np.abs(errors).mean() < 0.3 * SPHERE.compute_distance(points).mean()
    assert abs(errors.mean()) < 0.15 * noise_level * spacing
    assert actual.attributes["outlier"].mean() < 0.01


def test_denoise_does_not_take_heavy_noise_for_foliage():
    points, _ = sample_noisy(TORUS, 10_000, 3.5)
    actual = denoise(points).points
    assert (actual == points).all(axis=1).mean() < 0.05
    assert TORUS.compute_distance(actual).mean() < 0.4 * TORUS.compute_distance(points).mean()


def test_denoise_keeps_order_and_evens_spacing():
    points, _ = sample_noisy(TORUS, 2000, 0.4)
    actual = denoise(points).points
    actual_error, input_error = np.linalg.norm([actual, points] - TORUS.sample_even(2000), axis=2).mean(
        axis=1
    )
    assert actual_error < 0.9 * input_error
    assert compute_nn_distance_cv(actual) < 0.6 * compute_nn_distance_cv(points)


def test_denoise_keeps_creases():
    points, spacing = sample_noisy(CUBE, 4000, 0.2)
    crease_mask = np.sort(np.abs(CUBE.sample_even(4000)))[:, 1] > 1 - 0.5 * spacing
    actual = denoise(points).points[crease_mask]
    assert CUBE.compute_distance(actual).mean() < 0.6 * CUBE.compute_distance(points[crease_mask]).mean()


@pytest.mark.parametrize("noise_level", [0, 0.3])
def test_denoise_flags_outliers(noise_level):
    points, spacing = sample_noisy(SPHERE, 4000, noise_level)
    outliers = np.random.default_rng(0).uniform(-1.5, 1.5, (400, 3))
    actual = denoise(np.vstack([points, outliers]))
    outlier_mask = actual.attributes["outlier"]
    assert outlier_mask[4000:][SPHERE.compute_distance(outliers) > 2 * spacing].mean() > 0.9
    assert outlier_mask[:4000].mean() < 0.005
    far_mask = SPHERE.compute_distance(outliers) > 8 * spacing
    assert np.array_equal(actual.points[4000:][far_mask], outliers[far_mask])


def test_denoise_keeps_attributes_duplicates_and_unusable_rows():
    points, _ = sample_noisy(SPHERE, 1000, 0.3)
    points = np.vstack([points, points[:50], [[np.nan] * 3], np.zeros((5, 3)), [[0, 0, 1.05]]])
    attributes = {"index": np.arange(len(points)), "withheld": np.arange(len(points)) == len(points) - 1}
    actual = denoise(PointCloud(points, attributes))
    assert np.array_equal(actual.points[1000:1050], actual.points[:50])
    assert (actual.points[:50] != points[:50]).any(axis=1).all()
    np.testing.assert_array_equal(actual.points[1050:], points[1050:])
    assert np.array_equal(actual.attributes["index"], attributes["index"])


def test_denoise_moves_near_duplicates_together_but_not_returns_near_zero():
    points, spacing = sample_noisy(SPHERE, 1000, 0.3)
    jitter = np.random.default_rng(0).normal(0, 1e-8, (3100, 3))
    actual = denoise(np.vstack([points, points, points, np.zeros((100, 3))]) + jitter).points
    assert np.abs(actual[:3000].reshape(3, -1, 3) - denoise(points).points).max() < 0.01 * spacing
    assert np.array_equal(actual[3000:], jitter[3000:])


def test_denoise_is_invariant_to_position_and_units():
    points, spacing = sample_noisy(SPHERE, 1000, 0.3)
    expected, meters_per_degree = denoise(points).points, np.array([55_800, 111_412, 1])
    for scale, offset, crs in [
        (1, [500_000, 5_400_000, 100], None),
        (1e-9, 0, None),
        (20 / meters_per_degree, [10, 60, 0], pyproj.CRS(4326).to_wkt()),
    ]:
        actual = (denoise(PointCloud(points * scale + offset, crs=crs)).points - offset) / scale
        assert np.linalg.norm(actual - expected, axis=1).mean() < 0.02 * spacing


def test_denoise_has_no_seams_and_ignores_thread_count(monkeypatch):
    points, spacing = sample_noisy(SPHERE, 3000, 0.3)
    expected = denoise(points).points
    monkeypatch.setattr(blocks, "MAX_BLOCK_POINTS", 1000)
    actual = denoise(points).points
    assert np.linalg.norm(actual - expected, axis=1).max() < 0.2 * spacing
    assert np.array_equal(denoise(points, threads=2).points, actual)


def test_denoise_leaves_vegetation_and_separates_ground():
    rng = np.random.default_rng(0)
    crown = rng.uniform(0, 1, (2000, 3))
    assert np.median(np.linalg.norm(denoise(crown).points - crown, axis=1)) == 0

    ground, _ = sample_noisy(SQUARE, 1000, 0.2)
    shrubs = crown * [1, 1, 0.1]
    classes = np.repeat([2, 3, 1, 7], [1000, 1000, 990, 10])
    actual = denoise(PointCloud(np.vstack([ground, shrubs]), {"classification": classes}))
    assert np.abs(actual.points[:1000, 2]).mean() < 0.4 * np.abs(ground[:, 2]).mean()
    assert np.array_equal(actual.points[classes == 3], shrubs[:1000])
    assert actual.attributes["outlier"][classes == 7].all()


def simulate_depth_frame(step):
    """Return a slanted wall behind a board, with depths rounded to `step` pixels, and the true depths."""
    pixels = np.mgrid[-30:30, -30:30].reshape(2, -1).T / 500
    depths = 500 / (1 - pixels @ [0.5, 0.2]) * np.where(pixels[:, 1] > 0.03, 0.8, 1)
    rays = np.column_stack([pixels, np.ones(len(pixels))])
    return rays * (step * np.rint(depths / step))[:, None], depths


@pytest.mark.parametrize("step", [1, 5])
def test_denoise_smooths_depth_steps_but_not_depth_jumps(step):
    points, expected = simulate_depth_frame(step)
    errors = np.abs(denoise(points).points[:, 2] - expected)
    assert errors.mean() < 0.3 * np.abs(points[:, 2] - expected).mean()
    assert errors.max() < step


def test_smooth_depth_steps_ignores_other_clouds():
    for points in (simulate_depth_frame(1e-6)[0], simulate_depth_frame(5)[0] - [0, 0, 500]):
        assert np.array_equal(smooth_depth_steps(points, 1), points)


def test_denoise_rejects_too_few_points():
    with pytest.raises(InputError, match="at least 17"):
        denoise(SPHERE.sample_even(16))
