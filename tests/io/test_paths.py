from pathlib import Path

import pytest

from pointup.errors import WriteError
from pointup.io.paths import pair_files


@pytest.fixture(autouse=True)
def input_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.laz", "north/a.laz", "north/2024/b.ptx", ".cache/c.ply", "notes.md"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()


def list_outputs(output_directory, overwrite=False):
    return [path.as_posix() for _, path in pair_files(Path("in"), Path(output_directory), overwrite)]


def test_pair_files_mirrors_tree_without_creating_it():
    assert list_outputs("out") == ["out/a.laz", "out/north/2024/b.pts", "out/north/a.laz"]
    assert not Path("out").exists()


def test_pair_files_skips_earlier_outputs_inside_input():
    Path("in/dense").mkdir()
    Path("in/dense/a.laz").touch()
    expected = ["in/dense/a.laz", "in/dense/north/2024/b.pts", "in/dense/north/a.laz"]
    assert list_outputs("in/dense", overwrite=True) == expected


@pytest.mark.parametrize(
    ("existing", "cause"), [("out/north/a.laz", "already exists"), ("out/north", "is a file")]
)
def test_pair_files_validates_nested_outputs(existing, cause):
    Path(existing).parent.mkdir(parents=True)
    Path(existing).touch()
    with pytest.raises(WriteError, match=cause):
        list_outputs("out")


def test_pair_files_never_overwrites_another_input():
    Path("in/in").mkdir()
    Path("in/in/a.laz").touch()
    with pytest.raises(WriteError, match="is the input"):
        list_outputs(".", overwrite=True)
