"""The Python API: counts, seeds, attributes, input types and validation."""

import pickle

import numpy as np
import pyproj
import pytest
import torch
import trimesh
from scipy.spatial import KDTree
from shapes import CUBE, SPHERE, SQUARE, TORUS, compute_nn_distances

import pointup
from pointup import PointCloud, PointupError
from pointup.errors import MissingExtraError


@pytest.fixture(scope="module")
def sphere():
    return SPHERE.sample_even(1000)


@pytest.mark.parametrize("ratio", [1.0001, 1.5, 7, 19, 37.003])
@pytest.mark.parametrize("resample", [False, True])
def test_upsample_returns_exact_count(sphere, ratio, resample):
    assert len(pointup.upsample(sphere, ratio, resample=resample)) == round(ratio * 1000)


@pytest.mark.parametrize("seed", range(12))
def test_upsample_keeps_input_and_count_from_minimum_size(seed):
    rng = np.random.default_rng(seed)
    point_count = [17, 40, 255][seed % 3]
    sparse = [TORUS.sample_random(point_count, rng), rng.normal(size=(point_count, 3)) ** 3][seed % 2]
    count = point_count + int(rng.integers(1, 60 * point_count))
    dense = pointup.upsample(sparse, count=count)
    assert dense.shape == (count, 3)
    assert np.isfinite(dense).all()
    np.testing.assert_array_equal(dense[:point_count], sparse)


def test_upsample_is_determined_by_seed(sphere):
    expected, same_seed, other_seed = (pointup.upsample(sphere, seed=seed) for seed in (5, 5, 6))
    np.testing.assert_array_equal(same_seed, expected)
    assert not np.allclose(expected, other_seed)


def test_upsample_keeps_input_when_spacing_exceeds_extent(sphere):
    np.testing.assert_array_equal(pointup.upsample(sphere, spacing=5.0), sphere)


def test_upsample_drops_and_counts_non_finite_rows(sphere):
    points = np.concatenate([sphere, [[np.nan, 0, 0], [0, np.inf, 0]]])
    dense = pointup.upsample(PointCloud(points, {"row": np.arange(1002)}))
    assert len(dense) == 4000
    assert dense.attributes["row"].max() == 999
    assert "2 of 1,002" in dense.notes[0]


def test_upsample_interpolates_colors_and_copies_labels():
    points = SQUARE.sample_even(1000)
    left_mask = points[:, 0] < 0.5
    attributes = {
        "color": np.where(left_mask[:, None], [255, 0, 0], [0, 0, 255]).astype(np.uint8),
        "classification": np.where(left_mask, 5, 6).astype(np.uint8),
        "ring": np.where(left_mask, 5, 6).astype(np.float32),
        "intensity": points[:, 1].astype(np.float32),
    }
    dense = pointup.upsample(PointCloud(points, attributes))
    x, actual = dense.points[:, 0], dense.attributes
    for name, values in attributes.items():
        assert actual[name].dtype == values.dtype
        np.testing.assert_array_equal(actual[name][:1000], values)
    assert (actual["color"][x < 0.44] == [255, 0, 0]).all()
    assert (actual["color"][x > 0.56] == [0, 0, 255]).all()
    assert len(np.unique(actual["color"], axis=0)) > 2
    assert set(actual["classification"]) == set(actual["ring"]) == {5, 6}
    assert (actual["ring"] == attributes["ring"][KDTree(points).query(dense.points)[1]]).mean() > 0.999
    assert np.abs(actual["intensity"] - dense.points[:, 1]).mean() < 0.12 * SQUARE.compute_spacing(1000)
    np.testing.assert_array_equal(actual["synthetic"], np.arange(4000) >= 1000)


def test_upsample_copies_attribute_with_standard_name_but_other_shape(sphere):
    packed = np.where(sphere[:, 0] > 0, 0xFF0000, 0x0000FF)
    dense = pointup.upsample(PointCloud(sphere, {"color": packed, "normal": packed > 255}))
    assert set(dense.attributes["color"]) == {0xFF0000, 0x0000FF}
    np.testing.assert_array_equal(dense.attributes["normal"], dense.attributes["color"] > 255)


def test_upsample_does_not_interpolate_across_thin_wall():
    points = np.concatenate([SQUARE.sample_even(500, 0), SQUARE.sample_even(500, 1) + np.array([0, 0, 0.04])])
    dense = pointup.upsample(PointCloud(points, {"intensity": np.repeat([0.0, 100.0], 500)}))
    interior_mask = (np.abs(dense.points[:, :2] - 0.5) < 0.4).all(axis=1)
    error_mask = np.abs(dense.attributes["intensity"] - 100 * (dense.points[:, 2] > 0.02)) > 1
    assert error_mask[interior_mask].mean() < 0.01


def test_upsample_keeps_synthetic_flags_and_does_not_mutate_input(sphere):
    synthetic_mask = np.arange(1000) % 2 == 0
    cloud = PointCloud(sphere.copy(), {"synthetic": synthetic_mask.copy()})
    np.testing.assert_array_equal(pointup.upsample(cloud).attributes["synthetic"][:1000], synthetic_mask)
    assert pointup.upsample(cloud, resample=True).attributes["synthetic"].all()
    np.testing.assert_array_equal(cloud.attributes["synthetic"], synthetic_mask)
    np.testing.assert_array_equal(cloud.points, sphere)


def test_upsample_keeps_withheld_points_and_generates_none_from_them(sphere):
    cloud = PointCloud(np.concatenate([sphere, 2 * sphere]), {"withheld": np.arange(2000) >= 1000})
    assert SPHERE.compute_distance(pointup.upsample(cloud).points[2000:]).max() < 0.01


def test_upsample_predicts_normals_with_input_orientation(sphere):
    noisy_normals = -sphere + np.random.default_rng(0).normal(0, 0.2, sphere.shape)
    dense = pointup.upsample(PointCloud(sphere, {"normal": noisy_normals}))
    assert np.einsum("nx,nx->n", dense.attributes["normal"], -dense.points)[1000:].min() > 0.999


@pytest.mark.parametrize("shape", [SPHERE, TORUS, CUBE])
def test_upsample_orients_added_normals_outward(shape):
    sparse = shape.sample_even(1500)
    dense = pointup.upsample(PointCloud(np.concatenate([sparse, sparse[:5]])), normals=True)
    normals = dense.attributes["normal"]
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-4)
    medial_points = dense.points * [1, 1, 0] / np.hypot(*dense.points.T[:2])[:, None] if shape is TORUS else 0
    outward_mask = np.einsum("nx,nx->n", normals, dense.points - medial_points) > 0
    assert outward_mask.mean() > 0.995  # a crease has two normals
    assert np.median(shape.compute_distance(dense.points + 0.1 * normals)) > 0.0999


def test_upsample_orients_added_normals_toward_sensor_or_up():
    plane = PointCloud(SQUARE.sample_even(300))
    assert (pointup.upsample(plane, normals=True).attributes["normal"][:, 2] > 0.99).all()
    assert (pointup.upsample(plane, normals=True, sensor=(0, 0, -3)).attributes["normal"][:, 2] < -0.99).all()


def test_upsample_scales_geographic_coordinates_to_meters(sphere):
    meters_per_degree = np.array([55_800, 111_412, 1])  # at 60 degrees north
    center = np.array([10, 60, 100])
    dense = pointup.upsample(
        PointCloud(20 * sphere / meters_per_degree + center, crs=pyproj.CRS(4326).to_wkt())
    )
    metric_points = (dense.points - center) * meters_per_degree
    assert SPHERE.compute_distance(metric_points / 20).max() < 0.005
    assert compute_nn_distances(metric_points).std() < 0.13 * compute_nn_distances(metric_points).mean()


def test_upsample_returns_input_type(sphere):
    expected = pointup.upsample(sphere)
    assert expected.dtype == np.float64
    assert pointup.upsample(sphere.astype(np.float32)).dtype == np.float32
    np.testing.assert_array_equal(pointup.upsample(sphere.tolist()), expected)
    assert torch.equal(pointup.upsample(torch.tensor(sphere)), torch.tensor(expected))

    actual = pointup.upsample(trimesh.PointCloud(sphere, np.tile([9, 8, 7, 255], (1000, 1))))
    np.testing.assert_array_equal(actual.vertices, expected)
    assert (actual.colors == [9, 8, 7, 255]).all()


def test_upsample_promotes_float32_far_from_origin(sphere):
    assert pointup.upsample((50 * sphere + [0, 5e6, 0]).astype(np.float32)).dtype == np.float64


def test_upsample_returns_open3d_clouds_with_colors_and_normals(sphere):
    open3d = pytest.importorskip("open3d")
    legacy = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(sphere)).paint_uniform_color(
        [0.2, 0.4, 0.6]
    )
    tensor_cloud = pointup.upsample(open3d.t.geometry.PointCloud.from_legacy(legacy), normals=True)
    for dense in (pointup.upsample(legacy, normals=True), tensor_cloud.to_legacy()):
        np.testing.assert_allclose(dense.colors, np.tile([0.2, 0.4, 0.6], (4000, 1)), atol=1e-6)
        np.testing.assert_allclose(dense.normals, dense.points, atol=0.03)


def test_upsample_interpolates_open3d_columns_and_returns_what_open3d_writes(sphere, tmp_path):
    open3d = pytest.importorskip("open3d")
    columns = {"intensity": sphere[:, :1].astype("f4"), "synthetic": np.zeros((1000, 1), "u1")}
    actual = pointup.upsample(open3d.t.geometry.PointCloud({"positions": sphere.astype("f4"), **columns}))
    open3d.t.io.write_point_cloud(str(tmp_path / "dense.ply"), actual)
    dense = pointup.read(tmp_path / "dense.ply")
    assert len(np.unique(dense.attributes["intensity"])) > 3000
    assert dense.attributes["synthetic"].sum() == 3000


def test_upsample_rejects_tensor_that_requires_gradient(sphere):
    tensor = torch.tensor(sphere, requires_grad=True)
    with pytest.raises(PointupError, match=r"detach\(\).*load_module"):
        pointup.upsample(tensor)
    with torch.no_grad():
        assert torch.equal(pointup.upsample(tensor), torch.tensor(pointup.upsample(sphere)))


def test_upsampler_survives_pickling(sphere):
    upsampler = pointup.Upsampler("fast", threads=1)
    actual = pickle.loads(pickle.dumps(upsampler))
    assert actual.threads == 1
    np.testing.assert_array_equal(actual(sphere), upsampler(sphere))


def test_missing_extra_error_survives_pickling():
    error = MissingExtraError("a plot", "evaluate")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"ratio": 0}, "above 1"),
        ({"ratio": 1}, "above 1"),
        ({"ratio": float("nan")}, "above 1"),
        ({"ratio": 1001}, "at most 1,000"),
        ({"ratio": "4"}, "numbers"),
        ({"ratio": 2, "count": 5000}, "one of"),
        ({"count": 1000}, "above the input"),
        ({"count": 2000.5}, "integer"),
        ({"count": 2_000_000}, "ratio of 1,000"),
        ({"count": 10**10}, "2,000,000,000"),
        ({"spacing": 0}, "positive"),
        ({"spacing": 1e-20}, "limits"),
        ({"spacing": 100, "resample": True}, "produces 0 points"),
        ({"seed": -1}, "seed"),
        ({"sensor": (1, 2)}, "three"),
        ({"normals": True}, "PointCloud"),
        ({"uncertainty": True}, "PointCloud"),
        ({"crs": "nowhere"}, "EPSG:4326"),
        ({"model": "best"}, "unknown model 'best': expected default"),
        ({"device": "tpu"}, "unknown device"),
        ({"threads": 0}, "threads"),
    ],
)
def test_upsample_rejects_invalid_options(sphere, options, expected_message):
    with pytest.raises(PointupError, match=expected_message):
        pointup.upsample(sphere, **options)


@pytest.mark.parametrize(
    ("points", "expected_message"),
    [
        *[(np.arange(3.0 * count).reshape(-1, 3), "at least 17") for count in (0, 1, 3, 16)],
        (np.ones((100, 3)), "17 distinct"),
        (np.ones((100, 2)), r"\(N, 3\)"),
        ("scan.ply", "pointup.read"),
    ],
)
def test_upsample_rejects_invalid_points(points, expected_message):
    with pytest.raises(PointupError, match=expected_message):
        pointup.upsample(points)
