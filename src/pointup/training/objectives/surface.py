"""Training the surface network: its forward pass on a batch, and the searches that its losses need."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pointup.models.surface import compute_foliage_scores
from pointup.networks.surface import SurfaceNetwork
from pointup.ops.torch_graph import build_tensor_graph
from pointup.ops.torch_neighbors import find_knn, gather_points
from pointup.training.config import SurfaceRecipe
from pointup.training.data.augmentation import Batch
from pointup.training.objectives.base import Objective
from pointup.training.objectives.prediction import find_flat_knn, predict_surface
from pointup.training.objectives.surface_losses import (
    Matches,
    compute_quadric_loss,
    compute_surface_losses,
    is_foliage,
)

PROBES_PER_POINT = 8  # ground-truth samples that the patches must cover, at least
QUADRIC_PROBE_STRIDE = 3
FOLIAGE_QUANTILES = (0.95, 0.99)  # of the scores of surface points, which calibration maps to -1 and 0


class SurfaceObjective(Objective):
    network: SurfaceNetwork

    def __init__(self, recipe: SurfaceRecipe) -> None:
        super().__init__()
        self.network, self.stage_weights = SurfaceNetwork(**recipe.sizes), {"training": 1}
        self._config, self.loss_weights = recipe.loss, recipe.loss.model_dump()
        self._compute_surface_losses, self._compute_quadric_loss = (
            compute_surface_losses,
            compute_quadric_loss,
        )

    def compile_modules(self) -> None:
        # Compiling each stage separately lets the layers share one compilation.
        network = self.network
        for module in (network.embedding, *network.exchanges, network.operator):
            module.compile(dynamic=False)
        self._compute_surface_losses = torch.compile(compute_surface_losses, dynamic=False)
        self._compute_quadric_loss = torch.compile(compute_quadric_loss, dynamic=False)

    def compute_losses(self, batch: Batch, stage: str, mixed_precision: bool) -> dict[str, Tensor]:
        graph = build_tensor_graph(batch.points)
        prediction = predict_surface(self.network, graph, batch.points, mixed_precision)
        positions = batch.ground_truth[..., :3]
        stride = max(positions.shape[1] // (PROBES_PER_POINT * batch.points.shape[1]), 1)
        probes = batch.ground_truth[:, ::stride]

        def find_nearest(queries: Tensor, points: Tensor) -> Tensor:
            return find_flat_knn(queries, points, len(batch.points), 1)[:, 0]

        # One search serves all four point sets, so the index of the ground truth is built once.
        point_sets = graph.points, prediction.samples, prediction.queries.points, prediction.projections
        queries = [points.reshape(len(positions), -1, 3) for points in point_sets]
        nearest = gather_points(batch.ground_truth, find_knn(torch.cat(queries, dim=1), positions)[..., 0])
        point_truth, sample_truth, query_truth, projection_truth = (
            values.flatten(0, 1) for values in nearest.split([points.shape[1] for points in queries], dim=1)
        )
        matches = Matches(
            point_truth,
            sample_truth,
            query_truth,
            projection_truth,
            probes=probes.flatten(0, 1),
            probe_areas=probes[..., 6].flatten() * (positions.shape[1] / probes.shape[1]),
            nearest_samples=find_nearest(probes[..., :3], prediction.samples),
            nearest_projections=find_nearest(probes[..., :3], prediction.projections),
        )
        weights = self._compute_point_weights(batch)
        losses = self._compute_surface_losses(
            graph, prediction, matches, batch.outlier_mask.flatten(), weights
        )
        probes = probes[:, ::QUADRIC_PROBE_STRIDE]
        owners = find_nearest(probes[..., :3], batch.points)
        quadric_loss = self._compute_quadric_loss(
            graph, prediction.quadrics, probes.flatten(0, 1), owners, weights
        )
        return losses | {"quadric": quadric_loss}

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Batch]) -> None:
        """Move the zero of the foliage score to a value that surfaces rarely reach.

        Real crowns differ from simulated ones, and may score below even odds, though above surfaces.
        """
        scores = []
        for batch in batches:
            graph = build_tensor_graph(batch.points)
            nearest = find_flat_knn(batch.points, batch.ground_truth[..., :3], len(batch.points), 1)[:, 0]
            labels = is_foliage(batch.ground_truth.flatten(0, 1)[nearest]).float()
            neighbors = graph.dilated_neighbors.int().numpy(force=True)
            label_scores, predicted_scores = (
                compute_foliage_scores(values.numpy(force=True), neighbors)
                for values in (labels, self.network(graph)[2][2])
            )
            scores.append(predicted_scores[label_scores == 0])
        if len(surface_scores := np.concatenate(scores)):
            lower, upper = np.quantile(surface_scores, FOLIAGE_QUANTILES).tolist()
            self.network.patches.foliage.bias.sub_(upper).div_(upper - lower)
            self.network.patches.foliage.weight.div_(upper - lower)

    def _compute_point_weights(self, batch: Batch) -> Tensor:
        """Discount noise and foliage, whose irreducible error would otherwise dominate the gradient."""
        foliage_fraction = is_foliage(batch.ground_truth).float().mean(1)
        discount = (
            self._config.noise_discount * batch.noise + self._config.foliage_discount * foliage_fraction
        )
        return (1 / (1 + discount))[:, None].expand_as(batch.outlier_mask).flatten()
