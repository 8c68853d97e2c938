"""Training patches in HDF5, as PU1K and PU-GAN distribute them: `poisson_256` and `poisson_1024`."""

from functools import cache
from pathlib import Path

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from pointup.cloud import Array
from pointup.errors import InputError, ReadError
from pointup.training.data.crops import RawCrop, Sampling, sample_even_subset
from pointup.training.data.user_data import estimate_ground_truth


def split_patches(path: Path, point_count: int, validation_fraction: float) -> tuple[range, range]:
    """Return the training and validation indices. The last validate, as a shape's patches are adjacent."""
    patches = _read_patches(path)
    if point_count >= max(patches):
        raise InputError(
            f"{path}: crops.points must be below its patch size {max(patches)}, got {point_count}"
        )
    patch_count = len(patches[max(patches)])
    training_count = patch_count - max(round(patch_count * validation_fraction), 1)
    return range(training_count), range(training_count, patch_count)


def draw_patch(path: Path, indices: range, point_count: int, rng: np.random.Generator) -> RawCrop:
    """Rotate a random one of the patches at `indices`. Its input is the stored one of that size, if any."""
    patches, index = _read_patches(path), indices[rng.integers(len(indices))]
    rotation = Rotation.random(None, rng).as_matrix()
    truth = estimate_ground_truth(rng.permutation(patches[max(patches)][index]) @ rotation)
    if point_count in patches:
        return RawCrop(patches[point_count][index] @ rotation, truth, Sampling.EVEN)
    subset = sample_even_subset(truth[:, :3], point_count, truth[:, 6].sum())
    return RawCrop(truth[subset, :3], truth, Sampling.EVEN)


@cache
def _read_patches(path: Path) -> dict[int, Array]:
    """Return a (patch_count, size, 3) array for each patch size."""
    try:
        with h5py.File(path) as file:
            arrays = [np.asarray(values) for name, values in file.items() if name.startswith("poisson_")]
    except OSError as error:
        raise ReadError(f"{path}: not a readable HDF5 file") from error
    is_consistent = all(a.ndim == 3 and a.shape[2] >= 3 and len(a) == len(arrays[0]) > 1 for a in arrays)
    if not (arrays and is_consistent and all(np.isfinite(values).all() for values in arrays)):
        raise ReadError(
            f"{path}: needs poisson_256 and poisson_1024, each a finite (patches, points, 3) array"
        )
    return {values.shape[1]: values[..., :3] for values in arrays}
