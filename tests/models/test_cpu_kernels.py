"""The CPU kernels of the surface network equal its PyTorch definition."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from shapes import TORUS

from pointup.errors import ModelError
from pointup.models.cpu.backend import CpuBackend
from pointup.models.registry import ModelSpec, find_model, list_bundled_models
from pointup.models.surface import SurfaceModel
from pointup.models.torch_backend import TorchBackend
from pointup.networks.surface import SurfaceNetwork
from pointup.ops.graph import build_graph, compute_offsets
from pointup.ops.kdtree import build_kdtree
from pointup.training.checkpoint import export_model

SIZE_NAMES = ("width", "edge_width", "rounds", "links", "operator_width", "vector_count")
ALL_OPTIONS = {"modulated": True, "outlier_head": True, "uncertainty_head": True}
SIZES = {
    "typical": dict(zip(SIZE_NAMES, (128, 32, 4, 12, 32, 4), strict=True)) | ALL_OPTIONS,
    "odd": dict(zip(SIZE_NAMES, (37, 7, 3, 5, 13, 1), strict=True)) | ALL_OPTIONS,
    "narrow": dict(zip(SIZE_NAMES, (3, 1, 1, 1, 1, 0), strict=True)),
    "wide_edges": dict(zip(SIZE_NAMES, (8, 70, 2, 16, 50, 9), strict=True)) | {"outlier_head": True},
    "no_rounds": dict(zip(SIZE_NAMES, (16, 8, 0, 8, 8, 2), strict=True)) | {"modulated": True},
}
STORED_MODELS = [
    *(name for name in list_bundled_models() if not find_model(name).is_patch_based),
    Path(__file__).parent / "format_1/model",
]


def save_random_model(directory, sizes):
    """Save a network whose normalization and output layers, too, have weights that affect the result."""
    torch.manual_seed(0)
    network = SurfaceNetwork(**sizes)
    for parameter in network.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    export_model(network, ModelSpec(directory, "surface", sizes))
    return find_model(directory)


def make_graph(point_count):
    points = TORUS.sample_random(point_count, np.random.default_rng(0))
    points[:20] = points[0] + 1e-3 * points[:20]  # a cluster, whose scale ratios are clamped
    neighbors = build_kdtree(points).query(points, range(2, 18))[1].astype(np.int32)
    return build_graph(points, neighbors, compute_offsets(points, neighbors, points))


def run_network(backend, graph, map=map):
    model, graph = SurfaceModel(backend, map), graph._make(backend.upload(values) for values in graph)
    encoding = model.encode(graph)
    outputs = list(encoding)
    for knn_count in (1, 3, 7):
        knn_indices = graph.neighbors[:, :knn_count]
        offsets = compute_offsets(graph.points, knn_indices, graph.points, -1.0)
        outputs += model.project(encoding, knn_indices, offsets)
    return outputs


def assert_backends_agree(model):
    graph = make_graph(601)  # more than one batch, and no multiple of the lane count
    outputs = [run_network(backend, graph) for backend in (CpuBackend(model), TorchBackend(model, "cpu"))]
    for actual, expected in zip(*outputs, strict=True):
        if expected is None:
            assert actual is None
        else:
            expected = np.asarray(expected)
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("name", SIZES)
def test_kernels_equal_pytorch_at_any_size(tmp_path, name):
    assert_backends_agree(save_random_model(tmp_path, SIZES[name]))


@pytest.mark.parametrize("name", STORED_MODELS, ids=lambda name: Path(name).name)
def test_kernels_equal_pytorch_with_trained_weights(name):
    assert_backends_agree(find_model(name))


def test_kernels_do_not_depend_on_batches_or_threads():
    graph, backend = make_graph(601), CpuBackend(find_model("fast"))
    expected = run_network(backend, graph)
    backend.batch_size = 7
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_equal(run_network(backend, graph, executor.map), expected)


def test_projection_accepts_no_query_points():
    model = SurfaceModel(CpuBackend(find_model("fast")), map)
    actual = model.project(model.encode(make_graph(40)), np.empty((0, 3), int), np.empty((0, 3, 3)))
    assert [values.shape for values in actual] == [(0, 3), (0, 3), (0,)]


@pytest.mark.parametrize(
    "change", [{"width": 38}, {"rounds": 2}, {"vector_count": 2}, {"outlier_head": False}, {"depth": 1}]
)
def test_backend_rejects_sizes_that_differ_from_the_weights(tmp_path, change):
    save_random_model(tmp_path, SIZES["odd"])
    spec = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(spec | {"sizes": spec["sizes"] | change}))
    with pytest.raises(ModelError, match="does not match the model's sizes"):
        CpuBackend(find_model(tmp_path))


def test_backend_rejects_truncated_or_missing_weights(tmp_path):
    model, path = save_random_model(tmp_path, SIZES["narrow"]), tmp_path / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ModelError, match="corrupt"):
        CpuBackend(model)
    path.unlink()
    with pytest.raises(ModelError, match=r"missing weights\.safetensors"):
        find_model(tmp_path)


def test_compile_kernels_uses_the_signatures_of_a_real_run():
    script = """
import numpy as np, pointup
from pointup.models.cpu import backend
from pointup.ops import neighbors, repulsion
backend.compile_kernels()
kernels = [kernel for name, kernel in vars(backend).items() if name.startswith("run_")]
kernels += [neighbors._search_radius, repulsion._fill_edges, repulsion._fill_states, repulsion._run_steps]
print([len(kernel.signatures) for kernel in kernels])
pointup.upsample(np.random.default_rng(0).random((500, 3)) * [1, 1, 0.01], 16, threads=1)
print([len(kernel.signatures) for kernel in kernels])
"""
    actual = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert actual.splitlines() == [str([1] * 8), str([1] * 7 + [2])]  # one for each family size
