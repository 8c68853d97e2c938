"""PUNO's three approximations of a kernel integral over the M points of a surface (its equation 10).

Each maps functions (B, M, width) at points (B, M, 3) to new functions, in several heads.
"""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from pointup.ops.torch_neighbors import find_knn, gather_points

LOCAL_NEIGHBOR_COUNT = 16


class KernelIntegral(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.bases = nn.Linear(width, 3 * width)

    def project_qkv(self, functions: Tensor) -> tuple[Tensor, ...]:
        """Return queries, keys and values, each (B, M, head_count, width / head_count)."""
        return self.bases(functions).unflatten(2, (3, self.head_count, -1)).unbind(2)


class GalerkinIntegral(KernelIntegral):
    """Equation 11. With no softmax, keys multiply values first, and the cost is linear in M."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__(width, head_count)
        self.key_norm, self.value_norm = nn.LayerNorm(width // head_count), nn.LayerNorm(width // head_count)

    def forward(self, functions: Tensor, points: Tensor) -> Tensor:
        queries, keys, values = self.project_qkv(functions)
        keys, values = self.key_norm(keys).transpose(1, 2), self.value_norm(values).transpose(1, 2)
        coefficients = keys.mT @ values / functions.shape[1]
        return (queries.transpose(1, 2) @ coefficients).transpose(1, 2).flatten(2)


class SoftmaxIntegral(KernelIntegral):
    """Every point attends to every other, at a cost of M squared."""

    def forward(self, functions: Tensor, points: Tensor) -> Tensor:
        queries, keys, values = (tensor.transpose(1, 2) for tensor in self.project_qkv(functions))
        return scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


class LocalIntegral(KernelIntegral):
    """Every point attends to its nearest neighbors."""

    def forward(self, functions: Tensor, points: Tensor) -> Tensor:
        queries, *tables = self.project_qkv(functions)
        neighbors = find_knn(points, points, LOCAL_NEIGHBOR_COUNT)
        keys, values = (
            gather_points(table.flatten(2), neighbors).unflatten(3, (self.head_count, -1)) for table in tables
        )
        scores = (queries[:, :, None] * keys).sum(-1, keepdim=True) / queries.shape[-1] ** 0.5
        return (scores.softmax(2).to(values.dtype) * values).sum(2).flatten(2)


KERNEL_INTEGRALS: dict[str, type[KernelIntegral]] = {
    "galerkin": GalerkinIntegral,
    "softmax": SoftmaxIntegral,
    "local": LocalIntegral,
}
