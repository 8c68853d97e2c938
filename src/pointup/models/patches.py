"""PUNO or PU-Transformer applied to many patches of a cloud, a batch at a time."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.models.backends import Backend, Map
from pointup.ops.sampling import sample_square_lattice
from pointup.ops.vectors import compute_lengths

TRANSFORMER_RATIO = 4  # repeated here because the network's module needs PyTorch


class PatchPrediction(NamedTuple):
    parent_indices: Array  # (M,) the input point that generated each point
    offsets: Array  # (M, 3) from that parent


class PatchModel(NamedTuple):
    backend: Backend
    map: Map

    @property
    def patch_points(self) -> int:
        return self.backend.model.sizes["patch_points"]

    def generate_points(
        self, points: Array, patch_indices: Array, output_mask: Array, sample_counts: Array | None = None
    ) -> PatchPrediction:
        """Run the network on P patches of a cloud.

        Args:
            points: (N, 3).
            patch_indices: (P, S) the points of each patch.
            output_mask: (P, S) true for the patch points whose output is returned.
            sample_counts: (N,) for PUNO, the number of points that each point generates.
        """
        ratio = TRANSFORMER_RATIO if sample_counts is None else int(sample_counts.mean()) + 1
        batch_size = max(self.backend.batch_size // (patch_indices.shape[1] * ratio), 1)

        def run_batch(start: int) -> PatchPrediction:
            indices = patch_indices[start : start + batch_size]
            mask = output_mask[start : start + batch_size, :, None]
            patches = points[indices] - points[indices[:, :1]]
            radii = compute_lengths(patches).max(1)[:, None, None]  # keeps float32 in range
            patches, queries = (patches / radii).astype(np.float32), []
            if sample_counts is not None:  # a point with fewer samples than the maximum repeats some
                counts, ranks = sample_counts[indices, None], np.arange(max(sample_counts[indices].max(), 1))
                mask, counts = mask & (ranks < counts), np.maximum(counts, 1)
                queries.append(sample_square_lattice(ranks % counts, counts))
            dense = self.backend.to_numpy(self.backend.run_stage("", [patches, *queries], [], map)[0])
            mask = np.broadcast_to(mask, dense.shape[:3])
            offsets = np.nan_to_num(dense - patches[:, :, None]) * radii[..., None]
            return PatchPrediction(indices[mask.nonzero()[:2]], offsets[mask])

        batches = self.map(run_batch, range(0, len(patch_indices), batch_size))
        return PatchPrediction(*map(np.concatenate, zip(*batches, strict=True)))
