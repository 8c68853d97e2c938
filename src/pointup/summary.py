"""Summary statistics of a cloud, as `pointup info` prints them."""

from contextlib import suppress
from typing import Any

import numpy as np

from pointup.cloud import PointCloud
from pointup.crs import compute_axis_scale
from pointup.errors import InputError
from pointup.ops.kdtree import build_kdtree
from pointup.ops.preprocess import find_unique_indices

SPACING_SAMPLE_COUNT = 10_000


def summarize_cloud(cloud: PointCloud) -> dict[str, Any]:
    """Return the point count, extent, spacing, attribute types and metadata as JSON-serializable values."""
    axes = zip("xyz", cloud.points.T, strict=True)
    return {
        "points": len(cloud),
        "extent": {axis: [float(x.min()), float(x.max())] for axis, x in axes} if len(cloud) else None,
        "spacing": _estimate_median_nn_distance(cloud),
        "attributes": {
            name: " x ".join([*map(str, values.shape[1:]), values.dtype.name])
            for name, values in cloud.attributes.items()
        },
        "crs_name": cloud.crs and [*cloud.crs.split('"'), "unnamed"][1],  # the first quoted string of WKT
        "crs": cloud.crs,
        "sensor": None if cloud.sensor is None else cloud.sensor.tolist(),
        "notes": list(cloud.notes),
    }


def _estimate_median_nn_distance(cloud: PointCloud) -> float | None:
    """Estimate the median nearest-neighbor distance of the unique points, in the unit of `--spacing`."""
    with suppress(InputError):  # geographic coordinates over a large extent have no single scale
        points = cloud.points[find_unique_indices(cloud.points)] * compute_axis_scale(cloud.crs, cloud.points)
        if len(points) > 1:
            query_points = points[:: len(points) // SPACING_SAMPLE_COUNT + 1]
            return float(np.median(build_kdtree(points).query(query_points, [2])[0]))
    return None


def format_summary(summary: dict[str, Any]) -> list[str]:
    """Format the result of `summarize_cloud` as aligned lines of text."""
    rows = [("points", f"{summary['points']:,}")]
    for axis, bounds in (summary["extent"] or {}).items():
        rows.append((axis, " to ".join(map(_format_coordinate, bounds))))
    if summary["spacing"]:
        rows.append(("spacing", f"{summary['spacing']:.4g}"))
    attributes = ", ".join(f"{name} ({dtype})" for name, dtype in summary["attributes"].items())
    rows += [("attributes", attributes or "none"), ("CRS", summary["crs_name"] or "none")]
    if summary["sensor"]:
        rows.append(("sensor", ",".join(f"{x:.12g}" for x in summary["sensor"])))
    rows += [("note", note) for note in summary["notes"]]
    return [f"{label:<11} {text}" for label, text in rows]


def _format_coordinate(value: float) -> str:
    """Format `value` without the spurious digits of a float32 widened to float64."""
    is_float32 = abs(value) < 1e4 and float(np.float32(value)) == value
    return f"{float(str(np.float32(value))) if is_float32 else value:.12g}"
