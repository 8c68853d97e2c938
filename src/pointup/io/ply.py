"""PLY: read in ASCII and both byte orders, written in little-endian binary."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import ReadError
from pointup.io.chunks import ChunkedCloud, ChunkReader
from pointup.io.color import ColorRange
from pointup.io.columns import (
    MESH_NOTE,
    Columns,
    Layout,
    WriteReport,
    cloud_to_columns,
    columns_to_cloud,
    get_layout,
    list_metadata,
    pack_records,
    reject_gaussian_splat,
    unpack_records,
    validate_point_count,
)
from pointup.io.fields import XYZ, make_unique_name
from pointup.io.precision import cast_losslessly, is_float32_sufficient
from pointup.io.text.rows import iter_header_tokens, parse_typed_columns, read_nonblank_lines

NUMPY_TYPES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "float": "float32",
    "double": "float64",
}
PLY_TYPES = {numpy_type: ply_type for ply_type, numpy_type in NUMPY_TYPES.items()}
PLY_TYPES["uint16"] = "uint16"  # Open3D skips a property declared as "ushort"
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


@dataclass(frozen=True)
class Property:
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # None unless the property is a list


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def scalar_dtype(self) -> np.dtype:
        return np.dtype([(prop.name, prop.dtype) for prop in self.properties if prop.length_dtype is None])

    @property
    def list_names(self) -> list[str]:
        return [prop.name for prop in self.properties if prop.length_dtype is not None]


@dataclass
class Header:
    is_ascii: bool
    elements: list[Element]
    comments: list[str]
    size: int  # bytes

    def split_elements(self) -> tuple[list[Element], Element, bool]:
        """Return the elements before the vertices, the vertices, and whether no data follows them."""
        index = [element.name for element in self.elements].index("vertex")
        is_last = not any(element.count for element in self.elements[index + 1 :])
        return self.elements[:index], self.elements[index], is_last


@list_metadata.register
def _list_metadata(header: Header) -> list[str]:
    return ["the PLY comments"] if header.comments else []


def read(path: Path) -> PointCloud:
    if reader := open_reader(path):
        return reader.read_all()
    with path.open("rb") as file:
        header = _read_header(file)
        preceding, vertex, is_last = header.split_elements()
        columns, capacity = (_read_ascii if header.is_ascii else _read_with_lists)(file, preceding, vertex)
    validate_point_count(vertex.count, capacity, exact=is_last)
    return _build_cloud(header, columns, None)


def open_reader(path: Path) -> ChunkReader | None:
    with path.open("rb") as file:
        header = _read_header(file)
    preceding, vertex, is_last = header.split_elements()
    if header.is_ascii or any(element.list_names for element in (*preceding, vertex)):
        return None  # rows differ in length
    dtype = vertex.scalar_dtype
    offset = header.size + sum(element.count * element.scalar_dtype.itemsize for element in preceding)
    validate_point_count(vertex.count, (path.stat().st_size - offset) // dtype.itemsize, exact=is_last)
    read_columns = partial(_read_rows, path.absolute(), offset, dtype)
    return ChunkReader(
        vertex.count, unpack_records(np.empty(0, dtype)), read_columns, partial(_build_cloud, header)
    )


def write(path: Path, cloud: ChunkedCloud, report: WriteReport) -> None:
    extremes = cloud.extreme_points
    layout = get_layout(path, extremes)
    flatten_cloud = partial(
        cloud_to_columns,
        layout=layout,
        attribute_names=sorted(extremes.attributes, key=lambda name: (name != "normal", name != "color")),
        color_range=cloud.detect_color_range(),
    )
    axes = [layout.column_names[axis] for axis in XYZ] if layout else XYZ
    float32_names = axes if is_float32_sufficient(extremes) else ()
    dtypes = {}
    for name, column in flatten_cloud(extremes, report).items():
        if name in float32_names:
            dtypes[name] = "float32"
        elif column.dtype.name in PLY_TYPES:
            dtypes[name] = column.dtype.name
        elif (cast := cast_losslessly(column, ("i4", "u4", "f8"))) is not None:
            dtypes[name] = cast.dtype.name  # PLY has no 64-bit integers
        else:
            report.dropped.append(name)
    lines = ["ply", "format binary_little_endian 1.0"]
    if layout and layout.details:
        lines += [f"comment {comment}" for comment in layout.details.comments]
        report.stored.add("header")
    lines.append(f"element vertex {cloud.size}")
    lines += [f"property {PLY_TYPES[dtype]} {name}" for name, dtype in dtypes.items()]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "end_header\n"]).encode(errors="surrogateescape"))
        for records, notes in cloud.map_chunks(partial(_encode_chunk, flatten_cloud, dtypes)):
            file.write(records.view(np.uint8).data)
            report.notes += notes


def _encode_chunk(
    flatten_cloud: Callable[[PointCloud, WriteReport], Columns], dtypes: dict[str, str], chunk: PointCloud
) -> tuple[Array, list[str]]:
    """Return the records of `chunk`, and the notes on its conversion."""
    columns = flatten_cloud(chunk, report := WriteReport())
    columns = {name: columns[name].astype(dtype, copy=False) for name, dtype in dtypes.items()}
    return pack_records(columns), report.notes


def _build_cloud(header: Header, columns: Columns, color_range: ColorRange | None) -> PointCloud:
    notes = [f"dropped the list property {name}" for name in header.split_elements()[1].list_names]
    for element in header.elements:
        if element.count and element.name != "vertex":
            is_mesh = element.name in ("face", "tristrips")
            notes.append(MESH_NOTE if is_mesh else f"dropped the element {element.name}")
    return columns_to_cloud(columns, notes, color_range, layout=Layout(".ply", details=header))


def _read_header(file: BinaryIO) -> Header:
    if b"ply" not in file.read(8).lower():
        raise ReadError("is not a PLY file: it does not start with 'ply'")
    file.seek(0)
    encoding, elements, comments = "ascii", list[Element](), list[str]()

    def parse_type(name: str) -> np.dtype:
        if name not in (*NUMPY_TYPES, *PLY_TYPES, "int64", "uint64"):
            raise ReadError(f"its header has the unknown type {name!r}")
        return np.dtype(BYTE_ORDERS[encoding] + np.dtype(NUMPY_TYPES.get(name, name)).str[1:])

    for keyword, *tokens in iter_header_tokens(file):
        match [keyword.lower(), *tokens]:
            case ["end_header"]:
                break
            case ["comment", *words]:
                comments.append(" ".join(words))
            case ["format", name, *_] if name.lower() in BYTE_ORDERS:
                encoding = name.lower()
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name.lower(), int(count)))
            case ["property", "list", length_type, value_type, name] if elements:
                elements[-1].properties.append(
                    Property(name, parse_type(value_type), parse_type(length_type))
                )
            case ["property", value_type, *words] if elements and words:
                name = make_unique_name("_".join(words), [prop.name for prop in elements[-1].properties])
                elements[-1].properties.append(Property(name, parse_type(value_type), None))
            case ["format" | "element" | "property", *_]:
                line = " ".join([keyword, *tokens])
                raise ReadError(f"truncated or corrupt at the header line {line[:80]!r}")
    vertex = next((element for element in elements if element.name == "vertex"), None)
    if vertex is None:
        raise ReadError("has no vertex element")
    reject_gaussian_splat([prop.name for prop in vertex.properties])
    return Header(encoding == "ascii", elements, comments, file.tell())


def _read_ascii(file: BinaryIO, preceding: list[Element], vertex: Element) -> tuple[Columns, int]:
    """Return the vertex columns, and the number of vertices that the rest of the file could hold."""
    lines = read_nonblank_lines(file)[sum(element.count for element in preceding) :]
    capacity = len(lines)
    validate_point_count(vertex.count, capacity)
    del lines[vertex.count :]
    if vertex.list_names:
        lines = [_remove_lists(line, vertex) for line in lines]
    return parse_typed_columns(lines, vertex.scalar_dtype), capacity


def _remove_lists(line: str, element: Element) -> str:
    tokens, scalars, index = line.split(), [], 0
    for prop in element.properties:
        if prop.length_dtype is None:
            scalars.append(tokens[index])
        index += 1 if prop.length_dtype is None else 1 + int(tokens[index])
    return " ".join(scalars)


def _read_rows(path: Path, offset: int, dtype: np.dtype, start: int, stop: int) -> Columns:
    with path.open("rb") as file:
        file.seek(offset + start * dtype.itemsize)
        return unpack_records(np.frombuffer(file.read((stop - start) * dtype.itemsize), dtype, stop - start))


def _read_with_lists(file: BinaryIO, preceding: list[Element], vertex: Element) -> tuple[Columns, int]:
    data = memoryview(file.read())
    for element in preceding:
        _, data = _split_element(data, element)
    scalars, remainder = _split_element(data, vertex)
    row_size = vertex.scalar_dtype.itemsize
    validate_point_count(vertex.count, len(scalars) // row_size)
    columns = unpack_records(np.frombuffer(scalars, vertex.scalar_dtype))
    return columns, vertex.count + len(remainder) // row_size


def _split_element(data: memoryview, element: Element) -> tuple[memoryview, memoryview]:
    """Split `data` into the scalar properties of the element's rows and the bytes that follow the element."""
    if not element.list_names:
        size = element.count * element.scalar_dtype.itemsize
        return data[:size], data[size:]
    # The offset of a row depends on the list lengths in all earlier rows.
    steps = [
        (prop.dtype.itemsize, None if prop.length_dtype is None else _create_length_struct(prop.length_dtype))
        for prop in element.properties
    ]
    if element.count > len(data):
        validate_point_count(element.count, len(data) // len(steps))
    scalars, offset = bytearray(), 0
    for _ in range(element.count):
        for size, length_struct in steps:
            if length_struct is None:
                scalars += data[offset : offset + size]
                offset += size
            elif offset + length_struct.size <= len(data):
                offset += length_struct.size + size * length_struct.unpack_from(data, offset)[0]
    return memoryview(scalars), data[offset:]


def _create_length_struct(dtype: np.dtype) -> struct.Struct:
    byte_order = ">" if dtype.str[0] == ">" else "<"
    return struct.Struct(byte_order + {1: "B", 2: "H", 4: "I", 8: "Q"}[dtype.itemsize])
