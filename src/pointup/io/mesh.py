"""Mesh files: read as triangle meshes or as clouds of vertices, and written from trimesh."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import MissingExtraError, PointupError, ReadError, WriteError
from pointup.io.atomic import lock_output, validate_output_path, validate_overwrite, write_atomically
from pointup.io.columns import MESH_NOTE, Columns, WriteReport, columns_to_cloud, validate_point_count
from pointup.io.fields import NORMAL, RGB, XYZ
from pointup.io.paths import list_files
from pointup.io.precision import compute_float32_error, compute_rounding_tolerance
from pointup.io.text.rows import parse_numbers, read_nonblank_lines

if TYPE_CHECKING:  # imported on use: reading vertices needs neither trimesh nor numba
    from trimesh import Trimesh

    from pointup.ops.mesh import Mesh

MESH_SUFFIXES = (".ply", ".obj", ".off", ".stl", ".glb")
FLOAT32_SUFFIXES = (".stl", ".glb")
COLORLESS_SUFFIXES = (".off", ".stl")
STL_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute", "<u2")])


def is_mesh_file(path: Path) -> bool:
    """Return whether `path` has a mesh suffix and, if it is a PLY file, declares faces."""
    if path.suffix.lower() != ".ply":
        return path.suffix.lower() in MESH_SUFFIXES
    with path.open("rb") as file:
        return re.search(rb"element\s+face\s+0*[1-9]", file.read(1 << 16)) is not None


def find_meshes(root: Path) -> dict[str, Path]:
    """Find the meshes under the directory `root`, keyed by relative path. A file yields itself."""
    if not root.is_dir():
        return {root.name: root}
    paths = list(filter(is_mesh_file, list_files(root)))
    if not paths:
        raise ReadError(f"{root}: no meshes found ({', '.join(sorted(MESH_SUFFIXES))})")
    return {path.relative_to(root).as_posix(): path for path in paths}


def read_mesh(path: Path) -> "Mesh":
    """Read the vertices and triangles of a mesh file."""
    import trimesh

    from pointup.ops.mesh import Mesh

    if not path.is_file():
        raise ReadError(f"{path}: no such file")
    try:
        mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    except Exception as error:  # each of trimesh's parsers raises its own exceptions
        raise ReadError(f"{path}: not a readable mesh ({error})") from error
    if not mesh.area > 0:
        raise ReadError(f"{path}: holds no triangles")
    return Mesh(np.asarray(mesh.vertices), np.asarray(mesh.faces))


def read(path: Path) -> PointCloud:
    """Read the vertices of an OBJ, OFF or STL file as a cloud, at full precision and in file order."""
    columns, has_faces = {".obj": _read_obj, ".off": _read_off, ".stl": _read_stl}[path.suffix.lower()](path)
    return columns_to_cloud(columns, [MESH_NOTE] if has_faces else [])


def write_mesh(path: str | os.PathLike[str], mesh: "Trimesh", *, overwrite: bool = False) -> tuple[str, ...]:
    """Write `mesh` atomically. Return notes on what the format could not keep."""
    path = Path(path)
    suffix, colors = path.suffix.lower(), _get_vertex_colors(mesh)
    validate_mesh_output(path, overwrite)
    validate_mesh_precision(path, mesh.vertices)
    with lock_output(path), write_atomically(path) as temporary_path:
        if suffix == ".ply":
            _write_ply(temporary_path, mesh, colors)
        elif suffix in FLOAT32_SUFFIXES:
            mesh.export(temporary_path)
        else:  # 17 significant digits of the extent, which is all that float64 holds
            extent = np.ptp(mesh.vertices, axis=0).max()
            mesh.export(temporary_path, digits=max(17 - int(np.log10(extent)), 1))
        validate_overwrite(path, overwrite)  # another process may have created it meanwhile
    is_dropped = {
        "color": colors is not None and suffix in COLORLESS_SUFFIXES,
        "the CRS": mesh.metadata.get("crs"),
    }
    return WriteReport([name for name in is_dropped if is_dropped[name]]).format_notes(suffix)


def validate_mesh_output(path: Path, overwrite: bool, source: Path | None = None) -> None:
    """Raise WriteError unless a mesh made from `source` can be written to `path`."""
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise WriteError(f"{path}: a mesh is written to a file that ends in {', '.join(MESH_SUFFIXES)}")
    validate_output_path(path, overwrite, source)


def validate_mesh_precision(path: Path, points: Array) -> None:
    """Raise WriteError if the format of `path` would round the (N, 3) `points` noticeably."""
    if path.suffix.lower() not in FLOAT32_SUFFIXES or not len(points):
        return
    if (error := compute_float32_error(points)) > compute_rounding_tolerance(points):
        raise WriteError(
            f"{path}: this format has 32-bit coordinates, which would move points by up to {error:.2g};"
            " use .ply or .obj"
        )


def import_open3d() -> Any:
    """Import Open3D, or raise an error that says how to install it."""
    try:
        import open3d
    except ModuleNotFoundError as error:
        raise MissingExtraError("meshing", "mesh") from error
    except (ImportError, OSError) as error:
        raise PointupError(
            f"Open3D cannot be loaded ({error}); on Debian or Ubuntu, apt install libegl1 libgl1 libusb-1.0-0"
        ) from error
    return open3d


def _read_obj(path: Path) -> tuple[Columns, bool]:
    lines = _read_statements(path)
    table = parse_numbers(_find_arguments("v", lines))
    if len(table) == 0:
        raise ReadError("has no vertices: no line starts with 'v'")
    columns = dict(zip(XYZ + RGB if table.shape[1] >= 6 else XYZ, table.T, strict=False))
    has_faces = bool(_find_arguments("f", lines))
    # With faces, normals are indexed per face corner and not per vertex.
    if not has_faces and len(normals := _find_arguments("vn", lines)) == len(table):
        columns |= zip(NORMAL, parse_numbers(normals, 3).T, strict=True)
    return columns, has_faces


def _read_off(path: Path) -> tuple[Columns, bool]:
    first_line, *lines = _read_statements(path) or [""]
    match = re.fullmatch(r"(?:ST)?(C?)(N?)OFF\s*([\d\s]*)", first_line)
    if match is None:
        raise ReadError("is not a text OFF file: it does not start with 'OFF'")
    has_color, has_normal, counts = match.groups()  # ModelNet has the counts on the first line
    vertex_count, face_count = map(int, (counts or lines.pop(0)).split()[:2])
    validate_point_count(vertex_count, len(lines))
    names = XYZ + (NORMAL if has_normal else ()) + (RGB if has_color else ())
    return dict(zip(names, parse_numbers(lines[:vertex_count]).T, strict=False)), face_count > 0


def _read_stl(path: Path) -> tuple[Columns, bool]:
    data = path.read_bytes()
    if data.lstrip()[:5].lower() == b"solid" and b"\0" not in data:  # binary files may start so too
        if b"endsolid" not in data[-1000:].lower():
            raise ReadError("truncated: it does not end with 'endsolid'")
        vertices = parse_numbers(_find_arguments("vertex", _read_statements(path)), 3)
    else:
        face_count = int.from_bytes(data[80:84], "little")
        validate_point_count(
            3 * face_count, 3 * ((len(data) - 84) // STL_TRIANGLE_DTYPE.itemsize), exact=True
        )
        vertices = np.frombuffer(data, STL_TRIANGLE_DTYPE, face_count, 84)["vertices"].reshape(-1, 3)
    _, first_indices = np.unique(vertices, axis=0, return_index=True)  # each triangle repeats its vertices
    return dict(zip(XYZ, vertices[np.sort(first_indices)].T, strict=True)), True


def _read_statements(path: Path) -> list[str]:
    """Read the lines of a text mesh, without comments and blank lines."""
    with path.open("rb") as file:
        return [text for line in read_nonblank_lines(file) if (text := line.partition("#")[0].strip())]


def _find_arguments(keyword: str, lines: list[str]) -> list[str]:
    """Return the remainder of each line that starts with `keyword`."""
    prefixes = tuple(word + space for word in (keyword, keyword.upper()) for space in " \t")
    return [line[len(keyword) :] for line in lines if line.startswith(prefixes)]


def _get_vertex_colors(mesh: "Trimesh") -> Array | None:
    from trimesh.visual import ColorVisuals

    visual = mesh.visual
    return visual.vertex_colors[:, :3] if isinstance(visual, ColorVisuals) and visual.defined else None


def _write_ply(path: Path, mesh: "Trimesh", colors: Array | None) -> None:
    """Write with Open3D, since trimesh writes float32."""
    open3d = import_open3d()
    open3d_mesh = open3d.geometry.TriangleMesh(
        open3d.utility.Vector3dVector(np.array(mesh.vertices)),
        open3d.utility.Vector3iVector(np.array(mesh.faces, np.int32)),
    )
    if colors is not None:
        open3d_mesh.vertex_colors = open3d.utility.Vector3dVector(colors / 255)
    open3d.io.write_triangle_mesh(path, open3d_mesh)
    # Open3D reports success even on a full disk. Three doubles a vertex; a count and three indices a face.
    with path.open("rb") as file:
        header, terminator, _ = file.read(1000).partition(b"end_header\n")
    body_size = (24 if colors is None else 27) * len(mesh.vertices) + 13 * len(mesh.faces)
    if path.stat().st_size < len(header + terminator) + body_size:
        raise WriteError(f"{path.name}: the whole file could not be written; the disk may be full")
