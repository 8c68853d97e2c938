"""The two upsampling tasks of a tile. Each can run in any process that sees the work directory.

A task writes its files atomically and deterministically, so it can be lost or run twice.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.chunks import find_extreme_indices
from pointup.tiling.executors import raise_if_cancelled
from pointup.tiling.fingerprints import SharedModel
from pointup.tiling.loading import TileLayout, read_tile_with_halo
from pointup.tiling.sources import FILE_INDEX
from pointup.tiling.storage import TileStore, concatenate_records, read_arrays, write_arrays, write_records
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.method import SamplingTarget
from pointup.upsampling.neighborhoods import Neighborhoods, build_neighborhoods, estimate_outputs_for_spacing
from pointup.upsampling.pipeline import generate_chunks
from pointup.upsampling.preprocess import find_selected_mask


class Manifest(NamedTuple):
    """What a prepared run knows about the whole cloud."""

    axis_scale: Array  # (3,)
    file_boxes: Array  # (F, 2, 3)
    chunk_files: Array  # (C,) the file of each chunk
    chunk_counts: Array  # (C, 3) valid, selected and kept input points
    extreme_records: Array  # of the kept input points
    tile_weights: Array  # (T,) 0 where nothing generates
    generated_counts: Array  # (T,) unused if the target is a spacing


class TileSummary(NamedTuple):
    """The generated records of a tile."""

    file_runs: Array  # (R, 2) the output file and length of each consecutive run
    extreme_records: Array
    generating_count: Array  # () input points that generated some


def build_tile_graph(
    store: TileStore, layout: TileLayout, config: UpsampleConfig, threads: int, tile: int
) -> tuple[int, float]:
    """Store the neighborhoods of a tile and its halo.

    Returns:
        Its weight in the allocation of the count, and its estimated output count if the target is a spacing.
    """
    records, core_mask = read_tile_with_halo(store, layout.tile_boxes, tile)
    cloud, random_values = store.schema.copy_records(records), records["random_values"].astype(float)
    if not find_selected_mask(cloud, config)[core_mask].any():
        return 0, 0
    neighborhoods = build_neighborhoods(cloud, layout.axis_scale, random_values, config, threads, core_mask)
    if not (weight := int(neighborhoods.weights.sum())):
        return 0, 0
    write_arrays(store.get_path(tile, "graph"), {"records": records, **neighborhoods._asdict()})
    return weight, estimate_outputs_for_spacing(neighborhoods, config.spacing).sum() if config.spacing else 0


def upsample_tile(
    store: TileStore, config: UpsampleConfig, model: SharedModel, threads: int, tile: int
) -> None:
    """Run the driver on the tile's neighborhoods, and store the generated records."""
    if store.get_path(tile, "summary").exists():
        return
    manifest = Manifest(**read_arrays(store.manifest_path))
    arrays = read_arrays(store.get_path(tile, "graph"))
    cloud, neighborhoods = store.schema.copy_records(arrays.pop("records")), Neighborhoods(**arrays)
    count = None if config.spacing else int(manifest.generated_counts[tile])
    seed = int(np.random.SeedSequence([config.seed, tile]).generate_state(1)[0])
    target = SamplingTarget(count, config.spacing, config.resample, seed)
    nearby_files = np.unique(cloud.attributes[FILE_INDEX])
    file_runs, extreme_records, generating_counts = [], [], []

    def generate_records() -> Iterator[Array]:
        backend = model.get_backend()
        chunks = generate_chunks(backend, cloud, manifest.axis_scale, neighborhoods, target, config, threads)
        with closing(chunks):
            for chunk in chunks:
                raise_if_cancelled()
                generating_counts.append(chunk.generating_count)
                for file_index, part in _split_by_file(chunk.cloud, manifest, nearby_files):
                    records = store.schema.pack_records(part)
                    file_runs.append((file_index, len(part)))
                    extreme_records.append(records.take(find_extreme_indices(part)))
                    yield records

    write_records(store.get_path(tile, "result"), generate_records())
    summary = TileSummary(
        np.array(file_runs, np.int64).reshape(-1, 2),
        concatenate_records(extreme_records, store.schema.output_dtype),
        np.array(sum(generating_counts)),
    )
    write_arrays(store.get_path(tile, "summary"), summary._asdict())
    store.get_path(tile, "graph").unlink(missing_ok=True)


def _split_by_file(
    generated: PointCloud, manifest: Manifest, nearby_files: Array
) -> Iterator[tuple[int, PointCloud]]:
    """Assign each generated point to the file whose box holds it, or is nearest.

    Horizontal distance comes first, then vertical. Where boxes overlap, a point stays in the file of its
    nearest input point.
    """
    if len(nearby_files) == 1:
        yield int(nearby_files[0]), generated
        return

    def compute_box_distances(boxes: Array) -> tuple[Array, Array]:
        gaps = np.maximum(boxes[..., 0, :] - generated.points, generated.points - boxes[..., 1, :])
        x, y, z = (np.maximum(gaps, 0) * manifest.axis_scale).T
        return np.hypot(x, y), z

    file_indices = generated.attributes[FILE_INDEX]
    best_horizontal, best_vertical = compute_box_distances(manifest.file_boxes[file_indices])
    for file_index in nearby_files:
        horizontal, vertical = compute_box_distances(manifest.file_boxes[file_index])
        nearer_mask = (horizontal < best_horizontal) | (
            (horizontal == best_horizontal) & (vertical < best_vertical)
        )
        file_indices[nearer_mask] = file_index
        best_horizontal[nearer_mask], best_vertical[nearer_mask] = (
            horizontal[nearer_mask],
            vertical[nearer_mask],
        )
    for file_index in np.unique(file_indices).tolist():
        yield file_index, generated.select(file_indices == file_index)
