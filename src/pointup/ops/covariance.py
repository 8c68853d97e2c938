"""Measures of a neighborhood's shape that need its covariance matrix, but no eigendecomposition."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel


@kernel
def compute_sphericities(points: Array, neighbors: Array, indices: Array) -> Array:
    """Compute (M,) values at `indices`: 0 where the (N, K) `neighbors` are coplanar, 0.7 in a volume."""
    sphericities, count = np.empty(len(indices)), neighbors.shape[1]
    for row, i in enumerate(indices):
        xx, yy, zz, xy, xz, yz = compute_covariance(points, i, neighbors[i], count, count + 1)
        determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        sphericities[row] = 27 * determinant / ((xx + yy + zz) ** 3 + 1e-300)
    return sphericities


@kernel
def compute_covariance(
    points: Array, center: int, indices: Array, count: int, divisor: int
) -> tuple[float, float, float, float, float, float]:
    """Compute xx, yy, zz, xy, xz, yz over `indices[:count]`. A `divisor` of count + 1 adds the center."""
    sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
    for k in range(count):
        x, y, z = subtract_points(points, np.uint32(indices[k]), np.uint32(center))
        sx, sy, sz, xx, yy, zz = sx + x, sy + y, sz + z, xx + x * x, yy + y * y, zz + z * z
        xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
    w = 1 / divisor
    sx, sy, sz = sx * w, sy * w, sz * w
    return (
        xx * w - sx * sx,
        yy * w - sy * sy,
        zz * w - sz * sz,
        xy * w - sx * sy,
        xz * w - sx * sz,
        yz * w - sy * sz,
    )


@kernel
def compute_variance_ratio(xx: float, yy: float, zz: float, xy: float, xz: float, yz: float) -> float:
    """Estimate the two smaller eigenvalues' sum over the largest: 0 for a line, 1 for a disk or a ball."""
    squared_norm = xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)
    root = np.sqrt(max(2 * squared_norm / ((xx + yy + zz) ** 2 + 1e-300) - 1, 0.0))  # exact in a plane
    return max((1 - root) / (1 + root), 0.0)


@kernel
def subtract_points(points: Array, j: int | np.uint32, i: int | np.uint32) -> tuple[float, float, float]:
    return points[j, 0] - points[i, 0], points[j, 1] - points[i, 1], points[j, 2] - points[i, 2]
