"""Measure the accuracy of denoising and of normals on 10,000 even points of each mesh. Needs Open3D.

    python benchmarks/denoising.py MESHES [--noise SPACINGS ...]

The meshes' faces must point outward. Distances are in spacings, and figures are means over the meshes.
"""

import argparse
from pathlib import Path

import numpy as np
from baselines import estimate_open3d_normals
from timing import print_table

import pointup
from pointup.io.mesh import find_meshes, read_mesh
from pointup.ops.mesh_bvh import compute_point_mesh_distance
from pointup.ops.vectors import dot

POINT_COUNT = 10_000
NORMAL_ESTIMATORS = {
    "pointup": lambda points: pointup.estimate_normals(points, threads=1),
    "Open3D": lambda points: np.asarray(estimate_open3d_normals(points).normals),
}


def score_denoising(samples, noise_level):
    """Return a table row with the mean point-to-surface distance before and after denoising."""
    distances = []
    for mesh, points in samples:
        spacing = np.sqrt(mesh.compute_face_geometry()[1].sum() / len(points))
        noisy = points + np.random.default_rng(1).normal(0, noise_level * spacing, points.shape)
        clouds = noisy, pointup.denoise(noisy, threads=1)
        distances.append([compute_point_mesh_distance(cloud, mesh)[0].mean() / spacing for cloud in clouds])
    return [f"{noise_level:g}", *(f"{distance:.3f}" for distance in np.mean(distances, axis=0))]


def score_normals(samples, name):
    """Return a table row with the unoriented angular error and the percentages of flipped normals."""
    angles, flipped = [], []
    for mesh, points in samples:
        expected = mesh.compute_face_geometry()[0][compute_point_mesh_distance(points, mesh)[1]]
        cosines = dot(NORMAL_ESTIMATORS[name](points), expected)
        angles.append(np.degrees(np.arccos(np.abs(cosines).clip(max=1))).mean())
        fraction = np.mean(cosines < 0)
        # Open3D does not choose the outer side, so it is given the better of the two.
        flipped.append(100 * (min(fraction, 1 - fraction) if name == "Open3D" else fraction))
    over_limit = f"{np.sum(np.array(flipped) > 5)} of {len(flipped)}"
    return [name, f"{np.mean(angles):.1f}°", f"{np.mean(flipped):.1f}%", f"{max(flipped):.1f}%", over_limit]


def main(mesh_path, noise):
    meshes = [read_mesh(path).normalize_to_unit_sphere() for path in find_meshes(mesh_path).values()]
    samples = [(mesh, mesh.sample_poisson_disk(POINT_COUNT, np.random.default_rng(0))) for mesh in meshes]
    header = ["normals", "angular error", "flipped", "worst mesh", "meshes over 5%"]
    print_table(header, (score_normals(samples, name) for name in NORMAL_ESTIMATORS))
    print_table(["noise", "before", "after"], (score_denoising(samples, level) for level in noise))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mesh_path", type=Path, metavar="MESHES")
    parser.add_argument("--noise", type=float, nargs="*", default=[0, 0.1, 0.5, 1.5, 3], metavar="SPACINGS")
    main(**vars(parser.parse_args()))
