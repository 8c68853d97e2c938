"""Removal of duplicate points and of outliers."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.covariance import compute_sphericities
from pointup.ops.dispatch import compute_quantile
from pointup.ops.graph import NEIGHBOR_COUNT, average_over_neighbors, has_masked_neighbor
from pointup.ops.jit import kernel
from pointup.ops.kdtree import FlatKDTree, build_flat_kdtree, gather_ball
from pointup.ops.neighbors import find_knn, find_subset_knn

HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
MAX_INLIER_DISTANCE_RATIO = 3.0  # a point's mean kNN distance over the median of its neighbors'
MAX_OUTLIER_PASSES = 4  # outliers mask each other, so removing some exposes more
MIN_SCATTER_DISTANCE_RATIO = 3.5  # mean kNN distance over that of the nearest surface
MIN_SCATTER_SPHERICITY = 0.25


class InlierGraph(NamedTuple):
    indices: Array  # (N,) of the inliers in the original points
    points: Array  # (N, 3)
    neighbors: Array  # (N, K) int32 indices into `points`, nearest first
    mean_knn_distance: Array  # (N,)


def find_unique_indices(points: Array) -> Array:
    """Return the ascending indices of the first occurrence of each distinct row of (N, 3) `points`."""
    hashes = _hash_points(points)  # hashes sort much faster than rows, so only collisions are compared
    if np.diff(np.sort(hashes)).all():  # several times faster than argsort
        return np.arange(len(points))
    order = np.argsort(hashes)
    collision_mask = np.diff(hashes[order]) == 0
    colliding_indices = np.union1d(order[1:][collision_mask], order[:-1][collision_mask])
    colliding_indices = colliding_indices[np.lexsort(points[colliding_indices].T)]
    unique_mask = np.ones(len(points), bool)
    unique_mask[colliding_indices] = np.diff(points[colliding_indices], axis=0, prepend=np.inf).any(axis=1)
    return np.flatnonzero(unique_mask)


def count_unique_points(points: Array) -> int:
    """Count the distinct rows of (N, 3) `points`, assuming that their 64-bit hashes do not collide."""
    return int(np.count_nonzero(np.diff(np.sort(_hash_points(points))))) + min(len(points), 1)


def _hash_points(points: Array) -> Array:
    bits = (points + 0.0).view(np.uint64)  # adding zero converts -0.0 to 0.0
    bits ^= bits >> 32
    return bits @ HASH_MULTIPLIERS


def build_inlier_graph(points: Array, threads: int) -> InlierGraph:
    """Build the kNN graph of (N, 3) distinct `points` without their outliers. N must exceed K."""
    return remove_outliers(build_knn_graph(points, threads), threads)


def build_knn_graph(points: Array, threads: int) -> InlierGraph:
    """Build the kNN graph of all (N, 3) distinct `points`. N must exceed K."""
    tree = build_flat_kdtree(points, sort_leaves=True)  # output counts are rounded along this order
    return InlierGraph(tree.order, tree.points, *find_knn(tree, threads))


def remove_outliers(graph: InlierGraph, threads: int) -> InlierGraph:
    """Return `graph` without the points that are far sparser than their neighbors."""
    candidate_indices = np.arange(len(graph.points))
    for _ in range(MAX_OUTLIER_PASSES):
        outlier_indices = _find_outliers(graph, candidate_indices)
        if not 0 < len(outlier_indices) < len(graph.indices) - NEIGHBOR_COUNT:
            break
        graph, candidate_indices = remove_points(graph, outlier_indices, threads)
    return graph


def detect_sparse_scatter(graph: InlierGraph) -> Array:
    """Return the (N,) mask of the points that fill a volume, far more sparsely than the cloud's surfaces.

    Such outliers have only each other as neighbors, so no test of a single neighborhood finds them.
    """
    distances = graph.mean_knn_distance
    sparse_mask = distances > MAX_INLIER_DISTANCE_RATIO * compute_quantile(distances, 0.5)
    if not sparse_mask.any():
        return sparse_mask
    sphericities = average_over_neighbors(
        compute_sphericities(graph.points, graph.neighbors, np.arange(len(distances))), graph.neighbors
    )
    sparse_mask &= sphericities > MIN_SCATTER_SPHERICITY
    if not sparse_mask.any():
        return sparse_mask
    scatter_indices = pending = np.flatnonzero(sphericities > MIN_SCATTER_SPHERICITY)
    surface_distances = average_over_neighbors(distances, graph.neighbors)
    surface_distances[scatter_indices] = np.inf
    known_mask, neighbors = np.isfinite(surface_distances), graph.neighbors.take(pending, axis=0)
    while (front_mask := has_masked_neighbor(known_mask, neighbors)).any():
        surface_distances[pending[front_mask]] = surface_distances[neighbors[front_mask]].min(axis=1)
        known_mask[pending[front_mask]] = True
        pending, neighbors = pending[~front_mask], neighbors.compress(~front_mask, axis=0)
    for _ in range(2):  # the first points that seem to be a surface may be the edge of the scatter
        surface_distances[scatter_indices] = surface_distances[graph.neighbors[scatter_indices]].min(axis=1)
    # Distant vegetation is sparse too, but so is the ground below it.
    return sparse_mask & (distances > MIN_SCATTER_DISTANCE_RATIO * surface_distances)


def thin_points(points: Array, radii: Array, priorities: Array) -> Array:
    """Merge the (N, 3) `points` that are within both of their (N,) `radii`, lowest (N,) priority first.

    Returns:
        (N,) indices of the point that each is merged into. A point that remains has its own index.
    """
    tree, owners = build_flat_kdtree(points), np.empty(len(points), np.int32)
    radii, priorities = radii[tree.order], priorities[tree.order]
    thinned_indices = np.flatnonzero(radii)
    owners[tree.order] = tree.order[
        _assign_owners(tree, radii, thinned_indices[np.argsort(priorities[thinned_indices])])
    ]
    return owners


@kernel
def _assign_owners(tree: FlatKDTree, radii: Array, sequence: Array) -> Array:
    owners, assigned_mask = np.arange(len(radii)), np.zeros(len(radii), np.bool_)
    stack, ball = np.empty(len(tree.children), np.int32), np.empty(len(radii), np.int32)
    for i in sequence:
        if assigned_mask[i]:
            continue
        for j in ball[: gather_ball(tree, i, radii[i], stack, ball)]:
            squared_distance = 0.0
            for axis in range(3):
                squared_distance += (tree.points[j, axis] - tree.points[i, axis]) ** 2
            if not assigned_mask[j] and squared_distance < radii[j] ** 2:
                owners[j], assigned_mask[j] = i, True
    return owners


def _find_outliers(graph: InlierGraph, candidate_indices: Array) -> Array:
    """Return those `candidate_indices` whose mean kNN distance is far above that of their neighbors."""
    return candidate_indices[_detect_outliers(graph.mean_knn_distance, graph.neighbors, candidate_indices)]


@kernel
def _detect_outliers(distances: Array, neighbors: Array, indices: Array) -> Array:
    """Compare with the median over the neighbors by counting, which needs no sort."""
    outlier_mask = np.empty(len(indices), np.bool_)
    for row, i in enumerate(indices):
        denser_count = 0
        for k in range(NEIGHBOR_COUNT):
            denser_count += distances[i] > MAX_INLIER_DISTANCE_RATIO * distances[np.uint32(neighbors[i, k])]
        outlier_mask[row] = denser_count > NEIGHBOR_COUNT // 2
    return outlier_mask


def remove_points(graph: InlierGraph, removed_indices: Array, threads: int) -> tuple[InlierGraph, Array]:
    """Return `graph` without `removed_indices`, and the new indices of the points whose neighbors changed."""
    remaining_indices = np.delete(np.arange(len(graph.indices)), removed_indices)
    indices, points, neighbors, distances = (values.take(remaining_indices, axis=0) for values in graph)
    index_map = np.full(len(graph.indices), -1, np.int32)
    index_map[remaining_indices] = np.arange(len(remaining_indices))
    changed_indices = np.flatnonzero(has_masked_neighbor(index_map < 0, neighbors))
    neighbors = index_map.take(neighbors)
    if len(changed_indices):
        neighbors[changed_indices], distances[changed_indices] = find_subset_knn(
            points, changed_indices, threads
        )
    return InlierGraph(indices, points, neighbors, distances), changed_indices
