"""E57 and PTX."""

import numpy as np
import pye57
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pye57 import libe57

from pointup.cloud import PointCloud
from pointup.errors import ReadError
from pointup.io import registry
from pointup.io.e57_nodes import read_records, read_tree

CARTESIAN = {"cartesianX": [1, 2], "cartesianY": [0, 0], "cartesianZ": [0, 5]}
NORMALS = {"nor:normalX": [1, 1], "nor:normalY": [0, 0], "nor:normalZ": [0, 0]}
ROTATED_POSE = {
    "rotation": {"w": 0.5**0.5, "x": 0, "y": 0, "z": 0.5**0.5},
    "translation": {"x": 10, "y": 20, "z": 30},
}


@pytest.fixture
def read_e57(tmp_path):
    """Read a file of scans, each a pair of its fields and its other structures."""

    def read_e57(*scans):
        with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
            image = file.image_file
            image.extensionsAdd("nor", "http://www.libe57.org/E57_NOR_surface_normals.txt")

            def create_node(value):
                if not isinstance(value, dict):
                    return libe57.FloatNode(image, value)
                node = libe57.StructureNode(image)
                for name, child in value.items():
                    node.set(name, create_node(child))
                return node

            for columns, structures in scans:
                prototype, scan = create_node(dict.fromkeys(columns, 0)), create_node(structures)
                points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
                scan.set("points", points)
                file.data3d.append(scan)
                arrays, buffers = np.array(list(columns.values()), float), libe57.VectorSourceDestBuffer()
                for name, array in zip(columns, arrays, strict=True):
                    buffers.append(libe57.SourceDestBuffer(image, name, array, len(array), True, True))
                writer = points.writer(buffers)
                writer.write(arrays.shape[1])
                writer.close()
        return registry.read(tmp_path / "a.e57")

    return read_e57


def test_e57_applies_pose_to_points_and_normals(read_e57):
    cloud = read_e57((CARTESIAN | NORMALS, {}), (CARTESIAN | NORMALS, {"pose": ROTATED_POSE}))
    assert_allclose(cloud.points, [[1, 0, 0], [2, 0, 5], [10, 21, 30], [10, 22, 35]])
    assert_allclose(cloud.attributes["normal"], [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0]], atol=1e-12)
    assert_array_equal(cloud.attributes["scan"], [0, 0, 1, 1])
    assert cloud.sensor is None


def test_e57_reports_field_missing_from_one_scan(read_e57):
    cloud = read_e57((CARTESIAN, {}), (CARTESIAN | {"intensity": [3, 4]}, {}))
    assert_array_equal(cloud.attributes["intensity"], [0, 0, 3, 4])
    assert "without intensity" in cloud.notes[1]


def test_e57_converts_spherical_coordinates_and_counts_invalid(read_e57):
    columns = {
        "sphericalRange": [2, 3, 9],
        "sphericalAzimuth": [np.pi / 2, 0, 0],
        "sphericalElevation": [0, np.pi / 2, 0],
        "sphericalInvalidState": [0, 0, 2],
    }
    cloud = read_e57((columns, {}))
    assert_allclose(cloud.points, [[0, 2, 0], [0, 0, 3]], atol=1e-12)
    assert_array_equal(cloud.sensor, [0, 0, 0])
    assert "1 of 3" in cloud.notes[0]


def test_e57_scales_colors_by_declared_limit(read_e57):
    colors = {"colorRed": [1023, 0], "colorGreen": [0, 0], "colorBlue": [0, 1023]}
    cloud = read_e57((CARTESIAN | colors, {"colorLimits": {"colorRedMaximum": 1023}}))
    assert_array_equal(cloud.attributes["color"], [[255, 0, 0], [0, 0, 255]])


def test_e57_output_is_readable_by_pye57(scan, write_cloud):
    with pye57.E57(str(write_cloud(".e57", scan)[0])) as file:
        data = file.read_scan(0, colors=True, ignore_missing_fields=True)
    assert_array_equal(data["cartesianY"], scan.points[:, 1])
    assert_array_equal(data["colorBlue"], scan.attributes["color"][:, 2])


PTX = """1
3
10 20 30
0 1 0
-1 0 0
0 0 1
0 1 0 0
-1 0 0 0
0 0 1 0
10 20 30 1
1 0 0 0.25 200 10 10
0 0 0 0.5
2 0 5 0.75 10 200 30
"""


def test_ptx_applies_pose_and_drops_no_returns(read_content):
    cloud = read_content("a.ptx", PTX)
    assert_array_equal(cloud.points, [[10, 21, 30], [10, 22, 35]])
    assert_array_equal(cloud.attributes["color"], [[200, 10, 10], [10, 200, 30]])
    assert_array_equal(cloud.sensor, [10, 20, 30])
    assert_array_equal(read_content("b.ptx", PTX * 2).attributes["scan"], [0, 0, 1, 1])


def test_ptx_distant_pose_is_not_sensor(read_content):
    in_map_coordinates = PTX.replace("1 0 0 0.25", "500001 0 0 0.25").replace("2 0 5", "500002 0 5")
    assert read_content("a.ptx", in_map_coordinates).sensor is None


@pytest.mark.parametrize("length", [20, -8, -21])
def test_ptx_rejects_truncated_file(length, read_content):
    with pytest.raises(ReadError, match="truncated"):
        read_content("a.ptx", PTX[:length])


def create_intensity_scan(values, max_intensity):
    limits = {"intensityMinimum": 0.0, "intensityMaximum": max_intensity}
    return CARTESIAN | {"intensity": values}, {"intensityLimits": limits}


def read_e57_tree(path):
    with pye57.E57(str(path)) as file:
        return read_tree(file.root, path.stat().st_size)


def test_e57_keeps_intensity_limits(read_e57, write_cloud):
    path, _ = write_cloud(".e57", read_e57(create_intensity_scan([20, 40], 2048.0)))
    assert list(read_e57_tree(path)["data3D"][0]["intensityLimits"].values()) == [0, 2048]


def test_e57_brings_scans_to_one_intensity_range(read_e57):
    cloud = read_e57(create_intensity_scan([0.5, 0.25], 1.0), create_intensity_scan([1024, 512], 2048.0))
    assert_array_equal(cloud.attributes["intensity"], [1024, 512, 1024, 512])
    assert "rescaled" in cloud.notes[1]


def test_e57_limits_that_are_data_bounds_do_not_rescale(read_e57):
    cloud = read_e57(create_intensity_scan([0, 90], 90.0), create_intensity_scan([0, 70], 70.0))
    assert_array_equal(cloud.attributes["intensity"], [0, 90, 0, 70])


def test_e57_keeps_pose_metadata_and_images_or_reports_them(read_e57, write_cloud):
    cloud = read_e57(
        (CARTESIAN | NORMALS, {"pose": ROTATED_POSE, "acquisitionStart": {"dateTimeValue": 1.3e9}})
    )
    images = [{"guid": "{1}", "visualReferenceRepresentation": {"jpegImage": bytearray(range(99))}}]
    cloud.header.root["images2D"] = images
    path, notes = write_cloud(".e57", cloud)
    tree, actual = read_e57_tree(path), registry.read(path)
    assert (notes, tree["images2D"]) == ("", images)
    assert tree["data3D"][0]["pose"] == ROTATED_POSE
    assert tree["data3D"][0]["acquisitionStart"] == {"dateTimeValue": 1.3e9}
    assert_allclose(actual.points, cloud.points)
    assert_allclose(actual.attributes["normal"], cloud.attributes["normal"], atol=1e-12)
    expected = "the sensor position, the scans' metadata (acquisitionStart), the E57 images (1)"
    assert write_cloud(".ply", actual)[1].endswith(expected)


def test_e57_counts_returns_from_zero(write_cloud):
    expected = np.uint8([1, 2, 3])
    path, _ = write_cloud(".e57", PointCloud(np.eye(3), {"return_number": expected}))
    with pye57.E57(str(path)) as file:
        assert_array_equal(
            read_records(file.image_file, file.data3d[0]["points"], 999, [])["returnIndex"], [0, 1, 2]
        )
    assert_array_equal(registry.read(path).attributes["return_number"], expected, strict=True)
