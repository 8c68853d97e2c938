"""Screened Poisson reconstruction (Kazhdan and Hoppe, 2013), trimmed to the region that has points."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointup.cloud import Array
from pointup.io.mesh import import_open3d
from pointup.meshing.samples import OrientedSamples
from pointup.ops.kdtree import build_kdtree
from pointup.ops.mesh import Mesh

CELL_SIZE = 0.7  # in median spacings
# The largest distance from a surface to its nearest sample, in local spacings, for even and random sampling.
EVEN_GAP_RADIUS, RANDOM_GAP_RADIUS = 0.9, 2.2
MIN_PADDING_FACTOR = 1.25  # side of the solver's cube over that of the bounding cube
MIN_OCTREE_DEPTH, MAX_OCTREE_DEPTH = 5, 14
SCREENING_WEIGHT = 10.0  # of positions relative to normals; lower values round off creases

_STDERR_LOCK = Lock()


def reconstruct_poisson(samples: OrientedSamples) -> Mesh:
    """Solve for an untrimmed surface, which extends across holes and beyond boundaries."""
    open3d = import_open3d()
    cell_count = np.ptp(samples.points, axis=0).max() / CELL_SIZE
    depth = int(
        np.clip(np.ceil(np.log2(MIN_PADDING_FACTOR * cell_count)), MIN_OCTREE_DEPTH, MAX_OCTREE_DEPTH)
    )
    # Padding the cube to a power of two gives cells of exactly CELL_SIZE.
    padding_factor = np.clip(2**depth / cell_count, MIN_PADDING_FACTOR, 2 * MIN_PADDING_FACTOR)
    with _suppress_native_output():
        mesh, _ = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(
            samples.to_open3d(),
            depth,
            scale=padding_factor,
            point_weight=SCREENING_WEIGHT,
            n_threads=1,  # the multithreaded solver is not deterministic
        )
    return Mesh(np.array(mesh.vertices).reshape(-1, 3), np.array(mesh.triangles).reshape(-1, 3))


def trim_unsupported_faces(mesh: Mesh, samples: OrientedSamples, fill_holes: bool) -> Array:
    """Return the (F, 3) faces of `mesh` that `samples` support, by hysteresis thresholding.

    A connected region beyond EVEN_GAP_RADIUS is removed if any of it lies beyond RANDOM_GAP_RADIUS. A single
    threshold would either open holes among random points or leave a wide margin along every boundary.
    With `fill_holes`, only the faces that belong to another part are removed.
    """
    distances, nearest_indices = build_kdtree(samples.points).query(mesh.vertices)
    distances /= samples.spacings[nearest_indices]
    starts, ends = mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel()
    edge_mask = (distances[starts] > EVEN_GAP_RADIUS) & (distances[ends] > EVEN_GAP_RADIUS)
    adjacency = coo_array(
        (np.ones(edge_mask.sum()), (starts[edge_mask], ends[edge_mask])), shape=(len(distances),) * 2
    )
    region_labels = connected_components(adjacency, directed=False)[1]
    unsupported_mask = np.isin(region_labels, region_labels[distances > RANDOM_GAP_RADIUS])
    core_mask = samples.core_mask[nearest_indices]
    return mesh.faces[
        core_mask[mesh.faces].any(axis=1) & (fill_holes | ~unsupported_mask[mesh.faces].any(axis=1))
    ]


@contextmanager
def _suppress_native_output() -> Iterator[None]:
    """Discard the warnings that the Poisson solver writes straight to file descriptor 2."""
    with _STDERR_LOCK, Path(os.devnull).open("wb") as null_file:
        saved_descriptor = os.dup(2)
        try:
            os.dup2(null_file.fileno(), 2)
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
