"""Generated points lie uniformly on the sampled surface, in any position and any units."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from shapes import (
    CUBE,
    SPHERE,
    SQUARE,
    TORUS,
    compute_distances,
    compute_nn_distance_cv,
    compute_nn_distances,
)

import pointup


@pytest.mark.parametrize(
    ("shape", "max_mean_error", "max_error"),
    [(SPHERE, 0.003, 0.02), (TORUS, 0.005, 0.04), (CUBE, 0.005, 0.3)],
)
@pytest.mark.parametrize("resample", [False, True])
def test_upsample_output_lies_uniformly_on_the_surface(shape, max_mean_error, max_error, resample):
    dense = pointup.upsample(shape.sample_even(2000), resample=resample)
    errors = shape.compute_distance(dense) / shape.compute_spacing(2000)
    assert errors.mean() < max_mean_error
    assert errors.max() < max_error
    assert compute_nn_distance_cv(dense) < (0.1 if resample else 0.115)
    assert compute_distances(
        shape.sample_random(20_000, np.random.default_rng(1)), dense
    ).max() < 1.25 * shape.compute_spacing(8000)


def test_resample_makes_random_input_uniform():
    sparse = TORUS.sample_random(2000, np.random.default_rng(0))
    dense = pointup.upsample(sparse, resample=True)
    assert compute_nn_distance_cv(sparse) > 0.45
    assert compute_nn_distance_cv(dense) < 0.14
    assert TORUS.compute_distance(dense).mean() < 0.01 * TORUS.compute_spacing(2000)


def test_resample_reduces_noise():
    noisy = SPHERE.sample_even(2000) + np.random.default_rng(0).normal(0, 0.015, (2000, 3))
    assert (
        SPHERE.compute_distance(pointup.upsample(noisy, resample=True)).mean()
        < 0.4 * SPHERE.compute_distance(noisy).mean()
    )


def test_subdivision_leaves_no_patch_pattern_at_64x():
    sparse = SPHERE.sample_even(500)
    dense = pointup.upsample(sparse, 64, resample=True)
    assert compute_nn_distance_cv(dense) < 0.11
    # A patch's center is at an input point and its border is far from any: their densities must match.
    density = KDTree(dense).query(dense, [30])[0][:, 0] ** -2
    center, *_, border = np.array_split(density[np.argsort(compute_distances(dense, sparse))], 5)
    assert center.mean() == pytest.approx(border.mean(), rel=0.03)
    assert density.std() < 0.08 * density.mean()


def test_subdivision_leaves_no_holes_in_random_input_at_64x():
    rng = np.random.default_rng(0)
    dense = pointup.upsample(TORUS.sample_random(1500, rng), 64)
    assert compute_distances(TORUS.sample_random(50_000, rng), dense).max() < 1.3 * np.median(
        compute_nn_distances(dense)
    )


@pytest.mark.parametrize(("factor", "shift"), [(1, [256_000, 3_935_300, 0]), (1000, 0), (1e-9, 0), (1e12, 0)])
def test_upsample_is_equivariant_to_translation_and_scale(factor, shift):
    sparse = TORUS.sample_even(200)
    actual = pointup.upsample(sparse * factor + shift)
    np.testing.assert_allclose((actual - shift) / factor, pointup.upsample(sparse), atol=1e-4)


def test_upsample_surface_is_equivariant_to_rotation():
    sparse, rotation = TORUS.sample_even(400), Rotation.from_rotvec([0.4, -1.1, 0.7])
    expected = pointup.upsample(pointup.PointCloud(sparse), 64, normals=True, resample=True)
    actual = rotation.inv().apply(pointup.upsample(rotation.apply(sparse), resample=True))
    nearest = KDTree(expected.points).query(actual)[1]
    heights = np.einsum("nx,nx->n", actual - expected.points[nearest], expected.attributes["normal"][nearest])
    assert np.abs(heights).mean() < 0.003 * TORUS.compute_spacing(400)


@pytest.mark.parametrize("resample", [False, True])
def test_upsample_shrinks_gaps_in_a_plane_and_respects_its_boundary(resample):
    sparse = SQUARE.sample_random(500, np.random.default_rng(0))
    query_points = SQUARE.sample_random(20_000, np.random.default_rng(1)) * 0.9 + [0.05, 0.05, 0]
    clouds = [pointup.upsample(sparse, ratio, resample=resample) for ratio in (4, 32)]
    input_gap, gap_4x, gap_32x = (compute_distances(query_points, cloud).max() for cloud in (sparse, *clouds))
    assert gap_32x < 0.7 * gap_4x < 0.7 * 0.6 * input_gap
    for cloud in clouds:
        assert ((cloud[:, :2] >= 0) & (cloud[:, :2] <= 1)).all()
        assert np.abs(cloud[:, 2]).max() < 1e-6
        assert compute_nn_distances(cloud).min() > 0


def test_upsample_preserves_a_hole():
    sheet = SQUARE.sample_even(2000)
    dense = pointup.upsample(sheet[np.hypot(*(sheet[:, :2] - 0.5).T) > 0.1], 8)
    assert np.hypot(*(dense[:, :2] - 0.5).T).min() > 0.1 - 0.6 * SQUARE.compute_spacing(2000)


def test_upsample_generates_nothing_between_two_sheets():
    separation = 3 * SQUARE.compute_spacing(1000)
    for sample_square in (
        lambda seed: SQUARE.sample_even(1000, seed),
        lambda seed: SQUARE.sample_random(1000, np.random.default_rng(seed)),
    ):
        heights = pointup.upsample(
            np.concatenate([sample_square(0), sample_square(1) + np.array([0, 0, separation])])
        )[:, 2]
        assert np.minimum(abs(heights), abs(heights - separation)).max() < 0.1 * separation


def test_upsample_preserves_a_depth_discontinuity():
    u, v = np.mgrid[-0.3:0.3:50j, -0.3:0.3:50j].reshape(2, -1)
    depth = np.where(np.hypot(u, v) < 0.15, 2.0, 2.2)  # a disk in front of a wall, 8 spacings apart
    dense = pointup.upsample(np.column_stack([u, v, np.ones_like(u)]) * depth[:, None])
    assert np.minimum(abs(dense[:, 2] - 2), abs(dense[:, 2] - 2.2)).max() < 0.005


def test_upsample_stays_on_a_line_with_duplicates_and_an_outlier():
    line = np.linspace(0, 1, 100)[:, None] * [1, 2, 3]
    sparse = np.concatenate([line, np.repeat(line[40:41], 50, axis=0), [[50, -20, 9]]])
    dense = pointup.upsample(sparse)
    assert len(dense) == 4 * len(sparse)
    assert compute_distances(dense[len(sparse) :], line).max() < compute_nn_distances(line).mean()


def test_outliers_and_no_return_zeros_are_kept_and_generate_nothing():
    rng, center = np.random.default_rng(0), np.array([3, 0, 0])
    outliers = SPHERE.sample_random(20, rng) * rng.uniform(1.5, 4, (20, 1)) + center
    sparse = np.concatenate([SPHERE.sample_even(2000) + center, outliers, np.zeros((300, 3))])
    dense = pointup.upsample(sparse)
    np.testing.assert_array_equal(dense[: len(sparse)], sparse)
    assert SPHERE.compute_distance(dense[len(sparse) :] - center).max() < 0.005


@pytest.mark.parametrize("ratio", [4, 40])
def test_outliers_near_the_surface_generate_nothing_off_it(ratio):
    outliers = SPHERE.sample_even(15) * (1 + 2.5 * SPHERE.compute_spacing(2000))
    generated = pointup.upsample(np.concatenate([SPHERE.sample_even(2000), outliers]), ratio)[2015:]
    assert SPHERE.compute_distance(generated).max() < 0.1 * SPHERE.compute_spacing(2000)


def test_uniform_outliers_generate_almost_nothing():
    outliers = np.random.default_rng(0).uniform(-3, 3, (400, 3))
    generated = pointup.upsample(np.concatenate([SPHERE.sample_even(4000), outliers]))[4400:]
    assert np.mean(SPHERE.compute_distance(generated) > 0.05) < 0.005


def test_near_duplicates_and_no_data_values_do_not_distort_the_surface():
    sphere = SPHERE.sample_even(2000)
    sparse = np.concatenate(
        [sphere, sphere[:40] * 1e-11 + [0, 0, 1], sphere[:40] * 1e-38, [[3.4e38] * 3, [-1e308, 0, 0]]]
    )
    errors = SPHERE.compute_distance(pointup.upsample(sparse)[len(sparse) :]) / SPHERE.compute_spacing(2000)
    assert errors.mean() < 0.01
    assert errors.max() < 1


def test_resample_to_a_larger_spacing_stays_on_the_surface():
    coarse = pointup.upsample(CUBE.sample_even(5000), spacing=0.3, resample=True)
    assert len(coarse) == pytest.approx(CUBE.area / 0.3**2, rel=0.05)
    assert CUBE.compute_distance(coarse).max() < 0.5 * CUBE.compute_spacing(5000)


def test_foliage_stays_volumetric():
    def compute_thickness(points):
        neighborhoods = points[KDTree(points).query(points, 24)[1]]
        extents = np.linalg.svd(neighborhoods - neighborhoods.mean(1, keepdims=True), compute_uv=False)
        return np.median(extents[:, 2] / extents[:, 0])

    crown = np.random.default_rng(0).normal(size=(3000, 3))
    assert compute_thickness(pointup.upsample(crown)) > 0.85 * compute_thickness(crown)


def test_density_follows_the_input_unless_a_spacing_is_given():
    sparse = np.concatenate([SPHERE.sample_even(2000), SPHERE.sample_even(500) + np.array([5, 0, 0])])
    by_ratio = pointup.upsample(sparse, resample=True)
    assert np.count_nonzero(by_ratio[:, 0] < 2) == pytest.approx(8000, rel=0.02)
    for resample in (False, True):
        by_spacing = pointup.upsample(sparse, spacing=0.02, resample=resample)
        for sphere_mask in (by_spacing[:, 0] < 2, by_spacing[:, 0] > 2):
            assert compute_nn_distances(by_spacing[sphere_mask]).mean() == pytest.approx(0.02, rel=0.1)
