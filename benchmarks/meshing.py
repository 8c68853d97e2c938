"""Measure how much upsampling a cloud first improves its mesh. Needs the extra `mesh`.

    python benchmarks/meshing.py CLOUDS MESHES

Each cloud in the first directory has its true surface, with the same stem, in the second. Distances are
measured between the surfaces in both directions, from 30,000 random points on each, in thousandths of the
clouds' unit.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import pointup
from pointup.io.mesh import is_mesh_file, read_mesh
from pointup.io.registry import is_cloud_file
from pointup.meshing.reconstruction import METHODS, reconstruct
from pointup.ops.mesh import Mesh
from pointup.ops.mesh_bvh import compute_point_mesh_distance

SAMPLE_COUNT = 30_000
BASELINE = "input"
VARIANTS = {
    BASELINE: lambda cloud: cloud,
    "4x": lambda cloud: pointup.upsample(cloud, 4, threads=1),
    "4x, `--normals`": lambda cloud: pointup.upsample(cloud, 4, normals=True, threads=1),
}


def compute_directed_errors(source_mesh, target_mesh):
    """Return the distances and the normal errors in degrees, from samples of one mesh to the other."""
    points, normals, _ = source_mesh.sample(SAMPLE_COUNT, np.random.default_rng(0))
    distances, face_indices = compute_point_mesh_distance(points, target_mesh)
    cosines = np.abs((normals * target_mesh.compute_face_geometry()[0][face_indices]).sum(axis=1))
    return distances, np.degrees(np.arccos(cosines.clip(0, 1)))


def score_reconstruction(cloud, method, true_mesh):
    """Return the mean and maximum distance, normal error, percentage of open edges and CPU milliseconds."""
    start_time = time.process_time()
    surface = reconstruct(cloud, method)
    milliseconds = 1e3 * (time.process_time() - start_time)
    mesh = Mesh(np.asarray(surface.vertices), np.asarray(surface.faces))
    distances, angles = np.hstack(
        [compute_directed_errors(mesh, true_mesh), compute_directed_errors(true_mesh, mesh)]
    )
    faces_per_edge = np.unique(surface.edges_sorted, axis=0, return_counts=True)[1]
    open_percentage = 100 * np.mean(faces_per_edge == 1)
    return 1e3 * distances.mean(), 1e3 * distances.max(), angles.mean(), open_percentage, milliseconds


def main(cloud_directory, mesh_directory):
    mesh_paths = {path.stem: path for path in filter(is_mesh_file, mesh_directory.iterdir())}
    scores = defaultdict(list)
    for path in filter(is_cloud_file, sorted(cloud_directory.iterdir())):
        input_cloud, true_mesh = pointup.read(path), read_mesh(mesh_paths[path.stem])
        for variant, prepare_cloud in VARIANTS.items():
            cloud = prepare_cloud(input_cloud)
            for method in METHODS:
                scores[method, variant].append(score_reconstruction(cloud, method, true_mesh))
    print(
        "| method | cloud | mean distance | median shape | maximum | normal error |"
        " open edges | better on | CPU |"
    )
    print("| --- " * 9 + "|")
    for method in METHODS:
        for variant in VARIANTS:
            rows, baseline_rows = np.array(scores[method, variant]), np.array(scores[method, BASELINE])
            mean, maximum, angle, open_percentage, milliseconds = rows.mean(axis=0)
            wins = "" if variant == BASELINE else f"{np.sum(rows[:, 0] < baseline_rows[:, 0])} of {len(rows)}"
            print(
                f"| {method} | {variant} | {mean:.2f} | {np.median(rows[:, 0]):.2f} | {maximum:.1f} |"
                f" {angle:.1f}° | {open_percentage:.2f}% | {wins} | {milliseconds:.0f} ms |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cloud_directory", type=Path, metavar="CLOUDS")
    parser.add_argument("mesh_directory", type=Path, metavar="MESHES")
    main(**vars(parser.parse_args()))
