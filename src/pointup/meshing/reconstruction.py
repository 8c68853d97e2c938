"""The `reconstruct` function: from a point cloud to a colored triangle mesh in the same coordinates."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from trimesh import Trimesh

from pointup.cloud import Array, PointCloud
from pointup.errors import InputError
from pointup.io.color import convert_to_rgb8
from pointup.io.mesh import import_open3d
from pointup.meshing.ball_pivoting import reconstruct_ball_pivoting
from pointup.meshing.poisson import reconstruct_poisson, trim_unsupported_faces
from pointup.meshing.samples import OrientedSamples, prepare_samples, validate_surface
from pointup.models.backends import load_backend
from pointup.models.registry import find_model
from pointup.ops.graph import NEIGHBOR_COUNT
from pointup.ops.kdtree import build_kdtree
from pointup.ops.mesh import Mesh, concatenate_meshes
from pointup.resources import resolve_thread_count
from pointup.upsampling.config import MIN_POINT_COUNT
from pointup.upsampling.denoising import denoise_cloud
from pointup.upsampling.preprocess import find_usable_unique_indices

METHODS = ("poisson", "ball")
COLOR_NEIGHBOR_COUNT = 3


def reconstruct(
    cloud: PointCloud | ArrayLike,
    method: str = "poisson",
    *,
    fill_holes: bool = False,
    threads: int | None = None,
) -> Trimesh:
    """Reconstruct a triangle mesh in the coordinates and colors of `cloud`, after denoising it.

    Args:
        cloud: A point cloud or an (N, 3) array.
        method: "poisson" for a smooth surface near the points, or "ball" for triangles between them.
        fill_holes: Whether to keep the parts of the Poisson surface that no point supports.
        threads: CPU threads for denoising; every core by default.
    """
    validate_meshing_options(method, fill_holes)
    cloud, threads = PointCloud.from_array(cloud).drop_invalid(), resolve_thread_count(threads)
    validate_surface(cloud.points[find_usable_unique_indices(cloud)])
    cloud = _remove_noise(cloud, threads)
    parts = [
        _reconstruct_part(cloud, samples, method, fill_holes) for samples in prepare_samples(cloud, threads)
    ]
    if not any(len(mesh.faces) for mesh, _ in parts):
        raise InputError(f"method={method!r} found no surface among the {len(cloud):,} points")

    vertex_colors = [colors for _, colors in parts if colors is not None]
    return Trimesh(
        *concatenate_meshes([mesh for mesh, _ in parts]),
        vertex_colors=np.concatenate(vertex_colors) if vertex_colors else None,
        metadata={"crs": cloud.crs} if cloud.crs else None,
        process=False,  # processing merges vertices by an absolute distance
    )


def validate_meshing_options(method: str, fill_holes: bool) -> None:
    """Check the options of `reconstruct` and that Open3D loads, so that errors precede reading."""
    if method not in METHODS:
        raise InputError(f"method must be {' or '.join(METHODS)}, got {method!r}")
    if fill_holes and method != "poisson":
        raise InputError(f"fill_holes needs method='poisson', got {method!r}")
    import_open3d()


def _remove_noise(cloud: PointCloud, threads: int) -> PointCloud:
    """Denoise `cloud`, and drop its outliers. Where it is clean, its points stay exactly as they are."""
    backend = load_backend(find_model("default"), "cpu")
    denoise = partial(denoise_cloud, backend=backend, threads=threads, progress=lambda fraction: None)
    flags = cloud.attributes.get("synthetic", np.empty(0))
    if flags.size == len(cloud) and (synthetic_mask := flags.reshape(-1) == 1).any():
        # Generated points already lie on the denoised surface, so noisy input points only add error. Those
        # are denoised alone, since the generated points would hide their noise.
        unique_indices = find_usable_unique_indices(cloud)
        if len(indices := unique_indices[~synthetic_mask[unique_indices]]) >= MIN_POINT_COUNT:
            estimates = denoise(cloud[indices]).points
            moved_mask = (estimates != cloud.points[indices]).any(axis=1)
            tree = build_kdtree(cloud.points[unique_indices])
            knn_indices = unique_indices[tree.query(estimates, NEIGHBOR_COUNT, workers=threads)[1]]
            noisy_indices = indices[moved_mask & (synthetic_mask[knn_indices].mean(axis=1) > 0.5)]
            cloud = cloud[np.delete(np.arange(len(cloud)), noisy_indices)]
    denoised = denoise(cloud)
    return denoised[~denoised.attributes["outlier"]]


def _reconstruct_part(
    cloud: PointCloud, samples: OrientedSamples, method: str, fill_holes: bool
) -> tuple[Mesh, Array | None]:
    """Return the mesh of `samples` in the coordinates of `cloud`, and its (V, 3) colors if there are any."""
    if method == "ball":
        local_vertices, faces = samples.points, reconstruct_ball_pivoting(samples)
        vertices = cloud.points[samples.indices]  # exact, where denormalizing would round
    else:
        mesh = reconstruct_poisson(samples)
        local_vertices, faces = mesh.vertices, trim_unsupported_faces(mesh, samples, fill_holes)
        vertices = samples.origin + samples.scale * local_vertices
    used_indices, faces = np.unique(faces, return_inverse=True)
    mesh, colors = (
        Mesh(vertices[used_indices], faces.reshape(-1, 3)),
        cloud.attributes.get("color", np.empty(0)),
    )
    if colors.shape[1:] not in ((3,), (4,)):
        return mesh, None
    return mesh, _interpolate_colors(
        local_vertices[used_indices], samples.points, convert_to_rgb8(colors)[samples.indices]
    )


def _interpolate_colors(query_points: Array, points: Array, colors: Array) -> Array:
    """Interpolate the `colors` of (N, 3) `points` to (V, 3) uint8, by inverse squared distance."""
    distances, knn_indices = build_kdtree(points).query(query_points, COLOR_NEIGHBOR_COUNT)
    weights = 1 / (distances**2 + 1e-12)
    weights /= weights.sum(axis=1, keepdims=True)
    return np.rint(np.einsum("vk,vkc->vc", weights, colors[knn_indices])).astype(np.uint8)
