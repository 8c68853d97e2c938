"""Merging the scans of an E57 or PTX file, each of which is in its scanner's frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.columns import Columns, columns_to_cloud
from pointup.io.fields import NORMAL, RGB, XYZ, make_unique_name

MAX_SCANNER_RANGE = 10_000  # meters


@dataclass(frozen=True)
class Scan:
    columns: Columns  # under their standard names
    pose: Array | None  # (3, 4) [rotation | translation], from the scanner's frame to the file's

    def find_sensor(self) -> Array | None:
        """Find the (3,) scanner position. Exporters also put a pose on map coordinates, far from it."""
        axes = [self.columns[axis][np.isfinite(self.columns[axis])] for axis in XYZ]
        if self.pose is None or not all(map(len, axes)):
            return None
        distance, extent = max(np.abs(axis).min() for axis in axes), max(map(np.ptp, axes))
        return None if distance > max(100 * extent, MAX_SCANNER_RANGE) else self.pose[:, 3].copy()

    def apply_pose(self) -> Columns:
        """Return the columns with the points and normals in the file's frame."""
        columns = dict(self.columns)
        if self.pose is not None:
            for names, translation in ((XYZ, self.pose[:, 3:]), (NORMAL, 0)):
                if set(names) <= set(columns):
                    vectors = self.pose[:, :3] @ np.stack([columns[name] for name in names]) + translation
                    dtype = np.float64 if names == XYZ else np.result_type(columns[names[0]], np.float32)
                    columns |= zip(names, vectors.astype(dtype, copy=False), strict=True)
        return columns


def merge_scans(scans: list[Scan], notes: list[str], **metadata: Any) -> PointCloud:
    """Merge `scans` into one cloud in the file's frame. With several, the attribute `scan` indexes them.

    `metadata` is the cloud's crs and header.
    """
    if not scans:
        return PointCloud(np.empty((0, 3)), **metadata)
    if len(scans) == 1:
        return columns_to_cloud(scans[0].apply_pose(), notes, sensor=scans[0].find_sensor(), **metadata)

    tables = [scan.apply_pose() for scan in scans]
    counts = [len(table["x"]) for table in tables]
    columns = {}
    for name, dtype in {name: values.dtype for table in tables for name, values in table.items()}.items():
        arrays = [table.get(name, np.zeros(len(table["x"]), dtype)) for table in tables]
        if name in RGB and any(array.dtype == np.uint16 for array in arrays):
            arrays = [array * np.uint16(257) if array.dtype == np.uint8 else array for array in arrays]
        columns[name] = np.concatenate(arrays)
    if partial_names := [name for name in columns if not all(name in table for table in tables)]:
        notes.append(f"scans without {', '.join(partial_names)} have zeros there")
    for name, flag in (("red", "isColorInvalid"), ("intensity", "isIntensityInvalid")):
        if name in partial_names:  # those zeros must not be interpolated
            missing_mask = np.repeat([name not in table for table in tables], counts)
            columns[flag] = (missing_mask | (columns.get(flag, 0) != 0)).astype(np.uint8)
    columns[make_unique_name("scan", columns)] = np.repeat(np.arange(len(scans), dtype=np.int32), counts)
    return columns_to_cloud(columns, [f"merged {len(scans)} scans", *notes], **metadata)
