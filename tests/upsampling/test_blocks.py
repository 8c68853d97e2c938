"""A cloud that is partitioned into blocks has no seams, and its working memory is that of one block."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial import KDTree
from shapes import SPHERE, TORUS, compute_nn_distance_cv, compute_nn_distances

import pointup
from pointup.upsampling import blocks
from pointup.upsampling.surface import density


@pytest.mark.parametrize(
    ("is_even", "ratio", "resample"), [(True, 4, False), (True, 16, True), (False, 4, True)]
)
def test_blocks_meet_without_a_seam(monkeypatch, is_even, ratio, resample):
    sparse = SPHERE.sample_even(8000) if is_even else SPHERE.sample_random(8000, np.random.default_rng(0))
    monkeypatch.setattr(density, "MIN_DENSITY_EXPONENT", 1)  # as in a cloud of several blocks
    expected = pointup.upsample(sparse, ratio, resample=resample)
    monkeypatch.setattr(blocks, "MAX_BLOCK_POINTS", 4000)
    actual = pointup.upsample(sparse, ratio, resample=resample)
    assert actual.shape == expected.shape
    assert not np.array_equal(actual, expected)

    first_block, _ = blocks.partition_blocks(sparse, np.zeros(len(sparse)), np.arange(len(sparse)))

    def compute_seam_nn_distances(dense):
        first_block_mask = np.isin(KDTree(sparse).query(dense, 3)[1], first_block)
        return compute_nn_distances(dense)[first_block_mask.any(axis=1) & ~first_block_mask.all(axis=1)]

    seam_distances = compute_seam_nn_distances(actual)
    assert seam_distances.mean() == pytest.approx(compute_seam_nn_distances(expected).mean(), rel=0.02)
    assert seam_distances.std() < 1.25 * compute_nn_distances(expected).std()
    assert compute_nn_distance_cv(actual) < 1.05 * compute_nn_distance_cv(expected)
    assert SPHERE.compute_distance(actual).max() < 1.5 * SPHERE.compute_distance(expected).max()


@pytest.mark.parametrize("ratio", [1.001, 1.3, 11.7])
@pytest.mark.parametrize("resample", [False, True])
def test_blocks_produce_the_exact_count_independently_of_threads(monkeypatch, ratio, resample):
    monkeypatch.setattr(blocks, "MAX_BLOCK_POINTS", 300)
    sparse = TORUS.sample_random(1111, np.random.default_rng(0))
    expected, actual = (pointup.upsample(sparse, ratio, resample=resample, threads=n) for n in (1, 3))
    assert len(expected) == round(ratio * 1111)
    np.testing.assert_array_equal(actual, expected)


def test_blocks_bound_the_working_memory_of_300_000_points():
    def measure_peak_and_output_bytes(count):
        sparse = TORUS.sample_random(count, np.random.default_rng(0))
        tracemalloc.start()
        dense = pointup.upsample(sparse, threads=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(dense) == 4 * count
        assert TORUS.compute_distance(dense).max() < 0.1 * TORUS.compute_spacing(count)
        return np.array([peak_bytes, dense.nbytes])

    # Both counts are partitioned into blocks of 18,750 points.
    peak_growth, output_growth = measure_peak_and_output_bytes(300_000) - measure_peak_and_output_bytes(
        37_500
    )
    assert peak_growth < 4 * output_growth
