"""The procedural shape that the demo upsamples."""

import numpy as np

from pointup.cloud import Array, PointCloud

TUBE_RADIUS = 0.6


def make_colored_knot(point_count: int) -> PointCloud:
    """Sample random points on a tube around a trefoil knot, with colors that vary along the curve."""
    curve_angles, tube_angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, point_count, 1))
    following, centers, preceding = (_evaluate_trefoil(curve_angles + step) for step in (1e-3, 0, -1e-3))
    derivatives = np.stack([following - preceding, following + preceding - 2 * centers], axis=2)
    frames = np.linalg.qr(derivatives, mode="complete").Q  # columns: tangent, normal, binormal
    directions = np.cos(tube_angles) * frames[..., 1] + np.sin(tube_angles) * frames[..., 2]
    colors = 165 + 85 * np.cos(curve_angles + np.array([0, 2, 4]))
    return PointCloud(centers + TUBE_RADIUS * directions, {"color": colors.astype(np.uint8)})


def _evaluate_trefoil(t: Array) -> Array:
    return np.hstack([np.sin(t) + 2 * np.sin(2 * t), np.sin(3 * t), np.cos(t) - 2 * np.cos(2 * t)])
