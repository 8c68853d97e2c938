"""Removal of the terraces that an RGB-D camera's depth quantization leaves on smooth surfaces.

A terrace can be several spacings high and dozens wide, so within a point's neighborhood it looks like a real
step. What identifies it is that all depths of the frame take a few discrete levels.
"""

import numpy as np

from pointup.cloud import Array
from pointup.ops.graph import NEIGHBOR_COUNT, average_over_neighbors
from pointup.ops.kdtree import build_kdtree

MAX_VIEW_TANGENT = 2.0  # of the angle between a ray and the optical axis
MIN_LEVEL_COUNT, MIN_POINTS_PER_LEVEL = 4, 10
MAX_RELATIVE_STEP = 0.04  # of the depth; a larger gap between levels separates surfaces
MAX_NEIGHBOR_STEPS = 2.5  # a neighbor with a larger difference in depth is on another surface
# The minimum step height in pixel spacings, and the smoothing iterations that are added from that height on.
# The network smooths lower steps.
SMOOTHING_SCHEDULE = ((0.8, 4), (2.0, 8), (3.0, 20))


def smooth_depth_steps(points: Array, threads: int) -> Array:
    """Move each of the distinct (N, 3) `points` along its ray, by at most one quantization step.

    `points` is returned unchanged unless it is a frame with quantized depths, in its camera's coordinates.
    """
    depths = points[:, 2]
    if not (np.hypot(points[:, 0], points[:, 1]) < MAX_VIEW_TANGENT * depths).all():
        return points
    levels, level_indices = np.unique(depths, return_inverse=True)
    if not MIN_LEVEL_COUNT <= len(levels) <= len(points) / MIN_POINTS_PER_LEVEL:
        return points
    gaps = np.diff(levels)
    steps = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])[level_indices]
    steps[steps > MAX_RELATIVE_STEP * depths] = 0

    pixels = points[:, :2] / depths[:, None]
    distances, neighbors = build_kdtree(pixels).query(pixels, range(2, NEIGHBOR_COUNT + 2), workers=threads)
    pixel_spacing = np.median(distances[:, 1])
    connected_mask = np.abs(depths[neighbors] - depths[:, None]) < MAX_NEIGHBOR_STEPS * steps[:, None]
    neighbors = np.where(connected_mask, neighbors, np.arange(len(points))[:, None]).astype(np.int32)
    if not pixel_spacing > 0:
        return points

    # Inverse depth is linear in the pixel coordinates on a plane, so a local linear regression keeps planes.
    (u, v), w = pixels.T / pixel_spacing, 1 / depths
    moments, smoothed_depths = [u, v, w, u * u, u * v, v * v, u * w, v * w], depths
    for min_height, iteration_count in SMOOTHING_SCHEDULE:
        if not (mask := steps > min_height * pixel_spacing * depths).any():
            break
        moments = [average_over_neighbors(values, neighbors, iteration_count) for values in moments]
        smoothed_depths = np.where(mask, 1 / _evaluate_regression(moments, u, v), smoothed_depths)
    # Noise precedes the quantization, so the true depth can be more than half a step away.
    return points * (smoothed_depths.clip(depths - steps, depths + steps) / depths)[:, None]


def _evaluate_regression(moments: list[Array], u: Array, v: Array) -> Array:
    """Evaluate at (N,) `u` and `v` the planes w(u, v) that have the given local means of products."""
    mean_u, mean_v, mean_w, uu, uv, vv, uw, vw = moments
    ridge = 0.01  # keeps the slope finite where the neighbors are collinear
    uu, uv, vv = uu - mean_u**2 + ridge, uv - mean_u * mean_v, vv - mean_v**2 + ridge
    uw, vw = uw - mean_u * mean_w, vw - mean_v * mean_w
    return mean_w + ((vv * uw - uv * vw) * (u - mean_u) + (uu * vw - uv * uw) * (v - mean_v)) / (
        uu * vv - uv**2
    )
