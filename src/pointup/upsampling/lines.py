"""Classification of collinear points into scan lines, which sample a surface, and curves, which do not."""

from typing import NamedTuple

import numpy as np

from pointup.cloud import Array
from pointup.ops.graph import NEIGHBOR_COUNT, compute_offsets, has_masked_neighbor, label_components
from pointup.ops.kdtree import build_flat_kdtree, query_flat_kdtree
from pointup.ops.lines import (
    MIN_PARALLEL_COSINE,
    LineFits,
    add_triplet_fits,
    fit_lines,
    measure_line_families,
    spread_radii_along_bands,
)
from pointup.ops.preprocess import InlierGraph
from pointup.ops.vectors import compute_lengths, dot, normalize_vectors

MIN_LINE_POINTS = 10
PROBE_STRIDE = 5  # of a first, quick search for collinear points
MAX_WIRE_FRACTION = 0.1  # of the points of a large cloud
MIN_RASTER_POINTS = 3000
CHAIN_NEIGHBOR_COUNT = 4
MAX_CHANCE_CHAIN_FRACTION = 0.02  # of the points of a random sample, in chains that are all short
FAR_NEIGHBOR_RANKS = slice(5, None, 2)
MIN_NEAR_LINK_COSINE = 0.6
MIN_FAR_LINK_COSINE = 0.98
MIN_SURFACE_LINES = 4  # fewer parallel lines are wires
MAX_SUSPENDED_LINES = 12  # up to this many are wires too, if they are above other points
MIN_SPAN_ASPECT = 1.5  # length over width of such a family; a table top is wider
SUPPORT_NEIGHBOR_COUNT = 16  # horizontally nearest points, among which one may be below a line
MIN_POLE_COSINE = 0.95  # with the vertical
MAX_POLE_HEIGHT_GAPS = 3  # vertical lines that are shorter than this many gaps are a row of poles
# In steps along the line.
MIN_CURVE_CLEARANCE = 5.5  # from the points of a surface
MAX_CURVE_WIDTH = 0.4  # a wider curve is a tube, which the network resolves
MIN_THINNED_GAP = 4.8  # the network bridges a smaller gap unaided

THINNING_RADIUS_FRACTION = 0.25  # of the gap; the remaining points are then about a third of it apart
CLEARANCE_PASSES = 4
MAX_BLOCKED_FRACTION = 0.3  # of a chain's points
MIN_CURVE_NEIGHBOR_FRACTION = 0.4
REMOVAL_PASSES = 4
MAX_REMOVED_NEIGHBOR_FRACTION = 0.3
CROSSING_HOPS = 2  # where lines cross, no point is collinear for this many graph hops


class LineClassification(NamedTuple):
    curve_mask: Array  # (N,) wires and poles
    removed_mask: Array  # (N,) those, and the points among them: not part of any surface
    thinning_radii: Array  # (N,) nonzero on scan lines


def classify_lines(
    graph: InlierGraph, scene_points: Array, is_terrain: bool, threads: int
) -> LineClassification | None:
    """Classify the collinear points of `graph`, or return None if it has none.

    Args:
        scene_points: (S, 3) points of all classes, to find what lies below a line.
        is_terrain: Whether the points are known to sample a surface.
    """
    probes = fit_lines(graph.points, graph.neighbors, threads, PROBE_STRIDE)
    add_triplet_fits(probes, graph.points, graph.neighbors, threads, PROBE_STRIDE)
    probe_count = np.count_nonzero(probes.steps)
    if not probe_count:
        return None
    fits = fit_lines(graph.points, graph.neighbors, threads)
    curve_mask, radii = _classify_chains(graph, fits, scene_points, is_terrain, threads)
    # Lines two steps apart need no thinning, but a few may be wires. Many are a raster.
    triplet_count = probe_count - np.count_nonzero(fits.steps[::PROBE_STRIDE])
    max_count = max(MAX_WIRE_FRACTION * len(graph.points), MIN_RASTER_POINTS)
    if not is_terrain and 0 < triplet_count * PROBE_STRIDE < max_count:
        add_triplet_fits(fits, graph.points, graph.neighbors, threads)
        curve_mask |= _classify_chains(graph, fits, scene_points, is_terrain, threads)[0]
    if not (curve_mask.any() or radii.any()):
        return None

    # Where curves meet or are noisy, points are on none of them, and would generate a sheet between them.
    removed_mask = curve_mask.copy()
    if curve_mask.any():
        adjacent_indices = np.flatnonzero(has_masked_neighbor(removed_mask, graph.neighbors))
        for _ in range(REMOVAL_PASSES):
            removed_fractions = removed_mask[graph.neighbors[adjacent_indices]].mean(axis=1)
            removed_mask[adjacent_indices] |= removed_fractions > MAX_REMOVED_NEIGHBOR_FRACTION

    radii *= ~removed_mask
    if radii.any():
        radii = spread_radii_along_bands(graph.points, graph.neighbors, radii, ~removed_mask)
        for _ in range(CROSSING_HOPS):
            unassigned = np.flatnonzero((radii == 0) & has_masked_neighbor(radii > 0, graph.neighbors))
            radii[unassigned] = radii[graph.neighbors[unassigned]].max(axis=1)
    return LineClassification(curve_mask, removed_mask, radii * ~removed_mask)


def _classify_chains(
    graph: InlierGraph, fits: LineFits, scene_points: Array, is_terrain: bool, threads: int
) -> tuple[Array, Array]:
    """Return the (N,) mask of the curves among the lines of `fits`, and the (N,) radii of the scan lines."""
    curve_mask, radii = np.zeros(len(graph.points), bool), np.zeros(len(graph.points))
    indices, chains = _find_chains(graph, fits)
    if not len(indices):
        return curve_mask, radii
    points, line_fits = graph.points[indices], LineFits(*(values[indices] for values in fits))
    line_counts, gaps = measure_line_families(points, line_fits, threads)
    thinned_mask = gaps > MIN_THINNED_GAP * line_fits.steps
    if not is_terrain:
        surface_mask = _detect_surface_lines(points, line_fits, chains, line_counts, gaps, scene_points)
        curve_mask = _detect_curves(graph, fits, indices[~surface_mask], chains[~surface_mask])
        thinned_mask &= surface_mask
    radii[indices] = THINNING_RADIUS_FRACTION * gaps * thinned_mask
    return curve_mask, radii


def _find_chains(graph: InlierGraph, fits: LineFits) -> tuple[Array, Array]:
    """Return the indices of the collinear points that form chains, and a chain label for each."""
    indices = np.flatnonzero(fits.steps)
    neighbors = graph.neighbors[indices, :CHAIN_NEIGHBOR_COUNT]
    aligned_mask = np.abs(dot(fits.tangents[neighbors], fits.tangents[indices, None])) > MIN_PARALLEL_COSINE
    # Some points of any surface are collinear by chance, but most of their neighbors are not.
    supported_mask = aligned_mask.sum(axis=1) > CHAIN_NEIGHBOR_COUNT // 2
    if np.count_nonzero(supported_mask) < MIN_LINE_POINTS:
        return indices[:0], indices[:0]
    tangents = fits.tangents[indices]
    directions = normalize_vectors(graph.points[neighbors] - graph.points[indices, None])
    aligned_mask &= np.abs(dot(directions, tangents[:, None])) > MIN_NEAR_LINK_COSINE  # not the next line
    # Farther neighbors span the gaps of an irregular line.
    far_indices = graph.neighbors[indices, FAR_NEIGHBOR_RANKS]
    directions = normalize_vectors(graph.points.take(far_indices, axis=0) - graph.points[indices, None])
    far_mask = np.abs(dot(directions, tangents[:, None])) > MIN_FAR_LINK_COSINE
    far_mask &= np.abs(dot(directions, fits.tangents.take(far_indices, axis=0))) > MIN_FAR_LINK_COSINE
    link_mask = np.hstack([aligned_mask, far_mask])
    starts, ends = indices.repeat(link_mask.sum(axis=1)), np.hstack([neighbors, far_indices])[link_mask]
    chains = label_components(len(graph.points), starts, ends)[indices]
    chain_mask = np.bincount(chains, supported_mask)[chains] >= CHAIN_NEIGHBOR_COUNT
    is_rare = chain_mask.sum() < MAX_CHANCE_CHAIN_FRACTION * len(graph.points)
    if is_rare and np.bincount(chains).max() < MIN_LINE_POINTS:
        return indices[:0], indices[:0]
    return indices[chain_mask], chains[chain_mask]


def _detect_surface_lines(
    points: Array, fits: LineFits, chains: Array, line_counts: Array, gaps: Array, scene_points: Array
) -> Array:
    """Return the (N,) mask of the line `points` whose chain is one of a family that samples a surface."""
    surface_mask = line_counts >= MIN_SURFACE_LINES
    chain_lengths = np.bincount(chains, fits.steps)[chains]
    span_mask = (line_counts <= MAX_SUSPENDED_LINES) & (
        chain_lengths > MIN_SPAN_ASPECT * (line_counts - 1) * gaps
    )
    if len(indices := np.flatnonzero(surface_mask & span_mask)):
        tree, count = (
            build_flat_kdtree(scene_points * [1, 1, 0]),
            min(SUPPORT_NEIGHBOR_COUNT, len(scene_points)),
        )
        support_indices = tree.order[query_flat_kdtree(tree, points[indices] * [1, 1, 0], count)[0]]
        lowest_z = scene_points[support_indices, 2].min(axis=1)
        is_level = np.abs(fits.tangents[indices, 2]) < MIN_POLE_COSINE
        surface_mask[indices] = ~is_level | (lowest_z > points[indices, 2] - gaps[indices])
    pole_mask = (np.abs(fits.tangents[:, 2]) >= MIN_POLE_COSINE) & (
        chain_lengths < MAX_POLE_HEIGHT_GAPS * gaps
    )
    return _average_by_chain(surface_mask & ~pole_mask, chains) > 0.5


def _detect_curves(graph: InlierGraph, fits: LineFits, indices: Array, chains: Array) -> Array:
    """Return the (N,) mask of the `chains` at `indices` that are long, thin and clear of any surface."""
    line_fits = LineFits(*(values[indices] for values in fits))
    along, across = _compute_line_coordinates(graph, indices, line_fits.tangents)
    beside_mask = np.hypot(along, across) < MIN_CURVE_CLEARANCE * line_fits.steps[:, None]
    beside_mask &= across > _compute_tube_radii(line_fits)
    curve_mask, neighbors = np.zeros(len(graph.points), bool), graph.neighbors[indices]
    curve_mask[indices] = True
    for _ in range(CLEARANCE_PASSES):  # a line beside a surface is part of it, and so is the next one
        # Points of a noisy curve that fit no line are told from a surface by the curves around them.
        blocked_mask = beside_mask & ~curve_mask[neighbors]
        blocked_mask[blocked_mask] = (
            curve_mask[graph.neighbors[neighbors[blocked_mask]]].mean(axis=1) < MIN_CURVE_NEIGHBOR_FRACTION
        )
        blocked_mask = blocked_mask.any(axis=1)
        curve_mask[indices] &= _average_by_chain(blocked_mask, chains) < MAX_BLOCKED_FRACTION
    curve_mask[indices] &= _average_by_chain(line_fits.widths / line_fits.steps, chains) < MAX_CURVE_WIDTH
    curve_mask[indices] &= np.bincount(chains)[chains] >= MIN_LINE_POINTS
    curve_mask[_find_curve_ends(graph, fits, np.flatnonzero(curve_mask))] = True
    return curve_mask & (np.count_nonzero(curve_mask) > NEIGHBOR_COUNT)  # fewer form no graph of their own


def _find_curve_ends(graph: InlierGraph, fits: LineFits, curve_indices: Array) -> Array:
    """Return the neighbors of curve points that lie on their line, even if their own neighbors do not."""
    curve_fits = LineFits(*(values[curve_indices] for values in fits))
    along, across = _compute_line_coordinates(graph, curve_indices, curve_fits.tangents)
    near_mask = np.abs(along) < MIN_CURVE_CLEARANCE * curve_fits.steps[:, None]
    return graph.neighbors[curve_indices][near_mask & (across < _compute_tube_radii(curve_fits))]


def _compute_line_coordinates(graph: InlierGraph, indices: Array, tangents: Array) -> tuple[Array, Array]:
    """Return the (M, K) distances of the neighbors of `indices` along and across the (M, 3) `tangents`."""
    offsets = compute_offsets(graph.points, graph.neighbors[indices], graph.points[indices])
    along = np.einsum("mkx,mx->mk", offsets, tangents.astype(np.float32))
    return along, np.sqrt(np.maximum(compute_lengths(offsets) ** 2 - along**2, 0))


def _compute_tube_radii(fits: LineFits) -> Array:
    return (4 * fits.widths + 0.2 * fits.steps)[:, None]


def _average_by_chain(values: Array, chains: Array) -> Array:
    return np.bincount(chains, values)[chains] / np.bincount(chains)[chains]
