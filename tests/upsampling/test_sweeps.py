"""Spinning LiDAR sweeps are upsampled between their rings on the true surfaces."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from shapes import compute_distances, compute_nn_distances
from street import GROUND_Z, ROAD, SENSORS, Box, Pole, compute_distance_to_solids, make_street, simulate_sweep

from pointup.errors import InputError
from pointup.upsampling import blocks
from pointup.upsampling.method import GeneratedPoints, OptionalOutputs, SamplingTarget
from pointup.upsampling.pipeline import generate_points
from pointup.upsampling.sweep.method import find_sweep
from pointup.upsampling.sweep.sampling import SweepMethod, estimate_output_count

pytestmark = pytest.mark.filterwarnings("error")

STREET = make_street()
WALL = Box((12, -30, GROUND_Z), (13, 30, 20))
CAR = Box((6, -1, GROUND_Z), (8, 1, 0.2))
UNEVEN_BEAMS = np.r_[-25, -15.6, -11.3, -8.8, -7.3, -6.1, -5.3, -4.7, -4:2:0.67, 3.3, 4.7, 7, 10.3, 15]


def generate(points, count=None, spacing=None, resample=False, seed=0, sensor=None, labels=None, mask=None):
    """Concatenate all generated blocks. The default is three generated points per input point."""
    if count is None and spacing is None:
        count = 3 * len(points)
    target = SamplingTarget(count, spacing, resample, seed)
    method = SweepMethod(find_sweep(points, sensor, labels), target, mask)
    results = generate_points(method, 1, OptionalOutputs(core_normals=True, uncertainty=True))
    return GeneratedPoints(*map(np.concatenate, zip(*(result[:7] for result in results), strict=True)))


def compute_outlier_rate(points, solids=STREET):
    return np.mean(compute_distance_to_solids(solids, points[:: 1 + len(points) // 20_000]) > 0.15)


def has_points_in_free_space(points, min_x, max_x):
    """Check for points above the ground, straight ahead, between surfaces at `min_x` and `max_x`."""
    x, y, z = points.T
    return ((x > min_x + 0.1) & (x < max_x - 0.1) & (np.abs(y) < 4) & (z > GROUND_Z + 0.5)).any()


def compute_elevations(points):
    return np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1)))


def compute_azimuths(points):
    return np.degrees(np.arctan2(points[:, 1], points[:, 0]))


@pytest.fixture(scope="module")
def street_points():
    return simulate_sweep(STREET)


@pytest.fixture
def wall_points():
    return simulate_sweep([ROAD, WALL], max_range=30)


def test_sweep_covers_ground_and_wall_but_not_occluded_space():
    solids = [ROAD, WALL, CAR]
    beams = np.linspace(-40, 5, 16)  # the lowest beam hits the ground at 2 m
    points = simulate_sweep(solids, beams, noise=0.005, max_range=50)
    actual = generate(points).points

    assert np.mean(np.abs(compute_elevations(actual)[:, None] - beams).min(axis=1) > 0.1) > 0.99
    assert compute_outlier_rate(actual, solids) < 0.001
    assert not has_points_in_free_space(actual, 8, 12)
    held_out = simulate_sweep(solids, (beams[1:] + beams[:-1]) / 2, noise=0, max_range=50)
    assert np.median(compute_distances(held_out, actual) / compute_distances(held_out, points)) < 0.2


@pytest.mark.parametrize(
    ("beams", "firing_count"),
    [(4, 900), (8, 900), (16, 900), (32, 900), (64, 1400), (128, 2600), (UNEVEN_BEAMS, 1200)],
)
def test_sweep_supports_any_beam_layout(beams, firing_count):
    points = simulate_sweep(STREET, beams, firing_count)
    actual = generate(points).points
    assert compute_outlier_rate(actual) < 0.01
    held_out = simulate_sweep(STREET, np.linspace(-23.5, 7.5, 23), 100, noise=0)
    assert np.mean(compute_distances(held_out, actual) < compute_distances(held_out, points)) > 0.6


@pytest.mark.parametrize("name", SENSORS)
def test_sweep_supports_commercial_sensors(name):
    beams, firing_count = SENSORS[name]
    solids = STREET[:1] + STREET[7:10] + STREET[25:31]
    points = simulate_sweep(solids, beams, firing_count, staggered=not name.startswith("Ouster"))
    actual = generate(points).points
    assert compute_outlier_rate(actual, solids) < 0.01
    held_out = simulate_sweep(solids, (beams[1:] + beams[:-1]) / 2, 50, noise=0)
    assert np.median(compute_distances(held_out, actual) / compute_distances(held_out, points)) < 0.65


@pytest.mark.parametrize("thinning", ["random", "voxel"])
def test_sweep_supports_uneven_thinning_along_rings(thinning):
    points = simulate_sweep(STREET, 32, 2000)
    if thinning == "random":
        points = points[np.random.default_rng(0).random(len(points)) < 0.25]
    else:
        points = points[np.unique(np.floor(points / 0.15), axis=0, return_index=True)[1]]
    actual = generate(points).points
    assert compute_outlier_rate(actual) < 0.015
    held_out = simulate_sweep(STREET, np.linspace(-23.5, 7.5, 23), 100, noise=0)
    assert np.median(compute_distances(held_out, actual) / compute_distances(held_out, points)) < 0.6


def test_sweep_supports_indoor_ranges():
    furniture = [Box((0.6, -0.5, -0.8), (1.2, 0.4, -0.1)), Box((-1.5, 0.8, -0.8), (-1, 1.3, 1))]
    walls = [
        Box(*np.roll([(x, -4, -4), (x + 0.1, 4, 4)], axis, 1))
        for axis, x in [(0, -2), (0, 3), (1, -1.5), (1, 2), (2, -0.9)]
    ]
    solids = furniture + walls
    actual = generate(simulate_sweep(solids, *SENSORS["Hesai Pandar40P"], noise=0.005)).points
    assert np.mean(compute_distance_to_solids(solids, actual[::10]) > 0.02) < 0.01


def test_sweep_uses_ring_labels_to_preserve_a_hole_in_most_of_a_ring():
    beams = np.linspace(-7, 8, 16)
    points = simulate_sweep([ROAD, WALL], beams, max_range=30)
    rings = np.abs(compute_elevations(points)[:, None] - beams).argmin(axis=1)
    keep_mask = (rings != 8) | (compute_azimuths(points) > 45)
    labels = np.random.default_rng(0).permutation(16)[rings]  # firing order
    actual = generate(points[keep_mask], labels=labels[keep_mask]).points
    actual = actual[np.abs(compute_azimuths(actual)) < 40]
    assert 0.45 < np.abs(compute_elevations(actual) - beams[8]).min() < 0.6


@pytest.mark.parametrize("resample", [False, True])
def test_sweep_generates_nothing_from_near_zero_returns(street_points, resample):
    rng = np.random.default_rng(0)
    points, missing_mask = street_points.copy(), rng.random(len(street_points)) < 0.3
    points[missing_mask] *= (rng.uniform(0.001, 0.3, len(points)) / np.linalg.norm(points, axis=1))[
        missing_mask, None
    ]
    actual = generate(points, resample=resample).points
    assert np.linalg.norm(actual, axis=1).min() > 1
    assert compute_outlier_rate(actual) < 0.01
    assert find_sweep(points).isolated_mask[missing_mask].all()


@pytest.mark.parametrize("options", [{"count": 5000}, {"count": 5000, "resample": True}, {"spacing": 0.1}])
def test_sweep_generates_only_from_the_selected_points(wall_points, options):
    actual = generate(wall_points, mask=wall_points[:, 1] > 5, **options).points
    assert len(actual) == options.get("count", len(actual)) > 1000
    assert np.quantile(actual[:, 1], 0.01) > 4.5


def test_sweep_rejects_a_selection_with_no_surface(wall_points):
    with pytest.raises(InputError, match="none of the selected points"):
        generate(wall_points, mask=np.zeros(len(wall_points), bool))


@pytest.mark.parametrize(("beams", "noise", "seed"), [(16, 0.03, 1), (24, 0.005, 2), (48, 0.015, 3)])
def test_sweep_uncertainty_is_calibrated(beams, noise, seed):
    solids = make_street(seed)
    generated = generate(simulate_sweep(solids, beams, noise=noise, seed=seed), 30_000)
    actual, expected = generated.uncertainty, compute_distance_to_solids(solids, generated.points)
    assert actual.dtype == np.float32
    for indices in np.split(np.argsort(actual), [15_000, 27_000]):
        assert 0.6 < actual[indices].mean() / expected[indices].mean() < 1.5
    assert expected[actual > np.quantile(actual, 0.99)].mean() > 4 * expected.mean()


def test_sweep_ignores_point_order(street_points):
    actual = generate(np.random.default_rng(0).permutation(street_points)).points
    expected = generate(street_points).points
    assert np.mean(compute_distances(actual, expected)) < 0.05
    assert compute_outlier_rate(actual) < 0.01


@pytest.mark.parametrize("tilt_degrees", [20, 90])
def test_sweep_in_another_frame_needs_only_the_sensor_position(street_points, tilt_degrees):
    rotation = Rotation.from_euler("xz", [tilt_degrees, 40], degrees=True)
    sensor = np.array([256000, 3935300, 80.0])
    points = rotation.apply(street_points) + sensor
    assert find_sweep(points, None) is None
    assert compute_outlier_rate(rotation.inv().apply(generate(points, sensor=sensor).points - sensor)) < 0.01


def test_sweep_is_scale_equivariant(street_points):
    actual, expected = generate(street_points * 1000).points, generate(street_points).points * 1000
    assert np.allclose(actual, expected, atol=0.01)


def test_sweep_supports_an_exact_noiseless_grid():
    assert compute_outlier_rate(generate(simulate_sweep(STREET, noise=0, staggered=False)).points) < 0.01


def test_sweep_supports_motion_compensation():
    assert compute_outlier_rate(generate(simulate_sweep(STREET, 32, travel=0.8)).points) < 0.01


def test_sweep_stays_inside_a_cropped_field_of_view(street_points):
    actual = generate(street_points[np.abs(compute_azimuths(street_points) - 60) < 35]).points
    assert compute_outlier_rate(actual) < 0.01
    assert np.abs(compute_azimuths(actual) - 60).max() < 35.5


def test_sweep_keeps_dual_return_surfaces_separate():
    fence = Box((6, -8, GROUND_Z), (6.01, 8, 3))
    first_returns, last_returns = simulate_sweep([ROAD, WALL, fence]), simulate_sweep([ROAD, WALL])
    actual = generate(np.unique(np.concatenate([first_returns, last_returns]), axis=0)).points
    assert not has_points_in_free_space(actual, 6, 12)
    frontal_points = actual[(np.abs(compute_azimuths(actual)) < 40) & (compute_elevations(actual) > -5)]
    assert 0.35 < np.mean(frontal_points[:, 0] < 9) < 0.65


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("count", [1, 173, 32_768, 250_001])
def test_sweep_generates_the_exact_count_in_bounded_blocks(monkeypatch, street_points, count, resample):
    monkeypatch.setattr(blocks, "MAX_BLOCK_OUTPUT_POINTS", 32_768)
    method = SweepMethod(find_sweep(street_points, None), SamplingTarget(count, None, resample, 0))
    results = list(generate_points(method, 1, OptionalOutputs()))
    assert sum(len(result.points) for result in results) == count
    assert max(len(result.points) for result in results) <= 32_768
    assert sum(len(result.core_indices) for result in results) == len(street_points)


def test_sweep_output_is_determined_by_the_seed(street_points):
    expected = generate(street_points, seed=1).points
    assert np.array_equal(generate(street_points, seed=1).points, expected)
    assert not np.array_equal(generate(street_points, seed=2).points, expected)


@pytest.mark.parametrize("resample", [False, True])
def test_sweep_spacing_is_independent_of_range(wall_points, resample):
    actual = generate(wall_points, spacing=0.1, resample=resample).points
    assert len(actual) == estimate_output_count(find_sweep(wall_points, None), 0.1, resample)
    nn_distances, ranges = compute_nn_distances(actual), np.linalg.norm(actual, axis=1)
    for mask in (ranges < 9, ranges > 15):
        assert 0.075 < np.median(nn_distances[mask]) < 0.11


def test_sweep_resampling_covers_the_input_rings(street_points):
    resampled, default = (
        compute_distances(
            street_points[::10], generate(street_points, 4 * len(street_points), resample=resample).points
        )
        for resample in (True, False)
    )
    assert np.median(resampled) < 0.8 * np.median(default)


def test_sweep_preserves_holes_and_boundaries(wall_points):
    def is_in_window(points, margin):  # the window removes part of one ring
        azimuths, elevations = compute_azimuths(points), compute_elevations(points)
        return (np.abs(azimuths) < 10 - margin) & (np.abs(elevations - 1.6) < 2 - margin)

    actual = generate(wall_points[~is_in_window(wall_points, 0)], 20 * len(wall_points)).points
    assert not is_in_window(actual, 0.5).any()
    assert -24.01 < compute_elevations(actual).min() < compute_elevations(actual).max() < 8.01


@pytest.mark.parametrize("resample", [False, True])
def test_sweep_generates_nothing_from_outliers(wall_points, resample):
    outlier_indices = np.flatnonzero(compute_elevations(wall_points) > -6)[::97]
    wall_points[outlier_indices] *= 0.7
    actual = generate(wall_points, 10 * len(wall_points), resample=resample).points
    near_outlier_count = np.sum(compute_distances(actual, wall_points[outlier_indices]) < 0.3)
    assert near_outlier_count == 0


@pytest.mark.parametrize("resample", [False, True])
def test_sweep_is_robust_to_uniform_outliers(street_points, resample):
    outliers = np.random.default_rng(0).uniform([-30, -8, 1], [30, 8, 15], (len(street_points) // 10, 3))
    actual = generate(np.concatenate([street_points, outliers]), resample=resample).points
    assert compute_outlier_rate(actual) < 0.005


def test_sweep_is_robust_to_a_cluster_of_near_duplicates(street_points):
    cluster = street_points[5000] + np.random.default_rng(0).normal(0, 1e-6, (5000, 3))
    actual = generate(np.concatenate([street_points, cluster])).points
    assert compute_outlier_rate(actual) < 0.01
    assert np.mean(np.linalg.norm(actual - street_points[5000], axis=1) < 0.3) < 0.01


def test_sweep_does_not_flatten_foliage(wall_points):
    def is_in_bush(points):
        return (np.abs(compute_azimuths(points)) < 20) & (compute_elevations(points) > -6)

    foliage_mask = is_in_bush(wall_points)
    wall_points[foliage_mask] *= np.random.default_rng(0).uniform(0.5, 0.8, (foliage_mask.sum(), 1))
    actual = generate(wall_points).points
    actual = actual[is_in_bush(actual) & (actual[:, 0] < 11)]
    assert len(actual) < 2 * foliage_mask.sum()
    assert actual[:, 0].std() > 0.8 * wall_points[foliage_mask, 0].std()


def test_sweep_does_not_connect_the_ego_vehicle_to_the_ground():
    solids = [ROAD, Box((-1, -0.8, -0.4), (1, 0.8, -0.3))]
    actual = generate(simulate_sweep(solids, 32, travel=0.5), 200_000).points
    assert compute_distance_to_solids(solids, actual).max() < 0.5


def test_sweep_upsamples_a_pole_thinner_than_the_azimuth_step():
    pole = Pole((8, 0), 0.02, 3)
    solids = [ROAD, WALL, pole]
    points = simulate_sweep(solids, [-20, -16, -12, *range(-8, 9, 2)], max_range=30)
    actual = generate(points).points
    assert np.sum(pole.compute_distance(actual) < 0.06) > np.sum(pole.compute_distance(points) < 0.06)
    assert compute_outlier_rate(actual, solids) < 0.01


def test_sweep_interpolates_from_nearby_points_of_one_surface():
    points = simulate_sweep([ROAD, WALL, CAR], max_range=30)
    actual = generate(points)
    assert np.allclose(actual.knn_weights.sum(axis=1), 1, atol=1e-6)
    assert actual.knn_weights.min() >= 0
    parent_distances = np.linalg.norm(points[actual.knn_indices[:, 0]] - actual.points, axis=1)
    assert np.mean(parent_distances < compute_distances(actual.points, points) + 0.05) > 0.9
    car_mask, wall_mask = (
        (solid.compute_distance(points) < 0.1)[actual.knn_indices] & (actual.knn_weights > 0)
        for solid in (CAR, WALL)
    )
    assert not (car_mask.any(axis=1) & wall_mask.any(axis=1)).any()


def test_sweep_normals_match_the_surfaces_and_face_the_sensor(wall_points):
    generated = generate(wall_points)
    for points, actual in (wall_points[generated.core_indices], generated.core_normals), generated[:2]:
        wall_mask = WALL.compute_distance(points) < ROAD.compute_distance(points)
        expected = np.where(wall_mask[:, None], [-1, 0, 0], [0, 0, 1])
        assert actual.dtype == np.float32
        assert np.allclose(np.linalg.norm(actual, axis=1), 1, atol=1e-5)
        assert np.mean((actual * expected).sum(axis=1) > np.cos(np.radians(15))) > 0.95
