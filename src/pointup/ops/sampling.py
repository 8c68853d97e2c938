"""Sampling: count allocation, 2D lattices, farthest point sampling and Poisson disk sampling."""

import heapq

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import convert_dtype, get_namespace
from pointup.ops.jit import kernel
from pointup.ops.kdtree import build_kdtree

GOLDEN_ANGLE_TURNS = (3 - 5**0.5) / 2
POISSON_OVERSAMPLING = 5  # random candidates per Poisson disk sample


def allocate_counts(weights: Array, total: int) -> Array:
    """Divide `total` into (N,) integers proportional to `weights`.

    Rounding is cumulative, so every contiguous range is also within 1 of its exact sum.
    """
    xp = get_namespace(weights)
    cumulative_weights = (weights + 1e-9).cumsum(0, dtype=xp.float64)  # uniform if all weights are zero
    ends = convert_dtype((cumulative_weights * (total / cumulative_weights[-1])).round(), "int64")
    ends[1:] = ends[1:] - ends[:-1]
    return ends


def compute_group_ranks(counts: Array) -> Array:
    """Concatenate `arange(count)` for each of (N,) `counts`."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def compute_disk_monomials(indices: Array, counts: Array | int, phases: Array) -> Array:
    """Compute the (..., 6) monomials 1, u, v, uu, uv, vv of points on golden spirals in the unit disk.

    The arguments broadcast: a point's index in its spiral, the spiral's point count, and its angle in turns.
    """
    radii = np.sqrt((indices + 0.5) / counts).astype(np.float32)
    angles = (2 * np.pi * ((indices * GOLDEN_ANGLE_TURNS + phases) % 1)).astype(np.float32)
    u, v = radii * np.cos(angles), radii * np.sin(angles)
    return np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], axis=-1)


def sample_square_lattice(indices: Array, counts: Array | int) -> Array:
    """Return the (..., 2) points at `indices` of lattices with `counts` points, from -1 to 1 on both axes.

    A square count gives a regular grid.
    """
    row_counts = np.rint(np.sqrt(counts))
    rows = np.floor((indices + 0.5) * row_counts / counts)
    row_starts, row_stops = (np.ceil(row * counts / row_counts - 0.5) for row in (rows, rows + 1))
    # A row's height is proportional to its point count, so all points have equal areas.
    u, v = (indices - row_starts + 0.5) / (row_stops - row_starts), (row_starts + row_stops) / (2 * counts)
    return (2 * np.stack([u, v], axis=-1) - 1).astype(np.float32)


def sample_farthest_points(
    points: Array,
    count: int,
    initial_distances: Array,
    relative_spacing: Array | float = 1.0,
    output_mask: Array | bool = True,
) -> Array:
    """Return the indices of `count` of the (N, 3) `points`, in order of selection.

    Args:
        initial_distances: (N,) from each point to the samples that already exist.
        relative_spacing: (N,) divisor of the distances at each point, for a varying density.
        output_mask: (N,) false for points that can be selected but are neither counted nor returned.
    """
    order = build_kdtree(points).indices
    points = points[order]
    weights = np.broadcast_to(1 / relative_spacing**2, len(points))[order].astype(float)
    output_mask = np.broadcast_to(output_mask, len(points))[order]
    scores = initial_distances[order].astype(float) ** 2 * weights
    bucket_size = max(int(len(points) ** 0.5 / 2), 16)
    starts = np.arange(0, len(points), bucket_size)
    lower, upper = (
        np.ascontiguousarray(ufunc.reduceat(points, starts).T) for ufunc in (np.minimum, np.maximum)
    )
    min_weights = np.minimum.reduceat(weights, starts)
    return order[
        _select_farthest(points, weights, scores, output_mask, lower, upper, min_weights, bucket_size, count)
    ]


@kernel
def _select_farthest(
    points: Array,
    weights: Array,
    scores: Array,
    output_mask: Array,
    lower: Array,
    upper: Array,
    min_weights: Array,
    bucket_size: int,
    count: int,
) -> Array:
    """Select points by (N,) `scores`, their weighted squared distances to the selection.

    Consecutive points form B buckets, with (3, B) bounds `lower` and `upper` and (B,) `min_weights`.
    A selection updates only the buckets whose maximum score it can reduce.
    """
    bucket_count = len(min_weights)
    max_scores = np.array(
        [scores[b * bucket_size : (b + 1) * bucket_size].max() for b in range(bucket_count)]
    )
    selected_indices, selected_count, score_bounds = np.empty(count, np.int64), 0, np.empty(bucket_count)
    while selected_count < count:
        start = max_scores.argmax() * bucket_size
        index = start + scores[start : start + bucket_size].argmax()
        selected_indices[selected_count], scores[index] = index, -1.0
        selected_count += output_mask[index]
        x, y, z = points[index]
        for bucket in range(bucket_count):
            score_bounds[bucket] = min_weights[bucket] * (
                max(lower[0, bucket] - x, x - upper[0, bucket], 0.0) ** 2
                + max(lower[1, bucket] - y, y - upper[1, bucket], 0.0) ** 2
                + max(lower[2, bucket] - z, z - upper[2, bucket], 0.0) ** 2
            )
        for bucket in range(bucket_count):
            if score_bounds[bucket] <= max_scores[bucket]:
                max_score = -1.0
                for i in range(bucket * bucket_size, min((bucket + 1) * bucket_size, len(points))):
                    dx, dy, dz = points[i, 0] - x, points[i, 1] - y, points[i, 2] - z
                    scores[i] = min(scores[i], (dx**2 + dy**2 + dz**2) * weights[i])
                    max_score = max(max_score, scores[i])
                max_scores[bucket] = max_score
    return selected_indices


def sample_poisson_disk(points: Array, count: int, area: float) -> Array:
    """Return the indices of `count` uniformly spaced ones among (N, 3) random `points` of a surface.

    The method is weighted sample elimination (Yuksel, 2015). `area` is that of the surface.
    """
    from scipy.sparse import csr_array  # slow to import
    from scipy.spatial import KDTree

    radius = 2 * np.sqrt(area / count / (2 * np.sqrt(3)))  # the spacing of a hexagonal lattice
    starts, ends = KDTree(points).query_pairs(radius, output_type="ndarray").T
    distances = np.linalg.norm(points[starts] - points[ends], axis=1)
    min_distance = 0.5 * radius * (1 - (count / len(points)) ** 1.5)
    weights = (1 - np.maximum(distances, min_distance) / radius).astype(float) ** 8
    adjacency = csr_array((weights, (starts, ends)), shape=(len(points),) * 2)
    adjacency = adjacency + adjacency.T
    return _eliminate_samples(adjacency.indptr, adjacency.indices, adjacency.data, adjacency.sum(1), count)


@kernel
def _eliminate_samples(indptr: Array, indices: Array, weights: Array, totals: Array, count: int) -> Array:
    """Remove the node of a CSR graph with the largest total edge weight, until `count` nodes remain."""
    heap = [(-totals[node], node) for node in range(len(totals))]
    heapq.heapify(heap)
    while len(heap) > count:
        priority, node = heapq.heappop(heap)
        if -priority > totals[node]:  # stale: a neighbor was removed after the push
            heapq.heappush(heap, (-totals[node], node))
        else:
            for edge in range(indptr[node], indptr[node + 1]):
                totals[indices[edge]] -= weights[edge]
    return np.array([node for _, node in heap])
