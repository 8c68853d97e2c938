"""Software rasterization of points and triangles. page.js shades in the same way."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vectors import normalize_vectors

# Eye-dome lighting compares each pixel's depth with samples on two rings.
SHADING_RADII = (0.75, 2.5)  # in point diameters
SHADING_ANGLES = np.arange(8) * np.pi / 4
LIGHT_ANGLE = 0.75 * np.pi  # from the upper left
LIGHT_DIRECTION = np.array([-0.36, -0.8, 0.48])  # for triangles: right, into and up the screen
AMBIENT_BRIGHTNESS = 0.35


def rasterize_points(view_points: Array, colors: Array, shape: tuple[int, int], diameter: float) -> Array:
    """Render points as shaded disks, and return a (rows, columns, 3) uint8 image.

    Args:
        view_points: (N, 3) coordinates right, into and up the screen, in pixels from the image center.
        colors: (N, 3) uint8.
        shape: Rows and columns of the image.
        diameter: Of each disk, in pixels.
    """
    border = int(SHADING_RADII[-1] * diameter) + 4  # disks centered just outside the image overlap it
    padded_shape = shape[0] + 4 * border, shape[1] + 4 * border
    pixel_coordinates = np.floor(view_points[:, [2, 0]] * [-1, 1] + np.divide(padded_shape, 2)).astype(
        np.int64
    )
    inside_mask = (pixel_coordinates >= border) & (pixel_coordinates < np.subtract(padded_shape, border))
    inside_indices = np.flatnonzero(inside_mask.all(axis=1))
    depth_order = inside_indices[np.argsort(view_points[inside_indices, 1])]

    ranks = _splat_disks(pixel_coordinates[depth_order] @ [padded_shape[1], 1], padded_shape, diameter / 2)
    depths = np.append(view_points[depth_order, 1], np.inf).astype(np.float32)[ranks]
    visible_mask = np.zeros(padded_shape, bool)
    visible_mask[2 * border : -2 * border, 2 * border : -2 * border] = True
    covered_indices = np.flatnonzero(visible_mask.ravel() & (ranks < len(depth_order)))

    brightness = _compute_eye_dome_lighting(depths, covered_indices, padded_shape[1], diameter)
    pixels = np.full((len(ranks), 3), 255, np.uint8)
    pixels[covered_indices] = colors[depth_order[ranks[covered_indices]]] * brightness[:, None]
    return pixels[visible_mask.ravel()].reshape(*shape, 3)


def rasterize_triangles(view_points: Array, faces: Array, colors: Array, shape: tuple[int, int]) -> Array:
    """Render the (F, 3) `faces` with two-sided flat shading. The rest is as for `rasterize_points`."""
    first, second, third = view_points[faces.T].astype(float)
    cosines = np.abs(normalize_vectors(np.cross(second - first, third - first)) @ LIGHT_DIRECTION)
    vertices = view_points[:, [0, 2, 1]] * [1.0, -1.0, 1.0] + [shape[1] / 2, shape[0] / 2, 0]
    pixels = np.full((*shape, 3), 255, np.uint8)
    _fill_triangles(vertices, faces, colors, AMBIENT_BRIGHTNESS + (1 - AMBIENT_BRIGHTNESS) * cosines, pixels)
    return pixels


@kernel
def _fill_triangles(vertices: Array, faces: Array, colors: Array, brightness: Array, pixels: Array) -> None:
    """Draw into `pixels` with a depth buffer. `vertices` are (V, 3) columns, rows and depths."""
    depths = np.full(pixels.shape[:2], 1e30)
    for face in range(len(faces)):
        a, b, c = faces[face]
        (ax, ay, az), (bx, by, bz), (cx, cy, cz) = vertices[a], vertices[b], vertices[c]
        double_area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if double_area == 0:
            continue
        for row in range(max(int(min(ay, by, cy)), 0), min(int(max(ay, by, cy)) + 1, pixels.shape[0])):
            for column in range(max(int(min(ax, bx, cx)), 0), min(int(max(ax, bx, cx)) + 1, pixels.shape[1])):
                x, y = column + 0.5 - ax, row + 0.5 - ay
                v = (x * (cy - ay) - y * (cx - ax)) / double_area  # barycentric coordinates
                w = (y * (bx - ax) - x * (by - ay)) / double_area
                u = 1 - v - w
                depth = u * az + v * bz + w * cz
                if min(u, v, w) >= -1e-9 and depth < depths[row, column]:
                    depths[row, column] = depth
                    for channel in range(3):
                        value = u * colors[a, channel] + v * colors[b, channel] + w * colors[c, channel]
                        pixels[row, column, channel] = value * brightness[face]


def _splat_disks(pixel_indices: Array, shape: tuple[int, int], radius: float) -> Array:
    """Return, for each pixel, the first of the disks at (N,) flat `pixel_indices` that covers it, or N."""
    ranks = np.full(shape[0] * shape[1], len(pixel_indices), np.int32)
    np.minimum.at(ranks, pixel_indices, np.arange(len(pixel_indices), dtype=np.int32))
    center_indices = np.flatnonzero(ranks < len(pixel_indices))
    center_ranks = ranks[center_indices]
    steps = np.arange(-int(radius), int(radius) + 1)
    for offset in (steps[:, None] * shape[1] + steps)[np.hypot(steps[:, None], steps) <= radius]:
        covered_indices = center_indices + offset
        ranks[covered_indices] = np.minimum(ranks[covered_indices], center_ranks)
    return ranks


def _compute_eye_dome_lighting(
    depths: Array, pixel_indices: Array, row_stride: int, diameter: float
) -> Array:
    """Return a brightness in (0, 1] for each pixel, lower the farther it lies behind its surroundings."""
    center_depths, occlusion = depths[pixel_indices], np.zeros(len(pixel_indices), np.float32)
    for relative_radius in SHADING_RADII:
        radius = max(relative_radius * diameter, 1.0)
        for angle in SHADING_ANGLES:
            offset = round(radius * np.cos(angle)) - round(radius * np.sin(angle)) * row_stride
            slope = np.maximum(center_depths - depths[pixel_indices + offset], 0) / radius
            occlusion += (1 + 0.7 * np.cos(angle - LIGHT_ANGLE)) * slope / (slope + 1.5)
    return np.exp(-1.8 * occlusion / (len(SHADING_RADII) * len(SHADING_ANGLES)))
