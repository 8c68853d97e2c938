"""PUNO and PU-Transformer support what the default model does: any count and size, with attributes."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from shapes import SPHERE, SQUARE, TORUS, compute_distances, compute_nn_distance_cv

import pointup
from pointup.ops.sampling import sample_farthest_points
from pointup.upsampling import blocks
from pointup.upsampling.patches import extract_patches, find_most_central_mask


@pytest.fixture(scope="module", params=["puno", "pu-transformer"])
def upsampler(request):
    return pointup.Upsampler(request.param, threads=1)


def test_sample_farthest_points_matches_the_naive_algorithm():
    rng = np.random.default_rng(0)
    points, initial_distances, scales = rng.random((900, 3)), rng.random(900), rng.uniform(0.5, 2, 900)
    counted_mask, expected, distances = rng.random(900) < 0.7, [], initial_distances / scales
    while len(expected) < 300:
        index = distances.argmax()
        expected += [index] * int(counted_mask[index])
        distances = np.minimum(distances, cdist(points[[index]], points)[0] / scales)
    assert sample_farthest_points(points, 300, initial_distances, scales, counted_mask).tolist() == expected


def test_extract_patches_covers_every_point_at_any_density():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5000, 3)) * rng.choice([0.001, 1], (5000, 1))
    patch_indices = extract_patches(points, np.ones(5000, bool), 256, rng)
    central_mask = find_most_central_mask(patch_indices)
    assert sorted(patch_indices[central_mask]) == list(range(5000))
    assert not central_mask[:, 128:].any()


@pytest.mark.parametrize("ratio", [2.5, 4, 16])
def test_patch_method_covers_the_surface(upsampler, ratio):
    dense = upsampler(TORUS.sample_even(600), ratio, resample=True)
    assert len(dense) == 600 * ratio
    assert TORUS.compute_distance(dense).mean() < 0.04 * TORUS.compute_spacing(600)
    assert compute_distances(
        TORUS.sample_random(5000, np.random.default_rng(1)), dense
    ).mean() < 0.48 * TORUS.compute_spacing(len(dense))


def test_patch_method_keeps_georeferenced_points_and_attributes(upsampler):
    sphere, center = SPHERE.sample_even(300), np.array([500_000.0, 4_000_000, 100])
    attributes = {"classification": (sphere[:, 2] > 0).astype(np.uint8), "intensity": sphere[:, 0]}
    dense = upsampler(pointup.PointCloud(sphere + center, attributes), count=1001, normals=True)
    local = dense.points - center
    np.testing.assert_array_equal(dense.points[:300], sphere + center)
    assert dense.attributes["synthetic"].tolist() == [False] * 300 + [True] * 701
    assert compute_distances(local[300:], sphere).mean() > 0.3 * SPHERE.compute_spacing(300)
    assert dense.attributes["classification"][local[:, 2] > 0.2].all()
    np.testing.assert_allclose(dense.attributes["intensity"], local[:, 0], atol=0.1)
    assert np.einsum("nx,nx->n", dense.attributes["normal"], local).min() > 0.95


@pytest.mark.parametrize(("input_count", "count"), [(17, 18), (17, 700), (256, 1024), (257, 1300)])
def test_patch_method_produces_the_exact_count_from_about_one_patch(upsampler, input_count, count):
    assert len(np.unique(upsampler(SPHERE.sample_even(input_count), count=count), axis=0)) == count


def test_patch_method_reaches_the_target_spacing(upsampler):
    dense = upsampler(SPHERE.sample_even(400), spacing=0.08, resample=True)
    assert SPHERE.compute_spacing(len(dense)) == pytest.approx(0.08, rel=0.1)


def test_patch_method_with_a_spacing_upsamples_only_the_sparse_region(upsampler):
    sparse = np.concatenate([SPHERE.sample_even(300), SPHERE.sample_even(300) * 0.2 + 3])
    dense = upsampler(sparse, spacing=0.05)
    assert np.count_nonzero(dense[:, 0] < 2) == pytest.approx(SPHERE.area / 0.05**2, rel=0.15)
    assert np.count_nonzero(dense[:, 0] > 2) < 400


def test_patch_method_has_no_seam_and_is_independent_of_threads(upsampler, monkeypatch):
    sparse = SQUARE.sample_even(1200) * [2, 1, 1]
    expected = upsampler(sparse, resample=True)
    monkeypatch.setattr(blocks, "MAX_BLOCK_POINTS", 600)
    actual = upsampler(sparse, resample=True)
    assert np.mean(abs(actual[:, 0] - np.median(sparse[:, 0])) < 0.1) == pytest.approx(0.1, rel=0.07)
    assert compute_nn_distance_cv(actual) < 1.15 * compute_nn_distance_cv(expected)
    np.testing.assert_array_equal(
        pointup.upsample(sparse, model=upsampler.model, resample=True, threads=2), actual
    )


def test_patch_method_generates_nothing_between_distant_clusters(upsampler):
    sparse = np.concatenate([SPHERE.sample_even(300), SPHERE.sample_even(40) + 500])
    assert compute_distances(upsampler(sparse), sparse).max() < 2
