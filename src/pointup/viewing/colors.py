"""Per-point colors on one scale for all the clouds, and their legend."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.io.color import convert_to_rgb8

type Color = tuple[int, int, int]
# One of COLOR_MODES, or a function from (N, 3) points to their (N,) errors.
type ColorMode = str | Callable[[Array], Array]

COLOR_MODES = ("auto", "rgb", "height", "intensity", "class", "new", "uncertainty", "plain")
PLAIN_COLOR, MISSING_COLOR = (165, 190, 220), (185, 185, 185)
INPUT_COLOR, GENERATED_COLOR = (240, 130, 30), (110, 165, 235)
# Both colormaps are light enough for shading to be visible.
HEIGHT_COLORMAP = [(85, 95, 205), (60, 165, 215), (85, 205, 150), (215, 220, 85), (250, 150, 70)]
SCALAR_COLORMAP = [(110, 140, 215), (170, 205, 225), (250, 225, 130), (245, 140, 60), (205, 35, 45)]
# Indexed by ASPRS class: ground is brown, vegetation green, buildings red and water blue.
CLASS_PALETTE = [
    (150, 155, 175), (200, 200, 200), (195, 150, 100), (190, 225, 120), (115, 195, 90), (50, 150, 80),
    (230, 90, 75), (235, 110, 215), (245, 215, 80), (80, 150, 240), (150, 105, 205), (105, 105, 115),
    (110, 215, 210), (250, 175, 185), (250, 160, 50), (150, 150, 50), (50, 135, 150), (165, 70, 110),
    (195, 175, 245),
]  # fmt: skip
CLASS_NAMES = {  # LAS 1.4; 8 and 12 are as in earlier versions
    0: "never classified", 1: "unclassified", 2: "ground", 3: "low vegetation", 4: "medium vegetation",
    5: "high vegetation", 6: "building", 7: "low noise", 8: "key point", 9: "water", 10: "rail",
    11: "road surface", 12: "overlap", 13: "wire guard", 14: "wire conductor", 15: "transmission tower",
    16: "wire connector", 17: "bridge deck", 18: "high noise", 19: "overhead structure", 20: "ignored ground",
    21: "snow", 22: "temporal exclusion",
}  # fmt: skip
MAX_LEGEND_CLASSES = 10
MIN_MEDIAN_BRIGHTNESS = 110  # of 255, for a point's brightest channel


class Legend(NamedTuple):
    title: str
    labels: list[str]  # one per color, or the two limits of a colormap
    colors: list[Color]
    is_continuous: bool = False


def validate_color_mode(mode: ColorMode) -> None:
    if not callable(mode) and mode not in COLOR_MODES:
        raise InputError(f"color must be one of {', '.join(COLOR_MODES)}, got {mode!r}")


def compute_colors(clouds: list[PointCloud], mode: ColorMode, up: Array) -> tuple[list[Array], Legend | None]:
    """Return (N, 3) uint8 colors for each cloud, and their legend. `up` is the (3,) direction of height."""
    if callable(mode):
        return _color_by_scalar("error", [mode(cloud.points) for cloud in clouds], SCALAR_COLORMAP, lower=0.0)
    match mode:
        case "auto" if all(map(_has_rgb, clouds)):
            return _apply_gamma_correction([_get_rgb(cloud) for cloud in clouds]), None
        case "auto" | "height":
            return _color_by_scalar("height", [cloud.points @ up for cloud in clouds], HEIGHT_COLORMAP)
        case "intensity":
            return _color_by_scalar("intensity", _get_scalar_attribute(clouds, "intensity"), SCALAR_COLORMAP)
        case "uncertainty":
            return _color_by_scalar(mode, _get_scalar_attribute(clouds, mode), SCALAR_COLORMAP, lower=0.0)
        case "class":
            return _color_by_class(_get_scalar_attribute(clouds, "classification"))
        case "new":
            colors = [
                np.where(flags[:, None] > 0, GENERATED_COLOR, INPUT_COLOR).astype(np.uint8)
                for flags in _get_scalar_attribute(clouds, "synthetic")
            ]
            return colors, Legend("", ["measured", "new"], [INPUT_COLOR, GENERATED_COLOR])
        case "rgb":
            if not any(map(_has_rgb, clouds)):
                raise InputError("color='rgb' needs a cloud with colors, but none has any")
            return [_get_rgb(cloud) for cloud in clouds], None
    return [np.full((len(cloud), 3), PLAIN_COLOR, np.uint8) for cloud in clouds], None


def get_color_mode_name(clouds: list[PointCloud], mode: ColorMode) -> str:
    if callable(mode):
        return "error"
    return "height" if mode == "auto" and not all(map(_has_rgb, clouds)) else mode


def compute_other_colors(
    clouds: list[PointCloud], mode: ColorMode, up: Array
) -> dict[str, tuple[list[Array], Legend | None]]:
    """Apply `compute_colors` for each named mode that the clouds support and that differs from `mode`."""
    colorings = {}
    for other_mode in COLOR_MODES:
        if other_mode not in ("auto", get_color_mode_name(clouds, mode)):
            with suppress(InputError):  # no cloud has the attribute
                colorings[other_mode] = compute_colors(clouds, other_mode, up)
    return colorings


def apply_colormap(fractions: Array, colormap: list[Color]) -> Array:
    """Map (N,) `fractions` in [0, 1] to (N, 3) uint8 colors."""
    positions = np.linspace(0, 1, len(colormap))
    channels = [np.interp(fractions, positions, channel) for channel in np.transpose(colormap)]
    return np.stack([channel.astype(np.uint8) for channel in channels], axis=1)


def _has_rgb(cloud: PointCloud) -> bool:
    """Test for colors that are not all black, as unused LAS color fields are."""
    colors = cloud.attributes.get("color", np.empty(0))
    return colors.shape[1:] in ((3,), (4,)) and bool(colors[:, :3].any())


def _get_rgb(cloud: PointCloud) -> Array:
    if not _has_rgb(cloud):
        return np.full((len(cloud), 3), MISSING_COLOR, np.uint8)
    return convert_to_rgb8(cloud.attributes["color"])


def _apply_gamma_correction(color_sets: list[Array]) -> list[Array]:
    """Brighten all `color_sets` equally if the first is too dark for shading to be visible."""
    median_brightness = np.median(color_sets[0].max(axis=1)).clip(4, MIN_MEDIAN_BRIGHTNESS)
    gamma = np.log(MIN_MEDIAN_BRIGHTNESS / 255) / np.log(median_brightness / 255)
    lookup_table = np.rint(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8)
    return [lookup_table[colors] for colors in color_sets]


def _get_scalar_attribute(clouds: list[PointCloud], name: str) -> list[Array]:
    """Return (N,) floats for each cloud; all NaN for a cloud without the attribute `name`."""
    value_sets = [cloud.attributes.get(name, np.empty((0, 0))) for cloud in clouds]
    scalar_flags = [values.ndim == 1 and values.dtype.kind in "biuf" for values in value_sets]
    if not any(scalar_flags):
        raise InputError(f"no cloud has the attribute {name!r} to color by")
    return [
        values.astype(float) if is_scalar else np.full(len(cloud), np.nan)
        for cloud, values, is_scalar in zip(clouds, value_sets, scalar_flags, strict=True)
    ]


def _color_by_scalar(
    title: str, value_sets: list[Array], colormap: list[Color], lower: float | None = None
) -> tuple[list[Array], Legend]:
    # Percentiles keep a few extreme values from compressing the scale.
    finite_sets = (values[np.isfinite(values)] for values in value_sets)
    limits = [np.percentile(values, [1, 99]) for values in finite_sets if len(values)] or [np.zeros(2)]
    lower, upper = float(np.min(limits)) if lower is None else lower, float(np.max(limits))
    color_sets = []
    for values in value_sets:
        colors = apply_colormap((np.nan_to_num(values, nan=lower) - lower) / (upper - lower or 1), colormap)
        colors[np.isnan(values)] = MISSING_COLOR
        color_sets.append(colors)
    digits = 3 + int(np.log10(max(abs(lower), abs(upper)) / (upper - lower)) + 1) if upper > lower else 4
    labels = [f"{float(f'{limit:.{digits}g}'):.12g}" for limit in (lower, upper)]
    return color_sets, Legend(title, labels, colormap, is_continuous=True)


def _color_by_class(label_sets: list[Array]) -> tuple[list[Array], Legend]:
    palette = np.array([*CLASS_PALETTE, MISSING_COLOR], np.uint8)
    color_sets = [
        palette[np.nan_to_num(labels % len(CLASS_PALETTE), nan=-1).astype(int)] for labels in label_sets
    ]
    all_labels = np.concatenate(label_sets)
    classes, counts = np.unique(all_labels[np.isfinite(all_labels)], return_counts=True)
    legend_classes = np.sort(classes[np.argsort(-counts)[:MAX_LEGEND_CLASSES]])
    legend_colors = [CLASS_PALETTE[int(label % len(CLASS_PALETTE))] for label in legend_classes]
    names = [f"{label:.12g} {CLASS_NAMES.get(label, '')}".rstrip() for label in legend_classes]
    return color_sets, Legend("", names, legend_colors)
