"""The input of both renderers: geometry that is cropped, subsampled, colored, upright and recentered."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.crs import compute_axis_scale
from pointup.errors import InputError
from pointup.ops.mesh import Mesh
from pointup.viewing.camera import (
    SAMPLE_COUNT,
    Camera,
    apply_depth_image_defaults,
    compute_upright_rotation,
    estimate_ceiling_height,
    fit_view,
    is_indoor_scan,
    subsample_indices,
)
from pointup.viewing.colors import (
    ColorMode,
    Legend,
    compute_colors,
    compute_other_colors,
    get_color_mode_name,
)

MIN_SUBSAMPLED_POINTS = 100_000
MAX_COORDINATE = 1e6  # in panel widths; keeps a distant outlier out of view and finite in float32


class Geometry(NamedTuple):
    """A point cloud or, with `faces`, a mesh whose vertices it holds."""

    cloud: PointCloud
    faces: Array | None = None  # (F, 3) vertex indices

    @property
    def element_count(self) -> int:
        return len(self.cloud if self.faces is None else self.faces)

    @property
    def description(self) -> str:
        noun = "point" if self.faces is None else "triangle"
        return f"{self.element_count:,} {noun}{'s' * (self.element_count != 1)}"

    def crop(self, lower: Array, upper: Array, axes: Array) -> "Geometry":
        """Keep what lies between the (D,) `lower` and `upper` coordinates along the (D, 3) `axes`.

        A triangle is kept whole if its bounding box overlaps that range.
        """
        coordinates = self.cloud.points @ axes.T
        above_mask, below_mask = coordinates >= lower, coordinates <= upper
        if self.faces is None:
            return Geometry(self.cloud.select((above_mask & below_mask).all(axis=1)))
        return self.select_faces(
            (above_mask[self.faces].any(axis=1) & below_mask[self.faces].any(axis=1)).all(axis=1)
        )

    def select_faces(self, face_mask: Array) -> "Geometry":
        """Keep the faces in the (F,) `face_mask`, and only their vertices."""
        assert self.faces is not None
        vertex_indices, faces = np.unique(self.faces[face_mask], return_inverse=True)
        return Geometry(self.cloud.select(vertex_indices), faces.reshape(-1, 3))

    def sample_points(self, count: int | None = None) -> Array:
        """Return about `count` of a cloud's points (by default all), or points on the faces of a mesh."""
        if self.faces is None or not len(self.faces):
            return self.cloud.points[subsample_indices(len(self.cloud), count or len(self.cloud))]
        return Mesh(self.cloud.points, self.faces).sample(count or SAMPLE_COUNT, np.random.default_rng(0))[0]


class Layer(NamedTuple):
    """One cloud or mesh of a scene. page.js reads the fields by name."""

    name: str
    caption: str
    points: Array  # (N, 3) float32, z up, relative to the center of the view
    faces: Array | None  # (F, 3)
    colors: dict[str, Array]  # (N, 3) uint8 for each color mode


class Scene(NamedTuple):
    """Lengths are in panel widths and angles in degrees. page.js reads the fields by name."""

    layers: list[Layer]
    color_mode: str  # the one that is shown first
    legends: dict[str, Legend | None]  # for each color mode
    azimuth: float
    elevation: float
    aspect_ratio: float  # panel height over width
    point_diameter: float


def build_scene(
    geometries: Mapping[str, Geometry],
    color_mode: ColorMode,
    camera: Camera,
    max_point_count: int,
    bounds: tuple[float, ...] | None = None,
    with_other_colors: bool = False,
) -> Scene:
    """Prepare named `geometries` for rendering.

    Args:
        geometries: Clouds and meshes with finite coordinates.
        color_mode: The mode that is shown first.
        camera: View settings.
        max_point_count: All clouds are subsampled by the fraction that leaves the largest about this size.
        bounds: (xmin, ymin, xmax, ymax) of the region to show.
        with_other_colors: Whether to include every color mode that the attributes support.
    """
    cropped = [_crop_to_bounds(name, geometry, bounds) for name, geometry in geometries.items()]
    if not cropped:
        raise InputError("clouds must hold at least one cloud, got none")
    subsets = _subsample_clouds(cropped, max_point_count)
    captions = list(map(_format_caption, cropped, subsets))

    # The kind of scan shows only in the uncropped geometry.
    first = next(iter(geometries.values()))
    overview = PointCloud(first.sample_points(MIN_SUBSAMPLED_POINTS), crs=first.cloud.crs)
    camera = apply_depth_image_defaults(camera, overview)
    rotation = compute_upright_rotation(camera.up or "z")
    upright_points = overview.points @ rotation.T
    if is_indoor_scan(upright_points) if camera.ceiling is None else not camera.ceiling:
        height_range = np.array([[-np.inf], [estimate_ceiling_height(upright_points)]])
        lowered = [subset.crop(height_range[0], height_range[1], rotation[2:]) for subset in subsets]
        if any(subset.element_count for subset in lowered):
            subsets, captions = lowered, [f"{caption}, ceiling cut off" for caption in captions]

    clouds = [subset.cloud for subset in subsets]
    mode_name = get_color_mode_name(clouds, color_mode)
    colorings = {mode_name: compute_colors(clouds, color_mode, rotation[2])}
    if with_other_colors:
        colorings |= compute_other_colors(clouds, color_mode, rotation[2])

    georeferenced = next((cloud for cloud in clouds if cloud.crs and len(cloud)), overview)
    transform = (rotation * compute_axis_scale(georeferenced.crs, georeferenced.points)).T
    frame_sets = [subset.sample_points() for subset in subsets if subset.element_count]
    if bounds:  # triangles may extend far beyond the bounds
        frame_sets = [points.clip([*bounds[:2], -np.inf], [*bounds[2:], np.inf]) for points in frame_sets]
    view = fit_view([points @ transform for points in frame_sets], camera)

    layers = []
    for index, (name, caption, subset) in enumerate(zip(geometries, captions, subsets, strict=True)):
        points = ((subset.cloud.points @ transform - view.center) / view.width).clip(
            -MAX_COORDINATE, MAX_COORDINATE
        )
        colors = {mode: color_sets[index] for mode, (color_sets, _) in colorings.items()}
        layers.append(Layer(name, caption, points.astype(np.float32), subset.faces, colors))
    legends = {mode: legend for mode, (_, legend) in colorings.items()}
    aspect_ratio, point_diameter = view.height / view.width, view.point_diameter / view.width
    return Scene(layers, mode_name, legends, view.azimuth, view.elevation, aspect_ratio, point_diameter)


def _crop_to_bounds(name: str, geometry: Geometry, bounds: tuple[float, ...] | None) -> Geometry:
    if not geometry.element_count:
        raise InputError(f"{name}: has no points to view")
    if bounds is None:
        return geometry
    cropped = geometry.crop(np.array(bounds[:2]), np.array(bounds[2:]), np.eye(3)[:2])
    if not cropped.element_count:
        xy = geometry.cloud.points[:, :2]
        extent = ",".join(f"{value:.10g}" for value in (*xy.min(0), *xy.max(0)))
        raise InputError(f"{name}: has no points within bounds; its extent is {extent}")
    return cropped


def _subsample_clouds(geometries: list[Geometry], max_point_count: int) -> list[Geometry]:
    fraction = max_point_count / max((len(cloud) for cloud, faces in geometries if faces is None), default=1)

    def subsample(cloud: PointCloud) -> PointCloud:
        count = max(round(fraction * len(cloud)), MIN_SUBSAMPLED_POINTS)
        return cloud.select(subsample_indices(len(cloud), count))

    return [Geometry(subsample(cloud) if faces is None else cloud, faces) for cloud, faces in geometries]


def _format_caption(geometry: Geometry, subset: Geometry) -> str:
    fraction = subset.element_count / geometry.element_count
    return f"{geometry.description}, {fraction:.0%} shown" if fraction < 1 else geometry.description
