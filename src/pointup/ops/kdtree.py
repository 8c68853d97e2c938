"""An array-backed k-d tree for compiled kernels. All points of a leaf share one traversal."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.simd import subroutine

if TYPE_CHECKING:
    from scipy.spatial import KDTree

MAX_LEAF_SIZE = 32
SORTED_LEAF_BATCH_SIZE = 256  # their points and nodes stay in the cache
MAX_COORDINATE = float(np.finfo(float).max)  # kernels assume finite values


class FlatKDTree(NamedTuple):
    points: Array  # (N, 3) sorted by leaf
    order: Array  # (N,) original index of each sorted point
    ranges: Array  # (nodes, 2) start and stop indices into `points`
    children: Array  # (nodes,) index of the first of two adjacent children, or 0 for a leaf
    boxes: Array  # (nodes, 2, 3) minimum and maximum corners


def build_kdtree(points: Array) -> "KDTree":
    """Build SciPy's tree over (N, 3) `points`, with the options that are fastest to build."""
    from scipy.spatial import KDTree  # slow to import, and most runs never need it

    return KDTree(points, balanced_tree=False, compact_nodes=False)


def build_flat_kdtree(points: Array, sort_leaves: bool = False, size: int = MAX_LEAF_SIZE) -> FlatKDTree:
    """Build a tree over (N, 3) `points` by midpoint splits.

    Args:
        sort_leaves: also sort within each leaf, so that consecutive points are usually near neighbors.
        size: maximum points per leaf.
    """
    order = np.arange(len(points), dtype=np.int32)
    ranges, children, boxes = _build_nodes(points, order, np.array([[0, len(points)]], np.int32), size)
    if sort_leaves:
        leaf_ranges = ranges[children == 0]
        for start in range(0, len(leaf_ranges), SORTED_LEAF_BATCH_SIZE):
            _build_nodes(points, order, leaf_ranges[start : start + SORTED_LEAF_BATCH_SIZE], 2)
    return FlatKDTree(points.take(order, axis=0), order, ranges, children, boxes)


def _build_nodes(points: Array, order: Array, roots: Array, leaf_size: int) -> tuple[Array, Array, Array]:
    """Split (R, 2) ranges of `order` in place, and return the nodes' `ranges`, `children` and `boxes`."""
    capacity = len(roots) + 2 * int((roots[:, 1] - roots[:, 0]).sum())
    ranges, children = np.empty((capacity, 2), np.int32), np.empty(capacity, np.int32)
    boxes = np.empty((capacity, 2, 3))
    ranges[: len(roots)] = roots
    node_count = _split_nodes(points, order, ranges, children, boxes, len(roots), leaf_size)
    return ranges[:node_count], children[:node_count], boxes[:node_count]


@kernel
def _split_nodes(
    points: Array, order: Array, ranges: Array, children: Array, boxes: Array, node_count: int, leaf_size: int
) -> int:
    """Append the descendants of the first `node_count` nodes breadth first, and return the total count."""
    node = 0
    while node < node_count:
        start, stop = ranges[node, 0], ranges[node, 1]
        x0 = y0 = z0 = MAX_COORDINATE
        x1 = y1 = z1 = -MAX_COORDINATE
        for i in range(np.uint32(start), np.uint32(stop)):  # unsigned indices skip the negative index check
            index = np.uint32(order[i])
            x, y, z = points[index, 0], points[index, 1], points[index, 2]
            x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
        boxes[node, 0, 0], boxes[node, 0, 1], boxes[node, 0, 2] = x0, y0, z0
        boxes[node, 1, 0], boxes[node, 1, 1], boxes[node, 1, 2] = x1, y1, z1
        max_extent = max(x1 - x0, y1 - y0, z1 - z0)
        split_axis = 0 if x1 - x0 == max_extent else 1 if y1 - y0 == max_extent else 2
        children[node] = 0
        if stop - start > leaf_size:
            pivot_value, split_index = boxes[node, 0, split_axis] + max_extent / 2, start
            for i in range(np.uint32(start), np.uint32(stop)):
                index = np.uint32(order[i])
                order[i], order[np.uint32(split_index)] = order[np.uint32(split_index)], index
                split_index += points[index, split_axis] < pivot_value
            if split_index in (start, stop):  # the points coincide
                split_index = (start + stop) // 2
            ranges[node_count, 0], ranges[node_count, 1] = start, split_index
            ranges[node_count + 1, 0], ranges[node_count + 1, 1] = split_index, stop
            children[node] = node_count
            node_count += 2
        node += 1
    return node_count


@kernel
def query_flat_kdtree(tree: FlatKDTree, query_points: Array, count: int) -> tuple[Array, Array]:
    """Find the `count` nearest of at least as many `tree.points` to each of (M, 3) `query_points`.

    Returns:
        (M, count) indices into `tree.points`, nearest first, and their (M, count) distances.
    """
    points, _, ranges, children, boxes = tree
    indices = np.zeros((len(query_points), count), np.int32)
    squared_distances = np.full((len(query_points), count), MAX_COORDINATE)
    stack, stack_distances = np.empty(len(children), np.int32), np.empty(len(children))
    for i in range(len(query_points)):
        x, y, z = query_points[i, 0], query_points[i, 1], query_points[i, 2]
        stack[0], stack_distances[0], depth, found_count = 0, 0.0, 1, 0
        while depth:
            depth -= 1
            node = stack[depth]
            if stack_distances[depth] >= squared_distances[i, count - 1]:
                continue
            child = children[node]
            if child:
                first = _compute_squared_gap(boxes, child, (x, y, z), (x, y, z))
                second = _compute_squared_gap(boxes, child + 1, (x, y, z), (x, y, z))
                stack[depth], stack_distances[depth] = child + (first < second), max(first, second)
                stack[depth + 1], stack_distances[depth + 1] = child + (first >= second), min(first, second)
                depth += 2
                continue
            for j in range(ranges[node, 0], ranges[node, 1]):
                squared_distance = (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2
                if squared_distance < squared_distances[i, count - 1]:  # insertion sort
                    rank, found_count = min(found_count, count - 1), found_count + 1
                    while rank and squared_distances[i, rank - 1] > squared_distance:
                        indices[i, rank] = indices[i, rank - 1]
                        squared_distances[i, rank] = squared_distances[i, rank - 1]
                        rank -= 1
                    indices[i, rank], squared_distances[i, rank] = j, squared_distance
        for rank in range(count):
            squared_distances[i, rank] = math.sqrt(squared_distances[i, rank])
    return indices, squared_distances


@subroutine
def _compute_squared_gap(
    boxes: Array, node: int, lower: tuple[float, ...], upper: tuple[float, ...]
) -> float:
    """Compute the squared distance between the box of `node` and the box from `lower` to `upper`."""
    squared_distance = 0.0
    for axis in range(3):
        gap = _compute_gap(boxes[node, 0, axis] - upper[axis], lower[axis] - boxes[node, 1, axis])
        squared_distance += gap * gap
    return squared_distance


@subroutine
def _compute_gap(a: float, b: float) -> float:
    """Return max(a, b, 0) without a branch, given that at most one is positive."""
    return 0.5 * (a + abs(a) + (b + abs(b)))


@subroutine
def gather_leaf_candidates(
    tree: FlatKDTree, leaf: int, squared_radius: float, stack: Array, candidates: Array, indices: Array
) -> int:
    """Gather the points within a radius of the box of `leaf`, and some that are beyond it.

    Args:
        stack: (nodes,) scratch buffer.
        candidates: (3, capacity) output coordinates, relative to the box's minimum corner.
        indices: (capacity,) output indices into `tree.points`.

    Returns:
        The number of points gathered, or -1 if the capacity is too small.
    """
    points, _, ranges, children, boxes = tree
    lower = boxes[leaf, 0, 0], boxes[leaf, 0, 1], boxes[leaf, 0, 2]
    upper = boxes[leaf, 1, 0], boxes[leaf, 1, 1], boxes[leaf, 1, 2]
    hx, hy, hz = (upper[0] - lower[0]) / 2, (upper[1] - lower[1]) / 2, (upper[2] - lower[2]) / 2
    stack[0], depth, count, radius = 0, 1, 0, math.sqrt(squared_radius)
    while depth:
        depth -= 1
        node = np.uint32(stack[depth])
        if children[node]:
            for child in range(np.uint32(children[node]), np.uint32(children[node] + 2)):
                stack[depth] = child
                depth += _compute_squared_gap(boxes, child, lower, upper) <= squared_radius
            continue
        if count + ranges[node, 1] - ranges[node, 0] > len(indices):
            return -1
        for j in range(np.uint32(ranges[node, 0]), np.uint32(ranges[node, 1])):
            x, y, z = points[j, 0] - lower[0], points[j, 1] - lower[1], points[j, 2] - lower[2]
            column = np.uint32(count)
            candidates[0, column], candidates[1, column], candidates[2, column], indices[column] = x, y, z, j
            count += (
                (abs(x - hx) <= hx + radius) & (abs(y - hy) <= hy + radius) & (abs(z - hz) <= hz + radius)
            )
    return count


@kernel
def gather_ball(tree: FlatKDTree, center: int, radius: float, stack: Array, indices: Array) -> int:
    """Write to the (N,) `indices` the points within `radius` of `tree.points[center]`; return the count."""
    stack[0], depth, count = 0, 1, 0
    while depth:
        depth -= 1
        node = stack[depth]
        if compute_squared_box_distance(tree, node, center) > radius**2:
            continue
        if tree.children[node]:
            stack[depth], stack[depth + 1] = tree.children[node], tree.children[node] + 1
            depth += 2
            continue
        for j in range(tree.ranges[node, 0], tree.ranges[node, 1]):
            squared_distance = 0.0
            for axis in range(3):
                squared_distance += (tree.points[j, axis] - tree.points[center, axis]) ** 2
            if squared_distance <= radius**2:
                indices[count] = j
                count += 1
    return count


@kernel
def compute_squared_box_distance(tree: FlatKDTree, node: int, index: int) -> float:
    """Compute the squared distance from the box of `node` to `tree.points[index]`."""
    squared_distance = 0.0
    for axis in range(3):
        coordinate = tree.points[index, axis]
        gap = max(tree.boxes[node, 0, axis] - coordinate, coordinate - tree.boxes[node, 1, axis], 0.0)
        squared_distance += gap**2
    return squared_distance
