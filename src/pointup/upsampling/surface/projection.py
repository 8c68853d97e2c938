"""The surface that the network predicts for one block, and the refinement of samples on it."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.models.surface import MAX_OFFSET, SurfaceModel
from pointup.ops.boundary import (
    apply_steps,
    clamp_to_local_hull,
    clamp_to_neighbor_hull,
    detect_boundary_points,
)
from pointup.ops.dispatch import (
    compute_quantile,
    convert_dtype,
    create_range,
    find_indices,
    get_namespace,
    take_rows,
)
from pointup.ops.graph import build_graph, compute_offset_moments, compute_offsets
from pointup.ops.neighbors import INPUT_KNN_COUNT, build_search_tree, find_input_knn
from pointup.ops.planes import detect_planar_points, project_to_planes
from pointup.ops.preprocess import InlierGraph
from pointup.ops.repulsion import apply_repulsion
from pointup.ops.samples import SampleSet
from pointup.ops.vectors import EPSILON, compute_lengths
from pointup.upsampling.blocks import Block

# Maximum displacement in one repulsion pass, as a fraction of min(target spacing, local scale).
# Beyond it, the tangent plane no longer approximates the surface.
MAX_DISPLACEMENT_FRACTION = 0.38
MAX_TRUSTED_ERROR = 0.15  # expected error, in local scales
MIN_RETRACTED_DISTANCE = 0.4  # from the nearest input point, in local scales
RETRACTION_PER_ERROR = 2
# Training measures errors against discrete samples, from jittered queries, which both overstate them.
ERROR_CALIBRATION_FACTOR = 0.88
TRAINING_OUTLIER_FRACTION = 0.02
MIN_PRIOR_LOG_ODDS = -2
FOLIAGE_SCATTER_FACTOR = 1.2  # maximum offset from a patch, in foliage thicknesses


class RefinementStep(NamedTuple):
    """Tangential repulsion, followed by projection onto the surface."""

    repulsion_iterations: int
    neighbor_count: int  # nearest input points that the projection uses
    radius_factor: float = 1.0  # of the repulsion's search radius


class ProjectedPoints(NamedTuple):
    points: Array  # (M, 3)
    normals: Array  # (M, 3) unoriented
    knn_indices: Array  # (M, S) nearest input points, nearest first
    expected_errors: Array | None  # (M,) distance to the true surface; None if the model does not predict it


class LocalSurface:
    """The encoded surface of one block. Its arrays, and those of its methods, are on the backend's device.

    Coordinates are relative to `origin` and in multiples of `unit`, about one input spacing, so that
    float32 keeps its precision.
    """

    def __init__(self, model: SurfaceModel, graph: InlierGraph, block: Block) -> None:
        indices, upload = block.point_indices, model.backend.upload
        points = take_rows(graph.points, indices)
        self.unit = compute_quantile(take_rows(graph.mean_knn_distance, indices), 0.5)
        offsets = compute_offsets(graph.points, take_rows(graph.neighbors, indices), points, self.unit)
        self.origin, self.points = upload(points[0]), upload((points - points[0]) / self.unit)
        self.graph = build_graph(self.points, upload(block.neighbors), upload(offsets))
        self.encoding = model.encode(self.graph)
        self._model, self._xp = model, get_namespace(self.points)
        self._tree = build_search_tree(self.points)
        centroids, variances = compute_offset_moments(self.graph.offsets)
        self._boundary_mask, self._line_mask = detect_boundary_points(centroids, variances)
        self._planar_mask = detect_planar_points(self.graph)
        # In local scales; zero on a sheet or a line.
        self._foliage_thickness = self.encoding.foliage.clip(0, 1) * variances[:, 2] ** 0.5

    def project_points(
        self, query_points: Array, parent_indices: Array, neighbor_count: int = INPUT_KNN_COUNT
    ) -> ProjectedPoints:
        """Project (M, 3) `query_points`, each near the input point in `parent_indices`, onto the surface."""
        graph, tree, points = self.graph, self._tree, self._xp.asarray(query_points, copy=True)
        knn_indices = find_input_knn(points, parent_indices, tree, graph, neighbor_count)
        nearest_indices = knn_indices[:, 0]
        # A chord of the hull cuts through a curved sheet, so its boundary applies before the projection.
        moved_indices = clamp_to_local_hull(points, nearest_indices, tree, graph, self._boundary_mask)
        if len(moved_indices):
            knn_indices[moved_indices] = find_input_knn(
                points[moved_indices], parent_indices[moved_indices], tree, graph, neighbor_count
            )
        offsets = compute_offsets(self.points, knn_indices, points, -1.0)
        steps, normals, errors = self._model.project(self.encoding, knn_indices, offsets)
        max_lengths = take_rows(MAX_OFFSET * graph.local_scale, parent_indices)
        apply_steps(points, steps, max_lengths, nearest_indices, graph.frames, self._boundary_mask)
        if self._planar_mask.any():
            project_to_planes(points, normals, nearest_indices, graph, self._planar_mask)
        if self._line_mask.any():
            clamp_to_local_hull(points, nearest_indices, tree, graph, self._line_mask)
        if errors is not None:
            self._retract_uncertain_points(points, nearest_indices, errors)
            errors *= ERROR_CALIBRATION_FACTOR
        return ProjectedPoints(points, normals, knn_indices, errors)

    def _retract_uncertain_points(self, points: Array, nearest_indices: Array, errors: Array) -> None:
        """Move `points` in place toward their nearest input point where the projection diverges."""
        local_scale = take_rows(self.graph.local_scale, nearest_indices)
        indices = find_indices(errors > MAX_TRUSTED_ERROR * local_scale)
        indices = indices[self._foliage_thickness[nearest_indices[indices]] == 0]
        offsets, local_scale = self.points[nearest_indices[indices]] - points[indices], local_scale[indices]
        distances = compute_lengths(offsets)
        lengths = RETRACTION_PER_ERROR * (errors[indices] - MAX_TRUSTED_ERROR * local_scale)
        lengths = self._xp.minimum(lengths, (distances - MIN_RETRACTED_DISTANCE * local_scale).clip(min=0))
        points[indices] += (lengths / (distances + EPSILON))[:, None] * offsets

    def refine_samples(
        self, samples: SampleSet, steps: tuple[RefinementStep, ...], family_size: int = 1
    ) -> tuple[SampleSet, ProjectedPoints]:
        """Apply `steps`, and return the samples with their last projection."""
        knn_indices = self.graph.neighbors[:0, : steps[-1].neighbor_count]
        projection = ProjectedPoints(samples.points, samples.normals, knn_indices, samples.spacing[:0])
        length = self._xp.minimum(samples.spacing, take_rows(self.graph.local_scale, samples.parent_indices))
        max_displacement = MAX_DISPLACEMENT_FRACTION * length * samples.movable_mask
        fixed_indices = find_indices(~samples.movable_mask)
        fixed_points = take_rows(samples.points, fixed_indices)
        for iterations, neighbor_count, radius_factor in steps if len(samples.points) else ():
            points = apply_repulsion(
                samples.points,
                samples.normals,
                samples.spacing,
                max_displacement,
                iterations,
                family_size,
                radius_factor,
            )
            projection = self.project_points(points, samples.parent_indices, neighbor_count)
            projection.points[fixed_indices] = fixed_points
            samples = samples._replace(points=projection.points, normals=projection.normals)
        return samples, projection

    def scatter_foliage(self, samples: SampleSet, projection: ProjectedPoints) -> None:
        """Offset foliage samples randomly along their normals, in place, so that they form no sheets."""
        max_offsets = FOLIAGE_SCATTER_FACTOR * self._foliage_thickness * self.graph.local_scale
        indices = find_indices(take_rows(max_offsets > 0, samples.parent_indices))
        if not len(indices):
            return
        parent_indices, (points, normals, knn_indices, errors) = samples.parent_indices[indices], projection
        offsets = convert_dtype(max_offsets[parent_indices] * (2 * samples.phases[indices] - 1), "float32")
        scattered = points[indices] + normals[indices] * offsets[:, None]
        points[indices] = scattered = clamp_to_neighbor_hull(scattered, parent_indices, self.graph)
        knn_indices[indices] = find_input_knn(
            scattered, parent_indices, self._tree, self.graph, knn_indices.shape[1]
        )
        if errors is not None:
            errors[indices] = self._xp.hypot(errors[indices], offsets)

    def detect_outliers(self) -> Array:
        """Return the (N,) mask of the points that the network scores as outliers, if it has that head."""
        if (logits := self.encoding.outlier_logits) is None:
            return self._xp.zeros_like(self._line_mask)
        # Correct the odds for a cleaner prior than in training, where a marginal score is more likely a tip.
        prior_log_odds = np.log(int((logits > 0).sum()) / len(logits) / TRAINING_OUTLIER_FRACTION + 1e-9)
        return logits + float(prior_log_odds.clip(MIN_PRIOR_LOG_ODDS, 0)) > 0

    def estimate_input_normals(self, count: int) -> Array:
        """Return the (count, 3) unoriented normals at the first `count` input points."""
        return self.project_points(self.points[:count], create_range(count, self.points)).normals
