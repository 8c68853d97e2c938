"""The input of both reconstruction methods: unique inlier points, with oriented normals and spacings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointup.cloud import Array, PointCloud
from pointup.crs import compute_axis_scale
from pointup.errors import InputError
from pointup.io.mesh import import_open3d
from pointup.ops.graph import NEIGHBOR_COUNT, average_over_neighbors, compute_offsets
from pointup.ops.kdtree import build_kdtree
from pointup.ops.normals import ORIENTATION_NEIGHBOR_COUNT, compute_normal_signs, compute_principal_axes
from pointup.ops.preprocess import build_inlier_graph
from pointup.ops.vectors import compute_lengths, dot, normalize_vectors
from pointup.upsampling.denoising import find_separated_indices
from pointup.upsampling.preprocess import find_usable_unique_indices

KNN_DISTANCE_PER_SPACING = 1.6  # mean distance to 16 neighbors, in spacings
MAX_EDGE_SPACING_RATIO = 3.0  # between neighbors of one object
MAX_SPACING_RATIO = 8.0  # between a point and the median of its part
MAX_EXTENT = 9000  # of a part with several objects, in spacings; the limit of the Poisson solver's octree


class OrientedSamples(NamedTuple):
    """Points that are recentered and in median spacings, because Open3D computes partly in float32."""

    indices: Array  # (N,) into the cloud
    points: Array  # (N, 3)
    normals: Array  # (N, 3) unit vectors
    spacings: Array  # (N,) square root of the area per point
    core_mask: Array  # (N,) false for context, whose faces belong to another part
    origin: Array  # (3,)
    scale: Array  # (3,); origin + scale * points gives the cloud's coordinates

    def to_open3d(self) -> Any:
        open3d = import_open3d()
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(self.points))
        cloud.normals = open3d.utility.Vector3dVector(self.normals)
        return cloud


def prepare_samples(cloud: PointCloud, threads: int) -> Iterator[OrientedSamples]:
    """Orient the unique inliers of `cloud`, and yield them in parts that each suit one resolution."""
    unique_indices = find_usable_unique_indices(cloud)
    axis_scale = compute_axis_scale(cloud.crs, cloud.points[unique_indices])
    unique_indices = unique_indices[
        find_separated_indices(cloud.points[unique_indices] * axis_scale, threads)
    ]
    unique_points = cloud.points[unique_indices]
    validate_surface(unique_points)
    origin = np.median(unique_points, axis=0)
    graph = build_inlier_graph((unique_points - origin) * axis_scale, threads)
    spacings = average_over_neighbors(graph.mean_knn_distance, graph.neighbors) / KNN_DISTANCE_PER_SPACING
    indices, unit = unique_indices[graph.indices], np.median(spacings)
    normals = _complete_normals(
        graph.points / unit,
        graph.neighbors[:, :ORIENTATION_NEIGHBOR_COUNT],
        _get_input_normals(cloud, indices),
        None if cloud.sensor is None else (cloud.sensor - origin) * axis_scale / unit,
    )
    for part, core_mask in _partition_by_density(graph.points, graph.neighbors, spacings):
        center, unit = np.median(graph.points[part], axis=0), np.median(spacings[part])
        yield OrientedSamples(
            indices[part],
            (graph.points[part] - center) / unit,
            normals[part],
            spacings[part] / unit,
            core_mask,
            origin + center / axis_scale,
            unit / axis_scale,
        )


def validate_surface(points: Array) -> None:
    """Raise InputError unless the distinct (N, 3) `points` can span a surface."""
    if len(points) <= NEIGHBOR_COUNT:
        raise InputError(f"meshing needs at least {NEIGHBOR_COUNT + 1} distinct points, got {len(points)}")
    # Directions from one point, unlike positions, give a distant object or outlier no extra weight.
    directions = normalize_vectors(points[1:] - points[0])
    _, middle_moment, major_moment = np.linalg.eigvalsh(directions.T @ directions)
    if middle_moment < 1e-12 * major_moment:
        raise InputError("the points lie on one line, so they span no surface")


def _partition_by_density(points: Array, neighbors: Array, spacings: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the ascending indices and the core mask of each part.

    A part holds the objects whose median spacings are within an octave. An object is cut only where its
    spacing varies by more than MAX_SPACING_RATIO.
    """
    log_spacings = np.log2(spacings / np.median(spacings)).astype(np.float32)
    edge_mask = np.abs(log_spacings[neighbors] - log_spacings[:, None]) < np.log2(MAX_EDGE_SPACING_RATIO)
    edges = edge_mask.nonzero()[0], neighbors[edge_mask]
    adjacency = coo_array((np.ones(len(edges[0]), bool), edges), (len(points),) * 2)
    object_count, labels = connected_components(adjacency, directed=False)
    object_spacings = ndimage.median(log_spacings, labels, np.arange(object_count))[labels]
    zones = np.rint((log_spacings - object_spacings) / (2 * np.log2(MAX_SPACING_RATIO)))
    keys = np.rint(object_spacings) + 1j * zones

    for key in np.unique(keys):
        for core_indices in _split_distant_objects(np.flatnonzero(keys == key), points, labels, spacings):
            indices = core_indices
            for _ in range(2):  # context keeps the surface from curling at a cut
                indices = np.union1d(indices, neighbors[indices][edge_mask[indices]])
            if len(core_indices) > NEIGHBOR_COUNT:
                yield indices, np.isin(indices, core_indices)


def _split_distant_objects(indices: Array, points: Array, labels: Array, spacings: Array) -> list[Array]:
    """Bisect `indices` between objects, which the (N,) `labels` give, until each set is within MAX_EXTENT."""
    extents = np.ptp(points[indices], axis=0)
    _, first_indices, local_labels = np.unique(labels[indices], return_index=True, return_inverse=True)
    positions = points[indices[first_indices], extents.argmax()]
    upper_mask = (positions > (positions.min() + positions.max()) / 2)[local_labels]
    if extents.max() < MAX_EXTENT * np.median(spacings[indices]) or not upper_mask.any():
        return [indices]
    halves = indices[~upper_mask], indices[upper_mask]
    return [part for half in halves for part in _split_distant_objects(half, points, labels, spacings)]


def _get_input_normals(cloud: PointCloud, indices: Array) -> Array:
    """Return the (N, 3) normals of `cloud` at `indices`; zero where they are missing or not finite."""
    normals = cloud.attributes.get("normal", np.empty(0))
    if normals.shape[1:] != (3,):
        return np.zeros((len(indices), 3))
    normals = normals[indices].astype(float)
    return np.where(np.isfinite(normals).all(axis=1, keepdims=True), normals, 0)


def _complete_normals(points: Array, neighbors: Array, input_normals: Array, sensor: Array | None) -> Array:
    """Estimate the normals that are zero in `input_normals`, and return (N, 3) unit vectors.

    Estimates are oriented like the nearest input normal, or else toward `sensor`, or else outward.
    """
    known_mask = compute_lengths(input_normals) > 0
    if known_mask.all():
        return normalize_vectors(input_normals)
    offsets = compute_offsets(points, neighbors, points)
    distances = compute_lengths(offsets)
    normals = compute_principal_axes(offsets, np.exp(-((distances / distances[:, -1:]) ** 2)))[:, 2].astype(
        float
    )
    if known_mask.any():
        nearest_indices = build_kdtree(points[known_mask]).query(points)[1]
        signs = dot(normals, input_normals[known_mask][nearest_indices])
    elif sensor is not None:
        signs = dot(normals, sensor - points)
    else:
        signs = compute_normal_signs(points, normals, neighbors)
    normals = np.where(signs[:, None] < 0, -normals, normals)
    return normalize_vectors(np.where(known_mask[:, None], input_normals, normals))
