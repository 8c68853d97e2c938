"""Text tables (.xyz, .txt, .csv, .asc, .pts) as clouds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count, islice, repeat
from pathlib import Path

import numpy as np
import orjson

from pointup.cloud import Array, PointCloud
from pointup.crs import WGS84
from pointup.errors import ReadError
from pointup.io.color import (
    convert_intensities,
)
from pointup.io.columns import Columns, Layout, WriteReport, cloud_to_columns, columns_to_cloud, get_layout
from pointup.io.fields import INTENSITY_RANGES, NORMAL, RGB, XYZ, normalize_name, resolve_names
from pointup.io.precision import cast_losslessly
from pointup.io.text import column_inference
from pointup.io.text.dialect import Dialect
from pointup.io.text.parser import TableParser
from pointup.io.text.rows import read_text_bytes

FORMULA = re.compile(r"\s*([=@]|[-+](?![\d.,]*$))")  # a spreadsheet would evaluate such a cell
TEXT_KINDS = "OUT"  # NumPy kinds
WRITE_ROW_COUNT = 20_000

flatten_cloud = partial(cloud_to_columns, dtype_kinds="biuf" + TEXT_KINDS, illegal_pattern=r"[^\S ]|\0")


def read(path: Path, names: list[str] | None) -> PointCloud:
    with path.open("rb") as file:
        return _build_cloud(TableParser(read_text_bytes(file), names), path.suffix.lower())


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    suffix, layout = path.suffix.lower(), get_layout(path, cloud)
    dialect = Dialect("," if suffix == ".csv" else " ", has_count=suffix == ".pts")
    names = column_inference.list_positional_attributes(cloud)
    has_names = suffix == ".csv" or bool(set(cloud.attributes) - {*names, "synthetic"})
    if layout:
        dialect, has_names = layout.details[0].header.dialect, layout.has_names
        report.stored |= {"crs"} if cloud.crs == _infer_crs(layout.column_names) else set()
    elif suffix == ".pts":
        names, has_names = ["intensity", "color"], False
        if set(names) & set(cloud.attributes):  # color requires an intensity before it
            values = cloud.attributes.get("intensity", np.zeros(len(cloud)))
            intensity = convert_intensities(values, INTENSITY_RANGES["pts"], report.notes)
            cloud = replace(cloud, attributes=cloud.attributes | {"intensity": intensity})
    if not (has_names if layout else suffix == ".csv"):
        dialect = dialect._replace(comment="# ")  # programs that expect only numbers skip a comment
    names += cloud.attributes if has_names else []
    columns = flatten_cloud(cloud, report, layout, attribute_names=names)
    if suffix != ".pts":
        has_names = has_names or column_inference.is_ambiguous(columns)
    elif not has_names and column_inference.is_ambiguous(columns, is_pts=True):
        report.notes.append(column_inference.format_columns_hint(columns))

    typed_blocks = _iter_typed_cells(layout, columns) if layout else repeat({})
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.write(f"{len(cloud)}\n" if dialect.has_count else "")
        if has_names:  # a reader detects the delimiter from this line, so every candidate is quoted
            name_cells = _quote_cells(_escape_formulas(list(columns), report), " ,;|")
            file.write(dialect.comment + dialect.delimiter.join(name_cells) + "\n")
        for start in range(0, len(cloud), WRITE_ROW_COUNT):
            rows = slice(start, start + WRITE_ROW_COUNT)
            block = {name: _format_cells(values[rows], dialect, report) for name, values in columns.items()}
            for name, (cells, changed_indices) in next(typed_blocks).items():
                for index in changed_indices:
                    cells[index] = block[name][index]
                block[name][: len(cells)] = cells
            file.write("\n".join(map(dialect.delimiter.join, zip(*block.values(), strict=True))) + "\n")


def _build_cloud(parser: TableParser, suffix: str) -> PointCloud:
    table = parser.parse_columns()
    notes, names = list(dict.fromkeys(parser.notes)), parser.list_names(table)
    if not names:
        parser.reject_text(table, "; --columns names the columns of such a table")
    columns = column_inference.name_columns(list(table.values()), names, notes, is_pts=suffix == ".pts")
    column_indices, column_names = dict(zip(columns, table, strict=True)), resolve_names(columns)
    if not set(XYZ) <= set(column_names):
        raise ReadError(f"its columns ({', '.join(columns)[:100]}) lack x, y or z; name them with --columns")
    vectors = [name for vector in (XYZ, RGB, NORMAL) if set(vector) <= set(column_names) for name in vector]
    for standard, name in column_names.items():
        index, values = column_indices[name], columns[name]
        if standard in (*vectors, "intensity", "synthetic"):
            parser.reject_text({index: values})
        elif names and standard != "classification" and parser.is_zero_padded(index):
            values = columns[name] = np.array([row[index] for _, row in parser.iter_rows()], object)
        if standard not in vectors and values.dtype.kind in "if":
            integers = cast_losslessly(values, ("i4", "i8"))  # counts and labels
            columns[name] = values if integers is None else integers
    layout = Layout(suffix, has_names=bool(parser.header.names), details=(parser, column_indices))
    return columns_to_cloud(columns, notes, layout=layout, crs=_infer_crs(column_names))


def _infer_crs(column_names: dict[str, str]) -> str | None:
    return WGS84 if normalize_name(column_names["x"]).startswith(("lon", "lng")) else None


def _iter_typed_cells(layout: Layout, columns: Columns) -> Iterator[dict[str, tuple[list[str], Array]]]:
    """Yield, for each block and numeric column, the input's cells and the indices of changed values."""
    parser, column_indices = layout.details
    cloud = _build_cloud(parser, layout.suffix)  # parsed again, as the caller may have edited its arrays
    valid_mask = np.isfinite(cloud.points).all(axis=1)
    original = flatten_cloud(cloud.select(valid_mask), WriteReport(), layout)
    names = [name for name in column_indices if name in original and name in columns]
    names = [name for name in names if original[name].dtype.kind != "O" and columns[name].dtype.kind in "iuf"]
    rows, delimiter = compress(parser.iter_rows(), valid_mask), parser.header.dialect.delimiter
    for start in count(0, WRITE_ROW_COUNT):
        row_count = len(next(iter(columns.values()))[start : start + WRITE_ROW_COUNT])
        cells, block = [cell for _, row in islice(rows, row_count) for cell in row], {}
        for name in names:
            typed_cells = _quote_cells(cells[column_indices[name] :: parser.width], delimiter)
            new, old = (table[name][start : start + len(typed_cells)] for table in (columns, original))
            block[name] = typed_cells, np.flatnonzero((new != old) & ~(np.isnan(new) & np.isnan(old)))
        yield block


def _format_cells(values: Array, dialect: Dialect, report: WriteReport) -> list[str]:
    """Format numbers in the fewest digits that parse back exactly, and quote text where needed."""
    if values.dtype.kind in TEXT_KINDS:
        cells = _escape_formulas(list(map(str, values.tolist())), report)
        return _quote_cells(cells, dialect.delimiter + ";|")
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    cells = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:-1].split(",")
    for index in np.flatnonzero(~np.isfinite(values)):  # JSON has no notation for these
        cells[index] = str(values[index])
    if dialect.decimal != ".":
        cells = _quote_cells([cell.replace(".", dialect.decimal) for cell in cells], dialect.delimiter)
    return cells


def _escape_formulas(cells: list[str], report: WriteReport) -> list[str]:
    escaped = ["'" + cell if FORMULA.match(cell) else cell for cell in cells]
    if escaped != cells:
        report.notes.append("text that a spreadsheet would run as a formula is written after an apostrophe")
    return escaped


def _quote_cells(cells: list[str], delimiters: str) -> list[str]:
    """Quote the cells that contain one of `delimiters`, or would otherwise not be read back as they are."""
    special = r"\s|\0(\0|$)" if " " in delimiters else r"[\t\r\n]|\0 "
    needs_quotes = re.compile(rf'["{delimiters}]|\0(#|//|%)|{special}').search  # NUL marks a cell's start
    if not needs_quotes("\0" + "\0".join(cells)):
        return cells
    return ['"' + cell.replace('"', '""') + '"' if needs_quotes("\0" + cell) else cell for cell in cells]
