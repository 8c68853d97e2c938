import struct
from dataclasses import replace

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList
from numpy.testing import assert_allclose, assert_array_equal

from pointup.cloud import PointCloud
from pointup.crs import compute_axis_scale
from pointup.errors import ReadError
from pointup.io import registry

LIDR_SCALES = {mantissa / 10**exponent for mantissa in (1, 0.5, 0.25) for exponent in range(8)}


@pytest.fixture
def create_las(rng):
    """A 20 x 20 grid at UTM coordinates, with random bytes in every other field."""

    def create_las(version="1.4", point_format=7, spacing=100, extra=()):
        header = laspy.LasHeader(version=version, point_format=point_format)
        header.offsets = np.array([256000.0, 5400000, 0])
        header.add_extra_dims(list(extra))
        dtype = header.point_format.dtype()
        array = rng.integers(0, 120, 400 * dtype.itemsize, np.uint8).view(dtype)
        array["X"], array["Y"] = np.indices((20, 20)).reshape(2, -1) * spacing
        array["Z"] = 1234
        return laspy.LasData(header, laspy.PackedPointRecord(array, header.point_format))

    return create_las


@pytest.fixture
def read_las(tmp_path):
    def read_las(las, name="in.las"):
        las.write(tmp_path / name)
        return registry.read(tmp_path / name)

    return read_las


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("version", "point_format"),
    [("1.1", 1), ("1.2", 0), ("1.2", 3), ("1.3", 4), ("1.4", 3), ("1.4", 6), ("1.4", 8)],
)
def test_las_keeps_header_and_input_records(
    suffix, version, point_format, create_las, read_las, add_generated_points, write_cloud
):
    extra = [
        laspy.ExtraBytesParams("height", "i2", scales=np.array([0.1]), offsets=np.array([5.0])),
        laspy.ExtraBytesParams("Intensity", "u4"),
        laspy.ExtraBytesParams("three flags", "3u1"),
    ]
    las = create_las(version, point_format, extra=extra)
    las.header.add_crs(pyproj.CRS(32632))
    las.vlrs.append(laspy.VLR("maker", 7, "settings", b"kept"))
    las.synthetic[:] = 0
    path, notes = write_cloud(suffix, add_generated_points(read_las(las), max_offset=0.4))

    actual = laspy.read(path)
    assert not notes
    assert (actual.header.version, actual.point_format) == (version, las.point_format)
    assert actual.header.parse_crs().to_epsg() == 32632
    assert actual.vlrs.get_by_id("maker")[0].record_data == b"kept"
    assert actual.points.array[:400].tobytes() == las.points.array.tobytes()
    assert_array_equal(actual.synthetic, np.arange(800) >= 400)
    assert_allclose(
        [actual.header.mins, actual.header.maxs], [actual.xyz.min(axis=0), actual.xyz.max(axis=0)], rtol=1e-12
    )
    assert actual.header.number_of_points_by_return[0] == np.count_nonzero(actual.return_number == 1)


def test_las_refines_scale_when_points_would_merge(create_las, read_las, add_generated_points, write_cloud):
    las = create_las(spacing=1)
    dense = add_generated_points(read_las(las), max_offset=0.004)
    path, notes = write_cloud(".las", dense)
    actual = laspy.read(path)
    assert "scale is now" in notes
    assert_array_equal(actual.header.offsets, las.header.offsets)
    assert_array_equal(las.header.scales / actual.header.scales % 1, 0)
    assert_array_equal(actual.xyz[:400], las.xyz)
    assert len(np.unique(actual.xyz, axis=0)) == 800
    assert_allclose(actual.xyz, dense.points, rtol=0, atol=2e-4)


def test_las_moves_offset_only_on_overflow(create_las, read_las, add_generated_points, write_cloud):
    las = create_las(spacing=1)
    las.change_scaling(offsets=[0, 0, 0])
    path, notes = write_cloud(".las", add_generated_points(read_las(las), max_offset=0.004))
    actual = laspy.read(path)
    assert "offset has moved" in notes
    assert_allclose(actual.xyz[:400], las.xyz, rtol=0, atol=1e-8)
    assert len(np.unique(actual.xyz, axis=0)) == 800


def test_las_reports_rounding_and_merging(write_cloud):
    _, notes = write_cloud(".las", [[0, 0, 0], [1e-7, 0, 0], [1e6, 0, 0]])
    assert "rounded" in notes
    assert "1 points coincide with others" in notes


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_las_colors_of_either_range_convert_to_8_bits(factor, create_las, read_las, write_cloud):
    las = create_las()
    las.red, las.green, las.blue = (np.full(400, value * factor) for value in (255, 128, 0))
    cloud = read_las(las)
    for suffix in (".ply", ".pcd", ".xyz"):
        assert_array_equal(registry.read(write_cloud(suffix, cloud)[0]).attributes["color"][0], [255, 128, 0])
    assert laspy.read(write_cloud(".las", cloud)[0]).red[0] == 255 * factor


def test_las_drops_only_copc_records(create_las, read_las, add_generated_points, write_cloud):
    las = create_las()
    las.header.add_crs(pyproj.CRS(32632))
    las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs = VLRList([laspy.VLR("copc", 1000, "", bytes(32)), laspy.VLR("maker", 7, "", b"kept")])
    actual = laspy.read(write_cloud(".laz", add_generated_points(read_las(las, "in.copc.laz")))[0])
    assert actual.header.parse_crs().to_epsg() == 32632
    assert [record.user_id for record in [*actual.vlrs, *actual.evlrs]] == ["LASF_Projection", "maker"]


def test_las_appends_normals_to_existing_extra_bytes(create_las, read_las, add_generated_points, write_cloud):
    las = create_las("1.2", 1, extra=[laspy.ExtraBytesParams("width", "u2", no_data=[9])])
    normal = np.tile(np.float32([0, 0.6, 0.8]), (800, 1))
    path, _ = write_cloud(".laz", add_generated_points(read_las(las), normal=normal))
    actual = laspy.read(path)
    assert list(actual.point_format.extra_dimension_names) == ["width", "NormalX", "NormalY", "NormalZ"]
    assert actual.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0].no_data == [9]
    assert_array_equal(registry.read(path).attributes["normal"], normal)


def test_las_maps_foreign_fields_to_dimensions(scan, write_cloud):
    attributes = {"GpsTime": np.arange(200.0), "intensity": np.linspace(0, 1, 200, dtype=np.float32)}
    path, _ = write_cloud(".las", PointCloud(scan.points, attributes))
    actual = laspy.read(path)
    assert_array_equal(actual.gps_time, attributes["GpsTime"])
    assert (actual.intensity.min(), actual.intensity.max()) == (0, 65535)
    assert set(actual.return_number) == set(actual.number_of_returns) == {1}
    assert_array_equal(registry.read(path).attributes["intensity"], attributes["intensity"], strict=True)


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 0), ("1.4", 6)])
def test_las_replaces_crs(version, point_format, create_las, read_las, write_cloud):
    las = create_las(version, point_format)
    las.header.add_crs(pyproj.CRS(32632))
    path, _ = write_cloud(".las", replace(read_las(las), crs=pyproj.CRS(25832).to_wkt()))
    assert laspy.read(path).header.parse_crs().to_epsg() == 25832


@pytest.mark.parametrize(
    ("keys", "height_unit"),
    [
        ({3072: 32632, 4099: 9002}, 0.3048),
        ({3072: 32632, 4096: 6360}, 1200 / 3937),
        ({3072: 32632, 4096: 5703}, 1),
    ],
)
def test_geotiff_keys_give_vertical_unit(keys, height_unit, create_las, read_las):
    las = create_las("1.2", 0)
    las.vlrs.append(directory := GeoKeyDirectoryVlr())
    directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
    cloud = read_las(las)
    assert_allclose(compute_axis_scale(cloud.crs, cloud.points), [1, 1, height_unit])


def test_geotiff_padding_is_not_written_as_key(create_las, read_las, write_cloud):
    las = create_las("1.2", 0)
    directory = struct.pack("<12H", 1, 1, 0, 1, 3072, 0, 1, 32632, 0, 0, 0, 0)
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", directory))
    assert directory[:16] in write_cloud(".las", read_las(las))[0].read_bytes()


def test_las_in_degrees_scales_to_meters(create_las, read_las):
    las = create_las("1.2", 0)
    las.header.add_crs(pyproj.CRS(4326))
    las.header.offsets, las.header.scales = np.array([10.0, 60, 0]), np.array([1e-7, 1e-7, 0.01])
    las.points.offsets, las.points.scales = las.header.offsets, las.header.scales
    cloud = read_las(las)
    assert_allclose(compute_axis_scale(cloud.crs, cloud.points), [55_800, 111_412, 1], rtol=1e-4)


@pytest.mark.parametrize("name", ["in.las", "in.laz"])
@pytest.mark.parametrize(("position", "count"), [(107, 2_000_000_000), (107, 440), (100, 2_000_000_000)])
def test_a_header_that_declares_too_much_is_refused(
    name, position, count, create_las, tmp_path, read_content
):
    create_las("1.2", 3).write(tmp_path / name)
    data = bytearray((tmp_path / name).read_bytes())
    struct.pack_into("<I", data, position, count)  # the number of points, or of records
    with pytest.raises(ReadError, match="truncated"):
        read_content(name, bytes(data))


def test_a_corrupt_table_of_chunks_is_refused(create_las, tmp_path, read_content):
    create_las("1.2", 3).write(tmp_path / "in.laz")
    data = bytearray((tmp_path / "in.laz").read_bytes())
    (table,) = struct.unpack_from("<q", data, *struct.unpack_from("<I", data, 96))
    struct.pack_into("<I", data, table + 4, 4_000_000_000)
    with pytest.raises(ReadError, match="corrupt"):
        read_content("in.laz", bytes(data))


def test_las_rejects_zero_count_with_points(create_las, tmp_path, read_content):
    create_las("1.2", 3).write(tmp_path / "in.las")
    data = bytearray((tmp_path / "in.las").read_bytes())
    struct.pack_into("<I", data, 107, 0)  # as a writer that was killed leaves it
    with pytest.raises(ReadError, match="declares 0 points, and it holds 400"):
        read_content("in.las", bytes(data))


@pytest.mark.parametrize("original_scale", [0.01, 0.001, 0.005, 0.00025])
@pytest.mark.parametrize("offset_in_steps", [3, 0.4, 0.01])
def test_las_scale_stays_decimal(
    original_scale, offset_in_steps, create_las, read_las, add_generated_points, write_cloud
):
    las = create_las(spacing=5)
    las.header.scales = las.points.scales = np.full(3, original_scale)
    path, _ = write_cloud(".las", add_generated_points(read_las(las), offset_in_steps * original_scale))
    actual = laspy.read(path)
    assert set(actual.header.scales) <= LIDR_SCALES
    assert_allclose(actual.xyz[:400], las.xyz, rtol=4e-16)


@pytest.mark.parametrize(("crs", "min_scale"), [(None, 1e-7), ("EPSG:4326", 1e-11)])
def test_las_new_scale_is_limited_by_unit(crs, min_scale, rng, write_cloud):
    path, _ = write_cloud(".las", PointCloud(10 + 0.1 * rng.random((50, 3)) * [0.1, 0.1, 1], crs=crs))
    assert laspy.read(path).header.scales.min() == min_scale


def test_geotiff_linear_unit_overrides_epsg_code(write_geotiff_las):
    def locate_point(code):
        crs = registry.read(write_geotiff_las({1024: 1, 3072: code, 3076: 9003})).crs
        return pyproj.Transformer.from_crs(crs, 4269).transform(2_045_000, 1_268_000)

    assert_allclose(locate_point(26995), locate_point(2255), atol=1e-7)  # one zone, in meters and in feet


@pytest.mark.parametrize("keys", [{4096: 5703}, {4096: 5103}, {4098: 5103}])
def test_geotiff_vertical_datum_survives_unit_key(keys, write_geotiff_las):
    crs = registry.read(write_geotiff_las({1024: 1, 3072: 2255, 4099: 9003} | keys)).crs
    actual = pyproj.CRS(crs).sub_crs_list[1]
    assert actual.datum.name == "North American Vertical Datum 1988"
    assert actual.axis_info[0].unit_name == "US survey foot"


def test_geotiff_units_apply_without_projection(write_geotiff_las):
    cloud = registry.read(write_geotiff_las({1024: 1, 3076: 9001, 4099: 9002}))
    assert_allclose(compute_axis_scale(cloud.crs, cloud.points), [1, 1, 0.3048])
    assert "no known CRS" in cloud.notes[0]


@pytest.mark.parametrize(("wkt_bit", "expected"), [(False, 26910), (True, 2992)])
def test_wkt_bit_selects_crs_record(wkt_bit, expected, create_las, read_las):
    las = create_las("1.4", 1)
    las.header.add_crs(pyproj.CRS(26910))
    las.vlrs.append(WktCoordinateSystemVlr(pyproj.CRS(2992).to_wkt("WKT1_GDAL")))
    las.header.global_encoding.wkt = wkt_bit
    assert pyproj.CRS(read_las(las).crs).to_epsg() == expected


@pytest.mark.parametrize(
    ("crs", "expected"),
    [
        ("EPSG:25832", "PROJCS["),
        (pyproj.CRS("EPSG:2263+6360").to_wkt(), "COMPD_CS["),
        ("EPSG:4979", "GEOGCS["),
    ],
)
def test_las_gets_wkt1(crs, expected, write_cloud):
    path, _ = write_cloud(".las", PointCloud(np.eye(3), crs=crs))
    assert laspy.read(path).vlrs.get("WktCoordinateSystemVlr")[0].string.startswith(expected)


def test_las_no_data_is_nan_in_memory_and_restored_in_output(create_las, read_las, write_cloud):
    extra = [
        laspy.ExtraBytesParams(
            "echo", "i2", scales=np.array([0.01]), offsets=np.array([0.0]), no_data=[-32768]
        ),
        laspy.ExtraBytesParams("tree", "u4", no_data=[2**32 - 1]),
        laspy.ExtraBytesParams("pair", "2f4", no_data=[-9999, -9999]),
    ]
    las = create_las(extra=extra)
    las.points.array["echo"][0], las.points.array["tree"][0], las.points.array["pair"][0, 1] = (
        -32768,
        2**32 - 1,
        -9999,
    )
    cloud = read_las(las)
    for name in ("echo", "tree", "pair"):
        assert np.argwhere(np.isnan(cloud.attributes[name]))[:, 0].tolist() == [0]
    assert laspy.read(write_cloud(".las", cloud)[0]).points.array.tobytes() == las.points.array.tobytes()


def test_las_clears_pointers_to_dropped_waveforms(create_las, read_las, write_cloud):
    las = create_las("1.4", 9)
    las.header.global_encoding.waveform_data_packets_internal = True
    path, notes = write_cloud(".las", read_las(las))
    assert "the waveforms" in notes
    assert not np.any(laspy.read(path).wavepacket_index)


def test_las_metadata_is_reported_when_dropped(create_las, read_las, write_cloud):
    las = create_las()
    las.header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    las.vlrs.append(laspy.VLR("maker", 7, "settings", b"kept"))
    assert write_cloud(".ply", read_las(las))[1].endswith("the GPS time type, the LAS header's records (1)")


@pytest.mark.parametrize("name", ["in.las", "in.laz"])
@pytest.mark.parametrize(("version", "point_format", "offset"), [("1.2", 3, 107), ("1.4", 7, 247)])
@pytest.mark.parametrize("count", [0, 100, 399])
def test_las_rejects_low_count(
    name, version, point_format, offset, count, create_las, tmp_path, read_content
):
    create_las(version, point_format).write(tmp_path / name)
    data = bytearray((tmp_path / name).read_bytes())
    struct.pack_into("<I", data, offset, count)
    with pytest.raises(ReadError, match=f"corrupt: its header declares {count} points"):
        read_content(name, bytes(data))


@pytest.mark.parametrize("point_format", [0, 6])
@pytest.mark.parametrize("count", [0, 1, 2, 49_999, 50_000, 50_001])
def test_laz_accepts_any_true_count(point_format, count, read_las, write_cloud):
    las = laspy.create(point_format=point_format)
    las.X = np.arange(count)  # so regular that a point takes a fraction of a byte
    cloud = read_las(las, "in.laz")
    assert_array_equal(laspy.read(write_cloud(".laz", cloud)[0]).X, np.arange(count))


def test_las_names_header_text_that_is_not_utf8(create_las, tmp_path, read_content):
    create_las(extra=[laspy.ExtraBytesParams("width", "u1", "in ns")]).write(tmp_path / "in.las")
    with pytest.raises(ReadError, match=r"not UTF-8: b'in \\xb5s"):
        read_content("in.las", (tmp_path / "in.las").read_bytes().replace(b"in ns", b"in \xb5s"))
