"""Loading of input files into tiles: decode chunks, scatter their records, and sort each tile into cells."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.crs import compute_axis_scale, validate_linear_units
from pointup.io.chunks import find_extreme_indices
from pointup.tiling import partition
from pointup.tiling.executors import Executor
from pointup.tiling.sources import Chunk, TiledInput
from pointup.tiling.storage import TileStore, concatenate_records, read_record_ranges, write_records
from pointup.upsampling.config import validate_input_count
from pointup.upsampling.preprocess import find_distinct_indices, find_usable_indices

MIN_SAMPLE_COUNT = 1 << 16
SAMPLES_PER_TILE = 512  # tile sizes then vary by about 4%

PointSelector = Callable[[PointCloud], tuple[Array, Array]]  # returns (N,) masks of selected and kept points


class ChunkSummary(NamedTuple):
    point_count: int  # valid points
    selected_count: int  # those that are to be processed
    kept_count: int  # those that are written unchanged
    extreme_records: Array  # the kept ones that determine bounds and data types
    corner_points: Array  # (N, 3) usable points that span the bounds of all usable ones
    sample: Array  # random input records


class TileLayout(NamedTuple):
    """The geometry of a partitioned cloud."""

    axis_scale: Array  # (3,) factors that give the axes one linear unit
    tile_boxes: Array  # (T, 2, 3) scaled bounds of each tile's cell centers
    file_boxes: Array  # (F, 2, 3) bounds of each file's usable points


def decode_chunks(
    tiled_input: TiledInput,
    store: TileStore,
    executor: Executor,
    select_points: PointSelector,
    seed: int,
    sample_count: int,
) -> list[ChunkSummary]:
    """Store the records of each chunk, with the kept ones first, and sample the cloud."""
    sample_fraction = sample_count / max(tiled_input.row_count, 1)
    task = partial(_decode_chunk, store, select_points, seed, sample_fraction)
    return list(executor.map(task, tiled_input.list_chunks()))


def get_sample_count(row_count: int, ratio: float) -> int:
    """Return the sample size that `build_tiles` needs."""
    return max(MIN_SAMPLE_COUNT, SAMPLES_PER_TILE * partition.count_tiles(row_count, ratio))


def build_tiles(
    tiled_input: TiledInput, store: TileStore, executor: Executor, summaries: list[ChunkSummary], ratio: float
) -> TileLayout:
    """Distribute the decoded chunks into tiles that suit an upsampling `ratio`."""
    point_count = sum(summary.point_count for summary in summaries)
    validate_input_count(point_count, "valid")
    sample = np.concatenate([summary.sample for summary in summaries])
    corner_points = np.concatenate([summary.corner_points for summary in summaries])
    usable_sample = sample["points"][find_usable_indices(store.schema.unpack_records(sample))]
    validate_linear_units(tiled_input.schema.crs, np.concatenate([corner_points, usable_sample]))
    axis_scale = compute_axis_scale(tiled_input.schema.crs, corner_points)

    tile_count = max(min(partition.count_tiles(point_count, ratio), len(sample)), 1)
    tree = partition.build_split_tree(sample, axis_scale, range(tile_count))
    scatter_chunk = partial(_scatter_chunk, store, tree, tile_count)
    store.write_scatter_counts(np.array([*executor.map(scatter_chunk, range(len(summaries)))]))
    tile_boxes = np.array([*executor.map(partial(_sort_tile, store, axis_scale), range(tile_count))])
    for number in range(len(summaries)):
        store.get_path(number, "scattered").unlink()

    file_boxes = np.tile([[math.inf], [-math.inf]], (len(tiled_input.sources), 1, 3))
    for chunk, summary in zip(tiled_input.list_chunks(), summaries, strict=True):
        box = file_boxes[chunk.file_index]
        box[0] = np.vstack([summary.corner_points, box[0]]).min(axis=0)
        box[1] = np.vstack([summary.corner_points, box[1]]).max(axis=0)
    return TileLayout(axis_scale, tile_boxes, file_boxes)


def read_tile_with_halo(store: TileStore, tile_boxes: Array, tile: int) -> tuple[Array, Array]:
    """Return the records of a tile and its halo, in input order, and the mask of the tile's own."""
    core = np.fromfile(store.get_path(tile, "sorted"), store.schema.input_dtype)
    halo_cells = partition.find_halo_cells(
        tile, tile_boxes, lambda other: np.fromfile(store.get_path(other, "cells"), partition.CELL_DTYPE)
    )
    halo = [
        read_record_ranges(store.get_path(other, "sorted"), core.dtype, cells["start"], cells["count"])
        for other, cells in halo_cells.items()
    ]
    records = concatenate_records([core, *halo], core.dtype)
    order = np.argsort(records["index"])  # so that two tiles use the same one of two duplicates
    return records.take(order), order < len(core)


def _decode_chunk(
    store: TileStore, select_points: PointSelector, seed: int, sample_fraction: float, chunk: Chunk
) -> ChunkSummary:
    cloud = chunk.read_cloud()
    random_values = np.random.default_rng([seed, chunk.number]).random((len(cloud), 2), np.float32)
    indices = chunk.first_index + np.arange(len(cloud))
    records = store.schema.pack_records(cloud, index=indices, random_values=random_values)
    selected_mask, kept_mask = select_points(cloud)
    is_all_kept = kept_mask.all()
    parts = [records] if is_all_kept else [records.compress(kept_mask), records.compress(~kept_mask)]
    write_records(store.get_path(chunk.number, "input"), parts)

    kept = cloud if is_all_kept else cloud.select(kept_mask)
    extreme_records = store.schema.pack_records(kept.select(find_extreme_indices(kept)))
    points = cloud.points.take(find_usable_indices(cloud), axis=0)
    if not points.all():  # a chunk's only zero may be one of many in the file
        points = points[points.any(axis=1)]
    corner_points = points[np.r_[points.argmin(axis=0), points.argmax(axis=0)]] if len(points) else points
    sample = records.compress(random_values[:, 0] < sample_fraction)
    return ChunkSummary(
        len(cloud), int(selected_mask.sum()), len(kept), extreme_records, corner_points, sample
    )


def _scatter_chunk(store: TileStore, tree: partition.SplitTree, tile_count: int, chunk: int) -> Array:
    """Store the chunk's records tile by tile, and return their (T,) counts."""
    records = np.fromfile(store.get_path(chunk, "input"), store.schema.input_dtype)
    tile_indices = partition.assign_tiles(tree, records)
    write_records(
        store.get_path(chunk, "scattered"), (records.take(indices) for indices in tile_indices.values())
    )
    counts = np.zeros(tile_count, np.int32)
    counts[list(tile_indices)] = list(map(len, tile_indices.values()))
    return counts


def _sort_tile(store: TileStore, axis_scale: Array, tile: int) -> Array:
    """Store the tile's distinct records cell by cell, then its duplicates. Return its (2, 3) box."""
    records = store.gather_records("scattered", tile, store.schema.input_dtype)
    points = records["points"].copy()
    distinct_indices = find_distinct_indices(points)
    order, cells = partition.partition_cells(points.take(distinct_indices, axis=0) * axis_scale)
    duplicate_indices = np.delete(np.arange(len(records)), distinct_indices)
    write_records(
        store.get_path(tile, "sorted"), map(records.take, [distinct_indices[order], duplicate_indices])
    )
    write_records(store.get_path(tile, "cells"), [cells])
    return np.array([cells["center"].min(axis=0), cells["center"].max(axis=0)])
