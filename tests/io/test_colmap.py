"""COLMAP's points3D files, with tracks of different lengths."""

import struct

import numpy as np
import pytest

from pointup.errors import ReadError, WriteError
from pointup.io import registry

POINTS = [(7, 0.1, 2.5, -3.0, 255, 0, 9, 0.5, 1, 10, 2, 20, 3, 30), (3, 4e6 + 0.1, 5.0, 6.0, 1, 2, 3, 1.25)]
FILES = {
    "points3D.txt": b"# 3D point list\r\n"
    + b"".join(" ".join(map(str, p)).encode() + b"\r\n" for p in POINTS),
    "points3D.bin": struct.pack("<Q", 2)
    + b"".join(struct.pack(f"<Q3d3BdQ{len(p) - 8}I", *p[:8], len(p) // 2 - 4, *p[8:]) for p in POINTS),
}


@pytest.mark.parametrize("name", FILES)
def test_colmap_reads_points_colors_and_errors(name, read_content, write_cloud):
    cloud = read_content(name, FILES[name])
    np.testing.assert_array_equal(cloud.points, [point[1:4] for point in POINTS])
    assert {name: values.tolist() for name, values in cloud.attributes.items()} == {
        "color": [[255, 0, 9], [1, 2, 3]],
        "error": [0.5, 1.25],
    }
    assert (
        b"z\nproperty float nx\n" in write_cloud(".ply", cloud)[0].read_bytes()
    )  # splatting trainers need normals


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("missing_size", [7, 59])
def test_colmap_rejects_truncated_file(name, missing_size, read_content):
    with pytest.raises(ReadError, match="truncated"):
        read_content(name, FILES[name][:-missing_size])


def test_colmap_matches_only_its_own_file_names(read_content, tmp_path):
    assert len(read_content("my_points3D.txt", "1 2 3\n4 5 6\n")) == 2
    with pytest.raises(WriteError, match=r"use points3D\.ply"):
        registry.write(tmp_path / "points3D.bin", np.eye(3))
