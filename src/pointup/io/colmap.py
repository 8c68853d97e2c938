"""The points of a COLMAP model: points3D.bin or points3D.txt."""

from pathlib import Path

import numpy as np

from pointup.cloud import PointCloud
from pointup.errors import ReadError
from pointup.io.columns import Columns, Layout, columns_to_cloud, unpack_records, validate_point_count
from pointup.io.fields import NORMAL, RGB, XYZ
from pointup.io.text.rows import parse_typed_columns, read_nonblank_lines

# Each record is followed by its track: pairs of an image index and a feature index.
POINT_DTYPE = np.dtype(
    [("id", "<u8"), *((axis, "<f8") for axis in XYZ), *((channel, "u1") for channel in RGB), ("error", "<f8")]
)
FIELD_COUNT = 8
WORD_SIZE = 8  # bytes in a count, and in a pair of a track
# The PLY properties that Gaussian splatting trainers load.
SPLATTING_LAYOUT = Layout(".ply", {name: name for name in (*XYZ, *NORMAL, *RGB)})


def read(path: Path) -> PointCloud:
    columns = _read_binary(path) if path.suffix == ".bin" else _read_text(path)
    del columns["id"]
    return columns_to_cloud(columns, ["dropped the points' ids and image tracks"], header=SPLATTING_LAYOUT)


def _read_binary(path: Path) -> Columns:
    data, records, offset = path.read_bytes(), bytearray(), WORD_SIZE
    while (track_offset := offset + POINT_DTYPE.itemsize) + WORD_SIZE <= len(data):
        records += data[offset:track_offset]
        track_length = int.from_bytes(data[track_offset : track_offset + WORD_SIZE], "little")
        offset = track_offset + WORD_SIZE * (1 + track_length)
    if offset != len(data):
        raise ReadError("truncated, or not a COLMAP file: it ends inside a point")
    declared_count = int.from_bytes(data[:WORD_SIZE], "little")
    validate_point_count(declared_count, len(records) // POINT_DTYPE.itemsize, exact=True)
    return unpack_records(np.frombuffer(records, POINT_DTYPE))


def _read_text(path: Path) -> Columns:
    with path.open("rb") as file:
        rows = [line.split() for line in read_nonblank_lines(file) if not line.lstrip().startswith("#")]
    if any(len(row) < FIELD_COUNT or len(row) % 2 for row in rows):
        raise ReadError("truncated, or not a COLMAP file: expected id x y z r g b error, then pairs")
    return parse_typed_columns([" ".join(row[:FIELD_COUNT]) for row in rows], POINT_DTYPE)
