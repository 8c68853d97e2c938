"""Benchmark data on disk, so that other tools can be scored on the same samples.

Each kind of input has the directory layout of the PU1K test set:

    even/input_2048/input_2048/NAME.xyz
    even/input_2048/gt_8192/NAME.xyz
    even/input_2048/output_8192/NAME.xyz    written by another tool, under a root of its own
    normalized_meshes/NAME.off
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from pointup.cloud import Array
from pointup.errors import InputError
from pointup.io.atomic import validate_overwrite
from pointup.io.mesh import write_mesh
from pointup.io.registry import is_cloud_file, read, write

if TYPE_CHECKING:
    from pointup.evaluation.benchmark import Sample, Setting


class DatasetWriter:
    """Writes each sample that it is called with. Conflicts are reported before any file is written."""

    def __init__(
        self, root: Path, mesh_names: Iterable[str], settings: Sequence["Setting"], overwrite: bool
    ) -> None:
        self._root, self._overwrite = root, overwrite
        self._stems = _assign_stems(mesh_names)
        self._pending_paths = {
            path for name in self._stems for setting in settings for path in self._get_paths(name, setting)
        }
        for path in sorted(self._pending_paths):
            validate_overwrite(path, overwrite)

    def __call__(self, sample: "Sample") -> None:
        from trimesh import Trimesh  # slow to import

        input_path, truth_path, mesh_path = self._get_paths(sample.mesh_name, sample.setting)
        for path, points in [(input_path, sample.input_points), (truth_path, sample.ground_truth)]:
            if self._claim_path(path):
                write(path, points, overwrite=self._overwrite)
        if self._claim_path(mesh_path):
            write_mesh(mesh_path, Trimesh(*sample.mesh, process=False), overwrite=self._overwrite)

    def _claim_path(self, path: Path) -> bool:
        """Return whether `path` is still to be written. Several settings share each input and mesh."""
        if path not in self._pending_paths:
            return False
        self._pending_paths.remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return True

    def _get_paths(self, mesh_name: str, setting: "Setting") -> tuple[Path, Path, Path]:
        directory, stem = _get_setting_directory(self._root, setting), self._stems[mesh_name]
        return (
            directory / f"input_{setting.points}" / f"{stem}.xyz",
            directory / f"gt_{setting.output_count}" / f"{stem}.xyz",
            self._root / "normalized_meshes" / f"{stem}.off",
        )


class PredictionReader:
    """Reads another tool's output for each sample that it is called with. All must exist from the start."""

    def __init__(self, root: Path, mesh_names: Iterable[str], settings: Sequence["Setting"]) -> None:
        stems = _assign_stems(mesh_names)
        self._paths: dict[tuple[str, Setting], Path] = {}
        for setting in settings:
            directory = _get_setting_directory(root, setting) / f"output_{setting.output_count}"
            paths = index_files_by_stem(directory, is_cloud_file, stems.values())
            self._paths |= {(name, setting): paths[stem] for name, stem in stems.items()}

    def __call__(self, sample: "Sample") -> Array:
        path, expected_count = self._paths[sample.mesh_name, sample.setting], sample.setting.output_count
        points = read(path).points
        if len(points) != expected_count:  # more points would lower the Chamfer distance
            raise InputError(f"{path}: expected {expected_count:,} points, got {len(points):,}")
        return points


def index_files_by_stem(
    directory: Path, predicate: Callable[[Path], bool], required_stems: Iterable[str] = ()
) -> dict[str, Path]:
    """Map stems to the files of `directory` that satisfy `predicate`, which must include `required_stems`."""
    if not directory.is_dir():
        raise InputError(f"{directory}: expected a directory of files to score")
    paths: dict[str, Path] = {}
    for path in filter(predicate, sorted(directory.glob("[!.]*"))):
        if paths.setdefault(path.stem, path) != path:
            raise InputError(f"{paths[path.stem]} and {path} have the same stem; keep only one")
    if not paths:
        raise InputError(f"{directory}: contains no files to score")
    if missing_stems := sorted(set(required_stems) - paths.keys()):
        raise InputError(f"{directory}: has no file for {missing_stems[0]} ({len(missing_stems)} missing)")
    return paths


def _get_setting_directory(root: Path, setting: "Setting") -> Path:
    kind = f"noise_{setting.input.removesuffix('%')}" if setting.input.endswith("%") else setting.input
    return root / kind / f"input_{setting.points}"


def _assign_stems(mesh_names: Iterable[str]) -> dict[str, str]:
    """Map relative paths such as "cad/bolt.ply" to file stems such as "cad_bolt"."""
    stems, names_by_stem = {}, dict[str, str]()
    for name in mesh_names:
        stems[name] = stem = "_".join(PurePosixPath(name).with_suffix("").parts)
        # Some file systems ignore case.
        if (other_name := names_by_stem.setdefault(stem.casefold(), name)) != name:
            raise InputError(
                f"the meshes {other_name} and {name} would share the file name {stem}; rename one"
            )
    return stems
