"""Ball pivoting (Bernardini et al., 1999): a triangulation whose vertices are the input points."""

from collections import defaultdict

import numpy as np

from pointup.cloud import Array
from pointup.io.mesh import import_open3d
from pointup.meshing.samples import OrientedSamples
from pointup.ops.vectors import compute_lengths, dot

# In local spacings.
MIN_BALL_RADIUS, MAX_BALL_RADIUS = 1.0, 2.0  # for the densest and the sparsest region
MAX_EDGE_LENGTH = 4.0
RADIUS_GROWTH_FACTOR = 1.4
MAX_SPACING_RATIO = 4.0  # to the median spacing; a larger ball is very slow on the denser regions


def reconstruct_ball_pivoting(samples: OrientedSamples) -> Array:
    """Triangulate `samples`, and return (F, 3) indices into them."""
    open3d = import_open3d()
    spacing_range = np.percentile(samples.spacings, [5, 95]).clip(1 / MAX_SPACING_RATIO, MAX_SPACING_RATIO)
    min_radius, max_radius = spacing_range * [MIN_BALL_RADIUS, MAX_BALL_RADIUS]
    radius_count = 1 + round(np.log(max_radius / min_radius) / np.log(RADIUS_GROWTH_FACTOR))
    mesh = open3d.geometry.TriangleMesh.create_from_point_cloud_ball_pivoting(
        samples.to_open3d(), open3d.utility.DoubleVector(np.geomspace(min_radius, max_radius, radius_count))
    )
    faces = np.array(mesh.triangles)
    faces = np.vstack([faces, _find_triangular_holes(faces, samples)])
    faces = faces[samples.core_mask[faces.min(axis=1)]]
    # The radii for sparse regions also bridge holes in dense ones.
    edge_lengths = compute_lengths(samples.points[faces] - samples.points[np.roll(faces, 1, axis=1)])
    return faces[edge_lengths.max(axis=1) < MAX_EDGE_LENGTH * samples.spacings[faces].mean(axis=1)]


def _find_triangular_holes(faces: Array, samples: OrientedSamples) -> Array:
    """Return (T, 3) faces for the three-edge holes that remain where the fronts of two radii meet."""
    point_count = len(samples.points)
    starts, ends = faces.ravel().astype(np.int64), np.roll(faces, -1, axis=1).ravel().astype(np.int64)
    boundary_mask = ~np.isin(starts * point_count + ends, ends * point_count + starts)
    # Reversed, to match the winding of the missing face.
    boundary_edges = list(zip(ends[boundary_mask].tolist(), starts[boundary_mask].tolist(), strict=True))
    successors = defaultdict(set)
    for a, b in boundary_edges:
        successors[a].add(b)
    loops = [
        (a, b, c) for a, b in boundary_edges for c in successors[b] if a < min(b, c) and a in successors[c]
    ]
    triangles = np.array(loops, faces.dtype).reshape(-1, 3)
    first, second, third = samples.points[triangles.T]
    # The boundary of an isolated triangle is also such a loop, but its winding opposes the normals.
    return triangles[dot(np.cross(second - first, third - first), samples.normals[triangles].sum(axis=1)) > 0]
