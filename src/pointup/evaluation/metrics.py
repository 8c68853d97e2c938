"""Distances between clouds and surfaces, and the normalization protocols under which papers report them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.ops.kdtree import build_kdtree
from pointup.ops.mesh import Mesh
from pointup.ops.mesh_bvh import compute_point_mesh_distance
from pointup.ops.preprocess import find_unique_indices
from pointup.resources import resolve_thread_count

type Metrics = dict[str, float]


def _normalize_each_to_unit_sphere(predicted: Array, truth: Array) -> tuple[Array, Array]:
    first, second = (points - points.mean(0) for points in (predicted, truth))
    return first / np.linalg.norm(first, axis=1).max(), second / np.linalg.norm(second, axis=1).max()


def _normalize_to_unit_cube(predicted: Array, truth: Array) -> tuple[Array, Array]:
    corner, side_length = truth.min(0), np.ptp(truth, axis=0).max()
    return (predicted - corner) / side_length, (truth - corner) / side_length


PROTOCOLS: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "frame": lambda predicted, truth: (predicted, truth),
    "pu-gcn": _normalize_each_to_unit_sphere,
    "unit-cube": _normalize_to_unit_cube,
}


def evaluate(
    predicted: PointCloud | ArrayLike,
    truth: PointCloud | ArrayLike,
    mesh: Mesh | str | os.PathLike[str] | None = None,
    protocol: str = "frame",
    *,
    threads: int | None = None,
) -> Metrics:
    """Score a predicted cloud against the ground truth.

    Args:
        predicted: A point cloud or an (N, 3) array.
        truth: The ground truth, as a point cloud or an (M, 3) array.
        mesh: The true surface or its path, for the point-to-surface distance.
        protocol: The normalization of `cd`, `hd` and `hausdorff`: one of `PROTOCOLS`.
        threads: CPU threads; every core by default.

    Returns:
        `cd`, `hd`, `hausdorff` and `uneven`; with `mesh`, also `p2f` and `p2f_std` in the clouds' unit.
    """
    validate_protocol(protocol)
    threads = resolve_thread_count(threads)
    points = _validate_points(predicted, "predicted")
    metrics = compute_cloud_distances(*PROTOCOLS[protocol](points, _validate_points(truth, "truth")), threads)
    metrics["uneven"] = compute_nn_distance_cv(points, threads)
    if mesh is None:
        return metrics
    from pointup.io.mesh import read_mesh  # trimesh is slow to import

    return metrics | compute_surface_distances(
        points, mesh if isinstance(mesh, Mesh) else read_mesh(Path(mesh))
    )


def compute_cloud_distances(predicted: Array, truth: Array, threads: int = 1) -> Metrics:
    """Compute the Chamfer and Hausdorff distances between (N, 3) `predicted` and (M, 3) `truth`.

    `cd` and `hd` follow the literature: squared, and summed over both directions. `hausdorff` is a length.
    """
    first, second = _index_points(predicted), _index_points(truth)
    forward = second.tree.query(first.points, workers=threads)[0].repeat(first.counts)
    backward = first.tree.query(second.points, workers=threads)[0].repeat(second.counts)
    return {
        "cd": float(np.mean(forward**2) + np.mean(backward**2)),
        "hd": float(forward.max() ** 2 + backward.max() ** 2),
        "hausdorff": float(max(forward.max(), backward.max())),
    }


def compute_nn_distance_cv(points: Array, threads: int = 1) -> float:
    """Compute the coefficient of variation of the nearest-neighbor distances among (N, 3) `points`."""
    unique_points, counts, tree = _index_points(points)
    distances = np.where(counts > 1, 0, tree.query(unique_points, [2], workers=threads)[0][:, 0]).repeat(
        counts
    )
    return float(distances.std() / distances.mean()) if distances.any() else 0.0


def compute_surface_distances(points: Array, mesh: Mesh) -> Metrics:
    """Compute the mean and standard deviation of the distance from (N, 3) `points` to `mesh`."""
    unique_points, counts, _ = _index_points(points)
    distances = compute_point_mesh_distance(unique_points, mesh)[0].repeat(counts)
    return {"p2f": float(distances.mean()), "p2f_std": float(distances.std())}


def average_metrics(shape_metrics: Sequence[Metrics], point_counts: Sequence[int], protocol: str) -> Metrics:
    """Average the metrics of several shapes, whose predictions have `point_counts` points."""
    columns = {name: np.array([metrics[name] for metrics in shape_metrics]) for name in shape_metrics[0]}
    averages = {name: float(values.mean()) for name, values in columns.items()}
    if protocol == "pu-gcn" and "p2f" in columns:  # PU-GCN pools the distances of all shapes
        mean = np.average(columns["p2f"], weights=point_counts)
        variance = np.average(columns["p2f_std"] ** 2 + (columns["p2f"] - mean) ** 2, weights=point_counts)
        averages |= {"p2f": float(mean), "p2f_std": float(np.sqrt(variance))}
    return averages


def validate_protocol(protocol: str) -> None:
    if protocol not in PROTOCOLS:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOLS)}, got {protocol!r}")


class _PointIndex(NamedTuple):
    points: Array  # (U, 3) unique, in spatial order, which makes queries several times faster
    counts: Array  # (U,) occurrences of each
    tree: KDTree


def _index_points(points: Array) -> _PointIndex:
    """Merge duplicates, because a KD-tree cannot split them and searches among them take quadratic time."""
    unique_indices = find_unique_indices(points)
    tree = build_kdtree(points[unique_indices])
    duplicate_indices = tree.query(np.delete(points, unique_indices, axis=0))[1]
    counts = 1 + np.bincount(duplicate_indices, minlength=len(unique_indices))
    return _PointIndex(tree.data[tree.indices], counts[tree.indices], tree)


def _validate_points(cloud: PointCloud | ArrayLike, parameter_name: str) -> Array:
    points = PointCloud.from_array(cloud).points
    if not np.isfinite(points).all() or not (points != points[:1]).any():
        raise InputError(f"{parameter_name} must be finite and have at least two distinct points")
    return points
