"""Choosing a device, and the differentiable modules."""

import numpy as np
import pytest
import torch
from shapes import SPHERE, TORUS

import pointup
from pointup.models.cpu.backend import CpuBackend
from pointup.models.registry import list_bundled_models
from pointup.models.torch_backend import load_module


def test_auto_device_keeps_models_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert isinstance(pointup.Upsampler("default", "auto").backend, CpuBackend)
    assert len(pointup.Upsampler("puno", "auto")(SPHERE.sample_even(100))) == 400  # CUDA would fail


@pytest.mark.parametrize("name", list_bundled_models())
def test_module_upsamples_each_cloud_and_passes_gradients(name):
    origin, module = np.array([500_000.0, 4_000_000, 100]), load_module(name)
    clouds = np.stack([SPHERE.sample_even(1101), TORUS.sample_even(1101)])
    points = torch.tensor(clouds + origin, requires_grad=True)
    dense = module(points)
    assert (dense.shape, dense.dtype) == ((2, 4404, 3), torch.float64)
    for shape, cloud, actual in zip((SPHERE, TORUS), clouds, dense.detach().numpy() - origin, strict=True):
        assert shape.compute_distance(actual).mean() < 0.05 * shape.compute_spacing(1101)
        assert np.linalg.norm(
            actual.reshape(-1, 4, 3) - cloud[:, None], axis=2
        ).max() < 3 * shape.compute_spacing(1101)
    dense[..., 0].mean().backward()
    np.testing.assert_allclose(points.grad.sum((0, 1)), [1, 0, 0], atol=1e-3)  # it commutes with translation
    assert any(p.grad is not None and p.grad.any() for p in module.parameters())


def test_module_rejects_invalid_ratio_and_shape():
    for name, ratio in [("fast", 2.5), ("fast", 0), ("pu-transformer", 8)]:
        with pytest.raises(pointup.PointupError, match="ratio must be"):
            load_module(name, ratio)
    with pytest.raises(pointup.PointupError, match="shape"):
        load_module("fast")(torch.rand(100, 3))
