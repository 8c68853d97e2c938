"""LAZ point data: the offset of the chunk table, independently compressed chunks, and then the table."""

import io
import math
import struct
from typing import Any, BinaryIO

import lazrs
import numpy as np

from pointup.cloud import Array
from pointup.errors import ReadError

ChunkTable = list[tuple[int, int]]  # the points and bytes of each chunk

STANDARD_CHUNK_SIZE = 50_000  # points
CHUNK_SIZE_OFFSET = 12  # bytes into the LASzip record
FIRST_LAYERED_FORMAT = 6  # from this point format on, a chunk stores its point count
DECODER_MARGIN = 16  # bytes; the arithmetic coder flushes fewer after its last point


def read_capacity(file: BinaryIO, header: Any, size: int) -> int:
    """Return an upper bound on the points in a file of `size` bytes. Raise if the header counts too few."""

    def read_integer(offset: int, length: int) -> int:
        file.seek(min(max(offset, 0), size))
        return int.from_bytes(file.read(length), "little", signed=True)

    start, point_size = header.offset_to_point_data, header.point_format.size
    if header.point_count == 0 and (header.start_of_first_evlr or size) - start < 64 + point_size:
        return 0
    table_offset = read_integer(start, 8)
    if table_offset == -1:  # written to a stream
        table_offset = read_integer(size - 8, 8)
    # lazrs aborts the process if a corrupt chunk table asks for too much memory.
    record, table = header.vlrs.get("LasZipVlr")[0].record_data, ChunkTable()
    if start < table_offset < size - 8 and 0 < read_integer(table_offset + 4, 4) <= table_offset - start:
        file.seek(start)
        table = lazrs.read_chunk_table(file, lazrs.LazVlr(record))
    if not table or sum(byte_count for _, byte_count in table) > table_offset - start:
        raise ReadError("truncated or corrupt: the chunk table after its compressed points is incomplete")

    capacity = sum(point_count for point_count, _ in table)
    last_index = max(
        index for index, (_, byte_count) in enumerate(table) if byte_count >= point_size or not index
    )
    declared_count = header.point_count - sum(point_count for point_count, _ in table[:last_index])
    if declared_count < table[last_index][0]:  # the table has only the maximum for the last chunk
        file.seek(start + 8 + sum(byte_count for _, byte_count in table[:last_index]))
        if _has_more_points(file.read(table[last_index][1]), declared_count, header.point_format, record):
            raise ReadError(f"corrupt: its header declares {header.point_count:,} points, and it holds more")
    return capacity


def create_record(point_format: Any, batch_size: int) -> bytes:
    """Create the LASzip record for points that are compressed in batches of `batch_size`."""
    record = bytearray(
        lazrs.LazVlr.new_for_compression(point_format.id, point_format.num_extra_bytes).record_data()
    )
    struct.pack_into("<I", record, CHUNK_SIZE_OFFSET, math.gcd(batch_size, STANDARD_CHUNK_SIZE))
    return bytes(record)


def compress_batch(points: Array, record: bytes) -> tuple[bytes, ChunkTable]:
    """Compress the (N,) point records `points` into chunks that can be appended to those of other batches."""
    vlr = lazrs.LazVlr(record)
    data = bytes(lazrs.compress_points(vlr, points.view(np.uint8), True))
    table = lazrs.read_chunk_table(io.BytesIO(data), vlr)
    return data[8 : 8 + sum(byte_count for _, byte_count in table)], table


def write_chunk_table(file: BinaryIO, start: int, table: ChunkTable, record: bytes) -> None:
    """Append `table` to `file`, and store its offset in the 8 bytes reserved at `start`."""
    table_offset = file.tell()
    lazrs.write_chunk_table(file, table, lazrs.LazVlr(record))
    file.seek(start)
    file.write(table_offset.to_bytes(8, "little"))
    file.seek(0, io.SEEK_END)


def _has_more_points(chunk: bytes, point_count: int, point_format: Any, record: bytes) -> bool:
    """Return whether the compressed `chunk` holds more than `point_count` points."""
    if point_count <= 0:
        return len(chunk) >= point_format.size
    if point_format.id >= FIRST_LAYERED_FORMAT:
        return int.from_bytes(chunk[point_format.size :][:4], "little") > point_count
    if point_count > 20 * STANDARD_CHUNK_SIZE:  # too costly to decompress twice
        return False
    # If those points decompress without the end of the chunk, the end holds others.
    chunk, output = chunk[:-DECODER_MARGIN], bytearray(point_count * point_format.size)
    try:
        lazrs.decompress_points_with_chunk_table(chunk, record, output, [(point_count, len(chunk))])
    except lazrs.LazrsError:
        return False
    return True
