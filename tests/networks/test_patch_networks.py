"""PUNO and PU-Transformer compute what their papers say."""

import numpy as np
import pytest
import torch

from pointup.networks.kernel_integrals import GalerkinIntegral, LocalIntegral, SoftmaxIntegral
from pointup.networks.patch_network import compute_normalization, max_pool_edges, max_pool_neighbors
from pointup.networks.pu_transformer import EdgeConv, PuTransformer, SelfAttention
from pointup.networks.puno import compute_polynomial_basis, encode_positions
from pointup.ops.sampling import sample_square_lattice
from pointup.ops.torch_neighbors import gather_points
from pointup.training.recipe import load_recipe


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def count_transformer_parameters(**network):
    sizes = load_recipe("pu-transformer-paper", changes=[{"network": network}]).sizes
    return sum(parameter.numel() for parameter in PuTransformer(**sizes).parameters())


def test_galerkin_attention_is_the_explicit_kernel():
    integral, functions = GalerkinIntegral(32, 4).double(), torch.randn(2, 50, 32, dtype=torch.double)
    queries, keys, values = integral.bases(functions).chunk(3, dim=2)
    heads = []
    for head in (slice(start, start + 8) for start in range(0, 32, 8)):
        kernel = queries[..., head] @ integral.key_norm(keys[..., head]).mT
        assert kernel.shape == (2, 50, 50)
        heads.append(kernel @ integral.value_norm(values[..., head]) / 50)
    torch.testing.assert_close(integral(functions, None), torch.cat(heads, dim=2))


def test_galerkin_integral_is_invariant_to_sampling_density():
    integral, functions = GalerkinIntegral(32, 4), torch.randn(1, 50, 32)
    torch.testing.assert_close(integral(functions.repeat(1, 3, 1), None)[:, :50], integral(functions, None))


def test_local_integral_equals_softmax_within_one_neighborhood():
    local, softmax, functions = LocalIntegral(32, 4), SoftmaxIntegral(32, 4), torch.randn(2, 40, 32)
    softmax.load_state_dict(local.state_dict())
    points = torch.rand(2, 40, 3)
    points[:, :16] += 10
    torch.testing.assert_close(local(functions, points)[:, :16], softmax(functions[:, :16], None))


@pytest.mark.parametrize(("shifted", "starts"), [(True, [0, 8, 16, 24, 4, 12, 20]), (False, [0, 8, 16, 24])])
def test_attention_equals_a_loop_over_heads(shifted, starts):
    attention, features = SelfAttention(32, shifted).double(), torch.randn(2, 30, 32, dtype=torch.double)
    queries, keys, values = attention.maps(features).chunk(3, dim=2)
    heads = []
    for head in (slice(start, start + 8) for start in starts):
        heads.append(torch.softmax(queries[..., head] @ keys[..., head].mT, dim=2) @ values[..., head])
    torch.testing.assert_close(attention(features), attention.join(torch.cat(heads, dim=2)))


@pytest.mark.parametrize(
    ("widths", "difference", "total"),
    [
        ([32, 64, 256], 52_992, 430.8),
        ([32, 64, 128, 256], 65_280, 551.5),
        ([32, 64, 128, 256, 256], 114_432, 997.7),
    ],
)
def test_shifted_heads_add_the_parameter_count_of_the_supplement(widths, difference, total):
    shifted, plain = (count_transformer_parameters(widths=widths, attention=a) for a in ("sc-msa", "msa"))
    assert shifted - plain == difference
    assert round(shifted / 1000, 1) == total


def test_edge_conv_equals_a_layer_on_every_edge():
    convolution, values, neighbors = (
        EdgeConv(5, 8, absolute=True).eval(),
        torch.randn(2, 30, 5),
        torch.randint(30, (2, 30, 6)),
    )
    centers = values[:, :, None].expand(-1, -1, 6, -1)
    weight = torch.cat([convolution.own.weight, convolution.difference.weight], dim=1)
    edges = (
        torch.cat([centers, gather_points(values, neighbors) - centers], dim=3) @ weight.T
        + convolution.difference.bias
    )
    torch.testing.assert_close(
        convolution(values, neighbors), convolution.norm(edges).relu().amax(2), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "pool", [max_pool_neighbors, lambda values, neighbors: max_pool_edges(gather_points(values, neighbors))]
)
def test_max_pool_has_the_values_and_gradients_of_amax(pool):
    values, neighbors = torch.randn(2, 100, 7, requires_grad=True), torch.randint(100, (2, 100, 9))
    actual, expected = pool(values, neighbors), gather_points(values, neighbors).amax(2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), values)[0] for x in (actual, expected))
    )


def test_encoding_and_basis_are_equations_6_and_8():
    angles = 0.3 * np.array([1, 2, 4, 8, 16])
    encoded = encode_positions(torch.tensor([0.3]), octaves=4)
    np.testing.assert_allclose(encoded, [*np.sin(angles), *np.cos(angles)], atol=1e-6)
    assert compute_polynomial_basis(torch.tensor([2.0, 3.0]), 2).tolist() == [1, 2, 3, 4, 6, 9]


def test_square_lattice_is_a_grid_and_covers_the_square():
    assert sample_square_lattice(np.arange(4), 4).tolist() == [
        [-0.5, -0.5],
        [0.5, -0.5],
        [-0.5, 0.5],
        [0.5, 0.5],
    ]
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 1, 2))
    for count in range(1, 70):
        distances = np.linalg.norm(points - sample_square_lattice(np.arange(count), count), axis=2).min(1)
        assert distances.max() < 0.9 * np.sqrt(4 / count)


def test_aligned_normalization_is_invariant_to_similarity_transforms():
    points = torch.randn(1, 64, 3) ** 3 * torch.tensor([3, 2, 1])
    transformed = 7 * points @ torch.linalg.qr(torch.randn(3, 3))[0] + 5
    first, second = (
        compute_normalization(cloud, aligned=True).normalize(cloud) for cloud in (points, transformed)
    )
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        compute_normalization(points, aligned=True).denormalize(first), points, atol=1e-4, rtol=0
    )
