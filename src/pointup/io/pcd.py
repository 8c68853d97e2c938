"""PCL's PCD: read in ASCII, binary and compressed form, written in binary."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import lzf
import numpy as np

from pointup.cloud import Array, Grid, PointCloud
from pointup.errors import ReadError
from pointup.io.columns import (
    Columns,
    WriteReport,
    cloud_to_columns,
    columns_to_cloud,
    get_grid_shape,
    has_data_left,
    list_metadata,
    pack_records,
    unpack_records,
    validate_point_count,
)
from pointup.io.fields import NORMAL, RGB, STANDARD_FIELDS, XYZ, make_unique_name
from pointup.io.precision import compute_float32_error, is_lossless_cast, select_input_points
from pointup.io.text.rows import MAX_LINE_LENGTH, iter_header_tokens, parse_typed_columns, read_nonblank_lines

PACKED_COLOR_FIELDS = ("rgb", "rgba")  # one 32-bit word: alpha, red, green, blue from the high byte down
IDENTITY_QUATERNION = (1.0, 0.0, 0.0, 0.0)
MAX_LZF_COMPRESSION_RATIO = 88
# PCL's point types load only float32, so it is used as long as its rounding error stays below these.
MAX_ERROR_PER_SPACING = 0.01
MAX_INPUT_ERROR = 5e-4  # keeps the millimeters of an input point, if the unit is the meter
SPACING_SAMPLE_COUNT = 5000

Header = dict[str, list[str]]


@dataclass(frozen=True)
class Viewpoint:
    quaternion: tuple[float, ...]  # w, x, y, z


@list_metadata.register
def _list_metadata(viewpoint: Viewpoint) -> list[str]:
    return [] if viewpoint.quaternion == IDENTITY_QUATERNION else ["the sensor orientation"]


def read(path: Path) -> PointCloud:
    notes: list[str] = []
    with path.open("rb") as file:
        header = _read_header(file)
        dtype, point_count = _parse_record_dtype(header), _parse_point_count(header)
        match header["DATA"][0].lower():
            case "ascii":
                fields = _read_ascii(file, dtype, point_count, notes)
            case "binary":
                fields = _read_binary(file, dtype, point_count, path.stat().st_size)
            case "binary_compressed":
                fields = _read_compressed(file, dtype, point_count)
            case encoding:
                raise ReadError(f"its header has the unknown DATA encoding {encoding!r}")

    columns: Columns = {}
    for name, values in fields.items():
        if name in PACKED_COLOR_FIELDS and values.ndim == 1 and values.itemsize == 4:
            blue, green, red, alpha = np.ascontiguousarray(values).view(np.uint8).reshape(-1, 4).T
            if set(RGB) & {*fields, *columns}:  # the names are taken, so the word stays packed
                columns[name] = values
                continue
            columns |= {"red": red, "green": green, "blue": blue}
            columns |= {make_unique_name("alpha", fields): alpha} if name == "rgba" else {}
        elif not re.fullmatch(r"_+(\[\d+\])?", name):  # fields named "_" are padding
            columns[name] = values
    pose = tuple(map(float, header.get("VIEWPOINT", ()))) or (0, 0, 0, *IDENTITY_QUATERNION)
    sensor = None if pose == (0, 0, 0, *IDENTITY_QUATERNION) else np.array(pose[:3])
    height, width = (int(header.get(key, ["1"])[0]) for key in ("HEIGHT", "WIDTH"))
    grid = Grid((height, width), np.arange(point_count)) if min(height, width) > 1 else None
    return columns_to_cloud(columns, notes, sensor=sensor, header=Viewpoint(pose[3:]), grid=grid)


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    normal_names = {name: str(STANDARD_FIELDS[name].pcd) for name in NORMAL}
    reserved_names = (*PACKED_COLOR_FIELDS, *normal_names.values())
    columns = cloud_to_columns(cloud, report, reserved_names=reserved_names)
    if set(NORMAL) <= set(columns):
        columns |= {pcd_name: columns.pop(name) for name, pcd_name in normal_names.items()}
    float32_names = [name for name in (*normal_names.values(), "intensity") if name in columns]
    valid_cloud = cloud.drop_invalid()  # an organized cloud may have NaN cells
    if _is_float32_error_negligible(valid_cloud):
        columns |= {axis: columns[axis].astype(np.float32) for axis in XYZ}
        if error := compute_float32_error(select_input_points(valid_cloud)):
            report.notes.append(f"coordinates are rounded to 32-bit floats for PCL, by up to {error:.2g}")
    else:
        report.notes.append("the coordinates need 64-bit floats, which PCL and Open3D may not load from PCD")
    for name in float32_names:
        if not is_lossless_cast(columns[name], np.float32):
            report.notes.append(f"{name.partition('_')[0]} is rounded to 32-bit floats for PCL")
        with np.errstate(over="ignore"):
            columns[name] = columns[name].astype(np.float32)
    if "color" in cloud.attributes and all(
        name in columns and columns[name].dtype == np.uint8 for name in RGB
    ):
        has_alpha = "alpha" in columns and columns["alpha"].dtype == np.uint8
        alpha = columns.pop("alpha") if has_alpha else np.zeros(len(cloud), np.uint8)
        packed = np.stack([*(columns.pop(name) for name in reversed(RGB)), alpha], axis=1)
        columns["rgba" if has_alpha else "rgb"] = packed.view("<u4" if has_alpha else "<f4")[:, 0]

    fields = _group_elements(columns)
    report.stored |= {"sensor", "header"} if isinstance(cloud.header, Viewpoint) else {"sensor"}
    height, width = get_grid_shape(cloud) or (1, len(cloud))
    position = (0, 0, 0) if cloud.sensor is None else cloud.sensor
    quaternion = cloud.header.quaternion if isinstance(cloud.header, Viewpoint) else IDENTITY_QUATERNION
    header: dict[str, Sequence[object]] = {
        "VERSION": [0.7],
        "FIELDS": list(fields),
        "SIZE": [values.itemsize for values in fields.values()],
        "TYPE": [values.dtype.kind.upper() for values in fields.values()],
        "COUNT": [values.shape[1] if values.ndim > 1 else 1 for values in fields.values()],
        "WIDTH": [width],
        "HEIGHT": [height],
        "VIEWPOINT": [
            np.format_float_positional(float(value), trim="-") for value in (*position, *quaternion)
        ],
        "POINTS": [len(cloud)],
        "DATA": ["binary"],
    }
    with path.open("wb") as file:
        file.write(b"# .PCD v0.7 - Point Cloud Data file format\n")
        for key, values in header.items():
            file.write(f"{key} {' '.join(map(str, values))}\n".encode(errors="surrogateescape"))
        file.write(pack_records(fields).view(np.uint8).data)


def _is_float32_error_negligible(cloud: PointCloud) -> bool:
    if (error := compute_float32_error(cloud.points)) == 0:
        return True
    if compute_float32_error(select_input_points(cloud)) > MAX_INPUT_ERROR:
        return False
    return error < MAX_ERROR_PER_SPACING * _estimate_spacing(cloud.points)


def _estimate_spacing(points: Array) -> float:
    """Estimate the median nearest-neighbor distance from the distinct points nearest the cloud's median."""
    from scipy.spatial import KDTree

    if len(points) > SPACING_SAMPLE_COUNT:
        offsets = points - np.median(points[:: len(points) // SPACING_SAMPLE_COUNT], axis=0)
        squared_distances = np.einsum("nx,nx->n", offsets, offsets)
        squared_distances[squared_distances == 0] = np.inf  # no-returns may all lie there
        points = points[np.argpartition(squared_distances, SPACING_SAMPLE_COUNT)[:SPACING_SAMPLE_COUNT]]
    points = np.unique(points, axis=0)
    return float(np.median(KDTree(points).query(points, k=2)[0][:, 1]))


def _group_elements(columns: Columns) -> Columns:
    """Stack the columns name[0], name[1] and so on into one (N, COUNT) field, if they have one dtype."""
    fields, remaining = {}, dict(columns)
    for name, column in columns.items():
        stem, elements = name.removesuffix("[0]"), list[str]()
        while (element := f"{stem}[{len(elements)}]") in remaining and remaining[
            element
        ].dtype == column.dtype:
            elements.append(element)
        if len(elements) > 1 and stem not in (*columns, *PACKED_COLOR_FIELDS) and stem.strip("_"):
            fields[stem] = np.stack([remaining.pop(element) for element in elements], axis=1)
        elif name in remaining:
            fields[name] = remaining.pop(name)
    return fields


def _read_header(file: BinaryIO) -> Header:
    header = {}
    for keyword, *tokens in iter_header_tokens(file):
        header[keyword.upper()] = tokens
        if keyword.upper() == "DATA":
            break
    if missing_keys := [key for key in ("FIELDS", "SIZE", "TYPE", "DATA") if not header.get(key)]:
        raise ReadError(f"its header has no {missing_keys[0]} line")
    return header


def _parse_record_dtype(header: Header) -> np.dtype:
    counts = header.get("COUNT") or ["1"] * len(header["FIELDS"])
    if not len(header["FIELDS"]) == len(header["SIZE"]) == len(header["TYPE"]) == len(counts):
        raise ReadError("the FIELDS, SIZE, TYPE and COUNT lines of its header differ in length")
    fields: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, size, kind, count in zip(header["FIELDS"], header["SIZE"], header["TYPE"], counts, strict=True):
        shape = () if count == "1" else (int(count),)
        fields[make_unique_name(name, fields)] = (f"<{kind.lower()}{size}", shape)
    return np.dtype([(name, dtype, shape) for name, (dtype, shape) in fields.items()])


def _parse_point_count(header: Header) -> int:
    cell_count = int(header["WIDTH"][0]) * int(header.get("HEIGHT", ["1"])[0]) if "WIDTH" in header else None
    point_count = int(header["POINTS"][0]) if "POINTS" in header else cell_count
    if point_count is None or (cell_count and cell_count != point_count):
        raise ReadError(
            f"corrupt: its header declares {point_count} points, and WIDTH x HEIGHT is {cell_count}"
        )
    return point_count


def _read_binary(file: BinaryIO, dtype: np.dtype, point_count: int, file_size: int) -> Columns:
    capacity = (file_size - file.tell()) // dtype.itemsize
    validate_point_count(point_count, capacity)
    records = np.fromfile(file, dtype, point_count)
    # PCL pads its files with zeros.
    validate_point_count(
        point_count, capacity, exact=has_data_left(file, file.tell(), file_size, dtype.itemsize)
    )
    return unpack_records(records)


def _read_ascii(file: BinaryIO, dtype: np.dtype, point_count: int, notes: list[str]) -> Columns:
    lines = read_nonblank_lines(file)
    validate_point_count(point_count, len(lines), exact=True)
    column_dtypes = {
        f"{name}[{index}]" if dtype[name].shape else name: dtype[name].base
        for name in dtype.names or ()
        for index in range(min(int(np.prod(dtype[name].shape)), MAX_LINE_LENGTH))
    }
    columns = parse_typed_columns(lines, np.dtype(list(column_dtypes.items())))
    for index, name in enumerate(column_dtypes):
        if name in PACKED_COLOR_FIELDS and lines:
            # PCL prints the word as an integer whatever its TYPE; older tools print the float of its bits.
            tokens = np.loadtxt(lines, "U32", usecols=index, ndmin=1)
            values = tokens.astype(np.float64)
            integer_mask = np.strings.isdigit(tokens) | (column_dtypes[name].kind != "f")
            integers = np.where(integer_mask, values, 0).astype(np.int64).astype("<u4")
            columns[name] = np.where(integer_mask, integers, values.astype("<f4").view("<u4"))
            if nan_count := np.count_nonzero(np.isnan(values)):
                notes.append(f"{nan_count:,} packed colors were saved as nan, and are lost")
    return columns


def _read_compressed(file: BinaryIO, dtype: np.dtype, point_count: int) -> Columns:
    """Read one LZF block, which stores the fields one after another."""
    data = b""
    if point_count:
        compressed_size, size = struct.unpack("<II", file.read(8).ljust(8, b"\0"))
        capacity = min(size, compressed_size * MAX_LZF_COMPRESSION_RATIO) // dtype.itemsize
        validate_point_count(point_count, capacity)
        compressed = file.read()[:compressed_size]
        if len(compressed) < compressed_size:
            raise ReadError(f"truncated: it has {len(compressed):,} of {compressed_size:,} compressed bytes")
        data = lzf.decompress(compressed, size) or b""
        if len(data) != point_count * dtype.itemsize:
            raise ReadError(f"corrupt: its data does not decompress to the declared {point_count:,} points")
    return {
        name: np.frombuffer(data, field_dtype, point_count, offset * point_count)
        for name, (field_dtype, offset, *_) in (dtype.fields or {}).items()
    }
