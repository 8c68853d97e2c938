"""Count allocation and repulsion."""

import numpy as np
import pytest
import torch
from shapes import SPHERE

from pointup.ops import torch_samples
from pointup.ops.kdtree import build_flat_kdtree
from pointup.ops.repulsion import apply_repulsion
from pointup.ops.sampling import allocate_counts

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


@pytest.mark.parametrize("seed", range(5))
def test_allocate_counts_sums_to_the_total_with_errors_of_at_most_one(seed):
    rng = np.random.default_rng(seed)
    weights, total = rng.exponential(size=200) * (rng.random(200) < 0.8), int(rng.integers(10_000))
    actual = allocate_counts(weights, total)
    assert actual.sum() == total
    assert np.abs(actual - weights * total / weights.sum()).max() <= 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)])
@pytest.mark.parametrize(("family_size", "radius_factor"), [(1, 1), (4, 1), (1, 0.7)])
def test_repulsion_kernel_matches_the_torch_implementation(device, family_size, radius_factor):
    rng = np.random.default_rng(0)
    normals = SPHERE.sample_random(3000, rng)
    tree = build_flat_kdtree(normals + 1e4, sort_leaves=True)
    target_spacing = rng.uniform(0.04, 0.05, 3000).astype(np.float32)
    max_displacement = 0.3 * target_spacing * (rng.random(3000) < 0.8)
    arguments = tree.points, normals[tree.order].astype(np.float32), target_spacing, max_displacement
    actual = apply_repulsion(*arguments, 3, family_size, radius_factor)
    expected = torch_samples.apply_repulsion(
        *(torch.tensor(values, device=device) for values in arguments), 3, family_size, radius_factor
    ).cpu()
    assert np.abs(actual - tree.points).mean() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)


def test_repulsion_of_families_equals_that_of_single_points():
    rng = np.random.default_rng(0)
    centers = np.mgrid[:20, :20, :1].reshape(3, -1).T * 2.0  # diagonal families interact too
    points = centers.repeat(4, axis=0) + rng.uniform(-0.9, 0.9, (1600, 3)) * [1, 1, 0]
    normals, spacing = np.tile(np.float32([0, 0, 1]), (1600, 1)), np.ones(1600, np.float32)
    actual, expected = (apply_repulsion(points, normals, spacing, 0.1 * spacing, 3, size) for size in (4, 1))
    assert np.median(np.linalg.norm(expected - points, axis=1)) > 0.05
    np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=0)
