"""Triangle meshes and the sampling of their surfaces."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.sampling import POISSON_OVERSAMPLING, sample_poisson_disk


class Mesh(NamedTuple):
    vertices: Array  # (V, 3) float64
    faces: Array  # (F, 3) vertex indices

    def normalize_to_unit_sphere(self) -> "Mesh":
        """Center the bounding box on the origin, and scale the farthest vertex to distance 1."""
        centered = self.vertices - (self.vertices.min(0) + self.vertices.max(0)) / 2
        return Mesh(centered / np.linalg.norm(centered, axis=1).max(), self.faces)

    def compute_face_geometry(self) -> tuple[Array, Array]:
        """Compute the (F, 3) unit normals and (F,) areas. A degenerate face has a zero normal."""
        a, b, c = self.vertices[self.faces.T]
        cross_products = np.cross(b - a, c - a)
        lengths = np.linalg.norm(cross_products, axis=1)
        return cross_products / np.maximum(lengths, np.finfo(float).tiny)[:, None], lengths / 2

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Array, Array, float]:
        """Return (count, 3) uniformly random points, their (count, 3) normals, and the total area."""
        normals, areas = self.compute_face_geometry()
        face_counts = rng.multinomial(count, areas / areas.sum())
        face_indices = rng.permutation(np.repeat(np.arange(len(areas)), face_counts))
        barycentric = rng.dirichlet(np.ones(3), count)
        points = np.einsum("nc,ncx->nx", barycentric, self.vertices[self.faces[face_indices]])
        return points, normals[face_indices], float(areas.sum())

    def sample_poisson_disk(self, count: int, rng: np.random.Generator) -> Array:
        """Return (count, 3) Poisson disk samples."""
        candidates, _, area = self.sample(POISSON_OVERSAMPLING * count, rng)
        return candidates[sample_poisson_disk(candidates, count, area)]


def concatenate_meshes(meshes: list[Mesh]) -> Mesh:
    """Combine `meshes` into one, without merging vertices."""
    vertex_offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, vertex_offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(faces))
