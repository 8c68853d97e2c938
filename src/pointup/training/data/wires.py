"""Sagging wires and poles over rolling terrain, in units of the terrain's point spacing."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.vectors import normalize_vectors
from pointup.training.config import CropConfig
from pointup.training.data.crops import RawCrop, Sampling, sample_even_subset

MAX_WIRE_COUNT = 5
MAX_WIRE_FRACTION = 0.11  # of a crop's points on one wire


def generate_wire_crop(config: CropConfig, rng: np.random.Generator) -> RawCrop:
    height, separation = np.exp(rng.uniform(np.log(3), np.log(35))), rng.uniform(3.3, 9.3)
    step, sag = np.exp(rng.uniform(np.log(0.4), np.log(2.2))), rng.uniform(0, 0.004)
    parts = []
    for index in range(rng.integers(1, MAX_WIRE_COUNT + 1)):
        elevation = height + rng.uniform(0, 6) * (rng.random() < 0.5)
        origin = np.array([rng.uniform(-10, 10), (index - 1.5) * separation * step, elevation])
        parts.append(_generate_wire(origin, step, sag, config, rng))
    parts.append(
        _generate_terrain(config.points - sum(len(points) for points, _ in parts), config.truth, rng)
    )
    points, ground_truth = map(np.concatenate, zip(*parts, strict=True))
    return RawCrop(points, rng.permutation(ground_truth), Sampling.FIXED)


def _generate_wire(
    origin: Array, step: float, sag: float, config: CropConfig, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the input points and the ground truth of a wire or a pole.

    The normals are random directions across the wire, so that an offset in any direction is an error.
    """
    is_pole = rng.random() < 0.2
    half_length = rng.uniform(3, 15) if is_pole else rng.uniform(12, 40)
    count = int(np.clip(2 * half_length / step, 4, MAX_WIRE_FRACTION * config.points))
    regular = (np.arange(count) + 0.5 + rng.normal(0, rng.choice([0.02, 0.25]), count)) / count
    inputs = regular if rng.random() < 0.65 else rng.random(count)
    arc = half_length * (2 * np.concatenate([inputs, rng.random(config.truth * count)]) - 1)
    zeros, ones = np.zeros_like(arc), np.ones_like(arc)
    if is_pole:
        positions = np.column_stack([origin[0] * ones, origin[1] * ones, arc + half_length])
        tangents = np.column_stack([zeros, zeros, ones])
    else:
        positions = origin + np.column_stack([arc, zeros, sag * arc**2])
        tangents = np.column_stack([ones, zeros, 2 * sag * arc])
    normals = normalize_vectors(np.cross(tangents, rng.normal(size=positions.shape)))
    areas = ones * (2 * half_length / count) ** 2 / config.truth
    return positions[:count], np.column_stack([positions, normals, areas])[count:]


def _generate_terrain(count: int, truth_ratio: int, rng: np.random.Generator) -> tuple[Array, Array]:
    radii = np.sqrt(rng.random(truth_ratio * count) * count / np.pi)
    angles = rng.uniform(0, 2 * np.pi, len(radii))
    xy = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    frequencies, amplitudes = rng.normal(0, 0.2, (2, 4)), rng.normal(0, rng.uniform(0, 0.6), 4)
    phases = xy @ frequencies + rng.uniform(0, 2 * np.pi, 4)
    normals = np.column_stack([-(np.cos(phases) * amplitudes) @ frequencies.T, np.ones(len(xy))])
    areas = np.linalg.norm(normals, axis=1) / truth_ratio
    truth = np.column_stack([xy, np.sin(phases) @ amplitudes, normalize_vectors(normals), areas])
    indices = sample_even_subset(truth[:, :3], count, count) if rng.random() < 0.6 else np.arange(count)
    return truth[indices, :3], truth
