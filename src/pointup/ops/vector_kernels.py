"""3D vector arithmetic inside compiled kernels. Unlike a small array, a tuple needs no allocation."""

import math

from pointup.cloud import Array
from pointup.ops.jit import kernel

Vector = tuple[float, float, float]


@kernel
def get_row(vectors: Array, i: int) -> Vector:
    return vectors[i, 0], vectors[i, 1], vectors[i, 2]


@kernel
def set_row(vectors: Array, i: int, a: Vector) -> None:
    vectors[i, 0], vectors[i, 1], vectors[i, 2] = a


@kernel
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@kernel
def subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@kernel
def scale(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@kernel
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def compute_length(a: Vector) -> float:
    return math.sqrt(dot(a, a))
