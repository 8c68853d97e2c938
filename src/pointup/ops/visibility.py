"""Visibility of oriented points from outside the cloud, by rendering them as disks into depth buffers."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vectors import GOLDEN_RATIO_CONJUGATE

VIEW_AXIS_COUNT = 16  # each is viewed from both ends
MAX_IMAGE_SIZE = 1024  # pixels
MIN_RADIUS_PIXELS, MEDIAN_RADIUS_PIXELS, MAX_RADIUS_PIXELS = 1.0, 2.0, 16.0
MIN_VIEW_COSINE = 0.3  # at more grazing angles, the depth of a disk is unreliable


def estimate_side_visibility(points: Array, normals: Array, radii: Array, tolerances: Array) -> Array:
    """Estimate how exposed each side of each point is to distant viewers.

    Args:
        points: (N, 3) disk centers.
        normals: (N, 3) unoriented unit normals.
        radii: (N,) disk radii, large enough for the disks to cover the surface.
        tolerances: (N,) depth behind another disk at which a point is still visible, in radii.

    Returns:
        (N, 2) cosine-weighted fractions of the views that see the side of the normal, and the opposite side.
    """
    points = points - points.min(0)
    diagonal = np.linalg.norm(points.max(0))
    pixel_size = max(np.median(radii) / MEDIAN_RADIUS_PIXELS, diagonal / MAX_IMAGE_SIZE)
    radii = np.clip(radii / pixel_size, MIN_RADIUS_PIXELS, MAX_RADIUS_PIXELS)
    visibility = np.zeros((len(points), 2))
    for rotation in _compute_view_rotations():
        view_points = points @ (rotation / pixel_size)
        view_points -= view_points.min(0)
        view_normals = normals @ rotation
        disk_indices, heights = _render_disks(view_points, view_normals, radii)
        _add_visibility(view_points, view_normals, radii, tolerances, disk_indices, heights, visibility)
    return visibility / (VIEW_AXIS_COUNT / 2)


def _compute_view_rotations() -> Array:
    """Return (V, 3, 3) frames whose last columns form a Fibonacci lattice on a hemisphere."""
    indices = np.arange(VIEW_AXIS_COUNT)
    heights, angles = (indices + 0.5) / VIEW_AXIS_COUNT, 2 * np.pi * GOLDEN_RATIO_CONJUGATE * indices
    radii = np.sqrt(1 - heights**2)
    axes = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    return np.ascontiguousarray(np.linalg.qr(axes[..., None], mode="complete").Q[..., ::-1])


@kernel
def _render_disks(points: Array, normals: Array, radii: Array) -> tuple[Array, Array]:
    """Return the (W, H, 2) index of the top disk and its height, as seen from +z and from -z."""
    width, height = int(points[:, 0].max()) + 1, int(points[:, 1].max()) + 1
    disk_indices = np.full((width, height, 2), -1, np.int32)
    heights = np.full((width, height, 2), -1e30, np.float32)
    for i in range(len(points)):
        x, y, z, radius = points[i, 0], points[i, 1], points[i, 2], radii[i]
        normal_z = np.copysign(max(abs(normals[i, 2]), 1e-3), normals[i, 2])
        for column in range(max(int(x - radius), 0), min(int(x + radius) + 1, width)):
            for row in range(max(int(y - radius), 0), min(int(y + radius) + 1, height)):
                dx, dy = column + 0.5 - x, row + 0.5 - y
                dz = -(dx * normals[i, 0] + dy * normals[i, 1]) / normal_z
                if dx * dx + dy * dy + dz * dz > radius * radius:
                    continue
                for end in range(2):
                    disk_height = (1 - 2 * end) * (z + dz)
                    if disk_height > heights[column, row, end]:
                        heights[column, row, end], disk_indices[column, row, end] = disk_height, i
    return disk_indices, heights


@kernel
def _add_visibility(
    points: Array,
    normals: Array,
    radii: Array,
    tolerances: Array,
    disk_indices: Array,
    heights: Array,
    visibility: Array,
) -> None:
    for i in range(len(points)):
        if abs(normals[i, 2]) < MIN_VIEW_COSINE:
            continue
        column, row, tolerance = int(points[i, 0]), int(points[i, 1]), tolerances[i] * radii[i]
        for end in range(2):
            j, direction = disk_indices[column, row, end], 1 - 2 * end
            if j >= 0:
                # Testing against the top disk's plane resolves walls that are far thinner than a pixel.
                plane_distance = 0.0
                for axis in range(3):
                    plane_distance += (points[j, axis] - points[i, axis]) * normals[j, axis]
                is_behind_plane = plane_distance * np.sign(normals[j, 2]) * direction > tolerance
                depth = heights[column, row, end] - direction * points[i, 2]
                if is_behind_plane or depth > 2 * radii[j] + 4 * tolerance:
                    continue
            visibility[i, int(normals[i, 2] * direction < 0)] += abs(normals[i, 2])
