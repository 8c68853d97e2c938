"""A simulated street and a spinning LiDAR. Units are meters, the sensor is at the origin, and z is up."""

from typing import NamedTuple

import numpy as np

GROUND_Z = -1.8


class Box(NamedTuple):
    min_corner: tuple
    max_corner: tuple

    def intersect_rays(self, origins, directions):
        """Return the range of each ray's first hit, or infinity."""
        with np.errstate(divide="ignore", invalid="ignore"):
            slab_ranges = (np.array([self.min_corner, self.max_corner])[:, None] - origins) / directions
        entries, exits = slab_ranges.min(axis=0).max(axis=1), slab_ranges.max(axis=0).min(axis=1)
        return np.where((entries > 0) & (entries <= exits), entries, np.inf)

    def compute_distance(self, points):
        return _combine_axis_distances(np.maximum(self.min_corner - points, points - self.max_corner))


class Pole(NamedTuple):
    center: tuple  # x, y
    radius: float
    top_z: float

    def intersect_rays(self, origins, directions):
        """Return the range of each ray's first hit, or infinity."""
        offsets, horizontal = self.center - origins[:, :2], directions[:, :2]
        a, half_b = (horizontal**2).sum(axis=1), (offsets * horizontal).sum(axis=1)
        discriminants = half_b**2 - a * ((offsets**2).sum(axis=1) - self.radius**2)
        entries = (half_b - np.sqrt(np.abs(discriminants))) / a
        below_top_mask = origins[:, 2] + entries * directions[:, 2] < self.top_z
        return np.where((discriminants > 0) & (entries > 0) & below_top_mask, entries, np.inf)

    def compute_distance(self, points):
        radial_distances = np.linalg.norm(points[:, :2] - self.center, axis=1) - self.radius
        return _combine_axis_distances(np.column_stack([radial_distances, points[:, 2] - self.top_z]))


def _combine_axis_distances(signed_distances):
    """Return the unsigned distance to a solid's surface from (N, D) signed distances along its axes."""
    outside = np.linalg.norm(np.maximum(signed_distances, 0), axis=1)
    return outside - np.minimum(signed_distances.max(axis=1), 0)


# Elevations in degrees, and firings per revolution. Runs of nearly equal gaps are rounded to equal ones.
SENSORS = {
    "Velodyne VLP-16": (np.linspace(-15, 15, 16), 1800),
    "Velodyne HDL-64E": (np.r_[-24.3:-8.8:32j, -8.3:2:32j], 2000),
    "Hesai Pandar40P": (np.r_[-25, -19, -14:-7:8j, -6.1:1.9:25j, 3, 5, 8, 11, 14.8], 1800),
    "Hesai Pandar128": (
        np.r_[
            -24.7,
            -23,
            -21.6,
            -20.3:-17.6:5j,
            -17.3:-6.3:31j,
            -5.9:2.2:66j,
            2.6:7.9:16j,
            8.6:10.6:4j,
            11.9,
            13.4,
            15.1,
        ],
        1800,
    ),
    "Hesai PandarQT64": (np.degrees(np.arcsin(np.linspace(-0.789, 0.789, 64))), 600),
    "RoboSense Helios-5515": (np.r_[-55:-10:16j, -8:4:10j, 5.5, 7:15:5j], 1800),
    "RoboSense Bpearl, facing down": (-np.linspace(2.31, 89.5, 32), 1800),
    "Ouster OS0-128": (np.linspace(-45, 45, 128), 1024),
    "Ouster OS1-128": (np.linspace(-22.5, 22.5, 128), 1024),
    "Ouster OS2-128": (np.linspace(-11.25, 11.25, 128), 512),
}

ROAD = Box((-500, -500, GROUND_Z - 100), (500, 500, GROUND_Z))


def make_street(seed=0):
    """Return the solids of a road between two rows of houses, with alleys, parked cars and poles."""
    rng = np.random.default_rng(seed)

    def make_box(side, x, length, setback, depth, height):
        min_y, max_y = sorted([side * setback, side * (setback + depth)])
        return Box((x, min_y, GROUND_Z), (x + length, max_y, GROUND_Z + height))

    solids = [ROAD]
    for side in (-1, 1):
        for x in range(-60, 60, 20):
            house = make_box(side, x, rng.uniform(12, 19), rng.uniform(9, 15), 10, rng.uniform(4, 14))
            car = make_box(side, x + rng.uniform(0, 14), 4.4, rng.uniform(3, 5), 1.8, rng.uniform(1.3, 2.2))
            pole = Pole((x + rng.uniform(0, 20), side * 7.5), rng.uniform(0.06, 0.25), 4)
            solids += [house, car, pole]
    return solids


def simulate_sweep(
    solids,
    beams=16,
    firing_count=1200,
    noise=0.02,
    max_range=80,
    travel=0.0,
    staggered=True,
    organized=False,
    seed=0,
):
    """Return the (N, 3) points of one revolution, ring by ring.

    Args:
        beams: the elevations in degrees, or a count of beams from -24 to 8 degrees.
        noise: standard deviation of the range.
        travel: the sensor's motion along x during the revolution, as in a motion-compensated sweep.
        staggered: each beam fires at its own azimuths.
        organized: return (beams, firing_count, 3) points instead, with NaN for no return.
    """
    rng = np.random.default_rng(seed)
    beam_elevations = np.radians(np.linspace(-24, 8, beams) if np.isscalar(beams) else beams)
    firing_offsets = staggered * rng.random((len(beam_elevations), 1))
    phases = ((np.arange(firing_count) + firing_offsets) / firing_count).ravel()
    elevations, azimuths = np.repeat(beam_elevations, firing_count), 2 * np.pi * phases
    directions = np.column_stack(
        [np.cos(elevations) * np.cos(azimuths), np.cos(elevations) * np.sin(azimuths), np.sin(elevations)]
    )
    origins = np.outer(phases - 0.5, [travel, 0, 0])
    ranges = np.min([solid.intersect_rays(origins, directions) for solid in solids], axis=0)
    ranges += rng.normal(0, noise, len(ranges))
    hit_mask = ranges < max_range
    points = origins + np.where(hit_mask, ranges, np.nan)[:, None] * directions
    return points.reshape(-1, firing_count, 3) if organized else points[hit_mask]


def compute_distance_to_solids(solids, points):
    """Return the exact distance from each of (N, 3) `points` to the nearest surface."""
    return np.min([solid.compute_distance(points) for solid in solids], axis=0)
