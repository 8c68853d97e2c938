"""Leica's PTX: organized scans, each after ten header lines that give its size and pose."""

from pathlib import Path

import numpy as np

from pointup.cloud import PointCloud
from pointup.errors import ReadError
from pointup.io.columns import validate_point_count
from pointup.io.fields import NORMAL, RGB, XYZ
from pointup.io.scans import Scan, merge_scans
from pointup.io.text.rows import parse_numbers, read_nonblank_lines

COLUMN_NAMES = (*XYZ, "intensity", *RGB, *NORMAL)
HEADER_WIDTHS = [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]  # columns, rows, position, three axes, a 4 x 4 matrix


def read(path: Path) -> PointCloud:
    with path.open("rb") as file:
        lines = read_nonblank_lines(file)
    scans: list[Scan] = []
    start = 0
    while start < len(lines):
        header = [line.split() for line in lines[start : start + len(HEADER_WIDTHS)]]
        if list(map(len, header)) != HEADER_WIDTHS:
            raise ReadError(f"truncated or corrupt: scan {len(scans) + 1} lacks the ten PTX header lines")
        start += len(header)
        point_count = int(header[0][0]) * int(header[1][0])
        validate_point_count(point_count, len(lines) - start)
        scans.append(_parse_scan(lines[start : start + point_count], header))
        start += point_count
    return merge_scans(scans, [])


def _parse_scan(lines: list[str], header: list[list[str]]) -> Scan:
    # Some scanners omit the color of the directions that gave no return.
    width = max((len(line.split()) for line in lines[:: max(len(lines) // 1000, 1)]), default=3)
    if width not in (3, 4, 7, 10):
        raise ReadError(f"has {width} values for a point; expected 4 or 7")
    try:
        table = parse_numbers(lines, width)
    except ReadError:
        zeros = " ".join("0" * width)
        table = parse_numbers([zeros if _is_no_return(line) else line for line in lines], width)
    table[~table[:, :3].any(axis=1), :3] = np.nan
    transform = np.array(header[6:], dtype=np.float64)  # acts on row vectors
    return Scan(dict(zip(COLUMN_NAMES, table.T, strict=False)), transform.T[:3])


def _is_no_return(line: str) -> bool:
    tokens = line.split()
    return len(tokens) >= 3 and not "".join(tokens[:3]).strip("-0.")
