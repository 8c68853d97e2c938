"""Operations from files to files, which run in memory or, if the input is large, in tiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from pointup.api import UpsampleOptions, Upsampler
from pointup.cloud import PointCloud
from pointup.crs import parse_crs
from pointup.errors import InputError, ReadError
from pointup.io.atomic import lock_output, validate_overwrite
from pointup.io.chunks import ChunkSource
from pointup.io.paths import pair_files
from pointup.io.registry import (
    StrPath,
    get_streamed_row_count,
    open_chunks,
    read,
    supports_chunked_write,
    validate_output,
    write,
    write_chunks,
)
from pointup.models.backends import Backend
from pointup.tiling.executors import Executor, open_executor
from pointup.tiling.fingerprints import SharedModel, fingerprint_run
from pointup.tiling.merging import merge_in_memory
from pointup.tiling.pipeline import (
    TiledResult,
    TiledRun,
    estimate_output_count,
    select_points,
    upsample_tiles,
)
from pointup.tiling.pointwise import PointOperation, apply_in_tiles
from pointup.tiling.sources import WholeFileSource, open_tiled_input
from pointup.upsampling.config import UpsampleConfig, validate_memory, validate_model
from pointup.upsampling.neighborhoods import detect_sweep
from pointup.upsampling.pipeline import ProgressCallback, run_upsampling
from pointup.upsampling.preprocess import preprocess_cloud
from pointup.upsampling.sweep.spin import MAX_POINTS as MAX_SWEEP_POINTS

# A file is processed in tiles if it exceeds either limit.
MAX_IN_MEMORY_INPUT_POINTS = 500_000
MAX_IN_MEMORY_OUTPUT_POINTS = 4_000_000
BYTES_PER_INPUT_POINT = 200  # in memory, with its neighbors
BYTES_PER_ADDED_NORMAL = 96  # each block's result is held until the normals are oriented
SWEEP_PROBE_ROW_COUNT = 50_000
MAX_SWEEP_SENSOR_DISTANCE = 100  # to the nearest of those rows, in multiples of their extent

UNCHUNKED_OUTPUT_REASON = "only LAS, LAZ and PLY are written in chunks"


class Report(NamedTuple):
    """The result of processing a file."""

    measured: int  # valid points in the input
    written: int  # points in the output
    notes: tuple[str, ...]  # messages for the user, such as fields that were dropped
    method: str = "surface"  # or "sweep", or "patches" for a published network
    idle_count: int = 0  # selected input points that generated nothing

    def add_notes(self, *notes: str) -> "Report":
        return self._replace(notes=(*self.notes, *notes))

    def add_idle_count(self, count: int) -> "Report":
        note = f"{count:,} input points generated nothing (outliers, noise, duplicates or no-data)"
        return self._replace(idle_count=count).add_notes(note) if count else self


class FileJob(NamedTuple):
    """An input and its output, which the caller has validated."""

    input_path: Path
    output_path: Path
    columns: str | Sequence[str] | None
    crs: object
    overwrite: bool

    def read_input(self) -> PointCloud:
        return read(self.input_path, columns=self.columns, crs=self.crs)

    def open_chunks(self) -> ChunkSource:
        source = open_chunks(self.input_path, self.crs)
        assert source is not None
        return source

    @contextmanager
    def lock_output(self) -> Iterator[None]:
        with lock_output(self.output_path):
            validate_overwrite(self.output_path, self.overwrite)  # another run may have just finished it
            yield


def upsample_file(
    source: StrPath,
    target: StrPath,
    ratio: float | None = None,
    *,
    model: str | Path = "default",
    device: str = "auto",
    threads: int | None = None,
    scheduler: str | None = None,
    columns: str | Sequence[str] | None = None,
    crs: object = None,
    adjacent: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[UpsampleOptions],
) -> Report:
    """Upsample the file `source` into the file `target`. LAS, LAZ and binary PLY may exceed memory.

    `scheduler` is the address of a Dask scheduler, whose workers must see the directory of `target`.
    If `adjacent`, both paths are directories, whose files are the tiles of one cloud.
    The other keywords are those of `upsample`, `read` and `write`.
    """
    config = UpsampleConfig(ratio, **options)
    if not adjacent:
        validate_output(target, overwrite=overwrite, source=source)
    jobs = list_jobs(Path(source), Path(target), columns, crs, overwrite, is_directory=adjacent)
    upsampler = Upsampler(model, device, threads)
    with open_executor(scheduler, upsampler.threads) as executor:
        runner = JobRunner(upsampler, executor, lambda _, fraction: progress(fraction) if progress else None)
        if not adjacent:
            return runner.upsample_file(jobs[0], config)
        reports = runner.upsample_adjacent(jobs, Path(target), config)
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    input_count, output_count = sum(r.measured for r in reports), sum(r.written for r in reports)
    return reports[0]._replace(measured=input_count, written=output_count, notes=tuple(notes))


def list_jobs(
    input_path: Path,
    output_path: Path,
    columns: str | Sequence[str] | None,
    crs: object,
    overwrite: bool,
    is_directory: bool | None = None,
) -> list[FileJob]:
    """Return the validated job of a file, or those of a directory tree. `is_directory` requires either."""
    if is_directory and not input_path.is_dir():
        raise ReadError(f"{input_path}: adjacent requires a directory of tiles")
    if is_directory is False and input_path.is_dir():
        raise ReadError(f"{input_path}: is a directory; expected a file, or adjacent=True")
    if crs is not None:
        parse_crs(crs)
    return [
        FileJob(*paths, columns, crs, overwrite) for paths in pair_files(input_path, output_path, overwrite)
    ]


class JobRunner(NamedTuple):
    upsampler: Upsampler
    executor: Executor
    report_status: Callable[[str, float], None]  # receives the current step and the completed fraction

    def upsample_file(self, job: FileJob, config: UpsampleConfig) -> Report:
        validate_model(config, self.upsampler.backend.model)
        with job.lock_output():
            self.report_status(f"reading {job.input_path.name}", 0)
            row_count, reason = get_streamed_row_count(job.input_path) or 0, None
            output_count = estimate_output_count(config, row_count) if row_count else 0
            if row_count > MAX_IN_MEMORY_INPUT_POINTS or output_count > MAX_IN_MEMORY_OUTPUT_POINTS:
                if not (reason := self._find_reason_against_tiling(job, row_count, config)):
                    return self._upsample_tiles([job], job.output_path, config)[0]
                # For a spacing, use the lower bound: an estimate must not reject a job.
                output_count = row_count if config.spacing else output_count
                normal_bytes = BYTES_PER_ADDED_NORMAL * output_count * config.normals
                _validate_in_memory_job(
                    job, output_count, BYTES_PER_INPUT_POINT * row_count + normal_bytes, reason
                )
            cloud = job.read_input()
            result = run_upsampling(cloud, config, *self._start_in_memory(job, "upsampling"))
            report = self._write_cloud(job, len(cloud), result.cloud, reason)
            return report._replace(method=result.method).add_idle_count(result.idle_count)

    def upsample_adjacent(
        self, jobs: list[FileJob], output_directory: Path, config: UpsampleConfig
    ) -> list[Report]:
        """Upsample the inputs of `jobs` as one cloud. The first report has the notes on the whole run."""
        validate_model(config, self.upsampler.backend.model)
        if config.beams is not None or config.method == "sweep":
            raise InputError("adjacent cannot be combined with beams or method='sweep'")
        with lock_output(output_directory / ".adjacent"):
            self.report_status(f"reading {len(jobs):,} files", 0)
            return self._upsample_tiles(jobs, output_directory / ".adjacent", config)

    def apply_operation(self, job: FileJob, operation: PointOperation) -> Report:
        """Denoise a file, or estimate its normals."""
        verb = "estimating normals of" if operation.is_normals else "denoising"
        with job.lock_output():
            self.report_status(f"reading {job.input_path.name}", 0)
            row_count, reason = get_streamed_row_count(job.input_path) or 0, None
            if row_count > MAX_IN_MEMORY_INPUT_POINTS:
                if supports_chunked_write(job.output_path):
                    with (
                        self._open_tiled_run([job], job.output_path, verb, operation) as run,
                        apply_in_tiles(run, operation) as tiles,
                    ):
                        report = self._write_tiles(job, run, tiles, 0, None)
                    return report.add_notes(*operation.describe_outliers(tiles.flagged_count), *tiles.notes)
                reason = UNCHUNKED_OUTPUT_REASON
                _validate_in_memory_job(job, row_count, BYTES_PER_INPUT_POINT * row_count, reason)
            cloud = job.read_input()
            result = operation.apply(cloud, *self._start_in_memory(job, verb))
            result, outlier_count = operation.filter_result(result)
            report = self._write_cloud(job, len(cloud), result, reason)
            return report.add_notes(*operation.describe_outliers(outlier_count))

    def _find_reason_against_tiling(self, job: FileJob, row_count: int, config: UpsampleConfig) -> str | None:
        if not supports_chunked_write(job.output_path):
            return UNCHUNKED_OUTPUT_REASON
        if config.normals and "normal" not in job.open_chunks().schema.attributes:
            return "the orientation of added normals depends on the whole cloud"
        is_sweep = config.beams is not None or config.method == "sweep"
        may_be_sweep = config.method == "auto" and not is_sweep and row_count <= MAX_SWEEP_POINTS
        if may_be_sweep and _is_near_sensor(job, config):
            cloud, model = job.read_input(), self.upsampler.backend.model
            is_sweep = detect_sweep(cloud, preprocess_cloud(cloud, config.sensor), config, model) is not None
        return "it is one sweep of a spinning LiDAR" if is_sweep else None

    def _start_in_memory(self, job: FileJob, verb: str) -> tuple[Backend, int, ProgressCallback]:
        progress = partial(self.report_status, f"{verb} {job.input_path.name}")
        progress(0)
        return self.upsampler.backend, self.upsampler.threads, progress

    def _write_cloud(self, job: FileJob, input_count: int, cloud: PointCloud, reason: str | None) -> Report:
        self.report_status(f"writing {job.output_path.name}", 1)
        notes = [*cloud.notes, *write(job.output_path, cloud, overwrite=job.overwrite)]
        if reason:
            notes.append(f"processed in memory, because {reason}")
        if not self.executor.is_local:
            notes.append("processed on this machine, because only tiles are sent to the cluster")
        return Report(input_count, len(cloud), tuple(notes))

    def _upsample_tiles(self, jobs: list[FileJob], output_path: Path, config: UpsampleConfig) -> list[Report]:
        options = replace(config, sensor=None)  # tiles do not use it, so it is no part of their fingerprint
        with self._open_tiled_run(jobs, output_path, "upsampling", options) as run:
            if config.normals and "normal" not in run.input.schema.attributes:
                raise InputError(
                    "adjacent with normals requires inputs that have normals; run pointup normals first"
                )
            with upsample_tiles(run, config) as tiles:
                reports = [
                    self._write_tiles(job, run, tiles, index, config) for index, job in enumerate(jobs)
                ]
        method = "patches" if self.upsampler.backend.model.is_patch_based else "surface"
        reports[0] = reports[0].add_idle_count(tiles.flagged_count).add_notes(*tiles.notes)
        return [report._replace(method=method) for report in reports]

    @contextmanager
    def _open_tiled_run(
        self, jobs: list[FileJob], output_path: Path, verb: str, options: object
    ) -> Iterator[TiledRun]:
        paths, upsampler = [job.input_path for job in jobs], self.upsampler
        with open_tiled_input(paths, jobs[0].columns, jobs[0].crs, self.executor, output_path) as tiled_input:
            model = SharedModel(upsampler.model, upsampler.device, upsampler.backend)
            fingerprint = fingerprint_run(paths, model, options, jobs[0].columns, tiled_input.schema.crs)
            label = f"{verb} {paths[0].name if len(paths) == 1 else f'{len(paths):,} files'}"
            yield TiledRun(
                tiled_input,
                output_path,
                fingerprint,
                model,
                self.executor,
                partial(self.report_status, label),
            )

    def _write_tiles(
        self, job: FileJob, run: TiledRun, tiles: TiledResult, file_index: int, config: UpsampleConfig | None
    ) -> Report:
        self.report_status(f"writing {job.output_path.name}", 1)
        source, input_count = run.input.sources[file_index], tiles.input_counts[file_index]
        output = tiles.open_output(file_index)
        if config and isinstance(source, WholeFileSource):
            cloud = job.read_input()
            output = merge_in_memory(cloud, select_points(config, cloud)[1], output)
        notes = [*source.schema.notes, *write_chunks(job.output_path, output, job.overwrite)]
        if invalid_count := source.row_count - input_count:
            notes.append(f"dropped {invalid_count:,} of {source.row_count:,} rows with no valid point")
        return Report(input_count, output.size, tuple(notes))


def _is_near_sensor(job: FileJob, config: UpsampleConfig) -> bool:
    """Return whether the file's first rows could be a sweep's, which spares reading a whole survey tile."""
    cloud = job.open_chunks().read(0, SWEEP_PROBE_ROW_COUNT)
    sensor = cloud.sensor if config.sensor is None else config.sensor
    offsets = cloud.points - np.asarray(0 if sensor is None else sensor)
    return (
        not len(cloud)
        or np.abs(offsets).max(axis=1).min() <= MAX_SWEEP_SENSOR_DISTANCE * np.ptp(offsets, axis=0).max()
    )


def _validate_in_memory_job(job: FileJob, output_count: int, extra_bytes: int, reason: str) -> None:
    """Check the memory before the file is read, which may already exhaust it."""
    schema = job.open_chunks().schema
    try:
        validate_memory(output_count, schema, extra_bytes)
    except InputError as error:
        raise InputError(f"{error}, and tiles cannot be used, because {reason}") from None
