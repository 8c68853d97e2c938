"""Code that runs on NumPy arrays and on tensors alike, so that a block stays on its backend's device.

Such code uses the operators and methods that both types have, and the functions of `get_namespace`. A
compiled kernel has `dispatch_on_type`, and `ops/torch_*.py` register its equivalent in tensor code.
"""

import sys
from collections.abc import Callable
from functools import singledispatch
from typing import Any, cast

import numpy as np

from pointup.cloud import Array


def dispatch_on_type[Function: Callable[..., object]](function: Function) -> Function:
    """Call the tensor code of `function` instead whenever its first argument is a tensor."""
    return cast(Function, singledispatch(function))


def register_for_tensors[Function](function: Any) -> Callable[[Function], Function]:
    """Return a decorator for the tensor code of `function`, which has the same arguments and results."""
    return function.register(sys.modules["torch"].Tensor)


def is_tensor(values: object) -> bool:
    """Return whether `values` is a PyTorch tensor, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def get_namespace(values: Array) -> Any:
    """Return the module `numpy` or `torch`, whichever `values` belongs to."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def take_rows(values: Array, indices: Array) -> Array:
    """Return `values[indices]`. NumPy's `take` is several times faster than its indexing."""
    return values.take(indices, axis=0) if isinstance(values, np.ndarray) else values[indices]


def find_indices(mask: Array) -> Array:
    """Return the indices where the (N,) `mask` is true."""
    return get_namespace(mask).where(mask)[0]


def create_range(count: int, like: Array) -> Array:
    """Return the indices from 0 to `count`, on the device of `like`."""
    xp = get_namespace(like)
    return xp.arange(count, dtype=np.int32 if xp is np else xp.int64, device=like.device)


def convert_dtype(values: Array, dtype: str) -> Array:
    xp = get_namespace(values)
    return xp.asarray(values, dtype=getattr(xp, dtype))


def compute_quantile(values: Array, fraction: float) -> float:
    """Return the element of the (N,) `values` at rank `fraction * N`."""
    rank = int(fraction * len(values))
    ordered = np.partition(values, rank) if isinstance(values, np.ndarray) else values.sort()[0]
    return float(ordered[rank])
