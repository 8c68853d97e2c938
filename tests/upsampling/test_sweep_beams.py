"""`beams=N` turns an organized (H, W) sweep into an organized (N, W) one."""

from dataclasses import replace

import numpy as np
import pytest
from street import compute_distance_to_solids, make_street, simulate_sweep

import pointup
from pointup.cloud import Grid, PointCloud
from pointup.errors import InputError
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.sweep.beams import upsample_beams

pytestmark = pytest.mark.filterwarnings("error")

STREET = make_street()
WIDTH = 720


def make_cloud(image):
    indices = np.arange(image.size // 3)
    points = image.reshape(-1, 3)
    attributes = {"intensity": np.nan_to_num(points[:, 2]).astype(np.float32)}
    return PointCloud(points, attributes, grid=Grid(image.shape[:2], indices))


def upsample_image(image, beams):
    result = upsample_beams(make_cloud(image), UpsampleConfig(beams=beams))
    return result.points.reshape(*result.grid.shape, 3)


@pytest.fixture(scope="module")
def dense_image():
    """(64, WIDTH, 3), from the highest beam to the lowest, with NaN for no return."""
    return simulate_sweep(STREET, np.linspace(8, -20, 64), WIDTH, noise=0.01, staggered=False, organized=True)


@pytest.mark.parametrize("row_step", [1, -1])
def test_beams_restores_the_withheld_rows(dense_image, row_step):
    expected = dense_image[::row_step]
    actual = upsample_image(expected[::4], 64)
    np.testing.assert_array_equal(actual[::4], expected[::4])
    errors = np.linalg.norm(actual - expected, axis=2)
    valid_mask = np.isfinite(expected[..., 0])
    for rows in np.s_[1::4], np.s_[2::4], np.s_[3::4]:
        assert np.mean(errors[rows][valid_mask[rows]] < 0.1) > 0.88
    assert np.nanmedian(errors[-3:]) < 0.1  # extrapolated past the last beam
    points = actual[np.isfinite(actual[..., 0])]
    assert np.mean(compute_distance_to_solids(STREET, points) > 0.15) < 0.005


@pytest.mark.parametrize("suffix", [".npy", ".pcd"])
def test_beams_gives_organized_arrays_and_files(tmp_path, dense_image, suffix):
    expected = pointup.upsample(dense_image[::4], beams=64)
    assert expected.shape == (64, WIDTH, 3)
    pointup.write(tmp_path / f"input{suffix}", make_cloud(dense_image[::4]))
    report = pointup.upsample_file(tmp_path / f"input{suffix}", tmp_path / f"output{suffix}", beams=64)
    actual = pointup.read(tmp_path / f"output{suffix}")
    assert (report.method, actual.grid.shape) == ("sweep", (64, WIDTH))
    errors = np.linalg.norm(actual.points - expected.reshape(-1, 3)[actual.grid.indices], axis=1)
    assert np.mean(errors < 1e-3) > 0.99


@pytest.mark.parametrize("beams", [17, 40, 100])
def test_beams_keeps_every_input_row_for_any_count(dense_image, beams):
    actual = upsample_image(dense_image[::4], beams)
    assert actual.shape == (beams, WIDTH, 3)
    np.testing.assert_array_equal(actual[np.arange(16) * beams // 16], dense_image[::4])
    elevations = np.nanmedian(actual[..., 2] / np.linalg.norm(actual, axis=2), axis=1)
    assert (np.diff(elevations) < 0).all()


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_beams_preserves_holes_and_their_marker(dense_image, fill_value):
    image = np.nan_to_num(dense_image[::4], nan=fill_value)
    image[0], image[8:11, 100:200] = fill_value, fill_value
    actual = upsample_image(image, 64)
    np.testing.assert_array_equal(actual[:2], np.full((2, WIDTH, 3), fill_value))
    np.testing.assert_array_equal(actual[30:43, 103:197], np.full((13, 94, 3), fill_value))


def test_beams_follows_the_azimuths_of_staggered_rows(dense_image):
    image = dense_image[::4].copy()
    image[::2] = np.roll(image[::2], 9, axis=1)
    actual = upsample_image(image, 64)
    azimuth_errors = np.angle((actual[1::4, :, :2] @ [1, 1j]) * (image[..., :2] @ [1, -1j]))
    assert np.nanquantile(np.abs(azimuth_errors), 0.99) < np.pi / WIDTH
    assert np.mean(compute_distance_to_solids(STREET, actual[np.isfinite(actual[..., 0])]) > 0.15) < 0.005


def test_beams_interpolates_attributes_and_adds_normals_and_uncertainty(dense_image):
    config = UpsampleConfig(beams=32, normals=True, uncertainty=True)
    result = upsample_beams(make_cloud(dense_image[::4]), config)
    valid_mask = np.isfinite(result.points[:, 0])
    expected_synthetic = np.repeat(np.arange(32) % 2 == 1, WIDTH) & valid_mask
    np.testing.assert_array_equal(result.attributes["synthetic"], expected_synthetic)
    np.testing.assert_array_equal(result.attributes["uncertainty"] > 0, expected_synthetic)
    actual = result.select(valid_mask)
    assert (
        np.median(
            np.abs(actual.attributes["intensity"] - actual.points[:, 2])[actual.attributes["synthetic"]]
        )
        < 0.005
    )
    assert ((actual.attributes["normal"] * actual.points).sum(axis=1) < 0).all()


@pytest.mark.parametrize(
    ("make_input", "beams", "message"),
    [
        (lambda image: replace(make_cloud(image), grid=None), 64, "requires an organized sweep"),
        (make_cloud, 16, "above the input's 16 rows"),
        (make_cloud, 10**6, "limits"),
        (lambda image: make_cloud(image.swapaxes(0, 1)), 1000, "transpose"),
        (lambda image: make_cloud(image[np.arange(16) * 7 % 16]), 64, "order of elevation"),
        (
            lambda image: make_cloud(np.random.default_rng(0).normal(size=image.shape)),
            64,
            "expected one sweep",
        ),
    ],
)
def test_beams_rejects_unsuitable_input(dense_image, make_input, beams, message):
    with pytest.raises(InputError, match=message):
        upsample_beams(make_input(dense_image[::4]), UpsampleConfig(beams=beams))
