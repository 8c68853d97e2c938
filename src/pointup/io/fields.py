"""The standard fields: their names in each format, their ranges and their invalid markers."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from pointup.cloud import Array

XYZ = ("x", "y", "z")
RGB = ("red", "green", "blue")
NORMAL = ("nx", "ny", "nz")
VECTOR_ATTRIBUTES = {"color": RGB, "normal": NORMAL}
# Readers rename these columns to their standard names. Other standard fields are mapped only by writers.
RENAMED_FIELDS = (*XYZ, *RGB, *NORMAL, "intensity", "classification", "synthetic")

NO_DATA_MAGNITUDE = 1e30  # some programs write the largest float for a missing coordinate
INTENSITY_RANGES = {"ptx": (0, 1), "las": (0, 65535), "pts": (-2048, 2047)}


@dataclass(frozen=True)
class Field:
    aliases: str = ""  # other normalized names, in order of preference
    las: str | None = None  # its name in each format, where that is not the standard name
    pcd: str | None = None
    e57: str | None = None  # None where E57 has no such field
    e57_offset: int = 0  # the E57 value minus the standard one
    is_continuous: bool = False  # other fields may be labels or times, which interpolation would corrupt
    invalid_flag: str | None = None  # the field that is nonzero where this one has no meaning
    is_measurement_only: bool = False  # zero for a generated point


def _list_axis_aliases(axis: str, others: str) -> str:
    index = "xyz".index(axis)
    return (
        f"coord{axis} {axis}coord {axis}coordinate pos{axis} position{axis} point{axis} {axis}m"
        f" points{index} pointsmxyz{index} {others}"  # ParaView and VeloView
    )


# The standard names are laspy's wherever LAS has the field.
STANDARD_FIELDS = {
    "x": Field(_list_axis_aliases("x", "easting east longitude lon lng long"), e57="cartesianX"),
    "y": Field(_list_axis_aliases("y", "northing north latitude lat"), e57="cartesianY"),
    "z": Field(_list_axis_aliases("z", "elevation elev height altitude alt"), e57="cartesianZ"),
    "red": Field("r diffusered colorred rf", e57="colorRed"),
    "green": Field("g diffusegreen colorgreen gf", e57="colorGreen"),
    "blue": Field("b diffuseblue colorblue bf", e57="colorBlue"),
    "nx": Field("normalx normals0", las="NormalX", pcd="normal_x", e57="nor:normalX"),
    "ny": Field("normaly normals1", las="NormalY", pcd="normal_y", e57="nor:normalY"),
    "nz": Field("normalz normals2", las="NormalZ", pcd="normal_z", e57="nor:normalZ"),
    "color": Field(is_continuous=True, invalid_flag="is_color_invalid"),
    "intensity": Field(e57="intensity", is_continuous=True, invalid_flag="is_intensity_invalid"),
    "nir": Field("infrared nearinfrared", is_continuous=True),
    "classification": Field(),
    "return_number": Field("returnindex", e57="returnIndex", e57_offset=-1),
    "number_of_returns": Field("returncount numreturns", e57="returnCount"),
    "gps_time": Field("timestamp", e57="timeStamp", invalid_flag="is_time_stamp_invalid"),
    "is_color_invalid": Field(e57="isColorInvalid"),
    "is_intensity_invalid": Field(e57="isIntensityInvalid"),
    "is_time_stamp_invalid": Field(e57="isTimeStampInvalid"),
    "synthetic": Field("syntheticflag"),
    "key_point": Field("keypointflag", is_measurement_only=True),
    "withheld": Field("withheldflag"),
    "overlap": Field("overlapflag"),
    "scanner_channel": Field("scanchannel"),
    "scan_direction_flag": Field("scandirection"),
    "edge_of_flight_line": Field("flightlineedge"),
    "scan_angle_rank": Field(),
    "user_data": Field(),
    "point_source_id": Field("laspointsourceid"),
    "wavepacket_index": Field(is_measurement_only=True),
    "wavepacket_offset": Field(is_measurement_only=True),
    "wavepacket_size": Field(is_measurement_only=True),
}


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Remove the case, punctuation and unit of `name`: "Normal X" becomes "normalx", "Z [m]" becomes "z"."""
    return re.sub(r"[(\[]\D*[)\]]|[\W_]", "", name.lower())


def match_fields(names: Iterable[str], standard_names: Iterable[str] = STANDARD_FIELDS) -> dict[str, str]:
    """Map each of `standard_names` to the best match among the column `names`, if there is one."""
    if not (names := list(names)):
        return {}
    # A trailing underscore is what `make_unique_name` adds to tell a column from a standard one.
    by_alias = {normalize_name(name): name for name in reversed(names) if not name.endswith("_")}
    candidates = {}  # one for each alias, or None
    for standard in standard_names:
        aliases = [standard.replace("_", ""), *STANDARD_FIELDS[standard].aliases.split()]
        aliases += [f"scalar{alias}" for alias in aliases]  # CloudCompare's prefix
        candidates[standard] = [standard if standard in names else None, *map(by_alias.get, aliases)]
    matched = {standard: next(filter(None, matches), "") for standard, matches in candidates.items()}
    for attribute, components in VECTOR_ATTRIBUTES.items():
        # The three components must follow one convention, or an unrelated column could join them.
        triples = zip(*(candidates.get(component, ()) for component in components), strict=True)
        triple = next(filter(all, triples), None) if attribute not in names else None
        matched |= zip(components, map(str, triple or ("", "", "")), strict=True)
    return {standard: name for standard, name in matched.items() if name}


def resolve_names(names: Iterable[str]) -> dict[str, str]:
    """Map the name that each column has in a cloud to its name in the file, in the order of `names`."""
    names = list(names)
    matched = match_fields(names, RENAMED_FIELDS)
    keys = {name: standard for standard, name in matched.items()}
    keys |= {name: make_unique_name(name, names) for name in names if name in matched and name not in keys}
    return {keys.get(name, name): name for name in names}


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Append underscores to `name` until it is not among `used_names`."""
    while name in used_names:
        name += "_"
    return name


def get_standard_offset(name: str) -> int:
    """Return what to add to the column `name` to get standard values: E57 counts returns from 0."""
    field = _find_field(name)
    return -field.e57_offset if normalize_name(name).endswith(normalize_name(field.e57 or "")) else 0


def is_continuous(name: str, values: Array) -> bool:
    """Return whether the (N,) or (N, C) `values` of the attribute `name` may be interpolated."""
    shapes = ((3,), (4,)) if name == "color" else ((), (1,))
    return _find_field(name).is_continuous and values.dtype.kind in "iuf" and values.shape[1:] in shapes


def is_measurement_only(name: str) -> bool:
    """Return whether generated points have zero for the attribute `name`, and inherit nothing."""
    return _find_field(name).is_measurement_only


def find_valid_mask(attributes: Mapping[str, Array], name: str) -> Array:
    """Find the (N,) mask of the rows where the attribute `name` is finite and not flagged as invalid."""
    values = attributes[name]
    valid_mask = np.ones(len(values), bool)
    if values.dtype.kind == "f":
        valid_mask = (np.abs(values) < np.float32(NO_DATA_MAGNITUDE)).all(axis=tuple(range(1, values.ndim)))
    if flag := _find_field(name).invalid_flag:
        for flag_name in match_fields(attributes, [flag]).values():
            valid_mask &= attributes[flag_name].reshape(len(values)) == 0
    return valid_mask


@cache
def _find_field(name: str) -> Field:
    return next((STANDARD_FIELDS[standard] for standard in match_fields([name])), Field())
