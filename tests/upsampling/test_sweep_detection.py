"""Sweeps are told from other clouds."""

import numpy as np
import pytest
from street import GROUND_Z, ROAD, Box, make_street, simulate_sweep

from pointup.cloud import Grid, PointCloud
from pointup.errors import InputError
from pointup.upsampling.sweep.method import find_sweep, get_ring_labels

pytestmark = pytest.mark.filterwarnings("error")

STREET = make_street()
WALL = Box((12, -30, GROUND_Z), (13, 30, 20))


def sample_grid(surface, column_count, row_count):
    """Evaluate `surface(u, v)` on a grid, with u from 0 to 2 pi and v from -1 to 1."""
    u, v = np.meshgrid(
        np.arange(column_count) * 2 * np.pi / column_count, (np.arange(row_count) + 0.5) * 2 / row_count - 1
    )
    return np.column_stack(np.broadcast_arrays(*surface(u.ravel(), v.ravel())))


def revolve_profile(angle, radius, height):
    return radius * np.cos(angle), radius * np.sin(angle), height


def evaluate_sphere(u, v):
    return revolve_profile(u, np.cos(v * np.pi / 2), np.sin(v * np.pi / 2))


def evaluate_torus(u, v):
    return revolve_profile(u, 1 + 0.4 * np.cos(v * np.pi), 0.4 * np.sin(v * np.pi))


def simulate_depth_image():
    rays = sample_grid(lambda u, v: (1, (u / np.pi - 1) * 0.8, v * 0.6), 160, 120)
    origins = np.zeros_like(rays)
    return rays * np.minimum(ROAD.intersect_rays(origins, rays), WALL.intersect_rays(origins, rays))[:, None]


def simulate_tripod_scan():
    points = simulate_sweep([ROAD, WALL], np.arange(-45, 30, 0.25), 360, staggered=False)
    return points[np.abs(np.arctan2(points[:, 1], points[:, 0])) < np.radians(40)]


NON_SWEEP_FACTORIES = {
    "eight points": lambda: np.random.default_rng(0).random((8, 3)),
    "gaussian": lambda: np.random.default_rng(0).normal(size=(2048, 3)),
    "line": lambda: np.outer(np.arange(-500.0, 500), [1, 2, 3]),
    "lattice": lambda: np.indices((13, 13, 13)).reshape(3, -1).T - 6.0,
    "sphere": lambda: sample_grid(evaluate_sphere, 200, 20),
    "ellipsoid": lambda: sample_grid(evaluate_sphere, 200, 20) * [1, 1.5, 0.8],
    "cylinder": lambda: sample_grid(lambda u, v: revolve_profile(u, 1, v), 300, 12),
    "torus": lambda: sample_grid(evaluate_torus, 300, 16),
    "plane through the origin": lambda: sample_grid(lambda u, v: (u - 3, v, 0), 300, 12),
    "plane below the origin": lambda: sample_grid(lambda u, v: (u - 3, 3 * v, -1), 60, 60),
    "survey tile": lambda: sample_grid(lambda u, v: (636000 + 50 * u, 849000 + 150 * v, 400), 300, 40),
    "depth image": simulate_depth_image,
    "two rows of a depth image": lambda: simulate_depth_image()[60 * 160 : 62 * 160],
    "one ring": lambda: simulate_sweep(STREET, [-5]),
    "static scan": lambda: simulate_sweep([ROAD, WALL], np.arange(-45, 45, 0.4), 900, staggered=False),
    "tripod scan in vertical lines": simulate_tripod_scan,
    "merged scans": lambda: np.concatenate(
        [simulate_sweep(STREET) + translation for translation in np.diag([4, 2, 0.5])]
    ),
    "sweep with its origin on the ground": lambda: simulate_sweep(STREET) - [0, 0, GROUND_Z],
}


@pytest.mark.parametrize("name", NON_SWEEP_FACTORIES)
def test_find_sweep_rejects_other_clouds(name):
    assert find_sweep(NON_SWEEP_FACTORIES[name](), None) is None


@pytest.mark.parametrize(("beams", "firing_count", "fraction"), [(4, 300, 1), (16, 256, 1), (8, 1200, 0.3)])
def test_find_sweep_accepts_small_sweeps(beams, firing_count, fraction):
    points = simulate_sweep(STREET, beams, firing_count)
    assert find_sweep(points[np.random.default_rng(0).random(len(points)) < fraction]) is not None


def test_find_sweep_rejects_a_depth_image_with_its_rows():
    assert find_sweep(simulate_depth_image(), None, np.repeat(np.arange(120), 160)) is None


def test_find_sweep_accepts_a_static_scan_if_required():
    assert find_sweep(NON_SWEEP_FACTORIES["static scan"](), required=True).isolated_mask.mean() < 0.01


@pytest.mark.parametrize("name", NON_SWEEP_FACTORIES)
def test_find_sweep_returns_a_surface_or_names_the_cause_if_required(name):
    try:
        actual = find_sweep(NON_SWEEP_FACTORIES[name](), required=True)
    except InputError as error:
        actual = str(error)
    if isinstance(actual, str):
        assert actual.startswith("expected one sweep of a spinning LiDAR, but")
    else:
        assert np.isfinite(actual.cells.extents).all()
        assert actual.cells.heights.any()


def test_find_sweep_names_the_sensor_option_if_required():
    with pytest.raises(InputError, match="--sensor"):
        find_sweep(np.random.default_rng(0).normal(size=(2048, 3)), required=True)


def test_find_sweep_uses_ring_labels_where_rings_are_too_sparse_to_trace():
    beams = np.linspace(-15, 5, 64)
    points = simulate_sweep(STREET, beams, 1000, seed=1)
    points = points[np.random.default_rng(0).random(len(points)) < 0.07]
    elevations = np.degrees(np.arcsin(points[:, 2] / np.linalg.norm(points, axis=1)))
    assert find_sweep(points) is None
    assert find_sweep(points, None, np.abs(elevations[:, None] - beams).argmin(axis=1)) is not None


@pytest.mark.parametrize("label_count", [1, 16])
def test_find_sweep_ignores_labels_that_are_not_rings(label_count):
    points = simulate_sweep(STREET, 32)
    actual = find_sweep(points, None, np.random.default_rng(0).integers(label_count, size=len(points)))
    np.testing.assert_array_equal(actual.cells.extents, find_sweep(points).cells.extents)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"grid": Grid((2, 3), np.array([0, 2, 5]))}, [0, 0, 1]),
        ({"grid": Grid((3, 2), np.array([0, 3, 5]))}, [0, 1, 1]),
        ({"attributes": {"ring": np.float32([3, 1, 2])}}, [3, 1, 2]),
        ({"attributes": {"Laser_ID": np.uint8([3, 1, 2])}}, [3, 1, 2]),
        ({"attributes": {"ring": np.array([3, np.nan, 2])}}, None),
        ({"attributes": {"intensity": np.array([3, 1, 2])}}, None),
    ],
)
def test_get_ring_labels_reads_the_grid_or_an_attribute(fields, expected):
    np.testing.assert_array_equal(get_ring_labels(PointCloud(np.eye(3), **fields)), expected)
