"""Analytic surfaces with exact distance functions, and nearest-neighbor metrics."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pointup.ops.sampling import POISSON_OVERSAMPLING, sample_poisson_disk

TUBE_RADIUS = 0.35  # of the torus, whose major radius is 1


class Shape(NamedTuple):
    sample_random: Callable  # (count, rng) -> (count, 3) uniformly random points
    compute_distance: Callable  # (N, 3) points -> (N,) distances to the surface
    area: float

    def sample_even(self, count, seed=0):
        """Return (count, 3) Poisson disk samples."""
        candidates = self.sample_random(POISSON_OVERSAMPLING * count, np.random.default_rng(seed))
        return candidates[sample_poisson_disk(candidates, count, self.area)]

    def compute_spacing(self, count):
        """Return the square root of the area per point."""
        return np.sqrt(self.area / count)


def _sample_sphere(count, rng):
    points = rng.normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _sample_torus(count, rng):
    u, v, random_values = rng.random((3, 2 * count + 50))
    radii = 1 + TUBE_RADIUS * np.cos(2 * np.pi * v)
    x, y = radii * np.cos(2 * np.pi * u), radii * np.sin(2 * np.pi * u)
    points = np.column_stack([x, y, TUBE_RADIUS * np.sin(2 * np.pi * v)])
    return points[random_values < radii / (1 + TUBE_RADIUS)][:count]  # rejection sampling by area


def _sample_cube(count, rng):
    points = rng.uniform(-1, 1, (count, 3))
    points[np.arange(count), rng.integers(3, size=count)] = rng.choice([-1, 1], count)
    return points


def _compute_torus_distance(points):
    x, y, z = points.T
    return abs(np.hypot(np.hypot(x, y) - 1, z) - TUBE_RADIUS)


def _compute_cube_distance(points):
    axis_distances = np.abs(points) - 1
    return np.linalg.norm(np.maximum(axis_distances, 0), axis=1) - np.minimum(axis_distances.max(axis=1), 0)


SPHERE = Shape(_sample_sphere, lambda points: abs(np.linalg.norm(points, axis=1) - 1), 4 * np.pi)
TORUS = Shape(_sample_torus, _compute_torus_distance, 4 * TUBE_RADIUS * np.pi**2)
CUBE = Shape(_sample_cube, _compute_cube_distance, 24.0)
SQUARE = Shape(lambda count, rng: rng.random((count, 3)) * [1, 1, 0], lambda points: abs(points[:, 2]), 1.0)


def compute_distances(query_points, points):
    """Return the distance from each of `query_points` to the nearest of `points`."""
    return KDTree(points).query(query_points)[0]


def compute_nn_distances(points):
    """Return the distance from each point to its nearest neighbor."""
    return KDTree(points).query(points, [2])[0][:, 0]


def compute_nn_distance_cv(points):
    """Return the coefficient of variation of the nearest-neighbor distances: 0 for a regular lattice."""
    distances = compute_nn_distances(points)
    return distances.std() / distances.mean()
