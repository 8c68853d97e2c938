"""Training PUNO, in its three stages, and PU-Transformer, with the Chamfer loss of their papers."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointup.networks.patch_network import compute_normalization
from pointup.networks.pu_transformer import UPSAMPLING_RATIO, PuTransformer
from pointup.networks.puno import Puno
from pointup.ops.sampling import sample_square_lattice
from pointup.ops.torch_neighbors import compute_morton_order, find_knn, gather_points
from pointup.training.config import PunoRecipe, TransformerRecipe
from pointup.training.data.augmentation import Batch
from pointup.training.objectives.base import Objective, compute_norms, compute_surfel_offsets, enable_autocast

SURFEL_RADIUS = 1.2  # in spacings of the ground truth


class PunoObjective(Objective):
    """Each stage trains its own submodule, on the output of those that are finished."""

    network: Puno
    samples: Tensor

    def __init__(self, recipe: PunoRecipe, fine_tuning: bool) -> None:
        super().__init__()
        loss = recipe.loss
        self.network, self._is_joint = Puno(**recipe.sizes), loss.joint
        self.loss_weights = {"chamfer": 1, "surface": loss.surface_weight}
        self.even_truth_ratio = loss.ratio if loss.even_truth else None
        samples = torch.from_numpy(sample_square_lattice(np.arange(loss.ratio), loss.ratio))
        self.register_buffer("samples", samples, persistent=False)
        # Training the displacement alone would undo what the patches of a finished model rely on.
        is_enabled = {
            "displacement": self.network.displacement and not fine_tuning,
            "patches": True,
            "operator": self.network.operator or self.network.refinement,
        }
        weights = zip(is_enabled, loss.stages, strict=True)
        self.stage_weights = {stage: weight for stage, weight in weights if weight and is_enabled[stage]}

    def compute_losses(self, batch: Batch, stage: str, mixed_precision: bool) -> dict[str, Tensor]:
        batch = normalize_batch(batch, self.network.aligned)
        with enable_autocast(batch.points.device, mixed_precision):
            predicted = self._predict_points(batch.points, stage)
        targets = batch.clean_points if stage == "displacement" else batch.ground_truth[..., :3]
        return compute_chamfer_losses(predicted, targets, batch)

    def _predict_points(self, points: Tensor, stage: str) -> Tensor:
        def enable_gradients(*stages: str) -> torch.set_grad_enabled:
            return torch.set_grad_enabled(self.training and stage in stages)

        with enable_gradients("displacement", "patches" if self._is_joint else "displacement"):
            displacements, scale = self.network.predict_displacements(points)
        if stage == "displacement":
            return points + displacements * scale[..., 0]
        with enable_gradients("patches"):
            dense = self.network.sample_patches(points, displacements, scale, self.samples)
        return (self.network.refine_points(dense, scale) if stage == "operator" else dense).flatten(1, 2)


class TransformerObjective(Objective):
    network: PuTransformer

    def __init__(self, recipe: TransformerRecipe) -> None:
        super().__init__()
        self.network, self.stage_weights = PuTransformer(**recipe.sizes), {"training": 1}
        self.loss_weights = {"chamfer": 1, "surface": recipe.loss.surface_weight}
        self.even_truth_ratio = UPSAMPLING_RATIO if recipe.loss.even_truth else None

    def compute_losses(self, batch: Batch, stage: str, mixed_precision: bool) -> dict[str, Tensor]:
        batch = normalize_batch(batch, self.network.aligned)
        with enable_autocast(batch.points.device, mixed_precision):
            predicted = self.network.generate_points(batch.points)
        return compute_chamfer_losses(predicted.flatten(1, 2), batch.ground_truth[..., :3], batch)


def normalize_batch(batch: Batch, aligned: bool) -> Batch:
    """Move each crop into the unit sphere: onto its principal axes if `aligned`, else rotated at random."""
    normalization = compute_normalization(batch.points, aligned)
    if not aligned:
        first, second = torch.randn_like(batch.points[:, :2]).unbind(1)
        first, second = normalize(first), normalize(torch.linalg.cross(first, second))
        axes = torch.stack([first, second, torch.linalg.cross(first, second)], dim=2)
        normalization = normalization._replace(axes=axes)
    positions, normals = batch.ground_truth[..., :3], batch.ground_truth[..., 3:6]
    return batch._replace(
        points=normalization.normalize(batch.points),
        clean_points=normalization.normalize(batch.clean_points),
        ground_truth=torch.cat([normalization.normalize(positions), normals @ normalization.axes], dim=2),
        spacing=batch.spacing / normalization.radii.flatten(),
    )


def compute_chamfer_losses(predicted: Tensor, targets: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Score (B, M, 3) points by the squared Chamfer distance to `targets` and the distance to the surface.

    Both are in spacings of the input.
    """

    def find_closest(queries: Tensor, candidates: Tensor) -> Tensor:
        return gather_points(candidates, find_knn(queries, candidates[..., :3])[..., 0])

    spacing, truth = batch.spacing[:, None], batch.ground_truth
    predicted = gather_points(predicted, compute_morton_order(predicted.detach()))  # speeds up the searches
    forward = (predicted - find_closest(predicted, targets)).square().sum(2)
    backward = (targets - find_closest(targets, predicted)).square().sum(2)
    radius = SURFEL_RADIUS * spacing * (batch.points.shape[1] / truth.shape[1]) ** 0.5
    offsets = compute_surfel_offsets(predicted, find_closest(predicted, truth), radius)
    return {
        "chamfer": (forward / spacing**2).mean() + (backward / spacing**2).mean(),
        "surface": (compute_norms(offsets) / spacing).mean(),
    }
