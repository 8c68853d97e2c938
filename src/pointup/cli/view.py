"""The `pointup view` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pointup.cli.options import Columns, Overwrite, Threads, parse_numbers
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import escape_unprintable, print_report, show_progress
from pointup.errors import InputError, ReadError

if TYPE_CHECKING:
    from pointup.viewing.colors import ColorMode
    from pointup.viewing.scene import Geometry


def view(
    input_paths: Annotated[
        list[Path], Argument(metavar="FILE", help="Clouds or meshes in the same coordinates.")
    ],
    output: Annotated[
        Path | None, Option(metavar="PATH", help="A .png or .html file. [default: open the browser]")
    ] = None,
    color: Annotated[
        str,
        Option(metavar="MODE", help="auto, rgb, height, intensity, class, new, uncertainty, plain or error."),
    ] = "auto",
    mesh: Annotated[Path | None, Option(metavar="PATH", help="Color by distance to this surface.")] = None,
    bounds: Annotated[
        str | None, Option(metavar="XMIN,YMIN,XMAX,YMAX", help="Show only this region.")
    ] = None,
    up: Annotated[str | None, Option(metavar="AXIS", help="x, y, z, -x, -y or -z.")] = None,
    turn: Annotated[float | None, Option(metavar="DEGREES", help="Azimuth around the up axis.")] = None,
    tilt: Annotated[
        float | None, Option(metavar="DEGREES", help="Elevation; 90 looks straight down.")
    ] = None,
    zoom: Annotated[float, Option(metavar="FACTOR", help="Above 1 is closer.")] = 1.0,
    point_size: Annotated[float, Option(metavar="FACTOR", help="Above 1 is larger.")] = 1.0,
    ceiling: Annotated[
        bool | None,
        Option(help="Keep or remove the top. [default: remove it from an indoor scan]", show_default=False),
    ] = None,
    size: Annotated[int, Option(metavar="PIXELS", help="The width of each panel of an image.")] = 800,
    threads: Threads = None,
    columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Render clouds and meshes from one camera, as an image or a web page."""
    from pointup.io.atomic import lock_output
    from pointup.viewing import Camera, viewer

    camera, color_mode = Camera(up, turn, tilt, zoom, point_size, ceiling), _resolve_color_mode(color, mesh)
    region = parse_numbers("--bounds", bounds, float, "four numbers, XMIN,YMIN,XMAX,YMAX", 4)
    viewer.validate_view_options(output, color_mode, size, overwrite)
    has_unique_names = len({path.name for path in input_paths}) == len(input_paths)
    with lock_output(output) if output else nullcontext(), show_progress() as update_progress:
        geometries = {}
        for index, path in enumerate(input_paths):
            update_progress(f"reading {path.name}", index / (len(input_paths) + 1))
            name = escape_unprintable(path.name if has_unique_names else str(path))
            geometries[name] = _read_geometry(path, columns)
        update_progress("rendering", len(input_paths) / (len(input_paths) + 1))
        output = viewer.view(
            geometries,
            output,
            color=color_mode,
            camera=camera,
            bounds=region,
            size=size,
            threads=threads,
            overwrite=overwrite,
        )
    descriptions = (f"{geometry.description} of {name}" for name, geometry in geometries.items())
    print_report(f"{output}: {', '.join(descriptions)}")


def _read_geometry(path: Path, columns: str | None) -> "Geometry":
    import numpy as np

    from pointup.cloud import PointCloud
    from pointup.io.mesh import is_mesh_file, read_mesh
    from pointup.io.registry import is_cloud_file, read
    from pointup.viewing.scene import Geometry

    if not (path.is_file() and is_mesh_file(path)):
        return Geometry(read(path, columns=columns))
    try:
        vertices, faces = read_mesh(path)
    except ReadError:  # an OBJ or OFF file may hold only points
        if not is_cloud_file(path):
            raise
        return Geometry(read(path, columns=columns))
    # The cloud reader adds the vertices' attributes, if it lists the vertices in the same order.
    if is_cloud_file(path) and np.array_equal((cloud := read(path, columns=columns)).points, vertices):
        return Geometry(cloud, faces)
    return Geometry(PointCloud(vertices), faces)


def _resolve_color_mode(color: str, mesh_path: Path | None) -> "ColorMode":
    if mesh_path is None:
        if color == "error":
            raise InputError("--color error needs --mesh, the true surface")
        return color
    if color not in ("auto", "error"):
        raise InputError(f"--mesh colors by error, so it cannot be combined with --color {color}")
    from pointup.io.mesh import read_mesh
    from pointup.ops.mesh_bvh import compute_point_mesh_distance

    mesh = read_mesh(mesh_path)
    return lambda points: compute_point_mesh_distance(points, mesh)[0]
