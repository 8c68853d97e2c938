"""LAS and LAZ, through laspy. COPC is read as ordinary LAZ."""

import struct
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import laspy
import lazrs
import numpy as np
from laspy.header import GpsTimeType, Version
from laspy.vlrs.known import LasZipVlr

from pointup.cloud import Array, PointCloud
from pointup.errors import ReadError
from pointup.io import chunks, laz
from pointup.io.chunks import ChunkedCloud, ChunkReader
from pointup.io.color import ColorRange
from pointup.io.columns import (
    Columns,
    WriteReport,
    cloud_to_columns,
    columns_to_cloud,
    has_data_left,
    list_metadata,
    validate_point_count,
)
from pointup.io.fields import NORMAL, STANDARD_FIELDS, match_fields
from pointup.io.las_crs import read_crs, set_crs
from pointup.io.las_dimensions import DimensionMap, map_dimensions, record_to_columns
from pointup.io.las_quantization import Quantization, choose_quantization
from pointup.io.precision import select_input_points

MAX_UNUSED_CAPACITY = 1_000_000  # points; the parallel decompressor allocates for a file's full capacity
# Waveform data, the spatial index and the compression parameters describe one particular file.
FILE_SPECIFIC_RECORDS = (("LASF_Spec", 65535), ("LAStools", 30), ("laszip encoded", 22204))
INTERPRETED_USER_IDS = ("LASF_Projection", "LASF_Spec", "liblas")  # the CRS and the extra dimensions
WAVEFORM_POINTERS = ("wavepacket_index", "wavepacket_offset", "wavepacket_size")
SECONDS_PER_WEEK = 604_800
CREATION_DATE_OFFSET = 90  # bytes


class EncodedChunk(NamedTuple):
    data: bytes
    chunk_table: laz.ChunkTable
    header: Any  # has the chunk's bounds and counts
    is_rounded: bool  # whether quantization moved an input point


@list_metadata.register
def _list_metadata(header: laspy.LasHeader) -> list[str]:
    vlrs = [vlr for vlr in (*header.vlrs, *(header.evlrs or ())) if vlr.user_id not in INTERPRETED_USER_IDS]
    has_time = "gps_time" in header.point_format.dimension_names
    is_present = {
        "the GPS time type": has_time and header.global_encoding.gps_time_type == GpsTimeType.STANDARD,
        "the waveforms": header.global_encoding.waveform_data_packets_internal,
        f"the LAS header's records ({len(vlrs)})": vlrs,
    }
    return [item for item in is_present if is_present[item]]


def read(path: Path) -> PointCloud:
    return open_reader(path).read_all()


def open_reader(path: Path) -> ChunkReader:
    size = path.stat().st_size
    with path.open("rb") as file:
        _validate_record_bounds(file, size)
        try:
            header = laspy.open(file, closefd=False).header
        except UnicodeDecodeError as error:
            raise ReadError(f"its header has text that is not UTF-8: {error.object[:40]!r}") from None
        capacity = (laz.read_capacity if header.are_points_compressed else _read_capacity)(file, header, size)
    validate_point_count(header.point_count, capacity)
    for vlrs in (header.vlrs, header.evlrs or []):
        vlrs[:] = [
            vlr
            for vlr in vlrs
            if vlr.user_id != "copc" and (vlr.user_id, vlr.record_id) not in FILE_SPECIFIC_RECORDS
        ]
    crs, notes = read_crs(header), []
    if header.vlrs.get("GeoKeyDirectoryVlr") and (crs is None or "LOCAL_CS" in crs):
        notes.append("its GeoTIFF keys name no known CRS; only LAS and LAZ output keeps them")
    is_parallel = capacity <= header.point_count + MAX_UNUSED_CAPACITY
    return ChunkReader(
        header.point_count,
        record_to_columns(laspy.ScaleAwarePointRecord.zeros(0, header=header), header),
        partial(_read_rows, path.absolute(), is_parallel),
        partial(_build_cloud, notes, crs, header),
    )


def write(path: Path, cloud: ChunkedCloud, report: WriteReport) -> None:
    extremes = cloud.extreme_points
    is_from_las = isinstance(extremes.header, laspy.LasHeader)
    header: Any = deepcopy(extremes.header) if is_from_las else _create_header(extremes)
    report.stored |= {"crs", "header"} if is_from_las else {"crs"}
    if header.version.minor == 0:  # laspy writes 1.1 and later
        header.version = Version(1, 1)
    set_crs(header, extremes.crs, report.notes)

    original = Quantization(header.scales, header.offsets) if is_from_las else None
    quantization = choose_quantization(cloud, original, report.notes)
    header.scales, header.offsets = quantization.scale, quantization.offset
    # The standard requires 16-bit colors, but a file that had 8-bit ones keeps them.
    colors = extremes.attributes.get("color")
    flatten_cloud = partial(
        cloud_to_columns,
        max_color_value=255 if is_from_las and colors is not None and colors.dtype == np.uint8 else 65535,
        color_range=cloud.detect_color_range(),
        reserved_names=[str(STANDARD_FIELDS[name].las) for name in NORMAL if "normal" in extremes.attributes],
        illegal_pattern=r"[^\S ]|[\0:\ud800-\udfff]",
    )
    dimensions = map_dimensions(flatten_cloud(extremes, report), cloud, header, report)
    if header.global_encoding.waveform_data_packets_internal:
        header.global_encoding.waveform_data_packets_internal = False
        header.start_of_waveform_data_packet_record = 0
        for name in WAVEFORM_POINTERS:  # a descriptor index of 0 means that a point has no waveform
            dimensions.getters.pop(name, None)
        report.dropped.append("the waveforms")
    elif header.global_encoding.waveform_data_packets_external:
        report.notes.append("the points refer to waveforms in the input's .wdp file, which is not copied")

    header.partial_reset()
    header.are_points_compressed = path.suffix.lower() == ".laz"
    laz_record = (
        laz.create_record(header.point_format, chunks.CHUNK_ROW_COUNT)
        if header.are_points_compressed
        else b""
    )
    encode_chunk = partial(
        _encode_chunk, flatten_cloud, dimensions, header.point_format, quantization, laz_record
    )
    with path.open("wb") as file:
        is_rounded = _write_file(file, header, cloud.map_chunks(encode_chunk), laz_record)
    if is_rounded:
        report.notes.append(f"coordinates are rounded to the LAS scale, {quantization.format_scale()}")


def _write_file(
    file: BinaryIO, header: Any, encoded_chunks: Iterable[EncodedChunk], laz_record: bytes
) -> bool:
    """Write the header, points and EVLRs. Return whether quantization moved an input point."""
    has_date = header.creation_date is not None
    if laz_record:
        header.vlrs.append(LasZipVlr(laz_record))
    header.write_to(file, encoding_errors="replace")
    if laz_record:
        file.write(bytes(8))
    chunk_table, is_rounded = [], False
    for chunk in encoded_chunks:
        file.write(chunk.data)
        chunk_table += chunk.chunk_table
        is_rounded |= chunk.is_rounded
        header.point_count += chunk.header.point_count
        header.number_of_points_by_return += chunk.header.number_of_points_by_return
        header.mins = np.minimum(header.mins, chunk.header.mins)
        header.maxs = np.maximum(header.maxs, chunk.header.maxs)
        header.min_gps_time = min(header.min_gps_time, chunk.header.min_gps_time)
        header.max_gps_time = max(header.max_gps_time, chunk.header.max_gps_time)
    if laz_record:
        laz.write_chunk_table(file, header.offset_to_point_data, chunk_table, laz_record)
    if header.evlrs:
        header.start_of_first_evlr, header.number_of_evlrs = file.tell(), len(header.evlrs)
        header.evlrs.write_to(file, as_extended=True)
    if not header.point_count:
        header.mins = header.maxs = np.zeros(3)
    file.seek(0)
    header.write_to(file, ensure_same_size=True, encoding_errors="replace")
    if not has_date:  # laspy writes today's date, and the output must be reproducible
        file.seek(CREATION_DATE_OFFSET)
        file.write(bytes(4))
    return is_rounded


def _encode_chunk(
    flatten_cloud: Callable[[PointCloud, WriteReport], Columns],
    dimensions: DimensionMap,
    point_format: Any,
    quantization: Quantization,
    laz_record: bytes,
    chunk: PointCloud,
) -> EncodedChunk:
    record = laspy.ScaleAwarePointRecord.zeros(
        len(chunk), point_format=point_format, scales=quantization.scale, offsets=quantization.offset
    )
    record["X"], record["Y"], record["Z"] = quantization.quantize(chunk.points).astype(np.int32).T
    dimensions.fill_record(record, flatten_cloud(chunk, WriteReport()))
    header = laspy.LasHeader()
    header.scales, header.offsets = quantization.scale, quantization.offset
    header.partial_reset()
    header.grow(record)
    data, chunk_table = (
        laz.compress_batch(record.array, laz_record) if laz_record else (record.array.tobytes(), [])
    )
    is_rounded = not quantization.find_lossless_axes(select_input_points(chunk)).all()
    return EncodedChunk(data, chunk_table, header, is_rounded)


def _build_cloud(
    notes: list[str], crs: str | None, header: Any, columns: Columns, color_range: ColorRange | None
) -> PointCloud:
    return columns_to_cloud(columns, notes, color_range, crs=crs, header=header)


def _read_rows(path: Path, is_parallel: bool, start: int, stop: int) -> Columns:
    backend = None if is_parallel else laspy.LazBackend.Lazrs
    with laspy.open(path, laz_backend=backend, read_evlrs=False) as reader:
        try:
            if start:
                reader.seek(start)
            record = reader.read_points(stop - start)
        except lazrs.LazrsError as error:
            raise ReadError(f"truncated or corrupt: its points do not decompress ({error})") from None
    validate_point_count(stop, start + len(record))  # the file may have changed since it was opened
    return record_to_columns(record, reader.header)


def _validate_record_bounds(file: BinaryIO, size: int) -> None:
    """Check that the VLRs and EVLRs lie within `size` bytes: laspy reads past the end without an error."""
    header = file.read(375)
    if not header.startswith(b"LASF"):
        raise ReadError("is not a LAS or LAZ file: it does not start with 'LASF'")
    header = header.ljust(375, b"\0")
    point_data_offset, vlr_count = struct.unpack_from("<II", header, 96)
    if not 227 <= point_data_offset <= size or vlr_count * 54 > point_data_offset:
        raise ReadError("truncated or corrupt: it ends inside its header")
    offset, evlr_count = struct.unpack_from("<QI", header, 235) if header[25] >= 4 else (0, 0)
    for _ in range(evlr_count):
        file.seek(min(offset + 20, size))
        offset += 60 + int.from_bytes(file.read(8), "little")
        if offset > size:
            raise ReadError("truncated: it ends inside the records (EVLRs) that follow its points")
    file.seek(0)


def _read_capacity(file: BinaryIO, header: Any, size: int) -> int:
    """Return the number of uncompressed records that fit in the file. Raise if the header counts too few."""
    start, point_size = header.offset_to_point_data, header.point_format.size
    sections = (
        header.start_of_first_evlr if header.number_of_evlrs else 0,
        header.start_of_waveform_data_packet_record,
    )
    end = min(offset for offset in (*sections, size) if offset >= start)
    capacity = int((end - start) // point_size)
    # A writer that was killed leaves a count that is too low.
    is_too_low = has_data_left(file, min(start + header.point_count * point_size, end), end, point_size)
    validate_point_count(header.point_count, capacity, exact=is_too_low)
    return capacity


def _create_header(cloud: PointCloud) -> Any:
    names = match_fields(cloud.attributes)
    point_format = 6 if "color" not in names else 8 if "nir" in names else 7
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.generating_software = "pointup"
    header.creation_date = None
    header.global_encoding.wkt = True  # these point formats require it
    times: Array = cloud.attributes.get(names.get("gps_time", ""), np.empty(0))
    if times.dtype.kind in "iuf" and (np.abs(times[np.isfinite(times)]) > 2 * SECONDS_PER_WEEK).any():
        header.global_encoding.gps_time_type = GpsTimeType.STANDARD  # a flight's week time may pass one week
    return header
