"""Initializing a network from a trained one of other sizes. Growth preserves its function exactly.

A new hidden channel has random input weights and zero output weights: no effect, but a nonzero gradient.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from pointup.errors import InputError
from pointup.models.registry import ModelSpec
from pointup.models.torch_backend import load_network
from pointup.networks.surface import SurfaceNetwork
from pointup.ops.torch_graph import build_tensor_graph
from pointup.training.pruning import fit_pruned_network

ADDABLE_SUBMODULES = ("outlier_head", "uncertainty_head", "refinement_width")
GROWABLE_SIZES = ("width", "edge_width", "operator_width", "vector_count", "modulated", "rounds")
PRUNABLE_SIZES = ("width", "edge_width", "operator_width", "links")
# Layers that write to the residual features, and layers that read them through a layer norm.
RESIDUAL_WRITERS = re.compile(r"(point|update)\.2\.")
NORMALIZED_READERS = re.compile(r"(quadric|code|own|update\.0|hidden\.1)\.weight")
LAYER_NORMS = re.compile(r"(norm|hidden\.0)\.weight")


def validate_transfer(model: ModelSpec, sizes: dict[str, Any]) -> None:
    """Raise unless a network of `sizes` can start from `model`."""
    if changed := [key for key in sizes if not _is_compatible(model, key, sizes[key])]:
        raise InputError(f"the recipe and {model.directory} differ in {', '.join(changed)}")
    if _get_pruned_sizes(model, sizes) and model.sizes.get("vector_count"):
        raise InputError(f"{model.directory} has vector_count > 0, so it cannot be pruned to smaller sizes")


@torch.no_grad()
def transfer_weights(model: ModelSpec, network: nn.Module, sizes: dict[str, Any], clouds: Tensor) -> None:
    """Load `model` into a newly initialized `network` of `sizes`. Pruning fits it on (B, N, 3) `clouds`."""
    source, new = load_network(model), network.state_dict()
    if not isinstance(source, SurfaceNetwork):
        network.load_state_dict(new | source.state_dict())
        return
    if pruned_sizes := _get_pruned_sizes(model, sizes):
        teacher, source = source, SurfaceNetwork(**model.sizes | pruned_sizes)
        fit_pruned_network(teacher, source, build_tensor_graph(clouds))
    old_sizes = dict.fromkeys(sizes, 0) | model.sizes | pruned_sizes
    for name, values in _insert_layers(source.state_dict(), old_sizes["rounds"], sizes["rounds"]).items():
        _copy_parameter(name, values, new[name], old_sizes, sizes)


def _get_pruned_sizes(model: ModelSpec, sizes: dict[str, Any]) -> dict[str, Any]:
    keys = () if model.is_patch_based else PRUNABLE_SIZES
    return {key: sizes[key] for key in keys if sizes[key] < model.sizes[key]}


def _is_compatible(model: ModelSpec, key: str, new: Any) -> bool:
    old = model.sizes.get(key, 0)  # a size that a model lacks is off
    if old == new or (key in ADDABLE_SUBMODULES and not old):
        return True
    if model.is_patch_based or key not in (GROWABLE_SIZES if new > old else PRUNABLE_SIZES):
        return False
    if key == "rounds":  # inserted layers copy the second to last
        return bool(old >= 2)
    return key != "vector_count" or not old


def _insert_layers(weights: dict[str, Tensor], old_count: int, new_count: int) -> dict[str, Tensor]:
    """Insert copies of the second to last message-passing layer before the last, with no residual update."""
    result = {name: values for name, values in weights.items() if not name.startswith("exchanges.")}
    for index in range(new_count):
        source = old_count - 1 if index == new_count - 1 else min(index, old_count - 2)
        is_inserted = old_count - 1 <= index < new_count - 1
        for name, values in weights.items():
            if (suffix := name.removeprefix(f"exchanges.{source}.")) != name:
                is_zero = is_inserted and RESIDUAL_WRITERS.search(suffix)
                result[f"exchanges.{index}.{suffix}"] = torch.zeros_like(values) if is_zero else values
    return result


def _copy_parameter(
    name: str, old: Tensor, new: Tensor, old_sizes: dict[str, Any], sizes: dict[str, Any]
) -> None:
    """Write `old` into the leading channels of `new`.

    New residual channels hold the mean of the old ones, so they are zero after a layer norm. Their readers
    can therefore keep random weights, and the norm needs only a correction for its lower variance.
    """
    if LAYER_NORMS.search(name):
        old = old * (old_sizes["width"] / sizes["width"]) ** 0.5
    if old.ndim == 2:
        columns = torch.arange(old.shape[1])
        if name.endswith(("update.0.weight", "point.0.weight")):  # their input is two concatenated tensors
            key = "width" if "update" in name else "edge_width"
            columns[old_sizes[key] :] += sizes[key] - old_sizes[key]
        widened = new[: len(old)].clone()
        widened[:, sizes["width"] if NORMALIZED_READERS.search(name) else 0 :] = 0
        widened[:, columns] = old
        old = widened
    new[: len(old)] = old
    if RESIDUAL_WRITERS.search(name):
        new[len(old) :] = old.mean(0)
    if name.startswith(_get_last_stage(sizes)) and ".code." in name:
        # The last latent features are the projection head's shifts, and then its gains.
        old_width, width = old_sizes["operator_width"], sizes["operator_width"]
        gains = old[old_width:].clone()
        new[width:] = 0
        new[width : width + len(gains)] = gains


def _get_last_stage(sizes: dict[str, Any]) -> str:
    return f"exchanges.{sizes['rounds'] - 1}." if sizes["rounds"] else "embedding."
