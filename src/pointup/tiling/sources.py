"""The input files of a tiled run, presented as chunks with one set of attributes."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointup.cloud import MAX_POINTS, Array, PointCloud
from pointup.errors import InputError, ReadError, WriteError
from pointup.io import chunks
from pointup.io.chunks import ChunkSource
from pointup.io.registry import open_chunks, read
from pointup.tiling.executors import Executor
from pointup.tiling.storage import make_shared_directory

# Each point's input file. Generated points inherit it like a label. No format allows this name.
FILE_INDEX = "\0file_index"


class WholeFileSource(NamedTuple):
    """A file whose format cannot be read in chunks, as a single chunk."""

    read_file: Callable[[], PointCloud]
    schema: PointCloud  # without text attributes, which do not fit in records
    row_count: int

    @staticmethod
    def open(read_file: Callable[[], PointCloud]) -> "WholeFileSource":
        cloud = read_file()
        empty = cloud.select(np.empty(0, int))
        attributes = {
            name: values for name, values in empty.attributes.items() if values.dtype.kind in "biuf"
        }
        return WholeFileSource(
            read_file, PointCloud(empty.points, attributes, cloud.crs, notes=cloud.notes), len(cloud)
        )

    def read(self, start: int, stop: int) -> PointCloud:
        return self.read_file()


type Source = ChunkSource | WholeFileSource


class Chunk(NamedTuple):
    number: int  # among the chunks of all files
    first_index: int  # of its first row, among the rows of all files
    file_index: int
    source: Source
    rows: range
    schema: PointCloud

    def read_cloud(self) -> PointCloud:
        """Read the valid points with the attributes of `schema`. Those that the file lacks are 0."""
        cloud = self.source.read(self.rows.start, self.rows.stop)
        attributes = {}
        for name, empty in self.schema.attributes.items():
            if name in cloud.attributes:
                attributes[name] = convert_attribute(name, cloud.attributes[name], empty.dtype)
            else:
                attributes[name] = np.zeros((len(cloud), *empty.shape[1:]), empty.dtype)
        attributes[FILE_INDEX][:] = self.file_index
        return PointCloud(cloud.points, attributes, self.schema.crs)


class TiledInput(NamedTuple):
    sources: Sequence[Source]
    schema: PointCloud  # no points; attributes that can hold those of every file, and FILE_INDEX

    @staticmethod
    def from_sources(paths: Sequence[Path], sources: Sequence[Source]) -> "TiledInput":
        """Reject files that differ in their CRS, or in the names or shapes of their attributes."""
        first = sources[0].schema
        for path, source in zip(paths, sources, strict=True):
            if different := sorted(_list_attribute_shapes(first) ^ _list_attribute_shapes(source.schema)):
                raise InputError(
                    f"adjacent files must have the same attributes; {paths[0]} and {path} differ in"
                    f" {different[0][0]!r}"
                )
            if not _is_same_crs(first.crs, source.schema.crs):
                raise InputError(f"adjacent files must have the same CRS; {paths[0]} and {path} differ")
        attributes = {
            name: np.concatenate([source.schema.attributes[name] for source in sources])
            for name in first.attributes
        }
        attributes[FILE_INDEX] = np.empty(0, np.min_scalar_type(len(sources)))
        tiled_input = TiledInput(sources, replace(first, attributes=attributes, header=None))
        if tiled_input.row_count > MAX_POINTS:
            raise InputError(
                f"the input must have at most {MAX_POINTS:,} points, got {tiled_input.row_count:,}"
            )
        return tiled_input

    @property
    def row_count(self) -> int:
        return sum(source.row_count for source in self.sources)

    def list_chunks(self) -> list[Chunk]:
        result, first_index = list[Chunk](), 0
        for file_index, source in enumerate(self.sources):
            size = source.row_count if isinstance(source, WholeFileSource) else chunks.CHUNK_ROW_COUNT
            for start in range(0, source.row_count, max(size, 1)):
                rows = range(start, min(start + size, source.row_count))
                result.append(Chunk(len(result), first_index + start, file_index, source, rows, self.schema))
            first_index += source.row_count
        return result


@contextmanager
def open_tiled_input(
    paths: list[Path], columns: str | Sequence[str] | None, crs: object, executor: Executor, output_path: Path
) -> Iterator[TiledInput]:
    """Open the files at `paths`. For a cluster, link or copy them beside `output_path`, which workers see."""
    with ExitStack() as stack:
        shared_paths = paths
        if not executor.is_local:
            directory = stack.enter_context(make_shared_directory(output_path))
            shared_paths = [_share_file(path, directory / str(index)) for index, path in enumerate(paths)]
            if not all(executor.map(Path.exists, shared_paths[:1])):
                raise WriteError(f"every worker must see {output_path.resolve().parent} at that path")
        try:
            sources = [
                open_chunks(path, crs, executor.map)
                or WholeFileSource.open(partial(read, path, columns=columns, crs=crs))
                for path in shared_paths
            ]
            yield TiledInput.from_sources(paths, sources)
        except ReadError as error:
            message = str(error)
            for path, shared_path in zip(paths, shared_paths, strict=True):
                message = message.replace(str(shared_path), str(path))
            raise ReadError(message) from error.__cause__


def _share_file(path: Path, directory: Path) -> Path:
    directory.mkdir()
    try:
        os.link(path.resolve(), directory / path.name)
    except OSError:  # another file system
        shutil.copyfile(path, directory / path.name)
    return directory / path.name


def convert_attribute(name: str, values: Array, dtype: np.dtype) -> Array:
    """Cast `values` to `dtype`, rescaling a color between 8 and 16 bits."""
    if name == "color" and values.dtype == np.uint8 and dtype == np.uint16:
        return values * np.uint16(257)
    if name == "color" and values.dtype == np.uint16 and dtype == np.uint8:
        return np.rint(values / 257).astype(np.uint8)
    return values.astype(dtype, copy=False)


def _list_attribute_shapes(cloud: PointCloud) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, values.shape[1:]) for name, values in cloud.attributes.items()}


def _is_same_crs(first: str | None, second: str | None) -> bool:
    if first == second or not (first and second):
        return first == second
    import pyproj

    try:
        return pyproj.CRS(first).equals(second, ignore_axis_order=True)
    except pyproj.exceptions.CRSError:
        return False
