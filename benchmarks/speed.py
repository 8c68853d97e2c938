"""Time the models against PCL's moving least squares (MLS), then denoising, normals and two sensors' frames.

    python benchmarks/speed.py [--method NAME ...] [--sweep PATH]

Run it on an idle machine. It needs the mesh extra, a C++ compiler, pkg-config and PCL (libpcl-dev on Debian).
"""

import argparse
import time
from functools import partial
from itertools import starmap

import numpy as np
from baselines import estimate_open3d_normals, upsample_mls, upsample_poisson
from scipy.spatial import KDTree
from timing import format_milliseconds, print_table, time_alternately

import pointup
from pointup.models.registry import list_bundled_models
from pointup.viewing.knot import make_colored_knot

SETTINGS = [(2048, 4), (2048, 16), (100_000, 4), (100_000, 16)]  # (point count, ratio)
SLOW_METHODS = ("puno", "pu-transformer", "poisson")  # timed at 2,048 points only


def time_method(name):
    """Return a table row: CPU time on one thread in each setting, and its ratio to that of MLS."""
    if name == "mls":
        label, method = "PCL's MLS", upsample_mls
    elif name == "poisson":
        label, method = "Open3D's Poisson resampling", upsample_poisson
    else:
        label, method = f"`{name}`", partial(pointup.Upsampler(name, "cpu", threads=1), resample=True)
    for function in (method, upsample_mls):
        function(make_colored_knot(500).points, 16)  # warm-up
    row = [label]
    for point_count, ratio in SETTINGS:
        if point_count > 2048 and name in SLOW_METHODS:
            row.append("")
            continue
        points = make_colored_knot(point_count).points
        seconds, mls_seconds = time_alternately(
            partial(method, points, ratio), partial(upsample_mls, points, ratio), timeout=8
        )
        row.append(f"{format_milliseconds(seconds)} ({seconds / mls_seconds:.2f})")
    return row


def time_point_function(label, function, baseline):
    """Return a table row: CPU time on one thread for a noisy knot, and its ratio to that of `baseline`."""
    row = [label]
    for point_count in (500, 2048, 100_000):
        points = make_colored_knot(point_count).points
        spacing = np.median(KDTree(points).query(points, [2])[0])
        points = points + np.random.default_rng(0).normal(0, spacing / 2, points.shape)
        seconds, baseline_seconds = time_alternately(
            partial(function, points, threads=1), partial(baseline, points), timeout=1
        )
        row.append(f"{format_milliseconds(seconds)} ({seconds / baseline_seconds:.2f})")
    return [row[0], *row[2:]]  # the smallest cloud is a warm-up


def scan_room(directions, lower, upper, noise):
    """Cast (N, 3) unit `directions` from the origin inside the box from `lower` to `upper`, among spheres."""
    rng = np.random.default_rng(0)
    ranges = (np.where(directions < 0, lower, upper) / directions).min(axis=1)
    radius = 0.15 * np.subtract(upper, lower).min()
    for center in rng.uniform(lower, upper, (30, 3)):
        along = directions @ center
        discriminant = along**2 - center @ center + radius**2
        hit_ranges = along - np.sqrt(np.abs(discriminant))
        ranges = np.where((discriminant > 0) & (hit_ranges > 0), np.minimum(ranges, hit_ranges), ranges)
    return directions * (ranges + rng.normal(0, noise, len(ranges)))[:, None]


def simulate_sweep():
    """Simulate 64 beams of 1,800 firings, with 2 cm of range noise."""
    elevation, azimuth = np.radians(np.mgrid[-24.8:2:64j, 0.1:360:0.2]).reshape(2, -1)
    x, y = np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth)
    return scan_room(np.column_stack([x, y, np.sin(elevation)]), [-30, -12, -1.8], [40, 15, 5], 0.02)


def simulate_depth_frame():
    """Simulate a 640 x 480 depth camera, with 1 mm of range noise."""
    v, u = (np.mgrid[-239.5:240, -319.5:320] / 525).reshape(2, -1)
    directions = np.column_stack([u, v, np.ones_like(u)]) / np.sqrt(u**2 + v**2 + 1)[:, None]
    return scan_room(directions, [-2, -1.5, -1], [2, 1.2, 4], 0.001)


def time_frame(label, points, model):
    """Return a table row: wall-clock time at 4x on two threads."""
    upsample = partial(pointup.Upsampler(model, "cpu", threads=2), points)
    upsample()  # warm-up
    (seconds,) = time_alternately(upsample, timer=time.perf_counter)
    return [label, f"{len(points):,}", format_milliseconds(seconds)]


if __name__ == "__main__":
    methods = [*list_bundled_models(), "poisson", "mls"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--method", nargs="*", choices=methods, default=methods)
    parser.add_argument("--sweep", help="a LiDAR sweep to time, instead of a simulated one")
    options = parser.parse_args()
    header = ["time (ratio to MLS)", *(f"{count:,} points, {ratio}x" for count, ratio in SETTINGS)]
    print_table(header, map(time_method, options.method))
    functions = [
        ("`denoise`, to MLS projection", pointup.denoise, partial(upsample_mls, ratio=1)),
        (
            "`estimate_normals`, to Open3D's oriented normals",
            pointup.estimate_normals,
            estimate_open3d_normals,
        ),
    ]
    print_table(["time (ratio)", "2,048 points", "100,000 points"], starmap(time_point_function, functions))
    sweep = pointup.read(options.sweep) if options.sweep else simulate_sweep()
    frames = [
        ("64-beam sweep", sweep, "default"),
        ("VGA depth frame, `fast`", simulate_depth_frame(), "fast"),
    ]
    print_table(["4x on two threads", "points", "time"], starmap(time_frame, frames))
