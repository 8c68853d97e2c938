"""The terrain of a classified cloud, as a lower bound for the points that other classes generate."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.kdtree import build_kdtree
from pointup.ops.preprocess import InlierGraph
from pointup.ops.vectors import dot

TERRAIN_NEIGHBOR_COUNT = 8
SLOPE_REGULARIZATION = 1e-3  # relative to the horizontal variance; keeps the fit to collinear points level
CHUNK_SIZE = 1 << 15  # planes fitted at a time, to bound memory


class TerrainFloor:
    """A plane below each point of `graph`, fitted to the horizontally nearest (T, 3) `terrain_points`."""

    def __init__(self, terrain_points: Array, graph: InlierGraph, cloud_size: int) -> None:
        tree = build_kdtree(terrain_points[:, :2])
        self._points = graph.points
        self._slopes, heights = np.empty((len(graph.points), 2)), np.empty(len(graph.points))
        for start in range(0, len(graph.points), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            knn_indices = tree.query(
                graph.points[chunk, :2], range(1, min(TERRAIN_NEIGHBOR_COUNT, tree.n) + 1)
            )[1]
            offsets = terrain_points[knn_indices] - graph.points[chunk, None]
            self._slopes[chunk], heights[chunk] = _fit_planes(offsets)
        # Where input points lie below the terrain, as in a tunnel or under an overhang, so does the floor.
        min_heights = np.minimum(heights, 0)
        for neighbor_indices in graph.neighbors.T:
            np.minimum(min_heights, heights[neighbor_indices], out=min_heights)
        self._floor_z = graph.points[:, 2] - heights + min_heights
        self._graph_indices = np.zeros(cloud_size, np.int32)
        self._graph_indices[graph.indices] = np.arange(len(graph.indices))

    def lift_points(self, points: Array, nearest_indices: Array) -> None:
        """Raise the (M, 3) `points` in place to the floor of their nearest input points, by cloud index."""
        indices = self._graph_indices[nearest_indices]
        floor_z = self._floor_z[indices] + dot(
            points[:, :2] - self._points[indices, :2], self._slopes[indices]
        )
        np.maximum(points[:, 2], floor_z, out=points[:, 2])


def _fit_planes(offsets: Array) -> tuple[Array, Array]:
    """Fit planes to (N, K, 3) `offsets`. Return their (N, 2) slopes, and the (N,) heights of 0 above them."""
    squared_distances = dot(offsets[..., :2], offsets[..., :2])
    weights = 1 / (squared_distances + 0.1 * squared_distances[:, -1:] + 1e-100)
    weights /= weights.sum(axis=1, keepdims=True)
    centroids = np.einsum("nk,nkx->nx", weights, offsets)
    centered = offsets - centroids[:, None]
    moments = (centered[..., :2] * weights[..., None]).mT @ centered
    ridge = SLOPE_REGULARIZATION * (moments[:, 0, 0] + moments[:, 1, 1]) + 1e-100
    slopes = np.linalg.solve(moments[..., :2] + ridge[:, None, None] * np.eye(2), moments[..., 2:])[..., 0]
    return slopes, dot(slopes, centroids[:, :2]) - centroids[:, 2]
