"""Gathering, transforming and summing values on the K edges of each of n points.

The edge axis precedes the point axis, as in (K, n, C), so a sum over edges adds contiguous rows.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from pointup.networks.constants import MESSAGE_SCALE


def gather_edges(table: Tensor, indices: Tensor) -> Tensor:
    """Select rows of an (N, C) `table` by (n, K) `indices`, giving (K, n, C)."""
    return table.index_select(0, indices.T.flatten()).unflatten(0, indices.T.shape)


def move_channels_first(values: Tensor) -> Tensor:
    """Permute (K, n, C) to (C, K, n)."""
    return values.flatten(0, 1).T.contiguous().unflatten(1, values.shape[:2])


def move_components_first(offsets: Tensor) -> Tensor:
    """Permute (n, K, 3) to (3, K, n). A matrix transpose and a row move are faster than one permutation."""
    return offsets.flatten(1).T.unflatten(0, (-1, 3)).transpose(0, 1).contiguous()


def apply_edge_linear(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map (F, K, n) `features` by a (C, F) `weight` to (K n, C). `bias` is (C,) or (K n, C)."""
    if not features.is_cuda:
        return torch.addmm(bias, features.flatten(1).T, weight.T)
    # Tensor cores need a multiple of 8 features, and a separate addition fuses with the gather of `bias`.
    padding = -len(features) % 8
    return linear(pad(features.flatten(1), (0, 0, 0, padding)).T, pad(weight, (0, padding))).float() + bias


class GatedSum(nn.Module):
    """A sum over edges of a linear map of their features, each channel gated by a second linear map.

    The product lets a point form weighted moments of its neighbors, as a least-squares fit does.
    """

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(feature_count, width)
        self.value = nn.Linear(feature_count, width)

    def forward(
        self, edge_features: Tensor, neighbor_bias: Tensor | None = None, center_bias: Tensor | None = None
    ) -> Tensor:
        """Reduce (F, K, n) to (n, C). `neighbor_bias` (K, n, C) and `center_bias` (n, C) shift the gates."""
        _, edge_count, point_count = edge_features.shape
        gate_bias: Tensor = self.gate.bias
        if neighbor_bias is not None and center_bias is not None:
            gate_bias = (neighbor_bias + (center_bias + gate_bias)).flatten(0, 1)
        gates = apply_edge_linear(edge_features, self.gate.weight, gate_bias).relu()
        messages = gates * apply_edge_linear(edge_features, self.value.weight, self.value.bias)
        if messages.is_cuda:
            return MESSAGE_SCALE * messages.view(edge_count, point_count, -1).sum(0)
        # On a CPU, a product with a constant row is several times faster than a sum.
        weights = messages.new_full((1, edge_count), MESSAGE_SCALE)
        return (weights @ messages.view(edge_count, -1)).view(point_count, -1)
