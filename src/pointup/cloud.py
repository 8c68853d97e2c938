"""The point cloud container that readers return, writers accept and upsampling preserves."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pointup.errors import InputError

Array = NDArray[Any]

MAX_POINTS = 2_000_000_000  # indices are 32-bit


class Grid(NamedTuple):
    """The image that an organized cloud forms, such as a depth frame or a sweep's beams and firings."""

    shape: tuple[int, int]  # (H, W)
    indices: Array  # (N,) row-major cell of each point


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """Points with per-point attributes and metadata.

    Five attribute names have the same meaning in every format. Any other keeps its file's name and dtype.

        color           (N, 3) uint8, or uint16 if the file uses 16 bits
        normal          (N, 3) float
        intensity       (N,) in the file's dtype and range
        classification  (N,) class labels
        synthetic       (N,) bool, True for generated points
    """

    points: Array  # (N, 3) float64
    attributes: dict[str, Array] = field(default_factory=dict)  # each (N,) or (N, C)
    crs: str | None = None  # WKT
    sensor: Array | None = None  # (3,) scanner position, if the cloud has a single one
    header: object = None  # format-specific metadata, reused when the same format is written
    notes: tuple[str, ...] = ()  # messages for the report, such as the number of dropped rows
    grid: Grid | None = None

    def __post_init__(self) -> None:
        points = np.asarray(self.points, dtype=np.float64)
        if points.ndim != 2 or points.shape[1] != 3:
            raise InputError(f"points must have shape (N, 3), got {points.shape}")
        attributes = {name: np.asarray(values) for name, values in self.attributes.items()}
        for name, values in attributes.items():
            if values.shape[:1] != points.shape[:1]:
                raise InputError(f"attribute {name!r} has shape {values.shape} for {len(points):,} points")
        object.__setattr__(self, "points", points)
        object.__setattr__(self, "attributes", attributes)
        if self.grid is not None and len(self.grid.indices) != len(points):  # `replace` changed the points
            object.__setattr__(self, "grid", None)

    @staticmethod
    def from_array(points: "PointCloud | ArrayLike") -> "PointCloud":
        """Wrap (N, 3) `points`. A PointCloud is returned as it is."""
        return points if isinstance(points, PointCloud) else PointCloud(np.asarray(points))

    def select(self, indices: Array | slice) -> "PointCloud":
        """Return the points at `indices` (integers, an (N,) mask or a slice), with their attributes."""
        attributes = {name: values[indices] for name, values in self.attributes.items()}
        grid = self.grid and Grid(self.grid.shape, self.grid.indices[indices])
        return replace(self, points=self.points[indices], attributes=attributes, grid=grid)

    def drop_invalid(self) -> "PointCloud":
        """Drop non-finite points, counting them in a note, and a `normal` attribute that is all zero."""
        cloud = self
        if not np.isfinite(self.points).all():
            cloud = self.select(np.flatnonzero(np.isfinite(self.points).all(axis=1)))
            note = f"dropped {len(self) - len(cloud):,} of {len(self):,} rows with no valid point"
            cloud = replace(cloud, notes=(*self.notes, note))
        if len(cloud) and "normal" in cloud.attributes and not cloud.attributes["normal"].any():
            attributes = {name: values for name, values in cloud.attributes.items() if name != "normal"}
            cloud = replace(cloud, attributes=attributes)
        return cloud

    def __getitem__(self, key: ArrayLike | slice) -> "PointCloud":
        """Select points by an (N,) mask, a slice, integer indices or one index."""
        if isinstance(key, slice):
            return self.select(key)
        indices = np.atleast_1d(np.asarray(key))
        if isinstance(key, tuple) or indices.ndim > 1 or (indices.size and indices.dtype.kind not in "biu"):
            raise TypeError(f"a PointCloud takes a mask, a slice or integer indices, got {key!r:.60}")
        return self.select(indices if indices.size else slice(0))

    __iter__ = None  # or NumPy would treat a cloud as an endlessly nested sequence of one-point clouds

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"PointCloud({len(self):,} points, attributes={list(self.attributes)})"
