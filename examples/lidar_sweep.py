"""Upsample a LiDAR sweep between its rings, and render it before and after.

    python examples/lidar_sweep.py [SWEEP]

SWEEP is a file in its sensor's frame, such as a KITTI .bin. With none, a 16-beam sweep is simulated.
"""

import sys

import numpy as np

import pointup
from pointup.viewing import view


def simulate_sweep():
    """Simulate a sensor 1.8 m above the ground, inside four walls that are 3 m high."""
    elevation, azimuth = np.meshgrid(
        np.radians(np.linspace(-25, 5, 16)), np.radians(np.arange(0.1, 360, 0.3))
    )
    x, y = np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth)
    directions = np.stack([x, y, np.sin(elevation)], axis=-1).reshape(-1, 3)
    ranges = (np.where(directions < 0, [-9, -7, -1.8], [14, 10, np.inf]) / directions).min(axis=1)
    points = directions * (ranges + np.random.default_rng(0).normal(0, 0.01, len(directions)))[:, None]
    return pointup.PointCloud(points[points[:, 2] < 1.2])


sweep = pointup.read(sys.argv[1]) if len(sys.argv) > 1 else simulate_sweep()
dense = pointup.upsample(sweep, ratio=8)  # for a sweep in a map frame, add sensor=(x, y, z)
pointup.write("dense_sweep.ply", dense)
view({"sweep": sweep, "upsampled": dense}, "sweep.png", color="new")
print(f"{len(dense):,} points from {len(sweep):,}; see dense_sweep.ply and sweep.png")
