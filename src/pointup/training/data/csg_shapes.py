"""CSG shapes: unions and differences of primitives, with sharp creases, bores and thin walls."""

import numpy as np
from manifold3d import CrossSection, Manifold
from scipy.spatial.transform import Rotation

from pointup.cloud import Array
from pointup.ops.mesh import Mesh

SEGMENT_COUNT = 64  # around a circle: its facets are then smaller than the point spacing


def generate_csg_shape(rng: np.random.Generator) -> Mesh:
    """Generate a random solid in the unit sphere."""
    solid = _generate_part(rng, size=1.0)
    tilt_probability = rng.choice([0.1, 0.7])
    for _ in range(rng.integers(0, 9)):
        part = _generate_part(rng, size=rng.uniform(0.25, 1.0))
        angles = rng.uniform(0, 360, 3) if rng.random() < tilt_probability else 90.0 * rng.integers(0, 4, 3)
        low, high = np.reshape(solid.bounding_box(), (2, 3))
        part = part.rotate(angles).translate(rng.uniform(low, high))
        combined = solid - part if rng.random() < 0.4 else solid + part
        if combined.volume() > 0.15 * solid.volume():
            solid = combined
    mesh = solid.to_mesh()
    return Mesh(
        np.array(mesh.vert_properties[:, :3], float), np.array(mesh.tri_verts)
    ).normalize_to_unit_sphere()


def _generate_part(rng: np.random.Generator, size: float) -> Manifold:
    generators = [
        _generate_box,
        _generate_box,
        _generate_rounded_box,
        _generate_cylinder,
        _generate_sphere,
        _generate_torus,
        _generate_polyhedron,
        _generate_prism,
        _generate_revolved_solid,
        _generate_rod,
    ]
    part = generators[rng.integers(len(generators))](rng)
    if rng.random() < 0.2:  # make it an open shell
        cavity = part.scale(np.full(3, rng.uniform(0.7, 0.95)))
        cup = (part - cavity).trim_by_plane((0, 0, -1), -rng.uniform(0, 0.3))
        part = part if cup.is_empty() else cup
    if rng.random() < 0.3:
        part = part.scale(rng.uniform(0.4, 1.2, 3))
    return part.scale(np.full(3, size))


def _draw_side_lengths(rng: np.random.Generator) -> Array:
    """Draw the (3,) side lengths of a block, a plate or a bar."""
    sides = rng.uniform(0.6, 2.0, 3)
    thin = rng.permutation(3)[: rng.choice(3, p=[0.5, 0.35, 0.15])]
    sides[thin] *= rng.uniform(0.05, 0.35, len(thin))
    return sides


def _generate_box(rng: np.random.Generator) -> Manifold:
    return Manifold.cube(_draw_side_lengths(rng), center=True)


def _generate_rounded_box(rng: np.random.Generator) -> Manifold:
    corner = Manifold.sphere(rng.uniform(0.03, 0.3), 24)
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * _draw_side_lengths(rng)
    return Manifold.batch_hull([corner.translate(position) for position in corners])


def _generate_cylinder(rng: np.random.Generator) -> Manifold:
    radius = rng.uniform(0.2, 1.0)
    taper = 1.0 if rng.random() < 0.7 else rng.uniform(0, 1)
    segments = SEGMENT_COUNT if rng.random() < 0.8 else int(rng.integers(3, 13))
    return Manifold.cylinder(rng.uniform(0.1, 2.0), radius, radius * taper, segments, center=True)


def _generate_rod(rng: np.random.Generator) -> Manifold:
    return Manifold.cylinder(
        rng.uniform(1.5, 3.0), rng.uniform(0.05, 0.25), -1, SEGMENT_COUNT // 2, center=True
    )


def _generate_sphere(rng: np.random.Generator) -> Manifold:
    return Manifold.sphere(rng.uniform(0.5, 1.0), 2 * SEGMENT_COUNT)


def _generate_torus(rng: np.random.Generator) -> Manifold:
    section = CrossSection.circle(rng.uniform(0.06, 0.45), int(rng.choice([4, 48, 48])))
    return section.translate((rng.uniform(0.55, 1.0), 0)).revolve(2 * SEGMENT_COUNT)


def _generate_polyhedron(rng: np.random.Generator) -> Manifold:
    return Manifold.hull_points(Rotation.random(rng.integers(6, 40), rng).apply([0, 0, 1]))


def _generate_outline(rng: np.random.Generator) -> CrossSection:
    """Generate a star-shaped outline, jagged or smooth."""
    if rng.random() < 0.5:
        count = rng.integers(4, 13)
        angles = (np.arange(count) + rng.uniform(-0.3, 0.3, count)) * 2 * np.pi / count
        radii = rng.uniform(0.4, 1.0, count)
    else:
        angles = np.linspace(0, 2 * np.pi, 2 * SEGMENT_COUNT, endpoint=False)
        waves = [np.sin(rng.integers(2, 8) * angles + rng.uniform(0, 2 * np.pi)) for _ in range(3)]
        radii = 0.7 + rng.uniform(0, 0.15, 3) @ np.array(waves)
    return CrossSection([np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None]])


def _generate_prism(rng: np.random.Generator) -> Manifold:
    height, taper = rng.uniform(0.08, 1.6), rng.choice([1.0, 1.0, rng.uniform(0, 1)])
    twist = rng.choice([0.0, 0.0, 0.0, rng.uniform(0, 90) * height])
    prism = _generate_outline(rng).extrude(height, 32 if twist else 0, twist, (taper, taper))
    return prism.translate((0, 0, -height / 2))


def _generate_revolved_solid(rng: np.random.Generator) -> Manifold:
    """Revolve an outline around an axis."""
    profile = _generate_outline(rng).scale(rng.uniform(0.3, 1.0, 2)).translate((rng.uniform(0, 0.7), 0))
    return profile.revolve(SEGMENT_COUNT)
