"""The optimizer and its learning rate schedule. No step reads a value back from the device."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributed, nn

from pointup.ops.sampling import allocate_counts
from pointup.training.config import ScheduleConfig

MAX_GRADIENT_NORM = 1.0
MIN_MUON_DIMENSION = 24  # narrower layers do not benefit from Muon
MUON_MOMENTUM = 0.95
MUON_WEIGHT_DECAY = 0.02
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate serves both
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # five iterations bring every singular value near 1
CONSTANT_RATE_FRACTION = 0.3  # of a stage with linear decay
STEPPED_DECAY_FACTOR = 0.7


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalized before each update (Jordan et al., 2024).

    PyTorch's version always uses bfloat16, which most CPUs emulate, and does not batch equal shapes.
    """

    def __init__(self, matrices: Sequence[Tensor], learning_rate: Tensor, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": learning_rate})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = defaultdict(list)
        for matrix in self.param_groups[0]["params"]:
            if matrix.grad is not None:
                groups[matrix.shape].append(matrix)
                if "momentum" not in self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        for shape, matrices in groups.items():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
            nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), MUON_MOMENTUM)
            update = ADAM_UPDATE_RMS * max(shape) ** 0.5 * orthogonalize_matrices(nesterov.to(self._dtype))
            update = self.param_groups[0]["lr"] * (update + MUON_WEIGHT_DECAY * torch.stack(matrices))
            torch._foreach_sub_(matrices, update.unbind())


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix to each of (B, R, C), by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(
            gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
        )
    return matrices


class Optimizer:
    """Adam, or Muon for the weight matrices and Adam for the rest."""

    def __init__(self, network: nn.Module, name: str, mixed_precision: bool) -> None:
        self._uses_muon = name == "muon"
        self._parameters = dict(network.named_parameters())
        matrices = [p for p in network.parameters() if self._is_muon_parameter(p)]
        others = [p for p in network.parameters() if not self._is_muon_parameter(p)]
        self.learning_rate = others[0].new_zeros(())  # a tensor, so that a captured step reads its changes
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(others, self.learning_rate, fused=True, capturable=others[0].is_cuda)
        ]
        if matrices:
            dtype = torch.bfloat16 if mixed_precision else torch.float32
            self._optimizers.append(Muon(matrices, self.learning_rate, dtype))

    def step(self, loss: Tensor) -> None:
        """Update the parameters that `loss` depends on, with gradients averaged over all processes."""
        parameters = list(self._parameters.values())
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        active = [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
        if distributed.is_initialized():
            distributed.all_reduce(flat.div_(distributed.get_world_size()))
        # A non-finite gradient becomes zero, since raising an error would need a host round trip.
        flat = (flat * (MAX_GRADIENT_NORM / flat.norm()).clamp(max=1)).nan_to_num(0, 0, 0)
        for parameter, gradient in zip(active, flat.split([p.numel() for p in active]), strict=True):
            parameter.grad = gradient.view_as(parameter)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._get_state(parameter).items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for entry, value in state.items():
            name, key = entry.split("/")
            self._get_state(self._parameters[name])[key] = value.to(self._parameters[name].device)

    def _get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return self._optimizers[self._is_muon_parameter(parameter)].state[parameter]

    def _is_muon_parameter(self, parameter: Tensor) -> bool:
        return self._uses_muon and parameter.ndim == 2 and min(parameter.shape) >= MIN_MUON_DIMENSION


class StageScheduler:
    """The stage and the learning rate of each step."""

    def __init__(self, schedule: ScheduleConfig, stage_weights: dict[str, float]) -> None:
        self._schedule = schedule
        ends = np.cumsum(allocate_counts(np.array([*stage_weights.values()], float), schedule.steps)).tolist()
        self._stages = dict(zip(stage_weights, map(range, [0, *ends], ends), strict=False))

    def get_stage(self, step: int) -> str:
        return next(name for name, steps in self._stages.items() if step in steps)

    def get_next_validation_step(self, step: int) -> int:
        """Return the number of completed steps at the first validation that follows `step`."""
        interval = self._schedule.validate_every
        return min((step // interval + 1) * interval, self._stages[self.get_stage(step)].stop)

    def get_learning_rate(self, step: int) -> float:
        schedule, steps = self._schedule, self._stages[self.get_stage(step)]
        elapsed = step - steps.start
        periods = elapsed / (schedule.period or len(steps))
        if schedule.decay == "cosine":
            factor = (1 + math.cos(math.pi * periods)) / 2
            rate = schedule.final_rate + (schedule.rate - schedule.final_rate) * factor
        elif schedule.decay == "stepped":
            rate = schedule.rate * STEPPED_DECAY_FACTOR ** int(periods)
        else:
            rate = schedule.rate * min(1, (1 - elapsed / len(steps)) / (1 - CONSTANT_RATE_FRACTION))
        return min(rate, schedule.rate * (elapsed + 1) / (schedule.warm_up + 1))
