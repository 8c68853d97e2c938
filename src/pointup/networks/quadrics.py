"""Implicit quadrics g(u) = 0, which can model a plane, a bowl, a tube, a crease or two sheets.

Vectors keep their components on the first axis, (3, ...), so arithmetic runs along long contiguous rows.
The ten coefficients of a quadric are those of 1, x, y, z, xx, yy, zz, xy, yz, zx.
"""

import torch
from torch import Tensor

from pointup.networks.constants import GRADIENT_EPSILON, MAX_SCALE_RATIO


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def compute_quadratic_terms(u: Tensor) -> Tensor:
    """Return (6, ...) xx, yy, zz, xy, yz, zx, which describe the direction `u` without its sign."""
    return torch.cat([u * u, u * _roll_components(u, 1)])


def compute_monomials(u: Tensor) -> Tensor:
    """Return the (9, ...) terms of first and second degree of (3, ...) `u`."""
    return torch.cat([u, compute_quadratic_terms(u)])


def compute_distance_and_normal(quadric: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first-order signed distance (...) from `u` to `quadric`, and the normal (3, ...) at `u`."""
    linear, squares, mixed = quadric[1:4], quadric[4:7], quadric[7:10]
    gradient = linear + 2 * squares * u + mixed * _roll_components(u, 1) + _roll_components(mixed * u, 2)
    value = quadric[0] + 0.5 * dot(linear + gradient, u)
    norm = torch.sqrt(dot(gradient, gradient) + GRADIENT_EPSILON)
    return value / norm, gradient / norm


def rotate_to_local(frame: Tensor, u: Tensor) -> Tensor:
    """Return the components of (3, ...) `u` along the rows of a (3, 3, ...) `frame`."""
    return frame[:, 0] * u[0] + frame[:, 1] * u[1] + frame[:, 2] * u[2]


def rotate_to_world(frame: Tensor, u: Tensor) -> Tensor:
    """Invert `rotate_to_local`."""
    return frame[0] * u[0] + frame[1] * u[1] + frame[2] * u[2]


def split_states(states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split (20, ...) quadric states into the quadric (10, ...), frame (3, 3, ...) and local scale (...)."""
    quadric, frame, scale = states.split([10, 9, 1])
    return quadric, frame.unflatten(0, (3, 3)), scale[0]


def compute_edge_features(center_states: Tensor, neighbor_states: Tensor, offsets: Tensor) -> Tensor:
    """Measure how each neighbor and its quadric disagree with a center point and its quadric.

    Args:
        center_states: (20, 1, n).
        neighbor_states: (20, K, n).
        offsets: (3, K, n) from the center to each neighbor, in the center's frame and local scale.

    Returns:
        (EDGE_FEATURE_COUNT, K, n), none of which depends on the sign of either quadric.
    """
    quadric, frame, scale = split_states(center_states)
    neighbor_quadric, neighbor_frame, neighbor_scale = split_states(neighbor_states)
    scale_ratio = (neighbor_scale / scale).clamp(1 / MAX_SCALE_RATIO, MAX_SCALE_RATIO)
    reverse_offsets = rotate_to_local(neighbor_frame, rotate_to_world(frame, offsets)) / -scale_ratio

    neighbor_distance, normal = compute_distance_and_normal(quadric, offsets)
    center_distance, neighbor_normal = compute_distance_and_normal(neighbor_quadric, reverse_offsets)
    neighbor_normal = rotate_to_local(frame, rotate_to_world(neighbor_frame, neighbor_normal))
    center_distance = center_distance * scale_ratio

    # The step from the neighbor onto its own quadric is its estimate of its noise.
    gradient = neighbor_quadric[1:4]
    squared_norm = dot(gradient, gradient) + GRADIENT_EPSILON
    gradient = rotate_to_local(frame, rotate_to_world(neighbor_frame, gradient))
    noise = gradient * (neighbor_quadric[0] * scale_ratio / squared_norm)

    scalars = [3 * neighbor_distance, 3 * neighbor_distance.abs(), 3 * center_distance.abs()]
    scalars += [dot(normal, neighbor_normal).abs(), dot(normal, noise) * 6, (scale_ratio - 1).clamp(max=2)]
    vectors = [3 * center_distance * neighbor_normal, 6 * noise, 3 * neighbor_distance * offsets]
    direction = compute_quadratic_terms(gradient) / squared_norm
    return torch.cat([compute_monomials(offsets), torch.stack(scalars), *vectors, direction])


def _roll_components(u: Tensor, shift: int) -> Tensor:
    return torch.cat([u[shift:], u[:shift]])
