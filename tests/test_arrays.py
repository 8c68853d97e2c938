"""Batches, extra columns and organized arrays in the Python API."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from shapes import SPHERE, TORUS

import pointup
from pointup.arrays import is_grid

FAST = {"model": "fast", "threads": 2}


def make_depth_frame(height=24, width=32):
    v, u = np.mgrid[:height, :width] / width
    return np.stack([u, v, 2 + 0.1 * np.sin(3 * u) * np.cos(2 * v)], axis=-1)


def make_batch(size=4):
    return np.stack([TORUS.sample_random(200, np.random.default_rng(seed)) for seed in range(size)])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_upsample_batch_equals_its_clouds_one_at_a_time(size):
    batch, fractions = torch.tensor(make_batch(size), dtype=torch.float32), []
    actual = pointup.upsample(batch, progress=fractions.append, **FAST)
    assert (actual.shape, actual.dtype, fractions[-1]) == ((size, 800, 3), torch.float32, 1)
    assert torch.equal(actual, torch.stack([pointup.upsample(points, **FAST) for points in batch]))


def test_upsample_rejects_batch_with_unequal_results():
    batch = make_batch()
    batch[0, -5:] = np.nan
    with pytest.raises(pointup.PointupError, match="780 to 800 points"):
        pointup.upsample(batch, **FAST)
    assert pointup.upsample(batch, count=500, **FAST).shape == (4, 500, 3)


def test_upsample_interpolates_intensity_column():
    points = SPHERE.sample_even(500)
    rows = np.column_stack([points, (points[:, 0] + 1) / 2]).astype(np.float32)
    actual = pointup.upsample(rows, **FAST)
    assert (actual.shape, actual.dtype) == ((2000, 4), np.float32)
    assert_array_equal(actual[:500], rows)
    assert len(np.unique(actual[:, 3])) > 1500
    assert np.abs(actual[:, 3] - (actual[:, 0] + 1) / 2).mean() < 0.01


def test_upsample_predicts_normal_columns_and_copies_label_column():
    points = SPHERE.sample_even(500)
    actual = pointup.upsample(np.column_stack([points, -points, 7 * (points[:, 0] > 0)]), **FAST)
    assert np.einsum("nx,nx->n", actual[:, :3], actual[:, 3:6]).max() < -0.99
    assert set(actual[:, 6]) == {0, 7}


def test_upsample_treats_organized_array_as_one_cloud():
    frame = make_depth_frame()
    frame[:3, :5] = np.nan
    assert_array_equal(pointup.upsample(frame, **FAST), pointup.upsample(frame.reshape(-1, 3), **FAST))


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        (make_depth_frame(), True),
        (make_depth_frame(4, 500), True),
        (make_depth_frame(500, 8), True),
        (make_batch(1)[0][:, None], True),
        (make_batch(64), False),
        (make_batch(64)[:, :10], False),
        (np.stack([make_batch(1)[0] + 0.01 * step for step in range(20)]), False),  # one moving cloud
        (np.stack([make_depth_frame().reshape(-1, 3) + 0.01 * step for step in range(20)]), False),
    ],
)
def test_is_grid_tells_organized_clouds_from_batches(points, expected):
    assert is_grid(points) == expected


def test_denoise_and_estimate_normals_keep_array_shapes():
    frame = make_depth_frame()
    frame[0, 0] = np.nan
    np.testing.assert_allclose(pointup.denoise(frame, **FAST), frame, atol=0.003)
    normals = pointup.estimate_normals(frame, sensor=(0, 0, 0), **FAST)
    assert normals.shape == frame.shape
    assert (normals[1:, :, 2] < -0.9).all()

    batch = torch.tensor(np.stack([SPHERE.sample_even(300, seed) for seed in range(2)]))
    assert (pointup.estimate_normals(batch, **FAST) * batch).sum(dim=2).min() > 0.99
    rows = torch.cat([batch, batch[..., :1]], dim=2)
    assert torch.equal(pointup.denoise(rows, **FAST)[..., 3], rows[..., 3])
