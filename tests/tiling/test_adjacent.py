"""A directory of adjacent files is upsampled as one cloud."""

from pathlib import Path

import numpy as np
import pyproj
import pytest
from numpy.testing import assert_array_equal

import pointup
from pointup import PointCloud
from pointup.cli.app import main
from pointup.tiling import partition

WIDTH = 20  # of a file, in meters
ORIGIN = np.array([500_000.0, 5_400_000.0, 0.0])


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(partition, "MAX_TILE_POINTS", 2500)
    Path("in/north").mkdir(parents=True)


def sample_file(column, row=0, count=1600):
    x, y = WIDTH * (np.random.default_rng([column, row]).random((count, 2)) + np.array([column, row])).T
    return np.round(np.column_stack([x, y, 2 * np.sin(x / 9) * np.cos(y / 7)]), 3) + ORIGIN


def test_adjacent_has_no_seam_and_writes_each_point_to_the_file_that_holds_it(capsys):
    cells = {"a.laz": (0, 0), "b.laz": (1, 0), "north/c.laz": (0, 1), "north/d.las": (1, 1)}
    for name, cell in cells.items():
        pointup.write(f"in/{name}", PointCloud(sample_file(*cell), crs=pyproj.CRS(32632).to_wkt()))
    assert main(["upsample", "in", "out", "--adjacent", "--model", "fast"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 5
    assert sorted(path.name for path in Path("out").rglob("*")) == [
        "a.laz",
        "b.laz",
        "c.laz",
        "d.las",
        "north",
    ]

    clouds = {name: pointup.read(f"out/{name}") for name in cells}
    for name, cloud in clouds.items():
        assert_array_equal(cloud.points[:1600], pointup.read(f"in/{name}").points)
        assert_array_equal(cloud.attributes["synthetic"], np.arange(len(cloud)) >= 1600)
        assert pyproj.CRS(cloud.crs).to_epsg() == 32632
        border_offsets = (cloud.points - ORIGIN)[:, :2] - WIDTH
        assert (border_offsets * (2 * np.array(cells[name]) - 1)).min() > -0.05
    xy = np.concatenate([cloud.points for cloud in clouds.values()])[:, :2] - ORIGIN[:2]
    assert len(xy) == 4 * 4 * 1600
    for half_width in (0.25, 0.5):  # the input's spacing is 0.5
        band_density = np.count_nonzero(np.abs(xy - WIDTH) < half_width) / (2 * 2 * half_width * 2 * WIDTH)
        assert band_density == pytest.approx(16, rel=0.1)


def test_adjacent_keeps_each_file_color_depth():
    for column, color in enumerate([np.uint8(200), np.uint16(200 * 257)]):
        pointup.write(
            f"in/{column}.ply",
            PointCloud(sample_file(column, count=400), {"color": np.full((400, 3), color)}),
        )
    report = pointup.upsample_file("in", "out", adjacent=True, model="fast")
    assert (report.measured, report.written) == (800, 3200)
    for column in range(2):
        actual, expected = (
            pointup.read(f"{name}/{column}.ply").attributes["color"] for name in ("out", "in")
        )
        assert_array_equal(np.unique(actual), np.unique(expected), strict=True)


def test_adjacent_keeps_text_cells_of_tables():
    for column in range(2):
        rows = [f"{x:.3f},{y:.3f},{z:.3f},plot {column}" for x, y, z in sample_file(column, count=400)]
        Path(f"in/{column}.csv").write_text("\n".join(["x,y,z,name", *rows]))
    pointup.upsample_file("in", "out", adjacent=True, model="fast")
    for column in range(2):
        actual = pointup.read(f"out/{column}.csv")
        assert_array_equal(actual.points[:400], pointup.read(f"in/{column}.csv").points)
        assert set(actual.attributes["name"]) == {f"plot {column}"}
        assert len(actual) == pytest.approx(1600, rel=0.05)


@pytest.mark.parametrize(
    ("second", "expected_message"),
    [
        (PointCloud(sample_file(1), crs=pyproj.CRS(32633).to_wkt()), "same CRS"),
        (PointCloud(sample_file(1), {"tree": np.ones(1600)}, pyproj.CRS(32632).to_wkt()), "differ in 'tree'"),
    ],
)
def test_adjacent_rejects_files_that_are_not_one_cloud(second, expected_message):
    pointup.write("in/a.laz", PointCloud(sample_file(0), crs=pyproj.CRS(32632).to_wkt()))
    pointup.write("in/b.laz", second)
    with pytest.raises(pointup.PointupError, match=expected_message):
        pointup.upsample_file("in", "out", adjacent=True)
    assert not Path("out").exists()
