"""The `pointup evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

from pointup.cli.options import AsJson, Protocol, Threads
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import print_report


def evaluate(
    predicted: Annotated[
        Path, Argument(metavar="PREDICTED", help="Any tool's output: a file or a directory.")
    ],
    truth: Annotated[Path, Option(metavar="PATH", help="The ground-truth cloud, or a directory of them.")],
    mesh: Annotated[
        Path | None, Option(metavar="PATH", help="The true surface for p2f, or a directory of them.")
    ] = None,
    protocol: Protocol = "frame",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Score clouds against the ground truth. Lower is better in every metric."""
    import pointup
    from pointup.evaluation.metrics import average_metrics
    from pointup.evaluation.report import format_table

    point_counts = []

    def score_file(predicted_path: Path, truth_path: Path, mesh_path: Path | None) -> dict[str, float]:
        cloud = pointup.read(predicted_path)
        point_counts.append(len(cloud))
        return pointup.evaluate(cloud, pointup.read(truth_path), mesh_path, protocol, threads=threads)

    if predicted.is_dir():
        shapes = {name: score_file(*paths) for name, paths in _match_files(predicted, truth, mesh).items()}
        mean = average_metrics([*shapes.values()], point_counts, protocol)
        rows = [([name], metrics) for name, metrics in [*shapes.items(), ("mean", mean)]]
        json_text, lines = (
            json.dumps({"shapes": shapes, "mean": mean}, indent=2),
            format_table(["shape"], rows),
        )
    else:
        metrics = score_file(predicted, truth, mesh)
        json_text = json.dumps(metrics, indent=2)
        lines = (f"{name:<10} {value:.5g}" for name, value in metrics.items())
    for line in json_text.splitlines() if as_json else lines:
        print_report(line)


def _match_files(
    predicted_directory: Path, truth_directory: Path, mesh_directory: Path | None
) -> dict[str, tuple[Path, Path, Path | None]]:
    """Match files by stem. Every ground truth needs a prediction, so that a mean cannot omit a failure."""
    from pointup.evaluation.dataset import index_files_by_stem
    from pointup.io.mesh import is_mesh_file
    from pointup.io.registry import is_cloud_file

    stems = index_files_by_stem(predicted_directory, is_cloud_file)
    truth_paths = index_files_by_stem(truth_directory, is_cloud_file, stems)
    predicted_paths = index_files_by_stem(predicted_directory, is_cloud_file, truth_paths)
    mesh_paths = index_files_by_stem(mesh_directory, is_mesh_file, stems) if mesh_directory else {}
    return {stem: (path, truth_paths[stem], mesh_paths.get(stem)) for stem, path in predicted_paths.items()}
