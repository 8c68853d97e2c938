"""Operations that return one point for each input point, in tiles: denoising and normal estimation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import Array, PointCloud
from pointup.io.chunks import ChunkedCloud, find_extreme_indices
from pointup.models.backends import Backend
from pointup.tiling.executors import raise_if_cancelled
from pointup.tiling.fingerprints import SharedModel
from pointup.tiling.loading import build_tiles, decode_chunks, get_sample_count, read_tile_with_halo
from pointup.tiling.merging import SEGMENT_DTYPE, OutputReader
from pointup.tiling.pipeline import TiledResult, TiledRun, run_tile_tasks
from pointup.tiling.storage import (
    RecordSchema,
    TileStore,
    concatenate_records,
    open_work_directory,
    read_arrays,
    write_arrays,
    write_records,
)
from pointup.upsampling.config import MIN_POINT_COUNT, UpsampleConfig, validate_input_count
from pointup.upsampling.pipeline import ProgressCallback
from pointup.upsampling.preprocess import find_usable_unique_indices

GUIDE_POINT_COUNT = 200_000  # in the sample of a large cloud that orients the normals of all its tiles


@dataclass(frozen=True)
class PointOperation:
    """Denoising or, if `is_normals`, normal estimation."""

    is_normals: bool = False
    remove_outliers: bool = False
    sensor: tuple[float, ...] | None = None

    @staticmethod
    def for_normals(sensor: ArrayLike | None) -> "PointOperation":
        UpsampleConfig(sensor=sensor)  # validates it
        return PointOperation(
            True, sensor=None if sensor is None else tuple(np.asarray(sensor, float).tolist())
        )

    def apply(
        self,
        cloud: PointCloud,
        backend: Backend,
        threads: int,
        progress: ProgressCallback,
        axis_scale: Array | None = None,
        guide: PointCloud | None = None,
    ) -> PointCloud:
        """Return the rows of `cloud` with the attribute `outlier` or `normal`."""
        # Imported here, so that upsampling starts without them.
        from pointup.upsampling.denoising import denoise_cloud
        from pointup.upsampling.normal_estimation import estimate_cloud_normals

        if not self.is_normals:
            return denoise_cloud(cloud, backend, threads, progress, axis_scale=axis_scale)
        normals = estimate_cloud_normals(
            cloud, backend, threads, progress, self.sensor, guide, axis_scale=axis_scale
        )
        return replace(cloud, attributes={**cloud.attributes, "normal": normals})

    def add_default_attribute(self, cloud: PointCloud) -> PointCloud:
        """Return `cloud` with the attribute of `apply`, for points that describe no surface."""
        normals = np.tile(np.array([0, 0, 1], np.float32), (len(cloud), 1))
        added = {"normal": normals} if self.is_normals else {"outlier": np.zeros(len(cloud), bool)}
        return replace(cloud, attributes=cloud.attributes | added)

    def filter_result(self, result: PointCloud) -> tuple[PointCloud, int]:
        """Return the points to write, and the number of outliers in `result`."""
        if self.is_normals:
            return result, 0
        outlier_mask = result.attributes["outlier"]
        if self.remove_outliers:
            result = replace(result.select(~outlier_mask), grid=None)
        return result, int(outlier_mask.sum())

    def describe_outliers(self, count: int) -> list[str]:
        """Return the notes for a report."""
        return [f"{'removed' if self.remove_outliers else 'flagged'} {count:,} outliers"] if count else []


@contextmanager
def apply_in_tiles(run: TiledRun, operation: PointOperation) -> Iterator[TiledResult]:
    """Apply `operation` to one input file, resuming an interrupted run with the same fingerprint."""
    (source,) = run.input.sources
    input_schema = RecordSchema.from_cloud(run.input.schema)
    result_schema = RecordSchema.from_cloud(operation.add_default_attribute(run.input.schema))
    prepare = partial(_prepare_tiles, run, operation, input_schema)
    with open_work_directory(run.output_path, run.fingerprint, prepare) as directory:
        store, result_store = TileStore(directory, input_schema), TileStore(directory, result_schema)
        manifest = read_arrays(store.manifest_path)
        tiles = list(range(len(manifest["tile_boxes"])))
        metadata = replace(source.schema, header=None)
        task = partial(_apply_to_tile, store, result_schema, operation, metadata, run.model)
        notes = run_tile_tasks(run, task, tiles, lambda tile: store.get_path(tile, "result").exists())

        chunks = range(len(manifest["point_counts"]))
        gathered = run.executor.map(partial(_gather_chunk, result_store, operation), chunks)
        counts, outlier_counts, extreme_records = zip(*gathered, strict=True)

        def open_output(file_index: int) -> ChunkedCloud:
            reader = OutputReader(
                result_store, file_index, operation.add_default_attribute(source.schema), None
            )
            return reader.open_cloud(
                np.array([(b"output", chunk, 0, counts[chunk]) for chunk in chunks], SEGMENT_DTYPE),
                np.array([(tile, 0, 0) for tile in tiles]),
                concatenate_records(extreme_records, result_schema.output_dtype),
                run.executor,
            )

        yield TiledResult([int(manifest["point_counts"].sum())], open_output, sum(outlier_counts), notes)


def _prepare_tiles(run: TiledRun, operation: PointOperation, schema: RecordSchema, directory: Path) -> None:
    store = TileStore(directory, schema)
    needs_guide = operation.is_normals and operation.sensor is None and run.input.schema.sensor is None
    sample_count = max(get_sample_count(run.input.row_count, 1), GUIDE_POINT_COUNT * needs_guide)
    summaries = decode_chunks(run.input, store, run.executor, _select_all, 0, sample_count)
    layout = build_tiles(run.input, store, run.executor, summaries, 1)
    sample = schema.copy_records(concatenate_records((s.sample for s in summaries), schema.input_dtype))
    validate_input_count(len(find_usable_unique_indices(sample)), "distinct")
    manifest = layout._asdict() | {"point_counts": [summary.point_count for summary in summaries]}
    if needs_guide:
        guide = sample.select(slice(None, None, max(len(sample) // GUIDE_POINT_COUNT, 1)))
        task = partial(
            _estimate_guide_normals, run.model, run.executor.get_task_threads(1), layout.axis_scale
        )
        (normals,) = run.executor.map(task, [guide])
        manifest |= {"guide_points": guide.points, "guide_normals": normals}
    write_arrays(store.manifest_path, manifest)
    for chunk in range(len(summaries)):
        store.get_path(chunk, "input").unlink()


def _select_all(cloud: PointCloud) -> tuple[Array, Array]:
    return np.ones(len(cloud), bool), np.zeros(len(cloud), bool)


def _estimate_guide_normals(model: SharedModel, threads: int, axis_scale: Array, guide: PointCloud) -> Array:
    result = PointOperation(is_normals=True).apply(
        guide, model.get_backend(), threads, _check_cancellation, axis_scale
    )
    return result.attributes["normal"]


def _check_cancellation(fraction: float) -> None:
    raise_if_cancelled()


def _apply_to_tile(
    store: TileStore,
    result_schema: RecordSchema,
    operation: PointOperation,
    metadata: PointCloud,
    model: SharedModel,
    threads: int,
    tile: int,
) -> None:
    """Store the results of the tile's own records, in input order."""
    manifest = read_arrays(store.manifest_path)
    records, core_mask = read_tile_with_halo(store, manifest["tile_boxes"], tile)
    cloud = replace(store.schema.copy_records(records), crs=metadata.crs, sensor=metadata.sensor)
    if len(find_usable_unique_indices(cloud)) < MIN_POINT_COUNT:
        result = operation.add_default_attribute(cloud)
    else:
        guide = None
        if "guide_points" in manifest:
            guide = PointCloud(manifest["guide_points"], {"normal": manifest["guide_normals"]}, metadata.crs)
        backend = model.get_backend()
        result = operation.apply(cloud, backend, threads, _check_cancellation, manifest["axis_scale"], guide)
    result_records = result_schema.pack_records(
        result, index=records["index"], random_values=records["random_values"]
    )
    write_records(store.get_path(tile, "result"), [result_records.compress(core_mask)])


def _gather_chunk(store: TileStore, operation: PointOperation, chunk: int) -> tuple[int, int, Array]:
    """Store a chunk's results in input order. Return its point count, outlier count and extreme records."""
    records = store.gather_records("result", chunk, store.schema.input_dtype)
    result = store.schema.unpack_records(records.take(np.argsort(records["index"])))
    result, outlier_count = operation.filter_result(result)
    output_records = store.schema.pack_records(result)
    write_records(store.get_path(chunk, "output"), [output_records])
    return len(result), outlier_count, output_records.take(find_extreme_indices(result))
