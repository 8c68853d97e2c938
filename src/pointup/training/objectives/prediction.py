"""The surface network's forward pass in training: sample its patches, and project jittered samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointup.networks.surface import SurfaceNetwork
from pointup.ops.neighbors import INPUT_KNN_COUNT
from pointup.ops.torch_graph import TensorGraph, rotate_vectors, sample_patches
from pointup.ops.torch_neighbors import find_knn, flatten_indices
from pointup.training.objectives.base import enable_autocast

SAMPLES_PER_PATCH = 5
JITTER = (0.2, 0.2, 0.06)  # along each axis of the frame, in local scales: how far repulsion moves a point
# Without a few distant queries, projection diverges for the samples that repulsion pushes past a tip.
DISTANT_QUERY_FRACTION, DISTANT_QUERY_JITTER = 0.02, 2.0


class Queries(NamedTuple):
    """The M = N SAMPLES_PER_PATCH points that the projection head moves."""

    phases: Tensor  # (N,) of the spiral of samples on each patch
    points: Tensor  # (M, 3) the samples after jitter
    knn_indices: Tensor  # (M, S) nearest input points


class Prediction(NamedTuple):
    """The network's output for N input points and their M patch samples."""

    quadrics: Tensor  # (N, S, 10) of all S stages
    samples: Tensor  # (M, 3)
    queries: Queries
    projections: Tensor  # (M, 3) of the queries
    normals: Tensor  # (M, 3)
    expected_errors: Tensor | None  # (M,)
    areas: Tensor  # (N,)
    foliage_logits: Tensor  # (N,)
    outlier_logits: Tensor | None  # (N,)


def predict_surface(
    network: SurfaceNetwork,
    graph: TensorGraph,
    clouds: Tensor,
    mixed_precision: bool,
    queries: Queries | None = None,
) -> Prediction:
    """Run `network` on the `graph` of (B, N, 3) `clouds`. Without `queries`, draw them from its patches."""
    with enable_autocast(clouds.device, mixed_precision):
        history, latents, (patches, areas, foliage_logits, *outlier_logits) = network(graph)
    phases = queries.phases if queries else torch.rand_like(areas)
    samples = sample_patches(graph, patches, SAMPLES_PER_PATCH, phases)
    if queries is None:
        points = _jitter_samples(graph, samples.detach()).flatten(0, 1)
        queries = Queries(phases, points, find_flat_knn(points, clouds, len(clouds), INPUT_KNN_COUNT))
    offsets = queries.points[:, None] - graph.points[queries.knn_indices]
    with enable_autocast(clouds.device, mixed_precision):
        steps, normals, *errors = network.operator(queries.knn_indices, offsets, history[-1], latents)
    return Prediction(
        quadrics=torch.stack([states[:, :10] for states in history], dim=1),
        samples=samples.flatten(0, 1),
        queries=queries,
        projections=queries.points + steps,
        normals=normals,
        expected_errors=errors[0] if errors else None,
        areas=areas,
        foliage_logits=foliage_logits,
        outlier_logits=outlier_logits[0] if outlier_logits else None,
    )


def find_flat_knn(queries: Tensor, points: Tensor, batch_size: int, k: int) -> Tensor:
    """Search within each of `batch_size` clouds. Return (M, k) indices into the concatenated `points`."""
    queries, points = queries.reshape(batch_size, -1, 3), points.reshape(batch_size, -1, 3)
    return flatten_indices(find_knn(queries, points, k), points.shape[1]).flatten(0, 1)


def _jitter_samples(graph: TensorGraph, samples: Tensor) -> Tensor:
    """Displace (N, S, 3) `samples` at random."""
    jitter = torch.stack([scale * torch.randn_like(samples[..., 0]) for scale in JITTER], dim=2)
    is_distant = torch.rand_like(jitter[..., :1]) < DISTANT_QUERY_FRACTION
    magnitudes = torch.rand_like(jitter[..., :1]) + DISTANT_QUERY_JITTER * is_distant
    return samples + rotate_vectors(graph.frames.mT, jitter * magnitudes * graph.local_scale[:, None, None])
