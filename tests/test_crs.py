import numpy as np
import pyproj
import pytest
from numpy.testing import assert_allclose

from pointup.cloud import PointCloud
from pointup.crs import assign_crs, compute_axis_scale, parse_crs, validate_linear_units
from pointup.errors import InputError

MAP = np.array([[256000.0, 5400000, 10], [256100, 5400100, 20]])
US_FOOT = 1200 / 3937


def get_wkt(code):
    return pyproj.CRS(f"EPSG:{code}").to_wkt()


@pytest.mark.parametrize(
    "crs", [None, "no such system", get_wkt(32632), get_wkt(2263), get_wkt("2263+6360"), get_wkt(4978)]
)
def test_axis_scale_is_one_for_uniform_or_unknown_units(crs):
    assert_allclose(compute_axis_scale(crs, MAP), [1, 1, 1])


@pytest.mark.parametrize(("code", "factor"), [("26918+6360", US_FOOT), ("2263+5703", 1 / US_FOOT)])
def test_axis_scale_converts_heights_to_horizontal_unit(code, factor):
    assert_allclose(compute_axis_scale(get_wkt(code), MAP), [1, 1, factor])


@pytest.mark.parametrize("latitude", [0, -35, 78])
@pytest.mark.parametrize(("code", "height_unit"), [(4326, 1), (4979, 1), ("4269+6360", US_FOOT)])
def test_axis_scale_converts_degrees_to_meters(latitude, code, height_unit):
    points = np.array([[10, latitude, 0], [10.002, latitude + 0.001, 0]])
    factors = compute_axis_scale(get_wkt(code), points)
    expected = pyproj.Geod(ellps="WGS84").line_length(points[:, 0], points[:, 1])
    assert_allclose(np.linalg.norm((points[1] - points[0]) * factors), expected, rtol=1e-6)
    assert_allclose(factors[2], height_unit)


@pytest.mark.parametrize(
    "corners", [[[0, 40], [1, 50]], [[-179.99, 10], [179.99, 10.01]], [[0, 89.999], [90, 90]]]
)
def test_axis_scale_rejects_large_geographic_extent(corners):
    with pytest.raises(InputError, match="scale varies"):
        compute_axis_scale(get_wkt(4326), np.c_[corners, [0, 0]])


def test_axis_scale_ignores_geographic_crs_on_map_coordinates():
    assert_allclose(compute_axis_scale(get_wkt(4326), MAP), [1, 1, 1])


def test_degrees_under_a_corrupt_crs_are_refused():
    with pytest.raises(InputError, match="degrees"):
        compute_axis_scale('GEOGCS["cut short', np.array([[10.0, 60, 0]]))


def sample_terrain(size, relief, canopy_height=0):
    """Sample `size` meters of terrain as longitude, latitude and meters."""
    x, y, canopy = np.random.default_rng(0).random((3, 3000))
    height = 360 + relief * np.sin(7 * x) * np.cos(5 * y) / 2 + canopy_height * canopy
    return np.c_[-111.97 + size * x / 93_400, 33.07 + size * y / 110_900, height]


@pytest.mark.parametrize(
    "points",
    [
        sample_terrain(50, 4),
        sample_terrain(50, 4)[:, [1, 0, 2]],
        sample_terrain(50, 4)[:40],
        sample_terrain(300, 5, canopy_height=25),
        sample_terrain(2000, 1),
        sample_terrain(100_000, 1500),
        np.vstack([sample_terrain(50, 4), np.zeros((5, 3))]),
    ],
    ids=["hill", "latitude first", "few points", "forest", "flat", "region", "no-returns"],
)
def test_validate_linear_units_rejects_degrees_without_crs(points):
    with pytest.raises(InputError, match="--crs EPSG:4326"):
        validate_linear_units(None, points)
    for crs in ("local", 4326):
        validate_linear_units(parse_crs(crs), points)


@pytest.mark.parametrize("center", [(0, 0, 0), (12, 34, 5), (-111.97, 33.07, 360), (5e5, 5.4e6, 100)])
@pytest.mark.parametrize("size", [1e-4, 0.05, 1, 30])
@pytest.mark.parametrize("shape", ["sphere", "floor", "wall", "pole", "leaning wire", "plumb line"])
def test_validate_linear_units_accepts_ordinary_objects(center, size, shape):
    u, v, w = np.random.default_rng(0).random((3, 2000))
    ring = np.c_[np.cos(2 * np.pi * u), np.sin(2 * np.pi * u)]
    points = {
        "sphere": np.c_[ring * np.sqrt(1 - (2 * v - 1) ** 2)[:, None], 2 * v - 1],
        "floor": np.c_[u, v, w / 100],
        "wall": np.c_[u / 10, w / 1000, 3 * v],
        "pole": np.c_[ring / 20, 20 * v],
        "leaning wire": np.c_[v / 30, v / 50, v] + ring[:, [0, 1, 1]] / 1e4,
        "plumb line": np.c_[0 * u, 0 * u, v],
    }[shape]
    assert validate_linear_units(None, size * points + center) is None


@pytest.mark.parametrize("value", [25832, "25832", "epsg:25832", pyproj.CRS(25832), get_wkt(25832)])
def test_parse_crs_gives_wkt1(value):
    actual = parse_crs(value)
    assert actual.startswith("PROJCS[")
    assert pyproj.CRS(actual).to_epsg() == 25832


def test_parse_crs_rejects_unknown_value():
    with pytest.raises(InputError, match=r"--crs must be .* got 'EPSG:1'"):
        parse_crs("EPSG:1")


def test_assign_crs_never_replaces_a_crs():
    cloud = assign_crs(PointCloud(MAP), 32632)
    assert assign_crs(cloud, get_wkt(32632)).notes == ()
    actual = assign_crs(cloud, 4326)
    assert actual.crs == cloud.crs
    assert "ignored" in actual.notes[0]
