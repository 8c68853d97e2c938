"""Time each format's writer and reader on colored terrain: python benchmarks/formats.py [POINT_COUNT]"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from timing import format_milliseconds, print_table, time_alternately, time_command

import pointup

SUFFIXES = (".ply", ".pcd", ".las", ".laz", ".e57", ".npy", ".npz", ".bin", ".xyz", ".csv", ".pts")


def make_terrain(point_count):
    """Make rolling ground with millimeter resolution, color and intensity, in scan order."""
    rng = np.random.default_rng(0)
    column_count = int(np.ceil(point_count**0.5))
    cells = np.stack(np.divmod(np.arange(point_count), column_count), axis=1)
    xy = (cells + rng.random((point_count, 2))) / 10
    attributes = {
        "intensity": rng.integers(0, 4096, point_count, np.uint16),
        "color": rng.integers(0, 256, (point_count, 3), np.uint8),
    }
    return pointup.PointCloud(np.column_stack([xy, np.sin(xy / 5).sum(axis=1)]).round(3), attributes)


def time_format(label, path, cloud):
    pointup.write(path, make_terrain(100), overwrite=True)  # imports the format's library
    write, read = partial(pointup.write, path, cloud, overwrite=True), partial(pointup.read, path)
    seconds = time_alternately(write, read, timer=time.perf_counter, max_rounds=3)
    convert_seconds, memory = time_command(["convert", path, path.with_stem("copy"), "--overwrite"])
    times = map(format_milliseconds, [*seconds, convert_seconds])
    return label, f"{path.stat().st_size / 1e6:.0f} MB", *times, f"{memory:.0f} MB"


def time_formats(cloud, directory):
    for suffix in SUFFIXES:
        yield time_format(f"`{suffix}`", directory / f"cloud{suffix}", cloud)
    survey = pointup.read(directory / "cloud.laz")
    off_grid = replace(survey, points=survey.points + 0.0003)
    yield time_format("`.laz`, off its header's grid", directory / "cloud.laz", off_grid)


if __name__ == "__main__":
    cloud = make_terrain(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
    header = [f"{len(cloud):,} points", "size", "write", "read", "`convert`", "its peak memory"]
    with tempfile.TemporaryDirectory() as name:
        print_table(header, time_formats(cloud, Path(name)))
