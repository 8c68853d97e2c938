"""Kernels for points that lie along lines: local line fits, adjacent parallel lines, and chains."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.covariance import compute_covariance, compute_variance_ratio, subtract_points
from pointup.ops.jit import kernel
from pointup.ops.kdtree import FlatKDTree, build_flat_kdtree, compute_squared_box_distance, gather_ball
from pointup.ops.neighbors import map_ranges
from pointup.ops.vectors import compute_lengths

# Neighbor counts at which a line is fitted, and the largest variance across it over the variance along it.
# Few neighbors find lines that are close together, and many find lines that are noisy.
LINE_NEIGHBOR_COUNTS = (2, 4, 8, 16)
MAX_VARIANCE_RATIOS = (0.03, 0.02, 0.04, 0.1)
MIN_TRIPLET_CLEARANCE = 1.3  # distance to the third neighbor over that to the second
MAX_BAND_VARIANCE_RATIO = 0.3  # of two lines that converge
BAND_RADIUS_FACTOR = 1.8  # times the thinning radius

MIN_PARALLEL_COSINE = 0.8
MAX_GAP_STEPS = 70  # a zigzag pattern of 30:1 has gaps of 60 steps
MIN_TRANSECT_COSINE = 0.7  # between consecutive gaps
MAX_GAP_RATIO = 3  # over the gaps of the next line; a larger gap leads to another family
MAX_TRANSECT_LINES = 12  # in each direction
TRANSECT_GAP_COUNT = 3  # in each direction

CHAIN_TOLERANCE = 0.12  # distance from the line, as a fraction of the median distance to the neighbors
MIN_CHAIN_NEIGHBORS = 2
CHAIN_PASSES = 3  # each prefers the directions that the previous one found nearby
MAX_CHAIN_GAP_STEPS = 5


class LineFits(NamedTuple):
    """The line through each point and its neighbors. All values are 0 where they are not collinear."""

    tangents: Array  # (N, 3) unit length
    steps: Array  # (N,) mean distance between consecutive points
    widths: Array  # (N,) standard deviation across the line


def fit_lines(points: Array, neighbors: Array, threads: int, stride: int = 1) -> LineFits:
    """Fit a line to every `stride`-th of the (N, 3) `points` and its collinear (N, K) `neighbors`."""
    fits = LineFits(np.zeros((len(points), 3)), np.zeros(len(points)), np.zeros(len(points)))
    map_ranges(partial(_fit_lines, points, neighbors, stride, False, *fits), len(points), threads)
    return fits


def add_triplet_fits(fits: LineFits, points: Array, neighbors: Array, threads: int, stride: int = 1) -> None:
    """Extend `fits` in place by lines through only two neighbors, which finds lines two steps apart."""
    map_ranges(partial(_fit_lines, points, neighbors, stride, True, *fits), len(points), threads)


def measure_line_families(points: Array, fits: LineFits, threads: int) -> tuple[Array, Array]:
    """Cross the parallel lines beside each of the (N, 3) `points`, which all lie on lines.

    Returns:
        The (N,) number of lines crossed, including the point's own, and the (N,) gap between them. The gap
        is the second largest nearby, so that it is the wide gap of a zigzag pattern but not a hole.
    """
    tree = build_flat_kdtree(points)
    adjacent, offsets = np.full((len(points), 2), -1, np.int32), np.zeros((len(points), 2, 3))
    sorted_fits = LineFits(*(values.take(tree.order, axis=0) for values in fits))
    map_ranges(partial(_find_adjacent_lines, tree, *sorted_fits, adjacent, offsets), len(points), threads)
    line_counts, gaps = np.empty(len(points), np.int32), np.empty(len(points))
    line_counts[tree.order], gaps[tree.order] = _walk_transects(adjacent, offsets, compute_lengths(offsets))
    return line_counts, gaps


def spread_radii_along_bands(points: Array, neighbors: Array, radii: Array, allowed_mask: Array) -> Array:
    """Extend the nonzero (N,) `radii` to connected, allowed points that form a band at that radius."""
    tree = build_flat_kdtree(points)
    ranks = np.empty_like(tree.order)
    ranks[tree.order] = np.arange(len(points))
    return _spread_radii(tree, ranks, neighbors, radii.copy(), ~allowed_mask | (radii > 0))


def link_chains(points: Array, neighbors: Array) -> Array:
    """Find the (N, 2) previous and next point along the curve through each point, or the point itself.

    The curve's direction is that of the line to one of the (N, K) `neighbors` that passes the most others.
    """
    tangents = np.zeros_like(points)
    for _ in range(CHAIN_PASSES):
        links, tangents = _link_chains(points, neighbors, tangents)
    return links


@kernel
def _fit_lines(
    points: Array,
    neighbors: Array,
    stride: int,
    is_triplet_pass: bool,
    tangents: Array,
    steps: Array,
    widths: Array,
    start: int,
    stop: int,
) -> None:
    for i in range(start + -start % stride, stop, stride):
        if is_triplet_pass and (steps[i] or not _is_among_triplets(points, neighbors, i)):
            continue
        for level in range(0, -1, -1) if is_triplet_pass else range(len(LINE_NEIGHBOR_COUNTS) - 1, 0, -1):
            count = LINE_NEIGHBOR_COUNTS[level]
            xx, yy, zz, xy, xz, yz = compute_covariance(points, i, neighbors[i], count, count + 1)
            variance_ratio = compute_variance_ratio(xx, yy, zz, xy, xz, yz)
            if variance_ratio > MAX_VARIANCE_RATIOS[level]:
                continue
            # Power iteration from the largest column converges at once, since one eigenvalue dominates.
            x, y, z = (xx, xy, xz) if xx >= max(yy, zz) else (xy, yy, yz) if yy >= zz else (xz, yz, zz)
            x, y, z = xx * x + xy * y + xz * z, xy * x + yy * y + yz * z, xz * x + yz * y + zz * z
            length = np.sqrt(x * x + y * y + z * z)
            tangents[i, 0], tangents[i, 1], tangents[i, 2] = x / length, y / length, z / length
            variance = (xx + yy + zz) / (1 + variance_ratio)
            steps[i] = np.sqrt(12 * variance / (count * (count + 2)))  # of count + 1 evenly spaced points
            widths[i] = np.sqrt(variance * variance_ratio)
            break


@kernel
def _is_among_triplets(points: Array, neighbors: Array, index: int) -> bool:
    """Check that the point and its two nearest neighbors each form a clear line with their own two."""
    for k in range(-1, 2):
        i = index if k < 0 else neighbors[index, k]
        x, y, z = subtract_points(points, neighbors[i, 1], i)
        u, v, w = subtract_points(points, neighbors[i, 2], i)
        if u * u + v * v + w * w < MIN_TRIPLET_CLEARANCE**2 * (x * x + y * y + z * z):
            return False
        xx, yy, zz, xy, xz, yz = compute_covariance(points, i, neighbors[i], 2, 3)
        if compute_variance_ratio(xx, yy, zz, xy, xz, yz) > MAX_VARIANCE_RATIOS[0]:
            return False
    return True


@kernel
def _find_adjacent_lines(
    tree: FlatKDTree,
    tangents: Array,
    steps: Array,
    widths: Array,
    adjacent: Array,
    offsets: Array,
    start: int,
    stop: int,
) -> None:
    """Find the nearest point of a parallel line on each side: (N, 2) indices or -1, and (N, 2, 3) offsets.

    The offsets are perpendicular to the tangent. The second is about opposite to the first.
    """
    points, _, ranges, children, _ = tree
    stack = np.empty(len(children), np.int32)
    for i in range(start, stop):
        tx, ty, tz = tangents[i, 0], tangents[i, 1], tangents[i, 2]
        min_squared_gap = max(4 * widths[i], 1.2 * steps[i]) ** 2
        for side in range(2):
            fx, fy, fz = offsets[i, 0, 0], offsets[i, 0, 1], offsets[i, 0, 2]
            best = (MAX_GAP_STEPS * steps[i]) ** 2
            stack[0], depth = 0, 1
            while depth:
                depth -= 1
                node = stack[depth]
                if compute_squared_box_distance(tree, node, i) >= best:
                    continue
                if children[node]:
                    near, far = children[node], children[node] + 1
                    if compute_squared_box_distance(tree, far, i) < compute_squared_box_distance(
                        tree, near, i
                    ):
                        near, far = far, near
                    stack[depth], stack[depth + 1] = far, near
                    depth += 2
                    continue
                for j in range(ranges[node, 0], ranges[node, 1]):
                    x, y, z = subtract_points(points, j, i)
                    squared_distance, along = x * x + y * y + z * z, x * tx + y * ty + z * tz
                    squared_gap = squared_distance - along**2
                    if squared_distance >= best or squared_gap < max(3 * along**2, min_squared_gap):
                        continue
                    if (
                        abs(tangents[j, 0] * tx + tangents[j, 1] * ty + tangents[j, 2] * tz)
                        < MIN_PARALLEL_COSINE
                    ):
                        continue
                    if side and x * fx + y * fy + z * fz > -MIN_TRANSECT_COSINE * np.sqrt(
                        squared_gap * (fx**2 + fy**2 + fz**2)
                    ):
                        continue
                    best, adjacent[i, side] = squared_distance, j
                    offsets[i, side, 0], offsets[i, side, 1] = x - along * tx, y - along * ty
                    offsets[i, side, 2] = z - along * tz
            if adjacent[i, side] < 0:
                break


@kernel
def _walk_transects(adjacent: Array, offsets: Array, lengths: Array) -> tuple[Array, Array]:
    line_counts, gaps = np.ones(len(adjacent), np.int32), np.zeros(len(adjacent))
    for i in range(len(adjacent)):
        largest_gap = 0.0
        for first_side in range(2):
            index, side = i, first_side
            for hop in range(MAX_TRANSECT_LINES):
                j, gap = adjacent[index, side], lengths[index, side]
                if j < 0 or gap > MAX_GAP_RATIO * max(lengths[j, 0], lengths[j, 1]):
                    break
                line_counts[i] += 1
                if hop < TRANSECT_GAP_COUNT:
                    largest_gap, gaps[i] = max(largest_gap, gap), max(gaps[i], min(largest_gap, gap))
                next_side = -1
                for candidate in range(2):
                    projection = 0.0
                    for axis in range(3):
                        projection += offsets[index, side, axis] * offsets[j, candidate, axis]
                    if projection > MIN_TRANSECT_COSINE * gap * lengths[j, candidate]:
                        next_side = candidate
                if next_side < 0:
                    break
                index, side = j, next_side
    return line_counts, gaps


@kernel
def _spread_radii(
    tree: FlatKDTree, ranks: Array, neighbors: Array, radii: Array, visited_mask: Array
) -> Array:
    """Flood the graph from the points with a radius. `ranks` index `tree.points`."""
    stack, ball = np.empty(len(tree.children), np.int32), np.empty(len(radii), np.int32)
    pending, pending_count = np.empty(len(radii), np.int32), 0
    for i in range(len(radii)):
        pending[pending_count] = i
        pending_count += radii[i] > 0
    while pending_count:
        pending_count -= 1
        i = pending[pending_count]
        for j in neighbors[i]:
            if visited_mask[j]:
                continue
            visited_mask[j] = True
            count = gather_ball(tree, ranks[j], BAND_RADIUS_FACTOR * radii[i], stack, ball)
            xx, yy, zz, xy, xz, yz = compute_covariance(tree.points, ranks[j], ball, count, count)
            if count > 4 and compute_variance_ratio(xx, yy, zz, xy, xz, yz) < MAX_BAND_VARIANCE_RATIO:
                radii[j], pending[pending_count] = radii[i], j
                pending_count += 1
    return radii


@kernel
def _link_chains(points: Array, neighbors: Array, prior_tangents: Array) -> tuple[Array, Array]:
    """Return the links and the (N, 3) tangents, preferring the neighbors' `prior_tangents`."""
    tangents = np.zeros_like(points)
    links, offsets = np.empty((len(points), 2), np.int32), np.empty((neighbors.shape[1], 3))
    squared_distances = np.empty(len(offsets))
    for i in range(len(points)):
        for k in range(len(offsets)):
            offsets[k, 0], offsets[k, 1], offsets[k, 2] = subtract_points(points, neighbors[i, k], i)
            squared_distances[k] = offsets[k, 0] ** 2 + offsets[k, 1] ** 2 + offsets[k, 2] ** 2
        squared_tolerance = CHAIN_TOLERANCE**2 * squared_distances[len(offsets) // 2]
        links[i], best_score = i, 0.0
        for candidate in range(len(offsets)):
            length = np.sqrt(squared_distances[candidate])
            tx, ty, tz = (
                offsets[candidate, 0] / length,
                offsets[candidate, 1] / length,
                offsets[candidate, 2] / length,
            )
            score, agreement, count, lower, upper = 0.0, 0.1, 0, 0.0, 0.0
            previous, following, backward, forward = i, i, 1e300, 1e300
            for k in range(len(offsets)):
                j = neighbors[i, k]
                agreement += (
                    prior_tangents[j, 0] * tx + prior_tangents[j, 1] * ty + prior_tangents[j, 2] * tz
                ) ** 32
                along = offsets[k, 0] * tx + offsets[k, 1] * ty + offsets[k, 2] * tz
                squared_residual = squared_distances[k] - along**2
                if squared_residual >= squared_tolerance:
                    continue
                score, count = score + 1 - squared_residual / squared_tolerance, count + 1
                lower, upper = min(lower, along), max(upper, along)
                if 0 < along < forward:
                    following, forward = j, along
                if 0 < -along < backward:
                    previous, backward = j, -along
            if count >= MIN_CHAIN_NEIGHBORS and score * agreement > best_score:
                max_gap, best_score = MAX_CHAIN_GAP_STEPS * (upper - lower) / count, score * agreement
                tangents[i, 0], tangents[i, 1], tangents[i, 2] = tx, ty, tz
                links[i, 0] = previous if backward < max_gap else i
                links[i, 1] = following if forward < max_gap else i
    return links, tangents
