"""The expected distance from a sweep's generated points to the true surface.

It grows linearly from a cell's center to its borders. The factors are fitted to simulated
streets, so that the mean prediction is near the mean distance for each kind of border.
"""

import numpy as np

from pointup.cloud import Array
from pointup.ops.vectors import compute_lengths, dot
from pointup.upsampling.sweep.cells import Sweep

ROUGHNESS_ITERATIONS = 6  # of averaging along the ring
LOCAL_ROUGHNESS_FACTOR = 0.52
MEDIAN_ROUGHNESS_FACTOR = 0.39
CURVATURE_FACTOR = 0.255
# Error per unit length of an extent, where there is no curvature to measure.
INTERPOLATED_ERROR_RATE = 0.003  # toward a connected neighbor or a crease
EXTRAPOLATED_ERROR_RATE = 0.04  # toward a discontinuity
FACING_ERROR_RATE = 0.43  # the same for a cell whose slope is unknown


def estimate_cell_errors(sweep: Sweep) -> Array:
    """Return (C, 3) errors: the increase toward the DOWN and UP borders, and the value at the center."""
    cells = sweep.cells
    smoothing_offsets = sweep.points[sweep.point_indices] - sweep.sensor - cells.centers
    roughness = np.abs(dot(smoothing_offsets, cells.normals))
    for _ in range(ROUGHNESS_ITERATIONS):
        roughness = (roughness + roughness[cells.along_neighbors].sum(axis=1)) / 3
    center_errors = LOCAL_ROUGHNESS_FACTOR * roughness + MEDIAN_ROUGHNESS_FACTOR * np.median(roughness)

    indices, extents = np.arange(len(roughness))[:, None], cells.extents.reshape(-1, 2, 3)
    connected_mask = cells.across_neighbors != indices
    # How far the borders leave the tangent plane. An edge that is straight at either end is straight.
    deviations = np.abs(dot(extents, cells.normals[:, None])).sum(axis=1)
    deviations[~connected_mask.all(axis=1)] = np.inf
    deviations = np.minimum(deviations[:, None], deviations[cells.across_neighbors])
    rates = np.select(
        [connected_mask | (cells.crease_neighbors != indices), connected_mask[:, ::-1]],
        [INTERPOLATED_ERROR_RATE, EXTRAPOLATED_ERROR_RATE],
        FACING_ERROR_RATE,
    )
    border_errors = np.where(
        connected_mask & np.isfinite(deviations),
        CURVATURE_FACTOR * deviations,
        rates * compute_lengths(extents),
    )
    return np.column_stack([border_errors, center_errors])


def interpolate_errors(cell_errors: Array, cell_indices: Array, sides: Array, fractions: Array) -> Array:
    """Return (M,) float32 errors at `fractions` of the way from the centers to the borders on `sides`."""
    return (cell_errors[cell_indices, 2] + fractions * cell_errors[cell_indices, sides]).astype(np.float32)
