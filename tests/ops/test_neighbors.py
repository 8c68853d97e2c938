"""The compiled neighbor searches agree with SciPy's k-d tree."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from shapes import SPHERE, TORUS

from pointup.ops.graph import build_graph, compute_offsets
from pointup.ops.kdtree import build_flat_kdtree, query_flat_kdtree
from pointup.ops.neighbors import (
    INPUT_KNN_COUNT,
    MAX_RADIUS_NEIGHBORS,
    find_input_knn,
    find_knn,
    find_radius_neighbors,
)
from pointup.ops.preprocess import find_unique_indices

CLOUD_FACTORIES = {
    "uniform": lambda rng: SPHERE.sample_even(900),
    "clustered": lambda rng: rng.normal(size=(5000, 3)) ** 5,
    "grid": lambda rng: np.indices((30, 30, 1)).reshape(3, -1).T + 4e6,
    "line": lambda rng: np.outer(rng.random(200), [1, 2, 3]),
    "near-duplicates": lambda rng: np.repeat(rng.random((30, 3)), 10, axis=0) + rng.normal(0, 1e-9, (300, 3)),
    "minimum size": lambda rng: rng.random((17, 3)),
}


@pytest.mark.parametrize("name", CLOUD_FACTORIES)
def test_find_knn_matches_scipy(name):
    tree = build_flat_kdtree(CLOUD_FACTORIES[name](np.random.default_rng(0)))
    neighbors, mean_distances = find_knn(tree, threads=1)
    actual = np.linalg.norm(tree.points[neighbors] - tree.points[:, None], axis=2)
    expected = KDTree(tree.points).query(tree.points, range(2, 18))[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(mean_distances, expected.mean(1), rtol=1e-6)
    assert (np.diff(np.sort(neighbors)) > 0).all()


def test_find_knn_does_not_depend_on_threads():
    tree = build_flat_kdtree(np.random.default_rng(0).normal(size=(26_000, 3)) ** 3)
    np.testing.assert_equal(find_knn(tree, threads=3), find_knn(tree, threads=1))


@pytest.mark.parametrize("name", CLOUD_FACTORIES)
@pytest.mark.parametrize("count", [1, 17])
def test_query_flat_kdtree_matches_scipy(name, count):
    rng = np.random.default_rng(0)
    tree = build_flat_kdtree(CLOUD_FACTORIES[name](rng))
    query_points = rng.choice(tree.points, 300) + rng.normal(size=(300, 3)) ** 5
    indices, distances = query_flat_kdtree(tree, query_points, count)
    expected = KDTree(tree.points).query(query_points, range(1, count + 1))[0]
    np.testing.assert_allclose(distances, expected)
    np.testing.assert_allclose(np.linalg.norm(tree.points[indices] - query_points[:, None], axis=2), expected)


@pytest.mark.parametrize("seed", range(4))
def test_find_radius_neighbors_matches_scipy_and_keeps_the_nearest_on_overflow(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(1500, 3)) ** (1 + 2 * (seed % 2))
    radii = rng.uniform(0.05, 0.4, 1500).astype(np.float32)
    actual, actual_counts = find_radius_neighbors(points, radii)
    distances, expected = KDTree(points).query(points, range(2, MAX_RADIUS_NEIGHBORS + 3))
    expected_counts = (distances < radii[:, None]).sum(axis=1)
    complete_mask = expected_counts <= MAX_RADIUS_NEIGHBORS
    np.testing.assert_array_equal(actual_counts[complete_mask], expected_counts[complete_mask])
    assert all(set(actual[i, :count]) == set(expected[i, :count]) for i, count in enumerate(actual_counts))


def test_find_input_knn_is_exact_for_the_nearest_and_approximate_beyond():
    rng = np.random.default_rng(0)
    points = TORUS.sample_random(800, rng)
    tree, parent_indices = KDTree(points), rng.integers(800, size=3000, dtype=np.int32)
    query_points = points[parent_indices] + rng.normal(0, 0.06, (3000, 3))
    neighbors = tree.query(points, range(2, 18))[1].astype(np.int32)
    graph = build_graph(points, neighbors, compute_offsets(points, neighbors, points))
    actual = find_input_knn(query_points, parent_indices, build_flat_kdtree(points), graph)
    distances, expected = tree.query(query_points, INPUT_KNN_COUNT)
    np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
    assert (actual == expected).mean() > 0.95
    assert (np.linalg.norm(points[actual] - query_points[:, None], axis=2) < 2 * distances).all()


def test_find_unique_indices_returns_first_occurrences():
    points = np.random.default_rng(0).choice([-1.0, -0.0, 0.0, 1.0, 2.0, 1e-300], (2000, 3))
    expected = np.sort(np.unique(points + 0.0, axis=0, return_index=True)[1])
    np.testing.assert_array_equal(find_unique_indices(points), expected)
