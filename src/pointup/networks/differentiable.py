"""Each network as a differentiable module from (B, N, 3) clouds to (B, ratio N, 3).

Every input point generates `ratio` consecutive output points. The steps of `pointup.upsample` that have no
useful gradient (outlier removal, density allocation, repulsion and thinning) are left out.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from pointup.errors import InputError
from pointup.networks.patch_network import PatchNetwork
from pointup.networks.pu_transformer import UPSAMPLING_RATIO, PuTransformer
from pointup.networks.surface import SurfaceNetwork
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.neighbors import INPUT_KNN_COUNT
from pointup.ops.sampling import sample_square_lattice
from pointup.ops.torch_graph import build_tensor_graph, sample_patches
from pointup.ops.torch_neighbors import find_knn, flatten_indices, gather_points

CORE_FRACTION = 0.25  # of a patch's points, at most, whose output is kept; the others are context


class UpsamplingModule(nn.Module):
    def __init__(self, network: nn.Module, ratio: int) -> None:
        super().__init__()
        if not isinstance(ratio, int) or ratio < 1:
            raise InputError(f"ratio must be a positive integer, got {ratio!r}")
        if isinstance(network, PuTransformer) and not math.log(ratio, UPSAMPLING_RATIO).is_integer():
            raise InputError(f"ratio must be a power of {UPSAMPLING_RATIO} for PU-Transformer, got {ratio}")
        self.network, self.ratio = network, ratio

    def forward(self, points: Tensor) -> Tensor:
        if points.ndim != 3 or points.shape[2] != 3 or points.shape[1] <= NEIGHBOR_COUNT:
            raise InputError(
                f"points must have shape (B, N > {NEIGHBOR_COUNT}, 3), got {tuple(points.shape)}"
            )
        centers = points.detach().mean(1, keepdim=True)  # keeps georeferenced coordinates exact in float32
        dense = (points - centers).float()
        if isinstance(self.network, SurfaceNetwork):
            dense = _upsample_surface(self.network, dense, self.ratio)
        elif isinstance(self.network, PuTransformer):
            while dense.shape[1] < self.ratio * points.shape[1]:
                dense = _upsample_patches(self.network, dense)
        else:
            assert isinstance(self.network, PatchNetwork)
            samples = dense.new_tensor(sample_square_lattice(np.arange(self.ratio), self.ratio))
            dense = _upsample_patches(self.network, dense, samples)
        return dense.to(points.dtype) + centers


def _upsample_surface(network: SurfaceNetwork, clouds: Tensor, ratio: int) -> Tensor:
    graph = build_tensor_graph(clouds)
    history, latents, (patches, *_) = network(graph)
    samples = sample_patches(graph, patches, ratio, torch.zeros_like(graph.local_scale)).view(
        len(clouds), -1, 3
    )
    knn_indices = flatten_indices(find_knn(samples, clouds, INPUT_KNN_COUNT), clouds.shape[1]).flatten(0, 1)
    offsets = samples.flatten(0, 1)[:, None] - graph.points[knn_indices]
    return samples + network.operator(knn_indices, offsets, history[-1], latents)[0].view_as(samples)


def _upsample_patches(network: PatchNetwork, clouds: Tensor, *queries: Tensor) -> Tensor:
    """Run `network` on a patch around each cell of a k-d partition, and keep the output of the cell."""
    batch_size, point_count, _ = clouds.shape
    if point_count <= network.patch_points:
        return network(clouds, *queries)[0].flatten(1, 2)
    with torch.no_grad():
        cells = _partition_kd(clouds, int(CORE_FRACTION * network.patch_points))
        distances = torch.cdist(gather_points(clouds, cells).mean(2), clouds).scatter(2, cells, -1.0)
        patch_indices = distances.topk(network.patch_points, largest=False)[1]
        # The position of each point among the concatenated patches, in a patch whose cell holds it.
        is_core = distances.gather(2, patch_indices).flatten(1) < 0
        positions = is_core * torch.arange(is_core.shape[1], device=clouds.device)
        positions = cells.new_zeros(batch_size, point_count).scatter_reduce(
            1, patch_indices.flatten(1), positions, "amax"
        )
    (dense,) = network(gather_points(clouds, patch_indices).flatten(0, 1), *queries)
    return gather_points(dense.reshape(batch_size, is_core.shape[1], -1), positions).view(batch_size, -1, 3)


def _partition_kd(clouds: Tensor, max_cell_size: int) -> Tensor:
    """Return (B, cell_count, cell_size) indices. The halves of an odd cell share its median point."""
    cells = torch.arange(clouds.shape[1], device=clouds.device).expand(len(clouds), 1, -1)
    while cells.shape[2] > max_cell_size:
        points, half = gather_points(clouds, cells), (cells.shape[2] + 1) // 2
        widest_axis = points.var(2, keepdim=True).argmax(3, keepdim=True)
        cells = cells.gather(2, points.take_along_dim(widest_axis, 3)[..., 0].argsort(2))
        cells = torch.cat([cells[..., :half], cells[..., -half:]], dim=1)
    return cells
