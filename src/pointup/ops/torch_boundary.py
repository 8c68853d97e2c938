"""The kernels of `ops.boundary` as tensor code."""

from typing import Any

import torch
from torch import Tensor

from pointup.ops import boundary as kernels
from pointup.ops.boundary import HULL_PROJECTION_ITERATIONS, MAX_INWARD_FRACTION, MAX_SHEET_OFFSET
from pointup.ops.dispatch import register_for_tensors
from pointup.ops.torch_graph import dot, rotate_vectors

HULL_BATCH_SIZE = 1 << 16  # query points, each of which tests all pairs of its hull's vertices


@register_for_tensors(kernels.detect_exposed_points)
def detect_exposed_points(
    query_points: Tensor, nearest_indices: Tensor, graph: Any, boundary_mask: Tensor
) -> Tensor:
    exposed_mask = boundary_mask[nearest_indices]
    (indices,) = torch.where(exposed_mask)
    nearest = nearest_indices[indices]
    offsets = (query_points[indices] - graph.points[nearest]).float() / graph.local_scale[nearest, None]
    planar = (graph.offsets[nearest] - rotate_vectors(graph.frames[nearest], offsets[:, None]))[..., :2]
    exposed_mask[indices] = ~torch.cat([_is_origin_in_hull(batch) for batch in planar.split(HULL_BATCH_SIZE)])
    return exposed_mask


def _is_origin_in_hull(planar: Tensor) -> Tensor:
    a, b = planar.double()[:, :, None], planar.double()[:, None]
    return (a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0] < -1e-9 * dot(a, a)).any(2).all(1)


@register_for_tensors(kernels.move_into_hulls)
def move_into_hulls(
    query_points: Tensor, nearest_indices: Tensor, hull_indices: Tensor, graph: Any
) -> Tensor:
    centers, frames = graph.points[nearest_indices, None], graph.frames[nearest_indices]
    vertices = graph.points[hull_indices]
    heights = dot(vertices - centers, frames[:, None, 2])
    is_on_sheet = heights.abs() < MAX_SHEET_OFFSET * graph.local_scale[nearest_indices, None]
    offsets = torch.where(is_on_sheet[..., None], vertices, centers) - query_points[:, None]
    planar = rotate_vectors(frames, offsets)[..., :2]
    batches = zip(offsets.split(HULL_BATCH_SIZE), planar.split(HULL_BATCH_SIZE), strict=True)
    steps, moved_mask = map(torch.cat, zip(*(_compute_hull_steps(*batch) for batch in batches), strict=True))
    query_points += steps * moved_mask[:, None]
    return moved_mask


def _compute_hull_steps(offsets: Tensor, planar: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (M, 3) steps into hulls of (M, H, 3) `offsets`, and the (M,) mask of the origins outside.

    `planar` (M, H, 2) holds the same offsets in the tangent plane.
    """
    a, b = planar[:, :, None], planar[:, None]
    t = (-dot(a, b - a) / (dot(b - a, b - a) + 1e-60)).clamp(0, 1)
    distance, pair = (a + t[..., None] * (b - a)).norm(dim=3).flatten(1).min(1)
    rows, start, end = torch.arange(len(pair), device=pair.device), pair // t.shape[1], pair % t.shape[1]
    nearest = offsets[rows, start].lerp(offsets[rows, end], t[rows, start, end, None])
    inward_fraction = (distance / (2 * planar.mean(1).norm(dim=1) + 1e-30)).clamp(max=MAX_INWARD_FRACTION)
    return nearest.lerp(offsets.mean(1), inward_fraction[:, None]), ~_is_origin_in_hull(planar)


@register_for_tensors(kernels.project_into_hulls)
def project_into_hulls(query_points: Tensor, vertices: Tensor) -> Tensor:
    vertices = torch.nn.functional.pad(vertices.double(), (0, 0, 1, 0))  # the origin is a vertex too
    inner, outside_mask = (
        torch.zeros_like(query_points),
        torch.zeros_like(query_points[:, 0], dtype=torch.bool),
    )
    for _ in range(HULL_PROJECTION_ITERATIONS):
        direction = query_points - inner
        support, ranks = dot(vertices, direction[:, None]).max(1)
        outside_mask |= dot(direction, query_points) > support
        edge = vertices.take_along_dim(ranks[:, None, None], 1)[:, 0] - inner
        inner = inner + (dot(direction, edge) / (dot(edge, edge) + 1e-30)).clamp(0, 1)[:, None] * edge
    factor = 1 - MAX_INWARD_FRACTION * (query_points - inner).norm(dim=1) / query_points.norm(dim=1)
    return torch.where(outside_mask[:, None], factor[:, None] * inner, query_points)


@register_for_tensors(kernels.apply_steps)
def apply_steps(
    points: Tensor,
    steps: Tensor,
    max_lengths: Tensor,
    nearest_indices: Tensor,
    frames: Tensor,
    boundary_mask: Tensor,
) -> None:
    normals = frames[nearest_indices, 2]
    allowed = torch.where(boundary_mask[nearest_indices, None], normals * dot(steps, normals)[:, None], steps)
    points += torch.where((steps.norm(dim=1) <= max_lengths)[:, None], allowed, 0)
