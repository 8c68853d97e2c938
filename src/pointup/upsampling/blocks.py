"""Domain decomposition: blocks that are upsampled independently and meet without a seam."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.models.backends import Map
from pointup.ops.graph import has_masked_neighbor
from pointup.ops.jit import kernel

MAX_BLOCK_POINTS = 1 << 16
MAX_BLOCK_OUTPUT_POINTS = 1 << 19
MIN_SPLIT_POINTS = 65
# Halo widths, in graph hops. Adjacent blocks generate the same points in the inner halo, so the points of
# each are repelled by those that the other keeps. The outer halo is only context for the network.
INNER_HALO_HOPS = 2
HALO_HOPS = 5


class Block(NamedTuple):
    """A subgraph: the core points, then the halo points in order of hop distance."""

    point_indices: Array  # (N,) indices into the full graph
    neighbors: Array  # (N, K) indices into the block; a neighbor beyond the halo is replaced by the point
    core_count: int
    generating_count: int  # the core and the inner halo
    shared_mask: Array  # (generating_count,) true where an adjacent block also generates points


def partition_blocks(
    coordinates: Array, outputs_per_input: Array, indices: Array, size_factor: int = 1
) -> list[Array]:
    """Split `indices` at the median of the widest axis until each block is within the limits.

    Args:
        coordinates: (N, D) coordinates of all points.
        outputs_per_input: (N,) estimated output points for each point.
        indices: Ascending indices of the points to partition.
        size_factor: Multiplies the limits.

    Returns:
        The ascending core indices of each block.
    """
    if len(indices) < MIN_SPLIT_POINTS or (
        len(indices) <= size_factor * MAX_BLOCK_POINTS
        and outputs_per_input[indices].sum() <= size_factor * MAX_BLOCK_OUTPUT_POINTS
    ):
        return [indices]
    extents = np.ptp(coordinates[indices[:: len(indices) // 4096 + 1]], axis=0)
    median_rank = len(indices) // 2
    halves = np.split(np.argpartition(coordinates[indices, extents.argmax()], median_rank), [median_rank])
    return [
        block
        for half in halves
        for block in partition_blocks(coordinates, outputs_per_input, indices[np.sort(half)], size_factor)
    ]


def map_blocks[Result](
    run_block: Callable[[int, Map], Result], block_count: int, threads: int
) -> Generator[Result, None, None]:
    """Yield `run_block(block_index, map_batches)` for each block, in order.

    Threads take whole blocks and, if there are too few blocks, also the network batches within each.
    """
    block_pool, batch_pool = ThreadPoolExecutor(threads), ThreadPoolExecutor(threads)
    map_tasks: Map = block_pool.map if min(block_count, threads) > 1 else map
    map_batches: Map = batch_pool.map if block_count < threads else map
    try:
        yield from map_tasks(lambda index: run_block(index, map_batches), range(block_count))
        block_pool.shutdown()
        batch_pool.shutdown()
    finally:
        for pool in block_pool, batch_pool:  # an interrupt must not wait for running blocks
            pool.shutdown(wait=False, cancel_futures=True)


def add_halo(neighbors: Array, core_indices: Array) -> Block:
    """Extract `core_indices` and all points within HALO_HOPS of them from the (N, K) graph `neighbors`."""
    if len(core_indices) == len(neighbors):
        return Block(core_indices, neighbors, len(neighbors), len(neighbors), core_indices < 0)
    local_ids = np.zeros(len(neighbors), np.int32)  # 1 + index in the block, or 0; zeros are allocated lazily
    layers, point_count = [core_indices.astype(np.int64)], 0
    for hop in range(HALO_HOPS + 1):
        local_ids[layers[-1]] = np.arange(1, len(layers[-1]) + 1) + point_count
        point_count += len(layers[-1])
        if hop < HALO_HOPS:
            border = layers[-1][_detect_border_points(neighbors, layers[-1], local_ids)]
            adjacent_indices = neighbors.take(border, axis=0).ravel()
            layers.append(np.unique(adjacent_indices[local_ids.take(adjacent_indices) == 0]).astype(np.int64))
    point_indices = np.concatenate(layers)
    local_neighbors = _renumber_neighbors(neighbors, point_indices, local_ids)

    generating_count = sum(map(len, layers[: INNER_HALO_HOPS + 1]))
    shared_mask = np.arange(point_count) >= len(core_indices)
    for _ in range(INNER_HALO_HOPS if shared_mask.any() else 0):
        shared_mask |= has_masked_neighbor(shared_mask, local_neighbors)
    return Block(
        point_indices, local_neighbors, len(core_indices), generating_count, shared_mask[:generating_count]
    )


@kernel
def _detect_border_points(neighbors: Array, indices: Array, local_ids: Array) -> Array:
    """Return the mask of the (M,) `indices` that have a neighbor whose entry in `local_ids` is 0."""
    border_mask = np.empty(len(indices), np.bool_)
    for row, i in enumerate(indices):
        min_id = 1
        for k in range(neighbors.shape[1]):
            min_id = min(min_id, local_ids[np.uint32(neighbors[i, k])])
        border_mask[row] = min_id == 0
    return border_mask


@kernel
def _renumber_neighbors(neighbors: Array, point_indices: Array, local_ids: Array) -> Array:
    """Return the `neighbors` of a `Block`."""
    local_neighbors = np.empty((len(point_indices), neighbors.shape[1]), np.int32)
    for row, i in enumerate(point_indices):
        for k in range(neighbors.shape[1]):
            local_id = local_ids[np.uint32(neighbors[i, k])]
            local_neighbors[row, k] = local_id - 1 if local_id else row
    return local_neighbors
