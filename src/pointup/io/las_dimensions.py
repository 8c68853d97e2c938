"""The mapping between a cloud's columns and the standard and extra dimensions of LAS points."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import laspy
import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.chunks import ChunkedCloud
from pointup.io.color import Range, count_intensities, detect_intensity_range, rescale_values
from pointup.io.columns import Columns, WriteReport
from pointup.io.fields import (
    INTENSITY_RANGES,
    STANDARD_FIELDS,
    XYZ,
    get_standard_offset,
    make_unique_name,
    match_fields,
    resolve_names,
)
from pointup.io.precision import is_lossless_cast

OVERFLOW_PREFIX = "pointup_"  # of the extra dimension for values that a standard one cannot hold
RESERVED_NAMES = (*"xyzXYZ", *laspy.point.dims.OLD_LASPY_NAMES)  # laspy takes these for standard dimensions
MAX_NAME_SIZE = 32  # bytes
SCAN_ANGLE_STEP = 0.006  # degrees, from point format 6 on

Getter = Callable[[Columns], Array]


def record_to_columns(record: Any, header: Any) -> Columns:
    """Convert a laspy point `record` to columns. An extra dimension's no-data value becomes NaN."""
    columns = {axis: np.asarray(record[axis]) for axis in XYZ}
    for name in list(record.point_format.dimension_names)[3:]:
        standard = name.removeprefix(OVERFLOW_PREFIX)
        columns[standard if standard in columns else name] = np.asarray(record[name])
    for name, descriptor in _find_no_data_descriptors(header).items():
        no_data_mask = record.array[name] == descriptor.no_data
        columns[name] = np.where(
            no_data_mask, np.nan, columns[name].astype(np.result_type(columns[name], "f4"))
        )
    return columns


@dataclass(frozen=True)
class DimensionMap:
    """The source of each dimension's values among a cloud's columns."""

    getters: dict[str, Getter]  # by dimension; the others are zero
    no_data_values: dict[str, float]  # by column

    def fill_record(self, record: Any, columns: Columns) -> None:
        """Set the dimensions of the laspy point `record`, other than its coordinates."""
        columns = _restore_no_data(columns, self.no_data_values)
        for name in {"return_number", "number_of_returns"} - set(self.getters):
            record[name] = np.ones(len(record), np.uint8)
        for name, get_values in self.getters.items():
            values = get_values(columns)
            if name in record.array.dtype.names or values.any():  # bit fields are slow to set, and start at 0
                record[name] = values


def map_dimensions(columns: Columns, cloud: ChunkedCloud, header: Any, report: WriteReport) -> DimensionMap:
    """Assign `columns`, those of the extreme points of `cloud`, adding extra dimensions to `header`."""
    dimensions = {dimension.name: dimension for dimension in header.point_format.dimensions[3:]}
    no_data_values = _compute_no_data_values(header)
    columns = _restore_no_data(dict(list(columns.items())[3:]), no_data_values)
    getters: dict[str, Getter] = {}
    for name, dimension in dimensions.items():
        elements = [f"{name}[{index}]" for index in range(dimension.num_elements)]
        if all(element in columns for element in elements):
            getters[name] = partial(_stack_elements, elements)
            columns = {other: values for other, values in columns.items() if other not in elements}

    standard_names = {name: standard for standard, name in match_fields(columns).items()}
    existing_names = resolve_names([*XYZ, *dimensions])
    reserved_names = {*dimensions, *RESERVED_NAMES, *(OVERFLOW_PREFIX + name for name in (*XYZ, *dimensions))}
    extra_dimensions = []
    for name in columns:
        standard = standard_names.get(name, "")
        target = existing_names.get(name, standard)
        getter: Getter = itemgetter(name)
        if target in dimensions and target not in getters and (target == name or target not in columns):
            if name not in existing_names:
                report.add_renamed(name, target)
                getter = partial(_get_standard_values, name)
            if OVERFLOW_PREFIX + target not in dimensions and _is_storable(
                getter(columns), dimensions[target]
            ):
                getters[target] = partial(_get_bits, getter) if dimensions[target].dtype is None else getter
                continue
            if target == "intensity" and name in cloud.extreme_points.attributes:
                intensity_range = detect_intensity_range(cloud.map_chunks(partial(_count_intensities, name)))
                getters[target] = partial(_get_intensity, name, intensity_range)
            target = _create_dimension_name(OVERFLOW_PREFIX + target, getters)
            if target not in dimensions:
                report.notes.append(
                    f"{name} does not fit its LAS field; its values are in the extra one {target}"
                )
        else:
            requested_name = (standard and STANDARD_FIELDS[standard].las) or name
            target = _create_dimension_name(requested_name, {*reserved_names, *getters})
            report.add_renamed(requested_name, target)
        getters[target] = getter
        if target not in dimensions:
            extra_dimensions.append(laspy.ExtraBytesParams(target, getter(columns).dtype))
        if standard == "scan_angle_rank" and "scan_angle" in dimensions and "scan_angle" not in columns:
            getters["scan_angle"] = partial(_get_scan_angle, name)
    _add_extra_dimensions(header, extra_dimensions)
    return DimensionMap(getters, no_data_values)


def _create_dimension_name(name: str, used_names: Collection[str]) -> str:
    """Make `name` unique, and truncate and number it if it exceeds MAX_NAME_SIZE."""
    name = make_unique_name(name, used_names)
    if len(name.encode()) <= MAX_NAME_SIZE:
        return name
    stem = name.encode()[: MAX_NAME_SIZE - 5].decode(errors="ignore")
    return next(f"{stem}_{index}" for index in range(10_000) if f"{stem}_{index}" not in used_names)


def _is_storable(values: Array, dimension: Any) -> bool:
    if dimension.is_scaled:
        return True
    if dimension.kind == laspy.DimensionKind.BitField:
        return is_lossless_cast(values, np.uint8) and values.max(initial=0) <= dimension.max
    return values.dtype == dimension.dtype or is_lossless_cast(values, dimension.dtype)


def _stack_elements(names: list[str], columns: Columns) -> Array:
    return np.stack([columns[name] for name in names], axis=1)


def _get_standard_values(name: str, columns: Columns) -> Array:
    offset = get_standard_offset(name)
    return columns[name] + np.int16(offset) if offset else columns[name]


def _get_bits(getter: Getter, columns: Columns) -> Array:
    return getter(columns).astype(np.uint8)


def _count_intensities(name: str, chunk: PointCloud) -> tuple[Array, Array]:
    return count_intensities(chunk.attributes[name])


def _get_intensity(name: str, intensity_range: Range, columns: Columns) -> Array:
    """Rescale to 16 bits, for programs that show only the standard dimension."""
    return rescale_values(columns[name], intensity_range, INTENSITY_RANGES["las"]).astype(np.uint16)


def _get_scan_angle(name: str, columns: Columns) -> Array:
    return rescale_values(columns[name], (-180, 180), (-180 / SCAN_ANGLE_STEP, 180 / SCAN_ANGLE_STEP)).astype(
        np.int16
    )


def _list_descriptors(header: Any) -> list[Any]:
    """List the descriptors of the extra dimensions, except those of untyped bytes."""
    return [
        entry
        for vlr in header.vlrs.get("ExtraBytesVlr")
        for entry in vlr.extra_bytes_structs
        if entry.data_type
    ]


def _find_no_data_descriptors(header: Any) -> dict[str, Any]:
    """Find the extra dimensions that have a no-data value and that a float holds exactly."""
    names = set(header.point_format.extra_dimension_names)
    return {
        descriptor.format_name(): descriptor
        for descriptor in _list_descriptors(header)
        if descriptor.no_data is not None and descriptor.format_name() in names
        if descriptor.no_data.dtype not in (np.int64, np.uint64) or descriptor.scale is not None
    }


def _compute_no_data_values(header: Any) -> dict[str, float]:
    """Compute the scaled no-data value of each column that has one."""
    column_names = {name: key for key, name in resolve_names(header.point_format.dimension_names).items()}
    no_data_values: dict[str, float] = {}
    for name, descriptor in _find_no_data_descriptors(header).items():
        values = descriptor.no_data * np.array(descriptor.scale or 1.0) + np.array(descriptor.offset or 0.0)
        keys = (
            [column_names[name]] if len(values) == 1 else [f"{name}[{index}]" for index in range(len(values))]
        )
        no_data_values |= dict(zip(keys, values.tolist(), strict=True))
    return no_data_values


def _restore_no_data(columns: Columns, no_data_values: dict[str, float]) -> Columns:
    return columns | {
        name: np.where(np.isnan(columns[name]), value, columns[name])
        for name, value in no_data_values.items()
        if name in columns
    }


def _add_extra_dimensions(header: Any, extra_dimensions: list[Any]) -> None:
    if extra_dimensions:
        previous = {descriptor.name: descriptor for descriptor in _list_descriptors(header)}
        header.add_extra_dims(extra_dimensions)  # rebuilds every descriptor, without its no-data value
        descriptors = header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
        descriptors[:] = [previous.get(descriptor.name, descriptor) for descriptor in descriptors]
    for descriptor in _list_descriptors(header):  # the input's minimum and maximum may no longer hold
        descriptor.options &= ~(descriptor.MIN_BIT_MASK | descriptor.MAX_BIT_MASK)
