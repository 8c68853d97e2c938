"""Simulated scans: ray casting gives boundaries, occlusion and a density that falls with range."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from pointup.cloud import Array
from pointup.ops.mesh import Mesh, concatenate_meshes
from pointup.ops.mesh_bvh import cast_rays
from pointup.ops.vectors import normalize_vectors

RESOLUTION = 320  # rays along each side of a scan
MIN_HIT_FRACTION = 0.3  # of the rays
MIN_INCIDENCE_COSINE = 0.1  # more oblique rays do not return

type ShapeGenerator = Callable[[np.random.Generator], Mesh]


class Scene(NamedTuple):
    mesh: Mesh
    crowns: Array  # (C, 4) center and radius of each ball of foliage
    sensor: Array  # (3,), looking at the origin
    field_of_view: float  # radians


def simulate_scan(rng: np.random.Generator, shape_generators: Sequence[ShapeGenerator]) -> Array:
    """Return (RESOLUTION, RESOLUTION, 7): each hit's position from the sensor, normal and area, or NaN.

    A hit on foliage has a normal of zero, since it lies on no surface that the scan could resolve.
    """
    while True:
        scan = cast_scene(generate_scene(rng, shape_generators), rng)
        if np.isfinite(scan[..., 0]).mean() > MIN_HIT_FRACTION:
            return scan


def generate_scene(rng: np.random.Generator, shape_generators: Sequence[ShapeGenerator]) -> Scene:
    """Generate an object, a room or a landscape, with shapes from any of `shape_generators`."""

    def generate_shape(rng: np.random.Generator) -> Mesh:
        return shape_generators[int(rng.integers(len(shape_generators)))](rng)

    generators = [_generate_object_scene, *[_generate_room, _generate_landscape] * 2]
    return generators[rng.integers(len(generators))](rng, generate_shape)


def _generate_object_scene(rng: np.random.Generator, generate_shape: ShapeGenerator) -> Scene:
    return Scene(
        generate_shape(rng), np.empty((0, 4)), _draw_viewpoint(rng, 4.0, -90, 90), rng.uniform(0.2, 0.4)
    )


def _generate_room(rng: np.random.Generator, generate_shape: ShapeGenerator) -> Scene:
    walls = _generate_block(
        np.array([0, 0, 0]), np.array([*rng.uniform(4.5, 9, 2), 6.0]), rng.uniform(0, 360)
    )
    objects = [
        _put_on_ground(generate_shape(rng), rng.uniform(0.2, 0.9), 1.6, rng)
        for _ in range(rng.integers(1, 5))
    ]
    boxes = _generate_buildings(rng, max_count=5) + _generate_rods(rng)
    sensor = _draw_viewpoint(rng, rng.uniform(1.5, 3.0), 10, 60)
    return Scene(
        concatenate_meshes([walls, *objects, *boxes]), np.empty((0, 4)), sensor, rng.uniform(0.4, 1.2)
    )


def _generate_landscape(rng: np.random.Generator, generate_shape: ShapeGenerator) -> Scene:
    objects = [
        _put_on_ground(generate_shape(rng), rng.uniform(0.1, 0.4), 2.0, rng)
        for _ in range(rng.integers(0, 3))
    ]
    mesh = concatenate_meshes(
        [_generate_terrain(rng), *objects, *_generate_buildings(rng, max_count=7), *_generate_rods(rng)]
    )
    crowns = rng.uniform([-2, -2, 0.1, 0.15], [2, 2, 0.9, 0.55], (rng.integers(0, 12), 4))
    if rng.random() < 0.7:  # from the air
        return Scene(mesh, crowns, _draw_viewpoint(rng, 30.0, 65, 90), rng.uniform(0.07, 0.15))
    return Scene(mesh, crowns, _draw_viewpoint(rng, 4.0, 15, 45), rng.uniform(0.4, 0.9))


def _draw_viewpoint(
    rng: np.random.Generator, distance: float, min_elevation: float, max_elevation: float
) -> Array:
    rotation = Rotation.from_euler(
        "yz", [-rng.uniform(min_elevation, max_elevation), rng.uniform(0, 360)], degrees=True
    )
    return np.asarray(rotation.apply([distance, 0, 0]))


def _put_on_ground(shape: Mesh, size: float, max_offset: float, rng: np.random.Generator) -> Mesh:
    vertices = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).apply(shape.vertices) * size
    return Mesh(
        vertices + np.append(rng.uniform(-max_offset, max_offset, 2), -vertices[:, 2].min()), shape.faces
    )


def _generate_block(base: Array, sides: Array, degrees: float, ridge: float = 0.0) -> Mesh:
    """Generate a box that stands on `base`, under a roof that rises by `ridge` times its height."""
    gable = [[-0.5, 0], [0.5, 0], [0.5, 1], [0, 1 + ridge], [-0.5, 1]]
    vertices = np.array([[x, y, z] for y in (-0.5, 0.5) for x, z in gable]) * sides
    end_faces = [[end, end + i, end + i + 1] for end in (0, 5) for i in (1, 2, 3)]
    side_faces = [
        face for i in range(5) for face in ([i, (i + 1) % 5, i + 5], [(i + 1) % 5, (i + 1) % 5 + 5, i + 5])
    ]
    return Mesh(
        Rotation.from_euler("z", degrees, degrees=True).apply(vertices) + base,
        np.array(end_faces + side_faces),
    )


def _generate_buildings(rng: np.random.Generator, max_count: int) -> list[Mesh]:
    return [
        _generate_block(
            np.append(rng.uniform(-2, 2, 2), -0.2),
            rng.uniform([0.05, 0.3, 0.3], [1.4, 1.8, 1.2]),
            rng.uniform(0, 360),
            ridge=float(rng.choice([0.0, rng.uniform(0, 0.6)])),
        )
        for _ in range(rng.integers(0, max_count + 1))
    ]


def _generate_rods(rng: np.random.Generator) -> list[Mesh]:
    """Generate poles and rails, from under one pixel to a few pixels thick."""
    rods = []
    for _ in range(rng.choice([0, 0, 3, 8])):
        width, is_pole = np.exp(rng.uniform(np.log(0.008), np.log(0.06))), rng.random() < 0.5
        base = np.append(rng.uniform(-1.8, 1.8, 2), 0 if is_pole else rng.uniform(0.2, 1.3))
        sides = [width, width, rng.uniform(0.5, 1.6)] if is_pole else [width, rng.uniform(1, 6), width]
        rods.append(_generate_block(base, np.array(sides), rng.uniform(0, 360)))
    return rods


def _generate_terrain(rng: np.random.Generator, grid_size: int = 128) -> Mesh:
    hills = [
        gaussian_filter(rng.normal(size=(grid_size, grid_size)), width) * width**2 for width in (1.5, 4, 12)
    ]
    height = np.tensordot(rng.uniform(0, 0.04, 3) * (rng.random(3) < 0.7), hills, 1)
    x, y = np.meshgrid(*[np.linspace(-4, 4, grid_size)] * 2)
    corner = np.arange(grid_size * grid_size).reshape(grid_size, grid_size)[:-1, :-1].reshape(-1, 1)
    faces = np.concatenate(
        [corner + np.array(steps) for steps in ([0, 1, grid_size], [1, grid_size + 1, grid_size])]
    )
    return Mesh(np.column_stack([x.ravel(), y.ravel(), height.ravel()]), faces)


def _generate_rays(scene: Scene, rng: np.random.Generator) -> Array:
    """Return (RESOLUTION, RESOLUTION, 3) unit directions of a pinhole camera or a spinning scanner."""
    horizontal, vertical = np.meshgrid(*[np.linspace(-0.5, 0.5, RESOLUTION) * scene.field_of_view] * 2)
    forward = -scene.sensor / np.linalg.norm(scene.sensor)
    if rng.random() < 0.5:
        rays = np.stack([np.ones_like(vertical), horizontal, vertical], axis=-1)
    else:
        rays = np.stack(
            [np.cos(vertical) * np.cos(horizontal), np.cos(vertical) * np.sin(horizontal), np.sin(vertical)],
            axis=-1,
        )
    rotation = Rotation.from_euler("yz", [-np.arcsin(forward[2]), np.arctan2(forward[1], forward[0])])
    return np.asarray(rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ rotation.as_matrix().T)


def cast_scene(scene: Scene, rng: np.random.Generator) -> Array:
    rays = _generate_rays(scene, rng).reshape(-1, 3)
    ranges, faces = cast_rays(scene.sensor, rays, scene.mesh)
    normals = scene.mesh.compute_face_geometry()[0][faces]
    cosines = np.abs(np.einsum("nx,nx->n", normals, rays))

    foliage_ranges = _cast_foliage(scene, rays, rng)
    foliage_mask = foliage_ranges < ranges
    ranges[foliage_mask], normals[foliage_mask], cosines[foliage_mask] = foliage_ranges[foliage_mask], 0, 0.5

    absorption = gaussian_filter(rng.normal(size=(RESOLUTION, RESOLUTION)), rng.uniform(8, 20)).ravel()
    miss_mask = (
        ~np.isfinite(ranges)
        | (cosines < MIN_INCIDENCE_COSINE)
        | (absorption > rng.uniform(1.3, 4) * absorption.std())
    )
    ranges[miss_mask] = np.nan
    areas = (ranges * scene.field_of_view / RESOLUTION) ** 2 / np.maximum(cosines, MIN_INCIDENCE_COSINE)
    return np.column_stack([rays * ranges[:, None], normals, areas]).reshape(RESOLUTION, RESOLUTION, 7)


def _cast_foliage(scene: Scene, rays: Array, rng: np.random.Generator) -> Array:
    """Return the (N,) range at which a leaf stops each ray, or infinity. Free paths are exponential."""
    ranges = np.full(len(rays), np.inf)
    for *center, radius in scene.crowns:
        offset = center - scene.sensor
        indices = np.flatnonzero(offset @ offset - (rays @ offset) ** 2 < 1.7 * radius**2)
        clumps, mean_free_path = _generate_crown(rng)
        directions, nearest = rays[indices], ranges[indices]
        for clump in radius * clumps:
            position = offset + clump[:3]
            closest = directions @ position
            half_chord = np.sqrt(np.maximum(clump[3] ** 2 - position @ position + closest**2, 0))
            depth = rng.exponential(radius * mean_free_path, len(indices))
            hit_mask = (depth < 2 * half_chord) & (closest > half_chord)
            nearest = np.minimum(nearest, np.where(hit_mask, closest - half_chord + depth, np.inf))
        ranges[indices] = nearest
    return ranges


def _generate_crown(rng: np.random.Generator) -> tuple[Array, float]:
    """Return the (C, 4) centers and radii of the clumps of a unit crown, and their mean free path."""
    if rng.random() < 0.3:
        return np.array([[0.0, 0, 0, 1]]), rng.uniform(0.25, 1.5)
    count = rng.integers(15, 60)
    centers = normalize_vectors(rng.normal(size=(count, 3))) * rng.uniform(0.3, 0.95, (count, 1))
    if rng.random() < 0.4:  # a conifer
        centers[:, :2] *= (1 - centers[:, 2:]) / 2
    return np.column_stack([centers, rng.uniform(0.12, 0.35, count)]), rng.uniform(0.12, 0.6)
