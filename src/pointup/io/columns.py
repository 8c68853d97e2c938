"""Conversion between a file's flat, named columns and a cloud's points and attributes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import singledispatch
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pointup.cloud import MAX_POINTS, Array, PointCloud
from pointup.errors import ReadError
from pointup.io.color import (
    ColorRange,
    count_colors,
    detect_color_range,
    is_rgb,
    quantize_colors,
    rescale_colors,
)
from pointup.io.fields import (
    NO_DATA_MAGNITUDE,
    NORMAL,
    RGB,
    VECTOR_ATTRIBUTES,
    XYZ,
    make_unique_name,
    normalize_name,
    resolve_names,
)
from pointup.io.precision import is_lossless_cast

Columns = dict[str, Array]

MESH_NOTE = "this is a mesh: its vertices are used and its faces ignored"
MISSING_COLOR_FLAG = "isColorInvalid"


@dataclass(frozen=True)
class Layout:
    """The columns of an input file, which an output of the same format repeats."""

    suffix: str
    # Name in the cloud -> name in the file, in the file's order.
    column_names: dict[str, str] = field(default_factory=dict)
    max_color_value: int = 255  # 1, 255 or 65535
    has_names: bool = True  # whether the file names its columns
    details: Any = None  # specific to the format, such as a text dialect


def get_layout(path: Path, cloud: PointCloud) -> Layout | None:
    """Return the layout of `cloud` if it was read from the format of the output `path`."""
    layout = cloud.header
    return layout if isinstance(layout, Layout) and layout.suffix == path.suffix.lower() else None


def get_grid_shape(cloud: PointCloud) -> tuple[int, int] | None:
    """Return (H, W) if `cloud` is organized and has a row for every cell, in row-major order."""
    if cloud.grid is None or len(cloud) != cloud.grid.shape[0] * cloud.grid.shape[1]:
        return None
    return cloud.grid.shape if np.array_equal(cloud.grid.indices, np.arange(len(cloud))) else None


@singledispatch
def list_metadata(header: object) -> list[str]:
    """List what a cloud's `header` holds that only its own format can store. Formats register their types."""
    return list_metadata(header.details) if isinstance(header, Layout) else []


@dataclass
class WriteReport:
    """What a writer dropped or changed."""

    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored: set[str] = field(default_factory=set)  # which of the cloud's "crs", "sensor" and "header" it kept

    def add_renamed(self, name: str, new_name: str) -> None:
        if name != new_name:
            self.notes.append(f"the field {name!r} is written as {new_name}")

    def format_notes(self, suffix: str) -> tuple[str, ...]:
        """Return the notes, then one that lists what was dropped, without the repeats from each chunk."""
        dropped = ", ".join(dict.fromkeys(self.dropped))
        summary = [f"dropped, as this {suffix} file cannot store them: {dropped}"] if dropped else []
        return (*dict.fromkeys(self.notes), *summary)


def columns_to_cloud(
    columns: Mapping[str, Array],
    notes: Iterable[str] = (),
    color_range: ColorRange | None = None,
    *,
    layout: Layout | None = None,
    **metadata: Any,
) -> PointCloud:
    """Build a cloud from a file's (N,) or (N, C) `columns`. No-data coordinates become NaN.

    Args:
        color_range: The range of the entire file, if `columns` is one chunk of it.
        layout: Becomes the cloud's header, once its column names and color range are filled in.
        metadata: The cloud's crs, sensor, header and grid.
    """
    reject_gaussian_splat(columns)
    column_names = resolve_names(columns)
    if not set(XYZ) <= set(column_names):
        raise ReadError(f"has no x, y and z among its fields ({', '.join(list(columns)[:12])})")
    remaining = {standard: columns[name] for standard, name in column_names.items()}
    points = np.stack([remaining.pop(axis) for axis in XYZ], axis=1, dtype=np.float64)
    # The factor admits 1e30 after rounding to float32.
    if not -(limit := 0.999 * NO_DATA_MAGNITUDE) < points.min(initial=0) <= points.max(initial=0) < limit:
        points[np.abs(points) > limit] = np.nan

    attributes = {}
    for name in list(remaining):
        if name in remaining:
            attribute, component_names = _find_components(name, remaining)
            components = [remaining.pop(component) for component in component_names]
            values = components[0] if attribute == name else np.stack(components, axis=1)
            values = values[:, 0] if values.shape[1:] == (1,) else values
            copy = True if attribute == name else None  # a column may be a view of the file's buffer
            attributes[attribute] = np.array(values, values.dtype.newbyteorder("="), order="C", copy=copy)
    max_color_value = 255
    if "color" in attributes and is_rgb(colors := attributes["color"]):
        color_range = color_range or detect_color_range([count_colors(colors)])
        attributes["color"], max_color_value = quantize_colors(colors, color_range), color_range.source_max
        notes = (*notes, *color_range.notes)
        if color_range.has_nan:
            attributes.setdefault(MISSING_COLOR_FLAG, np.isnan(colors).any(axis=1).astype(np.uint8))
    if "normal" in attributes and attributes["normal"].dtype.kind in "iu":
        attributes["normal"] = attributes["normal"].astype(np.float32)
    if "synthetic" in attributes:
        attributes["synthetic"] = attributes["synthetic"].astype(bool)
    if layout:
        metadata["header"] = replace(
            layout, column_names=column_names, max_color_value=max_color_value or 255
        )
    return PointCloud(points, attributes, notes=tuple(notes), **metadata)


def cloud_to_columns(
    cloud: PointCloud,
    report: WriteReport,
    layout: Layout | None = None,
    *,
    attribute_names: Collection[str] | None = None,
    max_color_value: int = 255,
    color_range: ColorRange | None = None,
    dtype_kinds: str = "biuf",
    illegal_pattern: str = r"[\s\0]",
    reserved_names: Collection[str] = (),
) -> Columns:
    """Flatten `cloud` into (N,) columns under the names that the file will use.

    Args:
        report: Receives the attributes that are dropped or renamed.
        layout: The input's column names, order and color range, to be repeated.
        attribute_names: The attributes to keep, in order; all by default.
        max_color_value: The format's color range, where there is no `layout`.
        color_range: The range of the entire cloud, if `cloud` is one chunk of it.
        dtype_kinds: The NumPy kinds that the format can store.
        illegal_pattern: Matches the characters of a name that become underscores.
        reserved_names: Names that mean something else in the format.
    """
    selected = {
        name: cloud.attributes[name]
        for name in (cloud.attributes if attribute_names is None else attribute_names)
        if name in cloud.attributes and cloud.attributes[name].dtype.kind in dtype_kinds
    }
    report.dropped += [" ".join(name.split()) for name in cloud.attributes if name not in selected]
    vectors = [name for name in VECTOR_ATTRIBUTES if name in selected and selected[name].shape[1:] == (3,)]
    components = [name for vector in vectors for name in VECTOR_ATTRIBUTES[vector]]
    reserved_keys = set(map(normalize_name, (*reserved_names, *components)))

    columns = dict(zip(XYZ, cloud.points.T, strict=True))
    for attribute, values in selected.items():
        if attribute == "color" and is_rgb(values):
            color_range = color_range or detect_output_color_range(
                values, lambda: [count_colors(selected["color"])]
            )
            report.notes += color_range.notes
            if color_range.source_max:
                max_value = layout.max_color_value if layout else max_color_value
                values = rescale_colors(quantize_colors(values, color_range), max_value, report.notes)
        elif values.dtype in (np.bool_, np.float16):
            values = values.astype(np.uint8 if values.dtype == np.bool_ else np.float32)
        if attribute in vectors:
            columns |= zip(VECTOR_ATTRIBUTES[attribute], values.T, strict=True)
            continue
        width = int(np.prod(values.shape[1:]))
        names = [attribute] if width == 1 else [f"{attribute}[{index}]" for index in range(width)]
        for name, column in zip(names, values.reshape(len(values), width).T, strict=True):
            legal_name = re.sub(illegal_pattern, "_", name)
            legal_name = legal_name if legal_name.strip("_") else "unnamed"  # PCD takes "_" for padding
            is_reserved = normalize_name(name) in reserved_keys and not name.endswith("_")
            if legal_name != name or name in columns or is_reserved:
                legal_name = make_unique_name(legal_name, {*columns, *selected, name})
                report.add_renamed(name, legal_name)
            columns[legal_name] = column
    return _restore_layout(columns, layout, report) if layout else columns


def detect_output_color_range(
    colors: Array, count_chunks: Callable[[], Iterable[Counter[str]]]
) -> ColorRange:
    """Detect the range of a cloud's colors, of which `colors` includes the extremes.

    uint16 declares its range, unless no value needs it. Other types are decided from `count_chunks()`.
    """
    if colors.dtype in (np.uint8, np.uint16):
        max_value = 255 if colors.max(initial=0) <= 255 else 65535
        return ColorRange(max_value, max_value)
    return detect_color_range(count_chunks())


def extract_colors(columns: Mapping[str, Array]) -> Array | None:
    """Extract the (N, 3) colors of a file's `columns` as stored, or return None."""
    names = resolve_names(columns)
    if set(RGB) <= set(names):
        colors = np.stack([columns[names[channel]] for channel in RGB], axis=1)
    elif all(f"color[{index}]" in columns for index in range(3)) and "color[3]" not in columns:
        colors = np.stack([columns[f"color[{index}]"] for index in range(3)], axis=1)
    else:
        colors = columns.get("color", np.empty(0))
    return colors if is_rgb(colors) else None


def pack_records(columns: Mapping[str, Array]) -> Array:
    """Pack `columns` into an (N,) structured array, little-endian and without padding."""
    dtype = [(name, column.dtype.newbyteorder("<"), column.shape[1:]) for name, column in columns.items()]
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        records[name] = column
    return records


def stack_columns(columns: Mapping[str, Array], dtype: str, report: WriteReport) -> Array:
    """Stack `columns` into (N, C) floats of `dtype`, reporting the attributes that this rounds."""
    for key, name in resolve_names(columns).items():
        if key not in XYZ and not is_lossless_cast(columns[name], dtype):
            report.notes.append(f"{name} is rounded to this file's {8 * np.dtype(dtype).itemsize}-bit floats")
    return np.stack(list(columns.values()), axis=1, dtype=dtype)


def unpack_records(records: Array) -> Columns:
    """Return a view of each field of the structured array `records`."""
    return {name: records[name] for name in records.dtype.names or ()}


def validate_point_count(declared_count: int, capacity: int, *, exact: bool = False) -> None:
    """Raise ReadError if a header's count exceeds the file's `capacity` or, with `exact`, differs from it."""
    if not 0 <= declared_count <= capacity or (exact and declared_count < capacity):
        cause = "truncated" if declared_count > capacity else "corrupt"
        raise ReadError(
            f"{cause}: its header declares {declared_count:,} points, and it holds {max(capacity, 0):,}"
        )
    if declared_count > MAX_POINTS:
        raise ReadError(f"holds {declared_count:,} points; the limit is {MAX_POINTS:,}")


def reject_gaussian_splat(names: Collection[str]) -> None:
    """Raise ReadError if the field `names` are those of a trained Gaussian splat."""
    if {"f_dc_0", "rot_0"} <= set(names) or "packed_rotation" in names:
        raise ReadError(
            "is a trained Gaussian splat, not a point cloud: interpolating its scales, rotations and"
            " opacities gives a wrong scene; upsample the points that it was trained from"
        )


def has_data_left(file: BinaryIO, offset: int, end: int, row_size: int) -> bool:
    """Return whether `file` has a row between the byte offsets `offset` and `end`. Zeros are padding."""
    file.seek(offset)
    return end - offset >= row_size and bool(file.read(min(end - offset, 1 << 20)).strip(b"\0"))


def _restore_layout(columns: Columns, layout: Layout, report: WriteReport) -> Columns:
    """Give `columns` the names and order of the input file. New columns follow."""
    if set(NORMAL) <= set(layout.column_names):  # readers of COLMAP's files require normals, even zeros
        columns = dict.fromkeys(NORMAL, np.zeros(len(columns["x"]), np.float32)) | columns
    restored = {name: columns.pop(key) for key, name in layout.column_names.items() if key in columns}
    for name, column in columns.items():
        unique_name = make_unique_name(name, restored)
        report.add_renamed(name, unique_name)
        restored[unique_name] = column
    return restored


def _find_components(name: str, columns: Columns) -> tuple[str, list[str]]:
    """Find the attribute that the column `name` belongs to, and all of that attribute's columns."""
    attribute, elements = name.removesuffix("[0]"), list[str]()
    while (element := f"{attribute}[{len(elements)}]") in columns:
        elements.append(element)
    # Stacking promotes to a common type, which text and 64-bit integers do not survive.
    dtypes = {columns[element].dtype for element in elements}
    if len(dtypes) > 1 and any(dtype.kind not in "iuf" or dtype in (np.int64, np.uint64) for dtype in dtypes):
        elements = []
    for vector, components in VECTOR_ATTRIBUTES.items():
        if name in components and set(components) <= set(columns):
            attribute, elements = vector, list(components)
    if attribute in columns or len(elements) < 2 or any(columns[element].ndim > 1 for element in elements):
        return name, [name]
    return attribute, elements
