"""Upsample simulated forests, scan lines, wires, outliers and noise, and compare with their true geometry.

python benchmarks/real_scans.py [MODEL ...]
"""

import sys

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from timing import print_table

import pointup


def get_generated_points(upsampler, points, **options):
    dense = upsampler(pointup.PointCloud(points), **options)
    return dense.points[dense.attributes["synthetic"]]


def measure_forest(upsampler, rng):
    """Forest over hills, a quarter of the ground withheld: RMSE of the output's TIN over the input's"""
    x, y = rng.uniform(0, 100, (2, 6500))
    heights = np.r_[rng.normal(0, 0.1, 1500), rng.uniform(0.3, 8, 1500), rng.normal(18, 3, 3500)]
    points = np.c_[x, y, 8 * np.sin(x / 17) * np.cos(y / 23) + 2 * np.sin(x / 6 + y / 8) + heights]
    withheld = points[:375]
    sparse = pointup.PointCloud(points, {"classification": np.repeat([2, 1], [1500, 5000])})[375:]
    errors = []
    for cloud in (sparse, upsampler(sparse)):
        ground = cloud.points[cloud.attributes["classification"] == 2]
        errors.append(LinearNDInterpolator(ground[:, :2], ground[:, 2])(withheld[:, :2]) - withheld[:, 2])
    input_rmse, output_rmse = np.sqrt(np.mean(np.square(errors)[:, np.isfinite(errors).all(axis=0)], axis=1))
    return f"{output_rmse / input_rmse:.2f}"


def measure_scan_lines(upsampler, rng):
    """Scan lines 30 steps apart: new points in the middle half of the gaps"""
    x, y = np.meshgrid(np.arange(0, 20, 1 / 30), np.arange(20))
    points = np.c_[x.ravel(), y.ravel(), np.sin(x.ravel() / 4)] + rng.normal(0, 0.015, (x.size, 3))
    return f"{np.mean(np.abs(get_generated_points(upsampler, points)[:, 1] % 1 - 0.5) < 0.25):.0%}"


def measure_wires(upsampler, rng):
    """Three wires 2 m apart, with 2 cm of noise: largest distance of a new point from them"""
    x, y = (values.ravel() for values in np.meshgrid(np.arange(0, 60, 0.5), [8, 10, 12]))
    wires = np.c_[x, y, 10 + 0.003 * (x - 30) ** 2] + rng.normal(0, 0.02, (len(x), 3))
    generated = get_generated_points(upsampler, np.r_[rng.random((4000, 3)) * [60, 20, 0], wires])
    x, y, z = generated[generated[:, 2] > 1].T
    distances = np.hypot(np.abs(y[:, None] - [8, 10, 12]).min(axis=1), z - 10 - 0.003 * (x - 30) ** 2)
    return f"{100 * distances.max():.0f} cm"


def measure_outliers(upsampler, rng):
    """8,000 points on a sphere and 800 outliers, resampled: points over 2 spacings off the sphere"""
    directions = rng.normal(size=(8000, 3))
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    generated = get_generated_points(
        upsampler, np.r_[sphere, rng.uniform(-1.5, 1.5, (800, 3))], resample=True
    )
    return f"{np.count_nonzero(np.abs(np.linalg.norm(generated, axis=1) - 1) > 0.08)}"


def measure_thick_surface(upsampler, rng):
    """A road with 10 cm spacing and 20 cm of noise, resampled: standard deviation of the height"""
    road = np.c_[rng.uniform(0, 10, (10_000, 2)), rng.normal(0, 0.2, 10_000)]
    return f"{100 * get_generated_points(upsampler, road, resample=True)[:, 2].std():.1f} cm"


def main():
    models = sys.argv[1:] or ["default", "fast"]
    upsamplers = [pointup.Upsampler(model) for model in models]
    measures = measure_forest, measure_scan_lines, measure_wires, measure_outliers, measure_thick_surface
    rows = (
        [measure.__doc__, *(measure(upsampler, np.random.default_rng(0)) for upsampler in upsamplers)]
        for measure in measures
    )
    print_table(["case", *(f"`{model}`" for model in models)], rows)


if __name__ == "__main__":
    main()
