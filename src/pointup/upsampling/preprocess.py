"""Selection of the input points that describe a surface. The others stay in the output unchanged."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import Array, PointCloud
from pointup.crs import compute_axis_scale, validate_linear_units
from pointup.errors import InputError
from pointup.io.fields import NO_DATA_MAGNITUDE
from pointup.ops.dispatch import compute_quantile
from pointup.ops.kdtree import build_kdtree
from pointup.ops.planes import fit_planes
from pointup.ops.preprocess import find_unique_indices
from pointup.ops.vectors import compute_lengths
from pointup.upsampling.classes import get_numeric_field
from pointup.upsampling.config import MIN_POINT_COUNT, UpsampleConfig, validate_input_count

# Some sensors report a missing return as a small range instead of 0.
MIN_RANGE_GAP_FACTOR = 1.5  # from the largest such range to the smallest real one
MAX_SCATTER_RANGE_FRACTION = 0.15  # of the median real range, if the small ranges are random
MAX_SHELL_RANGE_FRACTION = 0.01  # if they form a surface, as a constant range does
MIN_SCENE_EXTENT_FRACTION = 0.3  # of its median range: a sensor sees its scene over a wide angle
MIN_SCATTER_THICKNESS = 0.3  # median ratio of the smallest to the largest principal deviation
SHAPE_SAMPLE_COUNT = 256


class PreprocessedCloud(NamedTuple):
    """The usable, distinct points of a cloud, with one linear unit on all axes."""

    indices: Array  # (N,) index of each point in the cloud
    axis_scale: Array  # (3,) factors that were applied to the coordinates
    points: Array  # (N, 3) scaled
    sensor: Array | None  # (3,) scaled


def preprocess_cloud(cloud: PointCloud, sensor: ArrayLike | None) -> PreprocessedCloud:
    """Drop no-data, withheld and duplicate points, and scale the axes. `sensor` overrides the cloud's."""
    indices = find_usable_unique_indices(cloud)
    validate_input_count(len(indices), "distinct")
    points, sensor = cloud.points.take(indices, axis=0), cloud.sensor if sensor is None else sensor
    validate_linear_units(cloud.crs, points)
    axis_scale = compute_axis_scale(cloud.crs, points)
    scaled_sensor = None if sensor is None else np.asarray(sensor) * axis_scale
    return PreprocessedCloud(indices, axis_scale, points * axis_scale, scaled_sensor)


def find_selected_mask(cloud: PointCloud, config: UpsampleConfig) -> Array:
    """Return the (N,) mask of the points within `config.classes` and `config.bounds`."""
    selected_mask = np.ones(len(cloud), bool)
    if config.classes is not None:
        if (classes := get_numeric_field(cloud, "classification")) is None:
            raise InputError(
                f"classes={config.classes} requires a numeric classification attribute,"
                f" but the attributes are {list(cloud.attributes)}"
            )
        selected_mask &= np.isin(classes, config.classes)
    if config.bounds is not None:
        xy = cloud.points[:, :2]
        selected_mask &= ((xy >= config.bounds[:2]) & (xy <= config.bounds[2:])).all(axis=1)
    return selected_mask


def find_usable_unique_indices(cloud: PointCloud) -> Array:
    """Return the ascending indices of the usable points of `cloud`, without duplicates."""
    indices = find_usable_indices(cloud)
    indices = indices[find_distinct_indices(cloud.points.take(indices, axis=0))]
    points = cloud.points.take(indices, axis=0)
    return indices[~detect_near_zero_returns(points if cloud.sensor is None else points - cloud.sensor)]


def detect_near_zero_returns(points: Array) -> Array:
    """Return the (N,) mask of a small, isolated cluster at the origin of a scene of distinct `points`."""
    ranges = compute_lengths(points)
    sorted_ranges = np.sort(ranges)
    inner_counts = np.flatnonzero(sorted_ranges[1:] > MIN_RANGE_GAP_FACTOR * sorted_ranges[:-1]) + 1
    # Fewer points than a neighborhood are outliers anyway.
    inner_counts = inner_counts[
        (inner_counts >= MIN_POINT_COUNT) & (inner_counts <= len(points) - MIN_POINT_COUNT)
    ]
    for inner_count in inner_counts[::-1].tolist():
        radius, scene_range = sorted_ranges[inner_count - 1], sorted_ranges[(inner_count + len(points)) // 2]
        if radius > MAX_SCATTER_RANGE_FRACTION * scene_range:
            continue
        inner_mask = ranges <= radius
        scene = points[~inner_mask]
        extent = np.ptp(np.quantile(scene, [0.1, 0.9], axis=0), axis=0).max()
        if extent < MIN_SCENE_EXTENT_FRACTION * scene_range or _is_scatter(scene):
            continue
        is_tiny = radius < MAX_SHELL_RANGE_FRACTION * scene_range and 2 * len(scene) > inner_count
        if is_tiny or _is_scatter(points[inner_mask]):
            return inner_mask
    return np.zeros(len(points), bool)


def find_usable_indices(cloud: PointCloud) -> Array:
    """Return the indices of the points that are neither withheld nor placeholders for a missing return."""
    magnitudes = _compute_magnitudes(cloud.points)
    usable_mask = magnitudes < NO_DATA_MAGNITUDE
    if np.count_nonzero(magnitudes == 0) > 1:  # a single point at the origin is a measurement
        usable_mask &= magnitudes > 0
    if (withheld := get_numeric_field(cloud, "withheld")) is not None:
        usable_mask &= withheld == 0
    return np.flatnonzero(usable_mask)


def find_distinct_indices(points: Array) -> Array:
    """Return the first index of each set of (N, 3) `points` that are equal up to rounding error."""
    if not len(points):
        return np.empty(0, int)
    tolerance = max(1e-14 * compute_quantile(_compute_magnitudes(points), 0.5), 1 / NO_DATA_MAGNITUDE)
    return find_unique_indices(np.rint(points / tolerance))


def _is_scatter(points: Array) -> bool:
    """Return whether the (N, 3) `points` fill a volume, instead of sampling surfaces or lines."""
    neighbors = build_kdtree(points).query(points[:: len(points) // SHAPE_SAMPLE_COUNT + 1], MIN_POINT_COUNT)[
        1
    ]
    deviations = fit_planes(points, neighbors).deviations
    return bool(np.median(deviations[:, 2] / (deviations[:, 0] + 1e-300)) > MIN_SCATTER_THICKNESS)


def _compute_magnitudes(points: Array) -> Array:
    """Return the (N,) mean absolute coordinate, which cannot overflow as a norm would."""
    return np.einsum("nx->n", np.abs(points) / 3)
