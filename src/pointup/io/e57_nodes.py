"""E57's tree of nodes as Python values, through the low-level API of pye57."""

from typing import Any

import numpy as np
from pye57 import libe57

from pointup.errors import ReadError
from pointup.io.columns import Columns, validate_point_count

INTEGER_DTYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "i8")
BUFFER_ROW_COUNT = 250_000

Tree = dict[str, Any]  # structures are dicts, vectors are lists, and blobs are bytearrays


def read_tree(node: Any, file_size: int) -> Any:
    """Convert `node` and its descendants to Python values. A table of records becomes None."""
    if isinstance(node, libe57.StructureNode):
        return {name: read_tree(node[name], file_size) for name in _list_children(node)}
    if isinstance(node, libe57.VectorNode):
        return [read_tree(node[index], file_size) for index in range(len(node))]
    if isinstance(node, libe57.BlobNode):
        if node.byteCount() > file_size:
            raise ReadError(
                f"corrupt: it declares an image of {node.byteCount():,} of its {file_size:,} bytes"
            )
        node.read(data := bytearray(node.byteCount()), 0, len(data))
        return data
    if isinstance(node, libe57.CompressedVectorNode):
        return None
    return node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value()


def write_tree(image_file: Any, tree: Tree) -> None:
    """Add the entries of `tree` to the root of `image_file`. Values may be nodes already."""
    blobs = []

    def create_node(value: Any) -> Any:
        if isinstance(value, dict):
            return fill_structure(libe57.StructureNode(image_file), value)
        if isinstance(value, list):
            vector = libe57.VectorNode(image_file, True)
            for child in value:
                vector.append(create_node(child))
            return vector
        if isinstance(value, bytearray):
            blobs.append((blob := libe57.BlobNode(image_file, len(value)), value))
            return blob
        node_type = {str: libe57.StringNode, int: libe57.IntegerNode, float: libe57.FloatNode}.get(
            type(value)
        )
        return node_type(image_file, value) if node_type else value

    def fill_structure(structure: Any, children: Tree) -> Any:
        for name, child in children.items():
            if child is not None:
                structure.set(name, create_node(child))
        return structure

    fill_structure(image_file.root(), tree)
    for blob, data in blobs:  # writable only once they are attached to the root
        blob.write(data, 0, len(data))


def read_records(image_file: Any, node: Any, file_size: int, notes: list[str]) -> Columns:
    """Read the numeric fields of the table `node`."""
    prototype, dtypes = libe57.StructureNode(node.prototype()), {}
    for name in _list_children(prototype):
        if dtype := _get_dtype(prototype[name]):
            dtypes[name] = dtype
        else:
            notes.append(f"dropped the field {name}, which is not a number")
    declared_count, row_count = node.childCount(), 0
    if declared_count > 8 * file_size:
        raise ReadError(f"corrupt: its header declares {declared_count:,} points in {file_size:,} bytes")
    chunks = {name: [np.empty(0, dtype)] for name, dtype in dtypes.items()}
    if declared_count:
        arrays, buffers = _create_buffers(image_file, dtypes)
        reader = node.reader(buffers)
        try:
            while count := reader.read():
                row_count += count
                for name, array in arrays.items():
                    chunks[name].append(array[:count].astype(dtypes[name]))
        finally:
            reader.close()
    validate_point_count(declared_count, row_count)
    return {name: np.concatenate(arrays) for name, arrays in chunks.items()}


def create_records_node(image_file: Any, columns: Columns) -> Any:
    """Create an empty table with a field for each of `columns`."""
    prototype = libe57.StructureNode(image_file)
    for name, values in columns.items():
        if values.dtype.kind == "f":
            precision = libe57.E57_SINGLE if values.itemsize == 4 else libe57.E57_DOUBLE
            prototype.set(name, libe57.FloatNode(image_file, 0.0, precision))
        else:
            limits = np.iinfo(np.int64 if values.itemsize == 8 else values.dtype)
            prototype.set(name, libe57.IntegerNode(image_file, 0, int(limits.min), int(limits.max)))
    return libe57.CompressedVectorNode(image_file, prototype, libe57.VectorNode(image_file, True))


def write_records(image_file: Any, node: Any, columns: Columns) -> None:
    """Write `columns` to the table `node`, which must be attached to the root."""
    arrays, buffers = _create_buffers(image_file, {name: values.dtype for name, values in columns.items()})
    row_count = len(next(iter(columns.values())))
    writer = node.writer(buffers)
    try:
        for start in range(0, max(row_count, 1), BUFFER_ROW_COUNT):
            count = min(BUFFER_ROW_COUNT, row_count - start)
            for name, array in arrays.items():
                array[:count] = columns[name][start : start + count]
            writer.write(count)
    finally:
        writer.close()


def _list_children(structure: Any) -> list[str]:
    return [structure.get(index).elementName() for index in range(structure.childCount())]


def _get_dtype(node: Any) -> str | None:
    if isinstance(node, libe57.IntegerNode):
        low, high = node.minimum(), node.maximum()
        return next(
            dtype for dtype in INTEGER_DTYPES if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
        )
    if isinstance(node, libe57.FloatNode) and node.precision() == libe57.E57_SINGLE:
        return "f4"
    return "f8" if isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode) else None


def _create_buffers(image_file: Any, dtypes: dict[str, Any]) -> tuple[Columns, Any]:
    # pye57 takes only some of NumPy's type codes; these two serve every field.
    arrays = {
        name: np.empty(BUFFER_ROW_COUNT, "d" if np.dtype(dtype).kind == "f" else "q")
        for name, dtype in dtypes.items()
    }
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(image_file, name, array, BUFFER_ROW_COUNT, True, True))
    return arrays, buffers
