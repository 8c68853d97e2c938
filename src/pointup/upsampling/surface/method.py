"""Upsampling with the surface network: sample its patches, then refine the samples on its surface."""

import math
from typing import NamedTuple

from pointup.cloud import Array
from pointup.errors import InputError
from pointup.models.backends import Backend
from pointup.models.surface import SurfaceModel
from pointup.ops.dispatch import compute_quantile, find_indices, get_namespace, is_tensor, take_rows
from pointup.ops.graph import compute_offsets
from pointup.ops.samples import (
    SUBDIVISION_FACTOR,
    SampleSet,
    compute_interpolation_weights,
    count_subdivisions,
    sample_patches,
    subdivide_samples,
    trim_mask,
)
from pointup.ops.vectors import transform_points
from pointup.upsampling.blocks import Block, add_halo
from pointup.upsampling.method import BlockTask, GeneratedPoints, SamplingTarget, Workload
from pointup.upsampling.neighborhoods import Neighborhoods, estimate_outputs_per_node
from pointup.upsampling.surface.density import compute_target_areas, round_counts, subtract_input_points
from pointup.upsampling.surface.projection import LocalSurface, ProjectedPoints, RefinementStep


class RefinementSchedule(NamedTuple):
    """The refinement of each subdivision level."""

    initial: tuple[RefinementStep, ...]
    # Shorter. It would leave gaps that two or more subdivisions widen into holes.
    initial_before_single_subdivision: tuple[RefinementStep, ...]
    subdivided: tuple[RefinementStep, ...]  # these samples start nearly uniform


ACCURATE_SCHEDULE = RefinementSchedule(
    initial=(RefinementStep(12, 3), RefinementStep(12, 7)),
    initial_before_single_subdivision=(RefinementStep(12, 7),),
    subdivided=(RefinementStep(8, 4), RefinementStep(4, 6)),
)
FAST_SCHEDULE = RefinementSchedule(
    initial=(RefinementStep(5, 3, 0.94),),
    initial_before_single_subdivision=(RefinementStep(5, 3, 0.94),),
    subdivided=(RefinementStep(3, 3, 0.88),),
)


class SurfaceMethod:
    """Holds the settings that all blocks and tiles of a cloud must share, so that no seam shows."""

    def __init__(
        self, backend: Backend, group: Neighborhoods, target: SamplingTarget, is_terrain: bool
    ) -> None:
        self._backend, self._group, self._is_terrain = backend, group, is_terrain
        self._spacing, self._keep_input = target.spacing, not target.resample
        self._ratios = estimate_outputs_per_node(group, target)
        # The region with the lowest ratio limits the number of subdivisions.
        self._subdivision_count = count_subdivisions(compute_quantile(self._ratios, 0.1))
        self._outputs_per_sample = SUBDIVISION_FACTOR**self._subdivision_count
        self._schedule = FAST_SCHEDULE if backend.model.hasty else ACCURATE_SCHEDULE
        self.workload = Workload(
            point_indices=group.indices,
            core_indices=find_indices(group.core_mask),
            split_coordinates=group.points,
            outputs_per_input=self._ratios,
            count_weights=group.multiplicities,
            count=target.count,
            block_size_factor=backend.block_size_factor,
        )

    def upsample_block(self, task: BlockTask) -> GeneratedPoints:
        """Upsample the block on the backend's device, and return the result on that of the group."""
        block = add_halo(self._group.neighbors, task.core_indices)
        with self._backend.lock:
            generated = self._generate_points(task, block)
            if is_tensor(self._group.points):
                return generated
            to_numpy = self._backend.to_numpy
            return GeneratedPoints._make(
                to_numpy(field) if is_tensor(field) else field for field in generated
            )

    def _generate_points(self, task: BlockTask, block: Block) -> GeneratedPoints:
        """Encode the block, sample its patches, and alternate refinement with subdivision."""
        group, upload = self._group, self._backend.upload
        surface = LocalSurface(SurfaceModel(self._backend, task.map), group.graph, block)
        ratios, random_values, multiplicities = (
            upload(take_rows(values, block.point_indices))
            for values in (self._ratios, group.random_values, group.multiplicities)
        )
        block = block._replace(
            point_indices=upload(block.point_indices), shared_mask=upload(block.shared_mask)
        )
        outlier_mask = surface.detect_outliers()
        fixed_mask = ~outlier_mask[: block.generating_count] & self._keep_input
        fixed_count = int(fixed_mask[: block.core_count].sum())
        initial_total = math.ceil(((task.count or 0) + fixed_count) / self._outputs_per_sample)

        target_counts, spacing = self._compute_density(surface, ratios, block.core_count == len(group.points))
        dither, phases = random_values.T
        counts = round_counts(
            target_counts * ~outlier_mask, block, dither, task.count and initial_total - fixed_count
        )
        samples = sample_patches(
            surface.points, surface.encoding.patches, counts, spacing, phases, fixed_mask
        )
        samples, projection = surface.refine_samples(samples, self._get_initial_steps())
        for _ in range(self._subdivision_count):
            samples = subdivide_samples(surface.graph.frames, samples)
            samples, projection = surface.refine_samples(
                samples, self._schedule.subdivided, SUBDIVISION_FACTOR
            )
        if not self._is_terrain:
            surface.scatter_foliage(samples, projection)
        outlier_count = int((multiplicities * outlier_mask)[: block.core_count].sum())
        return _extract_core_samples(task, block, surface, samples, projection)._replace(
            outlier_count=outlier_count
        )

    def _compute_density(
        self, surface: LocalSurface, ratios: Array, is_whole_cloud: bool
    ) -> tuple[Array, Array]:
        """Return the (N,) fractional initial samples of each patch, and their (N,) spacing."""
        areas, outputs_per_sample = surface.encoding.areas, self._outputs_per_sample
        if self._spacing is not None:
            area = (self._spacing / surface.unit) ** 2 * outputs_per_sample
            target_areas = get_namespace(areas).full_like(areas, area)
        else:
            target_areas = compute_target_areas(
                areas, surface.graph, ratios / outputs_per_sample, is_whole_cloud
            )
        target_counts = areas / target_areas
        if self._keep_input:
            target_counts = subtract_input_points(target_counts, surface.graph.neighbors)
        return target_counts, target_areas**0.5

    def _get_initial_steps(self) -> tuple[RefinementStep, ...]:
        if self._subdivision_count == 1:
            return self._schedule.initial_before_single_subdivision
        return self._schedule.initial


def _extract_core_samples(
    task: BlockTask, block: Block, surface: LocalSurface, samples: SampleSet, projection: ProjectedPoints
) -> GeneratedPoints:
    """Drop the fixed samples and those of the halo, and convert the rest to the cloud's coordinates."""
    output_mask = samples.movable_mask & (samples.parent_indices < block.core_count)
    if task.count is not None:
        trim_mask(output_mask, task.count)
    indices = None if output_mask.all() else find_indices(output_mask)

    def select_rows(values: Array) -> Array:
        return values if indices is None else take_rows(values, indices)

    points, normals = select_rows(projection.points), select_rows(projection.normals)
    if task.outputs.weights:
        knn_indices = select_rows(projection.knn_indices)
        offsets = compute_offsets(surface.points, knn_indices, points)
        weights = compute_interpolation_weights(
            offsets, normals, take_rows(surface.graph.local_scale, knn_indices[:, 0])
        )
    else:
        knn_indices = select_rows(projection.knn_indices[:, 0])[:, None]
        weights = get_namespace(normals).ones_like(normals[:, :1])
    return GeneratedPoints(
        points=transform_points(points, surface.unit, surface.origin),
        normals=normals,
        knn_indices=take_rows(block.point_indices, knn_indices),
        knn_weights=weights,
        core_indices=task.core_indices,
        core_normals=surface.estimate_input_normals(block.core_count) if task.outputs.core_normals else None,
        uncertainty=select_rows(_get_expected_errors(projection)) * surface.unit
        if task.outputs.uncertainty
        else None,
    )


def _get_expected_errors(projection: ProjectedPoints) -> Array:
    if projection.expected_errors is None:
        raise InputError(
            "uncertainty requires a model with an uncertainty head, such as default; this one has none"
        )
    return projection.expected_errors
