"""Partitioning of a cloud on disk into tiles, and the search for each tile's halo.

Tiles are split by point count, not by area, so no density makes one too large. Each tile is stored as
small, compact cells, and its halo is the union of the cells nearest to its own. The halo is therefore as
many spacings wide in a sparse region as in a dense one, and a distant outlier adds little to it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.kdtree import build_flat_kdtree, query_flat_kdtree
from pointup.ops.vectors import compute_lengths

MAX_TILE_POINTS = 1 << 18  # on average; pivots come from a sample
MAX_TILE_OUTPUT_POINTS = 1 << 22  # bounds the work that a killed run loses

MAX_CELL_POINTS = 64
HALO_CELL_COUNT = 40  # per cell; covers about 20 spacings, well beyond the halo of a block
FARTHEST_HALO_CELL_COUNT = 12  # also around each cell's farthest point, for an elongated cell
MAX_HALO_POINTS = 1 << 18
ANCHOR_STRIDE = 16  # consecutive cells, which are near each other
CELL_DTYPE = np.dtype(
    [("center", np.float64, 3), ("farthest", np.float64, 3), ("start", np.int64), ("count", np.int64)]
)


class Split(NamedTuple):
    """An inner node of the split tree."""

    axes: tuple[int, ...]  # the split axis, then the two axes that break ties
    pivot_point: tuple[float, ...]  # of the first record of the upper side
    pivot_index: int  # its index in the input
    lower: "SplitTree"
    upper: "SplitTree"


type SplitTree = Split | int  # a leaf is the index of a tile


def count_tiles(point_count: int, ratio: float) -> int:
    """Return the number of tiles for `point_count` points at an upsampling `ratio`."""
    return math.ceil(point_count / min(MAX_TILE_POINTS, max(MAX_TILE_OUTPUT_POINTS // ratio, 1)))


def build_split_tree(sample: Array, axis_scale: Array, tiles: range) -> SplitTree:
    """Divide the `sample` records equally among `tiles`, which are no more than the records."""
    if len(tiles) == 1:
        return tiles[0]
    points = sample["points"]
    # Interdecile ranges, since one outlier would otherwise select the same axis at every level.
    deciles = np.quantile(points[:: len(points) // 1024 + 1], [0.1, 0.9], axis=0)
    axes = np.argsort(-np.ptp(deciles, axis=0) * axis_scale, kind="stable")
    middle = len(tiles) // 2
    rank = len(sample) * middle // len(tiles)
    coordinates = points[:, axes[0]]
    pivot_value = np.partition(coordinates, rank)[rank]
    ties = sample[coordinates == pivot_value]
    tie_order = np.lexsort([ties["index"], *ties["points"].T[axes[::-1]]])
    pivot = ties[tie_order[rank - np.count_nonzero(coordinates < pivot_value)]]
    split = Split(tuple(axes.tolist()), tuple(pivot["points"].tolist()), int(pivot["index"]), 0, 0)
    lower_mask = _is_below_pivot(split, sample, np.arange(len(sample)))
    return split._replace(
        lower=build_split_tree(sample.compress(lower_mask), axis_scale, tiles[:middle]),
        upper=build_split_tree(sample.compress(~lower_mask), axis_scale, tiles[middle:]),
    )


def assign_tiles(tree: SplitTree, records: Array, indices: Array | None = None) -> dict[int, Array]:
    """Return the indices of the `records` in each tile that has any, in ascending order of tiles."""
    indices = np.arange(len(records)) if indices is None else indices
    if not len(indices):
        return {}
    if isinstance(tree, int):
        return {tree: indices}
    lower_mask = _is_below_pivot(tree, records, indices)
    return assign_tiles(tree.lower, records, indices[lower_mask]) | assign_tiles(
        tree.upper, records, indices[~lower_mask]
    )


def _is_below_pivot(split: Split, records: Array, indices: Array) -> Array:
    """Compare lexicographically. The input index breaks the last tie, so duplicates can be split too."""
    coordinates, pivot_value = records["points"][indices, split.axes[0]], split.pivot_point[split.axes[0]]
    below_mask, tie_mask = coordinates < pivot_value, coordinates == pivot_value
    ties = records.take(indices[tie_mask])
    tie_below_mask = ties["index"] < split.pivot_index
    for axis in split.axes[:0:-1]:
        coordinates, pivot_value = ties["points"][:, axis], split.pivot_point[axis]
        tie_below_mask = (coordinates < pivot_value) | ((coordinates == pivot_value) & tie_below_mask)
    below_mask[tie_mask] = tie_below_mask
    return below_mask


def partition_cells(points: Array) -> tuple[Array, Array]:
    """Return a permutation of the distinct (N, 3) `points` that makes each cell contiguous, and the cells."""
    tree = build_flat_kdtree(points, size=MAX_CELL_POINTS)  # midpoint splits isolate an outlier in one cell
    starts = np.sort(tree.ranges[tree.children == 0, 0])
    cells = np.empty(len(starts), CELL_DTYPE)
    cells["start"], cells["count"] = starts, np.diff(starts, append=len(points))
    cells["center"] = np.add.reduceat(tree.points, starts) / cells["count"][:, None]
    distances = compute_lengths(tree.points - cells["center"].repeat(cells["count"], axis=0))
    farthest_indices = np.flatnonzero(
        distances == np.maximum.reduceat(distances, starts).repeat(cells["count"])
    )
    cells["farthest"] = tree.points[farthest_indices[np.searchsorted(farthest_indices, starts)]]
    return tree.order, cells


def find_halo_cells(tile: int, boxes: Array, read_cells: Callable[[int], Array]) -> dict[int, Array]:
    """Return the cells of `tile`'s halo, by tile. The (T, 2, 3) `boxes` bound each tile's cell centers."""
    own_cells = read_cells(tile)
    probes = np.concatenate([own_cells["center"], own_cells["farthest"]])
    tile_distances = _compute_box_distances(boxes[:, 0], boxes[:, 1], np.quantile(probes, [0, 1], axis=0))
    tile_distances[tile] = -1
    probe_indices = _find_border_probes(probes, own_cells["center"], boxes, tile_distances)
    if not len(probe_indices):
        return {}
    probes = probes[probe_indices]
    knn_distances = np.full((len(probes), HALO_CELL_COUNT), np.inf)
    knn_indices = np.zeros((len(probes), HALO_CELL_COUNT), int)  # into the concatenation of `visited_cells`
    visited_cells, cell_tiles = [], list[int]()
    for other in np.argsort(tile_distances, kind="stable").tolist():
        if tile_distances[other] > knn_distances[:, -1].max():
            break
        queries = np.flatnonzero(_compute_box_distances(probes, probes, boxes[other]) < knn_distances[:, -1])
        if len(queries):
            cells = read_cells(other)
            indices, distances = _find_nearest_cells(probes[queries], cells["center"])
            distances = np.hstack([knn_distances[queries], distances])
            indices = np.hstack([knn_indices[queries], indices + len(cell_tiles)])
            nearest = np.argsort(distances, kind="stable")[:, :HALO_CELL_COUNT]
            knn_distances[queries] = np.take_along_axis(distances, nearest, axis=1)
            knn_indices[queries] = np.take_along_axis(indices, nearest, axis=1)
            visited_cells.append(cells)
            cell_tiles += [other] * len(cells)

    # Order by neighbor rank, so that MAX_HALO_POINTS truncates the farthest cells.
    halo_mask = np.isfinite(knn_distances) & (knn_indices >= len(own_cells))
    halo_mask[probe_indices >= len(own_cells), FARTHEST_HALO_CELL_COUNT:] = False
    halo_indices, first_occurrences = np.unique(knn_indices.T[halo_mask.T], return_index=True)
    halo_indices, cells = halo_indices[np.argsort(first_occurrences)], np.concatenate(visited_cells)
    halo_indices = np.sort(halo_indices[np.cumsum(cells["count"][halo_indices]) <= MAX_HALO_POINTS])
    halo_tiles = np.array(cell_tiles)[halo_indices]
    return {other: cells[halo_indices[halo_tiles == other]] for other in np.unique(halo_tiles).tolist()}


def _find_border_probes(probes: Array, centers: Array, boxes: Array, tile_distances: Array) -> Array:
    """Return the indices of the (P, 3) `probes` whose nearest cells may not all be among the own `centers`.

    `tile_distances` bound those from the probes to the (T, 2, 3) `boxes`, and are negative for the own tile.
    """
    if len(centers) < HALO_CELL_COUNT:
        return np.arange(len(probes))
    # By the triangle inequality, the search radius of one probe bounds those of the next ones.
    anchor_indices = np.arange(len(probes)) // ANCHOR_STRIDE
    anchors = probes[::ANCHOR_STRIDE]
    radii = _find_nearest_cells(anchors, centers)[1][anchor_indices, -1]
    radii += compute_lengths(probes - anchors[anchor_indices])
    border_mask = np.zeros(len(probes), bool)
    for box in boxes[(tile_distances >= 0) & (tile_distances <= radii.max())]:
        border_mask |= _compute_box_distances(probes, probes, box) <= radii
    return np.flatnonzero(border_mask)


def _find_nearest_cells(probes: Array, centers: Array) -> tuple[Array, Array]:
    """Return the (P, K) indices of up to HALO_CELL_COUNT `centers` nearest to `probes`, and the distances."""
    tree = build_flat_kdtree(centers.copy())
    indices, distances = query_flat_kdtree(tree, probes.copy(), min(HALO_CELL_COUNT, len(centers)))
    return tree.order[indices], distances


def _compute_box_distances(minima: Array, maxima: Array, box: Array) -> Array:
    """Return the (N,) distances from the boxes with (N, 3) `minima` and `maxima` to the (2, 3) `box`."""
    return compute_lengths(np.maximum(np.maximum(minima - box[1], box[0] - maxima), 0))
