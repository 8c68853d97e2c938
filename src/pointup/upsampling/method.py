"""The interface between the driver, `pipeline.generate_points`, and an upsampling method.

A method describes its `Workload`. The driver partitions that into blocks, allocates the count among them,
and passes each to `upsample_block`. In this interface, N is the number of points that the method sees.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pointup.cloud import Array
from pointup.models.backends import Map


@dataclass(frozen=True)
class SamplingTarget:
    """What to generate. Exactly one of `count` and `spacing` is set."""

    count: int | None  # generated points, excluding the input points
    spacing: float | None  # root of the area per output point, in the cloud's units
    resample: bool  # whether the generated points replace the input points
    seed: int


@dataclass(frozen=True)
class Workload:
    """The input of the driver's partitioning and count allocation."""

    point_indices: Array  # (N,) index of each point in the cloud
    core_indices: Array  # ascending indices of the points to upsample; the others are a tile's halo
    split_coordinates: Array  # (N, D) blocks are boxes in these coordinates
    outputs_per_input: Array  # (N,) estimated output points; bounds the memory of a block
    count_weights: Array  # (N,) `count` is allocated to blocks in proportion to these
    count: int | None  # points to generate, or None if each block derives its count from the spacing
    block_size_factor: int = 1  # of the limits in `blocks`


class OptionalOutputs(NamedTuple):
    """The fields of `GeneratedPoints` that a method must compute."""

    core_normals: bool = False
    uncertainty: bool = False
    weights: bool = True  # otherwise a method may return only the nearest input point


@dataclass(frozen=True)
class BlockTask:
    """One block of a workload."""

    block_index: int
    core_indices: Array  # ascending indices of the block's points
    count: int | None  # points to generate
    output_offset: int  # sum of `count` over the preceding blocks
    outputs: OptionalOutputs
    map: Map  # runs network batches, in parallel if the blocks themselves do not


class GeneratedPoints(NamedTuple):
    """The result of one block. The driver remaps its indices from the method's points to the cloud."""

    points: Array  # (M, 3) float64
    normals: Array  # (M, 3) float32, unit length, unoriented
    knn_indices: Array  # (M, S) input points to interpolate attributes from, nearest first
    knn_weights: Array  # (M, S) float32; rows sum to 1; zero for an input point on another surface
    core_indices: Array  # (C,) the block's input points
    core_normals: Array | None  # (C, 3) their unoriented normals, if the task requested them
    uncertainty: Array | None = None  # (M,) expected distance to the true surface, if the task requested it
    outlier_count: int = 0  # input points that the block rejected, and that generated nothing


class Method(Protocol):
    """An upsampling algorithm, bound to one cloud or tile and one `SamplingTarget`."""

    workload: Workload

    def upsample_block(self, task: BlockTask) -> GeneratedPoints:
        """Generate the points of one block. Calls may be concurrent, and must not depend on their order."""
