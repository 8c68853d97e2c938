"""Oriented normals for the points of a cloud, from the same neighborhoods and network as upsampling."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import Array, PointCloud
from pointup.crs import LOCAL_CRS
from pointup.errors import InputError
from pointup.models.backends import Backend
from pointup.ops.kdtree import build_kdtree
from pointup.ops.normals import ORIENTATION_NEIGHBOR_COUNT, compute_normal_signs
from pointup.ops.preprocess import find_unique_indices
from pointup.upsampling.config import UpsampleConfig, validate_input_count
from pointup.upsampling.pipeline import ProgressCallback, run_upsampling

GUIDE_WEIGHT = 0.3  # low, because the nearest guide point may be on the other side of a thin wall


def estimate_cloud_normals(
    cloud: PointCloud,
    backend: Backend,
    threads: int,
    progress: ProgressCallback,
    sensor: ArrayLike | None = None,
    guide: PointCloud | None = None,
    axis_scale: Array | None = None,
) -> Array:
    """Estimate an (N, 3) float32 unit normal for each point of `cloud`; NaN for a non-finite point.

    Args:
        sensor: (3,) position that the normals face. It overrides the cloud's.
        guide: For a tile without a sensor, a sample of the whole cloud with normals, whose side to follow.
        axis_scale: For a tile, the (3,) factors that give the whole cloud's axes one linear unit.
    """
    if backend.model.is_patch_based:
        raise InputError(f"normals require a surface model such as default, got {backend.model.architecture}")
    valid_mask = np.isfinite(cloud.points).all(axis=1)
    attributes = {name: values for name, values in cloud.attributes.items() if name != "normal"}
    cloud = replace(cloud, attributes=attributes)[valid_mask]
    validate_input_count(len(cloud), "valid")
    # The smallest possible upsampling; its one generated point is discarded.
    config = UpsampleConfig(
        count=len(cloud) + 1, normals=True, sensor=cloud.sensor if sensor is None else sensor
    )
    guide = guide if config.sensor is None else None
    if axis_scale is not None:
        cloud = replace(cloud, points=cloud.points * axis_scale, crs=LOCAL_CRS)
        if config.sensor is not None:
            config = replace(config, sensor=np.asarray(config.sensor) * axis_scale)
    if guide:  # any sensor skips the orientation, which the guide replaces
        config = replace(config, sensor=(0.0, 0.0, 0.0), method="surface")
    valid_normals = run_upsampling(cloud, config, backend, threads, progress).cloud.attributes["normal"][:-1]
    if guide:
        guide_points = guide.points if axis_scale is None else guide.points * axis_scale
        valid_normals *= _compute_guided_signs(
            cloud.points, valid_normals, guide_points, guide.attributes["normal"]
        )[:, None]
    normals = np.full((len(valid_mask), 3), np.nan, np.float32)
    normals[valid_mask] = valid_normals
    return normals


def _compute_guided_signs(points: Array, normals: Array, guide_points: Array, guide_normals: Array) -> Array:
    """Compute (N,) factors that make `normals` consistent, and on the side of the nearest `guide_normals`."""
    indices = find_unique_indices(points)
    tree = build_kdtree(points[indices])
    neighbors = tree.query(points[indices], range(2, ORIENTATION_NEIGHBOR_COUNT + 2))[1]
    directions = GUIDE_WEIGHT * guide_normals[build_kdtree(guide_points).query(points[indices])[1]]
    return compute_normal_signs(points[indices], normals[indices], neighbors, directions)[
        tree.query(points)[1]
    ]
