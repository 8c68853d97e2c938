"""Each point's four neighbors in the range image: two on its ring and two on the adjacent rings.

Without labels, rings are never numbered. Off-axis beam origins and sensor motion both shift a ring by more
than the gap to the next, so only the local order of points is reliable.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vectors import GOLDEN_RATIO_CONJUGATE, compute_lengths, normalize_vectors
from pointup.upsampling.sweep.spin import SpinGeometry, sample_indices

LEFT, RIGHT = DOWN, UP = 0, 1  # the sides, along and across rings

ELEVATION_BIN_COUNT = 4096
MAX_RING_THICKNESS = 3.0  # in azimuth steps
MAX_ALONG_OFFSET = 2.5  # in azimuth steps, which bridges one missing return
MAX_ALONG_SLOPE = 0.5  # elevation over azimuth
MAX_GAP_RATIO = 1.8  # over the local median gap; a wider gap skips a ring
SAMPLES_PER_RING = 24  # for that median
MAX_DUPLICATE_RANGE_DIFFERENCE = 0.005  # relative, between two returns of one firing
MAX_CLUSTER_SIZE = 32  # points compared within one pixel, so that a dense cluster takes linear time


class RangeImage(NamedTuple):
    """N points, listed arc by arc from left to right. A missing neighbor has the point's own index."""

    order: Array  # (N,) indices of the input points, without near-duplicates
    azimuths: Array  # (N,) radians
    elevations: Array  # (N,) radians
    along_neighbors: Array  # (N, 2) LEFT and RIGHT
    across_neighbors: Array  # (N, 2) DOWN and UP


class _Columns(NamedTuple):
    """Points sorted by column, then by row coordinate. Both coordinates are in azimuth steps."""

    order: Array  # (N,) indices of the input points
    u: Array  # (N,) from 0 to the number of columns
    v: Array  # (N,)
    ranges: Array  # (N,)
    starts: Array  # (columns + 1,) index of each column's first point


def build_range_image(sensor_points: Array, spin: SpinGeometry, ring_labels: Array | None) -> RangeImage:
    """Find the neighbors of (N, 3) points relative to the sensor. `ring_labels` replace their elevations."""
    # An irrational azimuth origin keeps the firings of an exact grid off the column borders.
    reference = np.roll([0, 1, GOLDEN_RATIO_CONJUGATE], spin.axis.argmax())
    forward = normalize_vectors(np.cross(spin.axis, reference))
    x, y, z = np.stack([forward, np.cross(spin.axis, forward), spin.axis]) @ sensor_points.T
    azimuths, elevations = np.arctan2(y, x), np.arctan2(z, np.sqrt(x * x + y * y))
    column_count = int(np.clip(2 * np.pi / spin.azimuth_step + 0.5, 8, 1 << 16))
    step = 2 * np.pi / column_count
    v = elevations if ring_labels is None else spin.min_ring_gap * _rank_rings(ring_labels, elevations)
    v, tolerance = v / step, min(MAX_RING_THICKNESS, 0.45 * spin.min_ring_gap / step)

    bins = ((v - v.min()) * ((ELEVATION_BIN_COUNT - 1) / (np.ptp(v) + tolerance))).astype(np.uint16)
    u = (azimuths + np.pi) * ((1 - 1e-12) / step)
    order = _sort_by_column(u, v, np.argsort(bins, kind="stable"), column_count)
    min_offset = 0.3 * spin.min_azimuth_step / step
    columns = _gather_columns(
        order, u, v, compute_lengths(sensor_points), column_count, min(min_offset, tolerance)
    )
    along, across = _find_neighbors(columns, tolerance, min_offset)
    for neighbors in across.T:
        gaps = np.abs(columns.v[neighbors] - columns.v)
        median_gaps = (
            _compute_median_gaps(gaps, columns, bins[columns.order])
            if ring_labels is None
            else spin.min_ring_gap / step
        )
        hole_indices = np.flatnonzero(gaps > MAX_GAP_RATIO * median_gaps)
        neighbors[hole_indices] = hole_indices
    arc_order, along, across = _sort_arcs(along, across)
    order = columns.order[arc_order]
    return RangeImage(order, azimuths[order], elevations[order], along, across)


def _rank_rings(ring_labels: Array, elevations: Array) -> Array:
    """Replace (N,) non-negative `ring_labels`, which may be in firing order, with ranks by elevation."""
    counts = np.bincount(ring_labels)
    mean_elevations = np.where(
        counts > 0, np.bincount(ring_labels, elevations) / np.maximum(counts, 1), np.pi
    )
    return np.argsort(np.argsort(mean_elevations))[ring_labels]


@kernel
def _sort_by_column(u: Array, v: Array, approximate_order: Array, column_count: int) -> Array:
    """Counting sort by column. `approximate_order` nearly sorts `v`, so insertion moves few points."""
    starts = np.zeros(column_count + 1, np.int32)
    for i in range(len(u)):
        starts[int(u[i]) + 1] += 1
    for column in range(column_count):
        starts[column + 1] += starts[column]
    order, stops = np.empty(len(u), np.int32), starts.copy()
    for i in approximate_order:
        column = int(u[i])
        k = stops[column]
        stops[column] += 1
        first = max(starts[column], k - MAX_CLUSTER_SIZE)
        while k > first and v[order[k - 1]] > v[i]:
            order[k] = order[k - 1]
            k -= 1
        order[k] = i
    return order


@kernel
def _gather_columns(
    order: Array, u: Array, v: Array, ranges: Array, column_count: int, min_offset: float
) -> _Columns:
    """List the points in `order`, except near-duplicates: those within `min_offset` and at the same range."""
    columns = _Columns(
        np.empty_like(order),
        np.empty_like(u),
        np.empty_like(v),
        np.empty_like(ranges),
        np.zeros(column_count + 1, np.int64),
    )
    count, previous = 0, order[0]
    for i in order:
        same_direction = max(abs(u[i] - u[previous]), abs(v[i] - v[previous])) < min_offset
        if (
            count
            and same_direction
            and abs(ranges[i] / ranges[previous] - 1) < MAX_DUPLICATE_RANGE_DIFFERENCE
        ):
            continue
        columns.order[count], columns.ranges[count] = i, ranges[i]
        columns.u[count], columns.v[count] = u[i], v[i]
        columns.starts[int(u[i]) + 1] += 1
        count, previous = count + 1, i
    starts = np.cumsum(columns.starts)
    return _Columns(
        columns.order[:count], columns.u[:count], columns.v[:count], columns.ranges[:count], starts
    )


@kernel
def _find_neighbors(columns: _Columns, tolerance: float, min_offset: float) -> tuple[Array, Array]:
    """Return the (N, 2) neighbors along and across rings, by merging each column with the adjacent ones.

    Args:
        tolerance: points closer than this in `v` are on one ring.
        min_offset: points of a ring closer than this in `u` are returns of one firing.
    """
    _, u, v, ranges, starts = columns
    column_count = len(starts) - 1
    neighbors, costs = np.empty((len(u), 4), np.int32), np.full((len(u), 4), 1e30, np.float32)
    for i in range(len(u)):
        neighbors[i] = i
    for column in range(column_count):
        for shift in (0, -1, 1, -2, 2, -3, 3):
            other = (column + shift) % column_count
            start, stop, wrap = starts[other], starts[other + 1], column + shift - other
            lower = upper = start  # the points of the other column that are on the ring of point i
            for i in range(starts[column], starts[column + 1]):
                if abs(shift) > 1 and costs[i, int(shift > 0)] < abs(column + shift + 0.5 - u[i]) - 0.5:
                    continue  # the whole column is farther than the best candidate
                while lower < stop and v[lower] < v[i] - tolerance:
                    lower += 1
                while upper < stop and v[upper] <= v[i] + tolerance:
                    upper += 1
                # Two candidates per side, because a firing may have two returns.
                margin = 2 if abs(shift) <= 1 else 0
                first = max(lower - margin, upper - MAX_CLUSTER_SIZE, start)
                for j in range(first, min(upper + margin, stop)):
                    offset = u[j] + wrap - u[i]
                    if lower <= j < upper:
                        side, cost = int(offset > 0), abs(offset)
                        if not max(min_offset, abs(v[j] - v[i]) / MAX_ALONG_SLOPE) < cost < MAX_ALONG_OFFSET:
                            continue
                    else:
                        side, cost = 2 + int(j >= upper), abs(v[j] - v[i]) + tolerance * abs(offset)
                    if cost < costs[i, side]:
                        # Of two returns, prefer the one at a similar range.
                        difference = abs(ranges[j] - ranges[i]) / (ranges[j] + ranges[i])
                        cost += tolerance * min(13 * difference, 1.2)
                        if cost < costs[i, side]:
                            neighbors[i, side], costs[i, side] = j, cost
    return neighbors[:, :2], neighbors[:, 2:]


def _compute_median_gaps(gaps: Array, columns: _Columns, bins: Array) -> Array:
    """Return the median of the nonzero (N,) `gaps` around each point's elevation. Beams may be uneven."""
    ring_count = len(gaps) / np.count_nonzero(np.diff(columns.starts))
    samples = sample_indices(len(gaps), int(SAMPLES_PER_RING * ring_count))
    samples = samples[gaps[samples] > 0]
    if not len(samples):
        return gaps
    samples = samples[np.argsort(columns.v[samples])]
    half_width = SAMPLES_PER_RING // 4
    windows = sliding_window_view(np.pad(gaps[samples], half_width + 2, "edge"), 2 * half_width + 1)
    medians = sliding_window_view(np.sort(windows)[:, half_width], 5).max(axis=1)  # the wider at a transition
    bin_starts = np.searchsorted(bins[samples], np.arange(ELEVATION_BIN_COUNT + 1))
    return medians[np.minimum((bin_starts[:-1] + bin_starts[1:]) // 2, len(samples) - 1)][bins]


@kernel
def _sort_arcs(along: Array, across: Array) -> tuple[Array, Array, Array]:
    """Order the points along their arcs. Return the (N,) order and the renumbered neighbors."""
    order, ranks, count = np.empty(len(along), np.int32), np.full(len(along), -1, np.int32), 0
    for closed_rings in range(2):
        for start in range(len(along)):
            left, i = along[start, LEFT], start
            if closed_rings or left == start or along[left, RIGHT] != start:
                while ranks[i] < 0:
                    order[count], ranks[i] = i, count
                    count += 1
                    if along[along[i, RIGHT], LEFT] == i:
                        i = along[i, RIGHT]
    sorted_along, sorted_across = np.empty(along.shape, np.int32), np.empty(along.shape, np.int32)
    for i in range(len(along)):
        for side in range(2):
            sorted_along[ranks[i], side] = ranks[along[i, side]]
            sorted_across[ranks[i], side] = ranks[across[i, side]]
    return order, sorted_along, sorted_across
