"""Upsampling in tiles: load the input, build graphs, allocate counts, upsample, and merge."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.chunks import ChunkedCloud
from pointup.ops.sampling import allocate_counts
from pointup.tiling.executors import Executor
from pointup.tiling.fingerprints import SharedModel
from pointup.tiling.loading import build_tiles, decode_chunks, get_sample_count
from pointup.tiling.merging import SEGMENT_DTYPE, OutputReader, list_regions
from pointup.tiling.sources import FILE_INDEX, TiledInput
from pointup.tiling.storage import (
    RecordSchema,
    TileStore,
    concatenate_records,
    open_work_directory,
    read_arrays,
    write_arrays,
)
from pointup.tiling.tasks import Manifest, TileSummary, build_tile_graph, upsample_tile
from pointup.upsampling.attributes import add_output_attributes
from pointup.upsampling.config import (
    DEFAULT_RATIO,
    UpsampleConfig,
    resolve_target,
    validate_generating_count,
    validate_nonempty_output,
    validate_output_count,
)
from pointup.upsampling.pipeline import ProgressCallback
from pointup.upsampling.preprocess import find_selected_mask

MAX_OUTPUT_POINTS = 2**32 - 1  # the largest count in a LAS header before 1.4, and in most PLY readers
ASSUMED_SPACING_RATIO = 16  # for a target spacing, until the input's spacing is known


class TiledRun(NamedTuple):
    """What every tiled operation needs."""

    input: TiledInput
    output_path: Path  # beside which the work directory is; the caller holds its lock
    fingerprint: str
    model: SharedModel
    executor: Executor
    progress: ProgressCallback


class TiledResult(NamedTuple):
    """The outputs of a tiled run, which can be read until its context ends."""

    input_counts: list[int]  # valid points of each file
    open_output: Callable[[int], ChunkedCloud]  # takes the index of a file
    flagged_count: int  # input points that generated nothing, or that denoising found to be outliers
    notes: list[str]


@contextmanager
def upsample_tiles(run: TiledRun, config: UpsampleConfig) -> Iterator[TiledResult]:
    """Upsample the input files as one cloud, resuming an interrupted run with the same fingerprint."""
    tiled_input = run.input._replace(schema=add_output_attributes(run.input.schema, config))
    schema = RecordSchema.from_cloud(tiled_input.schema)
    prepare = partial(_prepare_tiles, tiled_input, schema, config, run.executor)
    with open_work_directory(run.output_path, run.fingerprint, prepare) as directory:
        store = TileStore(directory, schema)
        manifest = Manifest(**read_arrays(store.manifest_path))
        tiles = np.flatnonzero(manifest.tile_weights).tolist()
        task = partial(upsample_tile, store, config, run.model)
        notes = run_tile_tasks(run, task, tiles, lambda tile: store.get_path(tile, "summary").exists())

        summaries = [TileSummary(**read_arrays(store.get_path(tile, "summary"))) for tile in tiles]
        chunk_files = manifest.chunk_files
        valid_counts, selected_counts, kept_counts = manifest.chunk_counts.T
        segments, segment_files = _list_segments(
            kept_counts, chunk_files, dict(zip(tiles, summaries, strict=True))
        )
        validate_nonempty_output(int(segments["count"].sum()), config)
        extreme_records = concatenate_records(
            [manifest.extreme_records, *(summary.extreme_records for summary in summaries)],
            schema.output_dtype,
        )
        extreme_files = schema.unpack_records(extreme_records).attributes[FILE_INDEX]

        def open_output(file_index: int) -> ChunkedCloud:
            file_schema = add_output_attributes(tiled_input.sources[file_index].schema, config)
            reader = OutputReader(store, file_index, file_schema, partial(select_points, config))
            file_segments = segments[segment_files == file_index]
            file_extremes = extreme_records[extreme_files == file_index]
            return reader.open_cloud(file_segments, list_regions(file_segments), file_extremes, run.executor)

        input_counts = np.bincount(chunk_files, valid_counts, len(tiled_input.sources)).astype(int).tolist()
        idle_count = selected_counts.sum() - sum(summary.generating_count for summary in summaries)
        yield TiledResult(input_counts, open_output, int(idle_count), notes)


def run_tile_tasks(
    run: TiledRun, task: Callable[[int, int], None], tiles: list[int], is_complete: Callable[[int], bool]
) -> list[str]:
    """Call `task(threads, tile)` for each incomplete tile, and return a note if some were complete."""
    pending_tiles = [tile for tile in tiles if not is_complete(tile)]
    resumed_count = len(tiles) - len(pending_tiles)
    run.progress(resumed_count / len(tiles))
    threads = run.executor.get_task_threads(len(pending_tiles))
    with closing(run.executor.map(partial(task, threads), pending_tiles)) as results:
        for completed_count, _ in enumerate(results, resumed_count + 1):
            run.progress(completed_count / len(tiles))
    return (
        [f"{resumed_count:,} of {len(tiles):,} tiles were kept from an earlier run"] if resumed_count else []
    )


def select_points(config: UpsampleConfig, cloud: PointCloud) -> tuple[Array, Array]:
    """Return the (N,) masks of the points that are upsampled, and of those that the output keeps."""
    selected_mask = find_selected_mask(cloud, config)
    return selected_mask, ~selected_mask if config.resample else np.ones(len(cloud), bool)


def estimate_output_count(config: UpsampleConfig, row_count: int) -> int:
    """Estimate the output's size without validation, so `row_count` may include invalid rows."""
    ratio = ASSUMED_SPACING_RATIO if config.spacing else config.ratio or DEFAULT_RATIO
    return int(config.count or row_count * ratio)


def _prepare_tiles(
    tiled_input: TiledInput, schema: RecordSchema, config: UpsampleConfig, executor: Executor, directory: Path
) -> None:
    """Fill `directory` with a graph for each tile and a manifest, after which tiles are independent."""
    store, row_count = TileStore(directory, schema), max(tiled_input.row_count, 1)
    ratio = max(estimate_output_count(config, row_count) / row_count, 1)
    summaries = decode_chunks(
        tiled_input,
        store,
        executor,
        partial(select_points, config),
        config.seed,
        get_sample_count(row_count, ratio),
    )
    chunk_counts = np.array(
        [(s.point_count, s.selected_count, s.kept_count) for s in summaries], int
    ).reshape(-1, 3)
    input_count, selected_count, _ = chunk_counts.sum(axis=0).tolist()
    target = resolve_target(config, input_count, MAX_OUTPUT_POINTS, selected_count)

    layout = build_tiles(tiled_input, store, executor, summaries, ratio)
    tiles = range(len(layout.tile_boxes))
    task = partial(build_tile_graph, store, layout, config, executor.get_task_threads(len(tiles)))
    weights, estimated_counts = map(np.array, zip(*executor.map(task, tiles), strict=True))
    validate_generating_count(int(weights.sum()), config)
    generated_counts = np.zeros_like(weights)
    if target.count is None:
        validate_output_count(estimated_counts.sum(), input_count, MAX_OUTPUT_POINTS)
    else:
        generated_counts[weights > 0] = allocate_counts(weights[weights > 0], target.count)

    extreme_records = concatenate_records(
        (summary.extreme_records for summary in summaries), schema.output_dtype
    )
    chunk_files = np.array([chunk.file_index for chunk in tiled_input.list_chunks()])
    manifest = Manifest(
        layout.axis_scale,
        layout.file_boxes,
        chunk_files,
        chunk_counts,
        extreme_records,
        weights,
        generated_counts,
    )
    write_arrays(store.manifest_path, manifest._asdict())


def _list_segments(
    kept_counts: Array, chunk_files: Array, summaries: dict[int, TileSummary]
) -> tuple[Array, Array]:
    """Return the segments of the kept points and then of the generated ones, and the file of each."""
    segments = [(b"input", chunk, 0, count) for chunk, count in enumerate(kept_counts.tolist())]
    file_indices = chunk_files.tolist()
    for tile, summary in summaries.items():
        start = 0
        for file_index, count in summary.file_runs.tolist():
            if start and file_indices[-1] == file_index:
                segments[-1] = (*segments[-1][:3], segments[-1][3] + count)
            else:
                segments.append((b"result", tile, start, count))
                file_indices.append(file_index)
            start += count
    return np.array(segments, SEGMENT_DTYPE), np.array(file_indices)
