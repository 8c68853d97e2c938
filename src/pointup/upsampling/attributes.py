"""Attributes of the generated points, interpolated from the nearest input points."""

from dataclasses import replace

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.io.fields import find_valid_mask, is_continuous, is_measurement_only
from pointup.ops.jit import kernel
from pointup.ops.normals import orient_normals_toward
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.method import GeneratedPoints


class AttributeInterpolator:
    """Derives the attributes of generated points from the input's, which must include `synthetic`.

    Color and intensity are interpolated. Any other attribute may be a label, a ring or a time, even if it is
    stored as a float, and is copied from the nearest input point.
    """

    def __init__(self, attributes: dict[str, Array]) -> None:
        self._attributes = attributes
        self._continuous_tables = {  # (N, C) float64 values, and the (N,) mask of the valid ones
            name: (
                values.reshape(len(values), -1).astype(float, order="C"),
                find_valid_mask(attributes, name),
            )
            for name, values in attributes.items()
            if is_continuous(name, values)
        }

    @property
    def uses_weights(self) -> bool:
        return bool(self._continuous_tables) or "normal" in self._attributes

    def build_cloud(self, generated: GeneratedPoints, axis_scale: Array) -> PointCloud:
        """Return the `generated` points with their attributes, and with the (3,) `axis_scale` undone."""
        points = generated.points if (axis_scale == 1).all() else generated.points / axis_scale
        return PointCloud(points, self.interpolate_attributes(generated))

    def interpolate_attributes(self, generated: GeneratedPoints) -> dict[str, Array]:
        nearest_indices = generated.knn_indices[:, 0].astype(np.intp)
        result = {name: values.take(nearest_indices, axis=0) for name, values in self._attributes.items()}
        for name, table in self._continuous_tables.items():
            values = result[name]
            changes = _interpolate_changes(*table, generated.knn_indices, generated.knn_weights).reshape(
                values.shape
            )
            result[name] = (values + (changes if values.dtype.kind == "f" else np.rint(changes))).astype(
                values.dtype
            )
        for name in filter(is_measurement_only, result):
            result[name][:] = 0
        normals = self._attributes.get("normal")
        if normals is not None and normals.shape[1:] == (3,) and normals.dtype.kind == "f":
            result["normal"] = orient_generated_normals(generated, normals).astype(normals.dtype)
        result["synthetic"][:] = True
        if generated.uncertainty is not None:
            result["uncertainty"][:] = generated.uncertainty
        return result


def build_generated_cloud(
    generated: GeneratedPoints, attributes: dict[str, Array], axis_scale: Array
) -> PointCloud:
    """Finish the `generated` points of a method that has only one block."""
    return AttributeInterpolator(attributes).build_cloud(generated, axis_scale)


def add_output_attributes(cloud: PointCloud, config: UpsampleConfig) -> PointCloud:
    """Return `cloud` with `synthetic` and, if `config` requests it, `uncertainty`. Existing values stay."""
    synthetic_mask = cloud.attributes.get("synthetic", np.zeros(len(cloud), bool))
    cloud = replace(cloud, attributes={**cloud.attributes, "synthetic": synthetic_mask})
    if not config.uncertainty:
        return cloud
    values = cloud.attributes.get("uncertainty", np.zeros(len(cloud), np.float32))
    if values.dtype.kind != "f" or values.ndim != 1:
        raise InputError(
            f"uncertainty=True conflicts with the input's attribute of that name, with type {values.dtype}"
            f" and shape {values.shape}; rename it"
        )
    return replace(cloud, attributes={**cloud.attributes, "uncertainty": values})


def orient_generated_normals(generated: GeneratedPoints, input_normals: Array) -> Array:
    """Return the (M, 3) generated normals, flipped to agree with the interpolated (N, 3) `input_normals`."""
    knn_normals = np.nan_to_num(input_normals.take(generated.knn_indices, axis=0))
    directions = np.einsum("ms,msx->mx", generated.knn_weights, knn_normals)
    return orient_normals_toward(generated.normals, directions)


@kernel
def _interpolate_changes(values: Array, valid_mask: Array, knn_indices: Array, weights: Array) -> Array:
    """Return the (M, C) differences of the interpolated values from the nearest; constants stay exact.

    Invalid rows of the (N, C) `values` have no weight. If the nearest is invalid, the difference is 0.
    """
    changes = np.zeros((len(knn_indices), values.shape[1]))
    for i in range(len(knn_indices)):
        nearest = np.uint32(knn_indices[i, 0])
        for channel in range(values.shape[1] if valid_mask[nearest] else 0):
            total, total_weight = 0.0, weights[i, 0] + 1e-12
            for k in range(1, knn_indices.shape[1]):
                j = np.uint32(knn_indices[i, k])
                if valid_mask[j]:
                    total += weights[i, k] * (values[j, channel] - values[nearest, channel])
                    total_weight += weights[i, k]
            changes[i, channel] = total / total_weight
    return changes
