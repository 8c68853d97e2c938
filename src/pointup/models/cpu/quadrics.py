"""The functions of `networks/quadrics.py` on SIMD lanes. `state` is a lane buffer of quadric states."""

import math

from pointup.cloud import Array
from pointup.networks.constants import GRADIENT_EPSILON, MAX_SCALE_RATIO
from pointup.ops.simd import Lanes, Vector, dot, load, load_vector, store, subroutine

FRAME_ROW, SCALE_ROW = 10, 19  # in a quadric state


@subroutine
def rotate_to_local(state: Array, u: Vector) -> Vector:
    x, y = dot(load_vector(state, FRAME_ROW), u), dot(load_vector(state, FRAME_ROW + 3), u)
    return Vector(x, y, dot(load_vector(state, FRAME_ROW + 6), u))


@subroutine
def rotate_to_world(state: Array, u: Vector) -> Vector:
    tangential = load_vector(state, FRAME_ROW) * u.x + load_vector(state, FRAME_ROW + 3) * u.y
    return tangential + load_vector(state, FRAME_ROW + 6) * u.z


@subroutine
def store_monomials(buffer: Array, u: Vector) -> None:
    """Write the terms of first and second degree of `u` to the first 9 rows of `buffer`."""
    store(buffer, 0, u)
    store(buffer, 3, u * u)
    store(buffer, 6, u * _roll_components(u))


@subroutine
def compute_distance_and_normal(state: Array, u: Vector) -> tuple[Lanes, Vector]:
    linear, squares, mixed = load_vector(state, 1), load_vector(state, 4), load_vector(state, 7)
    gradient = linear + 2 * squares * u + mixed * _roll_components(u)
    gradient += _roll_components(_roll_components(mixed * u))
    factor = 1 / math.sqrt(dot(gradient, gradient) + GRADIENT_EPSILON)
    return (load(state, 0) + 0.5 * dot(linear + gradient, u)) * factor, gradient * factor


@subroutine
def compute_edge_features(center: Array, neighbor: Array, offset: Vector, features: Array) -> None:
    """Write the EDGE_FEATURE_COUNT `features` of one edge from the states `center` and `neighbor`."""
    scale_ratio = load(neighbor, SCALE_ROW) / load(center, SCALE_ROW)
    scale_ratio = min(max(scale_ratio, 1 / MAX_SCALE_RATIO), MAX_SCALE_RATIO)
    reverse_offset = rotate_to_local(neighbor, rotate_to_world(center, offset)) * (-1 / scale_ratio)

    neighbor_distance, normal = compute_distance_and_normal(center, offset)
    center_distance, neighbor_normal = compute_distance_and_normal(neighbor, reverse_offset)
    neighbor_normal = rotate_to_local(center, rotate_to_world(neighbor, neighbor_normal))
    neighbor_distance, center_distance = 3 * neighbor_distance, 3 * center_distance * scale_ratio

    gradient = load_vector(neighbor, 1)
    inverse_squared_norm = 1 / (dot(gradient, gradient) + GRADIENT_EPSILON)
    gradient = rotate_to_local(center, rotate_to_world(neighbor, gradient))
    noise = gradient * (6 * load(neighbor, 0) * scale_ratio * inverse_squared_norm)

    store_monomials(features, offset)
    store(features, 9, (neighbor_distance, abs(neighbor_distance), abs(center_distance)))
    store(features, 12, (abs(dot(normal, neighbor_normal)), dot(normal, noise), min(scale_ratio - 1, 2)))
    store(features, 15, center_distance * neighbor_normal)
    store(features, 18, noise)
    store(features, 21, neighbor_distance * offset)
    store(features, 24, gradient * gradient * inverse_squared_norm)
    store(features, 27, gradient * _roll_components(gradient) * inverse_squared_norm)


@subroutine
def _roll_components(u: Vector) -> Vector:
    return Vector(u.y, u.z, u.x)
