"""Headerless .bin files: rows of little-endian float32, as in KITTI, nuScenes, ScanNet and SUN RGB-D."""

from pathlib import Path

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import ReadError
from pointup.io.color import is_mostly_true
from pointup.io.columns import (
    Layout,
    WriteReport,
    cloud_to_columns,
    columns_to_cloud,
    get_layout,
    stack_columns,
)
from pointup.io.fields import RGB, XYZ, resolve_names
from pointup.io.precision import compute_float32_error, is_float32_sufficient
from pointup.io.text import column_inference
from pointup.io.text.column_inference import is_8_bit, is_in_range, is_integral

KITTI = (*XYZ, "intensity")
NUSCENES = (*XYZ, "intensity", "ring")
SCANNET = (*XYZ, *RGB)
FILE_NAME_HINTS = {".pcd.bin": NUSCENES, "nuscenes": NUSCENES, "kitti": KITTI, "scannet": SCANNET}
SAMPLE_ROW_COUNT = 20_000
MAX_ROW_WIDTH = 32  # floats; the widest unknown layout that is recognized as such


def read(path: Path, names: list[str] | None) -> PointCloud:
    size = path.stat().st_size
    if size % 4:
        raise ReadError(f"truncated, or not float32 rows: its {size:,} bytes are not a multiple of 4")
    values = np.fromfile(path, "<f4")
    if names is None:
        layouts = _infer_layouts(values, path.name)
        if len(layouts) != 1:
            description = " or ".join(",".join(layout) for layout in layouts) or "no known layout"
            raise ReadError(
                f"has no header, and its size and contents fit {description}; unless it is truncated,"
                " name its float32 columns, as in --columns x,y,z,intensity"
            )
        names = list(layouts[0])
    if len(values) % len(names):
        raise ReadError(f"its {size:,} bytes are not a multiple of the {len(names)} floats in --columns")
    columns = dict(zip(names, values.reshape(-1, len(names)).T, strict=True))
    return columns_to_cloud(columns, layout=Layout(".bin", has_names=False))


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    layout = get_layout(path, cloud)
    if layout:
        names = column_inference.list_positional_attributes(cloud)
        names = [name for name in names if name != "normal" or "nx" in layout.column_names]
    else:
        candidates: list[list[str]] = [["intensity", "ring"], ["color"], ["intensity"], []]
        names = next(names for names in candidates if set(names) <= set(cloud.attributes))
    columns = cloud_to_columns(cloud, report, layout, attribute_names=names)
    table = stack_columns(columns, "<f4", report)
    if not is_float32_sufficient(cloud):
        error = compute_float32_error(cloud.points)
        report.notes.append(f".bin holds 32-bit floats, which moved coordinates by up to {error:.2g}")
    if _infer_layouts(table.ravel(), path.name) != [tuple(resolve_names(columns))]:
        report.notes.append(column_inference.format_columns_hint(columns))
    path.write_bytes(table.data)


def _infer_layouts(values: Array, file_name: str) -> list[tuple[str, ...]]:
    """List the column names that the flat float32 `values` are consistent with."""
    if len(values) == 0:
        return [XYZ]
    tables: dict[tuple[str, ...], Array] = {}
    for layout in (XYZ, KITTI, NUSCENES, SCANNET):
        row_count, remainder = divmod(len(values), len(layout))
        table = values[: min(row_count, SAMPLE_ROW_COUNT) * len(layout)].reshape(-1, len(layout))
        table = table[np.isfinite(table[:, :3]).all(axis=1)]
        # A layout that the size rules out stays a candidate, or a truncated file could match another.
        if (remainder == 0 or row_count > 30) and _has_plausible_ranges(table):
            tables[layout] = table
    possible = [layout for layout, table in tables.items() if not _is_interleaved(table)]
    hinted = [
        layout for hint, layout in FILE_NAME_HINTS.items() if hint in file_name.lower() and layout in possible
    ]
    likely = [layout for layout in possible if _has_distinct_attributes(tables[layout])]
    return [layout for layout in hinted[:1] or likely or possible if len(values) % len(layout) == 0]


def _has_distinct_attributes(table: Array) -> bool:
    """Return whether only the attribute columns are non-negative, or only they are integers."""
    if table.shape[1] == 4:
        return bool(np.count_nonzero(table[:, :3] < 0) > 30)
    return table.shape[1] > 4 and not is_integral(table[:, :3])


def _has_plausible_ranges(table: Array) -> bool:
    """Return whether each column is in the range that the layout of this width gives it."""
    magnitudes = np.abs(table[:, :3])
    # Other types, read as float32, have extreme exponents.
    if len(table) == 0 or not is_mostly_true((magnitudes < 1e8) & ((magnitudes == 0) | (magnitudes > 1e-30))):
        return False
    match table.shape[1]:
        case 4:
            return is_in_range(table[:, 3], 65535)
        case 5:
            ring = table[:, 4]
            return is_in_range(table[:, 3], 65535) and is_in_range(ring, 255) and is_integral(ring)
        case 6:
            return is_8_bit(table[:, 3:])
    return True


def _is_interleaved(table: Array) -> bool:
    """Return whether the coordinate columns alternate between distributions, as with a wrong row width."""
    points = table[:, :3]
    deciles = np.nanquantile(points, np.linspace(0.1, 0.9, 9), axis=0).T
    below_mask = points[:, :, None] < deciles  # (N, 3, 9)
    # Most wrong widths also give x and z one distribution. Only then is a long period not a sweep's beams.
    is_mixed = np.abs(deciles[0] - deciles[2]).max() < 0.1 * np.ptp(deciles[0])
    for period in range(3, MAX_ROW_WIDTH + 1) if is_mixed else (3, 4, 5, 7):
        if cycle_count := len(table) // period:
            fractions = below_mask[: cycle_count * period].reshape(cycle_count, period, 3, -1).mean(axis=0)
            contrast = np.ptp(fractions, axis=0).max(axis=1)
            # A sweep's beams alternate too, but mostly in z, so every axis must exceed the sampling noise.
            if contrast.min() > 0.2 + 2.5 / np.sqrt(cycle_count):
                return True
    return False
