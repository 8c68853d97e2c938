"""Score a model on shapes and scans that it was not trained on. Designs are chosen by these figures.

    python benchmarks/validation.py [--model NAME] [--meshes PATH] [--scans FILE ...] [--normals]

The shapes are newly generated ones, and meshes of PATH that the default recipe holds out. Their figures are
geometric means, so that no one shape dominates, and distances are x 1e-3. Normals are scored at the input
points, in degrees, beside PCA with the neighbor count that suits each shape best. Each scan is thinned to a
random quarter, upsampled 4x and compared with the whole.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import gmean

import pointup
from pointup.evaluation.metrics import compute_nn_distance_cv
from pointup.ops.mesh_bvh import compute_point_mesh_distance
from pointup.training.data.csg_shapes import generate_csg_shape
from pointup.training.data.organic_shapes import generate_organic_shape
from pointup.training.data.user_data import read_training_mesh, split_files
from pointup.training.recipe import load_recipe


class Track(NamedTuple):
    point_count: int
    is_even: bool
    noise: float
    ratio: int


TRACKS = {
    "even-4x": Track(2048, True, 0, 4),
    "even-16x": Track(2048, True, 0, 16),
    "random-4x": Track(2048, False, 0, 4),
    "random-16x": Track(1024, False, 0, 16),
    "noisy-4x": Track(2048, True, 0.01, 4),
}
MESHES_PER_CATEGORY = 2
MAX_SCAN_POINT_COUNT = 120_000
SEED = 777


def load_validation_shapes(data, rng):
    categories = split_files(data, load_recipe("default").data.validation)[1] if data else {}
    paths = [path for paths in categories.values() for path in paths[:MESHES_PER_CATEGORY]]
    meshes = [read_training_mesh(path).normalize_to_unit_sphere() for path in paths]
    return (
        meshes + [generate_csg_shape(rng) for _ in range(8)] + [generate_organic_shape(rng) for _ in range(8)]
    )


def sample_input(mesh, track, rng):
    count = track.point_count
    points = mesh.sample_poisson_disk(count, rng) if track.is_even else mesh.sample(count, rng)[0]
    return pointup.PointCloud(points + rng.normal(0, track.noise, points.shape))


def score_shape(upsampler, mesh, track, with_normals, rng):
    sparse = sample_input(mesh, track, rng)
    dense = upsampler(sparse, track.ratio, resample=True)
    metrics = pointup.evaluate(dense, mesh.sample_poisson_disk(len(dense), rng), mesh)
    scores = {name: metrics[name] * 1e3 for name in ("p2f", "cd", "hd")} | {"uneven": metrics["uneven"]}
    if not with_normals:
        return scores
    with_input = upsampler(sparse, track.ratio, normals=True)
    expected = mesh.compute_face_geometry()[0][compute_point_mesh_distance(sparse.points, mesh)[1]]
    pca_normals = [estimate_pca_normals(sparse.points, k) for k in (6, 10, 16, 24)]
    return scores | {
        "uneven with input": compute_nn_distance_cv(with_input.points),
        "normals": compute_angular_error(with_input.attributes["normal"][: len(sparse)], expected),
        "PCA normals": min(compute_angular_error(normals, expected) for normals in pca_normals),
    }


def estimate_pca_normals(points, neighbor_count):
    neighborhoods = points[KDTree(points).query(points, neighbor_count)[1]]
    return np.linalg.svd(neighborhoods - neighborhoods.mean(1, keepdims=True), full_matrices=False).Vh[:, 2]


def compute_angular_error(actual, expected):
    return np.degrees(np.arccos(np.abs(np.einsum("nx,nx->n", actual, expected)).clip(max=1))).mean()


def score_scan(upsampler, path, rng):
    full = np.unique(pointup.read(path).points, axis=0)
    full = full[np.argsort(np.linalg.norm(full - np.median(full, axis=0), axis=1))[:MAX_SCAN_POINT_COUNT]]
    sparse, withheld = np.split(rng.permutation(full), [len(full) // 4])
    dense, tree = upsampler(sparse, resample=True), KDTree(full)
    radii = tree.query(withheld, [17])[0][:, 0]
    after, before = (np.mean(KDTree(cloud).query(withheld)[0] / radii) for cloud in (dense, sparse))
    distances, nearest = tree.query(dense)
    return {
        "completeness error": after / before,
        "outlier %": 100 * np.mean(distances > tree.query(full[nearest], [17])[0][:, 0]),
    }


def print_scores(name, scores):
    print(f"{name:28}", "  ".join(f"{key} {value:7.4f}" for key, value in scores.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="default")
    parser.add_argument("--meshes", type=Path)
    parser.add_argument("--tracks", nargs="*", choices=TRACKS, default=list(TRACKS))
    parser.add_argument("--scans", type=Path, nargs="*", default=[])
    parser.add_argument("--normals", action="store_true")
    arguments = parser.parse_args()
    upsampler = pointup.Upsampler(arguments.model)
    meshes = load_validation_shapes(arguments.meshes, np.random.default_rng(SEED))
    for name in arguments.tracks:
        rng = np.random.default_rng(SEED)
        rows = [score_shape(upsampler, mesh, TRACKS[name], arguments.normals, rng) for mesh in meshes]
        print_scores(name, {key: gmean([row[key] for row in rows]) for key in rows[0]})
    for path in arguments.scans:
        print_scores(path.name, score_scan(upsampler, path, np.random.default_rng(SEED)))


if __name__ == "__main__":
    main()
