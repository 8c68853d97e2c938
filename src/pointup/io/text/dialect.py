"""How a text table is written: its delimiter, its numbers, and the lines above its first point."""

import csv
import math
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

from pointup.errors import ReadError
from pointup.io.fields import XYZ, match_fields
from pointup.io.text.rows import MAX_HEADER_LINES

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!")
COMMENT = re.compile(rf"\s*(?!{'|'.join(SPREADSHEET_ERRORS)})(#|//|%)\s*")
BLANK = ' \t\n\xa0,;|"`\x1a'  # a line of only these characters is empty
MISSING = {"", "na", "n/a", "null", "none", "-", *map(str.lower, SPREADSHEET_ERRORS)}
COMMA_NUMBER = re.compile(r"[-+\u2212]?[\d.]*,\d+([eE][-+]?\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a decimal mark or a thousands separator
GROUPED_NUMBER = {
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{separator}' \xa0\u2019\u202f]\d{{3}})+([{decimal}]\d*)?")
    for decimal, separator in (".,", ",.")
}
NUMBER_LIKE = re.compile(r"\W*(\d[\d\W]*(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)  # even if malformed
SAMPLE_LINE_COUNT = 200


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of spaces and tabs
    decimal: str = "."
    comment: str = ""  # the prefix of the line of names
    has_count: bool = False  # whether a line gives the number of points


class TextHeader(NamedTuple):
    line_count: int  # above the first point
    name_line: str  # empty if there is none
    names: list[str]
    dialect: Dialect
    declared_count: int  # the sum of the count lines
    sample: list[list[str]]  # the cells of the first points


def parse_header(lines: Iterable[str], has_names: bool, notes: list[str]) -> TextHeader:
    """Parse `lines` up to the first points. `has_names` is true if the user names the columns."""
    lines, above, line_count, first_line = iter(lines), list[str](), 0, ""
    for line in lines:
        if _is_point(line, has_names):
            first_line = line.rstrip("\n")
            break
        line_count += 1
        if line.strip(BLANK):
            above.append(line.rstrip("\n"))
            has_names = has_names or _has_axis_names(above[-1])
        if len(above) > MAX_HEADER_LINES:
            raise ReadError(f"has no x, y and z in its first {MAX_HEADER_LINES:,} lines")
    texts = [line for line in above if not is_count(line)]
    counts = [int(line.strip(BLANK)) for line in above if is_count(line)]
    name_line = _find_name_line(texts, first_line)
    titles = [line for line in texts if line is not name_line]
    if not first_line and (len(counts) > 1 or not all(map(COMMENT.match, titles))):
        raise ReadError(f"holds no rows of x, y and z; it starts with {above[0][:60]!r}")
    if titles:
        notes.append(f"skipped the text above the points, down to {titles[-1][:60]!r}")

    delimiter = _detect_delimiter(first_line or name_line)
    if name_line.count("\t") == first_line.count("\t") >= 2 and _detect_delimiter(name_line.strip()) == "\t":
        delimiter = "\t"  # here a run of tabs is empty cells
    sample_lines = [line for line in (first_line, *islice(lines, SAMPLE_LINE_COUNT)) if _is_point(line, True)]
    sample = [split_cells(line, delimiter) for line in sample_lines]
    decimal = _detect_decimal([cell.strip() for row in sample for cell in row], notes)
    has_decimal_mark = decimal == "," or "." in "".join(sample_lines)
    if first_line.count(",") >= 5 and not (has_names or name_line or has_decimal_mark):
        raise ReadError(
            f"the commas in line {line_count + 1} ({first_line[:60]!r}) may be separators or decimal marks;"
            " save it with semicolons, or name its columns with --columns"
        )
    comment = match[0] if (match := COMMENT.match(name_line)) else ""
    dialect = Dialect(delimiter, decimal, comment, has_count=bool(counts))
    return TextHeader(line_count, name_line, _split_names(name_line), dialect, sum(counts), sample)


def split_cells(line: str, delimiter: str, next_lines: Iterable[str] | None = None) -> list[str]:
    """Split `line`. With `next_lines`, a quoted cell may continue there; a stray quote raises csv.Error."""
    if '"' not in line and (delimiter == " " or " " not in line):
        return line.rstrip("\n").split(None if delimiter == " " else delimiter)
    line = line.replace("\t", " ").strip(" \n") + "\n" if delimiter == " " else line
    lines, is_strict = chain([line], next_lines or ()), next_lines is not None
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict), [])


def _split_names(line: str) -> list[str]:
    line = line[match.end() :] if (match := COMMENT.match(line)) else line
    delimiter = _detect_delimiter(line)
    if delimiter == " " and '"' not in line:
        line = re.sub(r" +(?=[(\[])", "", line)  # a unit belongs to the name before it
    return [name.strip() for name in split_cells(line.rstrip(BLANK.replace('"', "")), delimiter)]


def is_count(line: str) -> bool:
    return line.strip(BLANK).isdecimal()


def parse_number(cell: str, decimal: str = ".") -> float | None:
    """Parse `cell`, giving NaN for a missing value, and None for text or an ambiguous thousands separator."""
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    if grouped := GROUPED_NUMBER[decimal].fullmatch(cell):
        if AMBIGUOUS_NUMBER.fullmatch(cell):
            return None
        cell = cell.replace(grouped[1][0], "")
    try:
        return float(cell.replace(",", ".")) if "_" not in cell and cell.isascii() else None
    except ValueError:
        return math.nan if cell.lower() in MISSING else None


def _detect_decimal(cells: list[str], notes: list[str]) -> str:
    comma_cells = list(filter(COMMA_NUMBER.fullmatch, cells))
    period_count = sum("." in cell and parse_number(cell) is not None for cell in cells)
    is_ambiguous = all(map(AMBIGUOUS_NUMBER.fullmatch, comma_cells))
    if not comma_cells or period_count > (0 if is_ambiguous else len(comma_cells)):
        return "."
    if is_ambiguous:
        notes.append(f"the comma in numbers such as {comma_cells[0]} was taken as a decimal mark")
    return ","


def _detect_delimiter(line: str) -> str:
    line = re.sub(r'"[^"]*"', "0", line).strip(" \n")
    number_counts = {mark: sum(map(bool, map(NUMBER_LIKE.fullmatch, line.split(mark)))) for mark in ",;\t|"}
    for delimiter in ";\t|":
        if line.count(delimiter) >= 2 and number_counts[delimiter] >= min(number_counts[","], 2):
            # Tabs that only align columns may come in runs, or mixed with spaces.
            return " " if delimiter == "\t" and re.search(r"\t\t|\d +[-\d]", line) else delimiter
    tokens = line.split()
    has_decimal_commas = len(tokens) >= 3 and all(
        COMMA_NUMBER.fullmatch(token) for token in tokens if "," in token
    )
    return "," if "," in line and not has_decimal_commas else " "


def _find_name_line(lines: list[str], first_point: str) -> str:
    """Find which of the `lines` above the first point names the columns, or return an empty string."""
    delimiter = _detect_delimiter(first_point)
    width = len(split_cells(first_point, delimiter))
    for line in filter(_has_axis_names, reversed(lines)):
        names = _split_names(line)
        is_sentence = _detect_delimiter(line) == " " and names[0] not in match_fields(names, XYZ).values()
        if len(names) == width or not is_sentence:
            return line
    # Unknown names may put the axes in any order, so they must not be taken for a title.
    if lines and not COMMENT.match(lines[-1]) and _detect_delimiter(lines[-1]) == delimiter != " ":
        names = split_cells(lines[-1], delimiter)
        return lines[-1] if all(names) and len(names) == width else ""
    return ""


def _is_point(line: str, has_names: bool) -> bool:
    """Return whether `line` is meant as a point, even a malformed one: those must not be taken for titles."""
    cells = [cell for cell in split_cells(line, _detect_delimiter(line)) if cell.strip()]
    numeric_count = sum(map(bool, map(NUMBER_LIKE.fullmatch, cells)))
    return numeric_count >= 2 and (has_names or 2 * numeric_count >= len(cells)) and not COMMENT.match(line)


def _has_axis_names(line: str) -> bool:
    return len(match_fields(_split_names(line), XYZ)) == 3
