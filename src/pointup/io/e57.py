"""E57: any number of posed scans are read as one cloud, which is written as one scan."""

import hashlib
import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pye57 import libe57
from pye57.utils import convert_spherical_to_cartesian
from scipy.spatial.transform import Rotation

from pointup.cloud import Array, PointCloud
from pointup.crs import parse_crs
from pointup.errors import InputError, ReadError
from pointup.io.color import (
    Range,
    count_colors,
    count_intensities,
    detect_color_range,
    detect_intensity_range,
    is_mostly_true,
    quantize_colors,
)
from pointup.io.columns import Columns, WriteReport, cloud_to_columns, list_metadata
from pointup.io.e57_nodes import Tree, create_records_node, read_records, read_tree, write_records, write_tree
from pointup.io.fields import (
    NORMAL,
    RENAMED_FIELDS,
    RGB,
    STANDARD_FIELDS,
    XYZ,
    get_standard_offset,
    make_unique_name,
    match_fields,
)
from pointup.io.precision import cast_losslessly, is_lossless_cast
from pointup.io.scans import Scan, merge_scans

E57_NAMES = {name: field.e57 for name, field in STANDARD_FIELDS.items() if field.e57}
SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
FLOAT_FIELDS = (*XYZ, *RGB, *NORMAL, "intensity", "gps_time")  # the other standard fields must be integers
PREFIX = "pointup:"  # E57 allows other fields only in a namespace
COLUMN_NAMES_KEY = f"{PREFIX}columnNames"  # JSON: field name -> column name, where they differ
NAMESPACES = {
    "": libe57.E57_V1_0_URI,
    "nor": "http://www.libe57.org/E57_NOR_surface_normals.txt",
    "pointup": "urn:pointup:attributes",
}
# Entries of a scan that describe its points, and do not hold for the output. Generated points have no cell
# in the scanner's grid, so rowIndex and columnIndex are written in the namespace too.
DERIVED_KEYS = (
    *("points", "pointGroupingSchemes", "indexBounds", "cartesianBounds", "sphericalBounds", "colorLimits"),
    COLUMN_NAMES_KEY,
)
GEOMETRY_KEYS = ("guid", "pose", "intensityLimits")


@dataclass(frozen=True)
class Header:
    namespaces: dict[str, str]
    root: Tree  # includes the images
    scans: list[Tree]
    intensity_range: Range | None


@list_metadata.register
def _list_metadata(header: Header) -> list[str]:
    image_count = len(header.root.get("images2D", ()))
    return _list_scan_metadata(header) + ([f"the E57 images ({image_count})"] if image_count else [])


def read(path: Path) -> PointCloud:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(24)
    if not start.startswith(b"ASTM-E57"):
        raise ReadError("is not an E57 file: it does not start with 'ASTM-E57'")
    if size < (declared_size := int.from_bytes(start[16:], "little")):
        raise ReadError(f"truncated: it has {size:,} of {declared_size:,} bytes")
    image_file, notes = libe57.ImageFile(str(path), "r"), list[str]()
    try:
        root = read_tree(image_file.root(), size)
        trees, nodes = root.pop("data3D"), image_file.root()["data3D"]
        scans = [
            _build_scan(read_records(image_file, nodes[index]["points"], size, notes), tree, notes)
            for index, tree in enumerate(trees)
        ]
        namespaces = {
            image_file.extensionsPrefix(index): image_file.extensionsUri(index)
            for index in range(image_file.extensionsCount())
        }
    finally:
        image_file.close()
    header = Header(namespaces, root, trees, _unify_intensities(scans, trees, notes))
    return merge_scans(scans, notes, crs=_parse_crs(root.get("coordinateMetadata", "")), header=header)


def write(path: Path, cloud: PointCloud, report: WriteReport) -> None:
    header = cloud.header if isinstance(cloud.header, Header) else Header({}, {}, [], None)
    scan = (
        {key: value for key, value in header.scans[0].items() if key not in DERIVED_KEYS}
        if len(header.scans) == 1
        else {}
    )
    images = header.root.get("images2D", [])
    if len(header.scans) > 1:
        report.dropped += _list_scan_metadata(header)
        images = [image | {"associatedData3DGuid": None} for image in images]
    report.stored |= {"crs", "sensor", "header"}

    colors = cloud.attributes.get("color")
    max_color_value = 65535 if colors is not None and colors.dtype == np.uint16 else 255
    columns = cloud_to_columns(cloud, report, max_color_value=max_color_value, illegal_pattern=r"\0")
    pose = scan.pop("pose", {})
    if cloud.sensor is not None:
        scan["pose"] = {
            "rotation": pose.get("rotation") or {"w": 1.0, "x": 0.0, "y": 0.0, "z": 0.0},
            "translation": dict(zip(XYZ, map(float, cloud.sensor), strict=True)),
        }
        inverse_rotation = _parse_pose(pose)[:, :3].T
        columns |= zip(XYZ, (cloud.points - cloud.sensor).T, strict=True)
        columns = Scan(columns, np.column_stack([inverse_rotation, np.zeros(3)])).apply_pose()
    scan |= _compute_limits(columns, header.intensity_range)
    fields, column_names = _name_fields(columns, report)

    digest = hashlib.sha256(np.ascontiguousarray(cloud.points).data).hexdigest()  # reproducible GUIDs
    image_file = libe57.ImageFile(str(path), "w")
    try:
        for prefix, uri in (
            NAMESPACES | {k: v for k, v in header.namespaces.items() if v not in NAMESPACES.values()}
        ).items():
            image_file.extensionsAdd(prefix, uri)
        points = create_records_node(image_file, fields)
        scan = {"guid": f"{{{uuid.UUID(digest[32:])}}}", **scan, "points": points}
        scan[COLUMN_NAMES_KEY] = json.dumps(column_names) if column_names else None
        root = header.root | {
            "formatName": "ASTM E57 3D Imaging Data File",
            "guid": f"{{{uuid.UUID(digest[:32])}}}",
            "versionMajor": libe57.E57_FORMAT_MAJOR,
            "versionMinor": libe57.E57_FORMAT_MINOR,
            "coordinateMetadata": cloud.crs or "",
            "data3D": [scan],
            "images2D": images,
        }
        write_tree(image_file, root)
        write_records(image_file, points, fields)
    except BaseException:
        image_file.cancel()
        raise
    image_file.close()


def _build_scan(fields: Columns, tree: Tree, notes: list[str]) -> Scan:
    pose = _parse_pose(tree["pose"]) if "pose" in tree else None
    cartesian_state, spherical_state = (
        fields.pop(f"{kind}InvalidState", 0) for kind in ("cartesian", "spherical")
    )
    spherical = [fields.pop(name) for name in SPHERICAL if name in fields]
    if all(E57_NAMES[axis] in fields for axis in XYZ):
        points = np.stack([fields.pop(E57_NAMES[axis]) for axis in XYZ], axis=1, dtype=np.float64)
        state = cartesian_state
    elif len(spherical) == 3:
        points = convert_spherical_to_cartesian(np.stack(spherical, axis=1, dtype=np.float64))
        state, pose = spherical_state, np.eye(3, 4) if pose is None else pose
    else:
        raise ReadError("has a scan with neither Cartesian nor spherical coordinates")
    points[np.broadcast_to(state, len(points)) != 0] = np.nan

    columns = dict(zip(XYZ, points.T, strict=True))
    column_names = {E57_NAMES[name]: name for name in RENAMED_FIELDS if name in E57_NAMES}
    column_names |= json.loads(tree.get(COLUMN_NAMES_KEY, "{}"))
    for field_name, values in fields.items():
        name = column_names.get(field_name) or _decode_name(field_name)
        if not field_name.startswith(PREFIX) and (
            offset := get_standard_offset(field_name) - get_standard_offset(name)
        ):
            values = values + offset
        columns[make_unique_name(name, columns)] = values
    if set(RGB) <= set(columns):  # scans may differ in range, so each is converted before they are merged
        colors = np.stack([columns[name] for name in RGB], axis=1)
        max_value = tree.get("colorLimits", {}).get("colorRedMaximum", 0)
        colors = colors if max_value in (0, 255, 65535) else colors / max_value
        color_range = detect_color_range([count_colors(colors)])
        columns |= zip(RGB, quantize_colors(colors, color_range).T, strict=True)
        notes += color_range.notes
    return Scan(columns, pose)


def _unify_intensities(scans: list[Scan], trees: list[Tree], notes: list[str]) -> Range | None:
    """Rescale the intensities of all `scans` to the widest of their declared ranges, and return that."""
    declared = []
    for scan, tree in zip(scans, trees, strict=True):
        limits = tree.get("intensityLimits", {})
        low, high = limits.get("intensityMinimum", 0), limits.get("intensityMaximum", 0)
        if low < high and len(scan.columns.get("intensity", ())):
            declared.append((scan.columns, (low, high)))
    if not declared:
        return None
    ranges = [limits for _, limits in declared]
    # Some exporters declare the bounds of each scan's values, which says nothing about the scale.
    if all(
        np.allclose(limits, (columns["intensity"].min(), columns["intensity"].max()))
        for columns, limits in declared
    ):
        return min(low for low, _ in ranges), max(high for _, high in ranges)
    new_low, new_high = max(ranges, key=lambda limits: limits[1] - limits[0])
    for columns, (low, high) in declared:
        if (low, high) != (new_low, new_high):
            fractions = (columns["intensity"].astype(np.float64) - low) / (high - low)
            columns["intensity"] = new_low + fractions * (new_high - new_low)
            notes.append(f"intensities from {low:g} to {high:g} are rescaled to {new_low:g} to {new_high:g}")
    return new_low, new_high


def _name_fields(columns: Columns, report: WriteReport) -> tuple[Columns, dict[str, str]]:
    """Return `columns` as E57 fields, and the column name of each field whose own name does not give it."""
    standard_names = {name: standard for standard, name in match_fields(columns, E57_NAMES).items()}
    fields: Columns = {}
    column_names = {}
    for name, values in columns.items():
        if values.dtype == np.uint64 and not is_lossless_cast(values, np.int64):
            report.dropped.append(name)
            continue
        standard = standard_names.get(name, "")
        if standard and standard not in FLOAT_FIELDS:
            offset = get_standard_offset(name) + STANDARD_FIELDS[standard].e57_offset
            integers = cast_losslessly(values.astype(np.float64) + offset, ["u1"])
            standard, values = ("", values) if integers is None else (standard, integers)
        xml_name = re.sub(r"(?a)[^\w.-]|^(?=[\d.-])", "_", re.sub(r"\[(\d+)\]$", r"..\1", name))
        field_name = E57_NAMES.get(standard) or make_unique_name(PREFIX + xml_name, fields)
        fields[field_name] = values
        if name != _decode_name(field_name) and not (name == standard and name in RENAMED_FIELDS):
            column_names[field_name] = name
    return fields, column_names


def _decode_name(field_name: str) -> str:
    """Return the default column name of a field. Brackets are not legal in XML, so a[0] is stored as a..0."""
    return re.sub(r"\.\.(\d+)$", r"[\1]", field_name.removeprefix(PREFIX))


def _compute_limits(columns: Columns, intensity_range: Range | None) -> Tree:
    """Compute the bounds of the points and the scales of intensity and color, which programs look for."""

    def describe_range(name: str, values: Any) -> Tree:
        values = np.asarray(values)[np.isfinite(values)]
        bounds = (values.min().item(), values.max().item()) if len(values) else (0.0, 0.0)
        return dict(zip((f"{name}Minimum", f"{name}Maximum"), bounds, strict=True))

    tree: Tree = {"cartesianBounds": {}}
    for axis in XYZ:
        tree["cartesianBounds"] |= describe_range(axis, columns[axis])
    if "intensity" in columns:
        values = columns["intensity"]
        if intensity_range is None:
            intensity_range = detect_intensity_range([count_intensities(values)])
            if intensity_range == (0, 65535) and is_mostly_true(values <= 255):
                intensity_range = (0, 255)
        tree["intensityLimits"] = describe_range("intensity", intensity_range)
    if set(RGB) <= set(columns) and columns["red"].dtype.kind == "u":
        tree["colorLimits"] = {}
        for name in RGB:
            tree["colorLimits"] |= describe_range(
                E57_NAMES[name], (0, 255 if columns["red"].itemsize == 1 else 65535)
            )
    return tree


def _list_scan_metadata(header: Header) -> list[str]:
    keys = dict.fromkeys(
        key for scan in header.scans for key in scan if key not in DERIVED_KEYS + GEOMETRY_KEYS
    )
    if any("pose" in scan for scan in header.scans) and len(header.scans) > 1:
        keys["pose"] = None
    return [f"the scans' metadata ({' '.join(keys)})"] if keys else []


def _parse_pose(pose: Tree) -> Array:
    """Convert a `pose` structure to (3, 4) [rotation | translation]."""
    quaternion = [pose.get("rotation", {}).get(key, 0.0) for key in "xyzw"]
    rotation = Rotation.from_quat(quaternion).as_matrix() if any(quaternion) else np.eye(3)
    return np.column_stack([rotation, [pose.get("translation", {}).get(axis, 0.0) for axis in XYZ]])


def _parse_crs(text: str) -> str | None:
    """Parse coordinateMetadata: WKT by the standard, often an EPSG code or a placeholder in practice."""
    if re.fullmatch(r"EPSG:[\d+]+|\+proj=.*", text.strip(), re.IGNORECASE):
        with suppress(InputError):
            return parse_crs(text.strip())
    return text if "[" in text else None
