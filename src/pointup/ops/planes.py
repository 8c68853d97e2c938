"""Least-squares planes of neighborhoods, and projection onto those that are exact."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import find_indices, take_rows
from pointup.ops.graph import LocalFrameGraph
from pointup.ops.normals import compute_principal_axes
from pointup.ops.vectors import dot

MAX_PLANE_RESIDUAL = 1e-3  # norm of the neighbors' heights, as a fraction of the local scale
CHUNK_SIZE = 1 << 13  # neighborhoods fitted at a time, to bound memory


class PlaneFits(NamedTuple):
    centroids: Array  # (M, 3)
    normals: Array  # (M, 3) unoriented
    deviations: Array  # (M, 3) standard deviations along the principal axes, largest first


def fit_planes(points: Array, neighbors: Array) -> PlaneFits:
    """Fit a plane to each of the (M, K) `neighbors` among the (N, 3) `points`."""
    fits = PlaneFits(*np.empty((3, len(neighbors), 3)))
    for start in range(0, len(neighbors), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        neighborhoods = points[neighbors[chunk]]
        offsets = neighborhoods - neighborhoods[:, :1]
        axes = compute_principal_axes(offsets[:, 1:].copy(), np.ones((len(offsets), offsets.shape[1] - 1)))
        fits.centroids[chunk], fits.normals[chunk] = neighborhoods.mean(axis=1), axes[:, 2]
        fits.deviations[chunk] = (offsets @ axes.mT).std(axis=1)
    return fits


def detect_planar_points(graph: LocalFrameGraph) -> Array:
    """Return the (N,) mask of points whose neighbors all lie in their tangent plane."""
    heights = graph.offsets[..., 2]
    return dot(heights, heights) < MAX_PLANE_RESIDUAL**2


def project_to_planes(
    query_points: Array,
    normals: Array,
    nearest_indices: Array,
    graph: LocalFrameGraph,
    planar_mask: Array,
) -> None:
    """Project each query point whose nearest input point is planar onto that point's tangent plane.

    Args:
        query_points: (M, 3), modified in place.
        normals: (M, 3) normals of the query points, modified in place.
        nearest_indices: (M,) indices of their nearest input points.
        graph: of the N input points.
        planar_mask: (N,) from `detect_planar_points`.
    """
    indices = find_indices(take_rows(planar_mask, nearest_indices))
    nearest_indices, points = nearest_indices[indices], take_rows(query_points, indices)
    normals[indices] = plane_normals = take_rows(graph.frames, nearest_indices)[:, 2]
    heights = dot(points - take_rows(graph.points, nearest_indices), plane_normals)
    query_points[indices] = points - heights[:, None] * plane_normals
