"""An output file's rows, read from the work directory in any order and by any process."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.chunks import ChunkedCloud
from pointup.ops.kdtree import build_kdtree
from pointup.tiling.executors import Executor
from pointup.tiling.loading import PointSelector
from pointup.tiling.sources import FILE_INDEX, convert_attribute
from pointup.tiling.storage import TileStore, read_arrays, read_records, write_arrays

MAX_REGION_POINTS = 1 << 20  # that a writer checks together for coinciding after quantization

# A range of the records in the file NUMBER.KIND.
SEGMENT_DTYPE = np.dtype([("kind", "S6"), ("number", np.int32), ("start", np.int64), ("count", np.int64)])


class OutputReader(NamedTuple):
    """Reads one output file. Its index is on disk, so that the tasks of a large file stay small."""

    store: TileStore
    file_index: int
    schema: PointCloud  # the file's attributes, CRS and header
    select_points: PointSelector | None  # None if the tiles' results replace their input points

    def read_rows(self, start: int, stop: int) -> PointCloud:
        return self._convert_records(self._read_records(start, stop))

    def read_region(self, index: int) -> Array:
        """Return the (N, 3) output points of one tile, or a part of them if they are many."""
        tile, start, stop = read_arrays(self.store.get_path(self.file_index, "index"))["regions"][index]
        if self.select_points is None:
            return np.fromfile(self.store.get_path(tile, "result"), self.store.schema.input_dtype)["points"]
        records = np.fromfile(self.store.get_path(tile, "sorted"), self.store.schema.input_dtype)
        cloud = self.store.schema.unpack_records(records)
        kept_mask = self.select_points(cloud)[1] & (cloud.attributes[FILE_INDEX] == self.file_index)
        return np.concatenate(
            [cloud.points[kept_mask], *(part["points"] for part in self._read_records(start, stop))]
        )

    def open_cloud(
        self, segments: Array, regions: Array, extreme_records: Array, executor: Executor
    ) -> ChunkedCloud:
        """Index the output, and return it as a cloud for a writer.

        Args:
            segments: The SEGMENT_DTYPE ranges of its rows, in order.
            regions: (R, 3) a tile, and the start and stop of the output rows that it generated.
            extreme_records: Output records that determine its bounds and data types.
        """
        write_arrays(
            self.store.get_path(self.file_index, "index"), {"segments": segments, "regions": regions}
        )
        return ChunkedCloud(
            int(segments["count"].sum()),
            self._convert_records([extreme_records]),
            self.read_rows,
            self.read_region,
            len(regions),
            executor.map,
        )

    def _read_records(self, start: int, stop: int) -> list[Array]:
        segments = read_arrays(self.store.get_path(self.file_index, "index"))["segments"]
        stops = np.cumsum(segments["count"])
        starts = stops - segments["count"]
        dtype = self.store.schema.output_dtype
        parts = [np.empty(0, dtype)]
        for index in np.flatnonzero((starts < stop) & (stops > start)):
            kind, number, first, _ = segments[index].item()
            rows = np.clip([start, stop], starts[index], stops[index]) - starts[index] + first
            stored_dtype = self.store.schema.input_dtype if kind == b"input" else dtype
            records = read_records(self.store.get_path(number, kind.decode()), stored_dtype, *rows)
            parts.append(records)
        return parts

    def _convert_records(self, parts: list[Array]) -> PointCloud:
        cloud = self.store.schema.copy_records(*parts)
        attributes = {name: cloud.attributes[name] for name in self.schema.attributes}
        if "color" in attributes:
            attributes["color"] = convert_attribute(
                "color", attributes["color"], self.schema.attributes["color"].dtype
            )
        return replace(self.schema, points=cloud.points, attributes=attributes)


def merge_in_memory(input_cloud: PointCloud, kept_mask: Array, output: ChunkedCloud) -> ChunkedCloud:
    """Load `output`, with the metadata and text attributes of the `input_cloud` that tiles do not carry.

    Its first rows are those of the (N,) `kept_mask`. The others take the text of their nearest input point.
    """
    cloud = output.read_rows(0, output.size)
    attributes = input_cloud.attributes | cloud.attributes
    if text_names := attributes.keys() - cloud.attributes.keys():
        kept_indices = np.flatnonzero(kept_mask)
        nearest_indices = build_kdtree(input_cloud.points).query(cloud.points[len(kept_indices) :])[1]
        attributes |= {name: attributes[name][np.r_[kept_indices, nearest_indices]] for name in text_names}
    return ChunkedCloud.from_cloud(
        replace(input_cloud, points=cloud.points, attributes=attributes, grid=None)
    )


def list_regions(segments: Array) -> Array:
    """Return the (R, 3) regions of an output whose generated `segments` are in ascending order of tiles."""
    stops = np.cumsum(segments["count"])
    tile_ranges: dict[int, list[int]] = {}
    for (kind, tile, _, count), stop in zip(segments.tolist(), stops.tolist(), strict=True):
        if kind == b"result":
            tile_ranges.setdefault(tile, [stop - count, stop])[1] = stop
    regions = [
        (tile, first, min(first + MAX_REGION_POINTS, stop))
        for tile, (start, stop) in tile_ranges.items()
        for first in range(start, stop, MAX_REGION_POINTS)
    ]
    return np.array(regions, np.int64).reshape(-1, 3)
