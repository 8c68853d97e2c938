"""PDAL, PCL's tools and Open3D read our output. Each test skips if its program is not installed."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pyproj
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pointup.cloud import PointCloud
from pointup.crs import parse_crs
from pointup.io import registry

UTM_SHIFT = np.array([500_000.0, 5_400_000, 100])


def run_program(name, *arguments):
    if shutil.which(name) is None:
        pytest.skip(f"{name} is not installed")
    result = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def read_with_pdal(path):
    output_path = path.with_name("pdal.csv")
    run_program("pdal", "translate", path, output_path, "--writers.text.precision=7")
    return np.genfromtxt(output_path, delimiter=",", names=True)


def read_crs_with_pdal(path):
    summary = json.loads(run_program("pdal", "info", "--summary", path))["summary"]
    return pyproj.CRS(summary["srs"]["compoundwkt"])


def stack_fields(table, *names):
    return np.stack([table[name] for name in names], axis=1)


@pytest.fixture
def survey(scan, rng):
    attributes = {
        name: scan.attributes[name]
        for name in ("intensity", "color", "normal", "classification", "synthetic")
    }
    attributes |= {
        "return_number": rng.integers(1, 4, 200, np.uint8),
        "number_of_returns": np.full(200, 3, np.uint8),
        "gps_time": 3e8 + np.arange(200) / 8,
        "uncertainty": rng.random(200, np.float32),
    }
    return PointCloud(scan.points, attributes)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_pdal_reads_las_points_fields_and_crs(suffix, survey, write_cloud):
    expected = replace(survey, points=survey.points + UTM_SHIFT, crs="EPSG:25832+7837")
    path, _ = write_cloud(suffix, expected)
    actual = read_with_pdal(path)
    assert_allclose(stack_fields(actual, *"XYZ"), expected.points, rtol=0, atol=1e-6)
    assert_array_equal(
        stack_fields(actual, "Red", "Green", "Blue"), expected.attributes["color"] * np.uint16(257)
    )
    assert_allclose(
        stack_fields(actual, "NormalX", "NormalY", "NormalZ"), expected.attributes["normal"], atol=1e-6
    )
    for name in (
        "intensity",
        "classification",
        "synthetic",
        "return_number",
        "number_of_returns",
        "gps_time",
    ):
        assert_array_equal(actual[name.title().replace("_", "")], expected.attributes[name])
    assert_allclose(actual["uncertainty"], expected.attributes["uncertainty"], atol=1e-6)
    assert [crs.to_epsg() for crs in read_crs_with_pdal(path).sub_crs_list] == [25832, 7837]


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".csv", ".e57", ".pts"])
def test_pdal_reads_map_coordinates_and_intensity(suffix, survey, write_cloud):
    expected = replace(survey, points=survey.points + UTM_SHIFT)
    actual = read_with_pdal(write_cloud(suffix, expected)[0])
    assert_allclose(stack_fields(actual, *"XYZ"), expected.points, rtol=0, atol=1e-6)
    # PDAL rescales the intensity of E57 and PTS.
    assert np.corrcoef(actual["Intensity"], expected.attributes["intensity"])[0, 1] > 0.999


def test_pdal_reads_laz_written_in_batches(survey, write_cloud, monkeypatch):
    monkeypatch.setattr("pointup.io.chunks.CHUNK_ROW_COUNT", 50)
    actual = read_with_pdal(write_cloud(".laz", survey)[0])
    assert_allclose(stack_fields(actual, *"XYZ"), survey.points, rtol=0, atol=1e-6)


USER_DEFINED = {1024: 1, 2048: 4269, 3072: 32767, 3074: 32767, 3076: 9001}
ORIGIN = {3080: -100.0, 3081: 40.0, 3082: 300_000.0, 3083: 20_000.0}
PARALLELS = {3078: 38.0, 3079: 44.0}
CENTER = {3088: -100.0, 3089: 40.0, 3082: 300_000.0, 3083: 20_000.0}


@pytest.mark.parametrize(
    "keys",
    [
        {1024: 1, 3072: 26995, 3076: 9003, 4099: 9003},
        {1024: 1, 3072: 2255, 3076: 9003, 4096: 5703, 4099: 9003},
        {1024: 1, 3072: 2255, 3076: 9001},
        USER_DEFINED | {3074: 16014},
        USER_DEFINED | {3074: 16014, 3076: 9002},
        USER_DEFINED | ORIGIN | {3075: 1, 3092: 0.9999},
        USER_DEFINED | ORIGIN | {3075: 1, 3092: 0.9999, 3076: 9003},
        USER_DEFINED | ORIGIN | {3075: 1, 3092: 1.0, 2048: 32767, 2050: 6269},
        USER_DEFINED | ORIGIN | {3075: 1, 3092: 1.0, 2048: 32767, 2057: 6378206.4, 2059: 294.9786982},
        USER_DEFINED | CENTER | {3075: 3, 3093: 0.9999, 3094: 53.0, 3096: 50.0},
        USER_DEFINED | CENTER | {3075: 9815, 3093: 0.9999, 3094: 53.0, 3096: 50.0},
        USER_DEFINED | ORIGIN | {3075: 7, 3081: 0.0, 3092: 0.997},
        USER_DEFINED | ORIGIN | {3075: 7, 3081: 0.0, 3078: 41.0},
        USER_DEFINED | PARALLELS | {3075: 8, 3076: 9002, 3084: -100.0, 3085: 36.0, 3086: 1.3e6, 3087: 0.0},
        USER_DEFINED | ORIGIN | {3075: 9, 3092: 0.9999},
        USER_DEFINED | {3075: 15, 3081: -71.0, 3095: 10.0, 3092: 1.0},
        USER_DEFINED | {3075: 15, 3081: 90.0, 3095: -45.0, 3092: 0.994},
        *(USER_DEFINED | ORIGIN | PARALLELS | {3075: method} for method in (11, 13)),
        *(USER_DEFINED | ORIGIN | {3075: method, 3092: 0.9999} for method in (14, 16)),
        *(USER_DEFINED | CENTER | {3075: method} for method in (10, 12, 17, 18, 21, 22, 24)),
        USER_DEFINED | {3075: 26, 2048: 4272, 3080: 173.0, 3081: -41.0, 3082: 251e3, 3083: 602e3},
    ],
    ids=lambda keys: "-".join(str(keys[key]) for key in (3072, 3074, 3075, 3076) if key in keys),
)
def test_geotiff_keys_give_the_crs_that_pdal_reads(keys, write_geotiff_las):
    def locate_point(crs):
        transformer = pyproj.Transformer.from_crs(crs.to_2d(), crs.geodetic_crs, always_xy=True)
        return transformer.transform(400_000, 500_000)

    path = write_geotiff_las(keys)
    expected, actual = read_crs_with_pdal(path), pyproj.CRS(registry.read(path).crs)
    assert_allclose(locate_point(actual), locate_point(expected), rtol=0, atol=1e-8)
    expected_unit = expected.axis_info[0].unit_conversion_factor
    assert actual.axis_info[0].unit_conversion_factor == pytest.approx(expected_unit, rel=1e-9)


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:2263+6360", "+proj=tmerc +lon_0=7 +ellps=GRS80"])
def test_pdal_reads_crs_assigned_to_las_1_2(crs, write_geotiff_las, write_cloud):
    path, _ = write_cloud(".las", registry.read(write_geotiff_las({1025: 1}), crs=crs))
    assert read_crs_with_pdal(path).equals(parse_crs(crs))


def test_pcl_loads_typed_points_from_pcd(survey, write_cloud):
    """These tools load PointXYZ and PointXYZRGB, whose fields must match in name and type."""
    path, _ = write_cloud(".pcd", survey)
    output_path = path.with_name("pcl.pcd")
    run_program("pcl_demean_cloud", path, output_path)
    actual = registry.read(output_path).points
    assert_allclose(actual, survey.points - survey.points.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize(
    ("suffix", "tool", "output_suffix"), [(".pcd", "pcl_pcd2ply", ".ply"), (".ply", "pcl_ply2pcd", ".pcd")]
)
def test_pcl_converts_points_and_fields(suffix, tool, output_suffix, survey, write_cloud):
    expected = replace(survey, points=survey.points.astype(np.float32))
    path, _ = write_cloud(suffix, expected)
    run_program(tool, path, path.with_suffix(output_suffix))
    actual = registry.read(path.with_suffix(output_suffix))
    assert_array_equal(actual.points, expected.points)
    for name, values in expected.attributes.items():
        assert_array_equal(actual.attributes[name], values, name)


@pytest.mark.parametrize("encoding", [0, 1, 2], ids=["ascii", "binary", "compressed"])
def test_pcd_rewritten_by_pcl_is_read_back(encoding, survey, write_cloud):
    path, _ = write_cloud(".pcd", survey)
    run_program("pcl_convert_pcd_ascii_binary", path, path.with_name("pcl.pcd"), encoding, 17)
    expected, actual = registry.read(path), registry.read(path.with_name("pcl.pcd"))
    assert_array_equal(actual.points, expected.points)
    for name, values in expected.attributes.items():
        assert_array_equal(actual.attributes[name], values, name, strict=True)


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
def test_open3d_reads_points_colors_and_normals(suffix, survey, write_cloud):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    path, _ = write_cloud(suffix, survey)
    actual = open3d.io.read_point_cloud(str(path))
    assert_allclose(actual.points, survey.points, rtol=0, atol=1e-6)
    assert_allclose(np.asarray(actual.colors) * 255, survey.attributes["color"])
    assert_array_equal(actual.normals, survey.attributes["normal"])
    tensors = open3d.t.io.read_point_cloud(str(path)).point
    for name in ("intensity", "classification", "synthetic", "uncertainty"):
        assert_array_equal(tensors[name].numpy()[:, 0], survey.attributes[name], name)
