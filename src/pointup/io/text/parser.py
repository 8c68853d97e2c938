"""Parsing the rows of a text table into columns."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, islice, takewhile
from operator import is_not

import numpy as np

from pointup.cloud import Array
from pointup.errors import ReadError
from pointup.io.columns import unpack_records, validate_point_count
from pointup.io.fields import make_unique_name
from pointup.io.text.dialect import BLANK, COMMENT, is_count, parse_header, parse_number, split_cells
from pointup.io.text.rows import open_text

TOTALS = re.compile(r"\W*(grand )?(total|sum)\b", re.IGNORECASE)
INTEGER = re.compile(r"\s*[-+]?\d+\s*")
FLOAT = re.compile(r"\s*[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)\s*", re.IGNORECASE)
# In cells that each follow a NUL: NumPy accepts unclosed quotes, and takes comments and totals for text.
IRREGULAR_TEXT = re.compile(r"\n|\0([ #%]|//|(?i:grand|total|sum))")

Table = dict[int, Array]  # columns by index. Text is held as objects, so that one long cell pads no other.


class TableParser:
    """The bytes of a table, with its parsed header."""

    def __init__(self, data: bytes, user_names: list[str] | None) -> None:
        self.data, self.user_names, self.notes = data, user_names, list[str]()
        self.header = parse_header(open_text(data), bool(user_names), self.notes)
        first_row = self.header.sample[0] if self.header.sample else user_names or "xyz"
        self.width = max(len(first_row), len(self.header.names))
        # A row may omit trailing text cells, unless there are too many names for every row.
        numeric_indices = [index for index, cell in enumerate(first_row) if FLOAT.fullmatch(cell)]
        has_full_row = any(len(row) >= self.width for row in self.header.sample)
        self.min_width = max(numeric_indices, default=0) + 1 if has_full_row else self.width

    def parse_columns(self) -> Table:
        """Parse all columns, except empty ones with no name, which spreadsheets save around a table."""
        if (columns := self._parse_regular_rows()) is None:
            cells = [cell for _, row in self.iter_rows() for cell in row]
            columns = [self._parse_cells(cells[index :: self.width]) for index in range(self.width)]
        table, names = dict(enumerate(columns)), dict(enumerate(self.user_names or self.header.names))
        for index, values in enumerate(columns):
            if not names.get(index) and values.dtype == float and len(values) and np.isnan(values).all():
                del table[index]
        return table

    def list_names(self, table: Table) -> list[str] | None:
        """List distinct names for the columns of `table`, if the user or the file gives them."""
        if self.user_names or not self.header.names:
            return self.user_names
        if max(table) >= (name_count := len(self.header.names)):
            raise ReadError(
                f"line {self.header.line_count + 1} has {max(table) + 1} values under {name_count} names;"
                " decimal commas need another separator, and --columns names the columns anew"
            )
        names: list[str] = []
        for index in table:
            names.append(make_unique_name(self.header.names[index] or f"column_{index + 1}", names))
        return names

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each point, skipping other lines."""
        header, delimiter = self.header, self.header.dialect.delimiter
        lines = islice(enumerate(open_text(self.data), 1), header.line_count, None)
        next_lines = (line for _, line in lines)  # a quoted cell may continue there
        last_line = open_text(self.data[-2000:]).read().rstrip(BLANK).rpartition("\n")[2]
        declared_count, row_count = header.declared_count, 0
        for number, line in lines:
            if not line[0].isdigit():
                if not line.strip(BLANK) or line.strip() == header.name_line.strip():
                    continue
                if COMMENT.match(line):
                    self.notes.append("skipped the lines among the points that start with #, // or %")
                    continue
                if line.rstrip(BLANK) == last_line and row_count and TOTALS.match(line):
                    self.notes.append(f"skipped the row of totals, {last_line[:60]!r}")
                    continue
            if header.dialect.has_count and is_count(line):  # a .pts file has one above each scan
                declared_count += int(line.strip(BLANK))
                continue
            try:
                row = split_cells(line, delimiter, next_lines)
            except csv.Error:
                raise ReadError(f"line {number} has a quote that does not close its cell") from None
            if len(row) != self.width:
                row = line.split() if len(row) < self.min_width and delimiter == "\t" else row
                if len(row) < self.min_width or "".join(row[self.width :]).strip():
                    cause = "" if line.endswith("\n") else "truncated: "
                    raise ReadError(f"{cause}line {number} has {len(row)} values, not {self.width}")
                row = row[: self.width] + [""] * (self.width - len(row))
            row_count += 1
            yield number, row
        if header.dialect.has_count:
            validate_point_count(declared_count, row_count, exact=True)

    def is_zero_padded(self, index: int) -> bool:
        """Return whether column `index` holds codes such as 007, judging by the first rows."""
        return any(re.fullmatch(r"0\d+", row[index]) for row in self.header.sample if index < len(row))

    def reject_text(self, table: Table, hint: str = "") -> None:
        """Raise ReadError, naming the first cell that is not a number, if a column of `table` is text."""
        for index in (index for index, values in table.items() if values.dtype.hasobject):
            for number, row in self.iter_rows():
                if parse_number(cell := row[index], self.header.dialect.decimal) is None:
                    if re.fullmatch(r"[-+]?\d{1,3}([,.'\s]\d{2,3})+([,.]\d+)?", cell):
                        hint = "; save numbers without thousands separators"
                    raise ReadError(f"line {number}, column {index + 1}: {cell[:40]!r} is not a number{hint}")

    def _parse_regular_rows(self) -> list[Array] | None:
        """Parse with NumPy's C parser, or return None if a line is not like the first ones."""
        header, data, (delimiter, decimal, *_) = self.header, self.data, self.header.dialect
        if {len(row) for row in header.sample} != {self.width}:
            return None
        dtypes = ",".join(
            "i8" if all(map(INTEGER.fullmatch, cells)) else "f8" if all(map(FLOAT.fullmatch, cells)) else "O"
            for cells in zip(*header.sample, strict=True)
        )
        if decimal != ".":  # a period may then be a thousands separator
            if delimiter == decimal or "O" in dtypes or re.search(rb"\.(?<=\d\.)\d{3}", data):
                return None
            data = data.replace(b",", b".")
        load = partial(np.loadtxt, delimiter=delimiter.strip(" ") or None, quotechar='"', comments=None)
        # Integers parse faster than floats, but fractions may follow them. Long ones must stay exact.
        has_long_integer = any(len(cell) > 15 and INTEGER.fullmatch(cell) for cell in header.sample[-1])
        for dtype in dict.fromkeys([dtypes, dtypes if has_long_integer else dtypes.replace("i8", "f8")]):
            with suppress(ValueError):
                records = load(open_text(data), dtype, skiprows=header.line_count, ndmin=1)
                columns = list(unpack_records(records).values())
                for index in (index for index, values in enumerate(columns) if values.dtype.hasobject):
                    if IRREGULAR_TEXT.search("\0" + "\0".join(set(cells := columns[index].tolist()))):
                        return None
                    columns[index] = self._parse_cells(cells)
                return None if header.dialect.has_count and len(records) != header.declared_count else columns
        return None

    def _parse_cells(self, cells: Sequence[str]) -> Array:
        """Parse a column into float64, or 64-bit integers if it needs them, or else keep it as text."""
        decimal, text = self.header.dialect.decimal, "\0".join(cells)
        values = np.empty(0)
        if FLOAT.match(text) and text.isascii() and "_" not in text and (decimal == "." or "." not in text):
            with suppress(ValueError):  # plain numbers convert in one call
                values = np.array(text.replace(decimal, ".").split("\0"), float)
        if len(values) < len(cells):
            numbers = list(takewhile(partial(is_not, None), (parse_number(cell, decimal) for cell in cells)))
            if len(values := np.array(numbers, float)) < len(cells):
                return np.array(cells, object)
        present_cells = compress(cells, ~np.isnan(values))
        if (np.abs(values) >= 2**53).any() and all(map(INTEGER.fullmatch, present_cells)):
            for dtype in (np.int64, np.uint64):
                with suppress(OverflowError, ValueError):
                    return np.array(list(map(int, cells)), dtype)
            return np.array(cells, object)  # no integer type has a missing value, or so many digits
        return values
