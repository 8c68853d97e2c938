"""Training examples: a ball of a ground-truth surface, with noise-free input points on it.

An object is (N, 7): the position, normal and area of uniformly random samples, in random order. A scan is
(rows, columns, 7), with its sensor at the origin and NaN where nothing returned.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pointup.cloud import Array
from pointup.ops.kdtree import build_flat_kdtree
from pointup.ops.sampling import POISSON_OVERSAMPLING, sample_poisson_disk
from pointup.ops.vectors import dot
from pointup.training.config import CropConfig

MIN_TRUTH_RATIO = 6  # ground-truth samples for each input point
CANDIDATE_RATIO = 8  # random samples for each input point, from which a random input is drawn
POISSON_PADDING_FACTOR = 1.3  # Poisson-disk samples crowd a boundary, so they are drawn in a larger ball
SCAN_STRIDES = [(5, 5), (6, 6), (5, 5), (7, 4), (8, 3), (10, 3), (12, 2)]  # square pixels, then scan lines


class Sampling(IntEnum):
    EVEN = 0  # augmentation may replace the input by random samples
    FIXED = 1
    SCAN = 2


class RawCrop(NamedTuple):
    points: Array  # (N, 3)
    ground_truth: Array  # (T, 7) of any length, in random order
    sampling: Sampling


class Crop[Values](NamedTuple):
    """A crop of fixed size in the unit sphere, or a stack of them along a leading axis."""

    points: Values  # (N, 3) in spatial order
    ground_truth: Values  # (T, 7) in spatial order; the areas sum to that of the surface
    candidates: Values  # (C, 3) uniformly random samples
    candidate_count: Values  # () the first so many candidates are distinct
    spacing: Values  # () square root of the area for each input point
    sensor: Values  # (3,) meaningful for a scan
    sampling: Values  # () a `Sampling`


def cut_crop(surface: Array, config: CropConfig, rng: np.random.Generator) -> RawCrop:
    """Cut a ball of `config.points` input points from an object or a scan."""
    if surface.ndim == 3:
        return _cut_ball(*_sample_scan(surface, config.points, rng), config.points)
    if rng.random() >= config.small_objects:
        low, high = np.log(sorted(config.on_object))
        total = min(np.exp(rng.uniform(low, high)), len(surface) / MIN_TRUTH_RATIO)
        return _cut_object(surface, config, config.points, max(total, config.points), rng)
    counts = config.points // 2, config.points - config.points // 2
    first, second = (_cut_object(surface, config, count, count, rng) for count in counts)
    shift = np.array([4, 0, 0, 0, 0, 0, 0], np.float32)  # each lies in a slightly stretched unit sphere
    ground_truth = rng.permutation(np.concatenate([first.ground_truth, second.ground_truth + shift]))
    points = np.concatenate([first.points, second.points + shift[:3]])
    return RawCrop(points, ground_truth, max(first.sampling, second.sampling))


def pack_crop(crop: RawCrop, config: CropConfig, even_truth_ratio: int | None) -> Crop[Array]:
    """Normalize a crop, and truncate or repeat its ground truth to the size that every crop has."""
    point_count, center = len(crop.points), crop.points.mean(0)
    radius = np.sqrt(_compute_squared_norms(crop.points - center).max())
    truth = crop.ground_truth.astype(np.float32)
    truth[:, :3], truth[:, 6] = (truth[:, :3] - center) / radius, truth[:, 6] / radius**2
    area, spacing = float(truth[:, 6].sum()), np.sqrt(np.median(truth[:, 6]) * len(truth) / point_count)
    candidates = np.resize(truth[: CANDIDATE_RATIO * point_count, :3], (CANDIDATE_RATIO * point_count, 3))
    candidate_count, truth_count = len(truth), (even_truth_ratio or config.truth) * point_count
    if even_truth_ratio and len(truth) > truth_count:
        truth = truth[sample_even_subset(truth[:, :3], truth_count, area)]
    truth = np.resize(truth, (truth_count, 7))
    truth[:, 6] *= area / truth[:, 6].sum()
    points = (crop.points - center) / radius
    fields = [_sort_spatially(points), _sort_spatially(truth), candidates, candidate_count, spacing]
    return Crop(*(np.asarray(values, np.float32) for values in (*fields, -center / radius, crop.sampling)))


def sample_even_subset(points: Array, count: int, area: float) -> Array:
    """Return the indices of `count` Poisson-disk samples among random `points` on a surface of `area`."""
    return sample_poisson_disk(points[: POISSON_OVERSAMPLING * count], count, area)


def _cut_object(
    samples: Array, config: CropConfig, point_count: int, total_count: float, rng: np.random.Generator
) -> RawCrop:
    """Cut `point_count` points from an object that would have `total_count` in all."""
    used_count = min(len(samples), int(total_count * config.truth))
    center = samples[rng.integers(used_count), :3]
    padded_count = int(min(point_count * POISSON_PADDING_FACTOR, total_count))
    truth_count = int(padded_count * used_count / total_count)
    truth = samples[np.sort(_find_closest(samples[:used_count, :3], center, truth_count))]
    truth[:, 6] *= len(samples) / used_count
    matrix = (Rotation.random(None, rng).as_matrix() * rng.uniform(0.85, 1.15, 3)).astype(np.float32)
    truth = _transform_samples(truth, matrix)

    positions, area, choice = truth[:, :3], truth[:, 6].sum(), rng.random()
    spacing, sampling = np.sqrt(area / padded_count), Sampling.FIXED
    if choice < config.thickets:  # scattered too widely to have a surface
        positions += rng.normal(0, spacing * rng.uniform(1.2, 4), positions.shape)
        truth[:, 3:6], points = 0, positions[:padded_count]
    elif choice < config.thickets + config.voxels:
        points = _downsample_voxels(positions, spacing, point_count)
    else:
        points, sampling = positions[sample_even_subset(positions, padded_count, area)], Sampling.EVEN
    return _cut_ball(RawCrop(points, truth, sampling), center @ matrix, point_count)


def _sample_scan(scan: Array, point_count: int, rng: np.random.Generator) -> tuple[RawCrop, Array]:
    """Thin a scan to a coarser grid or at random. Also return a random one of its points."""
    truth = scan[np.isfinite(scan[..., 0])]
    truth, points = truth[rng.permutation(len(truth))], np.empty((0, 3))
    while len(points) < point_count:
        if rng.random() < 0.5:
            row_stride, column_stride = SCAN_STRIDES[rng.integers(len(SCAN_STRIDES))]
            grid = scan[rng.integers(row_stride) :: row_stride, rng.integers(column_stride) :: column_stride]
            points = grid[np.isfinite(grid[..., 0])][:, :3]
        else:
            points = truth[: max(len(truth) // rng.integers(20, 33), point_count), :3]
    return RawCrop(points, truth, Sampling.SCAN), points[rng.integers(len(points))]


def _cut_ball(crop: RawCrop, center: Array, point_count: int) -> RawCrop:
    points = crop.points[_find_closest(crop.points, center, point_count)]
    squared_radius = _compute_squared_norms(points - center).max()
    inside_mask = _compute_squared_norms(crop.ground_truth[:, :3] - center) <= squared_radius
    return RawCrop(points, crop.ground_truth[inside_mask], crop.sampling)


def _downsample_voxels(points: Array, voxel_size: float, min_count: int) -> Array:
    voxel_keys = np.floor(points / voxel_size).astype(int) @ [1 << 40, 1 << 20, 1]
    indices = np.unique(voxel_keys, return_index=True)[1]
    return (
        points[indices]
        if len(indices) >= min_count
        else _downsample_voxels(points, 0.8 * voxel_size, min_count)
    )


def _transform_samples(samples: Array, matrix: Array) -> Array:
    normals = samples[:, 3:6] @ np.linalg.inv(matrix).T
    norms = np.sqrt(_compute_squared_norms(normals))
    areas = samples[:, 6] * norms * abs(np.linalg.det(matrix))
    return np.column_stack([samples[:, :3] @ matrix, normals / norms[:, None], areas])


def _sort_spatially(rows: Array) -> Array:
    return rows.take(build_flat_kdtree(rows[:, :3].astype(float)).order, axis=0)


def _find_closest(points: Array, center: Array, count: int) -> Array:
    return np.argpartition(_compute_squared_norms(points - center), count - 1)[:count]


def _compute_squared_norms(vectors: Array) -> Array:
    return dot(vectors, vectors)
