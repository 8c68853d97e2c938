"""PU-Transformer (Qiu, Anwar and Barnes, ACCV 2022).

Shapes: B patches of N points, each with K neighbors and C channels.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from pointup.networks.patch_network import (
    PatchNetwork,
    compute_neighbor_offsets,
    find_neighbors,
    max_pool_neighbors,
)

UPSAMPLING_RATIO = 4
HEAD_WIDTH = 16
HEAD_REDUCTION = 4  # the paper's psi: an attention head is C / psi channels wide


class BatchNorm(nn.BatchNorm1d):
    """Normalizes the last axis."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, -2)).view_as(input)


NORMS = {"none": nn.Identity, "batch": BatchNorm, "layer": nn.LayerNorm}


class EdgeConv(nn.Module):
    """One layer on [x_i, x_j - x_i], or on x_j - x_i unless `absolute`, max-pooled over j.

    The layer is linear, so it is applied per point, and only the pooling visits edges.
    """

    def __init__(self, input_width: int, width: int, absolute: bool) -> None:
        super().__init__()
        self.own = nn.Linear(input_width, width, bias=False) if absolute else None
        self.difference = nn.Linear(input_width, width)
        self.norm = BatchNorm(width)

    def forward(self, values: Tensor, neighbors: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        mapped = nn.functional.linear(values / scale, self.difference.weight)
        pooled = max_pool_neighbors(mapped, neighbors) - mapped + self.difference.bias.to(mapped.dtype)
        return self.norm(pooled + self.own(values) if self.own else pooled).relu()


class PointwiseMLP(nn.Module):
    """One layer on x_i, as the ablation of an `EdgeConv`."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(input_width, width, bias=False), BatchNorm(width), nn.ReLU())

    def forward(self, values: Tensor, neighbors: Tensor) -> Tensor:
        return self.layer(values)


class PositionalFusion(nn.Module):
    """Concatenates a geometric and a feature context. Each is "both", "offsets" or "none"."""

    def __init__(self, input_width: int, width: int, geometry: str, features: str) -> None:
        super().__init__()
        channel_count = width if geometry == "none" else width // 2
        self.geometry = EdgeConv(3, channel_count, geometry == "both") if geometry != "none" else None
        self.features = (
            EdgeConv(input_width, channel_count, features == "both")
            if features != "none"
            else PointwiseMLP(input_width, channel_count)
        )

    def forward(self, features: Tensor, points: Tensor, neighbors: Tensor, scale: Tensor) -> Tensor:
        if self.geometry is None:
            return self.features(features, neighbors)
        with torch.autocast(points.device.type, enabled=False):  # differences of positions need float32
            geometry = self.geometry(points, neighbors, scale[..., 0]).to(features.dtype)
        return torch.cat([geometry, self.features(features, neighbors)], dim=-1)


class SelfAttention(nn.Module):
    """Attention over all N points. `shifted` heads overlap by half (SC-MSA); others do not (MSA)."""

    def __init__(self, width: int, shifted: bool) -> None:
        super().__init__()
        self.head_width = width // HEAD_REDUCTION
        self.shift = self.head_width // 2 if shifted else self.head_width
        head_count = (width - self.head_width) // self.shift + 1
        self.maps = nn.Linear(width, 3 * width)
        self.join = nn.Linear(head_count * self.head_width, width)

    def forward(self, features: Tensor) -> Tensor:
        qkv = self.maps(features).unflatten(2, (3, -1))
        if self.shift < self.head_width:  # the plain heads, then those that straddle them
            qkv = torch.cat([qkv, qkv[..., self.shift : -self.shift]], dim=3)
        queries, keys, values = qkv.unflatten(3, (-1, self.head_width)).permute(2, 0, 3, 1, 4)
        if features.is_cuda:
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        else:
            attended = (queries @ keys.mT).softmax(3) @ values
        return self.join(attended.transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self, fusion: PositionalFusion, width: int, shifted: bool, norms: tuple[str, str]) -> None:
        super().__init__()
        self.fusion = fusion
        self.attention = nn.Sequential(NORMS[norms[0]](width), SelfAttention(width, shifted))
        self.mlp = nn.Sequential(NORMS[norms[1]](width), nn.Linear(width, width), nn.ReLU())

    def forward(self, features: Tensor, *geometry: Tensor) -> Tensor:
        fused = self.fusion(features, *geometry)
        attended = fused + self.attention(fused)
        return attended + self.mlp(attended)


class PuTransformer(PatchNetwork):
    """The arguments after `patch_points` are the `[network]` keys of a recipe."""

    def __init__(
        self,
        *,
        patch_points: int,
        aligned: bool,
        neighbours: int,
        widths: list[int],
        geometry: str,
        features: str,
        attention: str,
        norms: tuple[str, str],
        residual: bool,
    ) -> None:
        super().__init__(patch_points, aligned)
        self.neighbor_count, self.residual = neighbours, residual
        self.head = nn.Sequential(nn.Linear(3, HEAD_WIDTH), nn.ReLU())
        self.encoders = nn.ModuleList(
            Encoder(PositionalFusion(*pair, geometry, features), pair[1], attention == "sc-msa", norms)
            for pair in pairwise([HEAD_WIDTH, *widths])
        )
        self.tail = nn.Linear(widths[-1] // UPSAMPLING_RATIO, 3)

    def generate_points(self, points: Tensor, /, *queries: Tensor) -> Tensor:
        neighbors = find_neighbors(points, self.neighbor_count)
        _, scale = compute_neighbor_offsets(points, neighbors)
        features = self.head(points)
        for encoder in self.encoders:
            features = encoder(features, points, neighbors, scale)
        with torch.autocast(points.device.type, enabled=False):
            dense = self.tail(features.float().unflatten(2, (UPSAMPLING_RATIO, -1)))  # the periodic shuffle
        return points[:, :, None] + 0.1 * scale * dense if self.residual else dense
