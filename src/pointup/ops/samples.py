"""Samples on the predicted patches: their creation, subdivision and interpolation weights."""

import math
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.boundary import MAX_SHEET_OFFSET
from pointup.ops.dispatch import convert_dtype, create_range, dispatch_on_type, find_indices
from pointup.ops.jit import kernel
from pointup.ops.sampling import GOLDEN_ANGLE_TURNS
from pointup.ops.simd import subroutine
from pointup.ops.vectors import EPSILON

SUBDIVISION_FACTOR = 4
# Adjacent patches meet only approximately. With more samples each, repulsion cannot hide their outlines.
MAX_SAMPLES_PER_PATCH = 9
PHASE_MULTIPLIER = 97  # decorrelates a sample's phase from its parent's


class SampleSet(NamedTuple):
    """The dense points of a block, in the block's units."""

    points: Array  # (M, 3)
    normals: Array  # (M, 3) float32
    spacing: Array  # (M,) float32: root of the area per point
    parent_indices: Array  # (M,) ascending: the input point that each sample derives from
    movable_mask: Array  # (M,) false for a kept input point
    phases: Array  # (M,) pseudorandom, in turns; equal in every block that generates the sample


def count_subdivisions(ratio: float) -> int:
    """Return the subdivision levels that reach `ratio` from at most MAX_SAMPLES_PER_PATCH samples."""
    levels = np.log(max(ratio / MAX_SAMPLES_PER_PATCH, 1)) / np.log(SUBDIVISION_FACTOR)
    return int(np.ceil(levels - 1e-3))  # the tolerance keeps rounding from separating the tiles of one cloud


@dispatch_on_type
def sample_patches(
    points: Array, patches: Array, counts: Array, spacing: Array, phases: Array, fixed_mask: Array
) -> SampleSet:
    """Sample each patch along a golden-angle spiral.

    Args:
        points: (N, 3) input points, of which the first G generate samples.
        patches: (N, 6, 3) coefficients of each point's quadratic patch over the unit disk.
        counts: (G,) movable samples for each patch.
        spacing: (N,) target spacing around each point.
        phases: (N,) rotation of each spiral, in turns.
        fixed_mask: (G,) true where the input point is added as a fixed sample at the spiral's center.
    """
    counts = counts + fixed_mask
    samples = _allocate_samples(int(counts.sum()))
    _fill_patch_samples(points, patches, counts, spacing, np.ascontiguousarray(phases), fixed_mask, samples)
    return samples


@dispatch_on_type
def subdivide_samples(frames: Array, samples: SampleSet) -> SampleSet:
    """Replace each sample by a square of four in its tangent plane, or surround a fixed one by three.

    `frames` are the (N, 3, 3) local frames of the input points.
    """
    subdivided = _allocate_samples(SUBDIVISION_FACTOR * len(samples.points))
    _fill_subdivided_samples(samples, frames, subdivided)
    return subdivided


def trim_mask(mask: Array, count: int) -> None:
    """Clear entries of the (N,) `mask` in place, at regular intervals, until at most `count` are set."""
    if (surplus := int(mask.sum()) - count) > 0:
        ranks = convert_dtype(create_range(surplus, mask), "int64")
        mask[find_indices(mask)[(2 * ranks + 1) * (count + surplus) // (2 * surplus)]] = False


@dispatch_on_type
@kernel
def compute_interpolation_weights(offsets: Array, normals: Array, local_scale: Array | None = None) -> Array:
    """Compute (M, S) inverse-square-distance weights that exclude input points on another sheet.

    Args:
        offsets: (M, S, 3) from each generated point to its input points, nearest first.
        normals: (M, 3) unit normals of the generated points.
        local_scale: (M,) at each generated point, unless `offsets` are already in local scales.
    """
    weights = np.empty(offsets.shape[:2], offsets.dtype)
    for i in range(len(offsets)):
        total, nearest_height, factor = 0.0, 0.0, 1.0 if local_scale is None else 1 / local_scale[i]
        for k in range(offsets.shape[1]):
            x, y, z = factor * offsets[i, k, 0], factor * offsets[i, k, 1], factor * offsets[i, k, 2]
            height = x * normals[i, 0] + y * normals[i, 1] + z * normals[i, 2]
            nearest_height = nearest_height if k else height
            same_sheet_weight = max(1 - ((height - nearest_height) / MAX_SHEET_OFFSET) ** 2, 0)
            weights[i, k] = weight = same_sheet_weight / (x * x + y * y + z * z + 1e-3)
            total += weight
        for k in range(offsets.shape[1]):
            weights[i, k] /= total
    return weights


def _allocate_samples(count: int) -> SampleSet:
    return SampleSet(
        points=np.empty((count, 3)),
        normals=np.empty((count, 3), np.float32),
        spacing=np.empty(count, np.float32),
        parent_indices=np.empty(count, np.int32),
        movable_mask=np.empty(count, bool),
        phases=np.empty(count),
    )


@kernel
def _fill_patch_samples(
    points: Array,
    patches: Array,
    counts: Array,
    spacing: Array,
    phases: Array,
    fixed_mask: Array,
    samples: SampleSet,
) -> None:
    """Implement `sample_patches`. The spirals are those of `compute_disk_monomials`."""
    sample_points, normals, sample_spacing, parent_indices, movable_mask, sample_phases = samples
    index, golden_rotation = 0, _compute_rotation(GOLDEN_ANGLE_TURNS)
    for parent in range(len(counts)):
        u_axis = float(patches[parent, 1, 0]), float(patches[parent, 1, 1]), float(patches[parent, 1, 2])
        v_axis = float(patches[parent, 2, 0]), float(patches[parent, 2, 1]), float(patches[parent, 2, 2])
        normal, direction = _compute_unit_normal(u_axis, v_axis), _compute_rotation(phases[parent])
        for rank in range(counts[parent]):
            radius = math.sqrt((rank + 0.5) / counts[parent])
            u, v, direction = radius * direction.real, radius * direction.imag, direction * golden_rotation
            movable_mask[index] = is_movable = rank >= fixed_mask[parent]
            for axis in range(3):
                offset = 0.0
                for term, monomial in enumerate((1.0, u, v, u * u, u * v, v * v)):
                    offset += monomial * patches[parent, term, axis]
                sample_points[index, axis] = points[parent, axis] + offset * is_movable
                normals[index, axis] = normal[axis]
            sample_spacing[index], parent_indices[index] = spacing[parent], parent
            sample_phases[index] = _derive_phase(phases[parent], rank)
            index += 1


@kernel
def _fill_subdivided_samples(samples: SampleSet, frames: Array, subdivided: SampleSet) -> None:
    points, normals, spacing, parent_indices, movable_mask, phases = samples
    child_points, child_normals, child_spacing, child_parents, child_movable_mask, child_phases = subdivided
    square_rotation, triangle_rotation = _compute_rotation(1 / 4), _compute_rotation(1 / 3)
    for i in range(len(points)):
        parent, normal = parent_indices[i], (float(normals[i, 0]), float(normals[i, 1]), float(normals[i, 2]))
        frame_axis = float(frames[parent, 0, 0]), float(frames[parent, 0, 1]), float(frames[parent, 0, 2])
        u_axis = _compute_unit_normal(normal, frame_axis)
        v_axis, direction = _compute_unit_normal(normal, u_axis), _compute_rotation(phases[i])
        for rank in range(SUBDIVISION_FACTOR):
            index = SUBDIVISION_FACTOR * i + rank
            radius = (0.5**0.5 if movable_mask[i] else min(rank, 1)) * spacing[i] / 2
            u, v = radius * direction.real, radius * direction.imag
            direction *= square_rotation if movable_mask[i] else triangle_rotation
            for axis in range(3):
                child_points[index, axis] = points[i, axis] + (u * u_axis[axis] + v * v_axis[axis])
                child_normals[index, axis] = normal[axis]
            child_spacing[index], child_parents[index] = spacing[i] / 2, parent
            child_movable_mask[index] = movable_mask[i] or rank > 0
            child_phases[index] = _derive_phase(phases[i], rank)


@subroutine
def _compute_rotation(turns: float) -> complex:
    return complex(math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns))


@subroutine
def _compute_unit_normal(a: tuple[float, ...], b: tuple[float, ...]) -> tuple[float, ...]:
    x, y, z = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    factor = 1 / (math.sqrt(x * x + y * y + z * z) + EPSILON)
    return x * factor, y * factor, z * factor


@subroutine
def _derive_phase(parent_phase: float, rank: int) -> float:
    phase = parent_phase * PHASE_MULTIPLIER + rank * GOLDEN_ANGLE_TURNS
    return phase - math.floor(phase)
