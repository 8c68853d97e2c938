"""A ring of training crops on the device, which loader processes refill."""

import multiprocessing
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pointup.cloud import Array
from pointup.training.data.crops import Crop
from pointup.training.data.dataset import CropDataset, exit_with_parent, load_shard

PREFETCH_FACTOR = 3  # shards in flight for each loader


class ShardLoader:
    """Yields the shards of a dataset in order. With no executor, it computes each when it is needed."""

    def __init__(
        self, dataset: CropDataset, executor: ProcessPoolExecutor | None, prefetch_count: int
    ) -> None:
        self._dataset, self._executor, self._prefetch_count = dataset, executor, prefetch_count
        self._futures = deque[Future[Crop[Array]]]()

    def is_ready(self) -> bool:
        """Whether the next shard is available without waiting for a loader process."""
        return not self._futures or self._futures[0].done()

    def load(self, index: int) -> Crop[Array]:
        """Return the shard at `index`, which must follow that of the previous call."""
        if self._executor is None:
            return load_shard(self._dataset.get_task(index))
        while len(self._futures) <= self._prefetch_count:
            task = self._dataset.get_task(index + len(self._futures))
            self._futures.append(self._executor.submit(load_shard, task))
        return self._futures.popleft().result()


@contextmanager
def start_loaders(loader_count: int) -> Iterator[partial[ShardLoader]]:
    """Yield a function that makes a `ShardLoader` for a dataset, on `loader_count` shared processes."""
    # A forked process would inherit the CUDA context.
    context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(loader_count, context, exit_with_parent) if loader_count else None
    try:
        yield partial(ShardLoader, executor=executor, prefetch_count=PREFETCH_FACTOR * loader_count)
    finally:
        if executor:
            executor.shutdown(wait=False, cancel_futures=True)


class ReplayBuffer:
    """Holds the latest `shard_capacity` shards. Shard i has a fixed slot, so a resumed run can rebuild it."""

    def __init__(self, loader: ShardLoader, shard_capacity: int, device: torch.device) -> None:
        self._loader, self._shard_capacity, self._device = loader, shard_capacity, device
        self._storage: list[Tensor] = []
        self._size = torch.zeros((), device=device)  # a tensor, so that a captured step reads its changes
        self.shard_count = 0  # loaded so far

    def fill(self, shard_count: int, block: bool = True) -> None:
        """Load shards until `shard_count` have been seen or, unless `block`, until a loader is behind."""
        if not self._storage:
            self.shard_count = max(shard_count - self._shard_capacity, 0)
        while self.shard_count < shard_count and (block or self._loader.is_ready()):
            self._store_shard(self._loader.load(self.shard_count))

    def sample(self, count: int) -> Crop[Tensor]:
        """Draw a batch of `count` crops, with replacement."""
        indices = (torch.rand(count, device=self._device) * (self._size - 0.01)).long()
        return Crop(*(values[indices] for values in self._storage))

    def _store_shard(self, shard: Crop[Array]) -> None:
        tensors, shard_size = [torch.from_numpy(values) for values in shard], len(shard.points)
        self._storage = self._storage or [
            values.new_empty(self._shard_capacity * shard_size, *values.shape[1:], device=self._device)
            for values in tensors
        ]
        start = self.shard_count % self._shard_capacity * shard_size
        for storage, values in zip(self._storage, tensors, strict=True):
            source = values.pin_memory() if storage.is_cuda else values
            storage[start : start + shard_size].copy_(source, non_blocking=True)
        self.shard_count += 1
        self._size.fill_(min(self.shard_count, self._shard_capacity) * shard_size)
