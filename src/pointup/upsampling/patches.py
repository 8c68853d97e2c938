"""Upsampling with the published networks, PUNO and PU-Transformer, which take fixed-size patches."""

import math
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.models.backends import Backend
from pointup.models.patches import TRANSFORMER_RATIO, PatchModel
from pointup.models.surface import MAX_OFFSET
from pointup.ops.graph import average_over_neighbors, compute_offsets
from pointup.ops.kdtree import build_kdtree
from pointup.ops.neighbors import INPUT_KNN_COUNT
from pointup.ops.normals import estimate_normals
from pointup.ops.samples import compute_interpolation_weights
from pointup.ops.sampling import allocate_counts, compute_group_ranks, sample_farthest_points
from pointup.ops.vectors import compute_lengths
from pointup.upsampling.blocks import add_halo
from pointup.upsampling.config import MAX_RATIO
from pointup.upsampling.method import BlockTask, GeneratedPoints, SamplingTarget, Workload
from pointup.upsampling.neighborhoods import Neighborhoods, estimate_outputs_per_node

PATCHES_PER_POINT = 3  # on average
UNIFORM_SPACING_FACTOR = 1.3  # a spacing within this factor of the block's median is treated as the median
NORMAL_NEIGHBOR_COUNT = 12
MAX_RATIO_EXCESS = (
    1.25  # overlapping patches yield enough candidates for this multiple of the network's ratio
)
UNBOUNDED_DISTANCE = 1e100  # finite, since the sampling kernel assumes finite values


class PatchInput(NamedTuple):
    """One block: its core points, then its halo."""

    points: Array  # (N, 3) relative to the first point
    mean_knn_distance: Array  # (N,)
    relative_spacing: Array  # (N,) the output's spacing around each point is proportional to this
    target_counts: Array  # (core_count,) fractional points to generate from each core point
    generating_count: int  # the core and the inner halo
    keep_input: bool
    rng: np.random.Generator

    @property
    def core_count(self) -> int:
        return len(self.target_counts)


class PatchMethod:
    """Runs a published network on overlapping patches of each block."""

    def __init__(self, backend: Backend, group: Neighborhoods, target: SamplingTarget) -> None:
        self._backend, self._graph, self._target = backend, group.graph, target
        outputs_per_input = estimate_outputs_per_node(group, target)
        target_counts = np.maximum(outputs_per_input - (not target.resample), 0)
        core_indices = np.flatnonzero(group.core_mask)
        count = round(target_counts[core_indices].sum()) if target.count is None else target.count
        self.workload = Workload(
            group.indices, core_indices, group.points, outputs_per_input, target_counts, count
        )

    def upsample_block(self, task: BlockTask) -> GeneratedPoints:
        """Generate the points of one block, then estimate their normals and interpolation weights."""
        block = add_halo(self._graph.neighbors, task.core_indices)
        origin = self._graph.points[task.core_indices[0]]
        points = self._graph.points[block.point_indices] - origin
        knn_distance = self._graph.mean_knn_distance[block.point_indices]
        patch_input = PatchInput(
            points,
            knn_distance,
            np.ones(len(points))
            if self._target.spacing
            else _compute_relative_spacing(knn_distance, block.neighbors),
            self.workload.count_weights[task.core_indices],
            block.generating_count,
            keep_input=not self._target.resample,
            rng=np.random.default_rng([self._target.seed, task.block_index]),
        )
        upsample = upsample_puno if self._backend.model.architecture == "puno" else upsample_iteratively
        model = PatchModel(self._backend, task.map)
        generated = upsample(model, patch_input, task.count) if task.count else np.empty((0, 3))

        normals, core_normals = _fit_normals(points, generated, block.core_count * task.outputs.core_normals)
        knn_indices = build_kdtree(points).query(generated, INPUT_KNN_COUNT)[1]
        offsets = compute_offsets(points, knn_indices, generated) / knn_distance[knn_indices[:, :1], None]
        weights = compute_interpolation_weights(offsets, normals)
        return GeneratedPoints(
            generated + origin,
            normals,
            block.point_indices[knn_indices],
            weights,
            task.core_indices,
            core_normals if task.outputs.core_normals else None,
        )


def upsample_puno(model: PatchModel, block: PatchInput, count: int) -> Array:
    """Sample (count, 3) points from PUNO's polynomial patches, with no post-processing."""
    core_counts = allocate_counts(np.minimum(block.target_counts, MAX_RATIO), count) + block.keep_input
    counts = np.pad(core_counts, (0, len(block.points) - block.core_count), "median")  # the halo is context
    core_mask = np.arange(len(counts)) < block.core_count
    patch_indices = extract_patches(block.points, core_mask, model.patch_points, block.rng)
    output_mask = find_most_central_mask(patch_indices) & core_mask[patch_indices]
    parent_indices, offsets = model.generate_points(block.points, patch_indices, output_mask, counts)

    order = np.lexsort([compute_lengths(offsets), parent_indices])
    if block.keep_input:  # each input point replaces the nearest sample of its patch
        order = order[compute_group_ranks(core_counts) > 0]
    offsets = _clamp_offsets(offsets, block.mean_knn_distance[parent_indices])
    return (block.points[parent_indices] + offsets)[order]


def upsample_iteratively(model: PatchModel, block: PatchInput, count: int) -> Array:
    """Generate (count, 3) points by alternating PU-Transformer's 4x with farthest point sampling.

    The inner halo generates points too. They take part in the sampling, which prevents a seam.
    """
    points, parent_indices, reached_ratio = block.points, np.arange(len(block.points)), 1
    target_ratio = float(np.quantile(block.target_counts, 0.9)) + block.keep_input
    while True:
        generating_count = np.count_nonzero(parent_indices < block.generating_count)
        points, parent_indices = _merge_patch_outputs(model, block, points, parent_indices)
        reached_ratio *= TRANSFORMER_RATIO
        core_mask, relative_spacing = (
            parent_indices < block.core_count,
            block.relative_spacing[parent_indices],
        )
        distances = np.full(len(points), UNBOUNDED_DISTANCE)
        if target_ratio <= MAX_RATIO_EXCESS * reached_ratio and count <= core_mask.sum():
            break
        sample_count = TRANSFORMER_RATIO * int(generating_count)
        indices = sample_farthest_points(points, sample_count, distances, relative_spacing)
        points, parent_indices = points[indices], parent_indices[indices]
    if block.keep_input:
        distances = build_kdtree(block.points).query(points)[0]
    return points[np.sort(sample_farthest_points(points, count, distances, relative_spacing, core_mask))]


def extract_patches(points: Array, required_mask: Array, patch_size: int, rng: np.random.Generator) -> Array:
    """Return (P, patch_size) indices of the (N, 3) `points` around farthest-point seeds, nearest first.

    Seeds are added until each point of the (N,) `required_mask` is in the inner half of a patch.
    """
    if len(points) <= patch_size:
        return np.arange(len(points))[None]
    tree, patches, uncovered_mask = build_kdtree(points), [], required_mask.copy()
    while len(indices := np.flatnonzero(uncovered_mask)):
        seed_count = math.ceil(PATCHES_PER_POINT * len(indices) / patch_size)
        distances = UNBOUNDED_DISTANCE * (1 + rng.random(len(indices)))  # randomizes the first seed
        seed_indices = indices[sample_farthest_points(points[indices], seed_count, distances)]
        patches.append(tree.query(points[seed_indices], patch_size)[1])
        uncovered_mask[patches[-1][:, : patch_size // 2]] = False
    return np.concatenate(patches)


def find_most_central_mask(patch_indices: Array) -> Array:
    """Mark, for each point, its one occurrence in the (P, S) `patch_indices` that is nearest to a seed."""
    mask = np.zeros(patch_indices.size, bool)
    mask[np.unique(patch_indices.T, return_index=True)[1]] = True
    return mask.reshape(patch_indices.T.shape).T


def _merge_patch_outputs(
    model: PatchModel, block: PatchInput, points: Array, parent_indices: Array
) -> tuple[Array, Array]:
    """Return the union of the outputs of all patches of `points`, and each output's ancestor in `block`."""
    generating_mask = parent_indices < block.generating_count
    patch_indices = extract_patches(points, generating_mask, model.patch_points, block.rng)
    source_indices, offsets = model.generate_points(points, patch_indices, generating_mask[patch_indices])
    parent_indices = parent_indices[source_indices]
    offsets = _clamp_offsets(offsets, block.mean_knn_distance[parent_indices])
    return points[source_indices] + offsets, parent_indices


def _clamp_offsets(offsets: Array, mean_knn_distance: Array) -> Array:
    """Limit the (M, 3) `offsets`, since a patch that spans a void is unlike the training data."""
    return offsets / np.maximum(compute_lengths(offsets) / (MAX_OFFSET * mean_knn_distance), 1)[..., None]


def _compute_relative_spacing(mean_knn_distance: Array, neighbors: Array) -> Array:
    """Return the (N,) smoothed input spacing over its median, with small variations removed."""
    relative = average_over_neighbors(mean_knn_distance, neighbors, 4) / np.median(mean_knn_distance)
    return relative / relative.clip(1 / UNIFORM_SPACING_FACTOR, UNIFORM_SPACING_FACTOR)


def _fit_normals(points: Array, generated: Array, input_count: int) -> list[Array]:
    """Fit normals, which the networks do not predict, at the `generated` and the first input `points`."""
    dense, query_points = (
        np.concatenate([points, generated]),
        np.concatenate([generated, points[:input_count]]),
    )
    neighborhoods = dense[build_kdtree(dense).query(query_points, NORMAL_NEIGHBOR_COUNT)[1]]
    return np.split(estimate_normals(neighborhoods).astype(np.float32), [len(generated)])
