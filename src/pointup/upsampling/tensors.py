"""Upsampling a tensor without moving it from its device.

The choice of neighborhoods (`neighborhoods.py`) runs on the host. A cloud that samples surfaces evenly needs
none of its steps, so its kNN graph is built on the device instead, and it is upsampled as one block.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointup.io.fields import NO_DATA_MAGNITUDE
from pointup.models.torch_backend import TorchBackend
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.preprocess import MAX_INLIER_DISTANCE_RATIO
from pointup.ops.torch_neighbors import compute_morton_order, find_knn
from pointup.upsampling import blocks
from pointup.upsampling.config import UpsampleConfig, resolve_target
from pointup.upsampling.graph_filters import MAX_CHANCE_PAIR_FRACTION, MAX_PAIR_FRACTION
from pointup.upsampling.lines import MIN_LINE_POINTS
from pointup.upsampling.method import BlockTask, OptionalOutputs
from pointup.upsampling.neighborhoods import Neighborhoods
from pointup.upsampling.surface.method import SurfaceMethod
from pointup.upsampling.thick_surfaces import COARSE_FRACTION, MIN_SPHERICITY, MIN_THICK_CELLS

MAX_ROUNDING_FRACTION = 3e-3  # of the mean kNN distance
LINE_NEIGHBOR_COUNT = 8
MIN_LINEARITY = 0.88  # 1 for a line, 0.5 for a disk
MAX_CHANCE_LINE_FRACTION = 1e-4  # of the points of a random sample


def upsample_tensor(points: Tensor, config: UpsampleConfig, backend: TorchBackend) -> Tensor | None:
    """Upsample one cloud (N, 3) or a batch (B, N, 3), or return None if it or `config` needs the host."""
    if points.ndim != 3:
        return _upsample_cloud(points, config, backend)
    if not len(points):
        return None
    results = []
    for cloud in points:
        if (result := _upsample_cloud(cloud, config, backend)) is None:
            return None
        results.append(result)
    return torch.stack(results)


def _upsample_cloud(points: Tensor, config: UpsampleConfig, backend: TorchBackend) -> Tensor | None:
    basic_config = UpsampleConfig(config.ratio, config.count, resample=config.resample, seed=config.seed)
    if (
        config.sensor is not None
        or config not in (basic_config, replace(basic_config, method="surface"))
        or backend.model.is_patch_based
        or not backend.is_on_device(points)
        or points.dtype not in (torch.float32, torch.float64)
        or points.shape[1:] != (3,)
        or len(points) <= NEIGHBOR_COUNT
        or not points.abs().max() < NO_DATA_MAGNITUDE
    ):
        return None
    target = resolve_target(config, len(points))
    kept_points = points[:0] if config.resample else points
    if len(kept_points) + (target.count or 0) > backend.block_size_factor * blocks.MAX_BLOCK_OUTPUT_POINTS:
        return None
    if (group := _build_group(points, config)) is None:
        return None
    method = SurfaceMethod(backend, group, target, is_terrain=False)
    task = BlockTask(0, method.workload.core_indices, target.count, 0, OptionalOutputs(weights=False), map)
    generated: Any = method.upsample_block(task)
    return torch.cat([kept_points, generated.points.to(points.dtype)])


def _build_group(points: Tensor, config: UpsampleConfig) -> Neighborhoods | None:
    """Build the kNN graph of the (N, 3) `points`, if they sample surfaces evenly."""
    centered = (points - points[0]).float()[None]
    order = compute_morton_order(centered)[0]
    neighbors = find_knn(centered[:, order], centered[:, order], NEIGHBOR_COUNT + 1)[0, :, 1:]
    sorted_points = points[order].double()
    offsets = sorted_points[neighbors] - sorted_points[:, None]
    mean_distances = offsets.norm(dim=2).mean(1)
    rounding = max(torch.finfo(values.dtype).eps * values.abs().max() for values in (points, centered))
    if not rounding < MAX_ROUNDING_FRACTION * mean_distances.median():
        return None
    if not _is_even_surface((offsets / mean_distances[:, None, None]).float(), mean_distances, neighbors):
        return None
    random_values = np.random.default_rng(config.seed).random((len(points), 2), np.float32)
    fields = (
        order,
        sorted_points,
        neighbors,
        mean_distances,
        torch.tensor(random_values, device=points.device).double(),
        torch.ones_like(order),
        torch.ones_like(order, dtype=torch.bool),
        torch.zeros_like(order),
    )
    return Neighborhoods._make(fields)


def _is_even_surface(offsets: Tensor, mean_distances: Tensor, neighbors: Tensor) -> bool:
    """Check that there are no far outliers, duplicates, lines or thick regions.

    `offsets` (N, K, 3) are in multiples of each point's (N,) `mean_distances`.
    """
    nearest_distances, point_count = offsets[:, 0].norm(dim=1), len(offsets)
    covariances = _compute_normalized_covariances(offsets[:, :LINE_NEIGHBOR_COUNT])
    line_mask = covariances.square().sum((1, 2)) > MIN_LINEARITY
    line_count = (line_mask & line_mask[neighbors[:, :2]].all(1)).sum()
    x, y, z = _compute_normalized_covariances(offsets[:: round(1 / COARSE_FRACTION)]).unbind(1)
    sphericities = 27 * (x * torch.linalg.cross(y, z)).sum(1)
    return bool(
        ((mean_distances / mean_distances.median()).log().abs().max() < np.log(MAX_INLIER_DISTANCE_RATIO))
        & (nearest_distances.min() > 0)
        & ((nearest_distances < MAX_PAIR_FRACTION).sum() < MAX_CHANCE_PAIR_FRACTION * point_count)
        & (line_count < max(MIN_LINE_POINTS, MAX_CHANCE_LINE_FRACTION * point_count))
        & ((sphericities > MIN_SPHERICITY).sum() < MIN_THICK_CELLS // 2)
    )


def _compute_normalized_covariances(offsets: Tensor) -> Tensor:
    """Return the (N, 3, 3) covariances of each point with its (N, K, 3) `offsets`, scaled to a trace of 1."""
    sums = offsets.sum(1, keepdim=True)
    scatter = (offsets[..., None] * offsets[:, :, None]).sum(1) - sums.mT * sums / (offsets.shape[1] + 1)
    return scatter / scatter.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
