"""Chunked reading and writing give the same results as in memory."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.cloud import PointCloud
from pointup.errors import ReadError
from pointup.io import chunks, registry


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", 30)


def read_chunks(path):
    """Yield the schema of the file, and then each chunk, through a source that has been pickled."""
    source = pickle.loads(pickle.dumps(registry.open_chunks(path)))
    yield source.schema
    for start in range(0, source.row_count, 30):
        yield source.read(start, start + 30)


def map_pickled(function, arguments):
    """Map as a cluster does: the function and its results cross a process boundary."""
    function = pickle.loads(pickle.dumps(function))
    return (pickle.loads(pickle.dumps(function(argument))) for argument in arguments)


def select_rows(cloud, start, stop):
    return cloud.select(slice(start, stop))


def create_outlier_column(typical, outlier, dtype):
    """Create 200 values, of which one in a late chunk determines the dtype of all."""
    values = np.full((200, *np.shape(typical)), typical, dtype)
    values[170] = outlier
    return values


ATTRIBUTES = [
    {"color": create_outlier_column([9, 9, 9], 40_000, np.uint16)},
    {"color": create_outlier_column([9, 9, 9], 255, np.uint16)},
    {"normal": create_outlier_column([0, 0, 0], [0, 0, 1], np.float32)},
    {"normal": create_outlier_column([0, 0, 0], 0, np.float32)},
    {"intensity": np.r_[0, 9, create_outlier_column(3, 3.5, float)[2:]]},
    {"intensity": np.r_[np.inf, create_outlier_column(3, 70_000, float)[1:]]},
    {
        "classification": create_outlier_column(2, 300, np.int32),
        "return_number": create_outlier_column(1, 99, np.uint8),
    },
    {
        "time": np.r_[2**60, create_outlier_column(0, 2**55 + 1, np.int64)[1:]],
        "index": create_outlier_column(0, 2**31, np.int64),
    },
]


@pytest.mark.parametrize("suffix", [".laz", ".ply"])
@pytest.mark.parametrize("attributes", ATTRIBUTES)
def test_chunked_io_matches_in_memory_io(suffix, attributes, scan, write_cloud, tmp_path):
    cloud = PointCloud(scan.points, attributes)
    expected_path, notes = write_cloud(suffix, cloud)
    chunked = chunks.ChunkedCloud.from_cloud(cloud)
    extreme_points = [
        start * 30 + chunks.find_extreme_indices(chunk)
        for start, chunk in enumerate(chunked.map_chunks(lambda chunk: chunk))
    ]
    extremes = cloud.select(np.concatenate(extreme_points))
    chunked = chunks.ChunkedCloud(
        200, extremes, partial(select_rows, cloud), [cloud.points].__getitem__, 1, map_pickled
    )
    path = tmp_path / f"parts{suffix}"
    assert "\n".join(registry.write_chunks(path, chunked, overwrite=False)) == notes
    assert path.read_bytes() == expected_path.read_bytes()

    actual, read = registry.read(path), list(read_chunks(path))
    assert (registry.get_streamed_row_count(path), len(read[0]), len(read)) == (200, 0, 8)
    assert_array_equal(np.concatenate([chunk.points for chunk in read]), actual.points)
    for chunk in read:
        assert {k: v.dtype for k, v in chunk.attributes.items()} == {
            k: v.dtype for k, v in actual.attributes.items()
        }
    for name, values in actual.attributes.items():
        assert_array_equal(np.concatenate([chunk.attributes[name] for chunk in read]), values)


@pytest.mark.parametrize(
    ("late_value", "dtype", "expected"), [(1, "u1", 255), (0.123, "u2", 65535), (200, "u1", 1)]
)
def test_read_chunks_uses_color_range_of_entire_file(late_value, dtype, expected, tmp_path):
    lines = [f"property float {name}" for name in ("x", "y", "z", "red", "green", "blue")]
    header = "\n".join(["ply", "format binary_big_endian 1.0", "element vertex 200", *lines, "end_header\n"])
    table = np.ones((200, 6), ">f4")
    table[170:] = late_value
    (tmp_path / "a.ply").write_bytes(header.encode() + table.tobytes())
    _, first, *_ = read_chunks(tmp_path / "a.ply")
    assert_array_equal(first.attributes["color"], np.full((30, 3), expected, dtype), strict=True)
    assert first.header == registry.read(tmp_path / "a.ply").header


def test_write_chunks_keeps_float64_for_one_input_point(rng, tmp_path):
    points = rng.random((200, 3))
    points[:100] = points[:100].astype(np.float32)
    points[50, 0] += 1e-12
    cloud = PointCloud(points, {"synthetic": np.arange(200) >= 100})
    chunked = chunks.ChunkedCloud.from_cloud(cloud)._replace(
        extreme_points=cloud.select(chunks.find_extreme_indices(cloud))
    )
    registry.write_chunks(tmp_path / "a.ply", chunked, overwrite=False)
    assert_array_equal(registry.read(tmp_path / "a.ply").points, points)


def test_variable_length_rows_are_not_streamed(tmp_path, scan, write_cloud):
    lines = ["ply", "format ascii 1.0", "element vertex 1", *(f"property float {axis}" for axis in "xyz")]
    (tmp_path / "a.ply").write_text("\n".join([*lines, "end_header", "1 2 3"]))
    assert registry.get_streamed_row_count(tmp_path / "a.ply") is None
    assert registry.get_streamed_row_count(write_cloud(".xyz", scan)[0]) is None


@pytest.mark.parametrize("suffix", [".las", ".ply"])
def test_read_chunks_rejects_file_truncated_while_reading(suffix, scan, write_cloud):
    path, _ = write_cloud(suffix, PointCloud(np.tile(scan.points, (50, 1))))
    read = read_chunks(path)
    next(read)
    path.write_bytes(path.read_bytes()[: -300 * (30 if suffix == ".las" else 24)])
    with pytest.raises(ReadError, match="truncated"):
        list(read)
