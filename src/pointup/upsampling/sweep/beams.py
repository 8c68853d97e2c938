"""Upsampling of an organized sweep to more beams: from an (H, W) range image to an (N, W) one."""

from dataclasses import replace

import numpy as np

from pointup.cloud import Array, Grid, PointCloud
from pointup.errors import InputError
from pointup.ops.vectors import EPSILON, compute_lengths, normalize_vectors
from pointup.upsampling.attributes import add_output_attributes, build_generated_cloud
from pointup.upsampling.config import UpsampleConfig, validate_memory, validate_output_count
from pointup.upsampling.method import GeneratedPoints
from pointup.upsampling.preprocess import preprocess_cloud
from pointup.upsampling.sweep.cells import Cells, Sweep
from pointup.upsampling.sweep.method import find_sweep
from pointup.upsampling.sweep.range_image import DOWN, UP
from pointup.upsampling.sweep.uncertainty import estimate_cell_errors, interpolate_errors

BORDER_TOLERANCE = 1.1  # of a cell's angle; a ray halfway between two rings lies exactly on a border
MAX_EXTRAPOLATION = 3.0  # past the last ring, in cell extents


def upsample_beams(cloud: PointCloud, config: UpsampleConfig) -> PointCloud:
    """Return all N * W pixels of the sweep with N = `config.beams` rows. Input row i becomes row i * N // H.

    A pixel with no return is at the origin if some input pixel is, and NaN otherwise.
    """
    cloud = add_output_attributes(cloud.drop_invalid(), config)
    grid, beam_count = _validate_grid(cloud, config.beams)
    height, width = grid.shape
    input_rows, input_columns = np.divmod(grid.indices, width)
    preprocessed = preprocess_cloud(cloud, config.sensor)
    sweep = find_sweep(
        preprocessed.points, preprocessed.sensor, input_rows[preprocessed.indices], required=True
    )
    assert sweep is not None
    point_indices = preprocessed.indices[sweep.point_indices]
    if config.normals and "normal" not in cloud.attributes:
        normals = np.zeros((len(cloud), 3), np.float32)
        normals[point_indices] = sweep.cells.normals
        cloud = replace(cloud, attributes={**cloud.attributes, "normal": normals})

    cell_image = np.full((height, width), -1)
    cell_image.flat[grid.indices[point_indices]] = np.arange(len(point_indices))
    row_positions = np.arange(height + 1) * beam_count // height
    pixel_indices, generated = _cast_new_rows(sweep, cell_image, row_positions, config.uncertainty)
    generated = generated._replace(knn_indices=point_indices[generated.knn_indices])
    generated_cloud = build_generated_cloud(generated, cloud.attributes, preprocessed.axis_scale)

    pixel_count = beam_count * width
    input_pixel_indices = row_positions[input_rows] * width + input_columns

    def merge(input_values: Array, generated_values: Array, fill_value: float) -> Array:
        values = np.full((pixel_count, *input_values.shape[1:]), fill_value, input_values.dtype)
        values[input_pixel_indices], values[pixel_indices] = input_values, generated_values
        return values

    points = merge(cloud.points, generated_cloud.points, np.nan if cloud.points.any(axis=1).all() else 0)
    attributes = {
        name: merge(values, generated_cloud.attributes[name], 0) for name, values in cloud.attributes.items()
    }
    output_grid = Grid((beam_count, width), np.arange(pixel_count))
    return replace(cloud, points=points, attributes=attributes, grid=output_grid)


def _validate_grid(cloud: PointCloud, beams: int | None) -> tuple[Grid, int]:
    if cloud.grid is None:
        raise InputError(
            f"beams={beams} requires an organized sweep, such as an (H, W, 3) array or a PCD file with"
            f" HEIGHT above 1; got a list of {len(cloud):,} points"
        )
    height, width = cloud.grid.shape
    if height > width:
        raise InputError(
            f"beams={beams} requires one row per beam, got shape ({height}, {width}); transpose it"
        )
    if beams is None or beams <= height:
        raise InputError(f"beams must be above the input's {height} rows, got {beams}")
    validate_output_count(beams * width, height * width)
    validate_memory(beams * width, cloud)
    return cloud.grid, beams


def _measure_row_gaps(sweep: Sweep, cell_image: Array) -> Array:
    """Return the (H,) signed elevation differences to the next row. The last repeats the one before it."""
    elevations = np.arcsin(np.clip(normalize_vectors(sweep.cells.centers) @ sweep.axis, -1, 1))
    rows = np.flatnonzero((cell_image >= 0).any(axis=1))
    medians = [np.median(elevations[row[row >= 0]]) for row in cell_image[rows]]
    gaps = np.diff(medians) / np.diff(rows)
    if not (len(gaps) and ((gaps > 0).all() or (gaps < 0).all())):
        raise InputError(
            "beams requires one row per beam of a spinning LiDAR, in order of elevation; got rows at"
            f" {', '.join(f'{value:.1f}' for value in np.degrees(medians[:6]))}, ... degrees"
        )
    return gaps[np.clip(np.searchsorted(rows, np.arange(len(cell_image)), "right") - 1, 0, len(gaps) - 1)]


def _cast_new_rows(
    sweep: Sweep, cell_image: Array, row_positions: Array, with_uncertainty: bool
) -> tuple[Array, GeneratedPoints]:
    """Intersect the rays of the new rows with the cells. A new row has the azimuths of the nearest input row.

    Args:
        cell_image: (H, W) index of each input pixel's cell, or -1.
        row_positions: (H + 1,) output row of each input row, and then the number of output rows.

    Returns:
        The (M,) row-major indices of the pixels with a return, and their points, indexed by cell.
    """
    cells, (height, width) = sweep.cells, cell_image.shape
    rows = np.setdiff1d(np.arange(row_positions[-1]), row_positions)
    previous_rows = np.searchsorted(row_positions, rows) - 1
    fractions = (rows - row_positions[previous_rows]) / np.diff(row_positions)[previous_rows]
    signed_gaps = _measure_row_gaps(sweep, cell_image)[previous_rows]
    last_mask = previous_rows == height - 1
    next_mask = (fractions > 0.5) & ~last_mask
    parent_image = cell_image[previous_rows + next_mask]
    pixel_rows, columns = np.nonzero(parent_image >= 0)
    parents, gaps = parent_image[pixel_rows, columns], np.abs(signed_gaps)[pixel_rows]
    angles = gaps * np.where(next_mask, 1 - fractions, fractions)[pixel_rows]
    sides = np.where((signed_gaps > 0) != next_mask, UP, DOWN)[pixel_rows]

    # Past the last ring, only a surface that spans three rings is extrapolated.
    inner = cells.across_neighbors[parents, 1 - sides]
    extrapolated_mask = last_mask[pixel_rows] & (cells.across_neighbors[inner, 1 - sides] != inner)
    extrapolated_mask &= inner != parents
    sides[extrapolated_mask] ^= 1
    angles[extrapolated_mask] *= -1
    lengths, hit_mask = _intersect_extents(cells, parents, sides, angles)

    # A ray that passes a crease hits the surface of the next ring.
    crease_neighbors = cells.crease_neighbors[parents, sides]
    retry = np.flatnonzero(~hit_mask & (crease_neighbors != parents))
    parents[retry], sides[retry] = crease_neighbors[retry], 1 - sides[retry]
    lengths[retry], hit_mask[retry] = _intersect_extents(
        cells, parents[retry], sides[retry], (gaps - angles)[retry]
    )

    parents, sides, lengths = parents[hit_mask], sides[hit_mask], lengths[hit_mask]
    points = sweep.sensor + cells.centers[parents] + lengths[:, None] * cells.extents[2 * parents + sides]
    knn_indices = np.column_stack([parents, cells.across_neighbors[parents, sides]])
    neighbor_weights = np.clip(lengths / 2, 0, 1).astype(np.float32)
    weights = np.column_stack([1 - neighbor_weights, neighbor_weights])
    uncertainty = None
    if with_uncertainty:
        uncertainty = interpolate_errors(estimate_cell_errors(sweep), parents, sides, np.abs(lengths))
    generated = GeneratedPoints(
        points, cells.normals[parents], knn_indices, weights, np.arange(len(cells.centers)), None, uncertainty
    )
    return (rows[pixel_rows] * width + columns)[hit_mask], generated


def _intersect_extents(cells: Cells, indices: Array, sides: Array, angles: Array) -> tuple[Array, Array]:
    """Intersect the (M,) extents at `indices` and `sides` with rays at `angles` from the cells' centers.

    Returns:
        The (M,) positions in multiples of the extents, and the mask of those that lie on the surface.
    """
    centers = cells.centers[indices]
    borders = centers + cells.extents[2 * indices + sides]
    border_angles = compute_lengths(normalize_vectors(borders) - normalize_vectors(centers))
    center_terms = compute_lengths(centers) * np.sin(angles)
    denominators = center_terms + compute_lengths(borders) * np.sin(border_angles - angles)
    lengths = center_terms / np.maximum(denominators, EPSILON)
    connected_mask = cells.across_neighbors[indices, sides] != indices
    hit_mask = np.where(
        connected_mask,
        (lengths > -MAX_EXTRAPOLATION) & (lengths < 2),
        angles < BORDER_TOLERANCE * border_angles,
    )
    return lengths, hit_mask & (denominators > 0)
