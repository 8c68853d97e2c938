"""Random sampling, noise and outliers, drawn on the device so that each reuse of a crop differs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointup.ops.torch_neighbors import compute_morton_order, gather_points
from pointup.training.config import CropConfig
from pointup.training.data.crops import Crop, Sampling

STRIPED_FRACTION = 0.35  # of the crops with variable density
NOISY_SCAN_FRACTION = 0.75
SCAN_NOISE = (0.02, 0.7)  # in spacings
OUTLIER_SCAN_FRACTION = 0.25
DEPTH_STEP = (0.3, 1.6)  # in spacings
ROUNDED_FRACTION = 0.2  # crops with rounded coordinates, relative to `quantized`


class Batch(NamedTuple):
    points: Tensor  # (B, N, 3) the network's input, in spatial order
    outlier_mask: Tensor  # (B, N)
    clean_points: Tensor  # (B, N, 3) the crop's own sample, before any augmentation
    ground_truth: Tensor  # (B, T, 7) position, normal and area
    spacing: Tensor  # (B,) square root of the area for each input point
    noise: Tensor  # (B,) standard deviation, in spacings


def augment_crops(crops: Crop[Tensor], config: CropConfig) -> Batch:
    """Turn a stack of B clean crops into a batch."""
    spacing, is_scan = crops.spacing[:, None, None], crops.sampling[:, None, None] == Sampling.SCAN.value
    even_fraction = config.even / max(1 - config.thickets - config.voxels, 1e-9)
    is_random = (crops.sampling[:, None, None] == Sampling.EVEN.value) & ~_draw_mask(spacing, even_fraction)
    points = torch.where(is_random, _sample_random_points(crops, config), crops.points)

    sensor = crops.sensor[:, None]
    rays = normalize(points - torch.where(is_scan, sensor, 20 * torch.randn_like(sensor)), dim=2)
    noise = _draw_noise_levels(spacing, is_scan, config)
    is_directional = is_scan | _draw_mask(spacing, config.directional_noise)
    directions = torch.where(
        is_directional, rays * torch.randn_like(points[..., :1]), torch.randn_like(points)
    )
    points = _quantize_points(points + directions * noise * spacing, rays, spacing, is_scan, config.quantized)

    has_outliers = torch.where(
        is_scan, _draw_mask(spacing, OUTLIER_SCAN_FRACTION), _draw_mask(spacing, config.with_outliers)
    )
    outlier_mask = has_outliers & _draw_mask(
        points[..., :1], _draw_log_uniform(spacing, *config.outlier_fraction)
    )
    distance = spacing * _draw_log_uniform(spacing, *config.outlier_distance)
    points = points + outlier_mask * torch.randn_like(points) * distance

    order = compute_morton_order(points)
    points, outlier_mask = gather_points(points, order), gather_points(outlier_mask, order)[..., 0]
    return Batch(points, outlier_mask, crops.points, crops.ground_truth, crops.spacing, noise.flatten())


def _sample_random_points(crops: Crop[Tensor], config: CropConfig) -> Tensor:
    """Draw (B, N, 3) candidates without replacement, some with a density that is a plane wave."""
    candidates, spacing = crops.candidates, crops.spacing[:, None]
    is_striped = _draw_mask(spacing, STRIPED_FRACTION)
    # Stripes are 2 to 5 spacings apart. A gradient spans the crop, and changes the density by up to 10:1.
    frequency = torch.where(
        is_striped, _draw_log_uniform(spacing, 1.3, 3.5) / spacing, 6 * torch.rand_like(spacing)
    )
    contrast = (
        (1.2 + 2.8 * is_striped) * torch.rand_like(spacing) * _draw_mask(spacing, config.variable_density)
    )
    heights = (candidates * normalize(torch.randn_like(candidates[:, :1]), dim=2)).sum(2)
    density = (contrast * torch.sin(frequency * heights + 2 * math.pi * torch.rand_like(spacing))).exp()
    is_distinct = torch.arange(candidates.shape[1], device=spacing.device) < crops.candidate_count[:, None]
    priorities = density * is_distinct / (torch.empty_like(density).exponential_() + 1e-20)
    return gather_points(candidates, priorities.topk(crops.points.shape[1], sorted=False)[1])


def _draw_noise_levels(spacing: Tensor, is_scan: Tensor, config: CropConfig) -> Tensor:
    low, high = sorted(config.noise)
    heavy = _draw_log_uniform(spacing, max(high, 0.01), config.max_noise)
    levels = torch.where(
        _draw_mask(spacing, config.heavy_noise), heavy, torch.empty_like(spacing).uniform_(low, high)
    )
    scan_levels = _draw_log_uniform(spacing, *SCAN_NOISE) * _draw_mask(spacing, NOISY_SCAN_FRACTION)
    return torch.where(is_scan, scan_levels, levels * _draw_mask(spacing, config.noisy))


def _quantize_points(
    points: Tensor, rays: Tensor, spacing: Tensor, is_scan: Tensor, fraction: float
) -> Tensor:
    """Round the depth of some scans along their optical axis, and the coordinates of a few crops."""
    step = spacing * _draw_log_uniform(spacing, *DEPTH_STEP)
    axis = normalize(rays.mean(1, keepdim=True), dim=2)
    depth = (points * axis).sum(2, keepdim=True)
    shift = ((depth / step).round() * step - depth) / (rays * axis).sum(2, keepdim=True).clamp(min=0.5)
    points = points + rays * shift * (is_scan & _draw_mask(spacing, fraction))
    rounded = (points / (0.4 * step)).round() * (0.4 * step)
    return torch.where(_draw_mask(spacing, ROUNDED_FRACTION * fraction), rounded, points)


def _draw_mask(like: Tensor, probability: Tensor | float) -> Tensor:
    return torch.rand_like(like) < probability


def _draw_log_uniform(like: Tensor, low: float, high: float) -> Tensor:
    return low * (math.log(high / low) * torch.rand_like(like)).exp()
