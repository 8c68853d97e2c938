"""The upsampling algorithm, and the driver that runs a method block by block."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.models.backends import Backend, Map
from pointup.ops.sampling import allocate_counts
from pointup.upsampling.attributes import AttributeInterpolator, add_output_attributes
from pointup.upsampling.blocks import map_blocks, partition_blocks
from pointup.upsampling.classes import NOISE_CLASSES, TERRAIN_CLASSES, detect_classes
from pointup.upsampling.config import (
    UpsampleConfig,
    resolve_target,
    validate_generating_count,
    validate_memory,
    validate_model,
    validate_nonempty_output,
    validate_output_count,
)
from pointup.upsampling.curves import CurveMethod
from pointup.upsampling.method import BlockTask, GeneratedPoints, Method, OptionalOutputs, SamplingTarget
from pointup.upsampling.neighborhoods import (
    Kind,
    Neighborhoods,
    choose_neighborhoods,
    estimate_outputs_for_spacing,
)
from pointup.upsampling.output import OutputBuilder
from pointup.upsampling.patches import PatchMethod
from pointup.upsampling.preprocess import (
    PreprocessedCloud,
    find_selected_mask,
    find_usable_indices,
    preprocess_cloud,
)
from pointup.upsampling.surface.method import SurfaceMethod
from pointup.upsampling.sweep.beams import upsample_beams
from pointup.upsampling.sweep.cells import Sweep
from pointup.upsampling.sweep.sampling import SweepMethod, estimate_output_count
from pointup.upsampling.terrain import TerrainFloor

ProgressCallback = Callable[[float], None]  # receives the completed fraction, from 0 to 1


class UpsampleResult(NamedTuple):
    cloud: PointCloud
    method: str  # "surface", "sweep" or "patches"
    idle_count: int  # selected input points that generated nothing: no-data, duplicates, noise and outliers


class GeneratedChunk(NamedTuple):
    """The finished points of one block."""

    cloud: PointCloud  # with attributes, in the input's coordinates
    generated: GeneratedPoints  # scaled; its indices refer to the input cloud
    generating_count: int  # input points that generated them
    completed_fraction: float  # of all blocks, including this one


def run_upsampling(
    cloud: PointCloud, config: UpsampleConfig, backend: Backend, threads: int, progress: ProgressCallback
) -> UpsampleResult:
    """Upsample `cloud`. The output has the input points that are kept, and then the generated points."""
    validate_model(config, backend.model)
    if config.beams is not None:
        return UpsampleResult(upsample_beams(cloud, config), "sweep", 0)
    cloud = add_output_attributes(cloud.drop_invalid(), config)
    selected_mask = find_selected_mask(cloud, config)
    selected_count = int(selected_mask.sum())
    target = resolve_target(config, len(cloud), selected_count=selected_count)
    preprocessed = preprocess_cloud(cloud, config.sensor)
    neighborhoods = choose_neighborhoods(cloud, preprocessed, config, backend.model, threads)
    _validate_output_size(neighborhoods, target, config, cloud, selected_count)

    sensor: Array | None
    if isinstance(neighborhoods, Sweep):
        method_name, sensor = "sweep", neighborhoods.sensor
        chunks = _generate_sweep_chunks(cloud, preprocessed, neighborhoods, target, config, threads)
    else:
        method_name, sensor = "patches" if backend.model.is_patch_based else "surface", preprocessed.sensor
        chunks = generate_chunks(
            backend, cloud, preprocessed.axis_scale, neighborhoods, target, config, threads
        )

    output, generating_count = OutputBuilder(cloud, preprocessed, selected_mask, config), 0
    with closing(chunks):
        for chunk in chunks:
            output.add_block(chunk.cloud, chunk.generated)
            generating_count += chunk.generating_count
            progress(chunk.completed_fraction)
    validate_nonempty_output(output.point_count, config)
    return UpsampleResult(output.build_cloud(sensor), method_name, max(selected_count - generating_count, 0))


def generate_chunks(
    backend: Backend,
    cloud: PointCloud,
    axis_scale: Array,
    neighborhoods: Neighborhoods,
    target: SamplingTarget,
    config: UpsampleConfig,
    threads: int,
) -> Generator[GeneratedChunk, None, None]:
    """Yield the generated points of a cloud or a tile, one group of its `neighborhoods` after another."""
    groups, methods = dict(neighborhoods.iterate_groups()), []
    counts = _allocate_optional_count(
        np.array([group.weights.sum() for group in groups.values()]), target.count
    )
    for (kind, group), count in zip(groups.items(), counts, strict=True):
        floor = _create_terrain_floor(cloud, axis_scale, group) if kind == Kind.SURFACE else None
        methods.append((_create_method(backend, kind, group, replace(target, count=count)), floor))
    point_weights = np.zeros(len(cloud), np.int32)
    point_weights[neighborhoods.indices] = neighborhoods.weights
    return _run_methods(methods, cloud, axis_scale, point_weights, config, threads)


def generate_points(
    method: Method, threads: int, outputs: OptionalOutputs
) -> Generator[GeneratedPoints, None, None]:
    """Run `method` block by block. This is the driver; its results do not depend on `threads`."""
    workload = method.workload
    blocks = partition_blocks(
        workload.split_coordinates,
        workload.outputs_per_input,
        workload.core_indices,
        workload.block_size_factor,
    )
    block_weights = np.array([workload.count_weights[core_indices].sum() for core_indices in blocks])
    counts = _allocate_optional_count(block_weights, workload.count)
    offsets = list(accumulate((count or 0 for count in counts), initial=0))

    def run_block(index: int, map_batches: Map) -> GeneratedPoints:
        task = BlockTask(index, blocks[index], counts[index], offsets[index], outputs, map_batches)
        generated = method.upsample_block(task)
        return generated._replace(
            knn_indices=workload.point_indices.take(generated.knn_indices),
            core_indices=workload.point_indices[generated.core_indices],
        )

    return map_blocks(run_block, len(blocks), threads)


def _create_method(backend: Backend, kind: Kind, group: Neighborhoods, target: SamplingTarget) -> Method:
    if kind == Kind.CURVE:
        return CurveMethod(group, target)
    if backend.model.is_patch_based:
        return PatchMethod(backend, group, target)
    return SurfaceMethod(backend, group, target, is_terrain=kind == Kind.TERRAIN)


def _create_terrain_floor(cloud: PointCloud, axis_scale: Array, group: Neighborhoods) -> TerrainFloor | None:
    if not (terrain_mask := detect_classes(cloud, TERRAIN_CLASSES)).any():
        return None
    indices = find_usable_indices(cloud)
    indices = indices[terrain_mask[indices]]
    return TerrainFloor(cloud.points[indices] * axis_scale, group.graph, len(cloud)) if len(indices) else None


def _generate_sweep_chunks(
    cloud: PointCloud,
    preprocessed: PreprocessedCloud,
    sweep: Sweep,
    target: SamplingTarget,
    config: UpsampleConfig,
    threads: int,
) -> Generator[GeneratedChunk, None, None]:
    generating_mask = find_selected_mask(cloud, config)
    if config.classes is None:
        generating_mask &= ~detect_classes(cloud, NOISE_CLASSES)
    method = SweepMethod(sweep, target, generating_mask[preprocessed.indices])
    method.workload = replace(
        method.workload, point_indices=preprocessed.indices[method.workload.point_indices]
    )
    generating_mask[preprocessed.indices[sweep.isolated_mask]] = False
    return _run_methods([(method, None)], cloud, preprocessed.axis_scale, generating_mask, config, threads)


def _run_methods(
    methods: list[tuple[Method, TerrainFloor | None]],
    cloud: PointCloud,
    axis_scale: Array,
    point_weights: Array,
    config: UpsampleConfig,
    threads: int,
) -> Generator[GeneratedChunk, None, None]:
    """Run the driver on each method, and finish its blocks. Each point generates for (N,) `point_weights`."""
    interpolator = AttributeInterpolator(add_output_attributes(cloud, config).attributes)
    adds_normals = config.normals and "normal" not in cloud.attributes
    outputs = OptionalOutputs(adds_normals, config.uncertainty, adds_normals or interpolator.uses_weights)
    completed_count, core_count = 0, sum(len(method.workload.core_indices) for method, _ in methods)
    for method, floor in methods:
        with closing(generate_points(method, threads, outputs)) as blocks:
            for generated in blocks:
                if floor:
                    floor.lift_points(generated.points, generated.knn_indices[:, 0])
                completed_count += len(generated.core_indices)
                yield GeneratedChunk(
                    cloud=interpolator.build_cloud(generated, axis_scale),
                    generated=generated,
                    generating_count=int(point_weights[generated.core_indices].sum())
                    - generated.outlier_count,
                    completed_fraction=completed_count / core_count,
                )


def _allocate_optional_count(weights: Array, count: int | None) -> list[int | None]:
    if count is None or len(weights) <= 1:
        return [count] * len(weights)
    return allocate_counts(weights, count).tolist()


def _validate_output_size(
    neighborhoods: Sweep | Neighborhoods,
    target: SamplingTarget,
    config: UpsampleConfig,
    cloud: PointCloud,
    selected_count: int,
) -> None:
    if isinstance(neighborhoods, Neighborhoods):
        validate_generating_count(int(neighborhoods.weights.sum()), config)
    if target.spacing is None:
        output_count = float((target.count or 0) + len(cloud) - selected_count * target.resample)
    elif isinstance(neighborhoods, Sweep):
        output_count = estimate_output_count(neighborhoods, target.spacing)
    else:
        output_count = estimate_outputs_for_spacing(neighborhoods, target.spacing).sum()
    validate_output_count(output_count, len(cloud))
    validate_memory(output_count, cloud)
