"""Sampling of generated points on the cells of a sweep.

The cells of a ring form a strip. Samples advance uniformly along it and by the golden ratio across it.
This Fibonacci lattice is uniform at any density and any aspect ratio of the cells.
"""

from functools import cached_property

import numpy as np

from pointup.cloud import Array
from pointup.errors import InputError
from pointup.ops.jit import kernel
from pointup.ops.vector_kernels import add, compute_length, get_row, scale, set_row, subtract
from pointup.ops.vectors import EPSILON, GOLDEN_RATIO_CONJUGATE, dot
from pointup.upsampling.method import BlockTask, GeneratedPoints, SamplingTarget, Workload
from pointup.upsampling.sweep.cells import Cells, Sweep
from pointup.upsampling.sweep.range_image import DOWN, LEFT, RIGHT, UP
from pointup.upsampling.sweep.uncertainty import estimate_cell_errors, interpolate_errors

RELIABLE_GRAZING_SINE = np.sin(np.radians(16))  # at a lower grazing angle, a small bump occludes a large area
MIN_GRAZING_WEIGHT = 0.05  # relative to a cell that faces the sensor


def estimate_output_count(sweep: Sweep, spacing: float, resample: bool = True) -> int:
    """Return the number of points that `SweepMethod` generates for `spacing`, in the points' units."""
    return _round_total(_allocate_by_area(sweep.cells, spacing, resample), resample)


class SweepMethod:
    """Samples the cells of a sweep, or of its points in the (N,) `generating_mask`. A block is a range."""

    def __init__(self, sweep: Sweep, target: SamplingTarget, generating_mask: Array | None = None) -> None:
        cells = sweep.cells
        cell_mask = ~cells.outlier_mask
        if generating_mask is not None:
            cell_mask &= generating_mask[sweep.point_indices]
        if target.spacing is not None:
            target_counts = _allocate_by_area(cells, target.spacing, target.resample) * cell_mask
            count = _round_total(target_counts, target.resample)
        else:
            count = target.count or 0
            target_counts = _allocate_by_angle(cells, cell_mask, count, target.resample)
        self._sweep = sweep
        self._clearances = (
            np.zeros(len(target_counts))
            if target.resample
            else _compute_ring_clearances(cells, target_counts)
        )
        # Systematic sampling: the cumulative counts span 0 to `count`, with one sample per unit.
        self._cumulative_counts = np.concatenate([[0], np.cumsum(target_counts)])
        self._cumulative_counts *= count / (self._cumulative_counts[-1] or 1)
        self._phases = np.random.default_rng(target.seed).uniform(0.1, 0.9, 2)

        indices = np.arange(len(target_counts))
        outputs_per_input = target_counts + (not target.resample)
        self.workload = Workload(
            sweep.point_indices, indices, indices[:, None], outputs_per_input, target_counts, count
        )

    @cached_property
    def _cell_errors(self) -> Array:
        return estimate_cell_errors(self._sweep)

    def upsample_block(self, task: BlockTask) -> GeneratedPoints:
        """Evaluate the block's range of the lattice, which is one sequence over the whole sweep."""
        cells = self._sweep.cells
        points, knn_indices, weights, sides = _sample_lattice(
            cells,
            self._sweep.sensor,
            self._cumulative_counts,
            self._clearances,
            self._phases,
            task.output_offset,
            task.count or 0,
        )
        cell_indices = knn_indices[:, 0]
        normals = cells.normals.take(cell_indices, axis=0)
        core_normals = cells.normals[task.core_indices] if task.outputs.core_normals else None
        uncertainty = None
        if task.outputs.uncertainty:
            uncertainty = interpolate_errors(self._cell_errors, cell_indices, sides, 2 * weights[:, 2])
        return GeneratedPoints(
            points, normals, knn_indices, weights, task.core_indices, core_normals, uncertainty
        )


def _allocate_by_angle(cells: Cells, cell_mask: Array, count: int, resample: bool) -> Array:
    """Divide `count` into (N,) fractional counts, so that density falls with range as the input's does.

    The square root of the solid angle is a compromise between uniform coverage of the wide gaps and the
    resolution of the dense beams. Cells at a grazing angle get fewer points, because their error is larger.
    """
    facing_areas = cells.solid_angles * dot(cells.centers, cells.centers)
    grazing_sines = facing_areas / (cells.widths * cells.heights + EPSILON)
    grazing_weights = np.clip((grazing_sines / RELIABLE_GRAZING_SINE) ** 2, MIN_GRAZING_WEIGHT, 1)
    weights = np.sqrt(cells.solid_angles) * grazing_weights * cell_mask
    if not weights.any():
        raise InputError("none of the selected points of the sweep lies on a surface; select more points")
    # Loose foliage generates nothing, but resampling replaces each of its points with one.
    loose_counts = ((weights == 0) & cell_mask) * resample * min(count / np.count_nonzero(cell_mask), 1)
    return loose_counts + weights * ((count - loose_counts.sum()) / weights.sum())


def _allocate_by_area(cells: Cells, spacing: float, resample: bool) -> Array:
    """Return (N,) fractional counts for a density of one point per `spacing` squared."""
    counts = (cells.widths / spacing) * (cells.heights / spacing)
    input_counts = np.minimum(cells.widths / spacing, 1)  # a point on a dense ring counts as less than 1
    if resample:
        return np.where(counts > 0, counts, input_counts * ~cells.outlier_mask)
    return np.maximum(counts - input_counts, 0)


def _round_total(target_counts: Array, resample: bool) -> int:
    total = float(target_counts.sum())
    return max(round(min(total, 1e18)), int(resample and total > 0))


def _compute_ring_clearances(cells: Cells, target_counts: Array) -> Array:
    """Return the (N,) fractions of the vertical extents left to the input: half the output spacing."""
    row_counts = np.sqrt((target_counts + 1) * cells.heights / cells.widths)
    return 1 / np.maximum(row_counts, 1.5)


@kernel
def _sample_lattice(
    cells: Cells,
    sensor: Array,
    cumulative_counts: Array,
    clearances: Array,
    phases: Array,
    start: int,
    count: int,
) -> tuple[Array, Array, Array, Array]:
    """Evaluate `count` samples of the lattice from index `start`.

    Returns:
        (M, 3) points; (M, 3) indices of the cell and of its neighbors along and across rings; their (M, 3)
        weights; and the (M,) side, DOWN or UP, of each point.
    """
    centers, along_neighbors, across_neighbors, _, extents = cells[:5]
    points, sides = np.empty((count, 3)), np.empty(count, np.uint8)
    knn_indices, weights = np.empty((count, 3), np.int32), np.empty((count, 3), np.float32)
    row, i = 0, np.searchsorted(cumulative_counts, start + phases[0]) - 1
    while row < count:
        center = get_row(centers, i)
        origin = add(center, (sensor[0], sensor[1], sensor[2]))
        left = scale(subtract(get_row(centers, along_neighbors[i, LEFT]), center), 0.5)
        right = scale(subtract(get_row(centers, along_neighbors[i, RIGHT]), center), 0.5)
        if along_neighbors[i, LEFT] == i:  # an arc extends half a step past each end
            left = scale(right, -1.0)
        elif along_neighbors[i, RIGHT] == i:
            right = scale(left, -1.0)
        down, up = get_row(extents, 2 * i + DOWN), get_row(extents, 2 * i + UP)
        u_center = compute_length(left) / (compute_length(left) + compute_length(right) + EPSILON)
        v_center = compute_length(down) / (compute_length(down) + compute_length(up) + EPSILON)
        lower, upper = cumulative_counts[i], cumulative_counts[i + 1]
        while row < count and start + row + phases[0] <= upper:
            u = (start + row + phases[0] - lower) / (upper - lower)
            v = (start + row) * GOLDEN_RATIO_CONJUGATE + phases[1]
            u_side, u_fraction = _split_coordinate(u, u_center)
            v_side, v_fraction = _split_coordinate(v - np.floor(v), v_center)
            v_fraction = clearances[i] + (1 - clearances[i]) * v_fraction
            offset = add(
                scale(right if u_side else left, u_fraction), scale(up if v_side else down, v_fraction)
            )
            set_row(points, row, add(origin, offset))
            j, k = along_neighbors[i, u_side], across_neighbors[i, v_side]
            knn_indices[row, 0], knn_indices[row, 1], knn_indices[row, 2] = i, j, k
            set_row(weights, row, (1 - (u_fraction + v_fraction) / 2, u_fraction / 2, v_fraction / 2))
            sides[row] = v_side
            row += 1
        i += 1
    return points, knn_indices, weights, sides


@kernel
def _split_coordinate(value: float, center: float) -> tuple[int, float]:
    """Return the side of `center` that `value` is on, and its fraction of the way from there to 0 or 1."""
    side = int(value > center)
    return side, abs(value - center) / max(1 - center if side else center, EPSILON)
