"""Meshes lie on the true surface, end at the cloud's boundaries, and keep its coordinates."""

import os
import sys
from pathlib import Path

import numpy as np
import pyproj
import pytest
import trimesh
from shapes import SPHERE, SQUARE, TORUS

import pointup
from pointup import PointCloud
from pointup.cli.app import main
from pointup.errors import InputError, WriteError
from pointup.meshing import reconstruct, write_mesh
from pointup.meshing.reconstruction import METHODS
from pointup.ops.mesh import Mesh
from pointup.ops.mesh_bvh import compute_point_mesh_distance

UTM_OFFSET = np.array([500_000.123, 5_400_000.456, 100.789])
SPHERE_POINTS = SPHERE.sample_even(400)


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pointup.write("sphere.ply", SPHERE_POINTS)


@pytest.fixture
def open3d():
    return pytest.importorskip("open3d", exc_type=ImportError)


@pytest.mark.parametrize(("method", "scale"), [("ball", 1), ("ball", 1e-9), ("poisson", 1000)])
def test_reconstruct_gives_closed_outward_torus_at_any_scale(open3d, method, scale):
    points = TORUS.sample_even(1200)
    mesh = reconstruct(scale * np.vstack([points, points[:100], [[40, 0, 0], [np.nan] * 3]]), method)
    mesh = trimesh.Trimesh(mesh.vertices / scale, mesh.faces, process=False)
    open_edge_count = np.sum(np.unique(mesh.edges_sorted, axis=0, return_counts=True)[1] != 2)
    assert open_edge_count <= {"poisson": 0, "ball": 8}[method]  # ball pivoting may miss a triangle or two
    assert mesh.volume == pytest.approx(2 * np.pi**2 * 0.35**2, rel=0.03)
    assert TORUS.compute_distance(mesh.triangles_center).max() < 0.2 * TORUS.compute_spacing(1200)


@pytest.mark.parametrize(("method", "min_area_fraction"), [("poisson", 0.995), ("ball", 0.96)])
def test_reconstruct_covers_gaps_among_random_points(open3d, method, min_area_fraction):
    mesh = reconstruct(TORUS.sample_random(1500, np.random.default_rng(0)), method)
    assert min_area_fraction < mesh.area / TORUS.area < 1.02


@pytest.mark.parametrize("method", METHODS)
def test_reconstruct_preserves_holes_and_boundaries(open3d, method):
    points, spacing = SQUARE.sample_even(900) - [0.5, 0.5, 0], SQUARE.compute_spacing(900)
    mesh = reconstruct(points[np.linalg.norm(points, axis=1) > 0.15], method)
    assert np.linalg.norm(mesh.triangles_center, axis=1).min() > 0.15 - spacing
    assert np.abs(mesh.vertices).max() < 0.5 + spacing
    assert mesh.area == pytest.approx(1 - np.pi * 0.15**2, rel=0.12)
    assert mesh.area_faces @ mesh.face_normals[:, 2] > 0.99 * mesh.area


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("radius", "offset", "count"),
    [(0.01, 3, 1500), (0.001, 1.5, 200), (4, 9, 100), (1, 1e6, 400)],
    ids=["denser majority", "denser minority", "sparser minority", "distant"],
)
def test_reconstruct_keeps_objects_of_any_density(open3d, method, radius, offset, count):
    mesh = reconstruct(np.vstack([SPHERE_POINTS, radius * SPHERE.sample_even(count) + offset]), method)
    first_mask = np.linalg.norm(mesh.triangles_center, axis=1) < 1.2
    actual = [mesh.area_faces[first_mask].sum(), mesh.area_faces[~first_mask].sum() / radius**2]
    assert actual == pytest.approx([SPHERE.area] * 2, rel=0.08)


def test_reconstruct_covers_surface_whose_density_varies_widely(open3d):
    radii, angles = 1.006 ** np.arange(-900, 0.0), np.arange(900) * np.pi * (3 - 5**0.5)
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), 0 * radii]) + 5
    mesh = reconstruct(points)
    distances = compute_point_mesh_distance(points, Mesh(np.array(mesh.vertices), np.array(mesh.faces)))[0]
    assert np.quantile(distances / radii, 0.99) < 0.1  # half the local spacing
    assert mesh.area == pytest.approx(np.pi, rel=0.25)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("is_upsampled", "noise"), [(False, 0.25), (True, 0.25), (True, 0.1)])
def test_reconstruct_follows_true_surface_of_noisy_cloud(open3d, method, is_upsampled, noise):
    points = SPHERE.sample_even(1000) + np.random.default_rng(0).normal(
        0, noise * SPHERE.compute_spacing(1000), (1000, 3)
    )
    mesh = reconstruct(pointup.upsample(PointCloud(points)) if is_upsampled else points, method)
    cosines = np.sum(mesh.face_normals * mesh.triangles_center, axis=1) / np.linalg.norm(
        mesh.triangles_center, axis=1
    )
    assert np.average(np.degrees(np.arccos(cosines.clip(max=1))), weights=mesh.area_faces) < 5
    assert mesh.area == pytest.approx(SPHERE.area, rel=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_reconstruct_ignores_near_duplicates(open3d, method):
    points = np.tile(SPHERE_POINTS, (3, 1)) + np.random.default_rng(0).normal(0, 1e-8, (1200, 3))
    assert reconstruct(points, method).area == pytest.approx(SPHERE.area, rel=0.03)


def test_mesh_command_prints_no_solver_warnings(open3d, capfd, monkeypatch):
    solve = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson

    def solve_with_warning(*arguments, **options):
        os.write(2, b"[WARNING] bad average roots")  # as the C++ solver does on some inputs
        return solve(*arguments, **options)

    monkeypatch.setattr(open3d.geometry.TriangleMesh, "create_from_point_cloud_poisson", solve_with_warning)
    assert main(["mesh", "sphere.ply", "mesh.ply", "--threads", "1"]) == 0
    stdout, stderr = capfd.readouterr()
    assert (len(stdout.splitlines()), stderr) == (1, "")


def test_mesh_command_fills_holes_on_request(open3d):
    pointup.write("open.ply", SPHERE_POINTS[SPHERE_POINTS[:, 2] < 0.8])
    assert main(["mesh", "open.ply", "closed.stl", "--fill-holes"]) == 0
    assert trimesh.load_mesh("closed.stl").is_watertight


def test_reconstruct_orients_by_input_normals_or_sensor(open3d):
    partial_normals = -SPHERE_POINTS.copy()
    partial_normals[::3], partial_normals[1::7] = 0, np.nan
    for cloud in (
        PointCloud(SPHERE_POINTS, {"normal": -SPHERE_POINTS}),
        PointCloud(SPHERE_POINTS, {"normal": partial_normals}),
        PointCloud(SPHERE_POINTS, sensor=np.zeros(3)),
    ):
        assert reconstruct(cloud, "ball").volume == pytest.approx(-4 / 3 * np.pi, rel=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_mesh_command_keeps_survey_coordinates_and_colors(open3d, method, capsys):
    colors = np.where(SPHERE_POINTS[:, 2:] > 0, [65535, 2570, 0], [0, 5140, 51400]).astype(np.uint16)
    survey = PointCloud(SPHERE_POINTS + UTM_OFFSET, {"color": colors}, pyproj.CRS(32632).to_wkt())
    pointup.write("survey.laz", survey)
    assert main(["mesh", "survey.laz", "mesh.ply", "--method", method]) == 0
    assert "the CRS" in capsys.readouterr().out
    vertices = pointup.read("mesh.ply")
    offsets = vertices.points - UTM_OFFSET
    assert SPHERE.compute_distance(offsets).max() < 0.01
    assert (vertices.attributes["color"][offsets[:, 2] > 0.3] == [255, 10, 0]).all()
    assert (vertices.attributes["color"][offsets[:, 2] < -0.3] == [0, 20, 200]).all()


def test_reconstruct_meshes_geographic_coordinates_in_meters(open3d):
    meters_per_degree = np.array([55_800, 111_412, 1])
    cloud = PointCloud(20 * SPHERE_POINTS / meters_per_degree + [10, 60, 0], crs=pyproj.CRS(4326).to_wkt())
    mesh = reconstruct(cloud)
    assert mesh.is_watertight
    assert SPHERE.compute_distance((mesh.vertices - [10, 60, 0]) * meters_per_degree / 20).max() < 0.01


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".off"])
def test_ball_pivoting_writes_exact_input_points(open3d, suffix):
    expected = reconstruct(SPHERE_POINTS + UTM_OFFSET, "ball")
    write_mesh(f"mesh{suffix}", expected)
    actual = trimesh.load_mesh(f"mesh{suffix}", process=False)
    assert set(map(tuple, actual.vertices)) == set(map(tuple, SPHERE_POINTS + UTM_OFFSET))
    assert np.array_equal(actual.triangles, expected.triangles)


@pytest.mark.parametrize("suffix", [".stl", ".glb"])
def test_write_mesh_rejects_float32_format_only_if_it_moves_vertices(suffix):
    mesh = trimesh.creation.icosphere(1)
    write_mesh(f"near{suffix}", mesh)
    assert trimesh.load_mesh(f"near{suffix}").volume == pytest.approx(mesh.volume)
    with pytest.raises(WriteError, match="32-bit"):
        write_mesh(f"far{suffix}", mesh.apply_translation(UTM_OFFSET))
    assert not Path(f"far{suffix}").exists()


def test_write_mesh_keeps_existing_file_after_truncated_write(open3d, monkeypatch):
    write = open3d.io.write_triangle_mesh
    monkeypatch.setattr(
        open3d.io,
        "write_triangle_mesh",
        lambda path, mesh: write(path, mesh) and path.write_bytes(path.read_bytes()[:-1]),
    )
    with pytest.raises(WriteError, match="disk"):
        write_mesh("sphere.ply", trimesh.creation.box(), overwrite=True)
    assert np.array_equal(pointup.read("sphere.ply").points, SPHERE_POINTS)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("points", "expected_message"),
    [
        (SPHERE_POINTS[:0], "at least 17"),
        (np.ones((50, 3)), "at least 17"),
        (np.outer(range(50), [1, 2, 3]), "line"),
    ],
)
def test_reconstruct_rejects_degenerate_clouds(open3d, method, points, expected_message):
    with pytest.raises(InputError, match=expected_message):
        reconstruct(points, method)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("sphere.ply sphere.ply --overwrite", "is the input"),
        ("absent.ply sphere.ply", "already exists"),
        ("sphere.ply mesh.laz", ".obj"),
        ("sphere.ply absent/mesh.ply", "does not exist"),
        ("sphere.ply mesh.ply --method cubes", "poisson or ball"),
        ("sphere.ply mesh.ply --method ball --fill-holes", "needs method='poisson'"),
        ("sphere.ply mesh.ply", 'pip install "pointup[mesh]"'),
    ],
)
def test_mesh_command_rejects_bad_arguments_without_writing(arguments, expected_message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    assert main(["mesh", *arguments.split()]) == 1
    assert expected_message in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("sphere.ply")]
    assert np.array_equal(pointup.read("sphere.ply").points, SPHERE_POINTS)


def test_reconstruct_ignores_withheld_points(open3d):
    cloud = PointCloud(np.vstack([SPHERE_POINTS, SPHERE_POINTS + 5]), {"withheld": np.arange(800) >= 400})
    assert SPHERE.compute_distance(reconstruct(cloud, "ball").vertices).max() < 1e-9
