"""The backend that runs the surface network's kernels on NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pointup.cloud import Array
from pointup.models.cpu.stages import run_embedding, run_message_passing, run_patch_head, run_projection_head
from pointup.models.cpu.weights import load_stage_weights
from pointup.models.registry import ModelSpec
from pointup.networks.constants import MEAN_PATCH_AREA, STATE_SIZE
from pointup.ops.repulsion import apply_repulsion

if TYPE_CHECKING:
    from pointup.models.backends import Map

PROJECTION_BATCH_FACTOR = 8  # a query point is that much less work than an input point in one layer
RETAINED_HEAP_BYTES = 62 << 20  # nearly the most that glibc's dynamic threshold allows


class CpuBackend:
    """Implements `backends.Backend`."""

    block_size_factor = 1
    lock: AbstractContextManager[Any] = nullcontext()
    batch_size = 512  # the unit of work that threads share

    def __init__(self, model: ModelSpec) -> None:
        self.model, self._weights = model, load_stage_weights(model)
        # glibc returns free memory to the system beyond twice the largest block freed so far. Without this
        # block, every call on a small cloud spends a fifth of its time on faulting its pages in again.
        np.empty(RETAINED_HEAP_BYTES // 2, np.uint8)

    def run_stage(
        self, stage: str, inputs: Sequence[Array], tables: Sequence[Array], map: "Map"
    ) -> list[Array]:
        weights, row_count, sizes = self._weights[stage], len(inputs[0]), self.model.sizes
        inputs = [_convert_to_matrix(values) for values in inputs]

        def run_batches(
            run_kernel: Callable[..., None], output_widths: Sequence[int], batch_size: int = self.batch_size
        ) -> list[Array]:
            outputs = [np.empty((row_count, width), np.float32) for width in output_widths]

            def run_batch(start: int) -> None:
                rows = slice(start, start + batch_size)
                batch_outputs = tuple(values[rows] for values in outputs)
                run_kernel(weights.layers, *(values[rows] for values in inputs), *tables, batch_outputs)

            list(map(run_batch, range(0, row_count, batch_size)))
            return outputs

        if stage == "operator":
            batch_size = PROJECTION_BATCH_FACTOR * self.batch_size
            steps, normals, errors = run_batches(run_projection_head, [3, 3, 1], batch_size)
            return [steps, normals, errors[:, 0]] if sizes.get("uncertainty_head") else [steps, normals]
        if stage == "patches":  # the columns are 18 coefficients, a log area, and the logits
            (values,) = run_batches(run_patch_head, [21 if sizes.get("outlier_head") else 20])
            areas = MEAN_PATCH_AREA * np.exp(2 * values[:, 18])
            return [values[:, :18].reshape(-1, 6, 3), areas, *values[:, 19:].T.copy()]
        run_kernel = partial(
            run_embedding if stage == "embedding" else run_message_passing, weights.vector_count
        )
        return run_batches(run_kernel, [sizes["width"], STATE_SIZE, weights.latent_width])

    def upload(self, values: Array) -> Array:
        return values

    def to_numpy(self, values: Array) -> Array:
        return values


def compile_kernels() -> None:
    """Call the backend's kernels on no points, with the argument types and in the order of a real run."""
    layer, matrix = np.empty((0, 1, 1), np.float32), np.empty((0, 1), np.float32)
    indices, outputs = np.empty((0, 1), np.int32), (matrix,) * 3
    run_embedding(0, (layer,) * 4, matrix, matrix, matrix, outputs)
    run_message_passing(0, (layer,) * 5, matrix, matrix, indices, matrix, matrix, matrix, outputs)
    run_patch_head((layer,) * 2, matrix, (matrix,))
    lengths = np.ones(1, np.float32)
    apply_repulsion(np.zeros((1, 3)), np.zeros((1, 3), np.float32), lengths, lengths, 0)
    run_projection_head((layer,) * 3, indices, matrix, matrix, matrix, outputs)


def _convert_to_matrix(values: Array) -> Array:
    """Flatten (n, ...) `values` to contiguous rows of 32-bit numbers, as the kernels require."""
    dtype = np.float32 if values.dtype.kind == "f" else np.int32
    return np.ascontiguousarray(values, dtype).reshape(len(values), math.prod(values.shape[1:]))
