"""From points to a sweep: one surface cell per point.

A spinning LiDAR samples densely along rings and sparsely across them, so a point's nearest neighbors in
space are collinear. Neighbors are chosen by direction from the sensor instead. See docs/sweeps.md.
"""

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.ops.dispatch import compute_quantile
from pointup.ops.vectors import compute_lengths
from pointup.upsampling.sweep.cells import Sweep, build_cells
from pointup.upsampling.sweep.range_image import build_range_image
from pointup.upsampling.sweep.spin import (
    NotASweepError,
    estimate_spin_geometry,
    sample_indices,
    screen_points,
)

RING_ATTRIBUTES = ("ring", "laser_id", "laser_number", "channel")
MAX_RING_LABEL = 1 << 12
MIN_RANGE_FRACTION = 0.04  # of the upper quartile of the ranges; a nearer point is a missing return
MIN_CONNECTED_FRACTION = 0.1  # of the points, to a point of another ring


def get_ring_labels(cloud: PointCloud) -> Array | None:
    """Return the (N,) ring of each point, from the grid or a ring attribute, or None if there is neither."""
    if cloud.grid is not None:
        (height, width), indices = cloud.grid
        return indices // width if height <= width else indices % width
    for name, values in cloud.attributes.items():
        is_numeric = values.ndim == 1 and values.dtype.kind in "uif"
        if (
            name.lower() in RING_ATTRIBUTES
            and is_numeric
            and ((values >= 0) & (values < MAX_RING_LABEL)).all()
        ):
            return values.astype(int)
    return None


def find_sweep(
    points: Array, sensor: Array | None = None, ring_labels: Array | None = None, required: bool = False
) -> Sweep | None:
    """Build the cells of (N, 3) distinct `points`, or return None if they are not a sweep.

    Args:
        sensor: (3,) position of the sensor, by default the origin.
        ring_labels: (N,) from `get_ring_labels`.
        required: accept any points that form rings, and raise InputError instead of returning None.
    """
    sensor = np.zeros(3) if sensor is None else np.asarray(sensor, dtype=np.float64)
    try:
        return _build_sweep(np.ascontiguousarray(points), sensor, ring_labels, required)
    except NotASweepError:
        if required:
            raise
        return None


def _build_sweep(points: Array, sensor: Array, ring_labels: Array | None, required: bool) -> Sweep:
    if not required:
        screen_points(points, sensor, ring_labels is not None)
    sensor_points = points - sensor if sensor.any() else points
    ranges = compute_lengths(sensor_points)
    indices = np.flatnonzero(
        ranges > MIN_RANGE_FRACTION * compute_quantile(ranges[sample_indices(len(ranges), 512)], 0.75)
    )
    sensor_points = sensor_points.take(indices, axis=0)
    ring_labels = None if ring_labels is None else ring_labels[indices]

    spin = estimate_spin_geometry(sensor_points, ring_labels, required)
    image = build_range_image(sensor_points, spin, ring_labels if spin.has_ring_labels else None)
    cells = build_cells(sensor_points.take(image.order, axis=0), image, spin.min_azimuth_step)
    down, up = cells.across_neighbors.T
    connected_fraction = np.mean(down != up)
    if connected_fraction < (1 / len(points) if required else MIN_CONNECTED_FRACTION):
        raise NotASweepError("no surface connects two of its rings")
    return Sweep(points, sensor, spin.axis, cells, indices[image.order])
