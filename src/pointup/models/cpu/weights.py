"""Conversion of the surface network's parameters to the packed weights of its kernels.

Constant factors, offsets and the affine maps of layer normalization are folded into the linear layers.
A matrix here is (outputs, inputs + 1), with the bias as its last column.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from pointup.cloud import Array
from pointup.errors import ModelError
from pointup.models.cpu.layers import pack_linear
from pointup.models.cpu.stages import EMBEDDED_OFFSET_SIZE
from pointup.models.registry import WEIGHTS_FILENAME, ModelSpec
from pointup.networks.constants import (
    EDGE_FEATURE_COUNT,
    FLAT_DISK_PATCH,
    MESSAGE_SCALE,
    OUTPUT_GAIN,
    PLANE_QUADRIC,
)


class StageWeights(NamedTuple):
    layers: tuple[Array, ...]  # packed, in the order that the stage's kernel applies them
    latent_width: int = 0  # of the stage's output, with its vectors
    vector_count: int = 0


def load_stage_weights(model: ModelSpec) -> dict[str, StageWeights]:
    """Read the weights of each stage. Every shape is checked, because the kernels check no bounds."""
    path = model.directory / WEIGHTS_FILENAME
    try:
        reader = _WeightReader(load(path.read_bytes()), **model.sizes)
        embedding, *layers, patch_head, projection_head = model.stages
        stages = {embedding: reader.read_embedding(embedding, is_last=not layers)}
        stages |= {name: reader.read_message_passing(name, is_last=name == layers[-1]) for name in layers}
        stages[patch_head] = reader.read_patch_head(patch_head)
        stages[projection_head] = reader.read_projection_head(projection_head)
        if reader.parameters:
            raise ValueError(f"unexpected parameter {min(reader.parameters)}")
    except (OSError, SafetensorError, ValueError, TypeError, LookupError) as error:
        raise ModelError(f"{path} is corrupt, or does not match the model's sizes ({error!r})") from error
    return stages


@dataclass
class _WeightReader:
    """Removes `parameters` as it reads them. The other fields are the arguments of `SurfaceNetwork`."""

    parameters: dict[str, Array]
    width: int
    edge_width: int
    rounds: int
    links: int
    operator_width: int
    vector_count: int = 0
    modulated: bool = False
    outlier_head: bool = False
    uncertainty_head: bool = False

    def read_embedding(self, name: str, is_last: bool) -> StageWeights:
        layers = [
            self._read_gated_sum(f"{name}.messages", 9),
            self._read_linear(f"{name}.point.0", self.width, self.edge_width + EMBEDDED_OFFSET_SIZE),
            self._read_linear(f"{name}.point.2", self.width, self.width),
        ]
        return self._append_quadric_head(layers, f"{name}.publish", is_last)

    def read_message_passing(self, name: str, is_last: bool) -> StageWeights:
        own = np.pad(self._read(f"{name}.own.weight", self.edge_width, self.width), [(0, 0), (0, 1)])
        update = self._read_linear(f"{name}.update.0", self.width, self.width + self.edge_width)
        self._fold_norm(f"{name}.norm", own, update)
        messages = self._read_gated_sum(f"{name}.messages", EDGE_FEATURE_COUNT + 3 * self.vector_count)
        vector_columns = EDGE_FEATURE_COUNT + _interleave_components(self.vector_count)
        messages[:, EDGE_FEATURE_COUNT:-1] = messages[:, vector_columns]
        layers = [own, messages, update, self._read_linear(f"{name}.update.2", self.width, self.width)]
        return self._append_quadric_head(layers, f"{name}.publish", is_last)

    def read_patch_head(self, name: str) -> StageWeights:
        width = self.width // 2
        hidden = self._read_linear(f"{name}.hidden.1", width, self.width)
        self._fold_norm(f"{name}.hidden.0", hidden)
        shape = OUTPUT_GAIN * self._read_linear(f"{name}.shape", 18, width)
        shape[:, -1] += np.ravel(FLAT_DISK_PATCH)
        outputs = [shape, OUTPUT_GAIN * self._read_linear(f"{name}.area", 1, width)]
        outputs.append(self._read_linear(f"{name}.foliage", 1, width))
        if self.outlier_head:
            outputs.append(self._read_linear(f"{name}.outlier", 1, width))
        return StageWeights((pack_linear(hidden), pack_linear(np.concatenate(outputs))))

    def read_projection_head(self, name: str) -> StageWeights:
        width = self.operator_width
        outputs = [self._read_linear(f"{name}.vote", 7, width)]
        if self.uncertainty_head:
            outputs.append(self._read_linear(f"{name}.uncertainty", 1, width))
        layers = [
            self._read_linear(f"{name}.place", width, 13),
            self._read_linear(f"{name}.deeper", width, width),
            OUTPUT_GAIN * np.concatenate(outputs),
        ]
        return StageWeights(tuple(map(pack_linear, layers)))

    def _append_quadric_head(self, layers: list[Array], name: str, is_last: bool) -> StageWeights:
        latent_width = self.operator_width * (1 + self.modulated) if is_last else self.edge_width
        vector_count = 0 if is_last else self.vector_count
        outputs = [self._read_linear(f"{name}.code", latent_width, self.width)]
        if vector_count:
            vectors = self._read_linear(f"{name}.vectors", 3 * vector_count, self.width)
            outputs.append(OUTPUT_GAIN * vectors[_interleave_components(vector_count)])
        outputs.append(OUTPUT_GAIN * self._read_linear(f"{name}.quadric", len(PLANE_QUADRIC), self.width))
        outputs[-1][:, -1] += PLANE_QUADRIC
        head = np.concatenate(outputs)
        self._fold_norm(f"{name}.norm", head)
        packed = tuple(map(pack_linear, [*layers, head]))
        return StageWeights(packed, latent_width + 3 * vector_count, vector_count)

    def _read_gated_sum(self, name: str, feature_count: int) -> Array:
        gate = self._read_linear(f"{name}.gate", self.edge_width, feature_count)
        value = MESSAGE_SCALE * self._read_linear(f"{name}.value", self.edge_width, feature_count)
        return np.stack([gate, value], axis=1).reshape(-1, feature_count + 1)

    def _fold_norm(self, name: str, *matrices: Array) -> None:
        """Make `matrices` include the affine map of a layer normalization of their first `width` inputs."""
        weight, bias = self._read(f"{name}.weight", self.width), self._read(f"{name}.bias", self.width)
        for matrix in matrices:
            matrix[:, -1] += (matrix[:, : self.width] * bias).sum(1)
            matrix[:, : self.width] *= weight

    def _read_linear(self, name: str, output_width: int, input_width: int) -> Array:
        weight = self._read(f"{name}.weight", output_width, input_width)
        return np.column_stack([weight, self._read(f"{name}.bias", output_width)])

    def _read(self, name: str, *shape: int) -> Array:
        values = self.parameters.pop(name)
        if values.shape != shape:
            raise ValueError(f"{name} has shape {values.shape}, expected {shape}")
        return values.astype(np.float32, copy=False)


def _interleave_components(vector_count: int) -> Array:
    """Return the indices that reorder the network's x x ... y y ... z z to the kernels' x y z x y z ..."""
    return np.arange(3 * vector_count).reshape(3, vector_count).T.ravel()
