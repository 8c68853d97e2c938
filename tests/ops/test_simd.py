"""Operations on SIMD lanes equal those of NumPy."""

import math

import numpy as np
import pytest
from numba import njit

from pointup.ops.simd import (
    LANE_COUNT,
    compute_exp,
    dot,
    find_min_lane,
    gather_rows,
    get_bits_below,
    load,
    load_vector,
    scatter_rows,
    store,
)


@njit
def apply_operations(inputs, outputs):
    a, b, vector = load(inputs, 0), load(inputs, 1), load_vector(inputs, 0)
    store(outputs, 0, (2 - a / b, -a * 3 + b, math.sqrt(abs(a)), min(a, b), max(a, 0), a < b))
    store(outputs, 6, (compute_exp(15 * a), dot(vector, vector)))
    store(outputs, 8, vector * a - 1 / vector)
    return find_min_lane(a), get_bits_below(a, 0.5)


@njit
def copy_rows(table, indices, buffer, copy):
    gather_rows(table, indices, buffer)
    scatter_rows(buffer, indices, copy)


@pytest.mark.parametrize("seed", range(8))
def test_lane_operations_equal_numpy(seed):
    inputs = np.random.default_rng(seed).normal(size=(3, LANE_COUNT)).astype(np.float32)
    actual, (a, b, _) = np.empty((11, LANE_COUNT), np.float32), inputs
    min_lane, bits = apply_operations(inputs, actual)
    expected = [2 - a / b, -a * 3 + b, np.sqrt(abs(a)), np.minimum(a, b), np.maximum(a, 0), a < b]
    expected += [np.exp(15 * a), (inputs**2).sum(0), *(inputs * a - 1 / inputs)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert (min_lane, bits) == (a.argmin(), (a < 0.5) @ 2 ** np.arange(LANE_COUNT))


def test_find_min_lane_returns_a_valid_lane_for_nan():
    inputs = np.full((3, LANE_COUNT), np.nan, np.float32)
    assert apply_operations(inputs, np.empty((11, LANE_COUNT), np.float32))[0] in range(LANE_COUNT)


@pytest.mark.parametrize("width", [1, 3, 4, 7, 20])
def test_gather_and_scatter_transpose_only_the_selected_rows(width):
    rng = np.random.default_rng(0)
    table, indices = rng.random((40, width), np.float32), rng.integers(40, size=LANE_COUNT, dtype=np.int32)
    buffer, copy = np.zeros((width + 4, LANE_COUNT), np.float32), np.zeros_like(table)
    copy_rows(table, indices, buffer, copy)
    np.testing.assert_array_equal(buffer, np.pad(table[indices].T, [(0, 4), (0, 0)]))
    np.testing.assert_array_equal(copy, table * np.isin(np.arange(40), indices)[:, None])
