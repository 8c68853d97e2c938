"""Boundary constraints: generated points stay inside the local convex hull of an open sheet."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import dispatch_on_type, find_indices, get_namespace, take_rows
from pointup.ops.graph import LocalFrameGraph, compute_offsets
from pointup.ops.jit import kernel
from pointup.ops.kdtree import FlatKDTree
from pointup.ops.neighbors import query_search_tree
from pointup.ops.simd import LANE_COUNT, allocate_buffer, get_bits_below, load, store, subroutine
from pointup.ops.vectors import compute_lengths

HULL_NEIGHBOR_COUNT = 28  # input points whose convex hull must contain a generated point
HULL_PROJECTION_ITERATIONS = 12
MAX_INWARD_FRACTION = 0.3  # of the way from the hull to its centroid

ALL_LANES = (1 << LANE_COUNT) - 1

# As fractions of the local scale.
MAX_SHEET_THICKNESS = 0.03  # a thicker neighborhood may be a tip or a fold, which extends past its points
MAX_LINE_WIDTH = 0.15  # every point of a line, such as a cable, is a boundary point
MAX_SHEET_OFFSET = 0.3  # along the normal, between points of one sheet
MIN_CENTROID_OFFSET = 0.15  # from a boundary point to the centroid of its neighbors


def detect_boundary_points(centroids: Array, variances: Array) -> tuple[Array, Array]:
    """Return the (N,) masks of the points whose neighbors are coplanar and off-center, and collinear.

    The (N, 3) arguments are the moments of each point's local offsets.
    """
    line_mask, sheet_mask = variances[:, 1] < MAX_LINE_WIDTH**2, variances[:, 2] < MAX_SHEET_THICKNESS**2
    return sheet_mask & ~line_mask & (compute_lengths(centroids) > MIN_CENTROID_OFFSET), line_mask


def clamp_to_local_hull(
    query_points: Array,
    nearest_indices: Array,
    tree: FlatKDTree,
    graph: LocalFrameGraph,
    boundary_mask: Array,
) -> Array:
    """Move `query_points` in place into the hull of the nearby input points. Return the indices that moved.

    Args:
        query_points: (M, 3).
        nearest_indices: (M,) their nearest input points.
        tree: over the N input points.
        graph: of the input points. Hulls are 2D, in the tangent plane of the nearest one.
        boundary_mask: (N,). Only query points whose nearest input point is selected can move.
    """
    # Known neighbors enclose most points. For the rest, a wider search tells a gap from a boundary.
    indices = find_indices(detect_exposed_points(query_points, nearest_indices, graph, boundary_mask))
    if not len(indices):
        return indices
    points, nearest_indices = take_rows(query_points, indices), nearest_indices[indices]
    # Consecutive points with the same nearest input point share one search.
    first_mask = nearest_indices != get_namespace(indices).roll(nearest_indices, 1)
    first_mask[0] = True
    hull_indices = query_search_tree(points[first_mask], tree, min(HULL_NEIGHBOR_COUNT, len(graph.points)))
    hull_indices = take_rows(hull_indices, first_mask.cumsum(0) - 1)
    moved_mask = move_into_hulls(points, nearest_indices, hull_indices, graph)
    query_points[indices] = points
    return indices[moved_mask]


def clamp_to_neighbor_hull(query_points: Array, center_indices: Array, graph: LocalFrameGraph) -> Array:
    """Move the (M, 3) `query_points` into the 3D convex hulls of the (M,) centers and their neighbors."""
    centers = graph.points[center_indices]
    vertices = compute_offsets(graph.points, graph.neighbors[center_indices], centers)
    return centers + project_into_hulls(query_points - centers, vertices)


@dispatch_on_type
@kernel
def project_into_hulls(query_points: Array, vertices: Array) -> Array:
    """Project (M, 3) `query_points` in place into the hulls of the origin and their (M, K, 3) `vertices`.

    Each step of Gilbert's algorithm stays inside the hull. A point moves only if a separating plane is found.
    """
    for i in range(len(query_points)):
        qx, qy, qz = query_points[i, 0], query_points[i, 1], query_points[i, 2]
        x, y, z, is_outside = 0.0, 0.0, 0.0, False
        for _ in range(HULL_PROJECTION_ITERATIONS):
            dx, dy, dz = qx - x, qy - y, qz - z
            sx, sy, sz, support = 0.0, 0.0, 0.0, 0.0
            for k in range(vertices.shape[1]):
                vx, vy, vz = vertices[i, k, 0], vertices[i, k, 1], vertices[i, k, 2]
                projection = dx * vx + dy * vy + dz * vz
                if projection > support:
                    sx, sy, sz, support = vx, vy, vz, projection
            is_outside |= dx * qx + dy * qy + dz * qz > support
            ex, ey, ez = sx - x, sy - y, sz - z
            step = min(max((dx * ex + dy * ey + dz * ez) / (ex * ex + ey * ey + ez * ez + 1e-30), 0.0), 1.0)
            x, y, z = x + step * ex, y + step * ey, z + step * ez
        if is_outside:  # moving on toward the origin separates points that project onto the same vertex
            excess = np.sqrt(((qx - x) ** 2 + (qy - y) ** 2 + (qz - z) ** 2) / (qx * qx + qy * qy + qz * qz))
            factor = 1 - MAX_INWARD_FRACTION * excess
            query_points[i, 0], query_points[i, 1], query_points[i, 2] = factor * x, factor * y, factor * z
    return query_points


@dispatch_on_type
@kernel
def detect_exposed_points(
    query_points: Array, nearest_indices: Array, graph: LocalFrameGraph, boundary_mask: Array
) -> Array:
    """Mark the query points of `boundary_mask` that are outside the hull of their nearest point's neighbors.

    Each lane holds a neighbor, which requires LANE_COUNT <= NEIGHBOR_COUNT.
    """
    points, _, local_scale, frames, offsets, _ = graph
    exposed_mask, coordinates = np.zeros(len(query_points), np.bool_), allocate_buffer(4)
    loaded = np.uint32(len(points))  # the point whose neighbors are in `coordinates`
    for i in range(len(query_points)):
        j = np.uint32(nearest_indices[i])
        if not boundary_mask[j]:
            continue
        if j != loaded:
            for k in range(LANE_COUNT):
                coordinates[0, k], coordinates[1, k] = offsets[j, k, 0], offsets[j, k, 1]
            loaded = j
        x = y = 0.0
        for axis in range(3):
            offset = (query_points[i, axis] - points[j, axis]) / local_scale[j]
            x, y = x + offset * frames[j, 0, axis], y + offset * frames[j, 1, axis]
        u, v = load(coordinates, 0) - x, load(coordinates, 1) - y
        # Most points are enclosed with no three adjacent octants empty. Those are the intersection of two
        # consecutive half-planes, of eight that are 45 degrees apart.
        a, b, c, d = (
            get_bits_below(u, 0),
            get_bits_below(u + v, 0),
            get_bits_below(v, 0),
            get_bits_below(v - u, 0),
        )
        e, f, g, h = a ^ ALL_LANES, b ^ ALL_LANES, c ^ ALL_LANES, d ^ ALL_LANES
        if not min(a & b, b & c, c & d, d & e, e & f, f & g, g & h, h & a):
            store(coordinates, 2, (u, v))
            exposed_mask[i] = not _is_origin_in_hull(coordinates[2], coordinates[3])
    return exposed_mask


@dispatch_on_type
@kernel
def move_into_hulls(
    query_points: Array, nearest_indices: Array, hull_indices: Array, graph: LocalFrameGraph
) -> Array:
    """Move (M, 3) `query_points` in place into the hulls of their (M, H) `hull_indices`; mark those moved.

    A hull omits the points that lie off the sheet of the (M,) `nearest_indices`.
    """
    points, _, local_scale, frames, _, _ = graph
    hull_size, moved_mask = hull_indices.shape[1], np.zeros(len(query_points), np.bool_)
    u, v = np.empty(hull_size), np.empty(hull_size)  # tangent plane coordinates, relative to the query point
    vertices = np.empty(hull_size, np.uint32)
    for i, nearest in enumerate(nearest_indices):
        for k in range(hull_size):
            height = 0.0
            for axis in range(3):
                height += (points[hull_indices[i, k], axis] - points[nearest, axis]) * frames[
                    nearest, 2, axis
                ]
            is_on_sheet = abs(height) < MAX_SHEET_OFFSET * local_scale[nearest]
            vertices[k], u[k], v[k] = hull_indices[i, k] if is_on_sheet else nearest, 0.0, 0.0
            for axis in range(3):
                u[k] += (points[vertices[k], axis] - query_points[i, axis]) * frames[nearest, 0, axis]
                v[k] += (points[vertices[k], axis] - query_points[i, axis]) * frames[nearest, 1, axis]
        if _is_origin_in_hull(u, v):
            continue
        start, end, t, distance = _find_nearest_segment(u, v)
        # Moving on toward the centroid separates points that project onto the same corner.
        inward_fraction = min(distance / (2 * np.hypot(u.mean(), v.mean()) + 1e-30), MAX_INWARD_FRACTION)
        for axis in range(3):
            centroid = 0.0
            for k in range(hull_size):
                centroid += points[vertices[k], axis] / hull_size
            a, b = points[vertices[start], axis], points[vertices[end], axis]
            query_points[i, axis] = (1 - inward_fraction) * (a + t * (b - a)) + inward_fraction * centroid
        moved_mask[i] = True
    return moved_mask


@kernel
def _is_origin_in_hull(u: Array, v: Array) -> bool:
    """Check that each 2D point (`u`, `v`) has another one clockwise from it, as seen from the origin."""
    for a in range(len(u)):
        x, y, b = np.float64(u[a]), np.float64(v[a]), 0
        while b < len(u) and x * v[b] - y * u[b] >= -1e-9 * (x * x + y * y):
            b += 1
        if b == len(u):
            return False
    return True


@kernel
def _find_nearest_segment(u: Array, v: Array) -> tuple[int, int, float, float]:
    """Find the segment between two 2D points (`u`, `v`) that is nearest to the origin.

    Returns:
        The indices of its ends, the parameter from 0 to 1 of its nearest point, and that point's distance.
    """
    start, end, nearest_t, min_squared_distance = 0, 0, 0.0, u[0] ** 2 + v[0] ** 2
    for a in range(len(u)):
        for b in range(a):
            du, dv = u[b] - u[a], v[b] - v[a]
            t = min(max(-(u[a] * du + v[a] * dv) / (du * du + dv * dv + 1e-60), 0.0), 1.0)
            squared_distance = (u[a] + t * du) ** 2 + (v[a] + t * dv) ** 2
            if squared_distance < min_squared_distance:
                start, end, nearest_t, min_squared_distance = a, b, t, squared_distance
    return start, end, nearest_t, np.sqrt(min_squared_distance)


@dispatch_on_type
@kernel
def apply_steps(
    points: Array,
    steps: Array,
    max_lengths: Array,
    nearest_indices: Array,
    frames: Array,
    boundary_mask: Array,
) -> None:
    """Add to (M, 3) `points` in place those `steps` that are finite and within the (M,) `max_lengths`.

    A point whose nearest input point is in `boundary_mask` moves only along that point's normal.
    """
    for i in range(len(points)):
        x, y, z, nearest = steps[i, 0], steps[i, 1], steps[i, 2], np.uint32(nearest_indices[i])
        if not _is_within(x, y, z, max_lengths[i]):
            continue
        nx, ny, nz = frames[nearest, 2, 0], frames[nearest, 2, 1], frames[nearest, 2, 2]
        height, is_boundary = x * nx + y * ny + z * nz, boundary_mask[nearest]
        points[i, 0] += height * nx if is_boundary else x
        points[i, 1] += height * ny if is_boundary else y
        points[i, 2] += height * nz if is_boundary else z


@subroutine
def _is_within(x: float, y: float, z: float, radius: float) -> bool:
    """Return false for NaN too, which a kernel's own comparisons may assume away."""
    return x * x + y * y + z * z <= radius**2
