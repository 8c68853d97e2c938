"""Time each command from launch to exit, on LAZ files of a knot.

    python benchmarks/commands.py [--reference PATH]

Run it on an idle machine, with the mesh extra installed.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import trimesh
from timing import REFERENCE_HELP, format_milliseconds, print_table, time_command

import pointup
from pointup.viewing.knot import make_colored_knot

SMALL_COUNT, LARGE_COUNT = 2048, 100_000


def list_commands(point_count, directory):
    """Write an input of `point_count` points, and return the arguments of each command by its label."""
    sparse_path, dense_path = directory / f"{point_count}.laz", directory / f"{point_count}-dense.laz"
    pointup.write(sparse_path, make_colored_knot(point_count))
    upsample = ["upsample", sparse_path, dense_path, "--overwrite"]
    view = ["view", sparse_path, dense_path, "--overwrite", "--output"]
    return {
        "`upsample`": upsample,
        "`upsample --threads 1`": [*upsample, "--threads", 1],
        "`upsample --model fast`": [*upsample, "--model", "fast"],
        "`denoise`": ["denoise", sparse_path, directory / "denoised.laz", "--overwrite"],
        "`normals`": ["normals", sparse_path, directory / "normals.laz", "--overwrite"],
        "`info`": ["info", sparse_path],
        "`convert` to text": ["convert", sparse_path, directory / "cloud.xyz", "--overwrite"],
        "`evaluate`": ["evaluate", dense_path, "--truth", sparse_path],
        "`view` to PNG": [*view, directory / "view.png"],
        "`view` to HTML": [*view, directory / "view.html"],
        "`mesh`": ["mesh", sparse_path, directory / "mesh.ply", "--overwrite"],
    }


def time_median(arguments, *source_directories, round_count=3):
    """Return the median seconds of a command in each version of pointup, run in alternation."""
    rounds = [[time_command(arguments, path)[0] for path in source_directories] for _ in range(round_count)]
    return np.median(rounds, axis=0)


def time_cloud_commands(small_commands, large_commands):
    for label, arguments in small_commands.items():
        (small_seconds,) = time_median(arguments, None)
        large_seconds, memory = time_command(large_commands[label])
        yield (
            label,
            format_milliseconds(small_seconds),
            format_milliseconds(large_seconds),
            f"{memory:.0f} MB",
        )


def time_other_commands(directory):
    trimesh.creation.torus(1, 0.3).export(directory / "torus.ply")
    for label, arguments in {
        "`--help`": ["--help"],
        "`demo`": ["demo", directory / "demo", "--overwrite"],
        "`benchmark` of one mesh": ["benchmark", directory / "torus.ply"],
    }.items():
        yield label, format_milliseconds(time_median(arguments, None)[0])


def compare_with_reference(arguments, reference, directory):
    """Yield table rows for a command's first run, with an empty kernel cache, and for its later runs."""
    first_seconds = [
        time_command(arguments, path, tempfile.mkdtemp(dir=directory))[0] for path in (None, reference)
    ]
    later_seconds = time_median(arguments, None, reference, round_count=9)
    for label, seconds in {"`upsample`, first run": first_seconds, "`upsample`": later_seconds}.items():
        yield label, *map(format_milliseconds, seconds), f"{seconds[0] / seconds[1]:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reference", type=Path, help=REFERENCE_HELP)
    reference = parser.parse_args().reference
    with tempfile.TemporaryDirectory() as name:
        small_commands, large_commands = (list_commands(n, Path(name)) for n in (SMALL_COUNT, LARGE_COUNT))
        header = ["command", f"{SMALL_COUNT:,} points", f"{LARGE_COUNT:,} points", "its peak memory"]
        print_table(header, time_cloud_commands(small_commands, large_commands))
        print_table(["command", "time"], time_other_commands(Path(name)))
        if reference:
            rows = compare_with_reference(small_commands["`upsample`"], reference, Path(name))
            print_table([f"{SMALL_COUNT:,} points", "this version", "reference", "ratio"], rows)
