"""Tangential repulsion, which makes a point distribution uniform without moving it off the surface."""

import math

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import dispatch_on_type
from pointup.ops.jit import kernel
from pointup.ops.neighbors import MAX_RADIUS_NEIGHBORS, find_radius_neighbors
from pointup.ops.simd import (
    LANE_COUNT,
    QUAD_SIZE,
    Lanes,
    Vector,
    allocate_buffer,
    broadcast,
    dot,
    fill_lane_indices,
    gather_rows,
    load,
    load_vector,
    scatter_rows,
    store,
    subroutine,
)

# Radii are multiples of the target spacing, the square root of the area per point.
REPULSION_RADIUS = 1.26  # the force is (REPULSION_RADIUS - distance) squared inside it
SEARCH_RADIUS = 1.55  # larger, because neighbors are found once and then move
FAMILY_SEARCH_RADIUS = 1.65  # between the centers of two families, in multiples of their spacing
DAMPING = 0.4  # a step is force / (DAMPING + stiffness), which prevents oscillation in dense clusters
MOMENTUM = 0.5  # fraction of the previous step that is repeated; it saves a third of the steps
PADDING_OFFSET = 1e15  # of an unused edge; its square is a finite float32

# The rows of a lane buffer that hold the state of one member of LANE_COUNT families. A position is relative
# to the family's center.
NORMAL, SPACING, LIMIT, INITIAL_POSITION, PREVIOUS_POSITION, POSITION = 0, 3, 4, 5, 8, 11
STATE_SIZE = 14


@dispatch_on_type
def apply_repulsion(
    points: Array,
    normals: Array,
    target_spacing: Array,
    max_displacement: Array,
    step_count: int,
    family_size: int = 1,
    radius_factor: float = 1.0,
) -> Array:
    """Return (N, 3) `points` after `step_count` steps of mutual repulsion within their tangent planes.

    Args:
        normals: (N, 3) unit normals.
        target_spacing: (N,) in the points' units.
        max_displacement: (N,) limit on each point's total displacement. Zero fixes the point.
        family_size: So many consecutive points subdivide one sample, and share one neighbor search.
        radius_factor: Scales the search radius. Few steps tolerate a smaller one.
    """
    centers = _compute_centers(points, family_size)
    neighbors, counts = find_radius_neighbors(
        centers, radius_factor * get_search_radius(family_size) * target_spacing[::family_size]
    )
    # A group of LANE_COUNT consecutive families has as many rows of edges as the one with the most neighbors.
    group_count = -(-len(centers) // LANE_COUNT)
    edge_starts = np.zeros(group_count + 1, np.int64)
    np.cumsum(np.maximum.reduceat(counts, np.arange(0, len(centers), LANE_COUNT)), out=edge_starts[1:])
    # NumPy requests huge pages for a large array, which an allocation inside a kernel would not.
    edges = np.zeros((edge_starts[-1], LANE_COUNT), np.int32)
    offsets = np.empty((3 * len(edges), LANE_COUNT), np.float32)
    states = np.empty((group_count, family_size * STATE_SIZE, LANE_COUNT), np.float32)
    _fill_edges(centers, neighbors, counts, edge_starts, edges, offsets)
    _fill_states(points, normals, target_spacing, max_displacement, centers, states)
    # A tuple's length is part of its type, so the loops over a family are unrolled.
    return _run_steps(points, states, edge_starts, edges, offsets, step_count, tuple(range(family_size)))


def get_search_radius(family_size: int) -> float:
    return SEARCH_RADIUS if family_size == 1 else FAMILY_SEARCH_RADIUS * family_size**0.5


@kernel
def _compute_centers(points: Array, family_size: int) -> Array:
    centers = np.zeros((len(points) // family_size, 3))
    for family in range(len(centers)):
        for i in range(np.uint32(family * family_size), np.uint32((family + 1) * family_size)):
            for axis in range(3):
                centers[family, axis] += points[i, axis] / family_size
    return centers


@kernel
def _fill_edges(
    centers: Array, neighbors: Array, counts: Array, edge_starts: Array, edges: Array, offsets: Array
) -> None:
    """Only offsets are float32, so points keep their precision far from the origin."""
    for row in range(len(offsets)):
        store(offsets, row, broadcast(PADDING_OFFSET))
    for i in range(len(centers)):
        lane, first_edge = i % LANE_COUNT, edge_starts[i // LANE_COUNT]
        x, y, z = centers[i, 0], centers[i, 1], centers[i, 2]
        for k in range(counts[i]):  # unsigned indices skip the negative index check
            j, edge = np.uint32(neighbors[i, k]), np.uint32(first_edge + k)
            edges[edge, lane], offsets[3 * edge, lane] = j, centers[j, 0] - x
            offsets[np.uint32(3 * edge + 1), lane] = centers[j, 1] - y
            offsets[np.uint32(3 * edge + 2), lane] = centers[j, 2] - z


@kernel
def _fill_states(
    points: Array, normals: Array, spacing: Array, max_displacement: Array, centers: Array, states: Array
) -> None:
    family_size = states.shape[1] // STATE_SIZE
    for group in range(len(states)):
        for member in range(family_size):
            state = states[group, STATE_SIZE * member :]
            for lane in range(LANE_COUNT):
                family = np.uint32(min(group * LANE_COUNT + lane, len(centers) - 1))
                i = np.uint32(family * family_size + member)
                state[SPACING, lane], state[LIMIT, lane] = spacing[i], max_displacement[i]
                for axis in range(3):
                    state[NORMAL + axis, lane] = normals[i, axis]
                    state[POSITION + axis, lane] = points[i, axis] - centers[family, axis]
            store(state, INITIAL_POSITION, load_vector(state, POSITION))
            store(state, PREVIOUS_POSITION, load_vector(state, POSITION))


@kernel
def _run_steps(
    points: Array,
    states: Array,
    edge_starts: Array,
    edges: Array,
    offsets: Array,
    step_count: int,
    members: tuple[int, ...],
) -> Array:
    family_size = len(members)
    # Each step reads the positions of all families from one table, and writes them to the other.
    tables = np.empty((2, len(states) * LANE_COUNT, max(3 * family_size, QUAD_SIZE)), np.float32)
    others = allocate_buffer(3 * family_size * (MAX_RADIUS_NEIGHBORS + 1) + 1)
    rows = np.empty(LANE_COUNT, np.int32)
    for step in range(step_count + 1):
        table, next_table = tables[step % 2], tables[1 - step % 2]
        for group in range(len(states)):
            state = states[group]
            if step:
                _move_families(
                    state, edges, offsets, edge_starts[group], edge_starts[group + 1], table, others, members
                )
            for member in range(family_size):
                store(others, 3 * member, load_vector(state, STATE_SIZE * member + POSITION))
            fill_lane_indices(group * LANE_COUNT, len(table), rows)
            scatter_rows(others, rows, next_table)
    moved = np.empty(points.shape)
    for family in range(len(points) // family_size):
        group, lane = family // LANE_COUNT, family % LANE_COUNT
        for member in range(family_size):
            i, row = np.uint32(family * family_size + member), STATE_SIZE * member
            for axis in range(3):
                moved[i, axis] = points[i, axis] + (
                    states[group, row + POSITION + axis, lane]
                    - states[group, row + INITIAL_POSITION + axis, lane]
                )
    return moved


@subroutine
def _move_families(
    state: Array,
    edges: Array,
    offsets: Array,
    start: int,
    stop: int,
    table: Array,
    others: Array,
    members: tuple[int, ...],
) -> None:
    """Take one step with a group of families. `others` is a scratch buffer for the positions around them."""
    family_size = len(members)
    for member in range(family_size):
        store(others, 3 * member, load_vector(state, STATE_SIZE * member + POSITION))
    for edge in range(start, stop):
        gather_rows(table, edges[edge], others[3 * family_size * (edge - start + 1) :])
    for member in range(family_size):
        row, zero = STATE_SIZE * member, broadcast(0)
        position, radius = load_vector(state, row + POSITION), REPULSION_RADIUS * load(state, row + SPACING)
        force, stiffness = Vector(zero, zero, zero), DAMPING * load(state, row + SPACING)
        for other in range(family_size):
            if other != member:
                force, stiffness = _add_force(
                    position - load_vector(others, 3 * other), radius, force, stiffness
                )
        for edge in range(start, stop):
            relative_position = position - load_vector(offsets, 3 * edge)
            for other in range(family_size):
                offset = relative_position - load_vector(
                    others, 3 * (family_size * (edge - start + 1) + other)
                )
                force, stiffness = _add_force(offset, radius, force, stiffness)
        normal, initial = load_vector(state, row + NORMAL), load_vector(state, row + INITIAL_POSITION)
        displacement = position - initial + (force - dot(force, normal) * normal) * (1 / stiffness)
        displacement += MOMENTUM * (position - load_vector(state, row + PREVIOUS_POSITION))
        displacement *= min(
            load(state, row + LIMIT) / (math.sqrt(dot(displacement, displacement)) + 1e-30), 1
        )
        store(state, row + POSITION, initial + displacement)
        store(state, row + PREVIOUS_POSITION, position)


@subroutine
def _add_force(offset: Vector, radius: Lanes, force: Vector, stiffness: Lanes) -> tuple[Vector, Lanes]:
    distance = math.sqrt(offset.x * offset.x + (offset.y * offset.y + (offset.z * offset.z + 1e-30)))
    overlap = max(0, radius - distance)
    return force + overlap * overlap / distance * offset, stiffness + overlap
