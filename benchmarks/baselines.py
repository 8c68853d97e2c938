"""Other libraries' methods, as functions of (N, 3) points."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

MLS_NEIGHBOR_COUNT = 40  # PCL fits a quadric to 30 or more neighbors, and a plane to fewer


def estimate_open3d_normals(points):
    """Return an Open3D cloud with PCA normals, oriented along a minimum spanning tree."""
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(16))
    cloud.orient_normals_consistent_tangent_plane(16)
    return cloud


def upsample_poisson(points, ratio):
    """Reconstruct a screened Poisson surface with Open3D, and draw a Poisson-disk sample of it."""
    import open3d

    cloud = estimate_open3d_normals(points)
    depth = round(np.log2(len(points)) / 2) + 1  # octree cells of about half the spacing
    mesh, _ = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth=depth, n_threads=1)
    return mesh.sample_points_poisson_disk(ratio * len(points)).points


def upsample_mls(points, ratio):
    """Upsample by PCL's moving least squares. The points are random, and their count is approximate.

    A `ratio` of 1 projects the input points onto the surface instead.
    """
    query_points = points[:: len(points) // 100]
    radius = np.median(KDTree(points, balanced_tree=False).query(query_points, [MLS_NEIGHBOR_COUNT])[0])
    # PCL halves the density, and rounds each point's count down.
    density = round(2 * MLS_NEIGHBOR_COUNT * (ratio + 0.5)) if ratio > 1 else 0
    output = np.empty((2 * ratio * len(points), 3), np.float32)
    return output[: load_mls()(points.astype(np.float32), len(points), radius, density, output, len(output))]


@cache
def load_mls():
    """Compile mls.cpp into build/ if it has changed, and return its function."""
    source_path = Path(__file__).resolve().with_name("mls.cpp")
    library_path = source_path.parents[1] / "build" / "mls.so"
    if not library_path.exists() or library_path.stat().st_mtime < source_path.stat().st_mtime:
        flags = subprocess.check_output(
            ["pkg-config", "--cflags", "--libs", "pcl_surface", "eigen3"], text=True
        ).split()
        flags += [f"-Wl,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
        library_path.parent.mkdir(exist_ok=True)
        subprocess.run(
            ["c++", "-O2", "-shared", "-fPIC", source_path, "-o", library_path, *flags], check=True
        )
    function = ctypes.CDLL(library_path).run_mls
    floats, count = np.ctypeslib.ndpointer(np.float32, flags="C"), ctypes.c_long
    function.argtypes, function.restype = [floats, count, ctypes.c_double, ctypes.c_int, floats, count], count
    return function
