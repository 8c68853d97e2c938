"""The choice of each point's neighbors, for a cloud in memory and for a tile alike.

The networks assume that a point's nearest neighbors sample one surface, evenly in both directions. This
step makes that true. It separates groups of classes, merges near-duplicates, thins scan lines and thick
surfaces, and takes wires out of the surface graph. See docs/real-scans.md.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.models.registry import ModelSpec
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.preprocess import (
    InlierGraph,
    thin_points,
)
from pointup.upsampling.classes import (
    NOISE_CLASSES,
    TERRAIN_CLASSES,
    WIRE_CLASSES,
    detect_vegetation,
    get_numeric_field,
)
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.graph_filters import (
    build_indexed_graph,
    drop_near_duplicates,
    drop_outliers,
    link_curves,
    merge_points,
)
from pointup.upsampling.lines import classify_lines
from pointup.upsampling.method import SamplingTarget
from pointup.upsampling.preprocess import (
    PreprocessedCloud,
    find_selected_mask,
    find_usable_unique_indices,
)
from pointup.upsampling.sweep.cells import Sweep
from pointup.upsampling.sweep.method import find_sweep, get_ring_labels
from pointup.upsampling.thick_surfaces import coarsen_thick_surfaces

AREA_PER_SQUARED_KNN_DISTANCE = 0.42  # on a plane: area per point / (mean distance to 16 neighbors)^2


class Kind(IntEnum):
    """What a group of nodes samples. No node has a neighbor of another kind."""

    SURFACE = 0  # or vegetation
    TERRAIN = 1
    CURVE = 2


class Neighborhoods(NamedTuple):
    """A graph whose N nodes are the input points that generate others."""

    indices: Array  # (N,) index of each node in the cloud
    points: Array  # (N, 3) scaled to one linear unit
    neighbors: Array  # (N, K) nearest first; a curve node has two, and then itself
    mean_knn_distance: Array  # (N,)
    random_values: Array  # (N, 2) uniform in [0, 1); a point has the same values in every tile
    multiplicities: Array  # (N,) input points that each node represents; above 1 where they were thinned
    core_mask: Array  # (N,) false for context: a tile's halo, and points outside the bounds
    kinds: Array  # (N,) ascending

    @property
    def weights(self) -> Array:
        """The (N,) number of input points for which each node generates."""
        return self.multiplicities * self.core_mask

    @property
    def graph(self) -> InlierGraph:
        return InlierGraph(self.indices, self.points, self.neighbors, self.mean_knn_distance)

    def iterate_groups(self) -> Iterator[tuple[Kind, "Neighborhoods"]]:
        """Yield the subgraph of each kind that has core nodes."""
        for kind in Kind:
            start, stop = np.searchsorted(self.kinds, np.array([kind, kind + 1], self.kinds.dtype)).tolist()
            group = Neighborhoods(*(values[start:stop] for values in self))
            if group.core_mask.any():
                yield kind, group._replace(neighbors=group.neighbors - start) if start else group


def choose_neighborhoods(
    cloud: PointCloud, preprocessed: PreprocessedCloud, config: UpsampleConfig, model: ModelSpec, threads: int
) -> Sweep | Neighborhoods:
    """Return angular neighborhoods if `cloud` is a spinning LiDAR's sweep, and spatial ones otherwise."""
    if sweep := detect_sweep(cloud, preprocessed, config, model):
        return sweep
    random_values = np.random.default_rng(config.seed).random((len(cloud), 2))
    return _build_groups(
        cloud, preprocessed, random_values, find_selected_mask(cloud, config), config, threads
    )


def detect_sweep(
    cloud: PointCloud, preprocessed: PreprocessedCloud, config: UpsampleConfig, model: ModelSpec
) -> Sweep | None:
    """Return the sweep that `cloud` forms, if it does and the options and the model allow that method."""
    if model.is_patch_based or config.method == "surface":
        return None
    ring_labels = get_ring_labels(cloud)
    ring_labels = None if ring_labels is None else ring_labels[preprocessed.indices]
    return find_sweep(
        preprocessed.points, preprocessed.sensor, ring_labels, required=config.method == "sweep"
    )


def build_neighborhoods(
    cloud: PointCloud,
    axis_scale: Array,
    random_values: Array,
    config: UpsampleConfig,
    threads: int,
    core_mask: Array | None = None,
) -> Neighborhoods:
    """Build the spatial neighborhoods of a tile. They are empty if it has too few usable points.

    Args:
        cloud: The N points of the tile and its halo, in input order.
        axis_scale: (3,) factors that give the axes one linear unit.
        random_values: (N, 2) uniform in [0, 1).
        core_mask: (N,) false for the halo.
    """
    indices = find_usable_unique_indices(cloud)
    preprocessed = PreprocessedCloud(indices, axis_scale, cloud.points[indices] * axis_scale, None)
    selected_mask = find_selected_mask(cloud, config) & (True if core_mask is None else core_mask)
    return _build_groups(cloud, preprocessed, random_values.astype(float), selected_mask, config, threads)


def estimate_outputs_per_node(group: Neighborhoods, target: SamplingTarget) -> Array:
    """Estimate the (N,) output points for each node of `group`, including the node itself if it is kept."""
    if target.spacing is not None:
        return _compute_ratios_for_spacing(group, target.spacing)
    return (target.count or 0) / group.weights.sum() * group.multiplicities + (not target.resample)


def estimate_outputs_for_spacing(neighborhoods: Neighborhoods, spacing: float) -> Array:
    """Estimate the output points for each core node, if they are `spacing` apart."""
    return _compute_ratios_for_spacing(neighborhoods, spacing)[neighborhoods.core_mask]


def _compute_ratios_for_spacing(neighborhoods: Neighborhoods, spacing: float) -> Array:
    lengths = np.minimum(neighborhoods.mean_knn_distance / spacing, 1e9)
    return np.where(neighborhoods.kinds == Kind.CURVE, lengths, AREA_PER_SQUARED_KNN_DISTANCE * lengths**2)


def _build_groups(
    cloud: PointCloud,
    preprocessed: PreprocessedCloud,
    random_values: Array,
    core_mask: Array,
    config: UpsampleConfig,
    threads: int,
) -> Neighborhoods:
    # A third random value, which is independent of each of the two that the methods use.
    priorities = (1021 * random_values[:, 0] + 769 * random_values[:, 1]) % 1
    multiplicities, vegetation_mask = np.ones(len(cloud), np.int32), detect_vegetation(cloud)

    def build_graphs(kind: Kind, indices: Array, points: Array) -> Iterator[tuple[Kind, InlierGraph | None]]:
        graph = build_indexed_graph(indices, points, threads)
        graph = graph and drop_near_duplicates(graph, priorities, threads)
        if kind == Kind.CURVE:
            yield kind, graph and link_curves(graph)
            return
        if graph and (lines := classify_lines(graph, preprocessed.points, kind == Kind.TERRAIN, threads)):
            curves = build_indexed_graph(
                graph.indices[lines.curve_mask], graph.points[lines.curve_mask], threads
            )
            yield Kind.CURVE, curves and link_curves(curves)
            owners = thin_points(graph.points, lines.thinning_radii, priorities[graph.indices])
            graph = merge_points(graph, np.where(lines.removed_mask, -1, owners), multiplicities, threads)
        graph = graph and drop_outliers(graph, vegetation_mask, threads)
        if (
            graph
            and config.resample
            and (coarse := coarsen_thick_surfaces(graph, priorities, vegetation_mask))
        ):
            graph = merge_points(graph._replace(points=coarse.points), coarse.owners, multiplicities, threads)
        yield kind, graph

    groups = [
        Neighborhoods(
            *graph,
            random_values=random_values.take(graph.indices, axis=0),
            multiplicities=multiplicities[graph.indices],
            core_mask=core_mask[graph.indices],
            kinds=np.full(len(graph.indices), kind, np.uint8),
        )
        for class_kind, selection in _split_classes(cloud, preprocessed.indices, config)
        for kind, graph in build_graphs(
            class_kind, preprocessed.indices[selection], preprocessed.points[selection]
        )
        if graph and len(graph.indices)
    ]
    return _concatenate_groups(groups) if groups else _create_empty_neighborhoods()


def _split_classes(
    cloud: PointCloud, indices: Array, config: UpsampleConfig
) -> list[tuple[Kind, Array | slice]]:
    """Divide the points at `indices` by what their classes say they sample, without the unselected ones."""
    if (classes := get_numeric_field(cloud, "classification")) is None:
        return [(Kind.SURFACE, slice(None))]
    classes = classes[indices]
    usable_mask = (
        ~np.isin(classes, NOISE_CLASSES) if config.classes is None else np.isin(classes, config.classes)
    )
    terrain_mask, wire_mask = np.isin(classes, TERRAIN_CLASSES), np.isin(classes, WIRE_CLASSES)
    return [
        (Kind.SURFACE, usable_mask & ~terrain_mask & ~wire_mask),
        (Kind.TERRAIN, usable_mask & terrain_mask),
        (Kind.CURVE, usable_mask & wire_mask),
    ]


def _create_empty_neighborhoods() -> Neighborhoods:
    integers, neighbors = np.empty(0, np.int32), np.empty((0, NEIGHBOR_COUNT), np.int32)
    return Neighborhoods(
        integers,
        np.empty((0, 3)),
        neighbors,
        np.empty(0),
        np.empty((0, 2)),
        integers,
        np.empty(0, bool),
        np.empty(0, np.uint8),
    )


def _concatenate_groups(groups: list[Neighborhoods]) -> Neighborhoods:
    """Join graphs that each have one kind, in the order of the kinds."""
    groups = sorted(groups, key=lambda group: group.kinds[0])
    if len(groups) == 1:
        return groups[0]
    starts = np.cumsum([0, *(len(group.kinds) for group in groups)]).tolist()
    shifted = [
        group._replace(neighbors=group.neighbors + start)
        for group, start in zip(groups, starts, strict=False)
    ]
    return Neighborhoods(*map(np.concatenate, zip(*shifted, strict=True)))
