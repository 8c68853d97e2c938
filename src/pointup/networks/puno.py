"""PUNO (Xiao, Xu, Huang and Yao, AAAI 2026). Equation numbers are the paper's.

Shapes: B patches of N points, each with K neighbors and U samples of its polynomial patch. Offsets enter
the layers, and displacements leave them, in units of `scale`, the (B, 1, 1, 1) mean kNN distance.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from pointup.networks.kernel_integrals import KERNEL_INTEGRALS
from pointup.networks.patch_network import (
    PatchNetwork,
    compute_neighbor_offsets,
    find_neighbors,
    max_pool_edges,
)
from pointup.ops.torch_neighbors import gather_points

EDGE_CONV_COUNT = 3
INITIAL_HALF_SIDE = 0.4  # of the flat square that each patch starts as, in units of `scale`


def encode_positions(points: Tensor, octaves: int) -> Tensor:
    """Apply equation 6: (..., 3) to (..., 6 (octaves + 1))."""
    angles = (points[..., None] * 2 ** torch.arange(octaves + 1, device=points.device)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def compute_polynomial_basis(samples: Tensor, degree: int) -> Tensor:
    """Map (..., 2) `samples` to 1, u, v, uu, uv, vv and so on, up to `degree`."""
    u, v = samples.unbind(-1)
    return torch.stack([u ** (d - k) * v**k for d in range(degree + 1) for k in range(d + 1)], dim=-1)


def _pool_edges(edges: Tensor) -> Tensor:
    """Apply equation 5, max and mean pooling: (B, N, K, C) to (B, N, 2 C)."""
    return torch.cat([max_pool_edges(edges), edges.sum(2) / edges.shape[2]], dim=-1)


def _build_mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class OffsetHead(nn.Linear):
    """An output layer that starts near zero and learns slowly, so a new stage begins as the identity."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__(input_width, output_width)
        nn.init.normal_(self.weight, std=1e-3)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return 0.1 * super().forward(input).float()


class VertexDisplacement(nn.Module):
    """Equations 4 to 7: moves random, noisy points toward a uniform sample."""

    def __init__(self, width: int, octaves: int) -> None:
        super().__init__()
        self.octaves = octaves
        self.embed = _build_mlp(3, width, width)
        decoder = _build_mlp(2 * width + 6 * (octaves + 1), width, width)
        self.decode = nn.Sequential(decoder, OffsetHead(width, 3))

    def forward(self, points: Tensor, offsets: Tensor) -> Tensor:
        features = _pool_edges(self.embed(-offsets))
        return self.decode(torch.cat([features, encode_positions(points, self.octaves)], dim=-1))


class EdgeConv(nn.Module):
    """DGCNN's MLP on [f_i, f_j - f_i]. Its first layer is applied per point, before the gather."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.own, self.other = nn.Linear(input_width, width), nn.Linear(input_width, width, bias=False)
        self.offset = nn.Linear(6, width, bias=False)
        self.deeper = _build_mlp(width, width)
        self.norm = nn.LayerNorm(2 * width)

    def forward(self, features: Tensor, neighbors: Tensor, offsets: Tensor) -> Tensor:
        edges = gather_points(self.other(features), neighbors) + self.offset(offsets)
        return self.norm(_pool_edges(self.deeper((edges + self.own(features)[:, :, None]).relu())))


class PatchMapping(nn.Module):
    """A DGCNN that predicts the (B, N, term_count, 3) coefficients C of equation 8."""

    flat_square: Tensor

    def __init__(self, width: int, neighbor_count: int, degree: int, dynamic_graph: bool) -> None:
        super().__init__()
        self.neighbor_count, self.dynamic_graph = neighbor_count, dynamic_graph
        input_widths, term_count = [6] + [2 * width] * (EDGE_CONV_COUNT - 1), (degree + 1) * (degree + 2) // 2
        self.convolutions = nn.ModuleList(EdgeConv(input_width, width) for input_width in input_widths)
        decoder = _build_mlp(2 * width * EDGE_CONV_COUNT, 2 * width, width)
        self.decode = nn.Sequential(decoder, OffsetHead(width, 3 * term_count))
        flat_square = torch.zeros(term_count, 3)
        flat_square[1, 0] = flat_square[2, 1] = INITIAL_HALF_SIDE
        self.register_buffer("flat_square", flat_square, persistent=False)

    def forward(self, displaced: Tensor, displacements: Tensor, scale: Tensor) -> Tensor:
        def compute_offsets(neighbors: Tensor) -> Tensor:
            """Return offsets to each displaced neighbor and to its input position, on the surface."""
            offsets = (gather_points(displaced, neighbors) - displaced[:, :, None]) / scale
            return torch.cat([offsets, offsets - gather_points(displacements, neighbors)], dim=-1)

        neighbors = find_neighbors(displaced, self.neighbor_count)
        offsets, features = compute_offsets(neighbors), [torch.cat([displaced, displacements], dim=-1)]
        for depth, convolution in enumerate(self.convolutions):
            if self.dynamic_graph and depth:
                neighbors = find_neighbors(features[-1], self.neighbor_count)
                offsets = compute_offsets(neighbors)
            features.append(convolution(features[-1], neighbors, offsets))
        return self.decode(torch.cat(features[1:], dim=-1)).unflatten(-1, (-1, 3)) + self.flat_square


class NeuralOperator(nn.Module):
    """Lifting, kernel integrals (equation 13) and projection: a step for each of (B, M, 3) coarse points."""

    def __init__(self, kernel: str, width: int, head_count: int, layer_count: int, octaves: int) -> None:
        super().__init__()
        self.octaves = octaves
        self.lift = nn.Linear(6 * (octaves + 1), width)
        self.integrals = nn.ModuleList(
            KERNEL_INTEGRALS[kernel](width, head_count) for _ in range(layer_count)
        )
        self.enrich = nn.ModuleList(
            nn.Sequential(_build_mlp(width, width), nn.Linear(width, width)) for _ in range(layer_count)
        )
        self.project = OffsetHead(width, 3)

    def forward(self, coarse: Tensor) -> Tensor:
        functions = self.lift(encode_positions(coarse, self.octaves))
        for integral, mlp in zip(self.integrals, self.enrich, strict=True):
            functions = functions + mlp(integral(functions, coarse) + functions)
        return self.project(functions)


class Puno(PatchNetwork):
    """The arguments after `patch_points` are the `[network]` keys of a recipe."""

    def __init__(
        self,
        *,
        patch_points: int,
        aligned: bool,
        neighbours: int,
        octaves: int,
        displacement_width: int,
        patch_width: int,
        dynamic_graph: bool,
        degree: int,
        kernel: str,
        operator_width: int,
        heads: int,
        layers: int,
        refinement_width: int = 0,
    ) -> None:
        super().__init__(patch_points, aligned)
        self.neighbor_count, self.degree = neighbours, degree
        self.displacement = VertexDisplacement(displacement_width, octaves) if displacement_width else None
        self.mapping = PatchMapping(patch_width, neighbours, degree, dynamic_graph)
        self.operator = NeuralOperator(kernel, operator_width, heads, layers, octaves) if layers else None
        self.refinement = VertexDisplacement(refinement_width, octaves) if refinement_width else None

    def generate_points(self, points: Tensor, /, *queries: Tensor) -> Tensor:
        """The one query is (B, N, U, 2): where in the square from -1 to 1 to sample each point's patch."""
        displacements, scale = self.predict_displacements(points)
        return self.refine_points(self.sample_patches(points, displacements, scale, *queries), scale)

    def predict_displacements(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, N, 3) vertex displacements, and the `scale` that they are in."""
        offsets, scale = compute_neighbor_offsets(points, find_neighbors(points, self.neighbor_count))
        return self.displacement(points, offsets) if self.displacement else torch.zeros_like(points), scale

    def sample_patches(self, points: Tensor, displacements: Tensor, scale: Tensor, samples: Tensor) -> Tensor:
        """Apply equations 8 and 9, giving (B, N, U, 3) coarse points."""
        displaced = points + displacements * scale[..., 0]
        coefficients = self.mapping(displaced, displacements, scale)
        with torch.autocast(points.device.type, enabled=False):
            basis = compute_polynomial_basis(samples, self.degree)
            return displaced[:, :, None] + basis @ coefficients * scale

    def refine_points(self, coarse: Tensor, scale: Tensor) -> Tensor:
        """Apply the neural operator, and then the second displacement network, to (B, N, U, 3) points."""
        dense = coarse.flatten(1, 2)
        if self.operator:
            dense = dense + self.operator(dense) * scale[..., 0]
        if self.refinement:
            offsets, dense_scale = compute_neighbor_offsets(dense, find_neighbors(dense, self.neighbor_count))
            dense = dense + self.refinement(dense, offsets) * dense_scale[..., 0]
        return dense.view_as(coarse)
