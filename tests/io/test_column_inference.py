"""Columns without names: bare text, NumPy arrays and .bin files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.errors import ReadError
from pointup.io import registry


@pytest.fixture
def blocks(rng, scan):
    brightness = rng.integers(0, 200, (200, 1))
    return {
        "xyz": scan.points,
        "intensity": rng.random((200, 1)),
        "color": brightness + rng.integers(0, 50, (200, 3)),
        "fractions": scan.attributes["color"] / np.float32(255),
        "normal": scan.attributes["normal"],
        "zeros": np.zeros((200, 3)),
        "bytes": rng.integers(0, 256, (200, 1)),
        "label": rng.choice([2, 6], (200, 1)),
        "ring": np.arange(200)[:, None] % 32,
    }


@pytest.mark.parametrize(
    ("suffix", "dump", "parse"), [(".xyz", np.savetxt, np.loadtxt), (".npy", np.save, np.load)]
)
@pytest.mark.parametrize(
    ("layout", "attributes"),
    [
        ("xyz", []),
        ("xyz intensity", ["intensity"]),
        ("xyz label", ["column_4"]),
        ("xyz color", ["color"]),
        ("xyz fractions", ["color"]),
        ("xyz normal", ["normal"]),
        ("xyz zeros", []),
        ("xyz bytes color", ["intensity", "color"]),
        ("xyz color label", ["color", "column_7"]),
        ("xyz normal color", ["normal", "color"]),
        ("xyz intensity color normal", ["intensity", "color", "normal"]),
        ("xyz label label label", ["column_4", "column_5", "column_6"]),
    ],
)
def test_inferred_columns_round_trip(
    suffix, dump, parse, layout, attributes, blocks, tmp_path, write_cloud, add_generated_points
):
    table = np.hstack([blocks[name] for name in layout.split()])
    dump(tmp_path / f"a{suffix}", table)
    cloud = registry.read(tmp_path / f"a{suffix}")
    assert list(cloud.attributes) == attributes
    path, notes = write_cloud(suffix, add_generated_points(cloud))
    assert_array_equal(parse(path)[:200].astype("f4"), table.astype("f4"))
    assert_array_equal(parse(path)[:200, :3], table[:, :3])
    assert list(registry.read(path).attributes) == attributes
    assert notes.endswith("them: synthetic")
    assert b"#" not in path.read_bytes()[:9]


@pytest.mark.parametrize(
    ("layout", "attributes"),
    [
        ("xyz", []),
        ("xyz intensity", ["intensity"]),
        ("xyz bytes", ["intensity"]),
        ("xyz bytes ring", ["intensity", "ring"]),
        ("xyz color", ["color"]),
    ],
)
def test_bin_layout_is_inferred_from_contents(
    layout, attributes, blocks, read_content, write_cloud, add_generated_points
):
    data = np.hstack([blocks[name][:180] for name in layout.split()]).astype("<f4").tobytes()
    cloud = read_content("a.bin", data)
    assert (len(cloud), list(cloud.attributes)) == (180, attributes)
    written = write_cloud(".bin", add_generated_points(cloud))[0].read_bytes()
    assert written.startswith(data)
    assert len(written) == 2 * len(data)


def test_bin_ambiguous_layout_needs_hint(rng, read_content):
    data = rng.random(1200, np.float32).tobytes()
    with pytest.raises(ReadError, match=r"x,y,z or x,y,z,intensity.*--columns"):
        read_content("a.bin", data)
    assert len(read_content("a.bin", data, columns="x,y,z")) == 400
    assert len(read_content("kitti_a.bin", data)) == 300


@pytest.mark.parametrize(
    ("layout", "dtype"), [("xyz", "<f8"), ("xyz normal", "<f4"), ("xyz normal label", "<f4")]
)
def test_bin_rejects_unknown_layout(layout, dtype, blocks, read_content):
    table = np.tile(np.hstack([blocks[name] for name in layout.split()]), (30, 1))
    with pytest.raises(ReadError, match="--columns"):
        read_content("a.bin", table.astype(dtype).tobytes())


@pytest.mark.parametrize("missing", [1, 4, 8])
def test_bin_rejects_truncated_sweep(missing, blocks, read_content):
    table = np.tile(np.hstack([blocks["xyz"], blocks["intensity"]]), (10, 1))
    with pytest.raises(ReadError, match=r"truncated|unless it is truncated"):
        read_content("a.bin", table.astype("<f4").tobytes()[:-missing])


def test_npy_drops_and_counts_nan_pixels(scan, tmp_path):
    image = scan.points.reshape(10, 20, 3).copy()
    image[0, :5] = np.nan
    np.save(tmp_path / "a.npy", image)
    cloud = registry.read(tmp_path / "a.npy")
    assert_array_equal(cloud.points, scan.points[5:])
    assert "5 of 200" in cloud.notes[-1]


def test_read_accepts_other_array_layouts(scan, tmp_path, write_cloud):
    np.save(tmp_path / "across.npy", scan.points.T)
    np.save(tmp_path / "records.npy", np.rec.fromarrays(scan.points.T, names="X,Y,Z"))
    np.savez_compressed(tmp_path / "one.npz", scan.points)
    np.savez(tmp_path / "axes.npz", **dict(zip("xyz", scan.points.T, strict=True)))
    for path in list(tmp_path.iterdir()):
        assert_array_equal(registry.read(path).points, scan.points)
    assert np.load(write_cloud(".npy", registry.read(tmp_path / "records.npy"))[0]).dtype.names == (
        "X",
        "Y",
        "Z",
    )


def test_npz_arrays_become_attributes_or_are_reported(scan, tmp_path):
    np.savez(tmp_path / "a.npz", xyz=scan.points, normals=scan.attributes["normal"], pose=np.eye(4))
    cloud = registry.read(tmp_path / "a.npz")
    assert list(cloud.attributes) == ["normal"]
    assert "'pose'" in cloud.notes[0]


@pytest.mark.parametrize(("array", "cause"), [(np.array([{}]), "pickled"), (np.zeros(9), r"shape \(9,\)")])
@pytest.mark.parametrize(("name", "dump"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_read_rejects_unsupported_arrays(array, cause, name, dump, tmp_path):
    dump(tmp_path / name, array)
    with pytest.raises(ReadError, match=cause):
        registry.read(tmp_path / name)


def test_bin_reads_colors_in_255ths(blocks, read_content, write_cloud):
    data = np.hstack([blocks["xyz"], blocks["fractions"]]).astype("<f4").tobytes()
    cloud = read_content("a.bin", data)
    assert_array_equal(cloud.attributes["color"], np.round(blocks["fractions"] * 255))
    assert write_cloud(".bin", cloud)[0].read_bytes() == data


@pytest.mark.parametrize("score_count", [4, 8, 12])
def test_bin_name_does_not_override_contents(score_count, rng, read_content):
    table = np.c_[
        rng.uniform(-40, 40, (3000, 2)), rng.normal(-1.7, 0.02, 3000), rng.random((3000, 1 + score_count))
    ]
    with pytest.raises(ReadError, match="--columns"):
        read_content("kitti_painted.bin", table.astype("<f4").tobytes())


def test_columns_option_takes_list(read_content):
    cloud = read_content("a.xyz", "1 2 3 4\n", columns=["y", "x", "z", "time, s"])
    assert (cloud.points.tolist(), list(cloud.attributes)) == ([[2, 1, 3]], ["time, s"])
