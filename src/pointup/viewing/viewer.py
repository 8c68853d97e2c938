"""The `view` function, and the HTML output that it writes."""

import json
import os
import tempfile
import webbrowser
from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError, WriteError
from pointup.io.atomic import validate_output_path, validate_overwrite, write_atomically
from pointup.ops.mesh import Mesh
from pointup.resources import resolve_thread_count
from pointup.upsampling.config import parse_bounds
from pointup.viewing.camera import Camera
from pointup.viewing.colors import ColorMode, validate_color_mode
from pointup.viewing.image import render_image
from pointup.viewing.scene import Geometry, Scene, build_scene

if TYPE_CHECKING:
    from trimesh import Trimesh

# Width of one image panel, in pixels.
DEFAULT_PANEL_WIDTH, MIN_PANEL_WIDTH, MAX_PANEL_WIDTH = 800, 100, 4000
# Per cloud: several points for each pixel of an image, and 24 MB of HTML plus 6 MB for each color mode.
MAX_IMAGE_POINTS, MAX_HTML_POINTS = 3_000_000, 1_500_000
MAX_HTML_TRIANGLES = 5_000_000  # meshes are not simplified, and this many take about 150 MB


def view(
    clouds: Mapping[str, "PointCloud | ArrayLike | Trimesh | Geometry"],
    output: str | os.PathLike[str] | None = None,
    *,
    color: ColorMode = "auto",
    camera: Camera | None = None,
    bounds: Sequence[float] | None = None,
    size: int = DEFAULT_PANEL_WIDTH,
    threads: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Render clouds from one camera, and return the path of the file written.

    Args:
        clouds: Point clouds, (N, 3) arrays or trimesh meshes in one coordinate system, by display name.
        output: A .png or .html path. If None, a temporary HTML file opens in the browser.
        color: One of `COLOR_MODES`, or a function from (N, 3) points to their (N,) errors.
        camera: View settings. Those left unset are estimated from the clouds.
        bounds: (xmin, ymin, xmax, ymax) of the region to show, in the clouds' coordinates.
        size: Width of each panel of an image, in pixels.
        threads: CPU threads for the panels of an image; every core by default.
        overwrite: Whether to replace an existing `output`.
    """
    path = None if output is None else Path(output)
    validate_view_options(path, color, size, overwrite)
    is_image = path is not None and path.suffix.lower() == ".png"
    bounds, threads = None if bounds is None else parse_bounds(bounds), resolve_thread_count(threads)
    geometries = {str(name): _convert_to_geometry(cloud) for name, cloud in clouds.items()}
    max_point_count = MAX_IMAGE_POINTS if is_image else MAX_HTML_POINTS
    scene = build_scene(geometries, color, camera or Camera(), max_point_count, bounds, not is_image)

    # The temporary file must outlive this process, because the browser may read it later.
    path = path or Path(tempfile.mkdtemp(prefix="pointup-"), "view.html")
    with write_atomically(path) as temporary_path:
        if is_image:
            render_image(scene, size, threads).save(temporary_path)
        else:
            temporary_path.write_text(render_html(scene), "utf-8")
        validate_overwrite(path, overwrite)  # another process may have created it during rendering
    if output is None and not webbrowser.open(path.as_uri()):
        raise WriteError(f"found no browser to open {path} in; use --output to write a .png or .html file")
    return path


def validate_view_options(path: Path | None, color: ColorMode, size: int, overwrite: bool) -> None:
    """Check the arguments of `view` that do not depend on the clouds, so that errors precede reading."""
    validate_color_mode(color)
    if not MIN_PANEL_WIDTH <= size <= MAX_PANEL_WIDTH:
        raise InputError(f"size must be from {MIN_PANEL_WIDTH} to {MAX_PANEL_WIDTH} pixels, got {size}")
    if path is None:
        return
    if path.suffix.lower() not in (".png", ".html"):
        raise WriteError(f"{path}: the output must be a .png or .html file")
    validate_output_path(path, overwrite)


def render_html(scene: Scene) -> str:
    """Embed `scene` and page.js in one HTML document that needs no network or server."""
    layers = []
    for layer in scene.layers:
        if layer.faces is not None and len(layer.faces) > MAX_HTML_TRIANGLES:
            raise InputError(
                f"{layer.name}: a page shows at most {MAX_HTML_TRIANGLES:,} triangles,"
                f" got {len(layer.faces):,}; use --bounds or a .png output"
            )
        arrays = {
            "points": _encode_array(layer.points, "<f4"),
            "faces": None if layer.faces is None else _encode_array(layer.faces, "<u4"),
            "colors": {mode: _encode_array(colors, "u1") for mode, colors in layer.colors.items()},
        }
        layers.append(layer._asdict() | arrays)
    legends = {mode: legend and legend._asdict() for mode, legend in scene.legends.items()}
    data = scene._asdict() | {"layers": layers, "legends": legends}
    template, script = (
        files("pointup.viewing").joinpath(name).read_text("utf-8") for name in ("page.html", "page.js")
    )
    # Escaping "<" prevents a cloud's name from closing the script element that holds the JSON.
    return Template(template).substitute(scene=json.dumps(data).replace("<", r"\u003c"), script=script)


def _encode_array(values: Array, dtype: str) -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()


def _convert_to_geometry(value: "PointCloud | ArrayLike | Trimesh | Geometry") -> Geometry:
    """Wrap `value`, without its non-finite points and its degenerate triangles."""
    if isinstance(value, Geometry):
        cloud, faces = value
    elif hasattr(value, "faces"):  # avoids importing trimesh for a cloud
        mesh = cast("Trimesh", value)
        colors = (
            getattr(mesh.visual, "vertex_colors", None) if getattr(mesh.visual, "defined", False) else None
        )
        cloud = PointCloud(
            mesh.vertices, {} if colors is None else {"color": colors}, mesh.metadata.get("crs")
        )
        faces = np.asarray(mesh.faces)
    else:
        cloud, faces = PointCloud.from_array(value), None
    if faces is None:
        return Geometry(cloud.drop_invalid())
    return Geometry(cloud, faces).select_faces(Mesh(cloud.points, faces).compute_face_geometry()[1] > 0)
