"""Classes, selections, outliers and noise decide which points generate others, and from which neighbors."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import Delaunay
from shapes import SPHERE, SQUARE, TORUS, compute_distances
from street import make_street, simulate_sweep

import pointup
from pointup.errors import InputError
from pointup.ops.neighbors import MAX_RADIUS_NEIGHBORS, find_radius_neighbors
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.pipeline import run_upsampling

FORMAT_1_MODEL = Path(__file__).parents[1] / "models/format_1/model"


def upsample(cloud, model="default", **options):
    backend = pointup.Upsampler(model).backend
    cloud = pointup.PointCloud.from_array(cloud)
    return run_upsampling(cloud, UpsampleConfig(**options), backend, 1, lambda fraction: None)


def get_generated(result):
    return result.cloud[result.cloud.attributes["synthetic"]]


def compute_hill_height(points):
    x, y = points[:, 0], points[:, 1]
    return 6 * np.sin(x / 15) * np.cos(y / 19) + np.sin(x / 5 + y / 7)


def simulate_forest(compute_height=compute_hill_height, noise=0.05):
    """Simulate sparse ground (class 2) under shrubs and a canopy (class 1)."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, 50, (2600, 2))
    heights = np.r_[rng.normal(0, noise, 400), rng.uniform(0.1, 6, 700), rng.normal(17, 3, 1500)]
    classes = np.repeat([2, 1], [400, 2200]).astype(np.uint8)
    return pointup.PointCloud(np.c_[xy, compute_height(xy) + heights], {"classification": classes})


def test_forest_ground_improves_the_terrain_model():
    forest = simulate_forest()
    withheld, sparse = forest.points[:100], forest[100:]
    errors = []
    for cloud in (sparse, upsample(sparse).cloud):
        ground = cloud.points[cloud.attributes["classification"] == 2]
        errors.append(LinearNDInterpolator(ground[:, :2], ground[:, 2])(withheld[:, :2]) - withheld[:, 2])
    input_rmse, output_rmse = np.sqrt(np.mean(np.square(errors)[:, np.isfinite(errors).all(axis=0)], axis=1))
    assert output_rmse < 0.8 * input_rmse


@pytest.mark.parametrize("model", ["default", "fast"])
def test_nothing_is_generated_under_the_terrain(model):
    actual = get_generated(upsample(simulate_forest(lambda xy: 0.3 * xy[:, 0], noise=0), model))
    heights = actual.points[:, 2] - 0.3 * actual.points[:, 0]
    assert heights.min() > -0.02
    assert np.abs(heights[actual.attributes["classification"] == 2]).max() < 1e-3


def test_surface_below_the_terrain_is_not_lifted():
    points = np.r_[SQUARE.sample_even(500) * 6 - [3, 3, 0], SPHERE.sample_even(500) - [0, 0, 2]]
    actual = get_generated(upsample(pointup.PointCloud(points, {"classification": np.repeat([2, 6], 500)})))
    cave = actual.points[actual.attributes["classification"] == 6] + [0, 0, 2]
    assert SPHERE.compute_distance(cave).max() < 0.01


def test_noise_classes_generate_nothing_and_are_counted():
    points = np.r_[SPHERE.sample_even(500), SPHERE.sample_even(100) * 3]
    cloud = pointup.PointCloud(points, {"classification": np.repeat([1, 7, 18], [500, 50, 50])})
    actual = upsample(cloud)
    assert (len(actual.cloud), actual.idle_count, actual.method) == (2400, 100, "surface")
    assert SPHERE.compute_distance(get_generated(actual).points).max() < 0.01
    assert SPHERE.compute_distance(upsample(cloud, resample=True).cloud.points).max() < 0.01


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("selection", [{"classes": [6]}, {"bounds": (-1, -1, 0.4, 2)}])
def test_selection_upsamples_its_points_and_passes_the_rest_through(selection, resample):
    points = SQUARE.sample_even(1000)
    selected_mask = points[:, 0] <= 0.4
    cloud = pointup.PointCloud(points, {"classification": np.where(selected_mask, 6, 1)})
    actual = upsample(cloud, resample=resample, normals=True, **selection)
    expected_kept = points[~selected_mask] if resample else points
    assert_array_equal(actual.cloud.points[: len(expected_kept)], expected_kept)
    assert len(actual.cloud) == 1000 + 3 * selected_mask.sum()
    assert get_generated(actual).points[:, 0].max() < 0.4 + SQUARE.compute_spacing(1000)
    assert actual.cloud.attributes["normal"][:, 2].min() > 0.99
    assert actual.idle_count == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": []}, "one or more integers"),
        ({"classes": "2,6"}, "one or more integers"),
        ({"classes": [9]}, r"none of the 100 points is within classes=\(9,\)"),
        ({"classes": [2]}, "at least 17 distinct"),
        ({"bounds": (0, 0, 1)}, "xmin < xmax"),
        ({"bounds": (1, 0, 0, 1)}, "xmin < xmax"),
        ({"bounds": (5, 5, 6, 6)}, "none of the 100 points is within bounds"),
        ({"method": "best"}, "auto, surface, sweep"),
        ({"beams": 1}, "at least 2"),
        ({"beams": 64, "ratio": 2}, "cannot be combined with ratio"),
        ({"uncertainty": True, "model": "puno"}, "requires a surface model"),
        ({"uncertainty": True, "model": FORMAT_1_MODEL}, "uncertainty head"),
    ],
)
def test_invalid_options_name_their_cause(options, cause):
    cloud = pointup.PointCloud(SPHERE.sample_even(100), {"classification": np.repeat([2, 6], [5, 95])})
    with pytest.raises(InputError, match=cause):
        upsample(cloud, **options)


def test_classes_require_a_classification():
    with pytest.raises(InputError, match="requires a numeric classification"):
        upsample(SPHERE.sample_even(100), classes=[2])


@pytest.mark.parametrize("model", ["default", "fast"])
@pytest.mark.parametrize("resample", [False, True])
def test_ten_percent_outliers_generate_almost_nothing(model, resample):
    rng = np.random.default_rng(1)
    outliers = rng.uniform(-1, 1, (500, 3)) * [1.8, 1.8, 0.8]
    actual = upsample(np.r_[TORUS.sample_random(5000, rng), outliers], model, resample=resample)
    assert np.count_nonzero(TORUS.compute_distance(get_generated(actual).points) > 0.08) < 20
    assert 400 < actual.idle_count < 600


def test_sparse_vegetation_over_dense_ground_is_kept_if_its_returns_mark_it():
    shrub = np.random.default_rng(0).uniform([0.2, 0.2, 0.1], [0.8, 0.8, 0.7], (300, 3))
    return_counts = np.repeat([1, 2], [8000, 300])
    cloud = pointup.PointCloud(np.r_[SQUARE.sample_even(8000), shrub], {"number_of_returns": return_counts})
    actual = upsample(cloud, "fast", resample=True).cloud.points
    assert np.count_nonzero(actual[:, 2] > 0.05) > 600


@pytest.mark.parametrize("scale", [0.05, 1e-5])
def test_near_zero_returns_generate_nothing(scale):
    rng = np.random.default_rng(0)
    points = np.r_[5 * SPHERE.sample_even(1000), rng.normal(0, scale, (1500, 3))]
    actual = upsample(points, "fast", method="surface")
    assert np.linalg.norm(get_generated(actual).points, axis=1).min() > 4.9
    assert actual.idle_count == 1500


def test_small_object_at_the_origin_is_upsampled():
    points = np.r_[5 * SPHERE.sample_even(1000), 0.2 * SPHERE.sample_even(500)]
    actual = get_generated(upsample(points, "fast")).points
    assert np.count_nonzero(np.linalg.norm(actual, axis=1) < 1) == pytest.approx(1500, rel=0.1)


@pytest.mark.parametrize("copied_indices", [np.zeros(300, int), np.arange(500)], ids=["cluster", "pairs"])
def test_near_duplicates_generate_nothing(copied_indices):
    sphere = SPHERE.sample_even(500)
    copies = sphere[copied_indices] + np.random.default_rng(0).normal(0, 1e-6, (len(copied_indices), 3))
    actual = upsample(np.r_[sphere, copies], "fast")
    assert actual.idle_count == len(copies)
    assert compute_distances(get_generated(actual).points, sphere).min() > 1e-3


def test_radius_search_terminates_on_coincident_points():
    points = np.r_[np.eye(3), 1 + np.random.default_rng(0).normal(0, 1e-12, (28, 3))]
    assert find_radius_neighbors(points, np.full(31, 0.1))[1].max() <= MAX_RADIUS_NEIGHBORS


@pytest.mark.parametrize("noise_in_spacings", [1.5, 2.5])
def test_resample_thins_a_thick_surface(noise_in_spacings):
    rng = np.random.default_rng(0)
    road = np.c_[rng.uniform(0, 70, (4900, 2)), rng.normal(0, noise_in_spacings, 4900)]
    actual = upsample(road, "fast", resample=True).cloud.points
    assert len(actual) == 4 * len(road)
    assert actual[:, 2].std() < 0.3 * noise_in_spacings


def test_resample_keeps_classified_vegetation_thick():
    rng = np.random.default_rng(0)
    hedge = np.c_[rng.uniform(0, 70, (4900, 2)), rng.normal(0, 2.5, 4900)]
    actual = upsample(pointup.PointCloud(hedge, {"classification": np.full(4900, 4)}), resample=True).cloud
    assert actual.points[:, 2].std() > 0.55 * 2.5


def test_resample_keeps_both_sides_of_a_thin_wall():
    rng = np.random.default_rng(0)
    wall = np.c_[rng.uniform(0, 70, (4900, 2)), 2.5 * rng.integers(2, size=4900)]
    actual = upsample(wall, resample=True).cloud.points
    assert np.median(np.abs(actual[:, 2] - 1.25)) == pytest.approx(1.25, abs=0.1)


def test_foliage_stays_inside_its_hull():
    crown = np.random.default_rng(0).normal(size=(2000, 3))
    assert np.mean(Delaunay(crown).find_simplex(get_generated(upsample(crown)).points) < 0) < 0.003


def test_smooth_terrain_is_accurate_at_its_boundary():
    xy = np.random.default_rng(0).uniform(0, 25, (2500, 2))
    actual = get_generated(upsample(np.c_[xy, 2 * np.sin(xy[:, 0] / 9 + xy[:, 1] / 13)])).points
    errors = np.abs(actual[:, 2] - 2 * np.sin(actual[:, 0] / 9 + actual[:, 1] / 13))
    assert errors.max() < 0.02


def test_uncertainty_follows_the_error_in_the_units_of_the_cloud():
    sphere = SPHERE.sample_even(2000)
    noise = np.random.default_rng(0).normal(0, 0.02, sphere.shape) * (sphere[:, :1] > 0)
    actual = upsample(100 * (sphere + noise), uncertainty=True).cloud
    uncertainty, errors = actual.attributes["uncertainty"], 100 * SPHERE.compute_distance(actual.points / 100)
    assert uncertainty.dtype == np.float32
    assert not uncertainty[:2000].any()
    noisy_mask, clean_mask = (
        actual.attributes["synthetic"] & (sign * actual.points[:, 0] > 20) for sign in (1, -1)
    )
    assert uncertainty[noisy_mask].mean() == pytest.approx(errors[noisy_mask].mean(), rel=0.5)
    assert 0 < uncertainty[clean_mask].mean() < 0.2 * uncertainty[noisy_mask].mean()


def test_invalid_values_are_not_interpolated():
    points = SQUARE.sample_even(500)
    invalid_mask = np.arange(500) % 5 == 0
    attributes = {
        "color": np.where(invalid_mask, 0, 200).astype(np.uint8)[:, None].repeat(3, axis=1),
        "isColorInvalid": invalid_mask.astype(np.uint8),
        "intensity": np.where(invalid_mask, np.nan, 7),
        "key_point": np.ones(500, bool),
    }
    actual = get_generated(upsample(pointup.PointCloud(points, attributes), "fast")).attributes
    assert_array_equal(actual["color"][:, 0], np.where(actual["isColorInvalid"], 0, 200))
    assert_array_equal(actual["intensity"], np.where(actual["isColorInvalid"], np.nan, 7))
    assert not actual["key_point"].any()


def test_method_selects_the_neighborhoods_of_a_sweep():
    sweep = simulate_sweep(make_street(), firing_count=300)
    assert upsample(sweep, "fast", method="surface").method == "surface"
    actual = upsample(sweep, bounds=(0, -99, 99, 99))
    assert actual.method == "sweep"
    assert len(actual.cloud) == len(sweep) + 3 * np.count_nonzero(sweep[:, 0] >= 0)
    assert get_generated(actual).points[:, 0].min() > -1
    with pytest.raises(InputError, match="sweep"):
        upsample(np.random.default_rng(0).normal(size=(500, 3)), method="sweep")
