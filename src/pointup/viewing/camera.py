"""Camera settings, and the estimation from the clouds of those that the user leaves unset."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.ops.kdtree import build_kdtree
from pointup.ops.preprocess import find_unique_indices
from pointup.ops.vectors import compute_lengths

AXES = dict(zip(["x", "y", "z", "-x", "-y", "-z"], np.vstack([np.eye(3), -np.eye(3)]), strict=True))
SAMPLE_COUNT = 20_000  # points of each cloud from which the view is estimated
NEIGHBOR_COUNT = 12
# Points with a kNN radius above this multiple of the median, such as a scan's far field, may leave the frame.
MAX_RADIUS_RATIO = 3.0
FRAME_PADDING_FACTOR = 1.08
CEILING_FRACTION = 0.12  # of the cloud's height; includes lamps and beams
# In panel widths.
MIN_PANEL_HEIGHT, MAX_PANEL_HEIGHT = 0.5, 1.25
MIN_POINT_DIAMETER, MAX_POINT_DIAMETER = 0.003, 0.02


@dataclass(frozen=True)
class Camera:
    """View settings. Those left at None are estimated from the clouds.

    Attributes:
        up: The axis that points up: x, y, z, -x, -y or -z.
        turn: Azimuth around that axis, in degrees.
        tilt: Elevation above the horizon, in degrees.
        zoom: Magnification relative to the automatic frame.
        point_size: Multiple of the diameter at which the densest cloud renders without gaps.
        ceiling: Whether to keep the top of the clouds.
    """

    up: str | None = None
    turn: float | None = None
    tilt: float | None = None
    zoom: float = 1.0
    point_size: float = 1.0
    ceiling: bool | None = None

    def __post_init__(self) -> None:
        if self.up is not None and self.up not in AXES:
            raise InputError(f"up must be one of {', '.join(AXES)}, got {self.up!r}")
        if not np.isfinite(self.turn or 0):
            raise InputError(f"turn must be a finite angle in degrees, got {self.turn}")
        for name, value, minimum, maximum in [
            ("tilt", self.tilt or 0, -90, 90),
            ("zoom", self.zoom, 0.01, 1000),
            ("point_size", self.point_size, 0.1, 5),
        ]:
            if not minimum <= value <= maximum:
                raise InputError(f"{name} must be from {minimum} to {maximum}, got {value}")


class OrthographicView(NamedTuple):
    """A projection of z-up points. Angles are in degrees and lengths in the points' unit."""

    center: Array  # (3,)
    azimuth: float
    elevation: float
    width: float
    height: float
    point_diameter: float


def apply_depth_image_defaults(camera: Camera, cloud: PointCloud) -> Camera:
    """Place the camera beside the sensor if `cloud` is a depth image, which minimizes occlusion."""
    if camera.up or not _is_depth_image(cloud):
        return camera
    azimuth, elevation = (8.0 if angle is None else angle for angle in (camera.turn, camera.tilt))
    return replace(camera, up="-y", turn=azimuth, tilt=elevation)


def compute_upright_rotation(up: str) -> Array:
    """Return the (3, 3) rotation that maps the axis `up` to z. Its rows point right, forward and up."""
    right = AXES["y" if up.endswith("x") else "x"]
    return np.array([right, np.cross(AXES[up], right), AXES[up]])


def compute_view_rotation(azimuth: float, elevation: float) -> Array:
    """Return the (3, 3) rotation whose rows point right, into and up the screen, for angles in degrees."""
    return Rotation.from_euler("zx", [azimuth, elevation], degrees=True).as_matrix()


def fit_view(point_sets: list[Array], camera: Camera) -> OrthographicView:
    """Fit one view to all the (N, 3) z-up `point_sets`."""
    inlier_sets, spacings = zip(*map(_sample_inliers, point_sets), strict=True)
    inliers = np.concatenate(inlier_sets)
    azimuth, elevation = _estimate_view_angles(inliers)
    azimuth = azimuth if camera.turn is None else camera.turn
    elevation = elevation if camera.tilt is None else camera.tilt
    rotation = compute_view_rotation(azimuth, elevation)
    view_points = inliers @ rotation.T
    center = (view_points.min(0) + view_points.max(0)) / 2 @ rotation
    horizontal_extent, _, vertical_extent = FRAME_PADDING_FACTOR * np.ptp(view_points, axis=0)
    width = (max(horizontal_extent, vertical_extent / MAX_PANEL_HEIGHT) or 1.0) / camera.zoom
    height = max(vertical_extent / camera.zoom, MIN_PANEL_HEIGHT * width)
    # All clouds share one diameter; otherwise a sparse cloud would look as dense as any other.
    diameter = np.clip(1.8 * min(spacings), MIN_POINT_DIAMETER * width, MAX_POINT_DIAMETER * width)
    return OrthographicView(center, azimuth, elevation, width, height, camera.point_size * diameter)


def subsample_indices(point_count: int, max_count: int) -> Array | slice:
    """Select about `max_count` of `point_count` indices, at random: a stride would alias with scan lines."""
    if point_count <= max_count:
        return slice(None)
    return np.flatnonzero(np.random.default_rng(0).random(point_count, np.float32) < max_count / point_count)


def estimate_ceiling_height(points: Array) -> float:
    """Return the z above which (N, 3) z-up `points` belong to the ceiling."""
    floor, top = np.percentile(points[:, 2], [1, 99])
    return float(top - CEILING_FRACTION * (top - floor))


def is_indoor_scan(points: Array) -> bool:
    """Test whether (N, 3) z-up `points` were scanned from the origin, under a ceiling."""
    floor, ceiling_height = np.percentile(points[:, 2], 1), estimate_ceiling_height(points)
    ceiling_points = points[points[:, 2] > ceiling_height]
    if not floor < 0 < ceiling_height or len(ceiling_points) < 0.1 * len(points):
        return False
    # A scanner samples most densely overhead. On the uniformly sampled top of a box, this ratio is about 2.
    inner_radius, outer_radius = np.percentile(compute_lengths(ceiling_points[:, :2]), [25, 95])
    return bool(inner_radius < ceiling_height and outer_radius > 3 * inner_radius)


def _is_depth_image(cloud: PointCloud) -> bool:
    """Test whether `cloud` fills a frustum along +z from the origin, as in a camera frame with y down."""
    x, y, z = cloud.points[subsample_indices(len(cloud), SAMPLE_COUNT)].T
    is_in_frustum = np.mean(np.hypot(x, y) <= 1.2 * z) > 0.99
    return bool(not cloud.crs and is_in_frustum and x.min() < 0 < x.max() and np.ptp(z) > 0.1 * z.max())


def _sample_inliers(points: Array) -> tuple[Array, float]:
    """Return (M, 3) samples that exclude outliers and the far field, and the cloud's spacing at them."""
    samples = points[subsample_indices(len(points), SAMPLE_COUNT)]
    samples = samples[find_unique_indices(samples)]
    if len(samples) <= NEIGHBOR_COUNT:
        return samples, np.inf
    knn_radii = build_kdtree(points).query(samples, [NEIGHBOR_COUNT + 1])[0][:, 0]
    lower, upper = np.percentile(samples, [1, 99], axis=0)
    padding = (upper - lower).max()
    inlier_mask = ((samples >= lower - padding) & (samples <= upper + padding)).all(axis=1)
    median_radius, upper_radius = np.percentile(knn_radii[inlier_mask], [50, 85])
    inlier_mask &= knn_radii <= max(MAX_RADIUS_RATIO * median_radius, upper_radius)
    spacing = np.percentile(knn_radii[inlier_mask], 75) * np.sqrt(np.pi / NEIGHBOR_COUNT)
    return samples[inlier_mask], float(spacing)


def _estimate_view_angles(points: Array) -> tuple[float, float]:
    """Return an azimuth that shows the long side, and an elevation that increases with flatness."""
    centered = points - points.mean(0)
    (xx, xy, _), (_, yy, _), (_, _, zz) = centered.T @ centered
    minor_variance, major_variance = np.linalg.eigvalsh([[xx, xy], [xy, yy]])
    heading = np.degrees(np.arctan2(2 * xy, xx - yy)) / 2 if major_variance > 4 * minor_variance else 0.0
    height_ratio = np.sqrt(zz / major_variance) if major_variance > 0 else 1.0
    if height_ratio > 0.25 and _is_height_field(points):  # a range scan taken along the up axis
        return 0.0, 80.0
    return float(15 - heading), float(np.interp(height_ratio, [0.3, 1.0], [50, 20]))


def _is_height_field(points: Array) -> bool:
    """Test whether neighbors in xy are also neighbors in z, which excludes walls, back faces and canopy."""
    if len(points) < 100:
        return False
    xy_distances, neighbor_indices = build_kdtree(points[:, :2]).query(points[:, :2], [4])
    return bool(np.mean(np.abs(points[neighbor_indices, 2] - points[:, 2:]) > 5 * xy_distances) < 0.03)
