"""An output has one writer, keeps its permissions, and leaves no temporary files."""

import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointup.errors import WriteError
from pointup.io import registry
from pointup.io.atomic import lock_output, remove_temporary_files, write_atomically

WRITER = """
import pathlib, sys
from pointup.io.atomic import lock_output, write_atomically
path = pathlib.Path(sys.argv[1])
with lock_output(path), write_atomically(path) as temporary_path:
    temporary_path.write_text("partial")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
@pytest.mark.parametrize("expected", [0o600, 0o640, 0o666])
def test_overwrite_keeps_mode(expected, write_cloud):
    path, _ = write_cloud(".ply", np.eye(3))
    path.chmod(expected)
    registry.write(path, np.zeros((5, 3)), overwrite=True)
    assert len(registry.read(path)) == 5
    assert stat.S_IMODE(path.stat().st_mode) == expected


def test_interrupt_leaves_no_files_or_new_directories(tmp_path):
    def write_until_interrupted(path):
        with lock_output(path), write_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_until_interrupted(tmp_path / "new/deep/a.ply")
    assert not list(tmp_path.iterdir())


def test_lock_is_reentrant_and_excludes_other_threads(tmp_path):
    with lock_output(tmp_path / "a.ply"), ThreadPoolExecutor(1) as executor:
        with pytest.raises(WriteError, match="another run is writing"):
            executor.submit(registry.write, tmp_path / "a.ply", np.eye(3)).result()
        executor.submit(registry.write, tmp_path / "b.ply", np.eye(3)).result()
        registry.write(tmp_path / "a.ply", np.eye(3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ply", "b.ply"]


def test_lock_excludes_live_process_and_cleans_up_after_killed_one(tmp_path):
    path = tmp_path / "a.ply"
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(WriteError, match="another run is writing"):
            registry.write(path, np.eye(3))
        writer.kill()
    assert list(tmp_path.glob(".pointup-*/a.ply"))
    registry.write(path, np.eye(3))
    assert list(tmp_path.iterdir()) == [path]


def test_remove_temporary_files_works_without_unwinding(tmp_path):
    def write_and_remove():
        with lock_output(tmp_path / "a.ply"), write_atomically(tmp_path / "a.ply") as temporary_path:
            temporary_path.write_text("partial")
            remove_temporary_files()
            assert not list(tmp_path.iterdir())

    with pytest.raises(FileNotFoundError):
        write_and_remove()
