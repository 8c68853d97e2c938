"""The `pointup benchmark` command."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

from pointup.cli.options import AsJson, Device, Overwrite, Protocol, Threads
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import print_report, show_progress
from pointup.errors import InputError


def benchmark(
    mesh_path: Annotated[Path, Argument(metavar="MESHES", help="A mesh, or a directory of meshes.")],
    model: Annotated[list[str] | None, Option(metavar="NAME|PATH", help="[default: default]")] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="even|random|N%", help="N% is noise.  [default: even, random and 1%]"),
    ] = None,
    points: Annotated[list[int] | None, Option(metavar="N", help="In an input.  [default: 2048]")] = None,
    ratio: Annotated[list[float] | None, Option(metavar="R", help="[default: 2, 4, 8 and 16]")] = None,
    protocol: Protocol = "frame",
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same samples.")] = 0,
    device: Device = "auto",
    threads: Threads = None,
    export: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Write the inputs and ground truth for other tools.")
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        Option(metavar="DIRECTORY", help="Also score another tool's outputs for those inputs."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="PATH", help="Write a plot as .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Sample meshes, upsample and score them. Repeat --model, --input, --points or --ratio to try several."""
    from pointup import Upsampler
    from pointup.evaluation import report
    from pointup.evaluation.benchmark import Predictor, build_settings, run_benchmark
    from pointup.evaluation.dataset import DatasetWriter, PredictionReader
    from pointup.io.atomic import write_atomically
    from pointup.io.mesh import find_meshes, read_mesh

    settings = build_settings(inputs or ["even", "random", "1%"], points or [2048], ratio or [2, 4, 8, 16])
    if plot:
        report.validate_plot_output(plot, overwrite)
    loaders = {name: partial(read_mesh, path) for name, path in find_meshes(mesh_path).items()}
    if export and export.resolve().is_relative_to(mesh_path.resolve()):
        raise InputError(
            f"--export {export} must be outside {mesh_path}, or later runs would score its meshes too"
        )
    on_sample = DatasetWriter(export, loaders, settings, overwrite) if export else lambda sample: None
    models: dict[str, Upsampler | Predictor] = {
        name: Upsampler(name, device, threads) for name in model or ["default"]
    }
    # The trailing slash tells a directory of outputs from a model of the same name.
    models |= {f"{root}/": PredictionReader(root, loaders, settings) for root in predictions or []}
    with show_progress() as update_progress:
        progress = partial(update_progress, "benchmarking")
        results = run_benchmark(
            loaders, models, settings, protocol, seed, progress, threads=threads, on_sample=on_sample
        )

    if as_json:
        rows = [{"model": name, **setting._asdict(), **metrics} for name, setting, metrics in results]
        print(json.dumps(rows, indent=2))
    else:
        for line in [*report.format_results(results), *report.format_bar_charts(results)]:
            print_report(line)
    if plot:
        with write_atomically(plot) as temporary_path:
            report.plot_results(temporary_path, results)
