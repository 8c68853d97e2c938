"""Running a model in PyTorch, from its safetensors weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from threading import RLock
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pointup.cloud import Array
from pointup.errors import InputError, ModelError
from pointup.models.registry import WEIGHTS_FILENAME, ModelSpec, find_model, validate_device
from pointup.networks.differentiable import UpsamplingModule
from pointup.networks.pu_transformer import PuTransformer
from pointup.networks.puno import Puno
from pointup.networks.surface import SurfaceNetwork
from pointup.ops import torch_boundary, torch_samples  # noqa: F401 (they register their kernels)

BYTES_PER_BLOCK_FACTOR = 4 << 30  # of GPU memory
MAX_BLOCK_SIZE_FACTOR = 8

NETWORKS: dict[str, Callable[..., torch.nn.Module]] = {
    "surface": SurfaceNetwork,
    "puno": Puno,
    "pu-transformer": PuTransformer,
}


def resolve_device(device: str) -> torch.device:
    validate_device(device)
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device='cuda' was requested, but PyTorch finds no GPU")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


def load_network(model: ModelSpec) -> torch.nn.Module:
    path = model.directory / WEIGHTS_FILENAME
    try:
        network = NETWORKS[model.architecture](**model.sizes)
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError, TypeError, LookupError) as error:
        raise ModelError(f"{path} is missing, corrupt, or does not match the model's sizes") from error
    return network.eval()


def load_module(model: str | Path = "default", ratio: int = 4) -> torch.nn.Module:
    """Load a model as a differentiable module from (B, N, 3) tensors to (B, `ratio` N, 3), in eval mode."""
    return UpsamplingModule(load_network(find_model(model)), ratio).eval()


class TorchBackend:
    """Implements `backends.Backend` with tensors. The stage named "" is the whole network."""

    def __init__(self, model: ModelSpec, device: str) -> None:
        self.model, self._device = model, resolve_device(device)
        self._network = load_network(model).to(self._device).requires_grad_(False)
        self._caller_thread_count = torch.get_num_threads()
        self.lock: AbstractContextManager[Any] = nullcontext()
        self.batch_size, self.block_size_factor, self._mixed_precision = 1 << 14, 1, False
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
            self.block_size_factor = min(max(memory // BYTES_PER_BLOCK_FACTOR, 1), MAX_BLOCK_SIZE_FACTOR)
            self.batch_size, self.lock = self.block_size_factor << 15, RLock()
            self._mixed_precision = not model.is_patch_based and torch.cuda.is_bf16_supported(False)

    def run_stage(
        self, stage: str, inputs: Sequence[Array | Tensor], tables: Sequence[Array | Tensor], map: Any
    ) -> list[Tensor]:
        module = self._network.get_submodule(stage)
        torch.set_num_threads(1)  # for this thread; callers run several concurrently instead
        try:
            with self.lock, torch.autocast(self._device.type, torch.bfloat16, self._mixed_precision):
                batches = zip(*(self.upload(values).split(self.batch_size) for values in inputs), strict=True)
                shared = [self.upload(table) for table in tables]
                results = [module(*batch, *shared) for batch in batches]
                return [torch.cat(outputs) for outputs in zip(*results, strict=True)]
        finally:
            torch.set_num_threads(self._caller_thread_count)

    def is_on_device(self, values: Tensor) -> bool:
        return values.device == next(self._network.parameters()).device

    def upload(self, values: Array | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else torch.tensor(values, device=self._device)
        return tensor.long() if tensor.dtype == torch.int32 else tensor

    def to_numpy(self, values: Tensor) -> Array:
        return (values.int() if values.dtype == torch.int64 else values).numpy(force=True)
