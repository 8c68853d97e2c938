"""Conversion of tensors and other libraries' clouds to pointup's types and back.

Libraries are looked up in `sys.modules`, never imported: a caller that holds their objects has imported them.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError

ResultConverter = Callable[[PointCloud], Any]

OPEN3D_ATTRIBUTE_NAMES = {"color": "colors", "normal": "normals"}


def convert_to_cloud(data: Any, added_attributes: set[str]) -> tuple[PointCloud, ResultConverter] | None:
    """Return `data` as a PointCloud, and a function that converts a result to the type of `data`.

    Returns None if `data` is not a cloud object. A type that cannot store `added_attributes` is rejected.
    """
    if isinstance(data, PointCloud):
        return data, lambda result: result
    open3d, trimesh = sys.modules.get("open3d"), sys.modules.get("trimesh")
    if open3d and isinstance(data, open3d.t.geometry.PointCloud):
        return _convert_open3d_tensor(data, open3d)
    is_open3d_legacy = open3d and isinstance(data, open3d.geometry.PointCloud)
    if missing_names := added_attributes - (OPEN3D_ATTRIBUTE_NAMES.keys() if is_open3d_legacy else set()):
        raise InputError(
            f"a result of type {type(data).__name__} cannot store the attribute {min(missing_names)!r};"
            " pass pointup.PointCloud(points)"
        )
    if is_open3d_legacy:
        return _convert_open3d_legacy(data, open3d)
    if trimesh and isinstance(data, trimesh.PointCloud):
        return _convert_trimesh(data, trimesh)
    return None


def convert_to_array(data: Any) -> tuple[Array, Callable[[Array], Any]]:
    """Return `data` as a float32 or float64 array, and a function that returns a tensor if `data` is one."""
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        tensor = detach_tensor(data).cpu().to(torch.promote_types(data.dtype, torch.float32))
        return tensor.numpy(), lambda result: torch.from_numpy(result).to(data.device)
    try:
        array = np.asarray(data, np.float32 if getattr(data, "dtype", None) == np.float32 else np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"expected an (N, 3) array or a cloud from pointup.read, got {type(data).__name__}"
        ) from error
    return array, lambda result: result


def detach_tensor(tensor: Any) -> Any:
    """Detach `tensor`, unless the caller would then silently lose a gradient."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InputError(
            "the tensor requires a gradient, which this function does not propagate;"
            " pass tensor.detach(), or use the differentiable pointup.load_module"
        )
    return tensor.detach()


def match_dtype(points: Array, reference: Array) -> Array:
    """Cast (N, 3) `points` to float32 if `reference` is, and rounding costs under 1% of the spacing."""
    if reference.dtype != np.float32:
        return points
    sample = points[:: len(points) // 1024 + 1]
    sample = sample[np.isfinite(sample).all(axis=1)]
    if (
        len(sample)
        and np.abs(sample).max() * 2**-24 >= 0.01 * np.ptp(sample, axis=0).max() / len(points) ** 0.5
    ):
        return points
    return points.astype(np.float32)


def _convert_open3d_legacy(data: Any, open3d: Any) -> tuple[PointCloud, ResultConverter]:
    def convert_result(result: PointCloud) -> Any:
        output = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(result.points))
        for name in OPEN3D_ATTRIBUTE_NAMES.keys() & result.attributes.keys():
            values = open3d.utility.Vector3dVector(result.attributes[name].astype(float))
            setattr(output, OPEN3D_ATTRIBUTE_NAMES[name], values)
        return output

    arrays = {name: np.asarray(getattr(data, key)) for name, key in OPEN3D_ATTRIBUTE_NAMES.items()}
    attributes = {name: values for name, values in arrays.items() if len(values)}
    return PointCloud(np.asarray(data.points), attributes), convert_result


def _convert_open3d_tensor(data: Any, open3d: Any) -> tuple[PointCloud, ResultConverter]:
    """Open3D's readers and writers hold a scalar attribute as (N, 1), and support no bool."""
    names = {key: name for name, key in OPEN3D_ATTRIBUTE_NAMES.items()}
    arrays = {names.get(key, key): data.point[key].cpu().numpy() for key in data.point}
    positions = arrays.pop("positions", np.empty((0, 3)))

    def convert_result(result: PointCloud) -> Any:
        tensors = {"positions": open3d.core.Tensor(match_dtype(result.points, positions))}
        for name, values in result.attributes.items():
            if name in arrays:
                values = values.reshape(len(values), *arrays[name].shape[1:]).astype(arrays[name].dtype)
            elif values.ndim == 1:
                values = values[:, None].astype(np.uint8 if values.dtype == bool else values.dtype)
            tensors[OPEN3D_ATTRIBUTE_NAMES.get(name, name)] = open3d.core.Tensor(values)
        return open3d.t.geometry.PointCloud(tensors).to(data.device)

    attributes = {
        name: values[:, 0] if values.shape[1:] == (1,) else values for name, values in arrays.items()
    }
    return PointCloud(positions, attributes), convert_result


def _convert_trimesh(data: Any, trimesh: Any) -> tuple[PointCloud, ResultConverter]:
    cloud, colors = PointCloud(data.vertices), np.asarray(data.colors)
    if len(colors):
        cloud = replace(cloud, attributes={"color": colors[:, :3], "alpha": colors[:, 3]})

    def convert_result(result: PointCloud) -> Any:
        attributes = result.attributes
        rgba = np.column_stack([attributes["color"], attributes["alpha"]]) if len(colors) else None
        return trimesh.PointCloud(result.points, rgba, metadata=dict(data.metadata))

    return cloud, convert_result
