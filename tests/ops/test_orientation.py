"""Normals are oriented out of closed shapes, up from terrain, and along given directions."""

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from shapes import SPHERE

from pointup.ops.mesh import Mesh
from pointup.ops.normals import ORIENTATION_NEIGHBOR_COUNT, compute_normal_signs
from pointup.ops.vectors import dot, normalize_vectors


def compute_flipped_fraction(points, expected_normals, directions=None, normal_noise=0.02):
    rng = np.random.default_rng(0)
    normals = normalize_vectors(expected_normals + rng.normal(0, normal_noise, points.shape))
    normals *= rng.choice([-1, 1], (len(points), 1))
    neighbors = KDTree(points).query(points, range(2, ORIENTATION_NEIGHBOR_COUNT + 2))[1]
    signs = compute_normal_signs(points, normals, neighbors, directions)
    return np.mean(signs * dot(normals, expected_normals) < 0)


def sample_terrain(noise=0.0):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 50, (2, 2500))
    points = np.column_stack([x, y, 5 * np.sin(x / 6) + rng.normal(0, noise, 2500)])
    return points, normalize_vectors(np.column_stack([-5 / 6 * np.cos(x / 6), 0 * x, 0 * x + 1]))


@pytest.mark.parametrize("thickness", [0.3, 1.0])  # in spacings
@pytest.mark.parametrize("shape", ["plate", "tube"])
def test_compute_normal_signs_orients_both_sides_of_thin_wall(shape, thickness):
    if shape == "plate":
        mesh = trimesh.creation.box([45, 45, thickness])
    else:
        mesh = trimesh.creation.annulus(12, 12 + thickness, 26, sections=128)
    points, normals, _ = Mesh(mesh.vertices, mesh.faces).sample(4000, np.random.default_rng(0))
    assert compute_flipped_fraction(points, normals) < 0.05


def test_compute_normal_signs_orients_disconnected_objects_of_any_size():
    sphere = SPHERE.sample_even(500)
    points = np.vstack([sphere, 0.01 * sphere + 3, sphere + 1e6])
    assert compute_flipped_fraction(points, np.tile(sphere, (3, 1))) == 0


@pytest.mark.parametrize("noise", [0, 0.3])
def test_compute_normal_signs_orients_open_terrain_up(noise):
    assert compute_flipped_fraction(*sample_terrain(noise), normal_noise=noise / 3) < 0.005


def test_compute_normal_signs_propagates_from_known_directions():
    points, normals = sample_terrain()
    directions = np.outer(points[:, 0] < 5, [0, 0, -1.0])
    assert compute_flipped_fraction(points, -normals, directions) == 0
