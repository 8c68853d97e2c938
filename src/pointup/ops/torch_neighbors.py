"""Neighbor search within each cloud of a (B, N, C) batch of tensors, on the tensors' own device."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pointup.ops import neighbors as kernels
from pointup.ops.dispatch import register_for_tensors
from pointup.ops.kdtree import build_kdtree

MAX_PAIR_COUNT = 1 << 28  # distances held at a time by the brute-force search
HAS_TRITON = find_spec("triton") is not None  # PyTorch installs it on Linux only
MORTON_MASKS = ((16, 0xFF0000FF), (8, 0x0F00F00F), (4, 0xC30C30C3), (2, 0x49249249))  # for 10 bits an axis


@torch.no_grad()
def find_knn(queries: Tensor, points: Tensor, k: int = 1) -> Tensor:
    """Return the (B, M, min(k, N)) indices of the (B, N, C) `points` nearest to (B, M, C) `queries`.

    Neighbors are sorted by distance. On a GPU the search is fastest for inputs in spatial order.
    """
    k = min(k, points.shape[1])
    if points.shape[-1] == 3 and points.is_cpu:
        clouds = zip(queries.numpy(force=True), points.numpy(force=True), strict=True)
        return torch.from_numpy(np.stack([build_kdtree(p).query(q, range(1, k + 1))[1] for q, p in clouds]))
    if points.shape[-1] == 3 and HAS_TRITON:
        from pointup.ops.triton_knn import search_knn

        return search_knn(queries, points, k)
    return find_knn_brute_force(queries, points, k)


def find_knn_brute_force(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """Compute `find_knn` from all pairwise distances, which suits high-dimensional features."""
    chunks = queries.float().split(max(MAX_PAIR_COUNT // points[..., 0].numel(), 1), dim=1)
    return torch.cat([torch.cdist(chunk, points.float()).topk(k, largest=False)[1] for chunk in chunks], 1)


@register_for_tensors(kernels.build_search_tree)
def build_search_tree(points: Tensor) -> Tensor:
    return points.float()[None]


@register_for_tensors(kernels.query_search_tree)
def query_search_tree(query_points: Tensor, tree: Tensor, count: int) -> Tensor:
    return find_knn(query_points.float()[None], tree, count)[0]


@register_for_tensors(kernels.search_parent_neighborhoods)
def search_parent_neighborhoods(
    query_points: Tensor, parent_indices: Tensor, graph: Any, count: int
) -> tuple[Tensor, Tensor]:
    offsets = (query_points - graph.points[parent_indices]).float() / graph.local_scale[parent_indices, None]
    queries = (graph.frames[parent_indices] * offsets[:, None]).sum(2)
    distances = (pad(graph.offsets, (0, 0, 1, -1))[parent_indices] - queries[:, None]).norm(dim=2)
    nearest_distances, ranks = distances.topk(count, largest=False)
    knn_indices = graph.neighbors[parent_indices[:, None], ranks - 1].where(
        ranks > 0, parent_indices[:, None]
    )
    parent_radii = graph.offsets[:, -1].norm(dim=1)[parent_indices]
    return knn_indices, nearest_distances[:, 0] + distances[:, 0] > parent_radii


def flatten_indices(indices: Tensor, point_count: int) -> Tensor:
    """Convert (B, ...) indices into clouds of `point_count` points to indices into their concatenation."""
    starts = point_count * torch.arange(len(indices), device=indices.device)
    return indices + starts.view(-1, *[1] * (indices.ndim - 1))


def gather_points(values: Tensor, indices: Tensor) -> Tensor:
    """Select rows of (B, N, C) `values` by (B, ...) `indices`, giving (B, ..., C)."""
    flat_indices = flatten_indices(indices, values.shape[1]).flatten()
    return values.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)


def compute_morton_order(points: Tensor) -> Tensor:
    """Return the (B, N) indices that sort each of the (B, N, 3) clouds along a Z-order curve."""
    cells = points - points.amin(1, keepdim=True)
    bits = (cells * (1023 / cells.amax((1, 2), keepdim=True))).long()
    for shift, mask in MORTON_MASKS:
        bits = (bits | bits << shift) & mask
    return (bits[..., 0] | bits[..., 1] << 1 | bits[..., 2] << 2).argsort(dim=1, stable=True)
