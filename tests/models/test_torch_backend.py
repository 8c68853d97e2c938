"""The tensor code of a GPU gives the results of the CPU kernels. Without a GPU, it runs on the CPU."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from shapes import TORUS

import pointup
from pointup.models.registry import list_bundled_models
from pointup.models.torch_backend import TorchBackend
from pointup.tiling.pointwise import PointOperation
from pointup.upsampling import blocks
from pointup.upsampling.config import UpsampleConfig
from pointup.upsampling.tensors import upsample_tensor

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
RNG = np.random.default_rng(0)
SQUARE = np.column_stack([RNG.random((500, 2)), np.zeros(500)])
CLOUDS = {
    "closed": TORUS.sample_even(500),
    "open": SQUARE + np.outer((SQUARE[:, 0] - 0.5) ** 2, [0, 0, 0.3]),
    "foliage": RNG.random((500, 3)),
    "georeferenced": TORUS.sample_even(500) + np.array([500_000, 4_000_000, 100]),
}
OPTIONS = [{"ratio": 4}, {"ratio": 14.3, "resample": True, "uncertainty": True}, {"spacing": 0.06}]


def create_upsampler(device, model="default"):
    """Return an upsampler with the tensor backend, in float32 so that its results compare exactly."""
    upsampler = pointup.Upsampler(model)
    upsampler.backend = TorchBackend(upsampler.backend.model, device)
    upsampler.backend._mixed_precision = False
    return upsampler


def record_transfers(monkeypatch, backend):
    """Return a list that receives "upload" or "download" for each array that `backend` transfers."""
    transfers, upload, to_numpy = [], backend.upload, backend.to_numpy

    def record_upload(values):
        transfers.extend(["upload"] * isinstance(values, np.ndarray))
        return upload(values)

    def record_download(values):
        transfers.append("download")
        return to_numpy(values)

    monkeypatch.setattr(backend, "upload", record_upload)
    monkeypatch.setattr(backend, "to_numpy", record_download)
    return transfers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", CLOUDS)
def test_upsample_equals_cpu_kernels(device, name, options):
    cloud = pointup.PointCloud(CLOUDS[name], {"intensity": CLOUDS[name][:, 0] - CLOUDS[name][0, 0]})
    actual, expected = create_upsampler(device)(cloud, **options), pointup.upsample(cloud, **options)
    distances, nearest = KDTree(expected.points).query(actual.points)
    assert abs(len(actual) - len(expected)) <= ("spacing" in options)
    assert np.quantile(distances, 0.9) < 1e-4
    for attribute, values in expected.attributes.items():
        errors = np.abs(actual.attributes[attribute].astype(float) - values[nearest])
        assert np.quantile(errors, 0.9) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_upsample_keeps_an_exact_plane_and_its_boundary_across_blocks(device, monkeypatch):
    upsampler = create_upsampler(device)
    monkeypatch.setattr(blocks, "MAX_BLOCK_POINTS", 300 // upsampler.backend.block_size_factor)
    actual = upsampler(SQUARE)
    assert len(actual) == 2000
    assert np.abs(actual[:, 2]).max() < 1e-7
    assert np.abs(actual[:, :2] - 0.5).max() < 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_denoise_equals_cpu_kernels(device):
    cloud = pointup.PointCloud(CLOUDS["open"] + np.random.default_rng(1).normal(0, 0.01, (500, 3)))
    actual, expected = (
        PointOperation().apply(cloud, upsampler.backend, 1, lambda fraction: None).points
        for upsampler in (create_upsampler(device), pointup.Upsampler())
    )
    assert np.quantile(np.abs(actual - expected), 0.98) < 1e-4


def test_upsample_uploads_a_block_before_its_work_and_downloads_it_after(monkeypatch):
    upsampler = create_upsampler("cpu")
    transfers = record_transfers(monkeypatch, upsampler.backend)
    upsampler(CLOUDS["open"], 4)
    expected = transfers.copy()
    assert expected == sorted(expected, reverse=True)
    transfers.clear()
    upsampler(CLOUDS["open"], 40)  # two more subdivision levels
    assert transfers == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("is_even", [False, True])
def test_tensor_of_an_even_surface_stays_on_its_device(device, resample, is_even, monkeypatch):
    points = TORUS.sample_even(2000) if is_even else TORUS.sample_random(2000, np.random.default_rng(0))
    upsampler, tensor = create_upsampler(device), torch.tensor(points, dtype=torch.float32, device=device)
    transfers = record_transfers(monkeypatch, upsampler.backend)
    actual = upsampler(tensor, resample=resample)
    assert not transfers
    assert (actual.shape, actual.dtype, actual.device) == ((8000, 3), tensor.dtype, tensor.device)
    assert resample or torch.equal(actual[:2000], tensor)
    expected = TORUS.compute_distance(pointup.upsample(points, resample=resample)).mean()
    assert TORUS.compute_distance(actual.cpu().numpy()).mean() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_batch_of_even_surfaces_stays_on_its_device(device, monkeypatch):
    clouds = [TORUS.sample_random(600, np.random.default_rng(seed)) for seed in range(5)]
    upsampler, batch = create_upsampler(device, "fast"), torch.tensor(np.stack(clouds), device=device)
    transfers = record_transfers(monkeypatch, upsampler.backend)
    torch.testing.assert_close(upsampler(batch), torch.stack([upsampler(cloud) for cloud in batch]))
    assert not transfers


def test_organized_tensor_is_one_cloud():
    grid = torch.tensor(np.mgrid[0:1:30j, 0:1:30j, 0:1].reshape(3, 30, 30).T.copy())
    assert create_upsampler("cpu", "fast")(grid).shape == (3600, 3)


@pytest.mark.parametrize(
    "points",
    [
        pytest.param(np.stack([SQUARE, SQUARE[[0, *range(499)]]]), id="duplicate in a batch"),
        pytest.param(np.vstack([SQUARE, [np.nan] * 3]), id="no-data"),
        pytest.param(np.vstack([SQUARE, [5, 5, 5]]), id="outlier"),
        pytest.param(np.vstack([SQUARE, SQUARE[:1]]), id="duplicate"),
        pytest.param(np.vstack([SQUARE, np.linspace([0, 0, 1], [1, 0, 1], 60)]), id="wire"),
        pytest.param(np.mgrid[0:1:200j, 0:1:20j, 0:1].reshape(3, -1).T, id="scan lines"),
        pytest.param(np.random.default_rng(0).random((5000, 3)) * [1, 1, 0.3], id="thick"),
        pytest.param((SQUARE + 1e4).astype(np.float32), id="rounded"),
    ],
)
def test_upsample_tensor_leaves_irregular_clouds_to_the_host(points):
    backend = create_upsampler("cpu", "fast").backend
    assert upsample_tensor(torch.tensor(SQUARE), UpsampleConfig(), backend) is not None
    assert upsample_tensor(torch.tensor(points), UpsampleConfig(), backend) is None


@NEEDS_GPU
@pytest.mark.parametrize("model", list_bundled_models())
def test_upsample_on_cuda_is_as_accurate_as_on_the_cpu(model):
    points = TORUS.sample_even(2000)
    actual, expected = (
        TORUS.compute_distance(pointup.upsample(points, model=model, device=device, resample=True))
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual.mean(), expected.mean(), rtol=0.03)
    assert actual.max() < 1.5 * expected.max()
