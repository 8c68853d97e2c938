"""The sources of a run, and the endless sequence of shards that is cut from them. It imports no PyTorch."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from threading import Thread
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from pointup.cloud import Array
from pointup.errors import InputError
from pointup.io.atomic import write_atomically
from pointup.ops.mesh import Mesh
from pointup.training.config import CropConfig, DataConfig, Recipe
from pointup.training.data.crops import Crop, RawCrop, cut_crop, pack_crop
from pointup.training.data.csg_shapes import generate_csg_shape
from pointup.training.data.hdf5_patches import draw_patch, split_patches
from pointup.training.data.organic_shapes import deform_mesh, generate_organic_shape
from pointup.training.data.scanner import ShapeGenerator, simulate_scan
from pointup.training.data.user_data import (
    Categories,
    cut_dense_scan,
    find_files,
    hash_name,
    is_hdf5_file,
    is_training_mesh,
    read_training_mesh,
    split_files,
)
from pointup.training.data.wires import generate_wire_crop

MESH_DEFORMATIONS = ((2.0, 0.8), (0.7, 0.5))  # wavelength and probability
SCENE_MESH_COUNT = 4  # of the user's meshes that a simulated scan may contain


class Source(Protocol):
    @property
    def path(self) -> Path | None:
        """The user's file that it reads, if any."""

    def draw_crop(self, config: CropConfig, rng: np.random.Generator) -> RawCrop: ...


@dataclass(frozen=True)
class Surface:
    """An object or a scan, which is generated again from its seed whenever it is needed."""

    generate: Callable[[np.random.Generator], Array]
    seed: tuple[int, int]
    path: Path | None = None
    cache_path: Path | None = None  # for a part of a dense scan, whose file is slow to read

    def draw_crop(self, config: CropConfig, rng: np.random.Generator) -> RawCrop:
        return cut_crop(_load_surface(self), config, rng)


@dataclass(frozen=True)
class StoredPatches:
    path: Path
    indices: range

    def draw_crop(self, config: CropConfig, rng: np.random.Generator) -> RawCrop:
        return draw_patch(self.path, self.indices, config.points, rng)


class WireScenes:
    path = None

    def draw_crop(self, config: CropConfig, rng: np.random.Generator) -> RawCrop:
        return generate_wire_crop(config, rng)


class ShardTask(NamedTuple):
    source: Source
    config: CropConfig
    crop_count: int
    even_truth_ratio: int | None
    rng: np.random.Generator


class CropDataset(NamedTuple):
    """A shard is a stack of crops of one random source. It depends only on its index and the seeds."""

    recipe: Recipe
    sources: list[Source]
    even_truth_ratio: int | None
    rank: int = 0

    def get_shard_count(self, crop_count: int) -> int:
        return math.ceil(crop_count / self.recipe.buffer.crops_per_surface)

    def get_task(self, index: int) -> ShardTask:
        recipe, rng = self.recipe, np.random.default_rng([self.recipe.seed, self.rank, index])
        source = self.sources[rng.integers(len(self.sources))]
        return ShardTask(source, recipe.crops, recipe.buffer.crops_per_surface, self.even_truth_ratio, rng)


def load_shard(task: ShardTask) -> Crop[Array]:
    raw_crops = (task.source.draw_crop(task.config, task.rng) for _ in range(task.crop_count))
    crops = [pack_crop(crop, task.config, task.even_truth_ratio) for crop in raw_crops]
    return Crop(*map(np.stack, zip(*crops, strict=True)))


def exit_with_parent() -> None:
    """Initialize a loader process, which would otherwise outlive a training process that is killed."""

    def wait_and_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    Thread(target=wait_and_exit, daemon=True).start()


def plan_sources(
    recipe: Recipe, data: Path | None, cache_directory: Path
) -> tuple[list[Source], list[Source]]:
    """Return the training sources and the validation sources, which share no file, patch or seed."""
    config = recipe.data
    hdf5_paths = list(filter(is_hdf5_file, find_files(data))) if data else []
    patches = {path: split_patches(path, recipe.crops.points, config.validation) for path in hdf5_paths}
    files = split_files(data, config.validation) if data and not patches else ({}, {})

    def plan_split(index: int, name: str, fraction: float) -> list[Source]:
        stored = [StoredPatches(path, indices[index]) for path, indices in patches.items()]
        return [
            *_plan_surfaces(recipe, files[index], cache_directory / name, fraction),
            *[WireScenes()] * math.ceil(config.wires * fraction),
            *stored * math.ceil(config.own * fraction),
        ]

    training, validation = plan_split(0, "training", 1), plan_split(1, "validation", config.validation)
    if not (training and validation):
        raise InputError(
            "the recipe generates no shapes, so it needs --data: HDF5 patches, or two or more files"
        )
    return training, validation


def prepare_sources(sources: list[Source]) -> Iterator[float]:
    """Read each of the user's files, so that a bad one stops the run early. Yield the completed fraction."""
    surfaces = {s.cache_path or s.path: s for s in sources if isinstance(s, Surface) and s.path}
    for index, surface in enumerate(sorted(surfaces.values(), key=lambda surface: str(surface.path))):
        yield index / len(surfaces)
        if surface.cache_path is None and surface.path:
            read_training_mesh(surface.path)
        elif surface.cache_path and not surface.cache_path.exists():
            surface.cache_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(surface.cache_path) as temporary_path:
                np.save(temporary_path, surface.generate(np.random.default_rng(surface.seed)))


@lru_cache(maxsize=16)
def _load_surface(surface: Surface) -> Array:
    if surface.cache_path:
        return np.load(surface.cache_path)
    return surface.generate(np.random.default_rng(surface.seed)).astype(np.float32)


def _plan_surfaces(
    recipe: Recipe, categories: Categories, directory: Path, fraction: float
) -> Iterator[Surface]:
    config = recipe.data

    def get_seed(name: str) -> tuple[int, int]:
        return recipe.seed, hash_name(f"{directory.name}/{name}")

    meshes: list[ShapeGenerator] = []
    is_mesh = any(is_training_mesh(paths[0]) for paths in categories.values())
    for index, (category, path, is_repeat) in enumerate(_draw_files(categories, config, fraction)):
        if is_mesh:
            meshes.append(partial(_load_mesh, path, is_repeat, category in config.deformed_categories))
            yield Surface(partial(_sample_shape, meshes[-1], config.samples), get_seed(f"mesh-{index}"), path)
        else:
            name = f"dense-{index}"
            yield Surface(
                partial(cut_dense_scan, path, config.samples), get_seed(name), path, directory / f"{name}.npy"
            )
    for name, count, generate_shape in [
        ("machined", config.machined, generate_csg_shape),
        ("organic", config.organic, generate_organic_shape),
    ]:
        generate = partial(_sample_shape, generate_shape, config.samples)
        yield from (Surface(generate, get_seed(f"{name}-{i}")) for i in range(math.ceil(count * fraction)))
    for index in range(math.ceil(config.scans * fraction)):
        start = index * SCENE_MESH_COUNT % max(len(meshes), 1)
        shapes = meshes[start : start + SCENE_MESH_COUNT] or [generate_organic_shape]
        yield Surface(
            partial(simulate_scan, shape_generators=[generate_csg_shape, *shapes]), get_seed(f"scan-{index}")
        )


def _draw_files(
    categories: Categories, config: DataConfig, fraction: float
) -> Iterator[tuple[str, Path, bool]]:
    """Yield a category, a file and whether it was drawn before. Categories alternate by their weights."""
    counts = dict.fromkeys(categories, 0)
    for _ in range(math.ceil(config.own * fraction) if categories else 0):
        name = min(counts, key=lambda name: counts[name] / config.category_weights.get(name, 1))
        paths = categories[name]
        yield name, paths[counts[name] % len(paths)], counts[name] >= len(paths)
        counts[name] += 1


def _load_mesh(path: Path, is_repeat: bool, is_deformable: bool, rng: np.random.Generator) -> Mesh:
    """Read a mesh into the unit sphere. One that was drawn before is stretched or bent into a new shape."""
    mesh = read_training_mesh(path).normalize_to_unit_sphere()
    if is_repeat and rng.random() < 0.7:
        mesh = Mesh(Rotation.random(None, rng).apply(mesh.vertices) * rng.uniform(0.7, 1.3, 3), mesh.faces)
    if is_repeat and is_deformable:
        mesh = deform_mesh(mesh, MESH_DEFORMATIONS, rng)
    return mesh.normalize_to_unit_sphere()


def _sample_shape(generate_shape: ShapeGenerator, sample_count: int, rng: np.random.Generator) -> Array:
    points, normals, area = generate_shape(rng).sample(sample_count, rng)
    return np.column_stack([points, normals, np.full(sample_count, area / sample_count)])
