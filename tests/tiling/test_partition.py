"""The halo of a tile equals its definition over all cells of the cloud."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from pointup.tiling.partition import (
    FARTHEST_HALO_CELL_COUNT,
    HALO_CELL_COUNT,
    find_halo_cells,
    partition_cells,
)


@pytest.mark.parametrize("gap", [0, 10])
def test_find_halo_cells_returns_the_other_tiles_nearest_cells(gap):
    rng = np.random.default_rng(0)
    tiles = [
        partition_cells(rng.random((count, 3)) * [1, 1, 0.01] + [index * (1 + gap), 0, 0])[1]
        for index, count in enumerate([60_000, 30_000, 500, 8000])
    ]
    boxes = np.array([np.quantile(cells["center"], [0, 1], axis=0) for cells in tiles])
    tree = KDTree(np.concatenate(tiles)["center"])
    for tile, cells in enumerate(tiles):
        indices = np.union1d(
            tree.query(cells["center"], HALO_CELL_COUNT)[1],
            tree.query(cells["farthest"], FARTHEST_HALO_CELL_COUNT)[1],
        )
        expected = set(map(tuple, tree.data[indices])) - set(map(tuple, cells["center"]))
        halo = find_halo_cells(tile, boxes, tiles.__getitem__)
        assert {tuple(center) for part in halo.values() for center in part["center"]} == expected
