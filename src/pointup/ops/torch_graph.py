"""The graph of `ops.graph` as tensor code that never waits for its device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import normalize

from pointup.ops import graph as kernels
from pointup.ops import vectors as vector_kernels
from pointup.ops.dispatch import register_for_tensors
from pointup.ops.graph import NEIGHBOR_COUNT, UNDILATED_COUNT
from pointup.ops.sampling import GOLDEN_ANGLE_TURNS
from pointup.ops.torch_neighbors import find_knn, flatten_indices


class TensorGraph(NamedTuple):
    """A batch of clouds, concatenated to N points. No edge joins two clouds."""

    points: Tensor  # (N, 3)
    neighbors: Tensor  # (N, K) indices, nearest first
    local_scale: Tensor  # (N,) mean kNN distance, averaged over the neighbors
    frames: Tensor  # (N, 3, 3) rows are two tangents and the normal
    offsets: Tensor  # (N, K, 3) to each neighbor, in the point's frame and local scale
    dilated_neighbors: Tensor  # (N, K) mostly two hops away
    dilated_offsets: Tensor  # (N, K, 3)


def build_tensor_graph(clouds: Tensor) -> TensorGraph:
    """Build the kNN graph and the local frames of (B, N, 3) `clouds`. The frames have no gradient."""
    points = clouds.flatten(0, 1)
    neighbors = find_knn(clouds, clouds, NEIGHBOR_COUNT + 1)[..., 1:]
    neighbors = flatten_indices(neighbors, clouds.shape[1]).flatten(0, 1)
    graph = build_graph(points, neighbors, points[neighbors] - points[:, None])
    dilated_offsets = points[graph.dilated_neighbors] - points[:, None]
    return TensorGraph._make([*graph, transform_offsets(dilated_offsets, graph.frames, graph.local_scale)])


@register_for_tensors(kernels.build_graph)
def build_graph(points: Tensor, neighbors: Tensor, offsets: Tensor) -> Any:
    local_scale = average_over_neighbors(offsets.norm(dim=2).mean(1), neighbors).clamp(min=1e-12)
    frames = _compute_local_frames((offsets / local_scale[:, None, None]).detach())
    dilated = _dilate_neighbors(neighbors, offsets.detach())
    offsets = transform_offsets(offsets, frames, local_scale)
    return kernels.LocalFrameGraph._make([points, neighbors, local_scale, frames, offsets, dilated])


@register_for_tensors(kernels.average_over_neighbors)
def average_over_neighbors(values: Tensor, neighbors: Tensor, iterations: int = 1) -> Tensor:
    for _ in range(iterations):
        values = (values + values[neighbors].sum(1)) / (neighbors.shape[1] + 1)
    return values


@register_for_tensors(kernels.compute_offsets)
def compute_offsets(points: Tensor, indices: Tensor, query_points: Tensor, unit: float = 1.0) -> Tensor:
    return ((points[indices] - query_points[:, None]) / unit).float()


@register_for_tensors(kernels.transform_offsets)
def transform_offsets(offsets: Tensor, frames: Tensor, local_scale: Tensor) -> Tensor:
    return rotate_vectors(frames, offsets / local_scale[:, None, None])


@register_for_tensors(kernels.compute_offset_moments)
def compute_offset_moments(offsets: Tensor) -> tuple[Tensor, Tensor]:
    return offsets.mean(1), offsets.var(1, correction=0)


@register_for_tensors(vector_kernels.transform_points)
def transform_points(points: Tensor, scale: float, shift: Tensor) -> Tensor:
    return points * scale + shift


@register_for_tensors(vector_kernels.dot)
def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def rotate_vectors(frames: Tensor, vectors: Tensor) -> Tensor:
    """Express (N, K, 3) `vectors` along the rows of (N, 3, 3) `frames`.

    A matrix product would run in reduced precision on a GPU.
    """
    x, y, z = (vectors[..., axis, None] * frames[:, None, :, axis] for axis in range(3))
    return x + y + z


def sample_patches(graph: TensorGraph, patches: Tensor, sample_count: int, phases: Tensor) -> Tensor:
    """Evaluate (N, 6, 3) local `patches` on golden spirals rotated by (N,) `phases`, giving (N, S, 3)."""
    ranks = torch.arange(sample_count, device=patches.device)
    monomials = compute_disk_monomials(ranks, sample_count, phases[:, None])
    local = (monomials[..., None] * patches[:, None]).sum(2)
    return graph.points[:, None] + rotate_vectors(graph.frames.mT, local) * graph.local_scale[:, None, None]


def compute_disk_monomials(ranks: Tensor, counts: Tensor | int, phases: Tensor) -> Tensor:
    """Compute `ops.sampling.compute_disk_monomials` from the same arguments."""
    radius, angle = ((ranks + 0.5) / counts).sqrt(), 2 * torch.pi * (ranks * GOLDEN_ANGLE_TURNS + phases)
    u, v = radius * angle.cos(), radius * angle.sin()
    return torch.stack([torch.ones_like(u), u, v, u * u, u * v, v * v], dim=-1)


def compute_eigenvectors_3x3(matrices: Tensor) -> Tensor:
    """Return the eigenvectors of (N, 3, 3) symmetric matrices as rows, by descending eigenvalue.

    `torch.linalg.eigh` synchronizes with the host. This closed form finds the best separated eigenvector
    first, and then solves the 2D problem in its orthogonal complement.
    """
    identity = torch.eye(3, dtype=matrices.dtype, device=matrices.device)
    trace = matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    # The perturbation gives an isotropic matrix a distinct axis.
    deviator = (
        matrices - trace / 3 * identity + (1e-7 * trace + 1e-15) * (identity * identity[0] - identity / 3)
    )
    deviator = deviator / (deviator.square().sum((1, 2), keepdim=True) / 6).sqrt()
    half_determinant = (deviator[:, 0] * cross(deviator[:, 1], deviator[:, 2])).sum(1)[:, None, None] / 2
    eigenvalue = 2 * torch.cos(half_determinant.abs().clamp(max=1).acos() / 3).copysign(half_determinant)
    singular = deviator - eigenvalue * identity
    separated = _select_longest(cross(singular, singular.roll(1, 1)))

    first = _select_longest(identity - separated[:, :, None] * separated[:, None])
    basis = torch.stack([first, cross(separated, first)], dim=1)
    projected = (basis[:, :, None] * rotate_vectors(deviator, basis)[:, None]).sum(3)
    angle = torch.atan2(2 * projected[:, 0, 1], projected[:, 0, 0] - projected[:, 1, 1])[:, None] / 2
    major = angle.cos() * basis[:, 0] + angle.sin() * basis[:, 1]
    axes = torch.stack([major, cross(separated, major), separated], dim=1)
    return torch.where(eigenvalue > 0, axes.roll(1, 1), axes)


def _select_longest(vectors: Tensor) -> Tensor:
    """Return the longest of each row of (N, 3, 3) `vectors`, normalized."""
    return normalize(vectors.take_along_dim(vectors.square().sum(2, keepdim=True).argmax(1, True), 1)[:, 0])


def _compute_local_frames(offsets: Tensor) -> Tensor:
    """Run a Gaussian-weighted PCA of (N, K, 3) `offsets` and the point itself, which has weight 1."""
    weights = torch.exp(-offsets.square().sum(2, keepdim=True))
    weighted = weights * offsets
    moments = (weighted[..., None] * offsets[:, :, None]).sum(1)
    sums = weighted.sum(1, keepdim=True)
    axes = compute_eigenvectors_3x3(moments - sums.mT * sums / (1 + weights.sum(1, keepdim=True)))
    # Each axis points toward the neighbors, so the frame rotates with the cloud.
    return torch.where((axes * offsets.sum(1, keepdim=True)).sum(2, keepdim=True) < 0, -axes, axes)


def _dilate_neighbors(neighbors: Tensor, offsets: Tensor) -> Tensor:
    """Replace each neighbor by the one of its own neighbors that lies farthest in its direction."""
    outer, outer_offsets = neighbors[:, UNDILATED_COUNT:], offsets[:, UNDILATED_COUNT:]
    extents = (outer_offsets[outer] * outer_offsets[:, :, None]).sum(3)
    second_hop = outer[outer].take_along_dim(extents.argmax(2, keepdim=True), 2)[..., 0]
    return torch.cat([neighbors[:, :UNDILATED_COUNT], second_hop], dim=1)
