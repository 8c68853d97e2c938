"""The public functions on clouds in memory: `upsample`, `denoise` and `estimate_normals`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from pointup.arrays import ArrayLayout, is_grid
from pointup.cloud import PointCloud
from pointup.crs import assign_crs
from pointup.errors import MissingExtraError
from pointup.interop import convert_to_array, convert_to_cloud, detach_tensor
from pointup.models.backends import Backend, load_backend
from pointup.models.cpu.backend import CpuBackend
from pointup.models.registry import find_model, list_bundled_models
from pointup.ops.dispatch import is_tensor
from pointup.resources import resolve_thread_count
from pointup.tiling.executors import ThreadExecutor
from pointup.tiling.pointwise import PointOperation
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.pipeline import ProgressCallback, run_upsampling

if TYPE_CHECKING:
    import torch

type CloudFunction = Callable[[PointCloud, Backend, int, ProgressCallback], PointCloud]


class UpsampleOptions(TypedDict, total=False):
    """The keyword arguments that `Upsampler.__call__` documents."""

    count: int | None
    spacing: float | None
    resample: bool
    normals: bool
    sensor: ArrayLike | None
    seed: int
    classes: Sequence[int] | None
    bounds: Sequence[float] | None
    method: str
    beams: int | None
    uncertainty: bool


class Upsampler:
    """A loaded model, to be called on many clouds. It can be pickled, as for a DataLoader's workers.

    Args:
        model: The name of a bundled model, or the directory of a trained one.
        device: "cpu", "cuda", or "auto", which is the CPU.
        threads: The number of CPU threads. Defaults to the number of available cores.
    """

    def __init__(
        self, model: str | Path = "default", device: str = "auto", threads: int | None = None
    ) -> None:
        self.device, self.threads = device, resolve_thread_count(threads)
        self.backend = load_backend(find_model(model), device, self.threads)
        self.model = model if model in list_bundled_models() else self.backend.model.directory.resolve()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.model, self.device, self.threads)

    def __call__[Cloud](
        self,
        cloud: Cloud,
        ratio: float | None = None,
        *,
        crs: object = None,
        progress: ProgressCallback | None = None,
        **options: Unpack[UpsampleOptions],
    ) -> Cloud:
        """Upsample `cloud`, and return a result of the same type.

        Args:
            cloud: A PointCloud, an Open3D or trimesh cloud, or an array or tensor of shape (N, 3), (B, N, 3)
                or (H, W, 3), with any further columns after x, y and z.
            ratio: Output points per valid input point. Defaults to 4 unless `count` or `spacing` is given.
            count: The exact number of output points.
            spacing: The distance between output points, uniform over the cloud, in the cloud's units.
            resample: Replace the input points too, with a uniform and denoised set.
            normals: Add normals if the cloud has none.
            sensor: The (x, y, z) position of the scanner, if a LiDAR sweep is not in its sensor's frame.
            seed: The same seed produces the same points.
            classes: The classification codes that generate points. Other points pass through.
            bounds: The (xmin, ymin, xmax, ymax) within which points generate. Other points pass through.
            method: "surface", "sweep", or "auto" to detect a spinning LiDAR's sweep.
            beams: The number of rows to which an organized sweep is upsampled.
            uncertainty: Add each generated point's expected distance to the true surface as an attribute.
            crs: The CRS of a cloud that has none, such as "EPSG:4326", or "local" for Cartesian coordinates.
            progress: Receives the completed fraction, from 0 to 1.
        """
        config = UpsampleConfig(ratio, **options)

        def upsample_cloud(cloud: PointCloud, *arguments: Any) -> PointCloud:
            return run_upsampling(cloud, config, *arguments).cloud

        requested = {"normal": config.normals, "uncertainty": config.uncertainty}
        if converted := convert_to_cloud(cloud, {name for name in requested if requested[name]}):
            return cast(Cloud, converted[1](*self.map_clouds(upsample_cloud, [converted[0]], crs, progress)))
        if crs is None and (dense := self._upsample_on_device(cloud, config)) is not None:
            if progress:
                progress(1.0)
            return cast(Cloud, dense)
        array, restore_type = convert_to_array(cloud)
        layout = ArrayLayout(array, is_organized=config.beams is not None)
        results = self.map_clouds(upsample_cloud, layout.split_clouds(), crs, progress)
        return cast(Cloud, restore_type(layout.join_clouds(results)))

    def _upsample_on_device(self, points: Any, config: UpsampleConfig) -> Any:
        """Return the upsampled tensor, or None if `points` is no tensor or needs the host."""
        if not is_tensor(points) or isinstance(self.backend, CpuBackend):
            return None
        if points.ndim == 3 and is_grid(points):
            return None
        from pointup.upsampling.tensors import upsample_tensor

        return upsample_tensor(detach_tensor(points), config, cast(Any, self.backend))

    def map_clouds(
        self,
        function: CloudFunction,
        clouds: list[PointCloud],
        crs: object,
        progress: ProgressCallback | None,
    ) -> list[PointCloud]:
        """Apply `function` to one cloud on all threads, or to the clouds of a batch in parallel."""
        clouds, progress = [assign_crs(cloud, crs) for cloud in clouds], progress or (lambda fraction: None)
        if len(clouds) == 1:
            return [function(clouds[0], self.backend, self.threads, progress)]
        executor, results = ThreadExecutor(self.threads), []
        threads = executor.get_task_threads(len(clouds))
        with closing(
            executor.map(lambda cloud: function(cloud, self.backend, threads, lambda _: None), clouds)
        ) as tasks:
            for result in tasks:
                results.append(result)
                progress(len(results) / len(clouds))
        return results


def upsample[Cloud](
    cloud: Cloud,
    ratio: float | None = None,
    *,
    model: str | Path = "default",
    device: str = "auto",
    threads: int | None = None,
    crs: object = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[UpsampleOptions],
) -> Cloud:
    """Upsample `cloud`. Equivalent to `Upsampler(model, device, threads)(cloud, ratio, **options)`."""
    return _get_upsampler(model, device, threads)(cloud, ratio, crs=crs, progress=progress, **options)


def denoise[Cloud](
    cloud: Cloud,
    *,
    remove_outliers: bool = False,
    model: str | Path = "default",
    device: str = "auto",
    threads: int | None = None,
    crs: object = None,
    progress: ProgressCallback | None = None,
) -> Cloud:
    """Move each point of `cloud` onto the surface, and return a result of the same type, shape and order.

    A PointCloud gains the boolean attribute `outlier`. `remove_outliers` drops those points, which flattens
    an (H, W, 3) array. The other arguments are those of `upsample`.
    """
    upsampler, operation = (
        _get_upsampler(model, device, threads),
        PointOperation(remove_outliers=remove_outliers),
    )

    def denoise_clouds(clouds: list[PointCloud]) -> list[PointCloud]:
        results = upsampler.map_clouds(operation.apply, clouds, crs, progress)
        return [operation.filter_result(result)[0] for result in results]

    if converted := convert_to_cloud(cloud, set()):
        return cast(Cloud, converted[1](*denoise_clouds([converted[0]])))
    array, restore_type = convert_to_array(cloud)
    layout = ArrayLayout(array)
    return cast(Cloud, restore_type(layout.join_clouds(denoise_clouds(layout.split_clouds()))))


def estimate_normals(
    cloud: object,
    *,
    sensor: ArrayLike | None = None,
    model: str | Path = "default",
    device: str = "auto",
    threads: int | None = None,
    crs: object = None,
    progress: ProgressCallback | None = None,
) -> Any:
    """Return the (N, 3) float32 unit normals of `cloud`, facing `sensor` if known, else outward or up.

    An array keeps its leading dimensions, and a tensor returns a tensor. The other arguments are those of
    `upsample`.
    """
    upsampler, operation = _get_upsampler(model, device, threads), PointOperation.for_normals(sensor)
    if converted := convert_to_cloud(cloud, set()):
        return upsampler.map_clouds(operation.apply, [converted[0]], crs, progress)[0].attributes["normal"]
    array, restore_type = convert_to_array(cloud)
    results = upsampler.map_clouds(operation.apply, ArrayLayout(array).split_clouds(), crs, progress)
    return restore_type(
        np.stack([result.attributes["normal"] for result in results]).reshape(*array.shape[:-1], 3)
    )


def load_module(model: str | Path = "default", ratio: int = 4) -> "torch.nn.Module":
    """Load `model` as a differentiable PyTorch module from (B, N, 3) tensors to (B, `ratio` N, 3)."""
    try:
        from pointup.models import torch_backend
    except ImportError as error:
        raise MissingExtraError("load_module", "torch") from error
    return torch_backend.load_module(model, ratio)


def _get_upsampler(model: str | Path, device: str, threads: int | None) -> Upsampler:
    # A model directory is not cached, since it may be retrained between calls.
    return (_get_cached_upsampler if model in list_bundled_models() else Upsampler)(model, device, threads)


_get_cached_upsampler = cache(Upsampler)
