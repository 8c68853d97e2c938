"""Seeded properties: no format changes a value without saying so, and no row changes another."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pointup.cloud import PointCloud
from pointup.errors import WriteError
from pointup.io import registry
from pointup.io.color import convert_to_rgb8

NAMED = [".ply", ".pcd", ".las", ".laz", ".e57", ".csv", ".xyz", ".npz"]
POSITIONAL = [".pts", ".npy", ".bin"]
DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8", "f4", "f8", "O"]
NAMES = [
    *("uncertainty", "intensity", "classification", "gps_time", "return_number", "returnIndex", "timeStamp"),
    *("a b", "a_b", "a..0", "a[x]", "a[y]", "höhe", "h\udcf6he", "=1+1", "_", "n" * 40, "n" * 41),
    *("x", "X", "red", "rgb", "alpha", "nx", "normal_x", "NormalX", "Intensity", "pointup_intensity", "crs"),
]
WORDS = ["oak", "old ash", ' "a", b; c|d ', "B\udce4ume", "", "#1", "two\nlines", "007"]
ROW_COUNT = 40
SEEDED = settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])


def create_values(rng, dtype):
    if dtype == "O":
        return np.array([*rng.choice(WORDS, ROW_COUNT - 1), "oak"], object)
    if dtype[0] == "f":
        return (rng.normal(size=ROW_COUNT) * 10.0 ** rng.integers(-3, 9)).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(*rng.choice(np.array([(1, 6), (limits.min, limits.max)], dtype)), ROW_COUNT, dtype)


def convert_cloud(cloud, path):
    notes = "\n".join(registry.write(path, cloud, overwrite=True))
    hint = notes.partition("--columns ")[2].partition("\n")[0]
    return registry.read(path, columns=hint or None), notes


def assert_kept_or_reported(expected, actual, notes):
    """Each field is unchanged under its name or a reported one, or is reported as dropped or converted."""
    dropped = notes.partition("cannot store them: ")[2].split(", ")
    for name, values in expected.attributes.items():
        printed_name = name.encode(errors="backslashreplace").decode()
        written_name = notes.partition(f"{name!r} is written as ")[2].partition("\n")[0]
        if printed_name in dropped or (written_name and written_name in dropped):
            assert not np.array_equal(actual.attributes.get(name), values), name
        elif name == "color":
            assert_array_equal(convert_to_rgb8(actual.attributes[name]), convert_to_rgb8(values))
        elif f"{name!r} is written as" in notes or (name.startswith("=") and "formula" in notes):
            offsets = (0, 1) if name == "returnIndex" else (0,)
            candidates = [values + np.int16(offset) if offset else values for offset in offsets]
            assert any(
                is_equal(other, candidate) for other in actual.attributes.values() for candidate in candidates
            ), name
        elif not any(f"{name} is {change}" in notes for change in ("rounded", "mapped")):
            # These spellings are read as the standard field, if the file has no other.
            standard_name = {"Intensity": "intensity"}.get(name, name)
            assert is_equal(actual.attributes.get(name, actual.attributes.get(standard_name)), values), (
                name,
                notes,
            )


def is_equal(actual, expected):
    if actual is None or actual.shape != expected.shape:
        return False
    # Text has the shortest digits of a float32, and a column of large ones is read as integers.
    if expected.dtype == np.float32 and actual.dtype.kind in "fiu":
        actual = actual.astype(np.float32)
    return actual.tolist() == expected.tolist()


@pytest.mark.parametrize("first_suffix", NAMED + POSITIONAL)
@SEEDED
@given(
    second_suffix=st.sampled_from(NAMED + POSITIONAL),
    fields=st.dictionaries(st.sampled_from(NAMES), st.sampled_from(DTYPES), max_size=5),
    vectors=st.sets(st.sampled_from(["color", "normal", "feature"])),
    seed=st.integers(0, 2**32),
)
def test_format_pair_keeps_fields_or_reports_them(
    first_suffix, tmp_path_factory, second_suffix, fields, vectors, seed
):
    rng = np.random.default_rng(seed)
    attributes = {
        name: create_values(rng, "f4" if dtype == "O" and name.lower() == "intensity" else dtype)
        for name, dtype in fields.items()
    }
    normals = rng.normal(size=(ROW_COUNT, 3))
    all_vectors = {
        "color": rng.integers(0, 256, (ROW_COUNT, 3), np.uint8),
        "normal": (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32),
        "feature": rng.integers(-99, 99, (ROW_COUNT, 2), np.int16),
    }
    cloud = PointCloud(
        rng.integers(-999, 999, (ROW_COUNT, 3)) / 8,
        attributes | {name: all_vectors[name] for name in sorted(vectors)},
    )
    for suffix in (first_suffix, second_suffix):
        actual, notes = convert_cloud(cloud, tmp_path_factory.getbasetemp() / f"pair{suffix}")
        assert_allclose(actual.points, cloud.points, rtol=0, atol=1e-12)
        assert_kept_or_reported(cloud, actual, notes)
        cloud = actual


def test_text_column_named_like_one_component_stays_text(tmp_path):
    (tmp_path / "table.csv").write_text("x,y,z,nx\n1,2,3,oak\n4,5,6,ash\n")
    assert registry.read(tmp_path / "table.csv").attributes["nx"].tolist() == ["oak", "ash"]


@pytest.mark.parametrize("suffix", NAMED)
def test_round_trip_keeps_uncertainty(suffix, scan, rng, write_cloud):
    expected = rng.random(200, np.float32)
    path, notes = write_cloud(suffix, PointCloud(scan.points, {"uncertainty": expected}))
    assert "uncertainty" not in notes
    assert_array_equal(registry.read(path).attributes["uncertainty"].astype(np.float32), expected)


@pytest.mark.parametrize("suffix", NAMED + POSITIONAL)
@settings(SEEDED, max_examples=15)
@given(
    has_names=st.booleans(),
    max_color_value=st.sampled_from([1, 255]),
    column=st.integers(0, 9),
    value=st.sampled_from([np.nan, np.inf, 1e30, -3.4028235e38, -9999, -1, 1.001, 256, 70_000]),
)
def test_corrupt_value_changes_no_other_row(
    suffix, tmp_path_factory, has_names, max_color_value, column, value
):
    rng, directory = np.random.default_rng(0), tmp_path_factory.getbasetemp()
    normals = rng.normal(size=(100, 3))
    colors = (rng.integers(0, 200, (100, 1)) + rng.integers(0, 50, (100, 3))) / 255 * max_color_value
    table = np.c_[
        rng.integers(-999, 999, (100, 3)) / 8,
        rng.integers(0, 2000, 100),
        colors,
        normals / np.linalg.norm(normals, axis=1, keepdims=True),
    ]
    header = "x,y,z,intensity,r,g,b,nx,ny,nz" * has_names

    def convert_table():
        np.savetxt(directory / "input.csv", table, "%.7g", ",", header=header, comments="")
        return convert_cloud(registry.read(directory / "input.csv"), directory / f"output{suffix}")[0]

    expected = convert_table()
    table[-1, column] = value
    actual = convert_table().select(slice(99))
    assert_allclose(actual.points, expected.points[:99], rtol=0, atol=1e-9)
    for name, values in expected.attributes.items():
        assert_array_equal(actual.attributes[name], values[:99], name)


@pytest.mark.parametrize("outlier", [1e30, -3.4e38, 1e9])
def test_las_rejects_outlier_that_would_round_the_rest(outlier, scan, write_cloud):
    with pytest.raises(WriteError, match="units from the rest"):
        write_cloud(".las", np.vstack([scan.points, [0, 0, outlier]]))
