"""Ranges of color and intensity, decided from the bulk of the values so that an outlier changes no other."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array

Range = tuple[float, float]

# The ranges that scanners and formats give intensity, in order of preference.
KNOWN_INTENSITY_RANGES = ((0, 1), (0, 65535), (-1, 1), (-128, 127), (-2048, 2047))


class ColorRange(NamedTuple):
    """How a file's colors convert to integers."""

    source_max: int  # full intensity as stored: 1, 255 or 65535; 0 if the values fit none of these
    integer_max: int  # full intensity after conversion: 255 or 65535
    has_nan: bool = False
    notes: tuple[str, ...] = ()  # the values that the conversion changes


def get_max_outlier_count(value_count: int) -> int:
    """Return how many of `value_count` values may disagree with the bulk: 1%, or 3 in a small sample."""
    return max(value_count // 100, min(3, value_count // 10))


def is_mostly_true(mask: Array) -> bool:
    """Return whether `mask` is true but for a few outliers."""
    return bool(mask.size - np.count_nonzero(mask) <= get_max_outlier_count(mask.size))


def is_rgb(values: Array) -> bool:
    """Return whether `values` is a numeric (N, 3) array."""
    return values.shape[1:] == (3,) and values.dtype.kind in "iuf"


def count_colors(colors: Array) -> Counter[str]:
    """Count the values of one chunk of (N, 3) `colors` that are evidence for or against each range."""
    if colors.dtype == np.uint8:
        return Counter()
    masks = {"nonzero": colors != 0, "negative": colors < 0}
    max_value = np.fmax.reduce(colors, axis=None, initial=0).item()
    masks |= {f">{limit}": colors > limit for limit in (1, 2, 255, 65535) if max_value > limit}
    if colors.dtype.kind == "f":
        nan_mask = np.isnan(colors)
        masks |= {
            "nan": nan_mask,
            "float": masks["nonzero"] & ~nan_mask,
            "fractional": colors > np.floor(colors),
        }
        fractions = colors.astype(np.float64).clip(0, 1)
        for level_count in (255, 65535):
            levels = fractions * level_count
            masks[f"between {level_count}"] = np.abs(levels - np.round(levels)) > 0.02
    return Counter({key: int(np.count_nonzero(mask)) for key, mask in masks.items()})


def detect_color_range(chunk_counts: Iterable[Counter[str]], row_count: int = 0) -> ColorRange:
    """Decide the range from the `count_colors` of each chunk. Zeros, which every range has, do not vote.

    With the `row_count` of all chunks together, 16-bit integers are recognized from the first few.
    """
    counts = Counter[str]()
    for chunk_count in chunk_counts:
        counts += chunk_count
        is_in_range = not (counts["float"] or counts["negative"] or counts[">65535"])
        if row_count and is_in_range and counts[">255"] > get_max_outlier_count(3 * row_count):
            break
    max_outlier_count = get_max_outlier_count(counts["nonzero"])
    if counts["negative"] + counts[">65535"] > max_outlier_count:
        return ColorRange(0, 0)
    rounded_count = counts["fractional"]
    if counts[">255"] > max_outlier_count:
        source_max = integer_max = 65535
    elif counts[">2"] <= max_outlier_count and 2 * counts[">1"] < counts["float"]:  # highlights may exceed 1
        source_max, integer_max = 1, 255 if counts["between 255"] <= max_outlier_count else 65535
        rounded_count = counts[f"between {integer_max}"]
    else:
        source_max = integer_max = 255
    notes = []
    if clipped_count := counts["negative"] + counts[f">{source_max}"]:
        notes.append(f"{clipped_count:,} color values outside 0 to {source_max} are clipped")
    if rounded_count:
        notes.append(f"{rounded_count:,} color values are rounded to {integer_max.bit_length()} bits")
    if counts["nan"]:
        notes.append(f"{counts['nan']:,} missing color values are set to 0")
    return ColorRange(source_max, integer_max, counts["nan"] > 0, tuple(notes))


def quantize_colors(colors: Array, color_range: ColorRange) -> Array:
    """Convert (N, 3) `colors` to uint8 or uint16. Values in no known range are returned as they are."""
    source_max, integer_max, *_ = color_range
    dtype = np.uint8 if integer_max == 255 else np.uint16
    if not source_max or colors.dtype == dtype:
        return colors
    if colors.dtype.kind == "f":
        colors = np.nan_to_num(colors.astype(np.float64)).clip(0, source_max)
        return np.round(colors * (integer_max // source_max)).astype(dtype)
    return colors.clip(0, source_max).astype(dtype)


def rescale_colors(colors: Array, max_value: int, notes: list[str]) -> Array:
    """Rescale (N, 3) uint8 or uint16 `colors` so that full intensity is `max_value`: 1, 255 or 65535."""
    if max_value == 1:
        return np.asarray(colors / np.iinfo(colors.dtype).max, np.float32)
    if colors.dtype == np.uint8:
        return colors if max_value == 255 else colors * np.uint16(257)
    if max_value == 65535:
        return colors
    high_bytes, low_bytes = np.divmod(colors, 256)
    if ((low_bytes != 0) & (low_bytes != high_bytes)).any():  # writers widen 8 bits by either 256 or 257
        notes.append("16-bit colors are written with 8 bits")
    return np.asarray(high_bytes, np.uint8)


def convert_to_rgb8(values: Array) -> Array:
    """Convert (N, 3) or (N, 4) colors of any range to (N, 3) uint8, for display."""
    colors = values[:, :3]
    color_range = detect_color_range([count_colors(colors)])
    if not color_range.source_max:
        return rescale_values(colors, detect_intensity_range([count_intensities(colors)]), (0, 255)).astype(
            "u1"
        )
    return rescale_colors(quantize_colors(colors, color_range), 255, [])


def count_intensities(values: Array) -> tuple[Array, Array]:
    """Count the finite `values` of one chunk, then those outside each known range; also find their bounds."""
    values = values[np.isfinite(values)].astype(np.float64)
    outlier_counts = [
        np.count_nonzero((values < low) | (values > high)) for low, high in KNOWN_INTENSITY_RANGES
    ]
    return np.array([len(values), *outlier_counts]), values[
        [values.argmin(), values.argmax()] if len(values) else []
    ]


def detect_intensity_range(chunk_counts: Iterable[tuple[Array, Array]]) -> Range:
    """Choose the first known range that holds the bulk of the values, or else their bounds."""
    counts, bounds = zip(count_intensities(np.empty(0)), *chunk_counts, strict=True)
    value_count, *outlier_counts = np.sum(counts, axis=0)
    for known_range, outlier_count in zip(KNOWN_INTENSITY_RANGES, outlier_counts, strict=True):
        if outlier_count <= get_max_outlier_count(value_count):
            return known_range
    all_bounds = np.concatenate([[0], *bounds])
    return float(all_bounds.min()), float(all_bounds.max())


def convert_intensities(values: Array, output_range: Range, notes: list[str]) -> Array:
    """Convert (N,) intensities to integers in `output_range`. If the bulk already are, they stay."""
    low, high = input_range = output_range
    if not is_mostly_true((values >= low) & (values <= high) & (values == np.round(values))):
        input_range = detect_intensity_range([count_intensities(values)])
    integers = rescale_values(values, input_range, output_range)
    if not np.array_equal(integers, values):
        source = " to ".join(f"{limit:g}" for limit in input_range)
        notes.append(f"intensity is mapped from {source} to the integers from {low} to {high}")
    return integers


def rescale_values(values: Array, input_range: Range, output_range: Range) -> Array:
    """Map `values` linearly from `input_range` to the integers of `output_range`. NaN gives its minimum."""
    low, high = input_range
    fractions = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) / (high - low)
    return np.round(output_range[0] + fractions * (output_range[1] - output_range[0])).astype(np.int32)
