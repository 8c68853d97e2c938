"""Coordinate reference systems (CRS) and the units of their axes."""

from dataclasses import replace

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError

# Maximum relative change in the length of a degree of longitude across a cloud.
MAX_SCALE_DISTORTION = 0.05

# Plain Cartesian coordinates. It only turns off `validate_linear_units`, and is never written to a file.
LOCAL_CRS = 'LOCAL_CS["local",LOCAL_DATUM["unknown",0],UNIT["unknown",1]]'
WGS84 = (
    'GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],PRIMEM["Greenwich",0],'
    'UNIT["degree",0.0174532925199433],AUTHORITY["EPSG","4326"]]'
)
WKT1_KEYWORDS = ("PROJCS", "GEOGCS", "GEOCCS", "COMPD_CS", "VERT_CS", "LOCAL_CS")

# Height divided by width. A degree is 111 km, so terrain with 1% of relief has a ratio of 1,100 in degrees.
MIN_DEGREES_ASPECT_RATIO = 500
MIN_FLAT_DEGREES_ASPECT_RATIO = 20  # also the ratio of a pole, so the cloud must be a height field as well
DEGREES_SAMPLE_COUNT = 2000


def parse_crs(value: object) -> str:
    """Convert an EPSG code, WKT, a PROJ string, a pyproj.CRS or "local" to WKT, version 1 where possible."""
    if isinstance(value, str) and value.strip().lower() == "local":
        return LOCAL_CRS
    import pyproj

    try:
        return convert_to_wkt1(pyproj.CRS.from_user_input(value).to_wkt())
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"--crs must be a code such as EPSG:4326, WKT, a PROJ string or 'local', got {str(value)[:60]!r}"
        ) from None


def convert_to_wkt1(crs: str) -> str:
    """Convert `crs` to WKT1, which LAS requires. Text that has no WKT1 form is returned as it is."""
    if crs.lstrip().upper().startswith(WKT1_KEYWORDS):
        return crs
    import pyproj

    try:
        system = pyproj.CRS(crs)
        if len(system.axis_info) == 3 and not (system.is_compound or system.is_geocentric):
            system = system.to_2d()  # WKT1 has no axis for ellipsoidal height
        return system.to_wkt("WKT1_GDAL")
    except pyproj.exceptions.CRSError:
        return crs


def assign_crs(cloud: PointCloud, crs: object) -> PointCloud:
    """Give `cloud` the CRS `crs` (see `parse_crs`), unless `crs` is None or the cloud has one."""
    if crs is None:
        return cloud
    wkt = parse_crs(crs)
    if not cloud.crs or "LOCAL_CS" in cloud.crs:  # a local CRS gives only units
        return replace(cloud, crs=wkt)
    if wkt == cloud.crs:
        return cloud
    import pyproj

    if pyproj.CRS(wkt).equals(cloud.crs):
        return cloud
    return replace(cloud, notes=(*cloud.notes, "--crs is ignored, as the input has a CRS of its own"))


def is_geographic(crs: str | None) -> bool:
    """Return whether the horizontal axes of `crs` are longitude and latitude."""
    wkt = convert_to_wkt1(crs or LOCAL_CRS).upper()
    return "GEOGCS" in wkt and "PROJCS" not in wkt


def validate_linear_units(crs: str | None, points: Array) -> None:
    """Raise InputError if there is no `crs` and the (N, 3) `points` look like longitude, latitude, height.

    Such a cloud is far taller than it is wide, and lies away from the origin but within the range of angles.
    """
    if crs or len(points) < 4:
        return
    sample = points[:: max(len(points) // DEGREES_SAMPLE_COUNT, 1)]
    rank = round(0.02 * (len(sample) - 1))
    low, high = np.sort(sample, axis=0)[[rank, -1 - rank]]
    width, height = (high - low)[:2].max(), (high - low)[2]
    angles = np.sort(np.maximum(np.abs(low), np.abs(high))[:2])  # either axis may be the latitude
    if not (1e-7 < width < angles[1] / 5 and angles[0] <= 90 and angles[1] <= 360):
        return
    if height > MIN_DEGREES_ASPECT_RATIO * width or (
        height > MIN_FLAT_DEGREES_ASPECT_RATIO * width and _is_height_field(sample)
    ):
        raise InputError(
            f"the cloud has no CRS, and x and y look like degrees: they span {width:.2g} near"
            f" ({low[0]:.5g}, {low[1]:.5g}), while z spans {height:.3g}; pass --crs EPSG:4326 if x is"
            " longitude and y is latitude, or --crs local if all three are lengths"
        )


def compute_axis_scale(crs: str | None, points: Array) -> Array:
    """Compute the (3,) factors that bring x, y and z of the (N, 3) `points` to one linear unit.

    That unit is the horizontal unit of a projected `crs`. With a geographic one, longitude (x) and latitude
    (y) become meters at the center of the cloud.
    """
    if not crs or len(points) == 0:
        return np.ones(3)
    import pyproj

    try:
        system = pyproj.CRS(crs)
    except pyproj.exceptions.CRSError:
        if crs.lstrip().upper().startswith("GEOG") and _is_in_angular_range(points, np.radians(1)):
            raise InputError("the cloud is in degrees, and its CRS is corrupt; reproject it first") from None
        return np.ones(3)
    # Meters or radians per unit. Without a vertical axis, z is in the projected unit, or else in meters.
    units = [axis.unit_conversion_factor for axis in system.axis_info]
    if len(units) < 2 or not all(units):
        return np.ones(3)
    if not system.is_geographic:
        return np.array([1, 1, units[2] / units[0] if len(units) > 2 else 1], dtype=np.float64)
    if not _is_in_angular_range(points, units[0]):  # projected coordinates, labeled with their datum's CRS
        return np.ones(3)

    (west, south), (east, north) = points[:, :2].min(axis=0) * units[0], points[:, :2].max(axis=0) * units[0]
    latitude = (south + north) / 2
    degree_lengths = np.cos([south, north, np.clip(0, south, north)])
    if np.ptp(degree_lengths) > MAX_SCALE_DISTORTION * degree_lengths.max() or east - west > np.pi:
        raise InputError(
            f"the cloud spans {np.degrees(east - west):.3g} degrees of longitude and"
            f" {np.degrees(north - south):.3g} of latitude, over which the scale varies by more than"
            f" {MAX_SCALE_DISTORTION:.0%}; reproject it first"
        )
    ellipsoid = system.get_geod()
    assert ellipsoid is not None  # every geographic CRS has one
    denominator = 1 - ellipsoid.es * np.sin(latitude) ** 2
    parallel_radius = ellipsoid.a / np.sqrt(denominator) * np.cos(latitude)  # meters
    meridian_radius = ellipsoid.a * (1 - ellipsoid.es) / denominator**1.5
    vertical_unit = units[2] if len(units) > 2 else 1.0
    return np.array([parallel_radius * units[0], meridian_radius * units[0], vertical_unit])


def _is_height_field(points: Array) -> bool:
    """Return whether the (N, 3) `points` cover an area in x and y, over which z is continuous."""
    from scipy.spatial import KDTree

    minor_variance, major_variance = np.linalg.eigvalsh(np.cov(points[:, :2].T))
    neighbor_indices = KDTree(points[:, :2]).query(points[:, :2], k=2)[1][:, 1]
    height_steps = np.abs(points[:, 2] - points[neighbor_indices, 2])
    return bool(minor_variance > 0.01 * major_variance and height_steps.mean() < 0.3 * points[:, 2].std())


def _is_in_angular_range(points: Array, radians_per_unit: float) -> bool:
    max_angles = np.abs(points[:, :2]).max(axis=0) * radians_per_unit
    return bool((max_angles <= np.radians([360.001, 90.001])).all())
