"""Finding, splitting and reading the user's meshes and dense scans."""

import zipfile
import zlib
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from pointup.cloud import Array
from pointup.errors import InputError, ReadError
from pointup.io.mesh import is_mesh_file, read_mesh
from pointup.io.paths import list_files
from pointup.io.registry import is_cloud_file, read
from pointup.ops.kdtree import build_kdtree
from pointup.ops.mesh import Mesh
from pointup.ops.normals import estimate_normals
from pointup.ops.preprocess import build_inlier_graph
from pointup.ops.vectors import compute_lengths, dot
from pointup.upsampling.preprocess import preprocess_cloud

HDF5_SUFFIXES = {".h5", ".hdf5"}
DRACO_SUFFIX = ".drc"
NORMAL_NEIGHBOR_COUNT = 12
MIN_SCAN_POINT_COUNT = 16_384

type Categories = dict[str, list[Path]]  # files by top-level directory; "" for those beside the directories


def is_hdf5_file(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES


def is_training_mesh(path: Path) -> bool:
    return path.suffix.lower() == DRACO_SUFFIX or is_mesh_file(path)


def find_files(data: Path) -> list[Path]:
    """Return the files of the first kind present, so that the test meshes beside PU1K's patches are ignored.

    A zip archive of Draco meshes acts as a directory: its members have paths below its own.
    """
    if not data.exists():
        raise InputError(f"{data}: no such file or directory")
    if _is_archive(data):
        members = [data / name for name in _open_archive(data).namelist()]
        paths = [path for path in members if path.suffix.lower() == DRACO_SUFFIX and path.name[0] != "."]
    else:
        paths = list_files(data)
    for is_of_kind in (is_hdf5_file, is_training_mesh, is_cloud_file):
        if found := list(filter(is_of_kind, paths)):
            return found
    kinds = f"{DRACO_SUFFIX} meshes" if _is_archive(data) else "HDF5 patches, meshes or point clouds"
    raise InputError(f"{data}: holds no {kinds}")


def split_files(data: Path, validation_fraction: float) -> tuple[Categories, Categories]:
    """Return the training files and the validation files. Each category keeps at least one for training."""
    root = data if data.is_dir() or _is_archive(data) else data.parent
    categories: Categories = {}
    for path in sorted(find_files(data), key=lambda path: hash_name(path.relative_to(root).as_posix())):
        categories.setdefault("".join(path.parent.relative_to(root).parts[:1]), []).append(path)
    counts = {
        name: min(round(len(paths) * validation_fraction + 0.5), len(paths) - 1)
        for name, paths in categories.items()
    }
    training = {name: paths[counts[name] :] for name, paths in categories.items()}
    return training, {name: paths[: counts[name]] for name, paths in categories.items() if counts[name]}


def hash_name(name: str) -> int:
    return zlib.crc32(name.encode())


def read_training_mesh(path: Path) -> Mesh:
    """Read a mesh file, or a Draco mesh, which may be a member of an archive."""
    if path.suffix.lower() != DRACO_SUFFIX:
        return read_mesh(path)
    import DracoPy

    archive = next((parent for parent in path.parents if _is_archive(parent)), None)
    try:
        data = (
            _open_archive(archive).read(path.relative_to(archive).as_posix())
            if archive
            else path.read_bytes()
        )
        decoded = DracoPy.decode(data)
        mesh = Mesh(np.array(decoded.points, float), np.array(decoded.faces))
    except Exception as error:  # neither library has a base class for its errors
        raise ReadError(f"{path}: not a readable Draco mesh ({error})") from error
    if not mesh.compute_face_geometry()[1].sum() > 0:
        raise ReadError(f"{path}: holds no triangles")
    return mesh


def estimate_ground_truth(points: Array) -> Array:
    """Return (N, 7): each of the dense (N, 3) `points` with the normal and area that its neighbors imply."""
    distances, neighbors = build_kdtree(points).query(points, NORMAL_NEIGHBOR_COUNT + 1)
    areas = np.pi * distances[:, -1] ** 2 / (NORMAL_NEIGHBOR_COUNT + 0.5)
    return np.column_stack([points, estimate_normals(points[neighbors]), areas]).astype(np.float32)


def cut_dense_scan(path: Path, sample_count: int, rng: np.random.Generator) -> Array:
    """Return the `sample_count` points around a random one as an object in the unit sphere."""
    points = _read_inliers(path)
    offsets = points - points[rng.integers(len(points))]
    indices = np.argpartition(dot(offsets, offsets), min(sample_count, len(points) - 1))[:sample_count]
    offsets = rng.permutation(offsets[indices])
    return estimate_ground_truth(offsets / compute_lengths(offsets).max())


@lru_cache(maxsize=1)
def _read_inliers(path: Path) -> Array:
    cloud = read(path)
    if len(cloud) < MIN_SCAN_POINT_COUNT:
        raise InputError(f"{path}: a training scan needs {MIN_SCAN_POINT_COUNT:,} points, got {len(cloud):,}")
    return build_inlier_graph(preprocess_cloud(cloud, None).points, 1).points


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


@cache
def _open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ReadError(f"{path}: not a readable zip archive") from error
