"""Organic shapes: a body with branching limbs, smoothly blended, then deformed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

from pointup.cloud import Array
from pointup.ops.mesh import Mesh

GRID_RESOLUTION = 120  # voxels along the longest side
BACKGROUND_DISTANCE = 1.0  # the signed distance wherever no limb is near
DEFORMATIONS = ((2.0, 1.0), (0.6, 0.8), (0.25, 0.5), (0.12, 0.25))  # bends, then finer and finer bumps


class Limb(NamedTuple):
    """A tapering capsule, flattened along one axis to make ears and fins."""

    start: Array
    end: Array
    start_radius: float
    end_radius: float
    flat_axis: Array
    flatness: float  # 1 leaves it round
    blend: float  # size of the fillet where it joins the rest
    is_subtracted: bool = False  # subtracted from the shape instead of added


def generate_organic_shape(rng: np.random.Generator) -> Mesh:
    """Generate a random organic shape in the unit sphere."""
    mesh = _extract_surface(_generate_skeleton(rng)).normalize_to_unit_sphere()
    return deform_mesh(mesh, DEFORMATIONS, rng).normalize_to_unit_sphere()


def deform_mesh(mesh: Mesh, deformations: Sequence[tuple[float, float]], rng: np.random.Generator) -> Mesh:
    """Displace the vertices by a smooth random field for each (wavelength, probability) of `deformations`."""
    vertices = mesh.vertices
    for wavelength, probability in deformations:
        if rng.random() < probability:  # a slope well under 1 keeps the surface from folding
            vertices = vertices + rng.uniform(0, 0.04) * wavelength * _evaluate_random_field(
                vertices, wavelength, rng
            )
    return Mesh(vertices, mesh.faces)


def _draw_direction(rng: np.random.Generator) -> Array:
    return np.asarray(Rotation.random(None, rng).apply([0, 0, 1]))


def _generate_skeleton(rng: np.random.Generator) -> list[Limb]:
    blend_radius = float(rng.choice([0.02, 0.06, 0.15]))
    spine = _draw_direction(rng) * rng.uniform(0.05, 0.5)
    radii = rng.uniform(0.12, 0.45, 2)
    limbs = [Limb(-spine, spine, radii[0], radii[1], _draw_direction(rng), rng.uniform(1, 1.6), blend_radius)]
    for _ in range(rng.integers(1, 10)):
        parent = limbs[rng.integers(len(limbs))] if rng.random() < 0.6 else limbs[0]
        direction = _draw_direction(rng)
        radius = max(parent.end_radius * rng.uniform(0.2, 0.9), 0.025)
        root = parent.start + (parent.end - parent.start) * rng.random() + direction * parent.end_radius * 0.6
        chain = _generate_chain(root, direction, radius, blend_radius, rng)
        limbs += chain
        if rng.random() < 0.4:  # a parallel copy, like legs and fingers
            shift = np.cross(direction, _draw_direction(rng)) * radius * rng.uniform(2.5, 5)
            limbs += [limb._replace(start=limb.start + shift, end=limb.end + shift) for limb in chain]
    for _ in range(rng.choice([0, 2, 6, 20])):  # knobs, ridges, pits and grooves
        parent = limbs[rng.integers(len(limbs))]
        start = parent.end + _draw_direction(rng) * parent.end_radius
        radius = parent.end_radius * rng.uniform(0.15, 0.6)
        end = start + _draw_direction(rng) * radius * rng.uniform(0.1, 4)
        limbs.append(
            Limb(start, end, radius, radius, _draw_direction(rng), 1, blend_radius / 2, rng.random() < 0.5)
        )
    return limbs


def _generate_chain(
    start: Array, direction: Array, radius: float, blend: float, rng: np.random.Generator
) -> list[Limb]:
    """Generate connected limbs: a few with sharp joints, or many that curl into a tail or a handle."""
    is_curled = rng.random() < 0.25
    flat_axis = np.cross(direction, _draw_direction(rng))
    flat_axis /= np.linalg.norm(flat_axis)
    flatness = rng.uniform(1.5, 5) if rng.random() < 0.25 else 1.0
    curl = Rotation.from_rotvec(flat_axis * rng.uniform(0.15, 0.45))
    chain = []
    for _ in range(rng.integers(6, 15) if is_curled else rng.integers(1, 4)):
        end = start + direction * (0.09 if is_curled else rng.uniform(0.1, 0.45))
        end_radius = max(radius * (rng.uniform(0.9, 1.03) if is_curled else rng.uniform(0.5, 1.25)), 0.02)
        limb_flatness = min(flatness, max(radius / 0.02, 1))
        chain.append(
            Limb(start, end, radius, end_radius, flat_axis, limb_flatness, blend / 8 if is_curled else blend)
        )
        bend = curl if is_curled else Rotation.from_rotvec(_draw_direction(rng) * rng.uniform(0, 1))
        start, radius, direction = end, end_radius, bend.apply(direction)
    return chain


def _compute_bounds(limb: Limb) -> Array:
    padding = max(limb.start_radius, limb.end_radius) + limb.blend + 0.05
    return np.array([np.minimum(limb.start, limb.end) - padding, np.maximum(limb.start, limb.end) + padding])


def _extract_surface(limbs: list[Limb]) -> Mesh:
    bounds = np.array([_compute_bounds(limb) for limb in limbs])
    low, extent = bounds.min((0, 1)), np.ptp(bounds, axis=(0, 1))
    voxel_size = extent.max() / GRID_RESOLUTION
    field = np.full((extent / voxel_size).astype(int) + 2, BACKGROUND_DISTANCE, np.float32)
    for limb, box in zip(limbs, ((bounds - low) / voxel_size).astype(int), strict=True):
        window = tuple(slice(first, last + 1) for first, last in box.T)
        distance = _compute_signed_distance(np.moveaxis(np.mgrid[window], 0, -1) * voxel_size + low, limb)
        sign = -1 if limb.is_subtracted else 1
        field[window] = sign * _compute_smooth_minimum(sign * field[window], distance, limb.blend)
    vertices, faces, *_ = marching_cubes(field, 0.0)
    return Mesh(vertices.astype(float), faces)


def _compute_signed_distance(points: Array, limb: Limb) -> Array:
    axis, offsets = limb.end - limb.start, points - limb.start
    fraction = np.clip(offsets @ axis / (axis @ axis), 0, 1)
    offsets -= fraction[..., None] * axis
    squared = (
        np.einsum("...i,...i", offsets, offsets) + (limb.flatness**2 - 1) * (offsets @ limb.flat_axis) ** 2
    )
    radius = limb.start_radius + fraction * (limb.end_radius - limb.start_radius)
    return np.asarray(np.sqrt(squared) - radius)


def _compute_smooth_minimum(a: Array, b: Array, width: float) -> Array:
    return np.asarray(np.minimum(a, b) - np.maximum(width - np.abs(a - b), 0) ** 2 / (4 * width))


def _evaluate_random_field(
    points: Array, wavelength: float, rng: np.random.Generator, count: int = 12
) -> Array:
    """Evaluate a smooth random vector field, with components of about 1, at (N, 3) `points`."""
    phases = points @ rng.normal(0, 3.6 / wavelength, (3, count)) + rng.uniform(0, 2 * np.pi, count)
    return np.asarray(np.sin(phases) @ rng.normal(0, count**-0.5, (count, 3)))
