"""Upsample smooth terrain of any size from LAZ to LAZ, and compare the result with the true ground.

    python benchmarks/large.py 1000000 [--model NAME ...] [--reference PATH] [options of pointup upsample]

The terrain has 4 random points per square meter, in flight lines. Run it on an idle machine.
"""

import argparse
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pyproj
from timing import REFERENCE_HELP, print_table, time_command

ORIGIN = np.array([500_000.0, 5_400_000.0, 0.0])
DENSITY = 4  # points per square meter
FLIGHT_LINE_POINT_COUNT = 100_000
MAX_WARM_UP_POINT_COUNT = 1_000_000


def compute_height(x, y):
    """Return the ground's height at `x`, `y` from ORIGIN, all in meters."""
    return 300 + 20 * np.sin(x / 90) * np.cos(y / 70) + 2 * np.sin(x / 13 + y / 17)


def write_terrain(path, point_count):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = ORIGIN, [0.001] * 3
    header.add_crs(pyproj.CRS(32632))
    width, rng = np.sqrt(point_count / DENSITY), np.random.default_rng(0)
    with laspy.open(path, "w", header=header) as writer:
        for start in range(0, point_count, FLIGHT_LINE_POINT_COUNT):
            count = min(FLIGHT_LINE_POINT_COUNT, point_count - start)
            x = np.sort(rng.uniform(0, width, count))
            y = rng.uniform(start, start + count, count) * width / point_count
            line = laspy.ScaleAwarePointRecord.zeros(count, header=header)
            line.x, line.y, line.z = (np.column_stack([x, y, compute_height(x, y)]) + ORIGIN).T
            line.intensity, line.gps_time = rng.integers(0, 4096, count), (start + np.arange(count)) / 1e5
            line.classification = np.full(count, 2)
            line.return_number = line.number_of_returns = np.ones(count, np.uint8)
            writer.write_points(line)


def measure_errors(path):
    """Return the point count, the count within 2 cm of the ground's height, and the maximum error."""
    point_count, inlier_count, max_error = 0, 0, 0.0
    with laspy.open(path) as reader:
        for chunk in reader.chunk_iterator(1_000_000):
            x, y, z = (np.column_stack([chunk.x, chunk.y, chunk.z]) - ORIGIN).T
            errors = np.abs(z - compute_height(x, y))
            point_count += len(errors)
            inlier_count += np.sum(errors <= 0.02)
            max_error = max(max_error, errors.max())
    return point_count, inlier_count, max_error


def run_models(options, upsample_options, directory):
    sparse_path, dense_path = directory / "sparse.laz", directory / "dense.laz"
    # Some kernels compile only for tiles, or for rare neighborhoods, so the warm-up is large too.
    write_terrain(sparse_path, min(options.point_count, MAX_WARM_UP_POINT_COUNT))
    for source_directory in [None, *filter(None, [options.reference])]:
        time_command(
            ["upsample", sparse_path, dense_path, "--overwrite", "--model", "fast"], source_directory
        )
    write_terrain(sparse_path, options.point_count)
    for model in options.model:
        arguments = ["upsample", sparse_path, dense_path, "--overwrite", "--model", model, *upsample_options]
        seconds, memory = time_command(arguments)
        output_count, inlier_count, max_error = measure_errors(dense_path)
        row = [f"{options.point_count:,}", f"{output_count:,}", f"`{model}`", f"{seconds:.1f} s"]
        row += [f"{memory / 1e3:.1f} GB", f"{inlier_count / output_count:.4%}", f"{100 * max_error:.1f} cm"]
        if options.reference:
            row.append(f"{time_command(arguments, options.reference)[0] / seconds:.2f}")
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("point_count", type=int)
    parser.add_argument("--model", nargs="+", default=["default", "fast"])
    parser.add_argument("--reference", type=Path, help=REFERENCE_HELP)
    parser.add_argument("--directory", type=Path, help="parent of the temporary files")
    options, upsample_options = parser.parse_known_args()
    header = ["input", "output", "model", "time", "peak memory", "within 2 cm", "maximum error"]
    header += ["speedup over the reference"] * bool(options.reference)
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        print_table(header, run_models(options, upsample_options, Path(name)))
