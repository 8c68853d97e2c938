"""Tables that do not name their columns: what the contents prove, and what the user must specify."""

from collections.abc import Mapping, Sequence

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import ReadError
from pointup.io.color import is_mostly_true
from pointup.io.columns import MISSING_COLOR_FLAG, Columns, Layout
from pointup.io.fields import NORMAL, RGB, XYZ, resolve_names

# What may follow x y z, by the table's width: c is a color, n a normal, and . a single value.
ARRANGEMENTS = {4: ".", 6: "n c", 7: ".n n. .c c.", 9: "cn nc", 10: ".cn c.n cn."}
SAMPLE_ROW_COUNT = 20_000


def infer_names(table: Sequence[Array], is_pts: bool = False) -> list[str]:
    """Infer names for the (N,) columns of `table`. Those left open are column_4, column_5 and so on.

    Integers may be labels, which must not be interpolated: they are intensity only in PTS or before a color.
    """
    table = [column[:: max(len(column) // SAMPLE_ROW_COUNT, 1)] for column in table]
    defaults = [*XYZ, *(f"column_{index + 1}" for index in range(3, len(table)))]
    options = [option for option in ARRANGEMENTS.get(len(table), "").split() if _is_consistent(table, option)]
    options = [option for option in options if "n" in option] or options  # unit length is stronger evidence
    if len(options) > 1 and is_pts:
        options = [option for option in options if option[0] == "."]
    elif options == [".c", "c."] and is_mostly_true(table[6] == 255):
        return [*XYZ, *RGB, "alpha"]
    elif options == [".c", "c."]:
        options = [option for option in options if _is_correlated(table[3 + option.index("c") :][:3])]
    if len(options) != 1:
        return defaults
    names = list(XYZ)
    for symbol in options[0]:
        names += {"c": RGB, "n": NORMAL, ".": [defaults[len(names)]]}[symbol]
    if options[0][0] == "." and (is_pts or "c" in options[0] or not is_integral(table[3])):
        names[3] = "intensity"
    return names


def name_columns(
    table: Sequence[Array], names: Sequence[str] | None, notes: list[str], is_pts: bool = False
) -> Columns:
    """Pair the (N,) columns of `table` with `names` or, without those, with inferred ones."""
    if len(table) < 3:
        raise ReadError(f"has {len(table)} columns, and a point needs x, y and z")
    if names is None:
        if _has_index_column(table):
            raise ReadError("its first column counts the rows; name the columns, as in --columns id,x,y,z")
        if len(names := infer_names(table, is_pts)) > 3:
            notes.append(f"its columns were taken as {','.join(names)[:100]}; --columns names them otherwise")
    elif len(names) != len(table):
        raise ReadError(f"has {len(table)} columns, and --columns names {len(names)}")
    return dict(zip(names, table, strict=True))


def list_positional_attributes(cloud: PointCloud) -> list[str]:
    """List the attributes for a table without names: those of the input table, or the conventional ones."""
    if isinstance(cloud.header, Layout) and not cloud.header.has_names:
        return [name for name in cloud.attributes if name not in ("synthetic", MISSING_COLOR_FLAG)]
    return [name for name in ("intensity", "color", "normal") if name in cloud.attributes]


def is_ambiguous(columns: Mapping[str, Array], is_pts: bool = False) -> bool:
    """Return whether `columns`, written without their names, would be read as something else."""
    table = list(columns.values())
    if any(column.dtype.kind not in "iuf" for column in table) or _has_index_column(table):
        return True
    return infer_names(table, is_pts) != list(resolve_names(columns))


def format_columns_hint(columns: Mapping[str, Array]) -> str:
    return f"the file does not name its columns: read it with --columns {','.join(columns)}"


def is_integral(values: Array) -> bool:
    return is_mostly_true(values == np.round(values))


def is_in_range(values: Array, max_value: float) -> bool:
    return is_mostly_true((values >= 0) & (values <= max_value))


def is_8_bit(values: Array) -> bool:
    """Return whether the bulk of `values` are integers up to 255, or 255ths of 1."""
    levels = values.clip(-1, 2) * 255.0
    if is_in_range(values, 1) and is_mostly_true(np.abs(levels - np.round(levels)) < 0.02):
        return True
    return is_in_range(values, 255) and is_integral(values)


def _has_index_column(table: Sequence[Array]) -> bool:
    """Return whether the first column is a point number, as in a surveyor's list, rather than x."""
    first = table[0]
    return len(table) > 3 and len(first) > 2 and bool((first[1:] > first[:-1]).all()) and is_integral(first)


def _is_consistent(table: Sequence[Array], arrangement: str) -> bool:
    start = 3
    for symbol in arrangement:
        if symbol != ".":
            vectors = np.stack(table[start : start + 3], axis=1, dtype=np.float64)
            vectors = vectors[(np.abs(vectors) < 1e30).all(axis=1)]
            lengths = np.linalg.norm(vectors, axis=1)
            is_normal = is_mostly_true((np.abs(lengths - 1) < 0.02) | (lengths == 0))
            is_label = is_integral(vectors) and is_in_range(vectors, 31)  # flags, returns or classes
            if not (is_normal if symbol == "n" else is_8_bit(vectors) and not (is_normal or is_label)):
                return False
        start += 1 if symbol == "." else 3
    return True


def _is_correlated(channels: Sequence[Array]) -> bool:
    """Return whether the three `channels` vary together, as those of a photograph do."""
    values = np.nan_to_num(np.array(channels, np.float64)).clip(0, 255)
    return bool(np.ptp(values, axis=1).all() and np.corrcoef(values).min() > 0.75)
