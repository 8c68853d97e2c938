"""The kNN graph with a local frame and scale per point: the input of the surface networks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import dispatch_on_type
from pointup.ops.jit import kernel
from pointup.ops.normals import compute_principal_axes
from pointup.ops.simd import LANE_COUNT, allocate_buffer, find_min_lane, load

NEIGHBOR_COUNT = 16  # K
UNDILATED_COUNT = 4  # the nearest neighbors, which dilation leaves unchanged


class LocalFrameGraph(NamedTuple):
    points: Array  # (N, 3)
    neighbors: Array  # (N, K) indices, nearest first
    local_scale: Array  # (N,) float32 smoothed mean neighbor distance, in the points' units
    frames: Array  # (N, 3, 3) float32; the rows are two tangents and the normal
    offsets: Array  # (N, K, 3) float32 vectors to the neighbors, in the local frame and scale
    dilated_neighbors: Array  # (N, K) indices, two hops away after the first UNDILATED_COUNT

    def iterate_layer_edges(self, layer_count: int, neighbor_count: int) -> Iterator[tuple[Array, Array]]:
        """Yield each layer's (N, neighbor_count) neighbor indices and (N, neighbor_count, 3) local offsets.

        Every second layer is dilated, except the last, which resolves fine detail.
        """
        for layer_index in range(layer_count):
            if layer_index % 2 and layer_index < layer_count - 1:
                neighbors = self.dilated_neighbors[:, :neighbor_count]
                offsets = compute_offsets(self.points, neighbors, self.points)
                yield neighbors, transform_offsets(offsets, self.frames, self.local_scale)
            else:
                yield self.neighbors[:, :neighbor_count], self.offsets[:, :neighbor_count]


@dispatch_on_type
def build_graph(points: Array, neighbors: Array, offsets: Array) -> LocalFrameGraph:
    """Compute the frames and scales of (N, 3) `points` with (N, K) `neighbors`.

    The (N, K, 3) `offsets` lead to the true neighbors, even where `neighbors` holds a substitute index.
    """
    squared_distances, mean_distances = _measure_offsets(offsets)
    local_scale = average_over_neighbors(mean_distances, neighbors)
    frames = compute_principal_axes(offsets, np.exp(squared_distances * (-1 / local_scale[:, None] ** 2)))
    _orient_frames(frames, offsets)
    offsets = transform_offsets(offsets, frames, local_scale)
    return LocalFrameGraph(points, neighbors, local_scale, frames, offsets, _dilate(points, neighbors))


@kernel
def _measure_offsets(offsets: Array) -> tuple[Array, Array]:
    """Return the (N, K) squared lengths of (N, K, 3) `offsets`, and their (N,) mean lengths."""
    squared_lengths = np.empty((len(offsets), NEIGHBOR_COUNT), np.float32)
    mean_lengths = np.empty(len(offsets), np.float32)
    for i in range(len(offsets)):
        total = np.float32(0)
        for k in range(NEIGHBOR_COUNT):
            x, y, z = offsets[i, k, 0], offsets[i, k, 1], offsets[i, k, 2]
            squared_lengths[i, k] = squared_length = x * x + y * y + z * z
            total += math.sqrt(squared_length)
        mean_lengths[i] = total / NEIGHBOR_COUNT
    return squared_lengths, mean_lengths


@kernel
def _orient_frames(frames: Array, offsets: Array) -> None:
    """Point each axis toward the neighbors' centroid, in place, for rotation equivariance."""
    for i in range(len(frames)):
        x = y = z = np.float32(0)
        for k in range(NEIGHBOR_COUNT):
            x, y, z = x + offsets[i, k, 0], y + offsets[i, k, 1], z + offsets[i, k, 2]
        for a in range(3):
            sign = 1 - 2 * (x * frames[i, a, 0] + y * frames[i, a, 1] + z * frames[i, a, 2] < 0)
            for axis in range(3):
                frames[i, a, axis] *= sign


@dispatch_on_type
@kernel
def transform_offsets(offsets: Array, frames: Array, local_scale: Array) -> Array:
    """Express (N, K, 3) `offsets` in the (N, 3, 3) `frames` and the (N,) `local_scale`."""
    local_offsets = np.empty(offsets.shape, np.float32)
    for i in range(len(offsets)):
        for a in range(3):
            factor = np.float32(1) / local_scale[i]
            x, y, z = factor * frames[i, a, 0], factor * frames[i, a, 1], factor * frames[i, a, 2]
            for k in range(offsets.shape[1]):
                local_offsets[i, k, a] = x * offsets[i, k, 0] + y * offsets[i, k, 1] + z * offsets[i, k, 2]
    return local_offsets


@dispatch_on_type
@kernel
def compute_offset_moments(offsets: Array) -> tuple[Array, Array]:
    """Compute the (N, 3) means and (N, 3) variances of (N, K, 3) `offsets` along each axis."""
    means, variances = np.empty((len(offsets), 3), np.float32), np.empty((len(offsets), 3), np.float32)
    for i in range(len(offsets)):
        for axis in range(3):
            total = squared_total = np.float32(0)
            for k in range(NEIGHBOR_COUNT):
                total, squared_total = total + offsets[i, k, axis], squared_total + offsets[i, k, axis] ** 2
            means[i, axis] = mean = total / NEIGHBOR_COUNT
            variances[i, axis] = max(squared_total / NEIGHBOR_COUNT - mean * mean, np.float32(0))
    return means, variances


@dispatch_on_type
def compute_offsets(points: Array, indices: Array, query_points: Array, unit: float = 1.0) -> Array:
    """Compute (M, K, 3) float32 vectors from (M, 3) `query_points` to `points[indices]`, divided by `unit`.

    The subtraction is in float64, so large coordinates lose no precision.
    """
    # A default argument or another memory layout would compile a second kernel.
    return _compute_offsets(points, np.ascontiguousarray(indices), query_points, unit)


@kernel
def _compute_offsets(points: Array, indices: Array, query_points: Array, unit: float) -> Array:
    offsets, inverse_unit = np.empty((len(indices), indices.shape[1], 3), np.float32), 1 / unit
    for i in range(len(indices)):
        for k in range(indices.shape[1]):
            j = np.uint32(indices[i, k])  # an unsigned index skips the negative index check
            for axis in range(3):
                offsets[i, k, axis] = (points[j, axis] - query_points[i, axis]) * inverse_unit
    return offsets


@dispatch_on_type
def average_over_neighbors(values: Array, neighbors: Array, iterations: int = 1) -> Array:
    """Replace each of (N,) `values` with the mean over its point and (N, K) `neighbors`, repeatedly."""
    averages = values.astype(float)
    for _ in range(iterations):
        averages = _average_over_neighbors(averages, neighbors)
    return averages.astype(np.result_type(values, np.float32))


@kernel
def _average_over_neighbors(values: Array, neighbors: Array) -> Array:
    averages = np.empty(len(values))
    for i in range(len(values)):
        total = 0.0
        for k in range(NEIGHBOR_COUNT):
            total += values[np.uint32(neighbors[i, k])]
        averages[i] = (values[i] + total) / (NEIGHBOR_COUNT + 1)
    return averages


@kernel
def has_masked_neighbor(mask: Array, neighbors: Array) -> Array:
    """Return `mask[neighbors].any(axis=1)` for (M, K) `neighbors`, several times faster."""
    result = np.empty(len(neighbors), np.bool_)
    for i in range(len(neighbors)):
        is_found = False
        for k in range(neighbors.shape[1]):
            is_found |= mask[np.uint32(neighbors[i, k])]
        result[i] = is_found
    return result


@kernel
def label_components(point_count: int, starts: Array, ends: Array) -> Array:
    """Label each point with the lowest index in its connected component, given the (E,) ends of the edges."""
    labels = np.arange(point_count)
    for edge in range(len(starts)):
        a, b = starts[edge], ends[edge]
        while labels[a] != labels[b]:  # Rem's union-find, which splices the two paths as it ascends
            if labels[a] < labels[b]:
                a, b = b, a
            parent = labels[a]
            labels[a] = labels[b]
            a = parent if parent != a else b
    for i in range(point_count):
        labels[i] = labels[labels[i]]
    return labels


@kernel
def _dilate(points: Array, neighbors: Array) -> Array:
    """Replace each neighbor with the one of its own neighbors that lies farthest in the same direction.

    Each lane holds a neighbor, which requires LANE_COUNT == NEIGHBOR_COUNT.
    """
    dilated, offsets = neighbors.copy(), allocate_buffer(3 * len(points))
    for i in range(len(points)):
        for lane in range(LANE_COUNT):  # the first lanes repeat a candidate
            j = np.uint32(neighbors[i, max(lane, UNDILATED_COUNT)])
            for axis in range(3):
                offsets[3 * i + axis, lane] = points[j, axis] - points[i, axis]
    for i in range(len(points)):
        for k in range(UNDILATED_COUNT, NEIGHBOR_COUNT):
            j = np.uint32(neighbors[i, k])
            x, y, z = offsets[3 * i, k], offsets[3 * i + 1, k], offsets[3 * i + 2, k]
            projections = (
                x * load(offsets, 3 * j) + y * load(offsets, 3 * j + 1) + z * load(offsets, 3 * j + 2)
            )
            dilated[i, k] = neighbors[
                j, max(np.uint32(find_min_lane(-projections)), np.uint32(UNDILATED_COUNT))
            ]
    return dilated
