"""The surface network: PUNO's plan, a patch for each point and then a projection operator, made local.

It sees only offsets between neighbors, each in one point's frame and divided by that point's local scale.
So it is invariant to position, rotation and units, and its cost is linear.

After each stage a point exposes a quadric state and latent features to its neighbors. A stage computes any
n points from those tables of all N, so a backend can choose batches that fit its cache.
`models/cpu` has a compiled kernel for each stage, which must change with it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from pointup.networks.constants import (
    EDGE_FEATURE_COUNT,
    FLAT_DISK_PATCH,
    MEAN_PATCH_AREA,
    OUTPUT_GAIN,
    PLANE_QUADRIC,
)
from pointup.networks.edges import (
    GatedSum,
    apply_edge_linear,
    gather_edges,
    move_channels_first,
    move_components_first,
)
from pointup.networks.quadrics import (
    compute_distance_and_normal,
    compute_edge_features,
    compute_monomials,
    dot,
    rotate_to_local,
    rotate_to_world,
    split_states,
)
from pointup.ops.torch_graph import TensorGraph

type StageOutput = tuple[Tensor, Tensor, Tensor]  # features, quadric states, latent features


class OutputLinear(nn.Linear):
    """A float32 output layer that starts near zero and learns slowly, so training starts from flat disks."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__(input_width, output_width)
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return OUTPUT_GAIN * linear(input.float(), self.weight, self.bias)


class QuadricHead(nn.Module):
    """Predicts what a point exposes to its neighbors."""

    plane: Tensor

    def __init__(self, width: int, latent_width: int, vector_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.quadric = OutputLinear(width, 10)
        self.code = nn.Linear(width, latent_width)
        self.vectors = OutputLinear(width, 3 * vector_count) if vector_count else None
        self.register_buffer("plane", torch.tensor(PLANE_QUADRIC), persistent=False)

    def forward(self, features: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, 20) quadric states and (n, latent_width + 3 V) latent features.

        `poses` (n, 10) holds each frame and local scale. The V vectors are in the cloud's own frame.
        """
        normalized = self.norm(features)
        latents = self.code(normalized).float()
        if self.vectors is not None:
            frames = poses[:, :9].T.unflatten(0, (3, 3))[:, :, None]
            vectors = rotate_to_world(frames, self.vectors(normalized).T.unflatten(0, (3, -1)))
            latents = torch.cat([latents, vectors.flatten(0, 1).T], dim=1)
        return torch.cat([self.quadric(normalized) + self.plane, poses], dim=1), latents


class Embedding(nn.Module):
    """Computes the first features of a point from the offsets to its neighbors."""

    def __init__(self, width: int, edge_width: int, latent_width: int, vector_count: int) -> None:
        super().__init__()
        self.messages = GatedSum(9, edge_width)
        self.point = nn.Sequential(nn.Linear(edge_width + 12, width), nn.ReLU(), nn.Linear(width, width))
        self.publish = QuadricHead(width, latent_width, vector_count)

    def forward(self, offsets: Tensor, frames: Tensor, scale: Tensor) -> StageOutput:
        messages = self.messages(compute_monomials(move_components_first(offsets)))
        features = self.point(torch.cat([messages, offsets[:, :4].flatten(1)], dim=1)).float()
        return features, *self.publish(features, torch.cat([frames.flatten(1), scale[:, None]], dim=1))


class MessagePassingLayer(nn.Module):
    """Lets each point compare its quadric with those of its neighbors, and revise it."""

    def __init__(self, width: int, edge_width: int, vector_count: int, head: QuadricHead) -> None:
        super().__init__()
        self.edge_width, self.vector_count = edge_width, vector_count
        self.messages = GatedSum(EDGE_FEATURE_COUNT + 3 * vector_count, edge_width)
        self.norm = nn.LayerNorm(width)
        self.own = nn.Linear(width, edge_width, bias=False)
        self.update = nn.Sequential(nn.Linear(width + edge_width, width), nn.ReLU(), nn.Linear(width, width))
        self.publish = head

    def forward(
        self,
        features: Tensor,
        states: Tensor,
        neighbors: Tensor,
        offsets: Tensor,
        state_table: Tensor,
        latent_table: Tensor,
    ) -> StageOutput:
        """Update n points. The two tables have a row for each of all N, which (n, K) `neighbors` index."""
        states = states.detach()
        center_states = states.T.contiguous()[:, None]
        neighbor_states = move_channels_first(gather_edges(state_table.detach(), neighbors))
        edge_features = compute_edge_features(center_states, neighbor_states, move_components_first(offsets))
        latents = gather_edges(latent_table, neighbors)
        if self.vector_count:
            latents, vectors = latents[..., : self.edge_width], latents[..., self.edge_width :]
            frames = split_states(center_states)[1][:, :, None]
            vectors = rotate_to_local(frames, move_channels_first(vectors).unflatten(0, (3, -1)))
            edge_features = torch.cat([edge_features, vectors.flatten(0, 1)])
        normalized = self.norm(features)
        messages = self.messages(edge_features, latents, self.own(normalized))
        features = features + self.update(torch.cat([normalized, messages], dim=1))
        return features, *self.publish(features, states[:, 10:])


class PatchHead(nn.Module):
    """Predicts the piece of surface that each point represents."""

    flat_disk: Tensor

    def __init__(self, width: int, outlier_head: bool) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width // 2), nn.ReLU())
        self.shape = OutputLinear(width // 2, 18)
        self.area = OutputLinear(width // 2, 1)
        self.foliage = nn.Linear(width // 2, 1)
        self.outlier = nn.Linear(width // 2, 1) if outlier_head else None
        self.register_buffer("flat_disk", torch.tensor(FLAT_DISK_PATCH), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return patches (n, 6, 3), areas (n,), foliage logits (n,) and, with that head, outlier logits (n,).

        A patch holds the coefficients of 1, u, v, uu, uv, vv over the unit disk, in the point's frame and
        local scale. Its constant term is PUNO's vertex displacement.
        """
        hidden = self.hidden(features)
        patches = self.shape(hidden).unflatten(1, (6, 3)) + self.flat_disk
        areas = MEAN_PATCH_AREA * torch.exp(2 * self.area(hidden)[:, 0])
        classifiers = [head for head in (self.foliage, self.outlier) if head is not None]
        return patches, areas, *[head(hidden)[:, 0].float() for head in classifiers]


class ProjectionHead(nn.Module):
    """Moves query points onto the surface, by a softmax-weighted mean of their input neighbors' proposals."""

    def __init__(self, width: int, modulated: bool, uncertainty_head: bool) -> None:
        super().__init__()
        self.width, self.modulated = width, modulated
        self.place = nn.Linear(13, width)
        self.deeper = nn.Linear(width, width)
        self.vote = OutputLinear(width, 7)
        self.uncertainty = OutputLinear(width, 1) if uncertainty_head else None

    def forward(
        self, knn_indices: Tensor, offsets: Tensor, state_table: Tensor, latent_table: Tensor
    ) -> tuple[Tensor, ...]:
        """Return steps (m, 3), unit normals (m, 3) and, with that head, expected errors (m,).

        `offsets` (m, S, 3) lead from the input points at `knn_indices` (m, S) to each query point. Steps and
        errors, the expected distance from each result to the true surface, are in the units of `offsets`.
        """
        quadric, frame, scale = split_states(move_channels_first(gather_edges(state_table, knn_indices)))
        frame, scale = frame.detach(), scale.detach()
        u = rotate_to_local(frame, move_components_first(offsets)) / scale
        distance, normal = compute_distance_and_normal(quadric, u)
        step = -distance * normal

        # The constant feature carries the bias, which leaves the matrix product's own bias for the latents.
        edge_features = [compute_monomials(u), 4 * step, 4 * distance[None], torch.ones_like(distance[None])]
        latents = gather_edges(latent_table, knn_indices).flatten(0, 1)
        outputs = self._predict_corrections(torch.cat(edge_features), latents).unflatten(1, distance.shape)
        weights = torch.softmax(6 * outputs[6] - 4 * dot(u, u), dim=0)

        steps = (rotate_to_world(frame, step + 0.5 * outputs[:3]) * (scale * weights)).sum(1)
        normals = rotate_to_world(frame, normal + outputs[3:6])
        normals = (normals * (weights * dot(normals, normals[:, :1]).detach().sign())).sum(1)
        normals = normals / torch.sqrt(dot(normals, normals) + 1e-20)
        if self.uncertainty is None:
            return steps.T, normals.T
        errors = scale * torch.exp((10 * outputs[7] - 4).clamp(-9.0, 1.0))
        return steps.T, normals.T, (weights.detach() * errors).sum(0)

    def _predict_corrections(self, edge_features: Tensor, latents: Tensor) -> Tensor:
        """Return (7 or 8, S m): corrections to the step and the normal, a weight logit, and a log error."""
        weight = torch.cat([self.place.weight, self.place.bias[:, None]], dim=1)
        hidden = apply_edge_linear(edge_features, weight, latents[:, : self.width]).relu()
        if self.modulated:
            hidden = hidden * (1 + latents[:, self.width :])
        heads = [head for head in (self.vote, self.uncertainty) if head is not None]
        weight, bias = torch.cat([head.weight for head in heads]), torch.cat([head.bias for head in heads])
        return OUTPUT_GAIN * ((weight @ self.deeper(hidden).relu().T).float() + bias[:, None])


class SurfaceNetwork(nn.Module):
    """The arguments are the `[network]` keys of a recipe."""

    def __init__(
        self,
        *,
        width: int,
        edge_width: int,
        rounds: int,
        links: int,
        operator_width: int,
        vector_count: int = 0,
        modulated: bool = False,
        outlier_head: bool = False,
        uncertainty_head: bool = False,
    ) -> None:
        super().__init__()
        self.neighbor_count = links
        # The latent features of each stage suit the stage that reads them.
        first, *later = [(edge_width, vector_count)] * rounds + [(operator_width * (1 + modulated), 0)]
        self.embedding = Embedding(width, edge_width, *first)
        self.exchanges = nn.ModuleList(
            MessagePassingLayer(width, edge_width, vector_count, QuadricHead(width, *sizes))
            for sizes in later
        )
        self.patches = PatchHead(width, outlier_head)
        self.operator = ProjectionHead(operator_width, modulated, uncertainty_head)

    def forward(self, graph: TensorGraph) -> tuple[list[Tensor], Tensor, tuple[Tensor, ...]]:
        """Return the quadric states after every stage, the last latent features, and the patch outputs."""
        features, states, latents = self.embedding(graph.offsets, graph.frames, graph.local_scale)
        nearest, dilated = (
            [values[:, : self.neighbor_count].contiguous() for values in edges]
            for edges in ((graph.neighbors, graph.offsets), (graph.dilated_neighbors, graph.dilated_offsets))
        )
        history = [states]
        for index, layer in enumerate(self.exchanges):
            edges = dilated if index % 2 and index < len(self.exchanges) - 1 else nearest
            features, states, latents = layer(features, states.detach(), *edges, states.detach(), latents)
            history.append(states)
        return history, latents, self.patches(features)
