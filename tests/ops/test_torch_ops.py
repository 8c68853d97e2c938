"""The tensor operators equal their NumPy counterparts, on the CPU and, where there is one, on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from shapes import TORUS

from pointup.ops import torch_neighbors
from pointup.ops.graph import build_graph, compute_offsets
from pointup.ops.kdtree import build_kdtree
from pointup.ops.sampling import compute_disk_monomials
from pointup.ops.torch_graph import build_tensor_graph, compute_eigenvectors_3x3, sample_patches
from pointup.ops.torch_neighbors import compute_morton_order, find_knn, find_knn_brute_force, gather_points

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
INTERPRETED_KNN_TEST = """
import torch
from pointup.ops.torch_neighbors import compute_morton_order, find_knn, gather_points
from pointup.ops.triton_knn import search_knn

torch.manual_seed(0)
queries, points = torch.rand(2, 40, 3) ** 4, torch.rand(2, 1100, 3)
points = gather_points(points, compute_morton_order(points))
assert torch.equal(search_knn(queries, points, 5), find_knn(queries, points, 5))
"""


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def test_find_knn_equals_brute_force(monkeypatch):
    monkeypatch.setattr(torch_neighbors, "MAX_PAIR_COUNT", 1000)
    queries, points = torch.rand(2, 70, 3), torch.rand(2, 90, 3)
    assert torch.equal(find_knn(queries, points, 5), find_knn_brute_force(queries, points, 5))


@pytest.mark.skipif(not torch_neighbors.HAS_TRITON, reason="needs Triton")
def test_triton_knn_equals_kdtree_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # read when Triton is imported
    result = subprocess.run(
        [sys.executable, "-c", INTERPRETED_KNN_TEST], env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


@NEEDS_GPU
@pytest.mark.parametrize(("point_count", "k"), [(17, 17), (1000, 1), (1025, 5), (70_000, 21)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_find_knn_on_cuda_equals_kdtree(point_count, k, is_sorted):
    queries, points = torch.randn(3, 777, 3), torch.randn(3, point_count, 3)
    points[:, 5] = points[:, 6]
    if is_sorted:
        queries, points = (gather_points(x, compute_morton_order(x)) for x in (queries, points))
    actual, expected = (
        (gather_points(points, indices) - queries[:, :, None]).norm(dim=3)
        for indices in (find_knn(queries.cuda(), points.cuda(), k).cpu(), find_knn(queries, points, k))
    )
    torch.testing.assert_close(actual, expected)


def test_morton_order_visits_each_octant_in_one_run():
    corners = torch.tensor([[[0.0, 0, 0], [1, 1, 1]]])
    points = torch.cat([corners, torch.rand(1, 500, 3)], dim=1)
    ordered = gather_points(points, compute_morton_order(points))[0]
    octants = ((ordered * 1023 >= 512) * torch.tensor([1, 2, 4])).sum(1)
    assert octants.unique_consecutive().tolist() == list(range(8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "eigenvalues", [(3, 2, 1), (1, 1, 0), (1, 0, 0), (1, 1, 1), (0, 0, 0), (1, 0.99, 1e-6)]
)
def test_eigenvectors_diagonalize_in_descending_order(device, eigenvalues):
    rotations = torch.cat([torch.eye(3)[None], torch.linalg.qr(torch.randn(200, 3, 3))[0]])
    expected = torch.diag(torch.tensor(eigenvalues).float())
    matrices = rotations @ expected @ rotations.mT
    axes = compute_eigenvectors_3x3(matrices.to(device)).cpu()
    torch.testing.assert_close(axes @ axes.mT, torch.eye(3).expand_as(axes), atol=1e-5, rtol=0)
    torch.testing.assert_close(axes @ matrices @ axes.mT, expected.expand_as(axes), atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_tensor_graph_equals_numpy_graph(device):
    points = TORUS.sample_random(600, np.random.default_rng(0)).astype(np.float32).astype(float)
    neighbors = build_kdtree(points).query(points, range(2, 18))[1].astype(np.int32)
    expected = build_graph(points, neighbors, compute_offsets(points, neighbors, points))
    actual = build_tensor_graph(torch.tensor(np.stack([points, points]), dtype=torch.float32, device=device))
    np.testing.assert_array_equal(actual.neighbors[600:].cpu() - 600, expected.neighbors)
    np.testing.assert_array_equal(actual.dilated_neighbors[:600].cpu(), expected.dilated_neighbors)
    for name in ("local_scale", "frames", "offsets"):
        np.testing.assert_allclose(getattr(actual, name)[:600].cpu(), getattr(expected, name), atol=1e-3)
    _, (_, dilated_offsets), _ = expected.iterate_layer_edges(3, 16)
    np.testing.assert_allclose(actual.dilated_offsets[:600].cpu(), dilated_offsets, atol=2e-3)


def test_sample_patches_equals_numpy_spiral():
    graph, patches, phases = build_tensor_graph(torch.rand(1, 50, 3)), torch.randn(50, 6, 3), torch.rand(50)
    monomials = torch.tensor(compute_disk_monomials(np.arange(5)[None], 5, phases[:, None].numpy()))
    expected = graph.points[:, None] + monomials @ patches @ graph.frames * graph.local_scale[:, None, None]
    torch.testing.assert_close(sample_patches(graph, patches, 5, phases), expected, atol=1e-4, rtol=0)
