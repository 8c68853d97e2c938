"""`pointup upsample`, `pointup denoise` and `pointup normals`, on a file or a directory."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from click.exceptions import Exit

from pointup.cli.options import Columns, Crs, Device, Overwrite, Threads, parse_numbers
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import print_error, print_report, show_progress
from pointup.errors import InputError, PointupError

if TYPE_CHECKING:
    from pointup.jobs import FileJob, JobRunner, Report

InputPath = Annotated[Path, Argument(metavar="INPUT", help="A point cloud, or a directory of them.")]
OutputPath = Annotated[
    Path, Argument(metavar="OUTPUT", help="A file, whose suffix selects the format, or a directory.")
]
Model = Annotated[str, Option(metavar="NAME|PATH", help="default, fast, large, or a model directory.")]
Sensor = Annotated[str | None, Option(metavar="X,Y,Z", help="Position of the scanner.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Dask scheduler whose workers process a large file's tiles.")
]


def upsample(
    input_path: InputPath,
    output_path: OutputPath,
    ratio: Annotated[
        float | None, Option(metavar="R", help="Output points per input point. [default: 4]")
    ] = None,
    count: Annotated[int | None, Option(metavar="N", help="Exact number of output points.")] = None,
    spacing: Annotated[
        float | None, Option(metavar="S", help="Uniform distance between output points.")
    ] = None,
    beams: Annotated[int | None, Option(metavar="N", help="Return an organized sweep with N rows.")] = None,
    resample: Annotated[
        bool, Option("--resample", help="Replace the input points too, and denoise.")
    ] = False,
    normals: Annotated[bool, Option("--normals", help="Add normals where the input has none.")] = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Add each new point's expected distance to the true surface.")
    ] = False,
    classes: Annotated[
        str | None,
        Option(metavar="C,C,...", help="Only these classes generate points; the rest pass through."),
    ] = None,
    bounds: Annotated[
        str | None,
        Option(metavar="XMIN,YMIN,XMAX,YMAX", help="Only points inside generate; the rest pass through."),
    ] = None,
    adjacent: Annotated[
        bool, Option("--adjacent", help="Treat a directory's files as tiles of one cloud, with no seams.")
    ] = False,
    method: Annotated[
        str, Option(metavar="auto|surface|sweep", help="sweep is for one turn of a LiDAR.")
    ] = "auto",
    sensor: Sensor = None,
    model: Annotated[
        str, Option(metavar="NAME|PATH", help="default, fast, large, puno, pu-transformer, or a directory.")
    ] = "default",
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same output.")] = 0,
    device: Device = "auto",
    threads: Threads = None,
    scheduler: Scheduler = None,
    columns: Columns = None,
    crs: Crs = None,
    overwrite: Overwrite = False,
) -> None:
    """Upsample a cloud. Input points are kept, and generated points are flagged as synthetic."""
    from pointup.jobs import list_jobs
    from pointup.upsampling.config import UpsampleConfig

    config = UpsampleConfig(
        ratio=ratio,
        count=count,
        spacing=spacing,
        beams=beams,
        resample=resample,
        normals=normals,
        uncertainty=uncertainty,
        classes=parse_numbers("--classes", classes, int, "integers, such as 2,6"),
        bounds=parse_numbers("--bounds", bounds, float, "four numbers, such as 0,0,100,50", 4),
        method=method,
        sensor=_parse_sensor(sensor),
        seed=seed,
    )
    jobs = list_jobs(input_path, output_path, columns, crs, overwrite, is_directory=adjacent or None)
    with _open_runner(model, device, threads, scheduler) as runner:
        if not adjacent:
            _run_jobs(runner, jobs, lambda runner, job: runner.upsample_file(job, config), has_method=True)
            return
        start_time = time.monotonic()
        with show_progress() as report_status:
            reports = runner._replace(report_status=report_status).upsample_adjacent(
                jobs, output_path, config
            )
    for job, report in zip(jobs, reports, strict=True):
        print_report(f"{job.output_path}: {report.written:,} points from {report.measured:,}", report.notes)
    seconds = time.monotonic() - start_time
    print_report(f"{output_path}: {len(jobs):,} files in {seconds:.1f} s by the {reports[0].method} method")


def denoise(
    input_path: InputPath,
    output_path: OutputPath,
    remove_outliers: Annotated[
        bool, Option("--remove-outliers", help="Drop outliers, instead of flagging them.")
    ] = False,
    model: Model = "default",
    device: Device = "auto",
    threads: Threads = None,
    scheduler: Scheduler = None,
    columns: Columns = None,
    crs: Crs = None,
    overwrite: Overwrite = False,
) -> None:
    """Move each point onto the surface, keeping the order and attributes."""
    from pointup.jobs import list_jobs
    from pointup.tiling.pointwise import PointOperation

    operation = PointOperation(remove_outliers=remove_outliers)
    jobs = list_jobs(input_path, output_path, columns, crs, overwrite)
    with _open_runner(model, device, threads, scheduler) as runner:
        _run_jobs(runner, jobs, lambda runner, job: runner.apply_operation(job, operation))


def normals(
    input_path: InputPath,
    output_path: OutputPath,
    sensor: Sensor = None,
    model: Model = "default",
    device: Device = "auto",
    threads: Threads = None,
    scheduler: Scheduler = None,
    columns: Columns = None,
    crs: Crs = None,
    overwrite: Overwrite = False,
) -> None:
    """Add oriented normals to the same points."""
    from pointup.jobs import list_jobs
    from pointup.tiling.pointwise import PointOperation

    operation = PointOperation.for_normals(_parse_sensor(sensor))
    jobs = list_jobs(input_path, output_path, columns, crs, overwrite)
    with _open_runner(model, device, threads, scheduler) as runner:
        _run_jobs(runner, jobs, lambda runner, job: runner.apply_operation(job, operation))


@contextmanager
def _open_runner(
    model: str, device: str, threads: int | None, scheduler: str | None
) -> Iterator["JobRunner"]:
    from pointup.api import Upsampler
    from pointup.jobs import JobRunner
    from pointup.tiling.executors import open_executor

    upsampler = Upsampler(model, device, threads)
    os.environ.setdefault("RAYON_NUM_THREADS", str(upsampler.threads))  # the LAZ codec's thread pool
    with open_executor(scheduler, upsampler.threads) as executor:
        yield JobRunner(upsampler, executor, lambda label, fraction: None)


def _run_jobs(
    runner: "JobRunner",
    jobs: list["FileJob"],
    run_job: Callable[["JobRunner", "FileJob"], "Report"],
    has_method: bool = False,
) -> None:
    """Run and report each job. One invalid file does not abort the rest of a directory."""
    failure_count = 0
    for job in jobs:
        start_time = time.monotonic()
        try:
            with show_progress() as report_status:
                report = run_job(runner._replace(report_status=report_status), job)
        except PointupError as error:
            print_error(f"{job.input_path}: {error}" if isinstance(error, InputError) else str(error))
            failure_count += 1
        else:
            counts = f"{report.written:,} points from {report.measured:,}"
            method = f" by the {report.method} method" if has_method else ""
            print_report(
                f"{job.output_path}: {counts} in {time.monotonic() - start_time:.1f} s{method}", report.notes
            )
    if failure_count:
        raise Exit(1)


def _parse_sensor(text: str | None) -> tuple[float, ...] | None:
    return parse_numbers("--sensor", text, float, "three numbers, such as 12.5,0,1.8", 3)
