"""A kernel for each stage in `networks/surface.py`, which documents the inputs and outputs.

A kernel takes LANE_COUNT points at a time through the whole stage, so activations never leave the cache.
Its arguments are packed weights, the (n, ...) inputs, the (N, ...) tables, and the (n, ...) outputs.
"""

import math

import numpy as np

from pointup.cloud import Array
from pointup.models.cpu.layers import (
    TILE_SIZE,
    add_gated_messages,
    apply_linear,
    apply_mlp,
    clear_channels,
    copy_channels,
    normalize_channels,
)
from pointup.models.cpu.quadrics import (
    FRAME_ROW,
    SCALE_ROW,
    compute_distance_and_normal,
    compute_edge_features,
    rotate_to_local,
    rotate_to_world,
    store_monomials,
)
from pointup.networks.constants import EDGE_FEATURE_COUNT, STATE_SIZE
from pointup.ops.jit import kernel
from pointup.ops.simd import (
    LANE_COUNT,
    Vector,
    allocate_buffer,
    broadcast,
    compute_exp,
    dot,
    fill_lane_indices,
    gather_rows,
    load,
    load_vector,
    scatter_rows,
    store,
    subroutine,
)

EMBEDDED_OFFSET_SIZE = 12  # the offsets to the four nearest neighbors
PROPOSAL_SIZE = 8  # a step (3), a normal (3), a weight logit and an expected error


@kernel
def run_embedding(
    vector_count: int,
    weights: tuple[Array, ...],
    offsets: Array,
    frames: Array,
    scale: Array,
    outputs: tuple[Array, ...],
) -> None:
    """Run `Embedding` on (n, 3 K) `offsets`, (n, 9) `frames` and (n, 1) `scale`."""
    message_weights, first, second, head = weights
    edge_width = first.shape[1] - 1 - EMBEDDED_OFFSET_SIZE
    size = _get_max_channel_count(weights) + offsets.shape[1]
    edge_offsets, edge_features, zeros = allocate_buffer(size), allocate_buffer(size), allocate_buffer(size)
    inputs, hidden, features = allocate_buffer(size), allocate_buffer(size), allocate_buffer(size)
    state, rows = allocate_buffer(STATE_SIZE), np.empty(LANE_COUNT, np.int32)
    channels = np.empty(size, np.uint32)
    for start in range(0, len(offsets), LANE_COUNT):
        fill_lane_indices(start, len(offsets), rows)
        gather_rows(frames, rows, hidden)
        copy_channels(hidden, 0, frames.shape[1], state, FRAME_ROW)
        gather_rows(scale, rows, hidden)
        store(state, SCALE_ROW, load(hidden, 0))
        gather_rows(offsets, rows, edge_offsets)
        clear_channels(inputs, edge_width)
        for row in range(0, offsets.shape[1], 3):
            store_monomials(edge_features, load_vector(edge_offsets, row))
            add_gated_messages(message_weights, edge_features, zeros, zeros, inputs)
        copy_channels(edge_offsets, 0, EMBEDDED_OFFSET_SIZE, inputs, edge_width)
        apply_mlp(first, second, inputs, hidden, channels, features)
        _write_outputs(head, vector_count, features, state, inputs, hidden, rows, outputs)


@kernel
def run_message_passing(
    vector_count: int,
    weights: tuple[Array, ...],
    input_features: Array,
    states: Array,
    neighbors: Array,
    offsets: Array,
    state_table: Array,
    latent_table: Array,
    outputs: tuple[Array, ...],
) -> None:
    """Run `MessagePassingLayer`. `offsets` are (n, 3 K), and `vector_count` is that of the output."""
    own, message_weights, first, second, head = weights
    width = input_features.shape[1]
    edge_width = first.shape[1] - 1 - width
    size = _get_max_channel_count(weights) + offsets.shape[1] + latent_table.shape[1]
    edge_offsets, edge_features, latents = allocate_buffer(size), allocate_buffer(size), allocate_buffer(size)
    inputs, hidden, features = allocate_buffer(size), allocate_buffer(size), allocate_buffer(size)
    center_bias, messages = allocate_buffer(size), allocate_buffer(size)
    state, neighbor_state = allocate_buffer(STATE_SIZE), allocate_buffer(STATE_SIZE)
    rows, neighbor_rows = np.empty(LANE_COUNT, np.int32), np.empty(LANE_COUNT, np.int32)
    channels = np.empty(size, np.uint32)
    for start in range(0, len(offsets), LANE_COUNT):
        fill_lane_indices(start, len(offsets), rows)
        gather_rows(input_features, rows, features)
        gather_rows(states, rows, state)
        gather_rows(offsets, rows, edge_offsets)
        normalize_channels(features, width, inputs)
        apply_linear(own, inputs, center_bias)
        clear_channels(messages, edge_width)
        for k in range(neighbors.shape[1]):
            _select_neighbors(neighbors, rows, k, neighbor_rows)
            gather_rows(state_table, neighbor_rows, neighbor_state)
            gather_rows(latent_table, neighbor_rows, latents)
            compute_edge_features(state, neighbor_state, load_vector(edge_offsets, 3 * k), edge_features)
            for row in range(0, latent_table.shape[1] - edge_width, 3):
                vector = rotate_to_local(state, load_vector(latents, edge_width + row))
                store(edge_features, EDGE_FEATURE_COUNT + row, vector)
            add_gated_messages(message_weights, edge_features, latents, center_bias, messages)
        copy_channels(messages, 0, edge_width, inputs, width)
        apply_mlp(first, second, inputs, hidden, channels, messages)
        for channel in range(width):
            store(features, channel, load(features, channel) + load(messages, channel))
        _write_outputs(head, vector_count, features, state, inputs, hidden, rows, outputs)


@kernel
def run_patch_head(weights: tuple[Array, ...], features: Array, outputs: tuple[Array, ...]) -> None:
    """Run the layers of `PatchHead`. The one output has the columns of all its output layers."""
    size, rows = _get_max_channel_count(weights), np.empty(LANE_COUNT, np.int32)
    values, hidden = allocate_buffer(size), allocate_buffer(size)
    channels = np.empty(size, np.uint32)
    for start in range(0, len(features), LANE_COUNT):
        fill_lane_indices(start, len(features), rows)
        gather_rows(features, rows, values)
        normalize_channels(values, features.shape[1], values)
        apply_mlp(weights[0], weights[1], values, hidden, channels, values)
        scatter_rows(values, rows, outputs[0])


@kernel
def run_projection_head(
    weights: tuple[Array, ...],
    knn_indices: Array,
    offsets: Array,
    state_table: Array,
    latent_table: Array,
    outputs: tuple[Array, ...],
) -> None:
    """Run `ProjectionHead` on (m, 3 S) `offsets`. `outputs` are steps, normals and (m, 1) errors."""
    first, second, last = weights
    width, knn_count = second.shape[1] - 1, knn_indices.shape[1]
    size = _get_max_channel_count(weights) + latent_table.shape[1] + PROPOSAL_SIZE * knn_count
    edge_offsets, latents, proposals = allocate_buffer(size), allocate_buffer(size), allocate_buffer(size)
    values, hidden, state = allocate_buffer(size), allocate_buffer(size), allocate_buffer(STATE_SIZE)
    rows, neighbor_rows = np.empty(LANE_COUNT, np.int32), np.empty(LANE_COUNT, np.int32)
    channels = np.empty(size, np.uint32)
    for start in range(0, len(offsets), LANE_COUNT):
        fill_lane_indices(start, len(offsets), rows)
        gather_rows(offsets, rows, edge_offsets)
        for k in range(knn_count):
            _select_neighbors(knn_indices, rows, k, neighbor_rows)
            gather_rows(state_table, neighbor_rows, state)
            gather_rows(latent_table, neighbor_rows, latents)
            scale = load(state, SCALE_ROW)
            u = rotate_to_local(state, load_vector(edge_offsets, 3 * k)) * (1 / scale)
            distance, normal = compute_distance_and_normal(state, u)
            step = -distance * normal
            store_monomials(values, u)
            store(values, 9, 4 * step)
            store(values, 12, 4 * distance)

            apply_linear(first, values, hidden)
            for channel in range(width):
                activation = max(load(hidden, channel) + load(latents, channel), 0)
                if latent_table.shape[1] > width:
                    activation *= 1 + load(latents, width + channel)
                store(values, channel, activation)
            apply_mlp(second, last, values, hidden, channels, values)

            row = PROPOSAL_SIZE * k
            store(proposals, row, rotate_to_world(state, step + 0.5 * load_vector(values, 0)) * scale)
            store(proposals, row + 3, rotate_to_world(state, normal + load_vector(values, 3)))
            store(proposals, row + 6, 6 * load(values, 6) - 4 * dot(u, u))
            store(proposals, row + 7, scale * compute_exp(min(max(10 * load(values, 7) - 4, -9), 1)))
        _average_proposals(proposals, knn_count, values, rows, outputs)


@subroutine
def _average_proposals(
    proposals: Array, count: int, scratch: Array, rows: Array, outputs: tuple[Array, ...]
) -> None:
    """Write the softmax-weighted means of `count` proposals to the `rows` of the three `outputs`."""
    max_logit, zero = load(proposals, 6), broadcast(0)
    for k in range(count):
        max_logit = max(max_logit, load(proposals, PROPOSAL_SIZE * k + 6))
    step, normal, error, total = Vector(zero, zero, zero), Vector(zero, zero, zero), zero, zero
    for row in range(0, PROPOSAL_SIZE * count, PROPOSAL_SIZE):
        weight = compute_exp(load(proposals, row + 6) - max_logit)
        alignment = dot(load_vector(proposals, row + 3), load_vector(proposals, 3))
        step += weight * load_vector(proposals, row)
        normal += weight * ((zero < alignment) - (alignment < zero)) * load_vector(proposals, row + 3)
        error += weight * load(proposals, row + 7)
        total += weight
    store(scratch, 0, step * (1 / total))
    scatter_rows(scratch, rows, outputs[0])
    store(scratch, 0, normal * (1 / math.sqrt(dot(normal, normal) + 1e-20)))
    scatter_rows(scratch, rows, outputs[1])
    store(scratch, 0, error / total)
    scatter_rows(scratch, rows, outputs[2])


@subroutine
def _write_outputs(
    head: Array,
    vector_count: int,
    features: Array,
    state: Array,
    normalized: Array,
    values: Array,
    rows: Array,
    outputs: tuple[Array, ...],
) -> None:
    """Run `QuadricHead`, and write features, states and latent features to the `rows` of `outputs`.

    `head` computes the latent features and then the quadric. `normalized` and `values` are scratch buffers.
    """
    latent_width = outputs[2].shape[1]
    normalize_channels(features, outputs[0].shape[1], normalized)
    apply_linear(head, normalized, values)
    for row in range(latent_width - 3 * vector_count, latent_width, 3):
        store(values, row, rotate_to_world(state, load_vector(values, row)))
    copy_channels(values, latent_width, FRAME_ROW, state, 0)
    scatter_rows(features, rows, outputs[0])
    scatter_rows(state, rows, outputs[1])
    scatter_rows(values, rows, outputs[2])


@subroutine
def _select_neighbors(neighbors: Array, rows: Array, k: int, neighbor_rows: Array) -> None:
    for lane in range(LANE_COUNT):
        neighbor_rows[lane] = neighbors[np.uint32(rows[lane]), k]


@subroutine
def _get_max_channel_count(weights: tuple[Array, ...]) -> int:
    """Return the rows that hold the inputs or the padded outputs of any layer in `weights`."""
    count = 0
    for layer in weights:
        count = max(count, len(layer) * TILE_SIZE, layer.shape[1] + TILE_SIZE)
    return count
