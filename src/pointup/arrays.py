"""Array layouts of the Python API: extra columns, batches and organized grids."""

import numpy as np

from pointup.cloud import Array, Grid, PointCloud
from pointup.errors import InputError
from pointup.interop import convert_to_array, match_dtype
from pointup.io.fields import NORMAL, RGB
from pointup.io.text.column_inference import infer_names

INTERPOLATED_COLUMNS = {"intensity": ("intensity",), "color": RGB, "normal": NORMAL}
MIN_GRID_SIZE = 4
GRID_SAMPLE_LINE_COUNT = 16
GRID_SAMPLE_POINT_COUNT = 32  # per line
MIN_CURVE_FRACTION = 0.7  # a batch scores 0.5 with 4 clouds, and less with more


class ArrayLayout:
    """The conversion of an (N, 3 + C), (B, N, 3 + C) or (H, W, 3 + C) array to clouds and back.

    The extra columns get the meaning that they would have in a .npy file. A three-dimensional array is a
    batch unless `is_organized` is set or its rows and columns are curves.
    """

    def __init__(self, array: Array, is_organized: bool = False) -> None:
        if array.ndim not in (2, 3) or array.shape[-1] < 3:
            raise InputError(
                f"points must have shape (N, 3), (N, 3 + C), (B, N, 3) or (H, W, 3), got {array.shape}"
            )
        self.array = array
        self.is_batch = array.ndim == 3 and len(array) > 0 and not (is_organized or is_grid(array[..., :3]))
        self.is_grid = array.ndim == 3 and not self.is_batch
        self._rows = array.reshape(-1, array.shape[-1])
        self._attribute_columns = _find_attribute_columns(self._rows)

    def split_clouds(self) -> list[PointCloud]:
        grid = Grid(self.array.shape[:2], np.arange(len(self._rows))) if self.is_grid else None
        columns = self._attribute_columns
        return [
            PointCloud(rows[:, :3], {name: rows[:, columns[name]] for name in columns}, grid=grid)
            for rows in (self.array if self.is_batch else [self._rows])
        ]

    def join_clouds(self, clouds: list[PointCloud]) -> Array:
        """Return (M, 3 + C) rows for one cloud, (B, M, 3 + C) for a batch, and (H, W, 3 + C) for a grid."""
        counts = [len(cloud) for cloud in clouds]
        if min(counts) != max(counts):
            raise InputError(
                f"the clouds of a batch must have equally large results, got {min(counts):,} to"
                f" {max(counts):,} points; pass one cloud at a time"
            )
        dtype = np.result_type(*{match_dtype(cloud.points, self.array).dtype for cloud in clouds})
        output = np.empty((len(clouds), counts[0], self.array.shape[-1]), dtype)
        for rows, cloud in zip(output, clouds, strict=True):
            rows[:, :3] = cloud.points
            for name, columns in self._attribute_columns.items():
                rows[:, columns] = cloud.attributes.get(name, 0)  # all-zero normals are dropped
        if (grid := clouds[0].grid) and counts[0] == np.prod(grid.shape):
            return output.reshape(*grid.shape, -1)
        return output if self.is_batch else output[0]


def is_grid(points: Array) -> bool:
    """Return whether the (H, W, 3) array or tensor is one organized cloud, not H clouds of W points."""
    if points.shape[1] == 1:  # as OpenCV stores a list of points
        return True
    return min(points.shape[:2]) >= MIN_GRID_SIZE and all(
        _compute_curve_fraction(lines) > MIN_CURVE_FRACTION for lines in (points, points.swapaxes(0, 1))
    )


def _compute_curve_fraction(lines: Array) -> float:
    """Sample the (L, N, 3) `lines`, and return how often a point's nearest neighbor is next in its line."""
    rng, adjacent_masks = np.random.default_rng(0), []
    for index in rng.permutation(len(lines)):
        line = convert_to_array(lines[index])[0].astype(float)  # only these lines leave a tensor's device
        line = line[np.isfinite(line).all(axis=1) & line.any(axis=1)]  # pixels with no return
        if len(line) >= MIN_GRID_SIZE:
            # At random, since a fixed stride could follow a column of a flattened image.
            line = line[
                np.sort(rng.choice(len(line), min(len(line), GRID_SAMPLE_POINT_COUNT), replace=False))
            ]
            distances = np.abs(line[:, None] - line).sum(axis=2)
            np.fill_diagonal(distances, np.inf)
            adjacent_masks.append(np.abs(distances.argmin(axis=1) - np.arange(len(line))) == 1)
        if len(adjacent_masks) == GRID_SAMPLE_LINE_COUNT:
            break
    return float(np.concatenate(adjacent_masks).mean()) if adjacent_masks else 0


def _find_attribute_columns(rows: Array) -> dict[str, int | list[int]]:
    """Map attribute names to the columns of the (N, 3 + C) `rows` that follow x, y and z."""
    if rows.shape[1] == 3 or not len(rows):
        return {}
    names = infer_names(list(rows[np.isfinite(rows[:, :3]).all(axis=1)].T))
    attribute_columns: dict[str, int | list[int]] = {}
    for attribute, components in INTERPOLATED_COLUMNS.items():
        if components[0] in names:
            columns = [names.index(name) for name in components]
            attribute_columns[attribute] = columns if len(columns) > 1 else columns[0]
    interpolated_names = {name for components in INTERPOLATED_COLUMNS.values() for name in components}
    if copied := [index for index in range(3, len(names)) if names[index] not in interpolated_names]:
        attribute_columns["copied_columns"] = copied
    return attribute_columns
