"""Coarsening of surfaces whose noise exceeds their spacing, where the nearest neighbors form a ball."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.covariance import compute_sphericities
from pointup.ops.kdtree import build_kdtree
from pointup.ops.planes import fit_planes
from pointup.ops.preprocess import InlierGraph
from pointup.ops.vectors import EPSILON, dot

COARSE_FRACTION = 1 / 16  # of the points; the coarse spacing is 4 times the input's
COARSE_NEIGHBOR_COUNT = 48
MIN_THICK_CELLS = 96  # a smaller region is more likely a part of a shape than noise
# All are averaged over a coarse neighborhood.
MIN_SPHERICITY = 0.66  # of the nearest neighbors
SHEET_RATIO_RANGE = (0.15, 0.42)  # smallest over middle principal deviation: 1.2 to 3 spacings of noise
KURTOSIS_RANGE = (2.2, 4.5)  # of the heights: 3 for Gaussian noise, below 2 for the two sides of a wall
PLANE_WEIGHT = 3  # in points: pulls the centroid of a cell with few points toward the coarse plane


class CoarseLevel(NamedTuple):
    owners: Array  # (N,) index of the node that each is merged into, or its own
    points: Array  # (N, 3) with those nodes moved to the centroids of their cells


def coarsen_thick_surfaces(
    graph: InlierGraph, priorities: Array, vegetation_mask: Array
) -> CoarseLevel | None:
    """Merge the points that form a ball locally, but a sheet at a coarser level, into cell centroids.

    Args:
        priorities: For each point of the cloud, uniform in [0, 1). The lowest select the cells.
        vegetation_mask: For each point of the cloud. These stay as they are.

    Returns:
        None if no surface is thick.
    """
    allowed_mask = ~vegetation_mask[graph.indices]
    seeds = np.flatnonzero(priorities[graph.indices] < COARSE_FRACTION)
    sphericities = compute_sphericities(graph.points, graph.neighbors, seeds) * allowed_mask[seeds]
    if np.count_nonzero(sphericities > MIN_SPHERICITY) < MIN_THICK_CELLS // 2:
        return None
    tree = build_kdtree(graph.points[seeds])
    coarse_neighbors = tree.query(tree.data, COARSE_NEIGHBOR_COUNT)[1]
    centroids, normals, deviations = fit_planes(tree.data, coarse_neighbors)
    heights = dot(tree.data[coarse_neighbors] - centroids[:, None], normals[:, None])
    kurtosis = ((heights / (deviations[:, 2:] + EPSILON)) ** 4).mean(axis=1)
    sheet_ratios = deviations[:, 2] / (deviations[:, 1] + EPSILON)

    def average_widely(values: Array) -> Array:
        return values[coarse_neighbors].mean(axis=1)

    thick_mask = average_widely(sphericities) > MIN_SPHERICITY
    for values, (minimum, maximum) in (sheet_ratios, SHEET_RATIO_RANGE), (kurtosis, KURTOSIS_RANGE):
        averages = average_widely(values)
        thick_mask &= (averages > minimum) & (averages < maximum)
    thick_mask = (average_widely(thick_mask) > 0.5) & allowed_mask[seeds]
    if np.count_nonzero(thick_mask) < MIN_THICK_CELLS:
        return None

    # A cell is a column through the sheet, so points are assigned after flattening.
    nearest = tree.query(graph.points)[1]
    heights = dot(graph.points - centroids[nearest], normals[nearest])
    flattened = graph.points - heights[:, None] * normals[nearest]
    indices, seeds = np.flatnonzero(thick_mask[nearest] & allowed_mask), seeds[thick_mask]
    cells = build_kdtree(flattened[seeds]).query(flattened[indices])[1]
    offsets = graph.points[indices] - flattened[seeds[cells]]
    sums = np.stack([np.bincount(cells, values, len(seeds)) for values in offsets.T], axis=1)
    owners, points = np.arange(len(graph.points)), graph.points.copy()
    owners[indices] = seeds[cells]
    points[seeds] = (
        flattened[seeds] + sums / (np.bincount(cells, minlength=len(seeds)) + PLANE_WEIGHT)[:, None]
    )
    return CoarseLevel(owners, points)
