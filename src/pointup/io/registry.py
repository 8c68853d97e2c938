"""Reading and writing point cloud files. Each format's module is imported on first use."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import PointCloud
from pointup.crs import LOCAL_CRS, assign_crs
from pointup.errors import InputError, MissingExtraError, PointupError, ReadError, WriteError
from pointup.io.atomic import lock_output, validate_output_path, validate_overwrite, write_atomically
from pointup.io.chunks import ChunkedCloud, ChunkReader, ChunkSource, MapFunction
from pointup.io.columns import Columns, WriteReport, get_grid_shape, list_metadata

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Format:
    module: str  # has read(path) and, unless read-only, write(path, cloud, report)
    takes_columns: bool = False  # has read(path, names), as the file may not name its columns
    is_chunked: bool = (
        False  # has open_reader(path) -> ChunkReader | None, and its `write` takes a ChunkedCloud
    )
    stores_grid: bool = False  # writes an organized cloud as such, with its NaN cells
    written_as: str | None = None  # for a read-only format, the closest writable suffix
    extra: str | None = None  # the optional dependency that it requires


TEXT = Format("text.table", takes_columns=True)
FORMATS = {
    ".ply": Format("ply", is_chunked=True),
    ".pcd": Format("pcd", stores_grid=True),
    ".las": Format("las", is_chunked=True),
    ".laz": Format("las", is_chunked=True),
    ".copc.laz": Format("las", is_chunked=True, written_as=".laz"),
    ".e57": Format("e57", extra="e57"),
    **dict.fromkeys((".xyz", ".txt", ".csv", ".asc", ".pts"), TEXT),
    ".ptx": Format("ptx", written_as=".pts"),
    ".npy": Format("npy", takes_columns=True, stores_grid=True),
    ".npz": Format("npz", takes_columns=True),
    ".bin": Format("bin", takes_columns=True),
    **dict.fromkeys((".obj", ".off", ".stl"), Format("mesh", written_as=".ply")),
    # COLMAP's files are recognized by their full names.
    **dict.fromkeys(("points3D.bin", "points3D.txt"), Format("colmap", written_as="points3D.ply")),
}


def read(path: StrPath, *, columns: str | Sequence[str] | None = None, crs: object = None) -> PointCloud:
    """Read the valid points of a file, in the format that its suffix names.

    Args:
        columns: The column names of a text table, an array or a .bin file: "x,y,z,intensity", or a list.
        crs: The CRS of a file that has none, such as "EPSG:4326"; "local" declares Cartesian coordinates.
    """
    path, names = Path(path), _parse_column_names(columns)
    with _translate_read_errors(path) as file_format:
        arguments = [names] if file_format.takes_columns else []
        cloud: PointCloud = _import_format(file_format).read(path, *arguments)
        return _finalize_cloud(cloud.drop_invalid(), crs)  # readers give invalid points NaN coordinates


def open_chunks(path: Path, crs: object = None, map: MapFunction = map) -> ChunkSource | None:
    """Open a file to read what `read` gives in chunks, or return None if its rows cannot be addressed."""
    if (reader := _open_reader(path)) is None:
        return None
    reader = reader._replace(read_columns=partial(_read_columns, path, reader.read_columns))
    with _translate_read_errors(path):
        reader.build_cloud(reader.schema, None)  # raises if the fields are not those of a cloud
    source = ChunkSource.from_reader(reader, map)
    return replace(source, schema=_finalize_cloud(source.schema, crs))


def get_streamed_row_count(path: Path) -> int | None:
    """Return the number of rows, valid or not, or None if `open_chunks` cannot open the file."""
    return reader.row_count if (reader := _open_reader(path)) else None


def write(path: StrPath, cloud: PointCloud | ArrayLike, *, overwrite: bool = False) -> tuple[str, ...]:
    """Write a cloud or an (N, 3) array atomically. Return notes on what the format could not keep."""
    path = Path(path)
    validate_output(path, overwrite=overwrite)
    cloud, notes = PointCloud.from_array(cloud), tuple[str, ...]()
    if not (FORMATS[_match_suffix(path.name)].stores_grid and get_grid_shape(cloud)):
        if cloud.grid is None and not np.isfinite(cloud.points).all():
            raise InputError(f"{path}: cannot write points whose coordinates are NaN or infinite")
        if cloud.grid is not None:  # its cells with no return may be NaN
            cloud = replace(cloud, notes=()).drop_invalid()
            notes = cloud.notes
    return notes + write_chunks(path, ChunkedCloud.from_cloud(cloud), overwrite)


def supports_chunked_write(path: Path) -> bool:
    """Return whether the validated output `path` can be written from a cloud that is not in memory."""
    return FORMATS[_match_suffix(path.name)].is_chunked


def write_chunks(path: Path, cloud: ChunkedCloud, overwrite: bool) -> tuple[str, ...]:
    """Write `cloud` to the validated output `path`, and return notes."""
    extremes = cloud.extreme_points
    if extremes.crs == LOCAL_CRS:
        cloud = cloud._replace(extreme_points=(extremes := replace(extremes, crs=None)))
    suffix = _match_suffix(path.name)
    file_format = FORMATS[suffix]
    assert file_format.is_chunked or len(extremes) == cloud.size
    report = WriteReport()
    try:
        with lock_output(path), write_atomically(path) as temporary_path:
            _import_format(file_format).write(
                temporary_path, cloud if file_format.is_chunked else extremes, report
            )
            validate_overwrite(path, overwrite)  # another program may have created it meanwhile
    except PointupError:
        raise
    except Exception as error:  # the LAZ and E57 libraries report a full disk with their own exceptions
        raise WriteError(f"{path}: cannot be written: {_describe_error(error)}") from error
    metadata = {
        "crs": ["the CRS"] if extremes.crs else [],
        "sensor": [] if extremes.sensor is None else ["the sensor position"],
        "header": list_metadata(extremes.header),
    }
    report.dropped += [item for key, items in metadata.items() if key not in report.stored for item in items]
    return tuple(map(_escape_surrogates, report.format_notes(suffix)))


def validate_output(path: StrPath, *, overwrite: bool, source: StrPath | None = None) -> None:
    """Raise WriteError unless a cloud read from `source` can be written to `path`. Call before any work."""
    path = Path(path)
    suffix = _match_suffix(path.name)
    validate_output_path(path, overwrite, None if source is None else Path(source))
    if suffix not in FORMATS:
        writable = " ".join(suffix for suffix, file_format in FORMATS.items() if not file_format.written_as)
        raise WriteError(f"{path}: unknown format; pointup writes {writable}")
    if FORMATS[suffix].written_as:
        name = suffix.split(".")[1].upper() if suffix[0] == "." else FORMATS[suffix].module.upper()
        raise WriteError(f"{path}: {name} is read but not written; use {get_writable_name(path.name)}")
    if FORMATS[suffix].extra:
        _import_format(FORMATS[suffix])


def is_cloud_file(path: StrPath) -> bool:
    """Return whether `path` is a file, not a hidden one, with a suffix that `read` supports."""
    path = Path(path)
    return _match_suffix(path.name) in FORMATS and not path.name.startswith(".") and path.is_file()


def get_writable_name(name: str) -> str:
    """Return the file `name`, with the closest writable suffix if its format is read-only."""
    suffix = _match_suffix(name)
    writable_suffix = FORMATS[suffix].written_as if suffix in FORMATS else None
    return name[: -len(suffix)] + writable_suffix if writable_suffix else name


def _open_reader(path: Path) -> ChunkReader | None:
    with _translate_read_errors(path) as file_format:
        return _import_format(file_format).open_reader(path) if file_format.is_chunked else None


def _read_columns(path: Path, read_columns: Callable[[int, int], Columns], start: int, stop: int) -> Columns:
    with _translate_read_errors(path):
        return read_columns(start, stop)


def _finalize_cloud(cloud: PointCloud, crs: object) -> PointCloud:
    return assign_crs(replace(cloud, notes=tuple(map(_escape_surrogates, cloud.notes))), crs)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[Format]:
    """Yield the format of `path`, and turn any exception in the block into an error that names the file."""
    suffix = _match_suffix(path.name)
    try:
        if path.is_dir():
            raise ReadError("is a directory, not a file")
        size = path.stat().st_size
        if suffix not in FORMATS:
            raise ReadError(f"unknown format; pointup reads {' '.join(FORMATS)}")
        if size == 0 and not FORMATS[suffix].takes_columns:
            raise ReadError("the file is empty")
        yield FORMATS[suffix]
    except ReadError as error:
        raise ReadError(f"{path}: {_escape_surrogates(str(error))}") from None
    except PointupError:
        raise
    except OSError as error:
        raise ReadError(f"{path}: {_describe_error(error)}") from error
    except MemoryError as error:
        raise ReadError(f"{path}: does not fit in memory") from error
    except Exception as error:  # each library raises its own exceptions on corrupt bytes
        cause = _describe_error(error)
        raise ReadError(f"{path}: truncated, corrupt or not a {suffix} file ({cause})") from error


def _match_suffix(name: str) -> str:
    """Return the longest key of FORMATS that the file `name` ends with, or an empty string."""
    if name in FORMATS:
        return name
    return max((suffix for suffix in FORMATS if name.lower().endswith(suffix)), key=len, default="")


def _import_format(file_format: Format) -> ModuleType:
    try:
        return import_module(f"pointup.io.{file_format.module}")
    except ImportError as error:
        if file_format.extra:
            raise MissingExtraError(f"the {file_format.module.upper()} format", file_format.extra) from error
        raise


def _parse_column_names(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [str(name).strip() for name in (columns.split(",") if isinstance(columns, str) else columns)]
    if not all(names) or len(set(names)) < len(names) or not {"x", "y", "z"} <= set(map(str.lower, names)):
        raise InputError(f"--columns takes distinct names with x, y and z among them, not {columns!r}")
    return names


def _escape_surrogates(message: str) -> str:
    """Make `message` printable: it may quote a name whose bytes are not UTF-8."""
    return message.encode(errors="backslashreplace").decode()


def _describe_error(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200]
