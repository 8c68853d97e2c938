"""The number of points to sample from each input point's patch."""

from pointup.cloud import Array
from pointup.ops.dispatch import convert_dtype, create_range, get_namespace
from pointup.ops.graph import LocalFrameGraph, average_over_neighbors
from pointup.ops.sampling import allocate_counts
from pointup.upsampling.blocks import Block

SMOOTHING_PASSES = 3  # over dilated neighbors, which covers several hundred points
SAMPLING_LOG_AREA_STD = 0.1  # of the smoothed areas of a uniformly random sample
MIN_DENSITY_EXPONENT = 0.5  # of the input's density variation, part of which is the model's error in areas
MAX_AREA_FACTOR = 4.0  # a patch generates at most this multiple of the local mean count


def compute_target_areas(areas: Array, graph: LocalFrameGraph, ratios: Array, is_whole_cloud: bool) -> Array:
    """Compute the (N,) area per output point from the (N,) `areas` and output `ratios` of the nodes.

    The output's density follows the input's. If the block is the whole cloud and its density varies no more
    than a random sample's, it is one uniformly sampled object, and the variation is reduced.
    """
    xp, smoothed_areas = get_namespace(areas), _smooth_widely(areas, graph)
    if ratios.min() < ratios.max():  # some nodes represent several input points
        ratios = _smooth_widely(ratios, graph)
    if is_whole_cloud:
        variance = float(xp.log(smoothed_areas).var()) + 1e-9
        exponent = max(1 - SAMPLING_LOG_AREA_STD**2 / variance, MIN_DENSITY_EXPONENT)
        smoothed_areas = smoothed_areas.mean() * (smoothed_areas / smoothed_areas.mean()) ** exponent
    return xp.maximum(smoothed_areas, areas / MAX_AREA_FACTOR) / convert_dtype(ratios, "float32").clip(
        min=1e-9
    )


def _smooth_widely(values: Array, graph: LocalFrameGraph) -> Array:
    values = average_over_neighbors(values, graph.neighbors, 2)
    return average_over_neighbors(values, graph.dilated_neighbors, SMOOTHING_PASSES)


def subtract_input_points(target_counts: Array, neighbors: Array) -> Array:
    """Reduce the (N,) fractional `target_counts` by the input point that each patch already has."""
    # A patch whose target is below 1 has a surplus, which is subtracted from the patches around it.
    deficit = (target_counts - 1).clip(min=0)
    surplus = average_over_neighbors((1 - target_counts).clip(min=0), neighbors, 3)
    surplus_fraction = surplus / (average_over_neighbors(deficit, neighbors, 3) + 1e-9)
    return deficit * (1 - surplus_fraction).clip(min=0.01)


def round_counts(target_counts: Array, block: Block, dither: Array, core_total: int | None) -> Array:
    """Round the (N,) `target_counts` to (generating_count,) integers, whose core sums to `core_total`.

    Points that are shared with adjacent blocks are rounded individually with the (N,) `dither` in [0, 1),
    so that every block rounds them alike. The interior absorbs the difference.
    """
    target_counts = target_counts[: block.generating_count]
    counts = convert_dtype(target_counts + dither[: block.generating_count], "int64")
    adjustable_mask = ~block.shared_mask
    interior_target = target_counts[adjustable_mask].sum()
    if core_total is None:
        total = round(float(interior_target))
    else:
        total = core_total - int(counts[: block.core_count].sum() - counts[adjustable_mask].sum())
        if not adjustable_mask.any() or abs(total - interior_target) > 0.2 * total:  # too much to absorb
            adjustable_mask, total = (
                create_range(block.generating_count, counts) < block.core_count,
                core_total,
            )
    if adjustable_mask.any():
        counts[adjustable_mask] = allocate_counts(target_counts[adjustable_mask], total)
    return counts
