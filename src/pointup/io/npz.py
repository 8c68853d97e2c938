"""NumPy's .npz: `points`, an array for each attribute, and `crs` and `sensor` where known."""

import io
import re
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import ReadError
from pointup.io.columns import WriteReport, columns_to_cloud
from pointup.io.fields import XYZ, make_unique_name, normalize_name
from pointup.io.npy import array_to_columns, load_array

POINT_KEYS = ("points", "xyz", "coord", "coords", "pos", "positions", "vertices", "pc", "pointcloud")
ATTRIBUTE_ALIASES = {"colors": "color", "rgb": "color", "normals": "normal"}
MAX_PADDING_FACTOR = 20  # every string is padded to the longest of its array


def read(path: Path, names: list[str] | None) -> PointCloud:
    with ZipFile(path) as archive:
        arrays = {
            entry.filename.removesuffix(".npy"): load_array(io.BytesIO(archive.read(entry)), entry.file_size)
            for entry in archive.infolist()
        }
    crs = str(arrays.pop("crs")) if "crs" in arrays and arrays["crs"].ndim == 0 else None
    sensor = arrays.pop("sensor") if "sensor" in arrays and arrays["sensor"].shape == (3,) else None

    notes: list[str] = []
    point_keys = [key for alias in POINT_KEYS for key in arrays if normalize_name(key) == alias]
    if point_keys or len(arrays) == 1:
        columns = array_to_columns(arrays.pop((point_keys or list(arrays))[0]), names, notes)
    elif set(XYZ) <= set(arrays):
        columns = {axis: arrays.pop(axis).ravel() for axis in XYZ}
    else:
        raise ReadError(f"none of its arrays ({', '.join(arrays)}) is named points, xyz, or x, y and z")

    row_count = len(next(iter(columns.values())))
    for key, values in arrays.items():
        name = ATTRIBUTE_ALIASES.get(key, key)
        name = name if values.shape[1:] == (3,) and name not in arrays else key
        if values.shape[:1] == (row_count,):
            columns[make_unique_name(name, columns)] = values
        else:
            notes.append(f"dropped the array {key!r}, which does not have a row for each point")
    return columns_to_cloud(columns, notes, crs=crs, sensor=sensor)


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    reserved = {"points": cloud.points, "crs": cloud.crs, "sensor": cloud.sensor}
    arrays = {key: np.asarray(value) for key, value in reserved.items() if value is not None}
    for name, values in cloud.attributes.items():
        if (array := _convert_to_fixed_width(values) if values.dtype.hasobject else values) is None:
            report.dropped.append(name)
            continue
        # An entry's name is a path to any program that extracts it.
        key = make_unique_name(re.sub(r"[/\\\0\ud800-\udfff]", "_", name), {*XYZ, *reserved, *arrays})
        report.add_renamed(name, key)
        arrays[key] = array
    report.stored |= {"crs", "sensor"}
    with ZipFile(path, "w") as archive:
        for key, values in arrays.items():
            # A bare ZipInfo has a fixed date, so the output is reproducible.
            with archive.open(ZipInfo(f"{key}.npy"), "w", force_zip64=True) as file:
                np.save(file, values)


def _convert_to_fixed_width(values: Array) -> Array | None:
    """Convert text objects to strings that load without pickle, unless padding would dominate."""
    cells = values.ravel().tolist()
    if not all(isinstance(cell, str) for cell in cells):
        return None
    padded_length = len(cells) * max(map(len, cells), default=0)
    if padded_length > MAX_PADDING_FACTOR * (sum(map(len, cells)) + len(cells)) + 1_000_000:
        return None
    return np.array(cells, str).reshape(values.shape)
