"""Properties of every format."""

import errno
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyproj
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pointup.cloud import PointCloud
from pointup.errors import InputError, MissingExtraError, ReadError, WriteError
from pointup.io import registry

WRITABLE = [suffix for suffix, kind in registry.FORMATS.items() if not kind.written_as]
NAMED = [".ply", ".pcd", ".las", ".laz", ".e57", ".csv", ".xyz", ".txt", ".asc", ".npz"]
TYPED = [".ply", ".pcd", ".las", ".laz", ".e57", ".npz"]
UTM = pyproj.CRS(32632).to_wkt("WKT1_GDAL")


@pytest.mark.parametrize("suffix", NAMED)
def test_round_trip_keeps_attributes(suffix, scan, write_cloud):
    path, notes = write_cloud(suffix, scan)
    actual = registry.read(path)
    assert "dropped" not in notes
    expected_points = scan.points.astype(np.float32) if "32-bit floats for PCL" in notes else scan.points
    assert_allclose(actual.points, expected_points, rtol=0, atol=1e-14)
    for name, values in scan.attributes.items():
        if name == "color" and suffix in (".las", ".laz"):
            values = values * np.uint16(257)
        assert_array_equal(actual.attributes[name].astype(values.dtype), values)
        is_pcl_intensity = (name, suffix) == ("intensity", ".pcd")  # always float32
        assert suffix not in TYPED or is_pcl_intensity or actual.attributes[name].dtype == values.dtype


@pytest.mark.parametrize("suffix", WRITABLE)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([0, 1, 2, 3, 50]),
    size=st.sampled_from([1e-6, 1.0, 1e4]),
    shift=st.sampled_from([0, -3e3, 5.4e6]),
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8", "f4", "f8"]),
)
def test_round_trip_keeps_cloud_or_reports_loss(suffix, tmp_path_factory, seed, count, size, shift, dtype):
    rng = np.random.default_rng(seed)
    field = rng.integers(0, 256, count * 8, np.uint8).view(dtype)[:count]
    field[~np.isfinite(field)] = 0
    cloud = PointCloud(rng.normal(size=(count, 3)) * size + shift, {"field": field})
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    notes = " ".join(registry.write(path, cloud, overwrite=True))
    actual = registry.read(path, columns="x,y,z" if "--columns" in notes else None)

    if suffix == ".bin":
        assert_array_equal(actual.points, cloud.points.astype(np.float32))
        assert "moved" in notes or count == 0
    elif suffix == ".pcd" and "rounded" in notes:
        assert_array_equal(actual.points, cloud.points.astype(np.float32))
    elif suffix in (".las", ".laz"):
        assert_allclose(actual.points, cloud.points, rtol=1e-15, atol=1e-7 * max(size, 1))
    else:
        assert_array_equal(actual.points, cloud.points)
    if "field" in actual.attributes:
        assert_array_equal(actual.attributes["field"].astype(dtype), field)
    else:
        assert notes.endswith("cannot store them: field")


@pytest.mark.parametrize("source", WRITABLE)
def test_convert_supports_every_format_pair(source, scan, write_cloud, add_generated_points):
    cloud = add_generated_points(registry.read(write_cloud(source, scan)[0]))
    for target in WRITABLE:
        path, notes = write_cloud(target, cloud)
        actual = registry.read(path)
        assert_allclose(actual.points, cloud.points, rtol=0, atol=5e-4 if "la" in target else 1e-6)
        assert all(name in actual.attributes or name in notes for name in cloud.attributes)
        color = actual.attributes["color"][:200]
        assert_array_equal(color >> 8 if color.dtype == np.uint16 else color, scan.attributes["color"])


@pytest.mark.parametrize("suffix", sorted(set(WRITABLE) - {".bin"}))
def test_round_trip_keeps_millimeters_in_map_coordinates(suffix, write_cloud):
    points = np.array([[256000.5, 5400000 + step / 1000, 12.25] for step in range(1, 30)])
    assert_allclose(registry.read(write_cloud(suffix, points)[0]).points, points, rtol=0, atol=1e-8)


@pytest.mark.parametrize("suffix", WRITABLE)
def test_write_keeps_crs_or_reports_loss(suffix, scan, write_cloud):
    path, notes = write_cloud(suffix, replace(scan, crs=UTM))
    assert registry.read(path).crs == (None if "the CRS" in notes else UTM)


@pytest.mark.parametrize("suffix", [".pcd", ".e57", ".npz"])
def test_round_trip_keeps_sensor(suffix, scan, write_cloud):
    actual = registry.read(write_cloud(suffix, replace(scan, sensor=np.array([1.5, -2, 3])))[0])
    assert_array_equal(actual.sensor, [1.5, -2, 3])
    assert_allclose(actual.points, scan.points, atol=1e-14)
    assert registry.read(write_cloud(suffix, scan)[0]).sensor is None


@pytest.mark.parametrize("suffix", WRITABLE)
def test_write_is_reproducible(suffix, scan, write_cloud):
    assert write_cloud(suffix, scan)[0].read_bytes() == write_cloud(suffix, scan)[0].read_bytes()


@pytest.mark.parametrize("suffix", NAMED)
def test_write_keeps_fields_with_illegal_names(suffix, scan, write_cloud):
    names = ["two words", "a\nend_header", "x", "X", 'q"; ,', "=1+1", "höhe", "a:b/c", "", "n" * 40, "n" * 41]
    attributes = {name: np.full(200, index + 0.5) for index, name in enumerate(names)}
    actual = registry.read(write_cloud(suffix, PointCloud(scan.points, attributes))[0])
    assert_allclose(actual.points, scan.points, atol=1e-14)
    actual_values = [
        values[0] for values in actual.attributes.values() if values.dtype.kind == "f" and values[0]
    ]
    assert actual_values == [index + 0.5 for index in range(len(names))]


@pytest.mark.parametrize("suffix", NAMED)
def test_write_accepts_nan_and_text_fields(suffix, scan, write_cloud):
    non_finite = np.r_[np.nan, np.inf, np.ones(198)]
    path, notes = write_cloud(
        suffix, PointCloud(scan.points, {"gappy": non_finite, "kind": np.full(200, "oak, old")})
    )
    actual = registry.read(path)
    assert_array_equal(actual.attributes["gappy"], non_finite)
    assert notes.endswith("them: kind") or actual.attributes["kind"][0] == "oak, old"


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".laz", ".e57", ".pts", ".npy", ".npz"])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.98])
def test_read_rejects_truncated_file(suffix, fraction, scan, write_cloud, read_content):
    data = write_cloud(suffix, scan)[0].read_bytes()
    with pytest.raises(ReadError, match=rf"cut\{suffix}: truncated") as error:
        read_content(f"cut{suffix}", data[: int(len(data) * fraction)])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("suffix", registry.FORMATS)
def test_read_rejects_random_bytes(suffix, rng, read_content):
    with pytest.raises(ReadError, match="noise"):
        read_content(f"noise{suffix}", rng.bytes(2400))


def test_read_rejects_invalid_path_and_columns(tmp_path, read_content):
    with pytest.raises(ReadError, match=r"gone\.ply: No such file"):
        registry.read(tmp_path / "gone.ply")
    with pytest.raises(ReadError, match="is a directory"):
        registry.read(tmp_path)
    with pytest.raises(ReadError, match=r"unknown format; pointup reads \.ply"):
        read_content("cloud.dwg", "1 2 3")
    with pytest.raises(ReadError, match="is empty"):
        read_content("cloud.las", "")
    with pytest.raises(InputError, match="--columns"):
        read_content("cloud.xyz", "1 2 3", columns="x,y,y")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("old.ply", "already exists; --overwrite"),
        ("absent/new.ply", "does not exist"),
        ("new.dwg", "unknown format"),
        ("new.copc.laz", "COPC is read but not written; use new.laz"),
        ("new.obj", "OBJ is read but not written"),
        ("", "is a directory"),
        ("n" * 300 + ".ply", "cannot be written"),
    ],
)
def test_validate_output_rejects_invalid_path(name, cause, tmp_path):
    (tmp_path / "old.ply").write_text("old")
    with pytest.raises(WriteError, match=cause):
        registry.validate_output(tmp_path / name, overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["old.ply"]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_validate_output_rejects_input_path(link, scan, write_cloud, tmp_path):
    output = source = write_cloud(".ply", scan)[0]
    if link:
        link(source, output := tmp_path / "link.ply")
    with pytest.raises(WriteError, match="is the input"):
        registry.validate_output(output, overwrite=True, source=source)


def create_failing_function(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_validate_output_rejects_unwritable_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tempfile.TemporaryFile", create_failing_function(errno.EACCES)
    )  # a chmod would not stop root
    with pytest.raises(WriteError, match="Permission denied"):
        registry.validate_output(tmp_path / "new.ply", overwrite=False)


def test_validate_output_names_missing_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "pointup.io.e57", raising=False)
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.raises(MissingExtraError, match=r"\[e57\]"):
        registry.validate_output(tmp_path / "new.e57", overwrite=False)


def test_write_failure_leaves_only_previous_file(scan, write_cloud, monkeypatch):
    path, _ = write_cloud(".ply", scan.points[:5])
    monkeypatch.setattr("os.fsync", create_failing_function(errno.ENOSPC))
    with pytest.raises(WriteError, match="No space left"):
        registry.write(path, scan, overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert len(registry.read(path)) == 5


def test_write_overwrites_with_default_permissions(scan, write_cloud, tmp_path):
    path, _ = write_cloud(".ply", scan.points[:5])
    registry.write(path, scan, overwrite=True)
    (tmp_path / "ordinary").touch()
    assert len(registry.read(path)) == 200
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_write_rejects_non_finite_points(write_cloud):
    with pytest.raises(InputError, match="NaN"):
        write_cloud(".las", [[0, 0, np.nan]])


def test_get_writable_name_replaces_read_only_suffixes(tmp_path):
    names = ["a.copc.laz", "b.PTX", "c.obj", "d.pcd.bin", "e.LAZ", "._f.ply", "g.md"]
    for name in names:
        (tmp_path / name).touch()
    clouds = [name for name in names if registry.is_cloud_file(tmp_path / name)]
    assert list(map(registry.get_writable_name, clouds)) == ["a.laz", "b.pts", "c.ply", "d.pcd.bin", "e.LAZ"]


def test_registry_imports_format_libraries_lazily():
    code = "import sys, pointup.io.registry, pointup.crs; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"laspy", "lazrs", "lzf", "orjson", "pye57", "pyproj"} & set(loaded.split())
