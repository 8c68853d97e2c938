"""The options of an upsampling call, and the limits on its input and output."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import MAX_POINTS, PointCloud
from pointup.errors import InputError
from pointup.models.registry import ModelSpec
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.resources import get_memory_limit
from pointup.upsampling.method import SamplingTarget

DEFAULT_RATIO = 4
MAX_RATIO = 1000
MIN_POINT_COUNT = NEIGHBOR_COUNT + 1
METHOD_NAMES = ("auto", "surface", "sweep")


@dataclass(frozen=True)
class UpsampleConfig:
    """Validated options. `Upsampler.__call__` documents each of them."""

    ratio: float | None = None
    count: int | None = None
    spacing: float | None = None
    resample: bool = False
    normals: bool = False
    sensor: ArrayLike | None = None
    seed: int = 0
    classes: Sequence[int] | None = None
    bounds: Sequence[float] | None = None
    method: str = "auto"
    beams: int | None = None
    uncertainty: bool = False

    def __post_init__(self) -> None:
        given = [name for name in ("ratio", "count", "spacing") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"expected at most one of ratio, count and spacing, got {' and '.join(given)}")
        try:
            self._validate_ranges()
        except TypeError as error:
            raise InputError(
                f"ratio, spacing and sensor must be numbers, and count and seed integers, got {self}"
            ) from error
        if self.method not in METHOD_NAMES:
            raise InputError(f"method must be one of {', '.join(METHOD_NAMES)}, got {self.method!r}")
        if self.classes is not None:
            object.__setattr__(self, "classes", _parse_classes(self.classes))
        if self.bounds is not None:
            object.__setattr__(self, "bounds", parse_bounds(self.bounds))
        if self.beams is not None:
            self._validate_beams()

    def _validate_ranges(self) -> None:
        if self.ratio is not None and not 1 < self.ratio <= MAX_RATIO:
            raise InputError(f"ratio must be above 1 and at most {MAX_RATIO:,}, got {self.ratio:g}")
        if self.count is not None and not 0 < operator.index(self.count) <= MAX_POINTS:
            raise InputError(f"count must be from 1 to {MAX_POINTS:,}, got {self.count:,}")
        if self.spacing is not None and not 1e-30 < self.spacing < 1e30:
            raise InputError(f"spacing must be a positive length, got {self.spacing:g}")
        if operator.index(self.seed) < 0:
            raise InputError(f"seed must be 0 or more, got {self.seed}")
        if self.sensor is not None and (np.shape(self.sensor) != (3,) or not np.isfinite(self.sensor).all()):
            raise InputError(f"sensor must be three finite numbers, got {self.sensor}")

    def _validate_beams(self) -> None:
        if not isinstance(self.beams, int | np.integer) or self.beams < 2:
            raise InputError(f"beams must be an integer of at least 2, got {self.beams!r}")
        conflicts = [
            name
            for name in ("ratio", "count", "spacing", "resample", "classes", "bounds")
            if getattr(self, name)
        ]
        conflicts += ['method="surface"'] * (self.method == "surface")
        if conflicts:
            raise InputError(f"beams determines the whole output, and cannot be combined with {conflicts[0]}")


def _parse_classes(classes: Sequence[int]) -> tuple[int, ...]:
    with suppress(TypeError, ValueError):
        if values := sorted({operator.index(value) for value in classes}):
            return tuple(values)
    raise InputError(f"classes must be a sequence of one or more integers, got {classes!r}")


def parse_bounds(bounds: Sequence[float]) -> tuple[float, ...]:
    """Validate (xmin, ymin, xmax, ymax), and convert it to a tuple of floats."""
    with suppress(TypeError, ValueError):
        min_x, min_y, max_x, max_y = values = tuple(np.asarray(bounds, float).tolist())
        if min_x < max_x and min_y < max_y:
            return values
    raise InputError(
        f"bounds must be (xmin, ymin, xmax, ymax), with xmin < xmax and ymin < ymax, got {bounds!r}"
    )


def validate_model(config: UpsampleConfig, model: ModelSpec) -> None:
    """Reject the options that a published network does not support."""
    if model.is_patch_based and (config.uncertainty or config.beams or config.method == "sweep"):
        option = "uncertainty" if config.uncertainty else "beams" if config.beams else 'method="sweep"'
        raise InputError(f"{option} requires a surface model such as default, got {model.architecture}")


def resolve_target(
    config: UpsampleConfig,
    input_count: int,
    max_output_count: int = MAX_POINTS,
    selected_count: int | None = None,
) -> SamplingTarget:
    """Convert `config` to the count or spacing to generate from `input_count` valid points.

    The ratio applies to the `selected_count` points within `config.classes` and `config.bounds`.
    """
    validate_input_count(input_count, "valid")
    selected_count = input_count if selected_count is None else selected_count
    if not selected_count:
        raise InputError(f"none of the {input_count:,} points is within {_describe_selection(config)}")
    generated_count = None
    if config.spacing is None:
        if config.count is not None and config.count <= input_count:
            raise InputError(
                f"count must be above the input's {input_count:,} valid points, got {config.count:,}"
            )
        unselected_count = input_count - selected_count
        output_count = int(
            config.count or round((config.ratio or DEFAULT_RATIO) * selected_count) + unselected_count
        )
        validate_output_count(output_count, input_count, max_output_count)
        generated_count = output_count - (unselected_count if config.resample else input_count)
    return SamplingTarget(generated_count, config.spacing, config.resample, config.seed)


def validate_input_count(count: int, adjective: str) -> None:
    """Reject an input with too few points of the kind that `adjective` names, such as "distinct"."""
    if count < MIN_POINT_COUNT:
        raise InputError(f"upsampling requires at least {MIN_POINT_COUNT} {adjective} points, got {count}")


def validate_generating_count(count: int, config: UpsampleConfig) -> None:
    """Reject an input in which `count`, the number of points that can generate others, is 0."""
    if not count:
        selection = _describe_selection(config)
        raise InputError(
            f"upsampling requires at least {MIN_POINT_COUNT} distinct points in one group of classes, besides"
            f" noise and withheld points{f', and within {selection}' if selection else ''}; no group has them"
        )


def _describe_selection(config: UpsampleConfig) -> str:
    names = [name for name in ("classes", "bounds") if getattr(config, name) is not None]
    return " and ".join(f"{name}={getattr(config, name)}" for name in names)


def validate_output_count(output_count: float, input_count: int, max_output_count: int = MAX_POINTS) -> None:
    """Reject an output that exceeds MAX_RATIO or `max_output_count`."""
    if output_count > min(MAX_RATIO * input_count, max_output_count):
        raise InputError(
            f"the options produce {output_count:,.0f} points from {input_count:,};"
            f" the limits are a ratio of {MAX_RATIO:,} and {max_output_count:,} points"
        )


def validate_nonempty_output(output_count: int, config: UpsampleConfig) -> None:
    """Reject an empty output, which results from a spacing that is larger than the cloud."""
    if not output_count:
        raise InputError(
            f"spacing={config.spacing:g} with resample=True produces 0 points; use a smaller spacing"
        )


def validate_memory(output_count: float, schema: PointCloud, extra_bytes: float = 0) -> None:
    """Reject `output_count` points with the attributes of `schema` if they and `extra_bytes` exceed RAM."""
    arrays = (schema.points, *schema.attributes.values())
    bytes_per_point = sum(values.itemsize * math.prod(values.shape[1:]) for values in arrays)
    required_bytes = 2 * output_count * bytes_per_point + extra_bytes  # the blocks, and their concatenation
    if required_bytes > 1e9 and required_bytes > (total_bytes := get_memory_limit()):
        raise InputError(
            f"{output_count:,.0f} points require {required_bytes / 1e9:.0f} GB of memory;"
            f" this machine has {total_bytes / 1e9:.0f} GB"
        )
