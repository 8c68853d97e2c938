"""The processes that share a run: one, or several under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import distributed

from pointup.models.torch_backend import resolve_device


class DistributedContext(NamedTuple):
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        """Only the main process validates and writes."""
        return self.rank == 0

    @property
    def has_bfloat16(self) -> bool:
        """Other CPUs emulate it, which makes a step several times slower."""
        return self.device.type == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"

    def synchronize(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    device = resolve_device(device_name)
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(0, 1, device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    )
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
