"""Local frames, normals and hull constraints match their reference definitions."""

import numpy as np
import pytest
from scipy.spatial import Delaunay, KDTree
from shapes import SQUARE, TORUS

from pointup.ops.boundary import clamp_to_local_hull
from pointup.ops.graph import average_over_neighbors, build_graph, compute_offsets, has_masked_neighbor
from pointup.ops.kdtree import build_flat_kdtree
from pointup.ops.normals import compute_eigenvectors_3x3, estimate_normals
from pointup.ops.preprocess import MAX_INLIER_DISTANCE_RATIO, _detect_outliers


def build_knn_graph(points):
    neighbors = KDTree(points).query(points, range(2, 18))[1].astype(np.int32)
    return build_graph(points, neighbors, compute_offsets(points, neighbors, points))


@pytest.mark.parametrize(
    "eigenvalues", [(3, 2, 1), (1, 1, 0), (1, 0, 0), (1, 1, 1), (0, 0, 0), (1e20, 1e15, 1)]
)
def test_eigenvectors_diagonalize_in_decreasing_order(eigenvalues):
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 3, 3)))[0]
    matrices = rotations * eigenvalues @ rotations.mT
    actual = compute_eigenvectors_3x3(matrices)
    np.testing.assert_allclose(actual @ actual.mT, np.broadcast_to(np.eye(3), actual.shape), atol=1e-12)
    assert np.abs(actual @ matrices @ actual.mT - np.diag(eigenvalues)).max() <= 1e-8 * max(eigenvalues)


def test_estimate_normals_matches_svd_far_from_the_origin():
    neighborhoods = np.random.default_rng(0).normal(size=(100, 12, 3)) * [1, 0.1, 2] + 4e6
    expected = np.linalg.svd(neighborhoods - neighborhoods.mean(1, keepdims=True)).Vh[:, 2]
    np.testing.assert_allclose(np.abs((estimate_normals(neighborhoods) * expected).sum(1)), 1, atol=1e-9)


def test_graph_scales_averages_and_normals_match_their_definitions():
    points = TORUS.sample_random(500, np.random.default_rng(0))
    distances, indices = KDTree(points).query(points, 17)
    graph = build_knn_graph(points)
    np.testing.assert_allclose(graph.local_scale, distances[:, 1:].mean(1)[indices].mean(1), rtol=1e-5)
    np.testing.assert_allclose(
        average_over_neighbors(points[:, 0], graph.neighbors, 2), points[indices, 0].mean(1)[indices].mean(1)
    )
    all_weights = np.exp(-((distances / graph.local_scale[:, None]) ** 2))
    for frame, neighborhood, weights in zip(graph.frames, points[indices], all_weights, strict=True):
        expected = np.linalg.eigh(np.cov(neighborhood.T, aweights=weights))[1][:, 0]
        assert abs(frame[2] @ expected) > 0.9999


def test_compute_offsets_keeps_precision_far_from_the_origin():
    rng = np.random.default_rng(0)
    points, query_points = rng.random((50, 3)) + 4e6, rng.random((20, 3)) + 4e6
    indices = rng.integers(50, size=(20, 4))
    expected = 2 * (points[indices] - query_points[:, None])
    np.testing.assert_allclose(compute_offsets(points, indices, query_points, 0.5), expected, 1e-6)


def test_clamp_to_local_hull_moves_exactly_the_outside_points_inside():
    rng = np.random.default_rng(0)
    points, query_points = SQUARE.sample_random(17, rng), SQUARE.sample_random(500, rng) * 2 - [0.5, 0.5, 0]
    tree, hull = KDTree(points), Delaunay(points[:, :2])
    actual, graph = query_points.copy(), build_knn_graph(points)
    moved_indices = clamp_to_local_hull(
        actual, tree.query(query_points)[1], build_flat_kdtree(points), graph, np.ones(17, bool)
    )
    inside_mask = hull.find_simplex(query_points[:, :2]) >= 0
    np.testing.assert_array_equal((actual == query_points).all(axis=1), inside_mask)
    np.testing.assert_array_equal(moved_indices, np.flatnonzero(~inside_mask))
    assert (hull.find_simplex(actual[:, :2]) >= 0).all()


def test_has_masked_neighbor_equals_its_definition():
    rng = np.random.default_rng(0)
    mask, neighbors = rng.random(300) < 0.05, rng.integers(0, 300, (200, 16), np.int32)
    np.testing.assert_array_equal(has_masked_neighbor(mask, neighbors), mask[neighbors].any(axis=1))


def test_detect_outliers_compares_with_the_upper_median_of_the_neighbors():
    rng = np.random.default_rng(0)
    distances, neighbors = rng.lognormal(0, 1, 500), rng.integers(0, 500, (500, 16), np.int32)
    expected = distances > MAX_INLIER_DISTANCE_RATIO * np.sort(distances[neighbors])[:, 8]
    assert expected.any()
    np.testing.assert_array_equal(_detect_outliers(distances, neighbors, np.arange(0, 500, 2)), expected[::2])
