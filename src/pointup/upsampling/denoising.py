"""Denoising: the surface network moves each input point onto the surface that the points sample.

The noise level is estimated locally from the network's own residuals. Where it is too high for a point's
nearest neighbors to show a surface, the surface is first fitted to subsets of the points, in which the same
noise is a smaller fraction of the spacing. See docs/denoising.md.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.models.backends import Backend, Map
from pointup.models.surface import SurfaceModel
from pointup.ops.dispatch import convert_dtype, create_range, get_namespace
from pointup.ops.graph import average_over_neighbors
from pointup.ops.kdtree import build_flat_kdtree, build_kdtree
from pointup.ops.preprocess import build_knn_graph, thin_points
from pointup.ops.repulsion import apply_repulsion
from pointup.ops.vectors import compute_lengths, dot
from pointup.upsampling.blocks import add_halo, map_blocks, partition_blocks
from pointup.upsampling.classes import (
    NOISE_CLASSES,
    TERRAIN_CLASSES,
    VEGETATION_CLASSES,
    WIRE_CLASSES,
    detect_classes,
    detect_vegetation,
)
from pointup.upsampling.config import MIN_POINT_COUNT
from pointup.upsampling.depth_steps import smooth_depth_steps
from pointup.upsampling.graph_filters import MAX_PAIR_FRACTION, drop_outliers
from pointup.upsampling.preprocess import find_usable_indices, find_usable_unique_indices, preprocess_cloud
from pointup.upsampling.surface.projection import LocalSurface

# Noise levels are standard deviations, and like the lengths here they are in local spacings.
MAX_CLEAN_NOISE = 0.04  # below this, the network's own error is as large as the noise
MIN_SPIKE_HEIGHT = 0.5  # in a clean region, only a point this far from the surface moves
PATCH_CENTER_NOISE = 0.25  # from this level on, projection starts at the patch center
# A coarse pass covers the points where the preceding pass measured more than the first level. Its result is
# used above the second, so that the points between give context.
COARSE_CONTEXT_NOISE, COARSE_PASS_NOISE = 0.28, 0.35
SUBSET_COUNTS = (3, 9, 3)  # of the successive coarse passes
MAX_DUPLICATE_DISTANCE = 0.1  # as a fraction of the distance to neighbor number MIN_POINT_COUNT
MIN_SUBSET_POINTS = 64
# Every fit shrinks thin parts a little. Adding back these fractions of the residuals undoes that.
COARSE_RESIDUAL_FRACTION, SMOOTH_RESIDUAL_FRACTION = 0.25, 0.6
REPULSION_ITERATIONS, MAX_REPULSION_DISPLACEMENT = 8, 0.5

MAX_REFITS = 2  # outliers support each other, so removing some exposes others
MIN_REFIT_OUTLIER_FRACTION = 0.002
MIN_OUTLIER_DEVIATIONS = 4.0  # nearer to the surface than this, a rejected point is only noise
MAX_OUTLIER_DISPLACEMENT = 3.0  # in spacings; a farther outlier stays where it is


class SurfaceFit(NamedTuple):
    """The network's estimates for N points. Lengths are in the points' unit."""

    points: Array  # (N, 3) on the surface
    normals: Array  # (N, 3) unoriented
    spacings: Array  # (N,) root of the area per point
    noise_stds: Array  # (N,) standard deviation of the noise along the normal
    foliage_scores: Array  # (N,) positive in a volumetric scatter
    inlier_mask: Array  # (N,)

    @property
    def noise_levels(self) -> Array:
        """The (N,) noise in spacings; zero for a point that was left out of the fit."""
        return self.noise_stds / get_namespace(self.spacings).where(self.spacings > 0, self.spacings, 1)


type FitFunction = Callable[[Array, Array, Array | None], SurfaceFit]  # `_fit_surface`, bound to one cloud


def denoise_cloud(
    cloud: PointCloud,
    backend: Backend,
    threads: int,
    progress: Callable[[float], None],
    axis_scale: Array | None = None,
) -> PointCloud:
    """Move the points of `cloud` onto its surface, in order, and add the boolean attribute `outlier`.

    Invalid and withheld points, vegetation and wires stay where they are. A tile passes the (3,) `axis_scale`
    of its whole cloud.
    """
    if backend.model.is_patch_based:
        raise InputError(
            f"denoising requires a surface model such as default, got {backend.model.architecture}"
        )
    if axis_scale is None:
        indices, axis_scale, *_ = preprocess_cloud(cloud, None)
    else:
        indices = find_usable_unique_indices(cloud)
    indices = indices[find_separated_indices(cloud.points[indices] * axis_scale, threads)]
    input_points = cloud.points[indices] * axis_scale
    points = input_points.copy() if cloud.crs else smooth_depth_steps(input_points, threads).copy()

    terrain_mask = detect_classes(cloud, TERRAIN_CLASSES)[indices]
    other_mask = (
        ~terrain_mask & ~detect_classes(cloud, VEGETATION_CLASSES + WIRE_CLASSES + NOISE_CLASSES)[indices]
    )
    vegetation_mask, outlier_mask = detect_vegetation(cloud)[indices], detect_classes(cloud, NOISE_CLASSES)
    completed_count, total_count = 0, int(np.count_nonzero(terrain_mask | other_mask))
    for mask in (terrain_mask, other_mask):  # apart, because shrubs would pull the ground up
        if (count := int(np.count_nonzero(mask))) >= MIN_POINT_COUNT:
            fit_surface = partial(
                _fit_surface, vegetation_mask=vegetation_mask[mask], backend=backend, threads=threads
            )
            points[mask], outlier_mask[indices[mask]] = _denoise_points(points[mask], fit_surface)
        completed_count += count
        progress(completed_count / max(total_count, 1))

    displacements = np.zeros_like(cloud.points)
    displacements[indices] = (points - input_points) / axis_scale
    duplicate_indices = np.setdiff1d(find_usable_indices(cloud), indices, assume_unique=True)
    if len(duplicate_indices) and len(indices) >= MIN_POINT_COUNT:  # each follows the point that it repeats
        duplicates = cloud.points[duplicate_indices] * axis_scale
        distances, nearest_indices = build_kdtree(input_points).query(duplicates, [1, MIN_POINT_COUNT])
        # The others are no-returns near the sensor.
        is_repeat = distances[:, 0] < MAX_DUPLICATE_DISTANCE * distances[:, 1]
        duplicate_indices, sources = duplicate_indices[is_repeat], indices[nearest_indices[is_repeat, 0]]
        displacements[duplicate_indices] = displacements[sources]
        outlier_mask[duplicate_indices] |= outlier_mask[sources]
    return replace(
        cloud, points=cloud.points + displacements, attributes=cloud.attributes | {"outlier": outlier_mask}
    )


def find_separated_indices(points: Array, threads: int) -> Array:
    """Return the ascending indices of distinct (N, 3) `points`, with one of each set of near-duplicates.

    Only a point's own neighborhood sets the threshold, so a small object is kept however dense it is.
    """
    if len(points) < MIN_POINT_COUNT:
        return np.arange(len(points))
    graph = build_knn_graph(points, threads)
    radii = MAX_PAIR_FRACTION * graph.mean_knn_distance
    duplicate_mask = compute_lengths(graph.points[graph.neighbors[:, 0]] - graph.points) < radii
    if not duplicate_mask.any():
        return np.arange(len(points))
    owners = thin_points(graph.points, radii * duplicate_mask, graph.indices / len(points))
    return np.sort(graph.indices[owners == np.arange(len(points))])


def _denoise_points(points: Array, fit_surface: FitFunction) -> tuple[Array, Array]:
    """Return distinct (N, 3) `points` moved onto their surface, and the (N,) mask of outliers."""
    indices = np.arange(len(points))
    fit = fit_surface(indices, points, points)
    estimates, inlier_mask = _run_coarse_passes(points, fit, fit_surface)
    is_outdated = bool((estimates != points).any())
    for _ in range(MAX_REFITS):
        is_outdated |= bool(np.mean(~inlier_mask[indices]) > MIN_REFIT_OUTLIER_FRACTION)
        if not is_outdated or np.count_nonzero(inlier_mask) < MIN_POINT_COUNT:
            break
        indices, is_outdated = np.flatnonzero(inlier_mask), False
        fit = fit_surface(indices, estimates, points)
        inlier_mask[indices] = fit.inlier_mask

    estimates[indices] = fit.points
    rejected_indices, outlier_mask = np.flatnonzero(~inlier_mask), ~inlier_mask
    if len(rejected_indices) and fit.inlier_mask.any():
        inlier_fit = SurfaceFit(*(values[fit.inlier_mask] for values in fit))
        estimates[rejected_indices], outlier_mask[rejected_indices] = _project_rejected(
            points[rejected_indices], inlier_fit
        )
    return estimates, outlier_mask


def _run_coarse_passes(points: Array, fit: SurfaceFit, fit_surface: FitFunction) -> tuple[Array, Array]:
    """Denoise disjoint subsets of the very noisy `points`. Return (N, 3) estimates and the (N,) inliers.

    The errors of different subsets are independent, so their union is a cloud with less noise.
    """
    estimates, inlier_mask = points.copy(), fit.inlier_mask.copy()
    noise_levels, foliage_mask = fit.noise_levels, fit.foliage_scores > 0
    for subset_count in SUBSET_COUNTS:
        # Noise of several spacings is mistaken for foliage. A pass that is coarse enough tells the two apart,
        # because it measures about 0.5 on such a surface and at most 0.25 in a tree crown.
        indices = np.flatnonzero(inlier_mask & ((noise_levels > COARSE_CONTEXT_NOISE) | foliage_mask))
        is_coarsest = subset_count == max(SUBSET_COUNTS)
        needed_mask = foliage_mask if is_coarsest else foliage_mask | (noise_levels > COARSE_PASS_NOISE)
        if not needed_mask.any() or len(indices) < subset_count * MIN_SUBSET_POINTS:
            continue
        # In spatial order, a stride gives a more even subset than a random choice does.
        indices = indices[build_flat_kdtree(estimates[indices], sort_leaves=True).order]
        for subset in (indices[start::subset_count] for start in range(subset_count)):
            coarse_fit = fit_surface(subset, estimates, None)
            used_mask = np.maximum(noise_levels[subset], coarse_fit.noise_levels) > COARSE_PASS_NOISE
            updated_mask = np.ones_like(used_mask)
            if is_coarsest:  # it smooths more, so it applies only where the finer pass saw no surface
                updated_mask = used_mask = used_mask & foliage_mask[subset]
            estimates[subset[used_mask]] = coarse_fit.points[used_mask]
            inlier_mask[subset[used_mask]] = coarse_fit.inlier_mask[used_mask]
            noise_levels[subset[updated_mask]] = coarse_fit.noise_levels[updated_mask]
            foliage_mask[subset[updated_mask]] = coarse_fit.foliage_scores[updated_mask] > 0
    return estimates + COARSE_RESIDUAL_FRACTION * (points - estimates), inlier_mask


def _project_rejected(points: Array, fit: SurfaceFit) -> tuple[Array, Array]:
    """Move (M, 3) `points` that took no part in `fit` to its tangent planes, and return the (M,) outliers."""
    distances, nearest_indices = build_kdtree(fit.points).query(points)
    centers, normals, spacings, noise_stds, foliage_scores, _ = (values[nearest_indices] for values in fit)
    heights = dot(points - centers, normals)
    tolerances = MIN_OUTLIER_DEVIATIONS * noise_stds
    outlier_mask = (np.abs(heights) > tolerances) | (distances > tolerances + spacings)
    movable_mask = (distances < tolerances + MAX_OUTLIER_DISPLACEMENT * spacings) & (foliage_scores <= 0)
    return points - normals * (heights * movable_mask)[:, None], outlier_mask


def _fit_surface(
    indices: Array,
    estimates: Array,
    input_points: Array | None,
    vegetation_mask: Array,
    backend: Backend,
    threads: int,
) -> SurfaceFit:
    """Run the network, block by block, on the points at (M,) `indices`, and return the fit for those.

    Args:
        estimates: (N, 3) current positions, which the network sees.
        input_points: (N, 3) measured positions, to refine the fit against; None for a coarse pass.
        vegetation_mask: (N,) true where a sparse scatter is no sign of outliers.
    """
    points, point_count = estimates[indices], len(indices)
    graph = drop_outliers(build_knn_graph(points, threads), vegetation_mask[indices], threads)
    blocks = partition_blocks(
        graph.points, np.ones(len(graph.points)), np.arange(len(graph.points)), backend.block_size_factor
    )

    def run_block(block_index: int, map_batches: Map) -> SurfaceFit:
        block = add_halo(graph.neighbors, blocks[block_index])
        originals = (estimates if input_points is None else input_points)[
            indices[graph.indices[block.point_indices]]
        ]
        with backend.lock:
            surface = LocalSurface(SurfaceModel(backend, map_batches), graph, block)
            local_originals = (backend.upload(originals) - surface.origin) / surface.unit
            fit = _fit_block(surface, local_originals)
            local_points = (
                fit.points if input_points is None else _refine_points(surface, fit, local_originals)
            )
            fit = fit._replace(points=local_points - local_originals)
            fit = SurfaceFit(*(backend.to_numpy(values[: block.core_count]) for values in fit))
        return fit._replace(
            points=originals[: block.core_count] + fit.points * surface.unit,  # exact where nothing moved
            spacings=fit.spacings * surface.unit,
            noise_stds=fit.noise_stds * surface.unit,
        )

    # Points that the graph leaves out keep these values.
    lengths, scores = np.zeros((2, point_count), np.float32), np.full(point_count, -np.inf, np.float32)
    fit = SurfaceFit(
        points.copy(),
        np.zeros((point_count, 3), np.float32),
        lengths[0],
        lengths[1],
        scores,
        np.zeros(point_count, bool),
    )
    for core_indices, block_fit in zip(blocks, map_blocks(run_block, len(blocks), threads), strict=True):
        for values, block_values in zip(fit, block_fit, strict=True):
            values[graph.indices[core_indices]] = block_values
    return fit


def _fit_block(surface: LocalSurface, input_points: Array) -> SurfaceFit:
    """Project the center of each point's patch, and measure the noise in the (N, 3) `input_points`."""
    encoding, indices = surface.encoding, create_range(len(surface.points), input_points)
    xp, inlier_mask = get_namespace(input_points), ~surface.detect_outliers()
    inlier_fractions = _average_widely(convert_dtype(inlier_mask, "float32"), surface) + 1e-6
    spacings = xp.sqrt(_average_widely(encoding.areas, surface))

    def estimate_noise(residuals: Array) -> Array:
        return (np.pi / 2) ** 0.5 * _average_widely(abs(residuals) * inlier_mask, surface) / inlier_fractions

    # Projection falls short from far off the surface. In noisy regions it therefore starts from the center
    # of each point's patch, which is near the surface but shifted along it.
    steps = compute_lengths(surface.project_points(surface.points, indices).points - surface.points)
    weights = (xp.maximum(estimate_noise(steps), steps) / (PATCH_CENTER_NOISE * spacings)).clip(max=1) ** 2
    points, normals, *_ = surface.project_points(
        surface.points + weights[:, None] * encoding.patches[:, 0], indices
    )
    noise_stds = estimate_noise(dot(input_points - points, normals))
    return SurfaceFit(points, normals, spacings, noise_stds, encoding.foliage, inlier_mask)


def _refine_points(surface: LocalSurface, fit: SurfaceFit, input_points: Array) -> Array:
    """Return the (N, 3) final positions of `input_points`, which move only as far as noise explains."""
    points, normals, indices = fit.points, fit.normals, create_range(len(input_points), input_points)
    xp = get_namespace(input_points)
    # Noise also displaces points along the surface, and evening out the spacing undoes part of that.
    max_displacements = convert_dtype(
        xp.minimum(fit.noise_stds, MAX_REPULSION_DISPLACEMENT * fit.spacings), "float32"
    )
    points = apply_repulsion(points, normals, fit.spacings, max_displacements, REPULSION_ITERATIONS)

    # A Wiener filter keeps the part of the tangential shift that noise can explain. The rest is the
    # scanner's sampling pattern.
    shifts = points - input_points
    shifts -= normals * dot(shifts, normals)[:, None]
    gains = 2 * fit.noise_stds**2 / (_average_widely(dot(shifts, shifts), surface) + 1e-12)
    points = surface.project_points(points - shifts * (1 - gains.clip(max=1))[:, None], indices).points
    residuals = normals * (dot(input_points - points, normals) * fit.inlier_mask)[:, None]
    biases = [average_over_neighbors(values, surface.graph.neighbors, 5) for values in residuals.T]
    points += SMOOTH_RESIDUAL_FRACTION * xp.column_stack(biases)

    spike_mask = compute_lengths(points - input_points) > MIN_SPIKE_HEIGHT * fit.spacings
    moved_mask = (spike_mask | (fit.noise_levels > MAX_CLEAN_NOISE)) & (fit.foliage_scores <= 0)
    return xp.where(moved_mask[:, None], points, input_points)


def _average_widely(values: Array, surface: LocalSurface) -> Array:
    """Average (N,) `values` over a few hundred neighbors."""
    values = average_over_neighbors(values, surface.graph.neighbors, 2)
    return average_over_neighbors(values, surface.graph.dilated_neighbors, 3)
