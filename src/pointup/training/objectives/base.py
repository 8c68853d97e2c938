"""The interface between the training loop and a network, and the distances that all losses use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointup.training.data.augmentation import Batch


class Objective(nn.Module):
    """A network with its losses. Calling it returns their weighted sum."""

    network: nn.Module
    loss_weights: dict[str, float]  # every objective has a loss named "surface"
    stage_weights: dict[str, float]  # relative step counts, in order; validation uses the last stage
    even_truth_ratio: int | None = None  # if set, the ground truth is this many Poisson-disk samples a point

    def compute_losses(self, batch: Batch, stage: str, mixed_precision: bool) -> dict[str, Tensor]:
        raise NotImplementedError

    def compile_modules(self) -> None:
        """Apply `torch.compile` where it pays."""

    def calibrate(self, batches: Sequence[Batch]) -> None:
        """Set the parameters that gradient descent does not, from held-out `batches`."""

    def forward(self, batch: Batch, stage: str, mixed_precision: bool) -> Tensor:
        losses = self.compute_losses(batch, stage, mixed_precision)
        return torch.stack([self.loss_weights[name] * loss for name, loss in losses.items()]).sum()


def enable_autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # Cached casts of the weights would go stale in a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def compute_norms(vectors: Tensor) -> Tensor:
    """Return the lengths of (..., 3) `vectors`, with a finite gradient at zero."""
    return torch.sqrt((vectors * vectors).sum(-1) + 1e-12)


def compute_surfel_offsets(points: Tensor, surfels: Tensor, radius: Tensor) -> Tensor:
    """Return the vector to each of (..., 3) `points` from the closest point of its disk of `radius` (...).

    `surfels` (..., 6 or more) holds the center and the normal of each disk.
    """
    offsets, normals = points - surfels[..., :3], surfels[..., 3:6]
    tangential = offsets - normals * (offsets * normals).sum(-1, keepdim=True)
    return offsets - tangential * (radius / compute_norms(tangential)).clamp(max=1)[..., None]
