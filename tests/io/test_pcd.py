import struct

import lzf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.cloud import Grid, PointCloud
from pointup.errors import ReadError
from pointup.io import registry

COLORS = [[200, 10, 10], [10, 200, 30]]
WORDS = np.array([0xFFC80A0A, 0x000AC81E], "<u4")  # as a float, the first is a NaN


def create_header(
    encoding, width, height=1, fields="x y z", types="F F F", counts=None, viewpoint="0 0 0 1 0 0 0"
):
    field_count = len(fields.split())
    return (
        f"# .PCD\nVERSION .7\nFIELDS {fields}\nSIZE {'4 ' * field_count}\nTYPE {types}\n"
        f"COUNT {counts or '1 ' * field_count}\n"
        f"WIDTH {width}\nHEIGHT {height}\nVIEWPOINT {viewpoint}\nPOINTS {width * height}\nDATA {encoding}\n"
    ).encode()


def encode_points(encoding, points):
    if encoding == "ascii":
        return "\n".join(" ".join(map(str, point)) for point in points).encode()
    if encoding == "binary":
        return points.astype("<f4").tobytes()
    packed = lzf.compress(points.T.astype("<f4").tobytes(), 1000)
    return struct.pack("<II", len(packed), points.size * 4) + packed


@pytest.fixture(params=["ascii", "binary", "binary_compressed"])
def encoding(request):
    return request.param


@pytest.fixture
def image():
    return np.arange(36.0).reshape(12, 3)


def test_pcd_organized_cloud_has_width_times_height_points(encoding, image, read_content):
    assert_array_equal(
        read_content("a.pcd", create_header(encoding, 4, 3) + encode_points(encoding, image)).points, image
    )


def test_pcd_drops_and_counts_nan_pixels(encoding, image, read_content):
    image[[1, 5]] = np.nan
    cloud = read_content("a.pcd", create_header(encoding, 4, 3) + encode_points(encoding, image))
    assert_array_equal(cloud.points, np.delete(image, [1, 5], axis=0))
    assert "2 of 12" in cloud.notes[0]


def test_pcd_rejects_missing_points(encoding, image, read_content):
    with pytest.raises(ReadError, match="truncated"):
        read_content("a.pcd", create_header(encoding, 12) + encode_points(encoding, image)[:-9])
    with pytest.raises(ReadError, match="declares 2,000,000,000 points, and it holds 12"):
        read_content("a.pcd", create_header(encoding, 2_000_000_000) + encode_points(encoding, image))


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
@pytest.mark.parametrize("kind", ["F", "U"])
@pytest.mark.parametrize("name", ["rgb", "rgba"])
def test_pcd_keeps_packed_colors(encoding, kind, name, read_content, write_cloud):
    as_text = "".join(f"1 2 3 {word}\n" for word in WORDS).encode()
    as_bytes = b"".join(struct.pack("<3fI", 1, 2, 3, word) for word in WORDS)
    start = create_header(encoding, 2, fields=f"x y z {name}", types=f"F F F {kind}")
    cloud = read_content("a.pcd", start + (as_text if encoding == "ascii" else as_bytes))
    assert_array_equal(cloud.attributes["color"], COLORS)
    actual = registry.read(write_cloud(".pcd", cloud)[0])
    assert_array_equal(actual.attributes["color"], COLORS)
    assert list(actual.attributes.get("alpha", [])) == ([255, 0] if name == "rgba" else [])


def test_pcd_reads_color_printed_as_float(read_content):
    start = create_header("ascii", 1, fields="x y z rgb", types="F F F F")
    cloud = read_content("a.pcd", start + f"1 2 3 {WORDS.view('<f4')[1]:.8g}".encode())
    assert_array_equal(cloud.attributes["color"], COLORS[1:])


def test_pcd_drops_padding_and_groups_counted_fields(encoding, read_content):
    start = create_header(encoding, 1, fields="x y z _ pair _", types="F F F F F F", counts="1 1 1 2 2 1")
    cloud = read_content("a.pcd", start + encode_points(encoding, np.arange(8.0)[None]))
    assert {name: values.tolist() for name, values in cloud.attributes.items()} == {"pair": [[5, 6]]}


def test_pcd_keeps_viewpoint_as_sensor(image, read_content, write_cloud):
    cloud = read_content(
        "a.pcd", create_header("binary", 12, viewpoint="1 2 3 0 1 0 0") + encode_points("binary", image)
    )
    assert_array_equal(cloud.sensor, [1, 2, 3])
    assert b"VIEWPOINT 1 2 3 0 1 0 0\n" in write_cloud(".pcd", cloud)[0].read_bytes()


def test_pcd_uses_float32_unless_points_would_move(image, write_cloud, add_generated_points):
    assert b"SIZE 4 4 4 1\n" in write_cloud(".pcd", add_generated_points(PointCloud(image)))[0].read_bytes()
    path, notes = write_cloud(".pcd", add_generated_points(PointCloud(image + 5_400_000)))
    assert b"SIZE 8 8 8 1\n" in path.read_bytes()
    assert "64-bit" in notes


def test_pcd_is_float32_for_decimal_input_and_reports_rounding(scan, write_cloud):
    path, notes = write_cloud(
        ".pcd", PointCloud(scan.points + 1200, {"intensity": scan.attributes["intensity"]})
    )
    assert b"SIZE 4 4 4 4\nTYPE F F F F\n" in path.read_bytes()
    assert "rounded to 32-bit floats for PCL, by up to 6" in notes


def test_pcd_is_float64_where_float32_exceeds_a_hundredth_of_spacing(scan, write_cloud):
    expected = scan.points / 1000 + 1200
    assert_array_equal(registry.read(write_cloud(".pcd", expected)[0]).points, expected)


def test_pcd_rejects_low_count(encoding, image, read_content):
    with pytest.raises(ReadError, match="corrupt"):
        read_content("a.pcd", create_header(encoding, 10) + encode_points(encoding, image))


def test_pcd_accepts_zero_padding(image, read_content):
    cloud = read_content("a.pcd", create_header("binary", 12) + encode_points("binary", image) + bytes(4000))
    assert_array_equal(cloud.points, image)


@pytest.mark.parametrize("suffix", [".pcd", ".npy", ".ply"])
def test_organized_cloud_keeps_grid_or_drops_nan_cells(suffix, image, write_cloud):
    image[5] = np.nan
    path, notes = write_cloud(suffix, PointCloud(image, grid=Grid((3, 4), np.arange(12))))
    actual = registry.read(path)
    assert_array_equal(actual.points, np.delete(image, 5, axis=0))
    if suffix == ".ply":
        assert (actual.grid, notes) == (None, "dropped 1 of 12 rows with no valid point")
    else:
        assert actual.grid.shape == (3, 4)
        assert_array_equal(actual.grid.indices, np.delete(np.arange(12), 5))
