"""Standard fields: their names, ranges and invalid markers."""

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointup.cloud import PointCloud
from pointup.io import registry
from pointup.io.fields import find_valid_mask, is_continuous, is_measurement_only, resolve_names


@pytest.mark.parametrize(
    ("names", "first_return"),
    [
        (("scalar_Return_Number", "scalar_Number_Of_Returns", "scalar_Gps_Time"), 1),
        (("ReturnNumber", "NumberOfReturns", "GpsTime"), 1),
        (("returnIndex", "returnCount", "timeStamp"), 0),
    ],
)
@pytest.mark.parametrize("suffix", [".ply", ".e57"])
def test_returns_and_time_reach_their_las_dimensions(suffix, names, first_return, scan, write_cloud):
    index = np.arange(200)
    values = (np.float32(index % 2 + first_return), np.full(200, 2, np.float32), 3e8 + index)
    cloud = registry.read(
        write_cloud(suffix, PointCloud(scan.points, dict(zip(names, values, strict=True))))[0]
    )
    actual = laspy.read(write_cloud(".laz", cloud)[0])
    assert_array_equal(actual.return_number, index % 2 + 1)
    assert_array_equal(actual.number_of_returns, 2)
    assert_array_equal(actual.gps_time, 3e8 + index)
    assert actual.header.global_encoding.gps_time_type == laspy.header.GpsTimeType.STANDARD
    assert not list(actual.point_format.extra_dimension_names)


def test_scan_angle_rank_fills_las_scan_angle(write_cloud):
    path, _ = write_cloud(".las", PointCloud(np.eye(3), {"ScanAngleRank": np.float32([-30, 0, 15])}))
    assert_array_equal(laspy.read(path).scan_angle, [-5000, 0, 2500])


@pytest.mark.parametrize(
    ("intensity", "expected"),
    [
        (np.array([0.0, 0.25, 1]), [-2048, -1024, 2047]),
        (np.uint16([0, 16384, 65535]), [-2048, -1024, 2047]),
        (np.int16([-2048, 7, 2047]), [-2048, 7, 2047]),
    ],
)
def test_pts_intensity_is_in_its_range(intensity, expected, write_cloud):
    path, notes = write_cloud(".pts", PointCloud(np.eye(3), {"intensity": intensity}))
    assert np.loadtxt(path, int, skiprows=1, usecols=3).tolist() == expected
    assert ("intensity is mapped" in notes) == (intensity.tolist() != expected)


@pytest.mark.parametrize("outlier", [np.nan, 1e20, -9999])
def test_las_intensity_scale_ignores_outlier(outlier, scan, write_cloud):
    path, _ = write_cloud(".las", PointCloud(scan.points, {"intensity": np.r_[np.full(199, 0.2), outlier]}))
    assert_array_equal(laspy.read(path).intensity[:199], 13107)


@pytest.mark.parametrize(("typical", "outlier"), [(0.2, 1.001), (0.2, 300), (51, 256), (51, 65535), (51, -1)])
def test_color_outlier_is_clipped_and_reported(typical, outlier, read_content):
    cloud = read_content("a.csv", "x,y,z,r,g,b\n" + f"1,2,3,{typical},0,0\n" * 50 + f"1,2,3,{outlier},0,0\n")
    assert_array_equal(cloud.attributes["color"][:50, 0], np.full(50, 51, np.uint8), strict=True)
    assert "1 color values outside" in cloud.notes[0]


def test_color_range_ignores_black_points(write_cloud, scan):
    expected = np.zeros((200, 3), np.uint16)
    expected[0] = 40_000
    path, _ = write_cloud(".las", PointCloud(scan.points, {"color": expected}))
    assert_array_equal(registry.read(path).attributes["color"], expected, strict=True)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".e57", ".csv"])
def test_colors_in_no_known_range_are_kept(suffix, scan, rng, write_cloud):
    expected = rng.uniform(-1, 1, (200, 3))
    path, _ = write_cloud(suffix, PointCloud(scan.points, {"color": expected}))
    assert_allclose(registry.read(path).attributes["color"], expected, rtol=0, atol=0)


def test_missing_color_is_flagged_invalid(read_content):
    cloud = read_content("a.csv", "x,y,z,r,g,b\n1,2,3,200,9,9\n4,5,6,,,\n")
    assert find_valid_mask(cloud.attributes, "color").tolist() == [True, False]


def test_find_valid_mask_combines_markers_and_flags():
    attributes = {"intensity": np.array([1, np.nan, 3.4e38, 4]), "isIntensityInvalid": np.array([0, 0, 0, 1])}
    assert find_valid_mask(attributes, "intensity").tolist() == [True, False, False, False]


def test_only_measurements_of_light_are_continuous():
    shapes = {"color": (5, 3), "intensity": (5, 1), "Infrared": (5,), "gps_time": (5,), "label": (5,)}
    actual = [name for name, shape in shapes.items() if is_continuous(name, np.zeros(shape))]
    assert actual == ["color", "intensity", "Infrared"]


def test_key_point_is_measurement_only_in_any_spelling():
    assert all(
        map(is_measurement_only, ["key_point", "KeyPoint", "scalar_Keypoint_Flag", "wavepacket_index"])
    )
    assert not is_measurement_only("withheld")


def test_resolve_names_keeps_unrelated_column_out_of_vector():
    actual = resolve_names(["x", "y", "z", "red", "r", "g", "b"])
    assert [actual[name] for name in ("red", "green", "blue", "red_")] == ["r", "g", "b", "red"]


def test_single_column_attribute_is_a_scalar_field(scan, write_cloud):
    expected = scan.attributes["intensity"]
    path, _ = write_cloud(".las", PointCloud(scan.points, {"intensity": expected[:, None]}))
    assert_array_equal(laspy.read(path).intensity, expected)
