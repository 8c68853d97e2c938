"""The loss terms of the surface network. Lengths are divided by the local scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pointup.networks.quadrics import compute_distance_and_normal, rotate_to_local
from pointup.ops.torch_graph import TensorGraph
from pointup.training.objectives.base import compute_norms, compute_surfel_offsets
from pointup.training.objectives.prediction import SAMPLES_PER_PATCH, Prediction

SURFEL_RADIUS = 0.15  # each ground-truth sample represents a disk of this radius
MAX_SQUARED_ERROR = 0.7  # larger errors add nothing to the squared term
MAX_COVERAGE_DISTANCE = 1.5  # farther ground truth left no trace in the input, and is ignored
COVERED_DISTANCE = 0.3
MIN_OUTLIER_DISTANCE = 0.3  # a displaced point that is closer to the surface counts as an inlier
QUADRIC_PROBE_HEIGHT = 0.1  # standard deviation


class Matches(NamedTuple):
    """Nearest neighbors between a prediction and the ground truth (position, normal and area)."""

    point_truth: Tensor  # (N, 7) nearest to each input point
    sample_truth: Tensor  # (M, 7)
    query_truth: Tensor  # (M, 7)
    projection_truth: Tensor  # (M, 7)
    probes: Tensor  # (P, 7) a subsample of the ground truth
    probe_areas: Tensor  # (P,) which sum to the whole area
    nearest_samples: Tensor  # (P,) indices
    nearest_projections: Tensor  # (P,) indices


def is_foliage(ground_truth: Tensor) -> Tensor:
    """Foliage has no surface, which a zero normal marks."""
    return ground_truth[..., 3:6].abs().sum(-1) == 0


def compute_laplace_loss(errors: Tensor, expected_errors: Tensor) -> Tensor:
    """Return the negative log-likelihood of absolute `errors`, which receive no gradient."""
    expected_errors = expected_errors + 1e-4
    return (errors.detach() / expected_errors).clamp(max=200) + expected_errors.log()


def compute_surface_losses(
    graph: TensorGraph, prediction: Prediction, matches: Matches, outlier_mask: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Return every term but the quadric loss. `outlier_mask` and `weights` are (N,)."""
    scale = graph.local_scale
    losses = _compute_accuracy_losses(prediction, matches, scale, ~outlier_mask * weights)
    losses |= _compute_coverage_losses(prediction, matches, scale, weights)
    foliage_labels = is_foliage(matches.point_truth).float()
    losses["foliage"] = binary_cross_entropy_with_logits(prediction.foliage_logits, foliage_labels)
    if prediction.outlier_logits is not None:
        offsets = compute_surfel_offsets(graph.points, matches.point_truth, SURFEL_RADIUS * scale)
        labels = outlier_mask & (compute_norms(offsets) > MIN_OUTLIER_DISTANCE * scale)
        losses["outlier"] = binary_cross_entropy_with_logits(prediction.outlier_logits, labels.float())
    return losses


def _compute_accuracy_losses(
    prediction: Prediction, matches: Matches, scale: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Penalize predicted points that lie off the surface."""
    scale, weights = (values[:, None].expand(-1, SAMPLES_PER_PATCH).flatten() for values in (scale, weights))

    def compute_offsets(points: Tensor, surfels: Tensor) -> Tensor:
        return compute_surfel_offsets(points, surfels, SURFEL_RADIUS * scale)

    queries = prediction.queries.points
    foot_points = queries - compute_offsets(queries, matches.query_truth)
    errors = {
        "surface": compute_norms(compute_offsets(prediction.projections, matches.projection_truth)) / scale,
        "foot": compute_norms(prediction.projections - foot_points) / scale,
        "normal": compute_norms(torch.linalg.cross(prediction.normals, matches.projection_truth[:, 3:6])),
        "patch": compute_norms(compute_offsets(prediction.samples, matches.sample_truth)) / scale,
    }
    surface, foot = (errors[name].clamp(max=MAX_SQUARED_ERROR) for name in ("surface", "foot"))
    errors["worst"] = surface**2 + foot**2
    if prediction.expected_errors is not None:
        errors["uncertainty"] = compute_laplace_loss(errors["surface"], prediction.expected_errors / scale)
    return {name: (error * weights).mean() for name, error in errors.items()}


def _compute_coverage_losses(
    prediction: Prediction, matches: Matches, scale: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """Penalize ground truth far from every prediction, and patch areas that differ from those covered."""

    def compute_distances(points: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        offsets = points.index_select(0, indices) - matches.probes[:, :3]
        distances = compute_norms(offsets) / scale[indices // SAMPLES_PER_PATCH]
        return distances, distances.detach() < MAX_COVERAGE_DISTANCE

    owners, areas = matches.nearest_samples // SAMPLES_PER_PATCH, prediction.areas
    distances, visible_mask = compute_distances(prediction.samples, matches.nearest_samples)
    cover = (distances + 2 * distances**2) * visible_mask * weights[owners]
    covered = torch.zeros_like(scale).index_add(0, owners, matches.probe_areas * visible_mask) / scale**2
    covered = covered.clamp(max=3)
    poisson_deviance = areas - covered + torch.xlogy(covered, covered) - covered * areas.log()
    # Without this term, the projection retreats from tips, slits and corners where it is uncertain.
    distances, visible_mask = compute_distances(prediction.projections, matches.nearest_projections)
    reach = (distances - COVERED_DISTANCE).relu() ** 2 * visible_mask * weights[owners]
    return {"cover": cover.mean(), "area": 2.5 * poisson_deviance.mean(), "reach": reach.mean()}


def compute_quadric_loss(
    graph: TensorGraph, quadrics: Tensor, probes: Tensor, owners: Tensor, weights: Tensor
) -> Tensor:
    """Require the (N, S, 10) `quadrics` of every stage to project points near the surface back onto it.

    Requiring only that they vanish on the surface would reward quadrics that vanish everywhere.
    `owners` (P,) indexes the input point nearest to each of the (P, 7) `probes`.
    """
    # A quadric should hold slightly beyond its patch, so 40% of the probes go to one of four neighbors.
    ranks = (10 * torch.rand_like(probes[:, 0])).long()
    owners = torch.where(ranks < 4, graph.neighbors[owners, ranks], owners)
    frames, normals = graph.frames[owners].permute(1, 2, 0), probes[:, 3:6]
    local = rotate_to_local(frames, (probes[:, :3] - graph.points[owners]).T) / graph.local_scale[owners]
    heights = rotate_to_local(frames, normals.T) * QUADRIC_PROBE_HEIGHT * torch.randn_like(probes[:, 0])
    quadrics = quadrics.index_select(0, owners).permute(2, 1, 0)
    distance, normal = compute_distance_and_normal(quadrics, (local + heights)[:, None])
    errors = compute_norms((distance * normal - heights[:, None]).movedim(0, -1))
    valid_mask = (compute_norms(local.T) < MAX_COVERAGE_DISTANCE) & ~is_foliage(probes)
    return (errors * valid_mask * weights[owners]).mean()
