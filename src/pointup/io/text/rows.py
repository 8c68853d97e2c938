"""Lines of numbers, for the formats that have an ASCII form."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, TextIO

import numpy as np

from pointup.cloud import Array
from pointup.errors import ReadError
from pointup.io.columns import Columns, unpack_records
from pointup.io.precision import MAX_ROUNDING_ERROR, compute_float32_error, is_lossless_cast

MAX_LINE_LENGTH = 100_000  # bytes
MAX_HEADER_LINES = 10_000


def read_text_bytes(file: BinaryIO) -> bytes:
    """Read the rest of `file`, which must be text within MAX_LINE_LENGTH."""
    data = file.read()
    if b"\0" in data:
        raise ReadError("is binary or UTF-16, where text was expected; save it as UTF-8")
    for start in range(0, len(data) - MAX_LINE_LENGTH, MAX_LINE_LENGTH // 10):
        if all(data.find(newline, start, start + MAX_LINE_LENGTH) < 0 for newline in b"\n\r"):
            raise ReadError(f"has a line longer than the limit of {MAX_LINE_LENGTH:,} characters")
    return data


def open_text(data: bytes) -> TextIO:
    """Decode `data`, with any line endings. Bytes that are not UTF-8 are carried through unchanged."""
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="surrogateescape")


def read_nonblank_lines(file: BinaryIO) -> list[str]:
    """Read the rest of `file` as lines, except blank ones."""
    return list(filter(str.strip, open_text(read_text_bytes(file))))


def iter_header_tokens(file: BinaryIO) -> Iterator[list[str]]:
    """Yield the tokens of each header line, leaving `file` at the byte after the last line consumed."""
    for _ in range(MAX_HEADER_LINES):
        line = file.readline(MAX_LINE_LENGTH)
        if tokens := open_text(line).read().split():
            yield tokens
        if not line.endswith(b"\n"):
            break
    raise ReadError("truncated or corrupt: its header does not end, or its lines end in CR alone")


def parse_numbers(lines: Sequence[str], width: int | None = None) -> Array:
    """Parse N `lines` of space-separated numbers into (N, width) float64."""
    if not lines:
        return np.empty((0, width or 3))
    width = width or len(lines[0].split())
    try:
        return np.loadtxt(lines, comments=None, ndmin=2).reshape(len(lines), width)
    except ValueError as error:
        for number, line in enumerate(lines, 1):
            if (count := len(line.split())) != width:
                raise ReadError(
                    f"truncated or corrupt: point {number:,} has {count} values, not {width}"
                ) from None
        raise ReadError(f"has a value that is not a number: {error}") from None


def parse_typed_columns(lines: Sequence[str], dtype: np.dtype) -> Columns:
    """Parse `lines` into the fields of the declared `dtype`, or into float64 where they would lose digits."""
    names = dtype.names or ()
    columns = None
    with suppress(ValueError):  # float64 cannot hold every 64-bit integer
        wide_dtype = [(name, "f8" if dtype[name].kind == "f" else f"{dtype[name].kind}8") for name in names]
        columns = unpack_records(np.loadtxt(lines, wide_dtype, comments=None, ndmin=1)) if lines else None
    columns = columns or dict(zip(names, parse_numbers(lines, len(names)).T, strict=True))
    for name, values in columns.items():
        is_close = (
            dtype[name].kind == "f"
            and compute_float32_error(values[np.isfinite(values)]) <= MAX_ROUNDING_ERROR
        )
        if is_close or is_lossless_cast(values, dtype[name]):
            columns[name] = values.astype(dtype[name])
    return columns
