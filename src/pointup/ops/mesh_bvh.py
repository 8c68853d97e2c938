"""Closest-point and ray queries on a mesh, with a bounding volume hierarchy (BVH)."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.kdtree import FlatKDTree, build_flat_kdtree
from pointup.ops.mesh import Mesh
from pointup.ops.vector_kernels import Vector, cross, dot, get_row, subtract

MAX_LEAF_FACES = 4
NO_HIT = 1e150  # replaces infinity, which kernels assume to be absent


class MeshBVH(NamedTuple):
    triangles: Array  # (F, 3, 3) vertices, sorted by leaf
    tree: FlatKDTree  # over the centroids, with boxes enlarged to contain the triangles


def compute_point_mesh_distance(points: Array, mesh: Mesh) -> tuple[Array, Array]:
    """Compute the (N,) distances from (N, 3) `points` to `mesh`, and the (N,) closest face indices."""
    squared_distances, face_indices = _traverse(_build_bvh(mesh), np.ascontiguousarray(points, float), None)
    return np.sqrt(squared_distances), face_indices


def cast_rays(origin: Array, directions: Array, mesh: Mesh) -> tuple[Array, Array]:
    """Intersect `mesh` with rays from the (3,) `origin` along (N, 3) unit `directions`.

    Returns:
        The (N,) ranges of the first hits, infinite for a miss, and the (N,) face indices.
    """
    origins = np.tile(origin.astype(float), (len(directions), 1))
    ranges, face_indices = _traverse(_build_bvh(mesh), origins, directions)
    return np.where(ranges < NO_HIT, ranges, np.inf), face_indices


def _build_bvh(mesh: Mesh) -> MeshBVH:
    triangles = mesh.vertices[mesh.faces].astype(float)
    tree = build_flat_kdtree(triangles.mean(axis=1), size=MAX_LEAF_FACES)
    triangles = triangles[tree.order]
    for corner, ufunc in enumerate((np.minimum, np.maximum)):
        bounds = np.pad(ufunc.reduce(triangles, axis=1), ((0, 1), (0, 0)))  # so that index F is valid
        tree.boxes[:, corner] = ufunc.reduceat(bounds, tree.ranges.ravel())[::2]
    return MeshBVH(triangles, tree)


@kernel
def _traverse(bvh: MeshBVH, origins: Array, directions: Array | None) -> tuple[Array, Array]:
    """Return each origin's minimum squared distance, or range along its direction, and the face index."""
    triangles, (_, order, ranges, children, boxes) = bvh
    minima, face_indices = np.full(len(origins), NO_HIT), np.zeros(len(origins), np.int32)
    stack, bounds = np.empty(len(children), np.int32), np.empty(len(children))
    for i in range(len(origins)):
        origin = get_row(origins, i)
        direction = (0.0, 0.0, 0.0) if directions is None else get_row(directions, i)
        stack[0], bounds[0], depth = 0, 0.0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if bounds[depth] >= minima[i]:
                continue
            if children[node]:
                for side in range(2):
                    child = children[node] + side
                    lower, upper = _get_corner(boxes, child, 0, origin), _get_corner(boxes, child, 1, origin)
                    stack[depth + side] = child
                    if directions is None:
                        bounds[depth + side] = _compute_box_squared_distance(lower, upper)
                    else:
                        bounds[depth + side] = _intersect_box(direction, lower, upper)
                if bounds[depth] < bounds[depth + 1]:  # visit the nearer child first
                    stack[depth], stack[depth + 1] = stack[depth + 1], stack[depth]
                    bounds[depth], bounds[depth + 1] = bounds[depth + 1], bounds[depth]
                depth += 2
                continue
            for face in range(ranges[node, 0], ranges[node, 1]):
                a, b = _get_corner(triangles, face, 0, origin), _get_corner(triangles, face, 1, origin)
                c = _get_corner(triangles, face, 2, origin)
                if directions is None:
                    value = _compute_triangle_squared_distance(a, b, c)
                else:
                    value = _intersect_triangle(direction, a, b, c)
                if value < minima[i]:
                    minima[i], face_indices[i] = value, order[face]
    return minima, face_indices


# The kernels below take coordinates relative to the query's origin.


@kernel
def _compute_box_squared_distance(lower: Vector, upper: Vector) -> float:
    squared_distance = 0.0
    for axis in range(3):
        squared_distance += max(lower[axis], -upper[axis], 0.0) ** 2
    return squared_distance


@kernel
def _compute_triangle_squared_distance(a: Vector, b: Vector, c: Vector) -> float:
    """Measure to the plane if the origin projects inside the triangle, and otherwise to the nearest edge."""
    normal = cross(subtract(b, a), subtract(c, a))
    if (
        min(
            _compute_determinant(normal, a, b),
            _compute_determinant(normal, b, c),
            _compute_determinant(normal, c, a),
        )
        > 0
    ):
        return dot(normal, a) ** 2 / dot(normal, normal)
    return min(
        _compute_edge_squared_distance(a, b),
        _compute_edge_squared_distance(b, c),
        _compute_edge_squared_distance(c, a),
    )


@kernel
def _compute_edge_squared_distance(a: Vector, b: Vector) -> float:
    edge = subtract(b, a)
    t = min(max(-dot(a, edge) / (dot(edge, edge) + 1e-150), 0.0), 1.0)
    nearest = (a[0] + t * edge[0], a[1] + t * edge[1], a[2] + t * edge[2])
    return dot(nearest, nearest)


@kernel
def _intersect_box(direction: Vector, lower: Vector, upper: Vector) -> float:
    """Return the range at which the ray enters the box, or NO_HIT."""
    entry_range, exit_range = 0.0, NO_HIT
    for axis in range(3):
        component = direction[axis] if direction[axis] else 1e-100
        lower_range, upper_range = lower[axis] / component, upper[axis] / component
        entry_range = max(entry_range, min(lower_range, upper_range))
        exit_range = min(exit_range, max(lower_range, upper_range))
    return entry_range if entry_range <= exit_range else NO_HIT


@kernel
def _intersect_triangle(direction: Vector, a: Vector, b: Vector, c: Vector) -> float:
    """Return the range of the hit, or NO_HIT. A ray hits if it passes all three edges on the same side."""
    sides = (
        _compute_determinant(direction, a, b),
        _compute_determinant(direction, b, c),
        _compute_determinant(direction, c, a),
    )
    if min(sides) < 0 < max(sides) or sum(sides) == 0:
        return NO_HIT
    hit_range = _compute_determinant(a, b, c) / sum(sides)
    return hit_range if hit_range > 0 else NO_HIT


@kernel
def _get_corner(shapes: Array, i: int, corner: int, origin: Vector) -> Vector:
    return subtract((shapes[i, corner, 0], shapes[i, corner, 1], shapes[i, corner, 2]), origin)


@kernel
def _compute_determinant(a: Vector, b: Vector, c: Vector) -> float:
    return dot(a, cross(b, c))
