"""Initializing a surface network from a trained one with more channels or neighbors.

The student keeps the principal components of the teacher's residual features, and a subset of every other
layer's channels. One forward pass then fits each linear layer to the teacher's by least squares, so each
compensates for the errors of those before it.
"""

from functools import partial

import torch
from scipy.linalg import helmert, qr
from torch import Tensor, nn

from pointup.networks.constants import OUTPUT_GAIN
from pointup.networks.surface import OutputLinear, ProjectionHead, SurfaceNetwork
from pointup.ops.torch_graph import TensorGraph

RIDGE = 1e-4  # relative to the mean squared input
SELECTION_STRIDE = 4  # adjacent points have nearly the same activations


@torch.no_grad()
def fit_pruned_network(teacher: SurfaceNetwork, student: SurfaceNetwork, graph: TensorGraph) -> None:
    """Make `student` approximate `teacher` on `graph`. They differ in channels and in `links`."""
    inputs, outputs = _record_layers(teacher, graph)
    residuals = torch.cat([values for name, values in inputs.items() if name.endswith("publish.norm")])
    projection = _compute_principal_projection(residuals, student.embedding.publish.code.in_features)

    def select_inputs(names: list[str], channels: slice, count: int) -> Tensor:
        layers = [teacher.get_submodule(name) for name in names]
        weight = torch.cat([layer.get_parameter("weight") for layer in layers])
        return _select_channels(inputs[names[0]][:, channels] * weight[:, channels].norm(dim=0), count)

    previous_stage, edge_width = "", teacher.embedding.messages.gate.out_features
    for stage in ["embedding", *(f"exchanges.{index}" for index in range(len(teacher.exchanges)))]:
        mlp = f"{stage}.update" if previous_stage else f"{stage}.point"
        hidden = select_inputs([f"{mlp}.2"], slice(None), projection.shape[1])
        outputs[f"{mlp}.0"] = outputs[f"{mlp}.0"][:, hidden]
        outputs[f"{mlp}.2"] = outputs[f"{mlp}.2"] @ projection

        channels = slice(-edge_width, None) if previous_stage else slice(edge_width)
        messages = select_inputs([f"{mlp}.0"], channels, student.embedding.messages.gate.out_features)
        weights = teacher.get_submodule(f"{stage}.messages").state_dict()
        student.get_submodule(f"{stage}.messages").load_state_dict(
            {k: v[messages] for k, v in weights.items()}
        )
        for name in (f"{stage}.own", f"{previous_stage}.publish.code") if previous_stage else ():
            outputs[name] = outputs[name][:, messages]  # both shift the gates
        previous_stage = stage
    name = f"{previous_stage}.publish.code"
    outputs[name] = outputs[name][:, _prune_projection_head(teacher.operator, student.operator)]
    hidden = select_inputs(["patches.shape", "patches.area"], slice(None), student.patches.shape.in_features)
    outputs["patches.hidden.1"] = outputs["patches.hidden.1"][:, hidden]

    layers = {name: layer for name, layer in student.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [
        layer.register_forward_pre_hook(partial(_fit_linear, targets=outputs[name]))
        for name, layer in layers.items()
        if name in outputs
    ]
    student(graph)
    for hook in hooks:
        hook.remove()


def _prune_projection_head(teacher: ProjectionHead, student: ProjectionHead) -> Tensor:
    """Copy the channels with the largest weights. Return the indices of their latent features."""
    first, second = (
        (layer.weight.norm(dim=1) * reader.weight.norm(dim=0)).topk(student.width).indices
        for layer, reader in [(teacher.place, teacher.deeper), (teacher.deeper, teacher.vote)]
    )
    channels = {"place": (first, slice(None)), "deeper": (second, first)}
    for name, layer in student.named_children():
        rows, columns = channels.get(name, (slice(None), second))
        source = teacher.get_submodule(name).state_dict()
        layer.load_state_dict({"weight": source["weight"][rows][:, columns], "bias": source["bias"][rows]})
    return torch.cat([first, first + teacher.width]) if teacher.modulated else first


def _record_layers(network: nn.Module, graph: TensorGraph) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the (N, C) input and output of each linear layer and layer norm that `network` calls."""
    inputs, outputs = {}, {}

    def record_call(name: str, layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        inputs[name], outputs[name] = arguments[0], output

    hooks = [
        layer.register_forward_hook(partial(record_call, name))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.LayerNorm)
    ]
    network(graph)
    for hook in hooks:
        hook.remove()
    return inputs, outputs


def _compute_principal_projection(features: Tensor, width: int) -> Tensor:
    """Return the (C, width) map of (N, C) `features` onto their principal components after a layer norm.

    The result has zero mean over its channels, so that the student's layer norm removes none of it.
    """
    normalized = nn.functional.layer_norm(features, features.shape[1:]).double()
    components = torch.linalg.eigh(normalized.T @ normalized)[1][:, 1 - width :]
    # Helmert's basis is nearly triangular. A rotation spreads the leading components over all channels.
    rotation = nn.init.orthogonal_(components.new_empty(width - 1, width - 1))
    return (components @ rotation @ components.new_tensor(helmert(width))).float()


def _select_channels(activations: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` columns of (N, C) `activations` that best span the others."""
    pivots = qr((activations - activations.mean(0))[::SELECTION_STRIDE].numpy(), mode="r", pivoting=True)[1]
    return torch.tensor(pivots[:count]).long()


def _fit_linear(layer: nn.Linear, arguments: tuple[Tensor], targets: Tensor) -> None:
    design = arguments[0].double()
    if layer.bias is not None:
        design = nn.functional.pad(design, (0, 1), value=1.0)
    gram = design.T @ design
    gram.diagonal().add_(RIDGE * gram.diagonal().mean())
    gain = OUTPUT_GAIN if isinstance(layer, OutputLinear) else 1
    solution = torch.linalg.solve(gram, design.T @ targets.double()).T / gain
    layer.weight.copy_(solution[:, : layer.in_features])
    if layer.bias is not None:
        layer.bias.copy_(solution[:, -1])
