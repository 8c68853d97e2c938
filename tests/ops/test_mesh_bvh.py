"""Closest-point and ray queries on meshes."""

import numpy as np
import pytest
import trimesh

from pointup.ops.mesh import Mesh
from pointup.ops.mesh_bvh import cast_rays, compute_point_mesh_distance


@pytest.mark.parametrize("translation", [0, 4e6])
def test_point_mesh_distance_matches_brute_force(translation):
    rng = np.random.default_rng(0)
    vertices = (rng.random((60, 1, 3)) + rng.normal(0, 0.1, (60, 3, 3))).reshape(-1, 3)
    faces, points = np.arange(180).reshape(60, 3), rng.random((200, 3))
    offsets = [trimesh.triangles.closest_point(vertices[faces], np.tile(p, (60, 1))) - p for p in points]
    expected = np.linalg.norm(offsets, axis=2)
    degenerate_faces = [[0, 0, 0], [0, 1, 1]]  # a vertex and an edge of face 0
    mesh = Mesh(vertices + translation, np.vstack([faces, degenerate_faces]))
    distances, face_indices = compute_point_mesh_distance(points + translation, mesh)
    np.testing.assert_allclose(distances, expected.min(axis=1), atol=1e-8)
    np.testing.assert_array_equal(np.where(face_indices < 60, face_indices, 0), expected.argmin(axis=1))


def test_cast_rays_hits_the_front_of_a_box_or_misses():
    box = trimesh.creation.box().subdivide().subdivide()
    mesh, origin = Mesh(box.vertices, box.faces), np.array([0, 0, 2.5])
    rays = np.vstack([np.random.default_rng(0).uniform(-1, 1, (500, 3)) * [1, 1, 0] - [0, 0, 2], [0, 0, -2]])
    lengths = np.linalg.norm(rays, axis=1)
    ranges, face_indices = cast_rays(origin, rays / lengths[:, None], mesh)
    hit_mask = np.abs(rays[:, :2]).max(axis=1) < 0.5
    np.testing.assert_allclose(ranges, np.where(hit_mask, lengths, np.inf))
    assert (box.face_normals[face_indices[hit_mask], 2] == 1).all()
    assert np.isinf(cast_rays(origin, -rays / lengths[:, None], mesh)[0]).all()
