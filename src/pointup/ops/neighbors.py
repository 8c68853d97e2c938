"""Neighbor search: k nearest neighbors (kNN), radius search, and kNN from generated to input points."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import dispatch_on_type, find_indices, take_rows
from pointup.ops.graph import NEIGHBOR_COUNT, LocalFrameGraph
from pointup.ops.jit import kernel
from pointup.ops.kdtree import (
    FlatKDTree,
    build_flat_kdtree,
    gather_leaf_candidates,
    query_flat_kdtree,
)
from pointup.ops.simd import (
    LANE_COUNT,
    Vector,
    allocate_buffer,
    broadcast,
    count_trailing_zeros,
    dot,
    gather_rows,
    get_bits_below,
    load,
    load_vector,
    store,
    subroutine,
)

INPUT_KNN_COUNT = 5  # input points that each generated point is projected and interpolated from
MAX_RADIUS_NEIGHBORS = 20  # twice the count within the repulsion radius in a uniform cloud
MAX_LEAF_CANDIDATES = 2048  # a leaf with more is far sparser than its surroundings, and is searched by point
RADIUS_SEARCH_LEAF_SIZE = 64  # testing a candidate is cheap, so larger leaves that share a traversal pay
MAX_RADIUS_ATTEMPTS = 6
MIN_SQUARED_RADIUS = 1e-36  # a smaller float32 is nearly subnormal, and stops shrinking
MAX_RANKED_COUNT = 8 * NEIGHBOR_COUNT  # ranking takes quadratic time
MIN_POINTS_PER_THREAD = 8192
DISTANCE_STEP_COUNT = 1 << 18  # 4 NEIGHBOR_COUNT times as many are exact in float32
FAR = 1e30  # a squared distance beyond every radius


def find_knn(tree: FlatKDTree, threads: int) -> tuple[Array, Array]:
    """Find the NEIGHBOR_COUNT nearest other points of each of `tree.points`.

    Returns:
        (N, K) indices into `tree.points`, nearest first, and the (N,) mean distances to them.
    """
    neighbors = np.empty((len(tree.points), NEIGHBOR_COUNT), np.int32)
    mean_distances = np.full(len(tree.points), -1.0)
    map_ranges(
        lambda start, stop: _search_knn(tree, start, stop, neighbors, mean_distances), len(neighbors), threads
    )
    unresolved = np.flatnonzero(mean_distances < 0)
    neighbors[unresolved], mean_distances[unresolved] = _query_knn(tree, tree.points[unresolved], threads)
    return neighbors, mean_distances


def find_subset_knn(points: Array, query_indices: Array, threads: int) -> tuple[Array, Array]:
    """Compute the result of `find_knn` for only the (M,) `query_indices` of (N, 3) `points`."""
    tree = build_flat_kdtree(points)
    neighbors, mean_distances = _query_knn(tree, points[query_indices], threads)
    return tree.order[neighbors], mean_distances


def _query_knn(tree: FlatKDTree, query_points: Array, threads: int) -> tuple[Array, Array]:
    """Compute the result of `find_knn` for (M, 3) `query_points` of the tree, one traversal each."""
    neighbors = np.empty((len(query_points), NEIGHBOR_COUNT), np.int32)
    mean_distances = np.empty(len(query_points))

    def query_range(start: int, stop: int) -> None:
        indices, distances = query_flat_kdtree(tree, query_points[start:stop], NEIGHBOR_COUNT + 1)
        neighbors[start:stop], mean_distances[start:stop] = indices[:, 1:], distances[:, 1:].mean(1)

    map_ranges(query_range, len(query_points), threads)
    return neighbors, mean_distances


def map_ranges(function: Callable[[int, int], None], count: int, threads: int) -> None:
    """Divide `range(count)` among up to `threads` concurrent calls of `function(start, stop)`."""
    threads = min(threads, count // MIN_POINTS_PER_THREAD)
    if threads <= 1:
        function(0, count)
        return
    bounds = [count * i // threads for i in range(threads + 1)]
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(function, bounds, bounds[1:]))


def find_radius_neighbors(points: Array, radii: Array) -> tuple[Array, Array]:
    """Find the other points within (N,) `radii` of (N, 3) `points`, shrinking a radius that holds too many.

    Returns:
        (N, MAX_RADIUS_NEIGHBORS + 1) indices, and the (N,) number of valid entries in each row.
    """
    tree = build_flat_kdtree(points, size=RADIUS_SEARCH_LEAF_SIZE)
    neighbors = np.empty((len(points), MAX_RADIUS_NEIGHBORS + 1), np.int32)
    return neighbors, _search_radius(tree, radii.take(tree.order), neighbors)


@dispatch_on_type
def build_search_tree(points: Array) -> FlatKDTree:
    """Build what `query_search_tree` needs to search the (N, 3) `points`."""
    return build_flat_kdtree(points)


@dispatch_on_type
def query_search_tree(query_points: Array, tree: FlatKDTree, count: int) -> Array:
    """Return the (M, count) indices of the points nearest to the (M, 3) `query_points`, nearest first."""
    return tree.order.take(query_flat_kdtree(tree, query_points, count)[0])


def find_input_knn(
    query_points: Array,
    parent_indices: Array,
    tree: FlatKDTree,
    graph: LocalFrameGraph,
    count: int = INPUT_KNN_COUNT,
) -> Array:
    """Find the (M, count) nearest input points of (M, 3) `query_points`, nearest first.

    The first is exact. The others are approximate: they come from the neighborhood of the parent.

    Args:
        parent_indices: (M,) index of an input point near each query point.
        tree: over the N input points.
        graph: of the input points.
    """
    knn_indices, unverified_mask = search_parent_neighborhoods(query_points, parent_indices, graph, count)
    if len(indices := find_indices(unverified_mask)):
        knn_indices[indices] = query_search_tree(take_rows(query_points, indices), tree, count)
    return knn_indices


@kernel
def _search_knn(tree: FlatKDTree, first: int, last: int, neighbors: Array, mean_distances: Array) -> None:
    """Search each leaf that starts in `range(first, last)` with a growing radius.

    The (N,) `mean_distances` must be negative, and stay so for an unresolved point.
    """
    points, _, ranges, children, boxes = tree
    stack, capacity = np.empty(len(children), np.int32), MAX_LEAF_CANDIDATES
    candidates, candidate_indices = np.zeros((3, capacity + LANE_COUNT)), np.empty(capacity, np.int32)
    # Squared distances are computed in float64, and compared in float32 as fractions of the squared radius.
    fractions, hits = allocate_buffer(capacity // LANE_COUNT + 1), np.empty(capacity, np.uint32)
    keys, ranks = allocate_buffer(MAX_RANKED_COUNT // LANE_COUNT + 1), allocate_buffer(1)
    flat_fractions, flat_keys = fractions.reshape(-1), keys.reshape(-1)
    tie_counts, nearest = np.empty(MAX_RANKED_COUNT, np.uint8), np.zeros(MAX_RANKED_COUNT, np.uint32)
    initial_squared_radii = np.zeros(len(children))
    for node in range(len(children)):
        start, stop = ranges[node, 0], ranges[node, 1]
        if stop - start > NEIGHBOR_COUNT // 2:  # with fewer points, the parent's estimate is better
            squared_diagonal = 0.0
            for axis in range(3):
                squared_diagonal += (boxes[node, 1, axis] - boxes[node, 0, axis]) ** 2
            initial_squared_radii[node] = squared_diagonal * 0.21 * NEIGHBOR_COUNT / (stop - start)
        child = children[node]
        if child:
            initial_squared_radii[child] = initial_squared_radii[child + 1] = initial_squared_radii[node]
            continue
        unresolved_count = stop - start if first <= start < last and initial_squared_radii[node] > 0 else 0
        for attempt in range(MAX_RADIUS_ATTEMPTS):
            if not unresolved_count:
                break
            squared_radius = initial_squared_radii[node] * (1 << attempt)
            count = gather_leaf_candidates(tree, node, squared_radius, stack, candidates, candidate_indices)
            if count < 0:
                break
            for i in range(start, stop):
                if mean_distances[i] >= 0:
                    continue
                x, y = points[i, 0] - boxes[node, 0, 0], points[i, 1] - boxes[node, 0, 1]
                z = points[i, 2] - boxes[node, 0, 2]
                for j in range(-(-count // LANE_COUNT) * LANE_COUNT):
                    dx, dy, dz = candidates[0, j] - x, candidates[1, j] - y, candidates[2, j] - z
                    flat_fractions[j] = (dx * dx + dy * dy + dz * dz) / squared_radius
                hit_count = _select_below(fractions, count, 1.0, candidate_indices, np.int64(i), hits)
                if not NEIGHBOR_COUNT <= hit_count <= MAX_RANKED_COUNT:
                    continue
                for k in range(hit_count):
                    flat_keys[k] = flat_fractions[hits[k]]
                _rank_keys(keys, flat_keys, hit_count, ranks, tie_counts, nearest)
                if flat_keys[nearest[0]] < MIN_SQUARED_RADIUS:  # float32 cannot order them
                    continue
                distance_sum = 0.0
                for k in range(NEIGHBOR_COUNT):
                    neighbors[i, k] = candidate_indices[hits[nearest[k]]]
                    distance_sum += math.sqrt(flat_keys[nearest[k]])
                mean_distances[i] = distance_sum * math.sqrt(squared_radius) / NEIGHBOR_COUNT
                unresolved_count -= 1


@subroutine
def _select_below(
    values: Array,
    count: int,
    threshold: float,
    candidate_indices: Array,
    excluded_index: np.int64,
    hits: Array,
) -> int:
    """Write to `hits` the candidates whose value is below `threshold`, and return their number.

    `values` is a lane buffer of `count` values, row by row. The candidate `excluded_index` is skipped.
    """
    hit_count = 0
    for start in range(0, count, 64):
        bits, size = 0, min(count - start, 64)
        for shift in range(0, size, LANE_COUNT):
            bits |= get_bits_below(load(values, (start + shift) // LANE_COUNT), threshold) << shift
        bits &= ~(-2 << (size - 1))
        while bits:
            j = np.uint32(start + count_trailing_zeros(bits))
            hits[np.uint32(hit_count)], bits = j, bits & (bits - 1)
            hit_count += candidate_indices[j] != excluded_index
    return hit_count


@subroutine
def _rank_keys(
    keys: Array, flat_keys: Array, count: int, ranks: Array, tie_counts: Array, nearest: Array
) -> None:
    """Write the positions of `count` keys to `nearest`, in order of increasing key.

    `flat_keys` is a view of the lane buffer `keys`. `ranks` and `tie_counts` are scratch buffers.
    Ranking by counting has no branches, so it is faster than sorting.
    """
    for rank in range(MAX_RANKED_COUNT):
        tie_counts[rank] = 0
    for start in range(0, count, LANE_COUNT):
        row, smaller_counts = load(keys, start // LANE_COUNT), broadcast(0)
        for other in range(count):
            smaller_counts += flat_keys[other] < row
        store(ranks, 0, smaller_counts)
        for lane in range(min(count - start, LANE_COUNT)):
            smaller_count = np.uint32(ranks[0, lane])
            nearest[smaller_count + tie_counts[smaller_count]] = start + lane
            tie_counts[smaller_count] += 1


@kernel
def _search_radius(tree: FlatKDTree, radii: Array, neighbors: Array) -> Array:
    """Implement `find_radius_neighbors`. `radii` are in tree order, and the results in the original order."""
    points, order, ranges, children, boxes = tree
    neighbor_counts = np.empty(len(points), np.int32)
    row_count = len(points) // LANE_COUNT + 1
    stack, capacity = np.empty(len(children), np.int32), row_count * LANE_COUNT
    # Only the start of these buffers is usually touched. Stale lanes are computed, and then masked.
    coordinates = np.empty((3 * row_count, LANE_COUNT), np.float32)
    squared_distances = np.empty((row_count, LANE_COUNT), np.float32)
    candidates, candidate_indices = coordinates.reshape(3, capacity), np.empty(capacity, np.int32)
    hits = np.empty(capacity, np.uint32)
    for node in range(len(children)):
        if children[node]:
            continue
        start, stop, max_radius = np.uint32(ranges[node, 0]), np.uint32(ranges[node, 1]), 0.0
        for i in range(start, stop):
            max_radius = max(max_radius, radii[i])
        count = gather_leaf_candidates(tree, node, max_radius**2, stack, candidates, candidate_indices)
        for j in range(count):
            candidate_indices[j] = order[np.uint32(candidate_indices[j])]
        for i in range(start, stop):
            x, y = points[i, 0] - boxes[node, 0, 0], points[i, 1] - boxes[node, 0, 1]
            z, squared_radius = points[i, 2] - boxes[node, 0, 2], np.float64(radii[i]) ** 2
            for row in range(-(-count // LANE_COUNT)):
                dx, dy = load(coordinates, row) - x, load(coordinates, row_count + row) - y
                dz = load(coordinates, 2 * row_count + row) - z
                store(squared_distances, row, dx * dx + dy * dy + dz * dz)
            index = np.uint32(order[i])
            while True:
                hit_count = _select_below(
                    squared_distances, count, squared_radius, candidate_indices, np.int64(index), hits
                )
                if hit_count <= MAX_RADIUS_NEIGHBORS:
                    break
                squared_radius *= 0.8 * MAX_RADIUS_NEIGHBORS / hit_count
                if squared_radius < MIN_SQUARED_RADIUS:  # the hits coincide in float32, so any will do
                    hit_count = MAX_RADIUS_NEIGHBORS
                    break
            neighbor_counts[index] = hit_count
            for k in range(hit_count):
                neighbors[index, k] = candidate_indices[hits[k]]
    return neighbor_counts


@dispatch_on_type
@kernel
def search_parent_neighborhoods(
    query_points: Array, parent_indices: Array, graph: LocalFrameGraph, count: int
) -> tuple[Array, Array]:
    """Return (M, count) nearest candidates, and the (M,) mask of rows where a nearer point may exist.

    The candidates are the parent and all but its farthest neighbor. Each lane holds a query point.
    """
    points, neighbors, local_scale, frames, offsets, _ = graph
    knn_indices = np.empty((len(query_points), count), np.int32)
    unverified_mask = np.empty(len(query_points), np.bool_)
    offset_table, frame_table = offsets.reshape(len(points), -1), frames.reshape(len(points), -1)
    candidates, frame, queries = allocate_buffer(3 * NEIGHBOR_COUNT), allocate_buffer(9), allocate_buffer(4)
    candidate_keys, keys = allocate_buffer(NEIGHBOR_COUNT), allocate_buffer(count)
    parents = np.empty(LANE_COUNT, np.int32)
    for start in range(0, len(query_points), LANE_COUNT):
        for lane in range(LANE_COUNT):
            i = np.uint32(min(start + lane, len(query_points) - 1))
            parents[lane] = j = np.uint32(parent_indices[i])
            for axis in range(3):
                queries[axis, lane] = query_points[i, axis] - points[j, axis]
            queries[3, lane] = local_scale[j]
        gather_rows(offset_table, parents, candidates)
        gather_rows(frame_table, parents, frame)
        offset, farthest = (
            load_vector(queries, 0) * (1 / load(queries, 3)),
            load_vector(candidates, 3 * NEIGHBOR_COUNT - 3),
        )
        query = Vector(
            dot(load_vector(frame, 0), offset),
            dot(load_vector(frame, 3), offset),
            dot(load_vector(frame, 6), offset),
        )
        # An integer key holds the squared distance, relative to the farthest neighbor, and the candidate.
        factor = DISTANCE_STEP_COUNT / dot(farthest, farthest)
        for k in range(NEIGHBOR_COUNT):
            offset = query - load_vector(candidates, 3 * k - 3) if k else query
            level = math.floor(min(4 * DISTANCE_STEP_COUNT - 1, dot(offset, offset) * factor))
            store(candidate_keys, k, level * NEIGHBOR_COUNT + k)
        threshold = broadcast(0)
        for rank in range(count):  # selection sort: insertion compiles to masked stores, which are slow
            key = broadcast(FAR)
            for k in range(NEIGHBOR_COUNT):
                key = min(key, load(candidate_keys, k) + FAR * (load(candidate_keys, k) < threshold))
            store(keys, rank, key)
            threshold = key + 1
        # The nearest candidate is exact if the ball that reaches it lies inside the parent's kNN ball.
        ball_extent = math.sqrt(load(keys, 0) * (1 / NEIGHBOR_COUNT) + 1) + math.sqrt(
            dot(query, query) * factor
        )
        verified_bits = get_bits_below(ball_extent, DISTANCE_STEP_COUNT**0.5)
        for lane in range(min(LANE_COUNT, len(query_points) - start)):
            i, j = np.uint32(start + lane), np.uint32(parents[lane])
            unverified_mask[i] = not verified_bits >> lane & 1
            for rank in range(count):
                k = int(keys[rank, lane]) & NEIGHBOR_COUNT - 1
                knn_indices[i, rank] = neighbors[j, np.uint32(max(k - 1, 0))] if k else j
    return knn_indices, unverified_mask
