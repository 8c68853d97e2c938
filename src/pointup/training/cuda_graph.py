"""Replaying a training step as one CUDA graph, which removes the launch cost of its many small kernels."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_STEP_COUNT = 3  # eager steps, which compile the kernels and create the optimizer's state
MAX_QUEUED_STEP_COUNT = 2


class CapturedStep:
    """Calls `run_step`, eagerly at first and then by replay. It must read only tensors that stay in place."""

    def __init__(self, run_step: Callable[[], Tensor]) -> None:
        self._run_step, self._call_count = run_step, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._events = deque[torch.cuda.Event]()

    def __call__(self) -> Tensor:
        self._call_count += 1
        if self._call_count <= WARM_UP_STEP_COUNT:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                loss = self._run_step()
            torch.cuda.synchronize()
            return loss
        if self._call_count == WARM_UP_STEP_COUNT + 1:
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._run_step()
        self._graph.replay()
        # The host stays a little ahead of the device, so that its clock measures training time.
        self._events.append(torch.cuda.current_stream().record_event())
        if len(self._events) > MAX_QUEUED_STEP_COUNT:
            self._events.popleft().synchronize()
        return self._loss
