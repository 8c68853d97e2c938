"""Sweep detection: the spin axis and the angular resolution, estimated from a few probe points."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.errors import InputError
from pointup.ops.jit import kernel
from pointup.ops.vector_kernels import Vector, compute_length, dot, get_row, scale, subtract
from pointup.ops.vectors import EPSILON, GOLDEN_RATIO_CONJUGATE, compute_lengths, normalize_vectors

MIN_POINTS = 256
MAX_POINTS = 1_100_000  # 128 beams, 4,096 firings per revolution, 2 returns per firing
PROBE_COUNT = 128
OUTLIER_PROBE_COUNT = 2  # ignored at each end of the elevation span
PROBE_NEIGHBOR_COUNT = 24
Z_AXIS = np.array([0.0, 0.0, 1.0])

MIN_FIELD_OF_VIEW = np.radians(50)  # a sweep cropped to a camera's frustum is wider
MAX_ELEVATION_SPAN = np.radians(110)  # from the lowest beam to the highest
MAX_PROBE_RANGE_DIFFERENCE = 0.1  # relative; from any viewpoint but the sensor's, surfaces overlap
MIN_RING_SEPARATION = 4.0  # distance to the next ring over the thickness of the probe's ring
MAX_RING_SLOPE = np.sin(np.radians(6))  # against the plane of rotation; sensor motion bends real rings
MIN_ON_RING_FRACTION = 0.55  # of the probes
MIN_FORCED_ON_RING_FRACTION = 0.2  # random points reach half of this
SMALL_CLOUD_SIZE = 4096  # below this, fitting an axis takes a noticeable part of the upsampling time
COLLINEAR_NEIGHBOR_COUNT = 4
MIN_COLLINEAR_COSINE = np.cos(np.radians(2))

# Rings under this many azimuth steps apart form a grid, as the pixels of a depth camera or a tripod do.
MIN_ANISOTROPY = 1.5
MIN_GRID_BEAM_COUNT = 16
MAX_GRID_BEAM_COUNT = 160  # 128 beams, and a margin for the estimate
MAX_GRID_MEDIAN_SLOPE = np.sin(np.radians(0.7))  # the rows of a pinhole camera curve more
MAX_CAMERA_FIELD_OF_VIEW = np.radians(150)


class NotASweepError(InputError):
    """The points are not one revolution of a spinning LiDAR."""

    def __str__(self) -> str:
        return f"expected one sweep of a spinning LiDAR, but {self.args[0]}"


class SpinGeometry(NamedTuple):
    """The sampling pattern of a sweep. Angles are in radians."""

    axis: Array  # (3,) unit vector whose largest component is positive
    min_azimuth_step: float  # between firings
    azimuth_step: float  # between consecutive points of a ring; larger if the sweep is thinned
    min_ring_gap: float  # in elevation
    has_ring_labels: bool  # whether the input's labels agree with the geometry


class _Probes(NamedTuple):
    """P probe points, each with its K nearest neighbors in direction, nearest first."""

    directions: Array  # (P, 3)
    offsets: Array  # (P, K, 3) differences in direction
    angles: Array  # (P, K) their lengths
    surface_mask: Array  # (P, K) at a similar range, and neither padding nor a return of the same firing
    visible_mask: Array  # (P,) the nearest neighbor of another firing is at a similar range
    ranges: Array  # (P,)
    range_differences: Array  # (P, K) relative to the probe's range


def screen_points(points: Array, sensor: Array, has_ring_labels: bool) -> None:
    """Raise NotASweepError for most other clouds, in a time that is bounded whatever their size."""
    if not MIN_POINTS <= len(points) <= MAX_POINTS:
        raise NotASweepError(f"there are {len(points):,} points")
    if len(points) < SMALL_CLOUD_SIZE and not has_ring_labels:  # a small sweep has few, dense rings
        probe_indices = sample_indices(len(points), PROBE_COUNT // 8)
        collinear_count = _count_collinear_probes(points - sensor, probe_indices)
        if collinear_count < MIN_ON_RING_FRACTION * len(probe_indices):
            raise NotASweepError("the points form no lines")
    directions = normalize_vectors(points[sample_indices(len(points), PROBE_COUNT)] - sensor)
    if _compute_field_of_view(directions) < MIN_FIELD_OF_VIEW:
        raise NotASweepError("the field of view is too narrow")
    elevations = np.arcsin(np.clip([Z_AXIS, _fit_perpendicular(directions)] @ directions.T, -1, 1))
    lowest, highest = np.sort(elevations)[:, [OUTLIER_PROBE_COUNT, -1 - OUTLIER_PROBE_COUNT]].T
    if (highest - lowest).min() > MAX_ELEVATION_SPAN:
        raise NotASweepError("the points surround the sensor on all sides")


def estimate_spin_geometry(points: Array, ring_labels: Array | None, required: bool) -> SpinGeometry:
    """Estimate the spin that produced (N, 3) `points`, which are relative to the sensor.

    Args:
        ring_labels: (N,) integers. They are ignored unless they follow circles around the axis.
        required: accept any points that form rings, even if another kind of sensor is more likely.

    Raises:
        NotASweepError: with the cause.
    """
    probe_indices = sample_indices(len(points), PROBE_COUNT)
    neighbors = _find_angular_knn(points, probe_indices)
    probes = _build_probes(points[probe_indices], points[neighbors])
    if not required and probes.visible_mask.mean() < MIN_ON_RING_FRACTION:
        raise NotASweepError("surfaces overlap as seen from the sensor")
    axis = _estimate_axis(probes)
    heights = probes.directions @ axis
    cosines = np.sqrt(np.maximum(1 - heights**2, 1e-6))[:, None]
    horizontal = np.einsum("pkx,px->pk", probes.offsets, np.cross(axis, probes.directions)) / cosines**2
    vertical = np.abs(probes.offsets @ axis) / cosines

    ring_mask, has_ring_labels = _detect_ring_neighbors(probes, vertical), False
    if ring_labels is not None:
        label_mask = probes.surface_mask & (ring_labels[neighbors] == ring_labels[probe_indices, None])
        level_mask = label_mask & (vertical < MAX_RING_SLOPE * probes.angles)
        has_ring_labels = bool(level_mask.sum() > max(0.8 * label_mask.sum(), 0.5 * ring_mask.sum()))
        ring_mask = level_mask if has_ring_labels else ring_mask
    on_ring_mask = ring_mask.any(axis=1)
    if on_ring_mask.mean() < (MIN_FORCED_ON_RING_FRACTION if required else MIN_ON_RING_FRACTION):
        raise NotASweepError(
            f"only {on_ring_mask.mean():.0%} of the points lie on rings around the sensor;"
            " if the points are not in its frame, set sensor (--sensor X,Y,Z)"
        )

    steps = np.stack([np.where(ring_mask & (side > 0), side, np.inf) for side in (horizontal, -horizontal)])
    steps = steps.min(axis=2)
    min_step, median_step, step = np.quantile(steps[steps < np.inf], [0.1, 0.5, 0.8])
    other_ring_mask = probes.surface_mask & ~ring_mask
    gaps = np.where(other_ring_mask, vertical, probes.angles.max(axis=1, keepdims=True)).min(axis=1)
    gaps = gaps[on_ring_mask]
    if not required:
        elevation_span = np.ptp(np.arcsin(np.clip(heights[on_ring_mask], -1, 1)))
        _validate_beam_pattern(probes, ring_mask, vertical, gaps / median_step, elevation_span / gaps.mean())
        if elevation_span > MAX_ELEVATION_SPAN:
            raise NotASweepError(f"the rings span {np.degrees(elevation_span):.0f} degrees of elevation")
    min_gap = max(np.quantile(gaps, 0.2), step / 20)  # two labels may share an elevation
    return SpinGeometry(axis, float(min_step), float(step), float(min_gap), has_ring_labels)


def sample_indices(size: int, count: int) -> Array:
    """Return `count` indices below `size`, in a sequence that does not alias with any periodic order."""
    return (np.arange(count) * GOLDEN_RATIO_CONJUGATE % 1 * size).astype(int)


def _compute_field_of_view(directions: Array) -> float:
    """Return the largest angle between two of the (P, 3) unit `directions`."""
    return float(np.arccos(np.clip((directions @ directions.T).min(), -1, 1)))


def _fit_perpendicular(vectors: Array, weights: Array | float = 1.0) -> Array:
    """Fit the unit vector that is perpendicular to (P, 3) `vectors` in the least-squares sense."""
    return np.linalg.eigh(vectors.T * weights @ vectors)[1][:, 0]


@kernel
def _count_collinear_probes(points: Array, probe_indices: Array) -> int:
    """Count the probes whose direction is collinear with those of two of their nearest neighbors."""
    directions, collinear_count = [_get_direction(points, i) for i in range(len(points))], 0
    cosines, neighbors = np.empty(COLLINEAR_NEIGHBOR_COUNT), np.empty(COLLINEAR_NEIGHBOR_COUNT, np.int64)
    for probe in probe_indices:
        neighbors[:], cosines[:], direction = probe, -2.0, directions[probe]
        for i, other in enumerate(directions):
            cosine = dot(direction, other)
            if cosine > cosines[-1] and i != probe:
                _insert_neighbor(cosines, neighbors, cosine, i)
        is_collinear = False
        for k in range(COLLINEAR_NEIGHBOR_COUNT):
            a = subtract(directions[neighbors[k]], direction)
            for j in range(k):
                b = subtract(directions[neighbors[j]], direction)
                is_collinear |= abs(dot(a, b)) > MIN_COLLINEAR_COSINE * compute_length(a) * compute_length(b)
        collinear_count += is_collinear
    return collinear_count


def _validate_beam_pattern(
    probes: _Probes, ring_mask: Array, vertical: Array, anisotropies: Array, beam_count: float
) -> None:
    """Reject the other sources of rings: parametric shapes, depth cameras and tripod scanners."""
    ranges = probes.ranges[ring_mask.any(axis=1)]
    is_surface_of_revolution = (probes.range_differences[ring_mask] < 1e-5).all()
    if ranges.max() < (5 if is_surface_of_revolution else 1.3) * ranges.min():
        raise NotASweepError("the range barely varies")
    if np.median(anisotropies) < MIN_ANISOTROPY:
        slope = np.median(vertical[ring_mask] / probes.angles[ring_mask])
        is_camera = _compute_field_of_view(probes.directions) < MAX_CAMERA_FIELD_OF_VIEW and (
            slope > MAX_GRID_MEDIAN_SLOPE or beam_count < MIN_GRID_BEAM_COUNT
        )
        if is_camera or beam_count > MAX_GRID_BEAM_COUNT:
            raise NotASweepError("the points form the grid of a depth camera or a tripod scanner")


@kernel
def _find_angular_knn(points: Array, probe_indices: Array) -> Array:
    """Find the (P, K) points nearest to each probe in direction, padded with the probe's own index."""
    # Directions are hashed into voxels wide enough for K neighbors, even if they fill the sphere.
    size = min(int(np.sqrt(len(points) / PROBE_NEIGHBOR_COUNT) / 2), 62) + 1
    heads, successors = np.full((size + 2, size + 2, size + 2), -1, np.int32), np.empty(len(points), np.int32)
    for i in range(len(points)):
        x, y, z = _get_voxel(_get_direction(points, i), size)
        successors[i], heads[x, y, z] = heads[x, y, z], i

    neighbors = np.empty((len(probe_indices), PROBE_NEIGHBOR_COUNT), np.int64)
    cosines = np.empty(PROBE_NEIGHBOR_COUNT)
    for row, probe in enumerate(probe_indices):
        neighbors[row], cosines[:] = probe, -2.0
        direction = _get_direction(points, probe)
        x, y, z = _get_voxel(direction, size)
        for voxel in range(27):
            i = heads[x + voxel // 9 - 1, y + voxel // 3 % 3 - 1, z + voxel % 3 - 1]
            while i >= 0:
                cosine = dot(direction, _get_direction(points, i))
                if cosine > cosines[-1] and i != probe:
                    _insert_neighbor(cosines, neighbors[row], cosine, i)
                i = successors[i]
    return neighbors


@kernel
def _insert_neighbor(cosines: Array, neighbors: Array, cosine: float, index: int) -> None:
    """Insert into (K,) `neighbors` in order of descending `cosines`, and drop the last."""
    k = len(cosines) - 1
    while k and cosine > cosines[k - 1]:
        cosines[k], neighbors[k] = cosines[k - 1], neighbors[k - 1]
        k -= 1
    cosines[k], neighbors[k] = cosine, index


@kernel
def _get_direction(points: Array, i: int) -> Vector:
    return scale(get_row(points, i), 1 / (compute_length(get_row(points, i)) + EPSILON))


@kernel
def _get_voxel(direction: Vector, size: int) -> tuple[int, int, int]:
    """Map a unit vector to three indices from 1 to `size`."""
    x, y, z = scale(direction, 0.499 * size)
    return int(x + size / 2) + 1, int(y + size / 2) + 1, int(z + size / 2) + 1


def _build_probes(points: Array, neighborhoods: Array) -> _Probes:
    """Describe (P, 3) `points` and their (P, K, 3) `neighborhoods`, both relative to the sensor."""
    directions, ranges = normalize_vectors(points), compute_lengths(points)
    offsets = normalize_vectors(neighborhoods) - directions[:, None]
    angles = compute_lengths(offsets)
    valid_mask = angles > angles.max(axis=1, keepdims=True) / 40
    differences = np.abs(compute_lengths(neighborhoods) / (ranges[:, None] + EPSILON) - 1)
    surface_mask = valid_mask & (differences < MAX_PROBE_RANGE_DIFFERENCE)
    visible_mask = surface_mask[np.arange(len(points)), valid_mask.argmax(axis=1)]
    return _Probes(directions, offsets, angles + EPSILON, surface_mask, visible_mask, ranges, differences)


def _estimate_axis(probes: _Probes) -> Array:
    """Fit the axis that is perpendicular to each probe's most level edge, unless z fits about as well."""
    probe_mask = probes.surface_mask[:, :4].any(axis=1)
    if not probe_mask.any():
        return Z_AXIS
    edges = (probes.offsets / probes.angles[..., None])[probe_mask]
    penalties = 1.0 * ~probes.surface_mask[probe_mask]

    def find_level_edges(axis: Array, count: int | None) -> Array:
        slopes = np.abs(edges[:, :count] @ axis) + penalties[:, :count]
        return edges[np.arange(len(edges)), slopes.argmin(axis=1)]

    # Iteratively reweighted least squares. Few edges converge from afar, and more edges are more precise.
    axis = _fit_perpendicular(probes.directions)
    for count in (4, 4, 4, 4, 8, 8, None, None):
        tangents = find_level_edges(axis, count)
        axis = _fit_perpendicular(tangents, 1 / (np.abs(tangents @ axis) + 1e-4))
    slope, z_slope = (np.median(np.abs(find_level_edges(a, None) @ a)) for a in (axis, Z_AXIS))
    # In a grid, the columns look like rings around a horizontal axis.
    if z_slope < 1.5 * slope + (1e-4 if abs(axis[2]) > 0.5 else MAX_GRID_MEDIAN_SLOPE):
        return Z_AXIS
    return axis if axis.max() > -axis.min() else -axis


def _detect_ring_neighbors(probes: _Probes, vertical: Array) -> Array:
    """Return the (P, K) mask of neighbors on the probe's ring, given their (P, K) elevation distances.

    A ring is a group of two or more level neighbors, with no other neighbor near it in elevation.
    """
    radii = probes.angles.max(axis=1, keepdims=True)
    distances = np.sort(np.where(probes.surface_mask, vertical, radii), axis=1)
    next_distances = np.column_stack([distances[:, 1:], radii])
    separated_mask = next_distances > MIN_RING_SEPARATION * distances + radii / 100
    separated_mask[:, 0] = False
    thicknesses = np.where(separated_mask, distances, -1).max(axis=1, keepdims=True)
    ring_mask = probes.surface_mask & (vertical <= thicknesses)

    slopes = (vertical * ring_mask).sum(axis=1) / ((probes.angles * ring_mask).sum(axis=1) + EPSILON)
    return ring_mask & ((slopes < MAX_RING_SLOPE) & probes.visible_mask)[:, None]
