"""The work directory of a tiled run, and the fixed-size records in which it stores points."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError, WriteError
from pointup.io.atomic import make_temporary_directory, write_atomically

WORK_DIRECTORY_SUFFIX = ".pointup-tiles"

# Files are named NUMBER.KIND. The kinds, in the order of their creation:
FileKind = Literal[
    "input",  # a chunk's records, with those that pass through to the output first
    "scattered",  # a chunk's records, tile by tile
    "sorted",  # a tile's distinct records cell by cell, then its duplicates
    "cells",  # the center and record range of each cell of a tile
    "graph",  # the records and neighborhoods of a tile and its halo
    "result",  # a tile's generated or modified records
    "summary",  # the ranges and extreme records of a tile's generated points; marks the tile as complete
    "output",  # a chunk's modified records
    "index",  # where the rows of an output file are stored
]

CACHED_RECORD_COUNT = 4096


class RecordSchema(NamedTuple):
    """The record types of a cloud. Attribute fields are numbered, since an attribute may have any name."""

    attribute_names: list[str]
    output_dtype: np.dtype  # coordinates and attributes
    input_dtype: np.dtype  # the same, with the point's index in the input and its two random values

    @staticmethod
    def from_cloud(cloud: PointCloud) -> "RecordSchema":
        fields = [("points", np.dtype((np.float64, (3,))))]
        for index, values in enumerate(cloud.attributes.values()):
            fields.append((str(index), np.dtype((values.dtype, values.shape[1:]))))
        input_fields = [("index", np.dtype(np.uint32)), ("random_values", np.dtype((np.float32, (2,))))]
        return RecordSchema(list(cloud.attributes), np.dtype(fields), np.dtype(fields + input_fields))

    def pack_records(self, cloud: PointCloud, **input_fields: Array) -> Array:
        """Convert `cloud` to input records if `input_fields` are given, and otherwise to output records."""
        records = np.empty(len(cloud), self.input_dtype if input_fields else self.output_dtype)
        attributes = {str(index): cloud.attributes[name] for index, name in enumerate(self.attribute_names)}
        fields = {"points": cloud.points, **attributes, **input_fields}
        _copy_columns(list(fields.values()), [records[field] for field in fields])
        return records

    def unpack_records(self, records: Array) -> PointCloud:
        """Return a cloud whose arrays are views of `records`."""
        attributes = {name: records[str(index)] for index, name in enumerate(self.attribute_names)}
        return PointCloud(records["points"], attributes)

    def copy_records(self, *parts: Array) -> PointCloud:
        """Concatenate `parts` to contiguous arrays, which are faster to gather from than records."""
        fields, start = list(self.output_dtype.names or ()), 0
        columns = [np.empty(sum(map(len, parts)), self.output_dtype[field]) for field in fields]
        for records in parts:
            _copy_columns([records[field] for field in fields], [values[start:] for values in columns])
            start += len(records)
        return PointCloud(columns[0], dict(zip(self.attribute_names, columns[1:], strict=True)))


def _copy_columns(sources: list[Array], targets: list[Array]) -> None:
    """Copy each source to the start of its target, in ranges of rows whose records stay in the cache."""
    for start in range(0, len(sources[0]), CACHED_RECORD_COUNT):
        rows = slice(start, min(start + CACHED_RECORD_COUNT, len(sources[0])))
        for source, target in zip(sources, targets, strict=True):
            target[rows] = source[rows]


class TileStore(NamedTuple):
    """The files of a partitioned cloud."""

    directory: Path
    schema: RecordSchema

    @property
    def manifest_path(self) -> Path:
        return self.directory / "manifest"

    def get_path(self, number: int, kind: FileKind) -> Path:
        return self.directory / f"{number}.{kind}"

    def write_scatter_counts(self, counts: Array) -> None:
        """Store the (C, T) numbers of records that each chunk has in each tile, as offsets both ways."""
        for kind, table in {"scattered": counts.T, "result": counts}.items():
            offsets = np.cumsum(table, axis=0, dtype=np.uint32)
            with write_atomically(self.directory / f"{kind}.npy") as path:
                np.save(path, np.pad(offsets, [(1, 0), (0, 0)]))

    def gather_records(self, kind: Literal["scattered", "result"], number: int, dtype: np.dtype) -> Array:
        """Read tile `number` from the chunks' scattered files, or chunk `number` from the tiles' results."""
        starts, stops = np.load(self.directory / f"{kind}.npy", mmap_mode="r")[number : number + 2]
        ranges = [
            (self.get_path(i, kind), starts[i], stops[i]) for i in np.flatnonzero(stops > starts).tolist()
        ]
        return concatenate_records(
            [read_records(path, dtype, start, stop) for path, start, stop in ranges], dtype
        )


def write_records(path: Path, record_chunks: Iterable[Array]) -> None:
    """Write the concatenation of `record_chunks` atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for records in record_chunks:
            file.write(records.view(np.uint8).data)  # `tofile` would not report ENOSPC


def read_records(path: Path, dtype: np.dtype, start: int, stop: int) -> Array:
    return np.fromfile(path, dtype, int(stop - start), offset=int(start) * dtype.itemsize)


def read_record_ranges(path: Path, dtype: np.dtype, starts: Array, counts: Array) -> Array:
    """Read `counts[i]` records from index `starts[i]`, for each i."""
    data = bytearray()
    with path.open("rb") as file:
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            file.seek(start * dtype.itemsize)
            data += file.read(count * dtype.itemsize)
    return np.frombuffer(data, dtype)


def concatenate_records(record_chunks: Iterable[Array], dtype: np.dtype) -> Array:
    """Concatenate as bytes, since NumPy would copy field by field."""
    return np.concatenate([np.empty(0, np.uint8), *(chunk.view(np.uint8) for chunk in record_chunks)]).view(
        dtype
    )


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write the names and then each array in .npy format. The checksums of an .npz cost more than the I/O."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for array in map(np.asarray, [list(arrays), *arrays.values()]):
            contiguous = array if array.flags.c_contiguous else array.copy()
            npy_format.write_array_header_2_0(file, npy_format.header_data_from_array_1_0(contiguous))
            file.write(contiguous.reshape(-1).view(np.uint8).data)


def read_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        read_array = partial(npy_format.read_array, file, allow_pickle=False, max_header_size=1 << 20)
        return {name: read_array() for name in read_array().tolist()}


@contextmanager
def make_shared_directory(output_path: Path) -> Iterator[Path]:
    """Yield a temporary directory beside `output_path`, which workers of another user can traverse."""
    with make_temporary_directory(output_path) as directory:
        with suppress(PermissionError):  # a file system without modes
            directory.chmod(directory.stat().st_mode | 0o011)
        yield directory


@contextmanager
def open_work_directory(
    output_path: Path, fingerprint: str, prepare: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield a directory that `prepare` has filled, in this run or an earlier one with the same fingerprint.

    The directory is kept if the run is interrupted, or fails with an error that a retry may not repeat.
    The caller holds the lock of `output_path`.
    """
    output_path = output_path.resolve()
    root = output_path.with_name(output_path.name + WORK_DIRECTORY_SUFFIX)
    directory = root / fingerprint
    try:
        if not directory.is_dir():
            with make_shared_directory(output_path) as parent:
                (parent / "new" / fingerprint).mkdir(parents=True)
                prepare(parent / "new" / fingerprint)
                with suppress(FileNotFoundError):  # only now, so that invalid options discard no tiles
                    root.rename(parent / "old")
                (parent / "new").rename(root)
        for leftover in directory.glob(".pointup-*"):  # of a killed run
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            yield directory
        except InputError:  # a retry would fail again
            _remove_atomically(root, output_path)
            raise
        _remove_atomically(root, output_path)
    except FileNotFoundError as error:
        raise WriteError(
            f"{error.filename}: not found; every worker must see {output_path.parent} at that path"
        ) from error
    except OSError as error:
        raise WriteError(
            f"{root}: cannot store the tiles: {error.strerror}; the same command resumes the run"
        ) from error


def _remove_atomically(directory: Path, output_path: Path) -> None:
    """Rename first, so that a partly removed directory is never resumed."""
    with make_temporary_directory(output_path) as parent:
        directory.rename(parent / "old")
