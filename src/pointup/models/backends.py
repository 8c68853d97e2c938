"""Backends, which own the arrays of a network and run its stages. The CPU backend needs no PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from pointup.cloud import Array
from pointup.errors import MissingExtraError
from pointup.models.cpu.backend import CpuBackend, compile_kernels
from pointup.models.registry import ModelSpec, validate_device
from pointup.ops.jit import schedule_warm_up

type DeviceArray = Any  # a backend's own array type, which stays on its device between stages
type Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map` or a thread pool's


class Backend(Protocol):
    model: ModelSpec
    batch_size: int  # points that a stage processes at a time
    block_size_factor: int  # of the limits in `upsampling.blocks`
    lock: AbstractContextManager[Any]  # held while a block is on the device, so that threads add no memory

    def run_stage(
        self, stage: str, inputs: Sequence[DeviceArray], tables: Sequence[DeviceArray], map: Map
    ) -> list[DeviceArray]:
        """Run a submodule on batches of the rows of `inputs`. Every batch sees all of `tables`.

        Arguments may be NumPy arrays or earlier results. `map` may run batches concurrently.
        """

    def upload(self, values: Array) -> DeviceArray:
        """Move `values` to the device, unless they are there."""

    def to_numpy(self, values: DeviceArray) -> Array: ...


def load_backend(model: ModelSpec, device: str, threads: int = 1) -> Backend:
    """Load `model`. With several `threads`, a first run compiles kernels on two cores."""
    validate_device(device)
    if not model.is_patch_based and device != "cuda":
        if threads > 1:
            schedule_warm_up(compile_kernels)
        return CpuBackend(model)
    try:
        from pointup.models.torch_backend import TorchBackend
    except ImportError as error:
        purpose = model.architecture if model.is_patch_based else "the cuda device"
        raise MissingExtraError(purpose, "torch") from error
    return TorchBackend(model, "cpu" if device == "auto" else device)  # no GPU has been measured
