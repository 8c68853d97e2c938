"""Arithmetic on arrays of 3D vectors."""

import numpy as np

from pointup.cloud import Array
from pointup.ops.dispatch import dispatch_on_type, get_namespace
from pointup.ops.jit import kernel

GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence
EPSILON = 1e-100  # added to divisors; negligible in any unit


@dispatch_on_type
def dot(a: Array, b: Array) -> Array:
    """Compute the (...) dot products of (..., 3) vectors `a` and `b`."""
    return np.einsum("...i,...i->...", a, b)


def compute_lengths(vectors: Array) -> Array:
    """Compute the (...) lengths of (..., 3) `vectors`, several times faster than `np.linalg.norm`."""
    return get_namespace(vectors).sqrt(dot(vectors, vectors))


def normalize_vectors(vectors: Array) -> Array:
    """Scale (..., 3) `vectors` to unit length. Zero vectors stay zero."""
    lengths = compute_lengths(vectors)[..., None]
    return vectors / (lengths + max(EPSILON, float(np.finfo(lengths.dtype).tiny)))


@dispatch_on_type
@kernel
def transform_points(points: Array, scale: float, shift: Array) -> Array:
    """Return `points * scale + shift` for (N, 3) `points`. NumPy is slow at broadcasting so short an axis."""
    result = np.empty(points.shape)
    for i in range(len(points)):
        for axis in range(3):
            result[i, axis] = points[i, axis] * scale + shift[axis]
    return result
