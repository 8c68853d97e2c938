"""The kernels that sample patches and subdivide samples match their definitions."""

import numpy as np

from pointup.ops.samples import sample_patches, subdivide_samples
from pointup.ops.sampling import compute_disk_monomials, compute_group_ranks
from pointup.ops.vectors import compute_lengths, dot, normalize_vectors


def make_patch_arguments():
    rng = np.random.default_rng(0)
    points, patches = rng.random((50, 3)), rng.normal(size=(50, 6, 3)).astype(np.float32)
    spacing = rng.uniform(0.5, 1, 50).astype(np.float32)
    return points, patches, rng.integers(9, size=40), spacing, rng.random(50), rng.random(40) < 0.5


def test_sample_patches_evaluates_each_patch_on_its_spiral():
    points, patches, counts, spacing, phases, fixed_mask = arguments = make_patch_arguments()
    actual, counts = sample_patches(*arguments), counts + fixed_mask
    parents, ranks = np.repeat(np.arange(40), counts), compute_group_ranks(counts)
    np.testing.assert_array_equal(actual.parent_indices, parents)
    np.testing.assert_array_equal(actual.movable_mask, ranks >= fixed_mask[parents])
    np.testing.assert_array_equal(actual.spacing, spacing[parents])
    monomials = compute_disk_monomials(ranks, counts[parents], phases[parents]) * actual.movable_mask[:, None]
    expected = points[parents] + np.einsum("mc,mcx->mx", monomials, patches[parents])
    np.testing.assert_allclose(actual.points, expected, atol=1e-5)
    expected = normalize_vectors(np.cross(patches[:, 1], patches[:, 2]))[parents]
    np.testing.assert_allclose(actual.normals, expected, atol=1e-5)


def test_subdivide_samples_places_a_square_or_a_centered_triangle_in_the_tangent_plane():
    samples = sample_patches(*make_patch_arguments())
    actual = subdivide_samples(np.tile(np.eye(3, dtype=np.float32), (50, 1, 1)), samples)
    offsets = actual.points.reshape(-1, 4, 3) - samples.points[:, None]
    radii = np.where(samples.movable_mask[:, None], 0.5**0.5, [0, 1, 1, 1])
    np.testing.assert_allclose(compute_lengths(offsets), radii * samples.spacing[:, None] / 2, atol=1e-6)
    np.testing.assert_allclose(offsets.sum(1), 0, atol=1e-6)
    np.testing.assert_allclose(dot(offsets, samples.normals[:, None]), 0, atol=1e-6)
    np.testing.assert_array_equal(actual.movable_mask, radii.ravel() > 0)
    np.testing.assert_array_equal(actual.spacing, samples.spacing.repeat(4) / 2)
