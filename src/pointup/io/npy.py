"""NumPy's .npy: an (N, C) table, an (H, W, C) organized cloud, or a structured array."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from pointup.cloud import Array, Grid, PointCloud
from pointup.errors import ReadError
from pointup.io.columns import (
    Columns,
    Layout,
    WriteReport,
    cloud_to_columns,
    columns_to_cloud,
    get_grid_shape,
    get_layout,
    pack_records,
    stack_columns,
    unpack_records,
    validate_point_count,
)
from pointup.io.precision import is_float32_sufficient
from pointup.io.text import column_inference


def read(path: Path, names: list[str] | None) -> PointCloud:
    with path.open("rb") as file:
        array = load_array(file, path.stat().st_size)
    notes: list[str] = []
    columns = array_to_columns(array, names, notes)
    layout = Layout(".npy", has_names=array.dtype.names is not None, details=array.dtype)
    grid = None
    if array.ndim == (2 if array.dtype.names else 3):
        height, width = array.shape[:2]
        grid = Grid((height, width), np.arange(height * width))
    return columns_to_cloud(columns, notes, layout=layout, grid=grid)


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    layout = get_layout(path, cloud)
    if layout and layout.has_names:
        array = pack_records(cloud_to_columns(cloud, report, layout, dtype_kinds="biufU"))
    else:
        names = column_inference.list_positional_attributes(cloud)
        columns = cloud_to_columns(cloud, report, layout, attribute_names=names)
        is_float32 = layout and layout.details == np.float32 and is_float32_sufficient(cloud.drop_invalid())
        array = stack_columns(columns, "f4" if is_float32 else "f8", report)
        if column_inference.is_ambiguous(columns):
            report.notes.append(column_inference.format_columns_hint(columns))
    if shape := get_grid_shape(cloud):
        array = array.reshape(*shape, *array.shape[1:])
    with path.open("wb") as file:
        np.save(file, array)


def load_array(file: BinaryIO, size: int) -> Array:
    """Load an array, after validating its header against the `size` of `file` in bytes."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ReadError("holds pickled Python objects, which are not safe to load; save an array of numbers")
    if shape and (row_size := dtype.itemsize * int(np.prod(shape[1:]))):
        validate_point_count(shape[0], (size - file.tell()) // row_size, exact=True)
    file.seek(0)
    return npy_format.read_array(file, allow_pickle=False)


def array_to_columns(array: Array, names: list[str] | None, notes: list[str]) -> Columns:
    """Split `array` into columns under its field names, the user's `names`, or inferred ones."""
    if array.dtype.names:
        return unpack_records(array.ravel())
    if array.ndim not in (2, 3) or array.dtype.kind not in "iuf":
        raise ReadError(f"holds {array.dtype} of shape {array.shape}; expected numbers of shape (N, 3)")
    if array.ndim == 3:
        notes.append(f"its array of shape {array.shape} was read as one cloud")
        array = array.reshape(-1, array.shape[2])
    elif names is None and 3 <= len(array) <= 10 and array.shape[1] > 32:
        notes.append(f"its array of shape {array.shape} was transposed")
        array = array.T
    return column_inference.name_columns(list(array.T), names, notes)
