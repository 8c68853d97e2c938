"""Exact k-nearest-neighbor search on a GPU, as one Triton kernel.

Consecutive points form tiles, and consecutive tiles form groups, each with a bounding box. One warp takes
WIDTH consecutive queries and visits the boxes nearest first, until none can hold a closer point. The result
is exact for any order of the points, and fast when consecutive points are close together.
"""

# mypy: allow-untyped-decorators
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDTH = 32  # queries in a program, points in a tile, and tiles in a group


def search_knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """Return the (B, M, k) indices of the (B, N, 3) `points` nearest to each of the (B, M, 3) `queries`."""
    (batch_size, point_count, _), query_count = points.shape, queries.shape[1]
    padding = points[:, -1:].expand(-1, -point_count % WIDTH**2, -1)
    points = torch.cat([points, padding], dim=1).float()
    # A box is its minimum corner and its negated maximum corner, so one reduction merges boxes.
    tile_boxes = torch.cat([points, -points], dim=2).unflatten(1, (-1, WIDTH)).amin(2)
    group_boxes = tile_boxes.unflatten(1, (-1, WIDTH)).amin(2)
    group_count = group_boxes.shape[1]
    indices = torch.empty(batch_size, query_count, k, dtype=torch.long, device=points.device)
    _search_kernel[triton.cdiv(query_count, WIDTH), batch_size](
        queries.float().contiguous(),
        points.contiguous(),
        tile_boxes.contiguous(),
        group_boxes.contiguous(),
        indices,
        query_count,
        point_count,
        group_count,
        k=k,
        slot_count=triton.next_power_of_2(k),
        group_slot_count=max(triton.next_power_of_2(group_count), WIDTH),
        width=WIDTH,
        num_warps=1,
    )
    return indices


@triton.jit
def _compute_axis_gap(boxes: tl.tensor, low: tl.tensor, high: tl.tensor) -> Any:
    """Return the squared gap along one axis between `boxes` and the interval from `low` to `high`."""
    gap = tl.maximum(tl.maximum(tl.load(boxes) - high, low + tl.load(boxes + 3)), 0.0)
    return gap * gap


@triton.jit
def _insert_keys(best: tl.tensor, keys: tl.tensor) -> Any:
    """Replace the largest of each row of `best` by the smallest of that row of `keys`, while it is larger."""
    smallest, largest = tl.min(keys, 1), tl.max(best, 1)
    while tl.max((smallest < largest).to(tl.int32), 0) > 0:
        best = tl.where(best == largest[:, None], tl.minimum(smallest, largest)[:, None], best)
        keys = tl.where(keys == smallest[:, None], 0x7FFFFFFFFFFFFFFF, keys)
        smallest, largest = tl.min(keys, 1), tl.max(best, 1)
    return best


@triton.jit
def _search_kernel(
    queries: tl.tensor,
    points: tl.tensor,
    tile_boxes: tl.tensor,
    group_boxes: tl.tensor,
    output: tl.tensor,
    query_count: tl.int32,
    point_count: tl.int32,
    group_count: tl.int32,
    k: tl.constexpr,
    slot_count: tl.constexpr,
    group_slot_count: tl.constexpr,
    width: tl.constexpr,
) -> None:
    cloud, lanes = tl.program_id(1).to(tl.int64), tl.arange(0, width)
    query_indices = cloud * query_count + tl.minimum(tl.program_id(0) * width + lanes, query_count - 1)
    x = tl.load(queries + 3 * query_indices)
    y = tl.load(queries + 3 * query_indices + 1)
    z = tl.load(queries + 3 * query_indices + 2)

    # A key holds a squared distance in its high 32 bits and a point index in its low ones.
    slots = tl.arange(0, slot_count).to(tl.int64)[None, :] + tl.zeros((width, 1), tl.int64)
    best = tl.where(slots < k, slots + 0x7F00000000000000, -1)
    limits = (tl.max(best, 1) >> 32).to(tl.int32).to(tl.float32, bitcast=True)

    groups = tl.arange(0, group_slot_count)
    boxes = group_boxes + 6 * (cloud * group_count + tl.minimum(groups, group_count - 1))
    group_bounds = _compute_axis_gap(boxes, tl.min(x, 0), tl.max(x, 0))
    group_bounds += _compute_axis_gap(boxes + 1, tl.min(y, 0), tl.max(y, 0))
    group_bounds += _compute_axis_gap(boxes + 2, tl.min(z, 0), tl.max(z, 0))
    group_bounds = tl.where(groups < group_count, group_bounds, float("inf"))
    while tl.min(group_bounds, 0) < tl.max(limits, 0):
        group = tl.argmin(group_bounds, 0)
        group_bounds = tl.where(groups == group, float("inf"), group_bounds)
        tiles = tile_boxes + 6 * ((cloud * group_count + group) * width + lanes[None, :])
        bounds = _compute_axis_gap(tiles, x[:, None], x[:, None])  # (query, tile)
        bounds += _compute_axis_gap(tiles + 1, y[:, None], y[:, None])
        bounds += _compute_axis_gap(tiles + 2, z[:, None], z[:, None])
        priorities = tl.min(tl.where(bounds < limits[:, None], bounds, float("inf")), 0)
        while tl.min(priorities, 0) < float("inf"):
            tile = tl.argmin(priorities, 0)
            bounds = tl.where(lanes[None, :] == tile, float("inf"), bounds)
            point_indices = (group * width + tile) * width + lanes[None, :]
            candidates = points + 3 * (cloud * group_count * width * width + point_indices)
            dx = tl.load(candidates) - x[:, None]
            dy = tl.load(candidates + 1) - y[:, None]
            dz = tl.load(candidates + 2) - z[:, None]
            squared = tl.where(point_indices < point_count, dx * dx + dy * dy + dz * dz, float("inf"))
            bits = squared.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            best = _insert_keys(best, (bits.to(tl.int64) << 32) | point_indices.to(tl.int64))
            limits = (tl.max(best, 1) >> 32).to(tl.int32).to(tl.float32, bitcast=True)
            priorities = tl.min(tl.where(bounds < limits[:, None], bounds, float("inf")), 0)

    for rank in range(k):
        largest = tl.max(best, 1)
        tl.store(output + k * query_indices + (k - 1 - rank), largest & 0x7FFFFFFF)
        best = tl.where(best == largest[:, None], -1, best)
