"""Cells: the surface element that each point of a sweep represents."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vector_kernels import add, compute_length, cross, dot, get_row, scale, set_row, subtract
from pointup.ops.vectors import EPSILON, compute_lengths
from pointup.upsampling.sweep.connectivity import (
    MAX_ANGULAR_ERROR,
    connect_across_rings,
    connect_along_rings,
    measure_edges,
)
from pointup.upsampling.sweep.range_image import DOWN, LEFT, RIGHT, UP, RangeImage
from pointup.upsampling.sweep.spin import sample_indices

RANGE_NOISE_FACTOR = 2.0  # range differences up to this many standard deviations are noise
TANGENT_HOPS = 4  # to each side
MIN_SPIKE_HEIGHT = 0.1  # relative to the range


class Cells(NamedTuple):
    """N cells, listed arc by arc. Coordinates are relative to the sensor.

    A cell extends halfway to each neighbor on its surface. An unconnected side has the cell's own index.
    """

    centers: Array  # (N, 3) the input points, smoothed along their rings
    along_neighbors: Array  # (N, 2) LEFT and RIGHT
    across_neighbors: Array  # (N, 2) DOWN and UP
    crease_neighbors: Array  # (N, 2) DOWN and UP, on a surface that meets this one between the rings
    extents: Array  # (2 N, 3) from the center to the DOWN and UP borders, in row 2 i + side
    normals: Array  # (N, 3) float32, facing the sensor
    widths: Array  # (N,) along the ring; at least one firing, so that a thin pole has an area
    heights: Array  # (N,) perpendicular to the ring; zero for a point with no surface above or below
    solid_angles: Array  # (N,)
    outlier_mask: Array  # (N,) a spike in range, or a direction with no beam


@dataclass(frozen=True, eq=False)
class Sweep:
    """The C cells of a sweep of N points."""

    points: Array  # (N, 3)
    sensor: Array  # (3,) position
    axis: Array  # (3,) of the spin
    cells: Cells
    point_indices: Array  # (C,) the point of each cell; missing returns and near-duplicates have none

    @property
    def isolated_mask(self) -> Array:
        """(N,) true for the points that generate nothing: outliers, loose foliage and missing returns."""
        mask = np.ones(len(self.points), bool)
        mask[self.point_indices] = self.cells.heights == 0
        return mask


def build_cells(points: Array, image: RangeImage, min_azimuth_step: float) -> Cells:
    """Build the cells of (N, 3) `points`, which are relative to the sensor and in the order of `image`."""
    range_noise = RANGE_NOISE_FACTOR * _estimate_range_noise(points, image.along_neighbors)
    ends = points.take(image.along_neighbors.ravel(), axis=0)
    along_edges = measure_edges(points, image.along_neighbors, ends, range_noise)
    along_neighbors = connect_along_rings(along_edges)
    centers = _smooth_along_rings(points, along_neighbors)

    _align_edge_ends(centers, image.azimuths, along_neighbors, image.across_neighbors, ends)
    across_edges = measure_edges(centers, image.across_neighbors, ends, range_noise)
    across_neighbors, crease_neighbors, extents = connect_across_rings(
        centers, across_edges, along_neighbors, image.elevations
    )
    normals, widths, heights, solid_angles = _measure_cells(
        centers, along_neighbors, along_edges.angles, extents, min_azimuth_step
    )
    outlier_mask = _detect_stray_directions(image.elevations, along_neighbors)
    heights[outlier_mask] = solid_angles[outlier_mask] = 0
    loose_indices = np.flatnonzero((heights == 0) & (along_neighbors[:, LEFT] == along_neighbors[:, RIGHT]))
    outlier_mask[loose_indices] |= _detect_range_spikes(points, image.along_neighbors, loose_indices)
    return Cells(
        centers,
        along_neighbors,
        across_neighbors,
        crease_neighbors,
        extents,
        normals,
        widths,
        heights,
        solid_angles,
        outlier_mask,
    )


def _detect_stray_directions(elevations: Array, along_neighbors: Array) -> Array:
    """Return the (N,) mask of the points above or below every arc of three points, where no beam is."""
    left, right = along_neighbors.T
    indices = np.arange(len(elevations), dtype=left.dtype)
    arc_elevations = elevations[(left != indices) & (right != indices)]
    if not len(arc_elevations):
        return np.zeros(len(elevations), bool)
    return (elevations < arc_elevations.min() - MAX_ANGULAR_ERROR) | (
        elevations > arc_elevations.max() + MAX_ANGULAR_ERROR
    )


def _detect_range_spikes(points: Array, neighbors: Array, indices: Array) -> Array:
    """Mark the points at (M,) `indices` whose (N, 2) ring `neighbors` agree on another range."""
    left_ranges, right_ranges = compute_lengths(points[neighbors[indices].T])
    agreement_mask = np.abs(left_ranges / right_ranges - 1) < MIN_SPIKE_HEIGHT / 2
    return agreement_mask & (np.abs(compute_lengths(points[indices]) / right_ranges - 1) > MIN_SPIKE_HEIGHT)


def _estimate_range_noise(points: Array, along_neighbors: Array) -> float:
    """Estimate the standard deviation of the range from second differences along the rings."""
    indices = sample_indices(len(points), 4096)
    indices = indices[(along_neighbors[indices] != indices[:, None]).all(axis=1)]
    if not len(indices):
        return 0.0
    residuals = compute_lengths(points[along_neighbors[indices]]).mean(axis=1) - compute_lengths(
        points[indices]
    )
    # The lower quartile ignores foliage. For Gaussian noise, it is 0.39 standard deviations.
    return float(np.quantile(np.abs(residuals), 0.25)) / 0.39


@kernel
def _smooth_along_rings(points: Array, along_neighbors: Array) -> Array:
    """Filter (N, 3) `points` with the binomial kernel. The ends of an arc do not move."""
    centers = points.copy()
    for i in range(len(points)):
        left, right = along_neighbors[i, LEFT], along_neighbors[i, RIGHT]
        if left != i and right != i:
            neighbor_sum = add(get_row(points, left), get_row(points, right))
            set_row(centers, i, add(scale(get_row(points, i), 0.5), scale(neighbor_sum, 0.25)))
    return centers


@kernel
def _align_edge_ends(
    centers: Array, azimuths: Array, along_neighbors: Array, across_neighbors: Array, ends: Array
) -> None:
    """Write to (2 N, 3) `ends` the point of each adjacent arc that is directly below or above the center.

    Beams are staggered in azimuth, so an edge to the neighbor itself would be skewed.
    """
    for i in range(len(centers)):
        for side in range(2):
            j = across_neighbors[i, side]
            offset = _wrap_angle(azimuths[i] - azimuths[j])
            k = along_neighbors[j, RIGHT if offset > 0 else LEFT]
            fraction = min(abs(offset) / (abs(_wrap_angle(azimuths[k] - azimuths[j])) + EPSILON), 1.0)
            end = get_row(centers, j)
            set_row(ends, 2 * i + side, add(end, scale(subtract(get_row(centers, k), end), fraction)))


@kernel
def _wrap_angle(angle: float) -> float:
    return angle - 2 * np.pi * ((angle > np.pi) - (angle < -np.pi))


@kernel
def _measure_cells(
    centers: Array, along_neighbors: Array, along_angles: Array, extents: Array, min_azimuth_step: float
) -> tuple[Array, Array, Array, Array]:
    """Compute the normals, widths, heights and solid angles of `Cells`."""
    normals = np.empty(centers.shape, np.float32)
    widths, heights, solid_angles = np.empty(len(centers)), np.empty(len(centers)), np.empty(len(centers))
    for i in range(len(centers)):
        # A chord over several points is a less noisy tangent than one edge.
        left, right, chord_angle, angle = i, i, 0.0, 0.0
        for hop in range(TANGENT_HOPS):
            next_left, next_right = along_neighbors[left, LEFT], along_neighbors[right, RIGHT]
            chord_angle += along_angles[left, LEFT] * (next_left != left)
            chord_angle += along_angles[right, RIGHT] * (next_right != right)
            left, right, angle = next_left, next_right, angle if hop else chord_angle / 2
        center, chord = get_row(centers, i), subtract(get_row(centers, right), get_row(centers, left))
        center_range, chord_length = compute_length(center), compute_length(chord)
        bitangent = subtract(get_row(extents, 2 * i + UP), get_row(extents, 2 * i + DOWN))
        normal = cross(chord, bitangent)
        area, facing = compute_length(normal), dot(normal, center)

        widths[i] = max(chord_length * angle / (chord_angle + EPSILON), min_azimuth_step * center_range)
        heights[i] = area / chord_length if chord_length else compute_length(bitangent)
        angular_height = compute_length(cross(center, bitangent)) / center_range**2
        solid_angles[i] = max(angle, min_azimuth_step) * angular_height
        if facing:
            set_row(normals, i, scale(normal, -np.sign(facing) / area))
        else:  # a degenerate cell faces the sensor
            set_row(normals, i, scale(center, -1 / center_range))
    return normals, widths, heights, solid_angles
