import pytest
import trimesh
from numpy.testing import assert_array_equal

from pointup.errors import ReadError

BOX = trimesh.creation.box()


@pytest.mark.parametrize("kind", ["obj", "off", "stl", "stl_ascii", "ply"])
def test_read_returns_mesh_vertices_with_note(kind, read_content):
    cloud = read_content(f"box.{kind[:3]}", BOX.export(file_type=kind))
    assert sorted(cloud.points.tolist()) == sorted(BOX.vertices.tolist())
    assert "mesh" in cloud.notes[0]


@pytest.mark.parametrize("kind", ["off", "stl", "stl_ascii"])
def test_read_rejects_truncated_mesh(kind, read_content):
    with pytest.raises(ReadError, match="truncated"):
        read_content(f"box.{kind[:3]}", BOX.export(file_type=kind)[:150])


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.obj", "# points\nv 1 2 3 1 0.2 0\nvn 0 0 1\n"), ("a.off", "CNOFF1 0 0\n1 2 3 0 0 1 255 51 0 255\n")],
)
def test_read_keeps_vertex_colors_and_normals(name, text, read_content):
    cloud = read_content(name, text)
    assert_array_equal(cloud.attributes["color"], [[255, 51, 0]])
    assert_array_equal(cloud.attributes["normal"], [[0, 0, 1]])
    assert not cloud.notes
