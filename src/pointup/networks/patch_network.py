"""What PUNO and PU-Transformer share: patch normalization, neighbor offsets and max pooling.

Shapes: B patches of N points, each with K neighbors and C channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointup.ops.torch_graph import compute_eigenvectors_3x3
from pointup.ops.torch_neighbors import find_knn, flatten_indices, gather_points


class PatchNormalization(NamedTuple):
    """A similarity transform from each patch into the unit sphere."""

    centers: Tensor  # (B, 1, 3)
    radii: Tensor  # (B, 1, 1)
    axes: Tensor  # (B, 3, 3) columns

    def normalize(self, points: Tensor) -> Tensor:
        return (points - self.centers) @ self.axes / self.radii

    def denormalize(self, points: Tensor) -> Tensor:
        return points @ self.axes.mT * self.radii + self.centers


def compute_normalization(points: Tensor, aligned: bool) -> PatchNormalization:
    """Fit (B, N, 3) patches. An `aligned` patch lies along its principal axes and is convex toward +z."""
    centers = points.mean(1, keepdim=True)
    centered = points - centers
    distances = centered.norm(dim=2, keepdim=True)
    axes = torch.eye(3, device=points.device).expand(len(points), 3, 3)
    if aligned:
        scatter = centered.mT @ centered
        axes = (
            compute_eigenvectors_3x3(scatter).mT if points.is_cuda else torch.linalg.eigh(scatter)[1].flip(2)
        )
        axes = torch.where(distances.mT**2 @ centered @ axes > 0, -axes, axes)
    return PatchNormalization(centers, distances.amax(1, keepdim=True), axes)


class PatchNetwork(nn.Module):
    """A network that upsamples `patch_points` points at a time."""

    def __init__(self, patch_points: int, aligned: bool) -> None:
        super().__init__()
        self.patch_points, self.aligned = patch_points, aligned

    def forward(self, points: Tensor, *queries: Tensor) -> tuple[Tensor]:
        """Return the (B, N, U, 3) points that each point of (B, N, 3) patches generates, in their frame."""
        normalization = compute_normalization(points, self.aligned)
        dense = self.generate_points(normalization.normalize(points), *queries)
        return (normalization.denormalize(dense.flatten(1, 2)).view_as(dense),)

    def generate_points(self, points: Tensor, /, *queries: Tensor) -> Tensor:
        """Compute `forward` for patches in the unit sphere."""
        raise NotImplementedError


def find_neighbors(values: Tensor, k: int) -> Tensor:
    """Return the (B, N, k) indices of the nearest other rows of (B, N, C) `values`."""
    return find_knn(values, values, k + 1)[..., 1:]


def compute_neighbor_offsets(points: Tensor, neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B, N, K, 3) offsets to `neighbors` divided by their mean length, and that (B, 1, 1, 1) mean."""
    offsets = gather_points(points, neighbors) - points[:, :, None]
    mean_knn_distance = offsets.detach().norm(dim=-1, keepdim=True).mean((1, 2), keepdim=True)
    return offsets / mean_knn_distance, mean_knn_distance


def max_pool_edges(edges: Tensor) -> Tensor:
    """Compute `edges.amax(2)`. On a CPU its gradient is several times faster without a boolean mask."""
    if edges.is_cuda or not edges.requires_grad:
        return edges.amax(2)
    is_maximum = (edges.detach() - edges.detach().amax(2, keepdim=True)).sign_().add_(1)
    return (edges * is_maximum).sum(2) / is_maximum.sum(2)


def max_pool_neighbors(values: Tensor, neighbors: Tensor) -> Tensor:
    """Compute `gather_points(values, neighbors).amax(2)` to four digits, without storing the edges.

    Each value carries its point index in its lowest bits, so a running maximum also gives the argmax.
    """
    index_mask = (1 << (values.shape[1] - 1).bit_length()) - 1
    indices = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)[:, None]
    keys = (values.detach().float().view(torch.int32) & ~index_mask | indices).view(torch.float32)
    if values.is_cuda:
        maxima = gather_points(keys, neighbors).amax(2)
    else:
        keys = keys.flatten(0, 1)
        first, *others = flatten_indices(neighbors, values.shape[1]).flatten(0, 1).T.contiguous()
        maxima = keys.index_select(0, first)
        for column in others:
            maxima.clamp_min_(keys.index_select(0, column))
    return values.gather(1, (maxima.view(torch.int32) & index_mask).long().view_as(values))
