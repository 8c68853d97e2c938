"""Indexing of a PointCloud."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.cloud import Grid, PointCloud

ROWS = np.arange(6)
CLOUD = PointCloud(np.c_[ROWS, ROWS, ROWS], {"row": ROWS}, crs="WKT", grid=Grid((2, 3), ROWS))


@pytest.mark.parametrize(
    ("key", "expected"),
    [(ROWS > 3, [4, 5]), (slice(1, 5, 2), [1, 3]), ([5, 0, 0], [5, 0, 0]), (-1, [5]), ([], [])],
)
def test_getitem_selects_points_attributes_and_grid_cells(key, expected):
    actual = CLOUD[key]
    for values in (actual.points[:, 0], actual.attributes["row"], actual.grid.indices):
        assert_array_equal(values, expected)
    assert (actual.crs, actual.grid.shape) == ("WKT", (2, 3))


@pytest.mark.parametrize("key", ["row", (0, 1), 0.5, [[0]]])
def test_getitem_rejects_other_keys(key):
    with pytest.raises(TypeError, match="a mask, a slice or integer indices"):
        CLOUD[key]


def test_grid_is_dropped_when_point_count_changes():
    assert replace(CLOUD, points=np.zeros((7, 3)), attributes={}).grid is None
