"""The scale and offset of LAS coordinates: point = 32-bit integer x scale + offset."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.crs import is_geographic
from pointup.errors import WriteError
from pointup.io.chunks import ChunkedCloud

MAX_INTEGER_COORDINATE = 2**31 - 2
# lidR accepts only scales of 1, 0.5 or 0.25 times a power of ten, down to 1e-7.
SCALE_MANTISSAS = (1, 2.5, 5)
MIN_SCALE = 1e-7
MIN_ANGULAR_SCALE = 1e-12  # degrees; about 1e-7 m
MIN_STEPS_PER_EXTENT = 1e4  # for the bulk of the points; a tiny cloud may go below MIN_SCALE for it
MIN_STEPS_PER_SPACING = 16  # quantization steps between most points and their neighbors
MAX_EXTRA_LEVELS = 7  # a factor of about 200, to separate the few points that are much closer than the rest
SLAB_POINT_COUNT = 100_000
# Divisors of an input file's scale. 2 and 4 are exact in floating point, so input points keep every bit.
DIVISORS = tuple(factor * 10**exponent for exponent in range(9) for factor in (1, 2, 4))


@dataclass(frozen=True)
class Quantization:
    scale: Array  # (3,)
    offset: Array  # (3,)

    def quantize(self, points: Array) -> Array:
        """Round the (N, 3) `points` to integer coordinates, returned as float64."""
        steps = np.array(points.T, order="C")  # NumPy is several times faster along the long axis
        steps -= self.offset[:, None]
        steps /= self.scale[:, None]
        return np.rint(steps, out=steps).T

    def find_overflowing_axes(self, points: Array) -> Array:
        """Find the (3,) mask of the axes on which `points` exceed 32 bits."""
        return np.abs(self.quantize(points)).max(axis=0, initial=0) > MAX_INTEGER_COORDINATE

    def find_lossless_axes(self, points: Array) -> Array:
        """Find the (3,) mask of the axes on which `points` are representable, up to float64 rounding."""
        columns, scale, offset = np.ascontiguousarray(points.T), self.scale[:, None], self.offset[:, None]
        error = np.abs(self.quantize(columns.T).T * scale + offset - columns)
        return (error <= 4 * np.finfo(float).eps * (np.abs(columns) + np.abs(offset))).all(axis=1)

    def format_scale(self) -> str:
        return " ".join(dict.fromkeys(f"{scale:g}" for scale in self.scale))


def choose_quantization(cloud: ChunkedCloud, original: Quantization | None, notes: list[str]) -> Quantization:
    """Choose the scale and offset for `cloud`, refining the input file's `original` if there is one."""
    points = cloud.extreme_points.points
    bounds = np.array([(axis.min(), axis.max()) for axis in points.T]).T if len(points) else np.zeros((2, 3))
    min_scale = np.full(3, min(MIN_SCALE, np.ptp(bounds, axis=0).max() / MIN_STEPS_PER_EXTENT / 10 or 1))
    if is_geographic(cloud.extreme_points.crs):
        min_scale[:2] = MIN_ANGULAR_SCALE
    merged_count = None
    if original and not _center(original, bounds).find_overflowing_axes(bounds).any():
        quantization = _move_offset_if_needed(original, bounds)
        if not (is_lossless := _is_lossless(quantization, cloud)):
            quantization, merged_count = _refine_quantization(quantization, cloud, bounds, min_scale)
    else:
        quantization, is_lossless = _create_quantization(cloud, bounds, min_scale)

    if original and not np.array_equal(original.scale, quantization.scale):
        notes.append(f"the LAS scale is now {quantization.format_scale()}, to resolve the generated points")
    if original and not np.array_equal(original.offset, quantization.offset):
        notes.append("the LAS offset has moved, as the coordinates would overflow with the old one")
    if merged_count is None and not is_lossless:
        merged_count = _count_merged_points(quantization, cloud)
    if merged_count:
        notes.append(f"{merged_count:,} points coincide with others at this LAS scale")
    return quantization


def _create_quantization(cloud: ChunkedCloud, bounds: Array, min_scale: Array) -> tuple[Quantization, bool]:
    """Choose for each axis the coarsest lossless power of ten from 0.001 down, or else the finest allowed.

    Also return whether the result is lossless.
    """
    offset = np.round(bounds.mean(axis=0))
    radius = np.abs(bounds - offset).max(axis=0)
    # Half of the integer range is left for points that are added later.
    max_digits = np.floor(1e-9 - np.log10(np.maximum(2 * radius / MAX_INTEGER_COORDINATE, min_scale))).astype(
        int
    )
    digits = np.minimum(3, max_digits)
    digits = _find_digits(offset, digits, max_digits, cloud.extreme_points.select(slice(99)))
    digits = np.max([digits, *cloud.map_chunks(partial(_find_digits, offset, digits, max_digits))], axis=0)
    quantization = Quantization(_convert_digits_to_scale(np.minimum(digits, max_digits)), offset)
    # With a very distant offset, float64 rounding would hide the loss.
    if (digits <= max_digits).all() and radius.max() < 1e12:
        return quantization, True
    extent = max(cloud.map_chunks(_compute_bulk_extent))
    if extent and quantization.scale.max() * MIN_STEPS_PER_EXTENT > extent and radius.max() > 100 * extent:
        raise WriteError(
            f"LAS cannot store a point {2 * radius.max():.3g} units from the rest, which span {extent:.3g},"
            f" without rounding them to {quantization.scale.max():g}; remove it, or write .ply"
        )
    return quantization, False


def _find_digits(offset: Array, min_digits: Array, max_digits: Array, chunk: PointCloud) -> Array:
    """Find the (3,) decimal digits that hold `chunk` without loss, or one more than `max_digits`."""
    digits = min_digits.copy()
    while (open_mask := digits <= max_digits).any():
        lossless_mask = Quantization(_convert_digits_to_scale(digits), offset).find_lossless_axes(
            chunk.points
        )
        if not (open_mask & ~lossless_mask).any():
            break
        digits += open_mask & ~lossless_mask
    return digits


def _convert_digits_to_scale(digits: Array) -> Array:
    return np.array([float(f"1e{-count}") for count in digits])


def _compute_bulk_extent(chunk: PointCloud) -> float:
    return float(np.ptp(np.quantile(chunk.points, [0.05, 0.95], axis=0, method="nearest"), axis=0).max())


def _refine_quantization(
    original: Quantization, cloud: ChunkedCloud, bounds: Array, min_scale: Array
) -> tuple[Quantization, int | None]:
    """Divide the scale until rounding is small relative to the point spacing and no points merge.

    The offset moves, by a multiple of the scale, only where keeping it would merge over 0.1% of the points.
    Also return the number of merged points, if it is known.
    """
    levels = _list_levels(_center(original, bounds), bounds, min_scale)
    results = list(cloud.map_regions(partial(_find_level, levels)))
    level = max((level for level, _ in results), default=0)
    refined = Quantization(levels[level].scale, original.offset)
    if refined.find_overflowing_axes(bounds).any():
        finest = _list_levels(original, bounds, refined.scale)[-1]
        if (merged_count := _count_merged_points(finest, cloud)) <= cloud.size / 1000:
            return finest, merged_count
        offset = np.where(refined.find_overflowing_axes(bounds), levels[0].offset, original.offset)
        refined = Quantization(refined.scale, offset)
    is_counted = all(region_level == level for region_level, _ in results)
    return refined, sum(count for _, count in results) if is_counted else None


def _list_levels(original: Quantization, bounds: Array, min_scale: Array) -> list[Quantization]:
    """List ever finer versions of `original` that keep its grid points and hold `bounds`."""
    levels = [original]
    for divisor in DIVISORS[1:]:
        scale = original.scale / divisor
        mantissas = np.array([float(f"{value:.9e}".partition("e")[0]) for value in scale])
        decimal_mask = np.isin(mantissas, SCALE_MANTISSAS)
        scale = np.where(decimal_mask, [float(f"{value:.9e}") for value in scale], scale)
        allowed_mask = (decimal_mask | math.log10(divisor).is_integer()) & (scale >= min_scale)
        level = Quantization(np.where(allowed_mask, scale, levels[-1].scale), original.offset)
        if allowed_mask.any() and not level.find_overflowing_axes(bounds).any():
            levels.append(level)
    return levels


def _find_level(levels: list[Quantization], points: Array) -> tuple[int, int]:
    """Find the index of the first of `levels` that resolves `points`, and how many it still merges."""
    level = 0
    slab = _select_slab(points) if len(levels) > 1 else points[:0]
    min_cell_count = 0.9 * _count_unique_rows(slab)
    while level + 1 < len(levels):
        cells = Quantization(levels[level].scale * MIN_STEPS_PER_SPACING, levels[level].offset)
        if _count_unique_rows(cells.quantize(slab)) >= min_cell_count:
            break
        level += 1
    max_level = min(level + MAX_EXTRA_LEVELS, len(levels) - 1)
    if (cell_count := _count_unique_rows(levels[level].quantize(points))) == len(points):
        return level, 0
    unique_count = _count_unique_rows(points)
    while cell_count < unique_count and level < max_level:
        level += 1
        cell_count = _count_unique_rows(levels[level].quantize(points))
    return level, unique_count - cell_count


def _select_slab(points: Array) -> Array:
    """Select about SLAB_POINT_COUNT points around the median x. A random sample would be sparser."""
    if (step := len(points) // SLAB_POINT_COUNT) < 2:
        return points
    low, high = np.quantile(points[::step, 0], [0.5 - 0.5 / step, 0.5 + 0.5 / step], method="nearest")
    return points[(points[:, 0] >= low) & (points[:, 0] <= high)]


def _center(quantization: Quantization, bounds: Array) -> Quantization:
    """Move the offset to the center of `bounds`, by a multiple of the scale."""
    steps = quantization.quantize(bounds.mean(axis=0, keepdims=True))[0]
    return Quantization(quantization.scale, quantization.offset + steps * quantization.scale)


def _move_offset_if_needed(quantization: Quantization, bounds: Array) -> Quantization:
    overflow_mask = quantization.find_overflowing_axes(bounds)
    return Quantization(
        quantization.scale, np.where(overflow_mask, _center(quantization, bounds).offset, quantization.offset)
    )


def _is_lossless(quantization: Quantization, cloud: ChunkedCloud) -> bool:
    sample = cloud.extreme_points.select(slice(-99, None))  # usually fails, saving a pass over the cloud
    return _keeps_points(quantization, sample) and all(cloud.map_chunks(partial(_keeps_points, quantization)))


def _keeps_points(quantization: Quantization, chunk: PointCloud) -> bool:
    return bool(quantization.find_lossless_axes(chunk.points).all())


def _count_merged_points(quantization: Quantization, cloud: ChunkedCloud) -> int:
    return sum(count for _, count in cloud.map_regions(partial(_find_level, [quantization])))


def _count_unique_rows(points: Array) -> int:
    """Count the distinct rows of the (N, 3) float64 `points`, by sorting a 64-bit hash of each."""
    keys = np.zeros(len(points), np.uint64)
    for axis in points.T:
        keys ^= (axis + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)
    keys.sort()
    return len(keys) - int(np.count_nonzero(keys[1:] == keys[:-1]))
