"""Neural network layers on lane buffers, which hold a row for each channel and a lane for each point."""

import math

import numpy as np

from pointup.cloud import Array
from pointup.ops.simd import LANE_COUNT, Lanes, broadcast, get_bits_below, load, store, subroutine

TILE_SIZE = 6  # output channels computed at once; their sums fill 12 of the 16 registers of AVX2
LAYER_NORM_EPSILON = 1e-5


def pack_linear(matrix: Array) -> Array:
    """Pack an (O, I + 1) `matrix`, whose last column is the bias, as (tiles, I + 1, TILE_SIZE) weights."""
    padded = np.zeros((-(-len(matrix) // TILE_SIZE) * TILE_SIZE, matrix.shape[1]), np.float32)
    padded[: len(matrix)] = matrix
    return np.ascontiguousarray(padded.reshape(-1, TILE_SIZE, matrix.shape[1]).mT)


@subroutine
def multiply_tile(weights: Array, tile: int, inputs: Array, channels: Array | None) -> tuple[Lanes, ...]:
    """Return the TILE_SIZE output channels of one `tile` of packed `weights`.

    If given, `channels` has the input channel of each row of `inputs`. The other channels are zero.
    """
    n = weights.shape[1] - 1
    a, b, c = broadcast(weights[tile, n, 0]), broadcast(weights[tile, n, 1]), broadcast(weights[tile, n, 2])
    d, e, f = broadcast(weights[tile, n, 3]), broadcast(weights[tile, n, 4]), broadcast(weights[tile, n, 5])
    for row in range(n if channels is None else len(channels)):
        x, i = load(inputs, row), row if channels is None else channels[row]
        a, b, c = a + x * weights[tile, i, 0], b + x * weights[tile, i, 1], c + x * weights[tile, i, 2]
        d, e, f = d + x * weights[tile, i, 3], e + x * weights[tile, i, 4], f + x * weights[tile, i, 5]
    return a, b, c, d, e, f


@subroutine
def apply_linear(weights: Array, inputs: Array, outputs: Array) -> None:
    """Apply packed `weights`. Whole tiles are written, so `outputs` needs TILE_SIZE - 1 spare rows."""
    for tile in range(len(weights)):
        store(outputs, tile * TILE_SIZE, multiply_tile(weights, tile, inputs, None))


@subroutine
def apply_mlp(
    first: Array, second: Array, inputs: Array, hidden: Array, channels: Array, outputs: Array
) -> None:
    """Apply two linear layers with a ReLU between them. `hidden` and uint32 `channels` are scratch buffers.

    The lanes hold nearby points, so the ReLU zeroes about a third of the channels in all. Those are skipped.
    """
    apply_linear(first, inputs, hidden)
    active_count = 0
    for channel in range(second.shape[1] - 1):
        values = load(hidden, channel)
        store(hidden, active_count, max(values, 0))
        channels[np.uint32(active_count)] = channel
        active_count += get_bits_below(values, 0.0) != (1 << LANE_COUNT) - 1
    active_channels = channels[:active_count]
    for tile in range(len(second)):
        store(outputs, tile * TILE_SIZE, multiply_tile(second, tile, hidden, active_channels))


@subroutine
def normalize_channels(inputs: Array, channel_count: int, outputs: Array) -> None:
    """Apply layer normalization without its affine map, which the next layer's weights include."""
    mean, variance = broadcast(0), broadcast(0)
    for channel in range(channel_count):
        mean += load(inputs, channel)
    mean /= channel_count
    for channel in range(channel_count):
        deviation = load(inputs, channel) - mean
        variance += deviation * deviation
    factor = 1 / math.sqrt(variance / channel_count + LAYER_NORM_EPSILON)
    for channel in range(channel_count):
        store(outputs, channel, (load(inputs, channel) - mean) * factor)


@subroutine
def add_gated_messages(
    weights: Array, edge_features: Array, neighbor_bias: Array, center_bias: Array, messages: Array
) -> None:
    """Add one edge's term of a `GatedSum` to `messages`. `weights` alternate gate and value channels."""
    for tile in range(len(weights)):
        outputs = multiply_tile(weights, tile, edge_features, None)
        for pair in range(TILE_SIZE // 2):
            channel = tile * (TILE_SIZE // 2) + pair
            gate = outputs[2 * pair] + load(neighbor_bias, channel) + load(center_bias, channel)
            store(messages, channel, load(messages, channel) + max(gate, 0) * outputs[2 * pair + 1])


@subroutine
def clear_channels(values: Array, channel_count: int) -> None:
    for channel in range(channel_count):
        store(values, channel, broadcast(0))


@subroutine
def copy_channels(inputs: Array, start: int, channel_count: int, outputs: Array, output_start: int) -> None:
    for channel in range(channel_count):
        store(outputs, output_start + channel, load(inputs, start + channel))
