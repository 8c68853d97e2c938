"""Assembly of the output cloud from the input points and the blocks of generated points."""

from dataclasses import replace

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.kdtree import build_kdtree
from pointup.ops.normals import (
    ORIENTATION_NEIGHBOR_COUNT,
    compute_normal_signs,
    orient_normals_toward,
)
from pointup.ops.planes import fit_planes
from pointup.upsampling.attributes import orient_generated_normals
from pointup.upsampling.classes import TERRAIN_CLASSES, detect_classes
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.method import GeneratedPoints
from pointup.upsampling.preprocess import PreprocessedCloud


class OutputBuilder:
    """Collects the blocks that were generated from the points of `cloud` in the (N,) `selected_mask`."""

    def __init__(
        self, cloud: PointCloud, preprocessed: PreprocessedCloud, selected_mask: Array, config: UpsampleConfig
    ) -> None:
        self._cloud, self._preprocessed, self._selected_mask = cloud, preprocessed, selected_mask
        self._chunks = [cloud.select(np.flatnonzero(~selected_mask) if config.resample else slice(None))]
        self._adds_normals = config.normals and "normal" not in cloud.attributes
        self._unoriented_blocks: list[GeneratedPoints] = []  # orienting normals requires all blocks

    @property
    def point_count(self) -> int:
        return sum(map(len, self._chunks))

    def add_block(self, chunk: PointCloud, generated: GeneratedPoints) -> None:
        """Append `chunk`, the finished form of the `generated` points."""
        self._chunks.append(chunk)
        if self._adds_normals:
            self._unoriented_blocks.append(generated)

    def build_cloud(self, sensor: Array | None) -> PointCloud:
        """Concatenate the output. Added normals face the (3,) scaled `sensor`, or else outward and up."""
        points = np.concatenate([chunk.points for chunk in self._chunks])
        attributes = {  # `pop` frees each attribute's chunks once they are concatenated
            name: np.concatenate([chunk.attributes.pop(name) for chunk in self._chunks])
            for name in self._cloud.attributes
        }
        if self._adds_normals:
            kept_points = self._chunks[0].points * self._preprocessed.axis_scale
            attributes["normal"] = self._orient_normals(kept_points, sensor)
        return replace(self._cloud, points=points, attributes=attributes, grid=None)

    def _orient_normals(self, kept_points: Array, sensor: Array | None) -> Array:
        """Return the oriented normals of the (N, 3) `kept_points`, then those of the generated points."""
        input_normals = np.zeros((len(self._cloud), 3), np.float32)
        for block in self._unoriented_blocks:
            input_normals[block.core_indices] = block.core_normals
        indices, _, points, _ = self._preprocessed
        normals = input_normals[indices]
        if len(unselected_indices := np.flatnonzero(~self._selected_mask[indices])):
            neighbors = build_kdtree(points).query(points[unselected_indices], NEIGHBOR_COUNT)[1]
            normals[unselected_indices] = fit_planes(points, neighbors).normals
        known_mask = normals.any(axis=1)
        indices, points, normals = indices[known_mask], points[known_mask], normals[known_mask]
        tree = build_kdtree(points)
        if sensor is None:
            neighbors = tree.query(points, range(2, min(ORIENTATION_NEIGHBOR_COUNT + 2, len(points) + 1)))[1]
            upward = np.outer(detect_classes(self._cloud, TERRAIN_CLASSES)[indices], [0, 0, 1.0])
            normals *= compute_normal_signs(points, normals, neighbors, upward)[:, None]
        else:
            normals = orient_normals_toward(normals, sensor - points)
        input_normals[indices] = normals

        # Duplicates, outliers and the points that were thinned out take the nearest normal.
        kept_normals = normals[tree.query(kept_points)[1]]
        generated = [orient_generated_normals(block, input_normals) for block in self._unoriented_blocks]
        return np.concatenate([kept_normals, *generated])
