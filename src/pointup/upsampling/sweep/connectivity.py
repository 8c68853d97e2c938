"""Classification of range image edges: one surface, a crease, or a depth discontinuity.

The tests use inverse range. On a plane it is a sinusoid of the ray's angle at any incidence, which
separates distant ground from a depth discontinuity, as no distance threshold can.
"""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vector_kernels import Vector, compute_length, get_row, scale, set_row, subtract
from pointup.ops.vectors import EPSILON

MAX_ANGULAR_ERROR = np.radians(1)  # of a generated point, seen from the sensor: 17 cm at 10 m
MAX_SILHOUETTE_OVERHANG = np.radians(0.6)  # where the next ring has no return
MAX_RELIABLE_ANGLE = np.radians(3)  # a wider gap can hide an object, so its thresholds are tighter
MAX_COLLINEAR_RESIDUAL = 0.35  # extrapolation residual over the edge's difference in inverse range
MAX_SURFACE_SLOPE = 2.4  # range difference over lateral distance, for an edge with no other evidence
MAX_POLE_SLOPE = 1.2  # the same for points with no neighbor on their ring, as on a thin pole
MAX_RELATIVE_RANGE_DIFFERENCE = 0.07  # for an edge that is accepted by its slope
MIN_GRAZING_ANGLE = np.radians(2)  # an edge closer to the ray is a discontinuity, even if collinear
MAX_EXTRAPOLATION = 1.0  # in lengths of the edge that is extrapolated
NO_RESIDUAL = 1e100  # replaces NaN, which kernels assume to be absent


class Edges(NamedTuple):
    """The edges from N points to two opposite sides. The edge opposite to `side` is `1 - side`."""

    neighbors: Array  # (N, 2) indices, with the point's own where there is no edge
    ends: Array  # (2 N, 3) end point of edge (i, side) in row 2 i + side
    angles: Array  # (N, 2) radians
    residuals: Array  # (N, 2) in inverse range, of the opposite edge extrapolated to this edge's end
    tolerances: Array  # (N, 2) a smaller residual makes the edge collinear; negated for a grazing edge
    surface_slope_mask: Array  # (N, 2) the slope is within MAX_SURFACE_SLOPE
    pole_slope_mask: Array  # (N, 2) the slope is within MAX_POLE_SLOPE


@kernel
def measure_edges(points: Array, neighbors: Array, ends: Array, range_noise: float) -> Edges:
    """Measure the edges from (N, 3) `points` to `ends`. Range differences within `range_noise` are free."""
    shape = neighbors.shape
    angles, residuals, tolerances = np.empty(shape), np.empty(shape), np.empty(shape)
    surface_slope_mask, pole_slope_mask = np.empty(shape, np.bool_), np.empty(shape, np.bool_)
    inverse_ranges = np.empty(2)
    for i in range(len(points)):
        own_range = compute_length(get_row(points, i))
        direction = scale(get_row(points, i), 1 / own_range)
        for side in range(2):
            end = get_row(ends, 2 * i + side)
            end_range = compute_length(end)
            inverse_ranges[side] = 1 / end_range
            angle = max(compute_length(subtract(scale(end, inverse_ranges[side]), direction)), 1e-9)
            difference = abs(end_range - own_range) - range_noise
            min_range, max_range = min(end_range, own_range), max(end_range, own_range)
            confidence, is_valid = min(MAX_RELIABLE_ANGLE / angle, 1.0), neighbors[i, side] != i
            surface_limit = confidence * min(MAX_SURFACE_SLOPE * angle, MAX_RELATIVE_RANGE_DIFFERENCE)
            pole_limit = confidence**2 * MAX_POLE_SLOPE * angle
            surface_slope_mask[i, side] = is_valid and difference < surface_limit * min_range
            pole_slope_mask[i, side] = is_valid and difference < pole_limit * min_range

            tolerance = confidence * min(MAX_COLLINEAR_RESIDUAL, MAX_ANGULAR_ERROR / angle)
            tolerance = tolerance * abs(inverse_ranges[side] - 1 / own_range) + range_noise / max_range**2
            is_grazing = difference * MIN_GRAZING_ANGLE > angle * min_range
            angles[i, side], tolerances[i, side] = angle, tolerance * is_valid * (-1 if is_grazing else 1)
        for side in range(2):
            residuals[i, side] = NO_RESIDUAL
            if neighbors[i, 0] != i and neighbors[i, 1] != i:
                own_weight, opposite_weight = _compute_line_weights(angles[i, side], angles[i, 1 - side])
                predicted = own_weight / own_range - opposite_weight * inverse_ranges[1 - side]
                residuals[i, side] = predicted - inverse_ranges[side]
    return Edges(neighbors, ends, angles, residuals, tolerances, surface_slope_mask, pole_slope_mask)


@kernel
def connect_along_rings(edges: Edges) -> Array:
    """Return the (N, 2) neighbors on the same surface. These edges are short, so both ends must agree."""
    neighbors, _, _, residuals, tolerances, surface_slope_mask, _ = edges
    ring_neighbors = neighbors.copy()
    for i in range(len(neighbors)):
        for side in range(2):
            residual = max(abs(residuals[i, side]), abs(residuals[neighbors[i, side], 1 - side]))
            if not (surface_slope_mask[i, side] or residual < tolerances[i, side]):
                ring_neighbors[i, side] = i
    return ring_neighbors


@kernel
def _detect_surface_edges(edges: Edges, ring_neighbors: Array) -> tuple[Array, Array]:
    """Return the (N, 2) masks of the edges across rings that follow a surface, and that are collinear."""
    neighbors, _, _, residuals, tolerances, surface_slope_mask, pole_slope_mask = edges
    line_mask = np.empty(neighbors.shape, np.bool_)
    for i in range(len(neighbors)):
        for side in range(2):
            residual = min(abs(residuals[i, side]), abs(residuals[neighbors[i, side], 1 - side]))
            line_mask[i, side] = residual < tolerances[i, side]
    surface_mask, collinear_mask = np.empty_like(line_mask), np.empty_like(line_mask)
    for i in range(len(neighbors)):
        left, right = ring_neighbors[i, 0], ring_neighbors[i, 1]
        for side in range(2):
            j = neighbors[i, side]
            # In foliage, single edges are collinear by chance.
            is_collinear = line_mask[i, side] and line_mask[left, side] and line_mask[right, side]
            joins_arcs = left != right and ring_neighbors[j, 0] != ring_neighbors[j, 1]
            is_pole = pole_slope_mask[i, side] and (pole_slope_mask[i, 1 - side] or pole_slope_mask[j, side])
            surface_mask[i, side] = is_pole or (joins_arcs and (is_collinear or surface_slope_mask[i, side]))
            collinear_mask[i, side] = is_collinear
    return surface_mask, collinear_mask


@kernel
def connect_across_rings(
    points: Array, edges: Edges, ring_neighbors: Array, elevations: Array
) -> tuple[Array, Array, Array]:
    """Extend the surface of each of (N, 3) `points` along its `edges` to the adjacent rings.

    Args:
        ring_neighbors: (N, 2) from `connect_along_rings`.
        elevations: (N,) radians. No surface extends past the lowest or the highest.

    Returns:
        The (N, 2) neighbors on the same surface, the (N, 2) neighbors beyond a crease, and (2 N, 3) extents.
    """
    neighbors, ends, angles, residuals, tolerances, _, _ = edges
    surface_mask, collinear_mask = _detect_surface_edges(edges, ring_neighbors)
    surface_neighbors, crease_neighbors = np.empty_like(neighbors), np.empty_like(neighbors)
    extents, elevation_limits = np.empty(ends.shape), (elevations.min(), elevations.max())
    for i in range(len(points)):
        # An arc that continues a surface at a grazing angle, as the farthest ground does, cannot be upright.
        point, may_face_sensor = get_row(points, i), ring_neighbors[i, 0] != ring_neighbors[i, 1]
        for side in range(2):
            may_face_sensor &= abs(residuals[neighbors[i, side], 1 - side]) >= -tolerances[i, side]
        for side in range(2):
            j, angle, end = neighbors[i, side], angles[i, side], get_row(ends, 2 * i + side)
            forward, backward = residuals[i, side], residuals[j, 1 - side]
            has_slope, opposite_angle = surface_mask[i, 1 - side], angles[i, 1 - side]
            # Where the surfaces of both ends intersect between the two rays, the edge would cut the corner.
            is_crease = has_slope and surface_mask[j, side] and j != i and not collinear_mask[i, side]
            is_crease = is_crease and forward * backward > 0 and backward != NO_RESIDUAL
            is_connected = surface_mask[i, side] and not is_crease
            surface_neighbors[i, side] = j if is_connected else i
            crease_neighbors[i, side] = j if is_crease else i

            # A surface extends to its crease. At a discontinuity its border is anywhere in the gap.
            if is_crease:
                overhang = angle * backward / (backward + forward)
            elif j != i:
                overhang = min(angle / 2, MAX_ANGULAR_ERROR)
            else:
                margin = abs(elevation_limits[side] - elevations[i])
                overhang = min(opposite_angle / 2, MAX_SILHOUETTE_OVERHANG, margin)

            if is_connected:
                extent = scale(subtract(end, point), 0.5)
            elif has_slope:
                extent = _extrapolate_edge(point, get_row(ends, 2 * i + 1 - side), opposite_angle, overhang)
            elif j != i and may_face_sensor:
                # With no slope to extrapolate, an arc faces the sensor, and enters a wide gap less far.
                offset = subtract(scale(end, compute_length(point) / compute_length(end)), point)
                extent = scale(offset, overhang / angle * (0.5 + overhang / angle))
            else:
                extent = (0.0, 0.0, 0.0)
            set_row(extents, 2 * i + side, extent)
    return surface_neighbors, crease_neighbors, extents


@kernel
def _extrapolate_edge(point: Vector, opposite_end: Vector, opposite_angle: float, angle: float) -> Vector:
    """Return the vector that continues the edge from `opposite_end` past `point` by `angle`."""
    own_weight, opposite_weight = _compute_line_weights(angle, opposite_angle)
    opposite_term = opposite_weight / compute_length(opposite_end)
    inverse_range = own_weight / compute_length(point) - opposite_term
    length = opposite_term / max(inverse_range, opposite_term / MAX_EXTRAPOLATION + EPSILON)
    return scale(subtract(point, opposite_end), length)


@kernel
def _compute_line_weights(angle: float, opposite_angle: float) -> tuple[float, float]:
    """Return a and b such that a line has the inverse range `a * own - b * opposite` at `angle`."""
    inverse_sine = 1 / _approximate_sine(opposite_angle)
    return _approximate_sine(angle + opposite_angle) * inverse_sine, _approximate_sine(angle) * inverse_sine


@kernel
def _approximate_sine(angle: float) -> float:
    """Taylor polynomial: within 2e-6 up to 30 degrees, and several times faster than `sin`."""
    return angle * (1 - angle**2 / 6 * (1 - angle**2 / 20))
