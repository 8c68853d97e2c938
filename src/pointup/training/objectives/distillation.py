"""Training a surface network to reproduce a teacher.

The ground truth has detail that no network can infer from the input, which makes most of its gradient noise.
A teacher's prediction has none, so a student needs fewer steps.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pointup.networks.surface import SurfaceNetwork
from pointup.ops.torch_graph import TensorGraph, build_tensor_graph
from pointup.training.config import SurfaceRecipe
from pointup.training.data.augmentation import Batch
from pointup.training.objectives.base import compute_norms
from pointup.training.objectives.prediction import SAMPLES_PER_PATCH, Prediction, predict_surface
from pointup.training.objectives.surface import SurfaceObjective
from pointup.training.objectives.surface_losses import MAX_SQUARED_ERROR, compute_laplace_loss

QUADRIC_PROBE_STRIDE = 2


class DistillationObjective(SurfaceObjective):
    """Trains against `teacher`, and validates against the ground truth."""

    def __init__(self, recipe: SurfaceRecipe, teacher: SurfaceNetwork) -> None:
        super().__init__(recipe)
        self.teacher = teacher.requires_grad_(False)

    def compute_losses(self, batch: Batch, stage: str, mixed_precision: bool) -> dict[str, Tensor]:
        if not self.training:
            return super().compute_losses(batch, stage, mixed_precision)
        graph, weights = build_tensor_graph(batch.points), self._compute_point_weights(batch)
        target = predict_surface(self.teacher, graph, batch.points, mixed_precision)
        prediction = predict_surface(self.network, graph, batch.points, mixed_precision, target.queries)
        losses = _compare_samples(graph, prediction, target, ~batch.outlier_mask.flatten() * weights)
        probes = torch.cat([target.projections, target.normals], dim=1)[::QUADRIC_PROBE_STRIDE]
        owners = target.queries.knn_indices[::QUADRIC_PROBE_STRIDE, 0]
        losses["quadric"] = self._compute_quadric_loss(graph, prediction.quadrics, probes, owners, weights)
        return losses | _compare_points(prediction, target)


def _compare_samples(
    graph: TensorGraph, prediction: Prediction, target: Prediction, weights: Tensor
) -> dict[str, Tensor]:
    """Compare the patch samples and their projections, in local scales. `weights` are (N,)."""
    scale, weights = (
        values[:, None].expand(-1, SAMPLES_PER_PATCH).flatten() for values in (graph.local_scale, weights)
    )
    offsets = (prediction.projections - target.projections) / scale[:, None]
    errors = {
        "surface": (offsets * target.normals).sum(1).abs(),
        "foot": compute_norms(offsets),
        "normal": compute_norms(torch.linalg.cross(prediction.normals, target.normals)),
        "patch": compute_norms(prediction.samples - target.samples) / scale,
    }
    errors["worst"] = 2 * errors["foot"].clamp(max=MAX_SQUARED_ERROR) ** 2
    if prediction.expected_errors is not None and target.expected_errors is not None:
        # The student's error has two independent parts: the teacher's, and their difference.
        error = torch.hypot(target.expected_errors / scale, errors["surface"])
        errors["uncertainty"] = compute_laplace_loss(error, prediction.expected_errors / scale)
    return {name: (error * weights).mean() for name, error in errors.items()}


def _compare_points(prediction: Prediction, target: Prediction) -> dict[str, Tensor]:
    """Compare the area and the class probabilities of each input point."""
    losses = {"area": (prediction.areas - target.areas).abs().mean()}
    for name, logits, target_logits in [
        ("foliage", prediction.foliage_logits, target.foliage_logits),
        ("outlier", prediction.outlier_logits, target.outlier_logits),
    ]:
        if logits is not None and target_logits is not None:
            losses[name] = binary_cross_entropy_with_logits(logits, target_logits.sigmoid())
    return losses
