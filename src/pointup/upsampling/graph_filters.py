"""Steps that reduce a kNN graph to the nodes that sample a surface or a curve.

The indices of these graphs refer to the cloud. A step returns None if too few nodes remain for a graph.
"""

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import compute_quantile
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.lines import link_chains
from pointup.ops.preprocess import (
    InlierGraph,
    build_knn_graph,
    detect_sparse_scatter,
    remove_outliers,
    remove_points,
    thin_points,
)
from pointup.ops.vectors import compute_lengths
from pointup.upsampling.config import MIN_POINT_COUNT

# The distance between near-duplicates, as a fraction of a mean kNN distance.
MAX_PAIR_FRACTION = 5e-3  # their own
MAX_CLUSTER_FRACTION = 1e-3  # the cloud's upper quartile
MAX_CHANCE_PAIR_FRACTION = 5e-3  # of the points
MAX_SCATTER_FRACTION = 0.3  # of the points; a larger sparse scatter is vegetation, not outliers


def build_indexed_graph(indices: Array, points: Array, threads: int) -> InlierGraph | None:
    """Build the kNN graph of the (N, 3) `points` at (N,) cloud `indices`, if there are enough of them."""
    if len(points) < MIN_POINT_COUNT:
        return None
    graph = build_knn_graph(points, threads)
    return graph._replace(indices=indices[graph.indices])


def merge_points(
    graph: InlierGraph, owners: Array, multiplicities: Array, threads: int
) -> InlierGraph | None:
    """Keep the nodes that are their own (N,) `owners`, and add to their `multiplicities`. -1 drops a node."""
    kept_mask = owners == np.arange(len(owners))
    if np.count_nonzero(kept_mask) < MIN_POINT_COUNT:  # too few for a graph, so merge nothing
        kept_mask, owners = owners >= 0, np.where(owners < 0, -1, np.arange(len(owners)))
    if kept_mask.all():
        return graph
    multiplicities[graph.indices] = np.bincount(owners + 1, multiplicities[graph.indices], len(owners) + 1)[
        1:
    ]
    return build_indexed_graph(graph.indices[kept_mask], graph.points[kept_mask], threads)


def drop_near_duplicates(graph: InlierGraph, priorities: Array, threads: int) -> InlierGraph | None:
    """Keep one of each set of points that are far closer than their neighbors, or than most of the cloud."""
    min_radius = MAX_CLUSTER_FRACTION * compute_quantile(graph.mean_knn_distance, 0.75)
    radii = np.maximum(MAX_PAIR_FRACTION * graph.mean_knn_distance, min_radius)
    duplicate_mask = compute_lengths(graph.points.take(graph.neighbors[:, 0], axis=0) - graph.points) < radii
    # A random sample has a few such pairs. They distort no neighborhood, so they are not worth a new graph.
    has_cluster = graph.mean_knn_distance.min() < min_radius
    if not has_cluster and duplicate_mask.mean() < MAX_CHANCE_PAIR_FRACTION:
        return graph
    owners = thin_points(graph.points, radii * duplicate_mask, priorities[graph.indices])
    kept_mask = owners == np.arange(len(owners))
    return build_indexed_graph(graph.indices[kept_mask], graph.points[kept_mask], threads)


def drop_outliers(graph: InlierGraph, vegetation_mask: Array, threads: int) -> InlierGraph:
    """Drop the outliers that are far from any surface. The network scores those that are near one."""
    graph = remove_outliers(graph, threads)
    scatter_indices = np.flatnonzero(detect_sparse_scatter(graph) & ~vegetation_mask[graph.indices])
    max_count = min(MAX_SCATTER_FRACTION * len(graph.indices), len(graph.indices) - MIN_POINT_COUNT)
    if not 0 < len(scatter_indices) <= max_count:
        return graph
    return remove_outliers(remove_points(graph, scatter_indices, threads)[0], threads)


def link_curves(graph: InlierGraph) -> InlierGraph:
    """Reduce each node's neighbors to the previous and next along its curve, and drop those with neither."""
    links = link_chains(graph.points, graph.neighbors)
    linked_mask = (links != np.arange(len(links))[:, None]).any(axis=1)
    sources, sides = np.nonzero(~linked_mask[links] & linked_mask[:, None])
    links[links[sources, sides], 0] = sources  # a node that others link to links back
    linked_mask[links[linked_mask]] = True
    points = graph.points[linked_mask]
    neighbors = np.arange(len(points), dtype=np.int32)[:, None].repeat(NEIGHBOR_COUNT, axis=1)
    neighbors[:, :2] = (np.cumsum(linked_mask) - 1)[links[linked_mask]]
    lengths = compute_lengths(points[neighbors[:, :2]] - points[:, None])
    steps = lengths.sum(axis=1) / np.maximum(np.count_nonzero(lengths, axis=1), 1)
    return InlierGraph(graph.indices[linked_mask], points, neighbors, steps)
