"""Upsampling of wires and poles, along themselves only."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.sampling import allocate_counts, compute_group_ranks
from pointup.ops.vectors import EPSILON, compute_lengths, dot, normalize_vectors
from pointup.upsampling.method import BlockTask, GeneratedPoints, SamplingTarget, Workload
from pointup.upsampling.neighborhoods import Neighborhoods, estimate_outputs_per_node

SMOOTHING_PASSES = 8  # along the curve, of its step and its noise
# With independent noise: the mean error of an interpolated point over a node's distance from its chord.
ERROR_PER_RESIDUAL = 2 / 3


class CurveMethod:
    """Interpolates linearly on the segments between consecutive nodes."""

    def __init__(self, group: Neighborhoods, target: SamplingTarget) -> None:
        self._points, self._links, self._keep_input = (
            group.points,
            group.neighbors[:, :2],
            not target.resample,
        )
        node_indices = np.arange(len(group.points))[:, None]
        lengths = compute_lengths(self._points[self._links] - self._points[:, None])
        outputs_per_node = estimate_outputs_per_node(group, target)
        if target.spacing is None:
            spacing = (self._smooth_along_curves(group.mean_knn_distance) / (outputs_per_node + EPSILON))[
                :, None
            ]
        else:
            spacing = np.array(target.spacing)
        # Of two nodes that link to each other, the one that is first in the cloud samples their segment.
        is_mutual = (self._links[self._links] == node_indices[..., None]).any(axis=2)
        owned_mask = ~is_mutual | (group.indices[:, None] < group.indices[self._links])
        self._target_counts = np.maximum(lengths / (spacing + EPSILON) - self._keep_input, 0) * owned_mask
        self._has_segment = lengths > 0

        weights, core_indices = self._target_counts.sum(axis=1), np.flatnonzero(group.core_mask)
        count = round(weights[core_indices].sum()) if target.count is None else target.count
        self.workload = Workload(group.indices, core_indices, group.points, outputs_per_node, weights, count)

        chords = self._points[self._links[:, 1]] - self._points[self._links[:, 0]]
        tangents = normalize_vectors(chords)
        residuals = compute_lengths(np.cross(self._points - self._points[self._links[:, 0]], tangents))
        self._errors = ERROR_PER_RESIDUAL * self._smooth_along_curves(residuals)
        # A curve has no normal. The perpendicular nearest to the vertical is used, or to x for a pole.
        directions = np.where(np.abs(tangents[:, 2:]) < 0.9, [0, 0, 1], [1, 0, 0])
        normals = directions - dot(directions, tangents)[:, None] * tangents
        self._normals = normalize_vectors(normals).astype(np.float32)

    def upsample_block(self, task: BlockTask) -> GeneratedPoints:
        """Divide the block's count among its segments, and space the points evenly on each."""
        rows, sides = np.nonzero(self._has_segment[task.core_indices])
        segment_starts = task.core_indices[rows]
        counts = allocate_counts(self._target_counts[segment_starts, sides], task.count or 0)
        starts, ends = segment_starts.repeat(counts), self._links[segment_starts, sides].repeat(counts)
        margin = 1 if self._keep_input else 0.5  # in output spacings, from each end of the segment
        fractions = (compute_group_ranks(counts) + margin) / (counts.repeat(counts) + 2 * margin - 1)
        points = self._points[starts] + fractions[:, None] * (self._points[ends] - self._points[starts])
        knn_indices = np.column_stack([starts, ends])
        knn_indices[fractions > 0.5] = knn_indices[fractions > 0.5, ::-1]
        far_weights = np.minimum(fractions, 1 - fractions)
        return GeneratedPoints(
            points=points,
            normals=self._normals[knn_indices[:, 0]],
            knn_indices=knn_indices,
            knn_weights=np.c_[1 - far_weights, far_weights].astype(np.float32),
            core_indices=task.core_indices,
            core_normals=self._normals[task.core_indices] if task.outputs.core_normals else None,
            uncertainty=self._errors[knn_indices[:, 0]] if task.outputs.uncertainty else None,
        )

    def _smooth_along_curves(self, values: Array) -> Array:
        for _ in range(SMOOTHING_PASSES):
            values = (values + values[self._links].sum(axis=1)) / 3
        return values
