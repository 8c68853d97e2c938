"""Chunked reading and writing, with the same results as in memory.

The work on each chunk is a picklable function, run through a `map` that the caller may parallelize.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.color import ColorRange, count_colors, detect_color_range, is_rgb
from pointup.io.columns import Columns, detect_output_color_range, extract_colors

CHUNK_ROW_COUNT = 250_000

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # lazy and ordered, like `map`


class ChunkReader(NamedTuple):
    """An input file whose header has been read."""

    row_count: int  # including invalid rows
    schema: Columns  # the columns, with no rows
    read_columns: Callable[[int, int], Columns]  # from a start row to a stop row
    build_cloud: Callable[[Columns, ColorRange | None], PointCloud]

    def read_all(self) -> PointCloud:
        """Read every row, valid or not, into one cloud."""
        chunks = [self.read_columns(*rows) for rows in _list_row_ranges(self.row_count)] or [self.schema]
        if len(chunks) > 1:  # `pop` frees each column's chunks as they are concatenated
            chunks = [{name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in self.schema}]
        return self.build_cloud(chunks[0], None)


@dataclass(frozen=True)
class ChunkSource:
    """An input file that gives the valid points of any range of its rows."""

    schema: PointCloud  # the attributes, metadata and notes, with no points
    reader: ChunkReader
    color_range: ColorRange | None

    @staticmethod
    def from_reader(reader: ChunkReader, map: MapFunction = map) -> "ChunkSource":
        # The color range and the presence of normals are properties of the file, not of one chunk.
        color_range = None
        if (colors := extract_colors(reader.schema)) is not None:
            scanned_count = 0 if colors.dtype == np.uint8 else reader.row_count
            counts = _map_rows(map, _count_column_colors, reader.read_columns, scanned_count)
            color_range = detect_color_range(counts, reader.row_count if colors.dtype == np.uint16 else 0)
        source = ChunkSource(reader.build_cloud(reader.schema, color_range), reader, color_range)
        attributes = dict(source.schema.attributes)
        if "normal" in attributes and not any(_map_rows(map, _has_normals, source.read, reader.row_count)):
            del attributes["normal"]
        return replace(source, schema=replace(source.schema, attributes=attributes))

    @property
    def row_count(self) -> int:
        return self.reader.row_count

    def read(self, start: int, stop: int) -> PointCloud:
        """Read the valid points among the rows from `start` up to `stop`."""
        columns = self.reader.read_columns(start, min(stop, self.row_count))
        cloud = self.reader.build_cloud(columns, self.color_range)
        attributes = {name: cloud.attributes[name] for name in self.schema.attributes}
        cloud, finite_mask = (
            replace(self.schema, points=cloud.points, attributes=attributes),
            np.isfinite(cloud.points),
        )
        return cloud if finite_mask.all() else cloud.select(np.flatnonzero(finite_mask.all(axis=1)))


class ChunkedCloud(NamedTuple):
    """An output cloud, which a writer may read several times."""

    size: int  # total number of points
    extreme_points: PointCloud  # has the CRS, the header and at least the rows of `find_extreme_indices`
    read_rows: Callable[[int, int], PointCloud]  # from a start row to a stop row, in output order
    read_region: Callable[[int], Array]  # (N, 3) points, grouped so that neighbors share a region
    region_count: int
    map: MapFunction = map

    @staticmethod
    def from_cloud(cloud: PointCloud) -> "ChunkedCloud":
        return ChunkedCloud(
            len(cloud), cloud, lambda start, stop: cloud.select(slice(start, stop)), lambda _: cloud.points, 1
        )

    def map_chunks[Result](self, function: Callable[[PointCloud], Result]) -> Iterable[Result]:
        """Apply `function` to each chunk of CHUNK_ROW_COUNT rows, in order."""
        return _map_rows(self.map, function, self.read_rows, self.size)

    def map_regions[Result](self, function: Callable[[Array], Result]) -> Iterable[Result]:
        """Apply `function` to the (N, 3) points of each region."""
        arguments = [(index,) for index in range(self.region_count)]
        return self.map(partial(_read_and_apply, function, self.read_region), arguments)

    def detect_color_range(self) -> ColorRange | None:
        """Detect the range of the `color` attribute, or return None if there is none."""
        colors = self.extreme_points.attributes.get("color", np.empty(0))
        if not is_rgb(colors):
            return None
        return detect_output_color_range(colors, lambda: self.map_chunks(_count_cloud_colors))


def find_extreme_indices(cloud: PointCloud) -> Array:
    """Find the few rows that determine the bounds of `cloud` and the dtypes that can hold each field.

    The union of these rows over all chunks does the same for a cloud that is not in memory.
    """
    if not len(cloud):
        return np.empty(0, int)
    arrays = (cloud.points, *cloud.attributes.values())
    columns = [column for values in arrays for column in values.reshape(len(cloud), -1).T]
    if "synthetic" in cloud.attributes:  # input points must be stored exactly
        columns += [axis * (cloud.attributes["synthetic"] == 0) for axis in cloud.points.T]
    return np.unique([index for column in columns for index in _find_extremes(np.ascontiguousarray(column))])


def _find_extremes(values: Array) -> list[np.intp]:
    indices = [values.argmin(), values.argmax()]  # or the first NaN
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind == "f":
            finite = values
            if not np.isfinite(values[indices]).all():
                finite = np.where(np.isfinite(values), values, 0)
                indices += [finite.argmin(), finite.argmax()]
            indices.append((finite != np.rint(finite)).argmax())
            indices.append(np.abs(finite - finite.astype(np.float32)).argmax())
        elif values.itemsize > 2:
            indices += [
                (values.astype(dtype).astype(values.dtype) != values).argmax() for dtype in ("f4", "f8")
            ]
    return indices


def _map_rows[Chunk, Result](
    map: MapFunction, function: Callable[[Chunk], Result], read: Callable[[int, int], Chunk], row_count: int
) -> Iterable[Result]:
    return map(partial(_read_and_apply, function, read), _list_row_ranges(row_count))


def _list_row_ranges(row_count: int) -> list[tuple[int, int]]:
    return [
        (start, min(start + CHUNK_ROW_COUNT, row_count)) for start in range(0, row_count, CHUNK_ROW_COUNT)
    ]


def _read_and_apply(
    function: Callable[[Any], Any], read: Callable[..., Any], arguments: tuple[int, ...]
) -> Any:
    return function(read(*arguments))


def _count_column_colors(columns: Columns) -> Counter[str]:
    colors = extract_colors(columns)
    assert colors is not None
    return count_colors(colors)


def _count_cloud_colors(cloud: PointCloud) -> Counter[str]:
    return count_colors(cloud.attributes["color"])


def _has_normals(cloud: PointCloud) -> bool:
    return bool(cloud.attributes["normal"].any())
