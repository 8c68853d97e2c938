"""The surface network applied to a graph of any size, through a backend."""

from typing import NamedTuple

from pointup.cloud import Array
from pointup.models.backends import Backend
from pointup.models.backends import Map as Map
from pointup.ops.graph import LocalFrameGraph, average_over_neighbors, transform_offsets

# In local scales. It bounds the network's output on clouds that are unlike its training data.
MAX_OFFSET = 2.0
FOLIAGE_SMOOTHING_ITERATIONS = 6


class Encoding(NamedTuple):
    """What the network infers about N input points. Lengths are in the units of the graph."""

    quadric_states: Array  # (N, 20)
    latent_features: Array  # (N, C)
    patches: Array  # (N, 6, 3) offsets from the point: coefficients of 1, u, v, uu, uv, vv over the unit disk
    areas: Array  # (N,) surface area that each point represents
    foliage: Array  # (N,) positive where the point belongs to a volumetric scatter, with no surface
    outlier_logits: Array | None  # (N,) positive for an outlier; None for a model without that head


class Projection(NamedTuple):
    """The result for M query points."""

    steps: Array  # (M, 3) onto the surface
    normals: Array  # (M, 3) unit length, unoriented
    expected_errors: Array | None = None  # (M,) distance to the true surface; None without that head


def compute_foliage_scores(logits: Array, dilated_neighbors: Array) -> Array:
    """Average (N,) foliage `logits` widely: a few leaves can resemble a surface, but a whole crown cannot."""
    return average_over_neighbors(logits, dilated_neighbors, FOLIAGE_SMOOTHING_ITERATIONS)


class SurfaceModel(NamedTuple):
    backend: Backend
    map: Map

    def encode(self, graph: LocalFrameGraph) -> Encoding:
        backend, scale = self.backend, graph.local_scale
        embedding, *layers, patch_head, _ = backend.model.stages
        features, *tables = backend.run_stage(embedding, [graph.offsets, graph.frames, scale], [], self.map)
        layer_edges = graph.iterate_layer_edges(len(layers), backend.model.sizes["links"])
        for layer, edges in zip(layers, layer_edges, strict=True):
            features, *tables = backend.run_stage(layer, [features, tables[0], *edges], tables, self.map)
        patches, areas, foliage_logits, *outlier_logits = backend.run_stage(
            patch_head, [features], [], self.map
        )
        patches = patches.clip(-MAX_OFFSET, MAX_OFFSET)
        return Encoding(
            quadric_states=tables[0],
            latent_features=tables[1],
            patches=transform_offsets(patches, graph.frames.mT, 1 / scale),
            areas=areas.clip(1e-6, MAX_OFFSET**2) * scale**2,
            foliage=compute_foliage_scores(foliage_logits, graph.dilated_neighbors),
            outlier_logits=outlier_logits[0] if outlier_logits else None,
        )

    def project(self, encoding: Encoding, knn_indices: Array, offsets: Array) -> Projection:
        """Project query points at (M, S, 3) `offsets` from the input points at (M, S) `knn_indices`."""
        tables = [encoding.quadric_states, encoding.latent_features]
        return Projection(*self.backend.run_stage("operator", [knn_indices, offsets], tables, self.map))
