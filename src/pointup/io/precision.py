"""Which numeric types can store given values without loss."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from pointup.cloud import Array, PointCloud

MAX_ROUNDING_ERROR = 5e-5  # keeps tenths of a millimeter, if the unit is the meter


def is_lossless_cast(values: Array, dtype: DTypeLike) -> bool:
    """Return whether every one of `values` survives a cast to `dtype`."""
    if values.dtype.kind in "iu" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(np.dtype(dtype).name)
        return bool(limits.min <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limits.max)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        has_same_sign = np.array_equal(cast < 0, values < 0)
        return has_same_sign and np.array_equal(cast.astype(values.dtype), values, equal_nan=True)


def cast_losslessly(values: Array, dtypes: Iterable[str]) -> Array | None:
    """Cast `values` to the first of `dtypes` that holds them all, or return None."""
    return next((values.astype(dtype) for dtype in dtypes if is_lossless_cast(values, dtype)), None)


def compute_float32_error(points: Array) -> float:
    """Compute the largest change that a cast to float32 makes to a coordinate of `points`."""
    with np.errstate(over="ignore"):
        return float(np.abs(points - points.astype(np.float32)).max(initial=0))


def compute_rounding_tolerance(points: Array) -> float:
    """Compute the rounding error that is negligible for the (N, 3) `points`, N > 0."""
    return min(1e-6 * float(np.ptp(points, axis=0).max()), MAX_ROUNDING_ERROR)


def is_float32_sufficient(cloud: PointCloud) -> bool:
    """Return whether float32 holds the input points exactly, and generated ones with negligible error."""
    error = compute_float32_error(cloud.points)
    if error == 0:
        return True
    tolerance = compute_rounding_tolerance(cloud.points)
    return error <= tolerance and compute_float32_error(select_input_points(cloud)) == 0


def select_input_points(cloud: PointCloud) -> Array:
    """Select the (M, 3) points that are not synthetic."""
    synthetic = cloud.attributes.get("synthetic")
    return cloud.points if synthetic is None else cloud.points[synthetic == 0]
