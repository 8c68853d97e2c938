"""Estimated normals are perpendicular to the true surface, and on its outer side."""

import numpy as np
import pytest
import trimesh
from shapes import SPHERE, SQUARE

import pointup
from pointup import PointCloud
from pointup.ops.mesh import Mesh
from pointup.ops.mesh_bvh import compute_point_mesh_distance
from pointup.ops.vectors import dot
from pointup.upsampling.normal_estimation import estimate_cloud_normals

BACKEND = pointup.Upsampler().backend
SPHERE_POINTS = SPHERE.sample_even(1000)


def estimate(cloud, **options):
    return estimate_cloud_normals(PointCloud.from_array(cloud), BACKEND, 1, lambda fraction: None, **options)


def test_normals_replace_existing_ones_and_keep_every_row():
    points = np.vstack([[[np.nan] * 3], SPHERE_POINTS, SPHERE_POINTS[:20]])
    actual = estimate(PointCloud(points, {"normal": np.ones_like(points)}))
    assert np.isnan(actual[0]).all()
    assert dot(actual[1:], points[1:]) == pytest.approx(1, abs=1e-3)


def test_normals_face_sensor():
    assert dot(estimate(SPHERE_POINTS, sensor=[0, 0, 0.1]), SPHERE_POINTS).max() < -0.99


@pytest.mark.parametrize("thickness", [0.6, 1.5])  # in spacings
def test_normals_point_out_of_thin_walled_cup(thickness):
    radius, height = 12, 20
    profile = [
        [0, 0],
        [radius, 0],
        [radius, height],
        [radius - thickness, height],
        [radius - thickness, thickness],
        [0, thickness],
    ]
    cup = trimesh.creation.revolve(profile, sections=96)
    mesh = Mesh(cup.vertices, cup.faces)
    points = mesh.sample_poisson_disk(round(cup.area), np.random.default_rng(0))
    expected = cup.face_normals[compute_point_mesh_distance(points, mesh)[1]]
    assert np.mean(dot(estimate(points), expected) < 0) < 0.05


def test_normals_of_ground_under_canopy_point_up():
    canopy = np.random.default_rng(0).uniform([0, 0, 0.02], [1, 1, 0.4], (3000, 3))
    cloud = PointCloud(
        np.vstack([SQUARE.sample_even(500), canopy]), {"classification": np.repeat([2, 5], [500, 3000])}
    )
    assert estimate(cloud)[:500, 2].min() > 0.99


def test_normals_of_tile_follow_guide():
    tile = SPHERE_POINTS[SPHERE_POINTS[:, 2] < -0.5]
    guide = PointCloud(SPHERE_POINTS[::10], {"normal": SPHERE_POINTS[::10]})
    for sign in (1, -1):
        guide.attributes["normal"] = sign * guide.points
        assert (sign * dot(estimate(tile, guide=guide, axis_scale=np.ones(3)), tile)).min() > 0.99
