"""A grown or pruned network starts with the function of its source, and all of it can learn."""

import numpy as np
import pytest
import torch
from shapes import SPHERE, TORUS

import pointup
from pointup.models.registry import find_model
from pointup.models.torch_backend import load_module
from pointup.networks.differentiable import UpsamplingModule
from pointup.training.growth import transfer_weights, validate_transfer
from pointup.training.objectives.registry import create_objective
from pointup.training.recipe import load_recipe

GROWN = {
    "width": 256,
    "edge_width": 80,
    "rounds": 6,
    "operator_width": 48,
    "vector_count": 2,
    "modulated": True,
}


def transfer_network(name, sizes):
    torch.manual_seed(0)
    model = find_model(name)
    recipe = load_recipe("fine-tune", model, [{"network": sizes}])
    validate_transfer(model, recipe.sizes)
    network = create_objective(recipe).network
    clouds = np.stack([shape.sample_random(1000, np.random.default_rng(0)) for shape in (SPHERE, TORUS)])
    transfer_weights(model, network, recipe.sizes, torch.tensor(clouds).float())
    return network


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("default", GROWN), ("default", {"rounds": 7}), ("fast", {"width": 72, "operator_width": 20})],
)
def test_transfer_weights_preserves_the_function(name, sizes):
    points = torch.tensor(TORUS.sample_even(300))[None]
    with torch.no_grad():
        actual, expected = (
            UpsamplingModule(transfer_network(name, sizes), 4)(points),
            load_module(name)(points),
        )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_transfer_weights_leaves_new_channels_trainable_and_distinct():
    network = transfer_network("default", GROWN)
    UpsamplingModule(network, 4)(torch.tensor(TORUS.sample_even(300))[None]).square().sum().backward()
    gradients = network.exchanges[3].update[2].weight.grad[-64:]  # of the new channels, in a new layer
    assert torch.linalg.matrix_rank(gradients) > 32


@pytest.mark.parametrize(
    "sizes",
    [
        {"width": 32},
        {"edge_width": 12},
        {"links": 6},
        {"operator_width": 9},
        {"width": 32, "vector_count": 2},
    ],
)
def test_transfer_weights_prunes_with_little_loss(sizes):
    points = torch.tensor(TORUS.sample_random(800, np.random.default_rng(1)))[None]
    untrained = create_objective(load_recipe("fine-tune", find_model("fast"), [{"network": sizes}])).network
    networks = transfer_network("fast", sizes), load_module("fast").network, untrained
    with torch.no_grad():
        actual, expected, untrained_error = (
            TORUS.compute_distance(UpsamplingModule(network, 4)(points)[0].numpy()).mean()
            for network in networks
        )
    assert actual < 1.5 * expected < untrained_error


@pytest.mark.parametrize(
    ("name", "sizes", "cause"),
    [
        ("fast", {"outlier_head": False}, "differ in outlier_head"),
        ("fast", {"links": 12}, "differ in links"),
        ("fast", {"rounds": 2}, "differ in rounds"),
        ("large", {"width": 64}, "cannot be pruned"),
    ],
)
def test_validate_transfer_rejects_sizes_that_lose_the_function(name, sizes, cause):
    with pytest.raises(pointup.PointupError, match=cause):
        transfer_network(name, sizes)
