import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.errors import ReadError
from pointup.io import registry

POINTS = np.array([[1.5, 2, 3], [4, 5, 6.25]])
XYZ = ["property float x", "property float y", "property float z"]
FACE = ["element face 1", "property list uchar int vertex_indices"]


def create_header(encoding, *lines, end="\n"):
    return end.join(["ply", f"format {encoding} 1.0", *lines, "end_header", ""]).encode()


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("encoding", "order"), [("binary_little_endian", "<"), ("binary_big_endian", ">")])
def test_ply_binary_data_may_start_with_line_feed(end, encoding, order, read_content):
    data = b"".join(struct.pack(f"{order}B3fH", 10, *point, 300) for point in POINTS)
    lines = ["comment a b", "element vertex 2", "property uchar a", *XYZ, "property ushort b"]
    cloud = read_content("a.ply", create_header(encoding, *lines, end=end) + data)
    assert_array_equal(cloud.points, POINTS)
    assert_array_equal(cloud.attributes["a"], np.uint8([10, 10]), strict=True)
    assert_array_equal(cloud.attributes["b"], np.uint16([300, 300]), strict=True)


@pytest.mark.parametrize(
    ("lines", "body"),
    [
        (["element vertex 2", *XYZ], "\n1.5 2 3\n\n \n4 5 6.25"),
        (["element vertex 2", *XYZ], "1.5\t2 3 \r\n4 5 6.25\r\n"),
        (["element camera 1", "property float f", "element vertex 2", *XYZ], "35\n1.5 2 3\n4 5 6.25\n"),
        (["element vertex 2", *XYZ, "element camera 1", "property float f"], "1.5 2 3\n4 5 6.25\n35\n"),
        (["element vertex 2", "property list uchar int views", *XYZ], "2 7 8 1.5 2 3\n0 4 5 6.25\n"),
    ],
)
def test_ply_reads_ascii_variants(lines, body, read_content):
    assert_array_equal(read_content("a.ply", create_header("ascii", *lines) + body.encode()).points, POINTS)


def test_ply_ascii_map_coordinates_override_declared_type(read_content):
    cloud = read_content("a.ply", create_header("ascii", "element vertex 1", *XYZ) + b"1 5400000.001 3")
    assert cloud.points[0, 1] == 5400000.001


def test_ply_skips_and_reports_binary_lists(read_content):
    lines = [*FACE, "element vertex 2", *XYZ, "property list uchar ushort views"]
    data = struct.pack("<B3i3fB2H3fB", 3, 0, 1, 0, *POINTS[0], 2, 7, 8, *POINTS[1], 0)
    cloud = read_content("a.ply", create_header("binary_little_endian", *lines) + data)
    assert_array_equal(cloud.points, POINTS)
    assert "views" in cloud.notes[0]
    assert "mesh" in cloud.notes[1]


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize("count", [2_000_000_000, 1])
def test_ply_rejects_wrong_count(encoding, count, read_content):
    data = b"1 2 3\n4 5 6\n" if encoding == "ascii" else POINTS.astype("<f4").tobytes()
    with pytest.raises(ReadError, match=f"declares {count:,} points, and it holds 2"):
        read_content("a.ply", create_header(encoding, f"element vertex {count}", *XYZ) + data)


def test_ply_keeps_colmap_zero_normals_in_output_only(read_content, write_cloud, add_generated_points):
    names = ["x", "y", "z", "nx", "ny", "nz", "red", "green", "blue"]
    lines = [f"property {'float' if index < 6 else 'uchar'} {name}" for index, name in enumerate(names)]
    cloud = read_content(
        "a.ply", create_header("ascii", "element vertex 2", *lines) + b"1 2 3 0 0 0 9 8 7\n4 5 6 0 0 0 1 2 3"
    )
    assert list(cloud.attributes) == ["color"]
    written = write_cloud(".ply", add_generated_points(cloud))[0].read_bytes()
    assert "\n".join(lines).encode() in written


@pytest.mark.parametrize(
    "names", [["x", "y", "z", "f_dc_0", "rot_0"], ["packed_position", "packed_rotation"]]
)
def test_ply_rejects_gaussian_splat(names, read_content):
    lines = [f"property float {name}" for name in names]
    with pytest.raises(ReadError, match=r"Gaussian splat.*wrong scene"):
        read_content(
            "a.ply", create_header("binary_little_endian", "element vertex 1", *lines) + bytes(4 * len(names))
        )


@pytest.mark.parametrize(
    ("kind", "values"), [("float", "1 0.2 0"), ("float", "255 51 0"), ("ushort", "255 51 0")]
)
def test_ply_normalizes_colors_of_any_type(kind, values, read_content):
    lines = [f"property {kind} diffuse_{name}" for name in ("red", "green", "blue")]
    cloud = read_content(
        "a.ply", create_header("ascii", "element vertex 1", *XYZ, *lines) + f"1 2 3 {values}".encode()
    )
    assert_array_equal(cloud.attributes["color"], np.uint8([[255, 51, 0]]), strict=True)


def test_ply_keeps_property_names(read_content, write_cloud):
    lines = ["element vertex 1", *XYZ, "property float scalar_Intensity"]
    cloud = read_content("a.ply", create_header("ascii", *lines) + b"1 2 3 0.5")
    path, _ = write_cloud(".ply", cloud)
    assert b"scalar_Intensity" in path.read_bytes()
    assert registry.read(path).attributes["intensity"] == [0.5]


def test_ply_keeps_comments_or_reports_them(read_content, write_cloud):
    cloud = read_content(
        "a.ply",
        create_header("ascii", "element vertex 1", *XYZ).replace(b"element", b"comment H\xf6he\nelement")
        + b"1 2 3",
    )
    assert b"comment H\xf6he\n" in write_cloud(".ply", cloud)[0].read_bytes()
    assert write_cloud(".las", cloud)[1].endswith("the PLY comments")
