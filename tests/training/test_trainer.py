"""Training produces a model that runs, and an interrupted run ends as an uninterrupted one does."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from safetensors.numpy import load_file
from shapes import SPHERE, TORUS

import pointup
from pointup.cli.app import main
from pointup.models.cpu.backend import CpuBackend
from pointup.models.registry import WEIGHTS_DIRECTORY, find_model
from pointup.models.surface import SurfaceModel
from pointup.models.torch_backend import TorchBackend, load_network
from pointup.ops.graph import build_graph, compute_offsets
from pointup.ops.kdtree import build_kdtree
from pointup.ops.torch_graph import build_tensor_graph
from pointup.training import trainer
from pointup.training.optimizer import Muon
from pointup.training.recipe import load_recipe
from pointup.training.train_all import TIME_FRACTIONS, train_models

SURFACE_RECIPE = """
loss = {reach = 30}
data = {machined = 4, organic = 4, scans = 1, wires = 1, own = 2, validation = 0.5}
crops = {count = 3, points = 128}
buffer = {capacity = 120}
schedule = {steps = 300, warm_up = 5, validate_every = 100, validation_batches = 6}

[network]
width = 32
edge_width = 24
rounds = 2
links = 12
operator_width = 16
vector_count = 2
modulated = true
outlier_head = true
uncertainty_head = true
"""
SMALL_BUDGET = """
data = {machined = 2, organic = 0, scans = 0, wires = 0, samples = 16384, validation = 0.5}
crops = {count = 2, points = 64}
buffer = {capacity = 48, crops_per_surface = 6}
schedule = {steps = 90, rate = 0.02, warm_up = 3, validate_every = 25, bfloat16 = false}
"""
PATCH_NETWORKS = {
    "puno": "network = {patch_width = 32, operator_width = 32, refinement_width = 8}\n"
    "loss.stages = [1, 7, 1]",
    "pu-transformer": "network.widths = [32, 64]",
}


def write_small_recipe(name, directory):
    (directory / "small.toml").write_text(f'extends = "{name}"\n{PATCH_NETWORKS[name]}{SMALL_BUDGET}')
    return directory / "small.toml"


def read_curves(model_directory):
    return list(csv.DictReader((model_directory / "curves.csv").read_text().splitlines()))


def interrupt_late(label, fraction):
    if "validation error" in label and fraction > 0.6:
        raise KeyboardInterrupt


def ignore_progress(label, fraction):
    pass


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    (directory / "tiny.toml").write_text(SURFACE_RECIPE)
    (directory / "meshes").mkdir()
    trimesh.creation.box().export(directory / "meshes/box.stl")
    trimesh.creation.icosphere().export(directory / "meshes/ball.obj")
    arguments = f"{directory}/tiny.toml", "--output", f"{directory}/model", "--data", f"{directory}/meshes"
    assert main(["train", *arguments]) == 0
    return directory


def create_run(directory, name):
    recipe = load_recipe(directory / "tiny.toml")
    return trainer.TrainingRun(recipe, directory / name, directory / "meshes", loader_count=0)


def test_train_lowers_the_validation_error(run_directory):
    first, *_, last = read_curves(run_directory / "model")
    assert last["step"] == "300"
    for name in ("surface", "outlier"):
        assert float(last[name]) < 0.95 * float(first[name])
    dense = pointup.upsample(SPHERE.sample_even(500), model=run_directory / "model")
    assert SPHERE.compute_distance(dense).mean() < 0.05 * SPHERE.compute_spacing(500)


def test_train_resumes_to_the_same_weights(run_directory, monkeypatch):
    run = create_run(run_directory, "interrupted")
    with pytest.raises(KeyboardInterrupt):
        trainer.train(run, interrupt_late)
    with pytest.raises(pointup.PointupError, match="another recipe"):
        trainer.train(replace(run, recipe=run.recipe.model_copy(update={"seed": 1})), interrupt_late)

    labels, actual = [], {}
    monkeypatch.setattr(trainer, "export_model", lambda network, model: actual.update(network.state_dict()))
    trainer.train(run, lambda label, fraction: labels.append(label))
    assert sum(label.startswith("training") for label in labels) == 200
    for name, expected in load_file(run_directory / "model/weights.safetensors").items():
        np.testing.assert_array_equal(actual[name], expected)


def test_train_with_a_teacher_lowers_the_validation_error(run_directory):
    run = replace(create_run(run_directory, "student"), teacher=find_model("fast"))
    with pytest.raises(KeyboardInterrupt):
        trainer.train(run, interrupt_late)
    command = ["train", f"{run_directory}/tiny.toml", "--output", str(run.output_directory)]
    command += ["--data", str(run.data), "--loaders", "0"]
    assert main(command) == 1  # a run resumes only with its teacher
    assert main([*command, "--teacher", "fast"]) == 0
    first, *_, last = read_curves(run.output_directory)
    assert float(last["surface"]) < 0.95 * float(first["surface"])
    assert last["surface"] != read_curves(run_directory / "model")[-1]["surface"]


def test_train_rejects_a_finished_model_directory(run_directory):
    with pytest.raises(pointup.PointupError, match="finished model"):
        trainer.train(create_run(run_directory, "model"), ignore_progress)


@pytest.mark.parametrize("name", PATCH_NETWORKS)
def test_patch_network_learns_resumes_and_fine_tunes(name, tmp_path, capsys):
    recipe, directory = load_recipe(write_small_recipe(name, tmp_path)), tmp_path / "uninterrupted"
    uninterrupted = trainer.TrainingRun(recipe, directory, loader_count=0)
    first, *_, last = trainer.train(uninterrupted, ignore_progress)
    assert last.losses["chamfer"] < 0.9 * first.losses["chamfer"]
    assert len(pointup.upsample(SPHERE.sample_even(200), model=directory)) == 800

    interrupted = replace(uninterrupted, output_directory=tmp_path / "interrupted")
    with pytest.raises(KeyboardInterrupt):
        trainer.train(interrupted, interrupt_late)
    trainer.train(interrupted, ignore_progress)
    assert len({path.read_bytes() for path in tmp_path.glob("*interrupted/weights.safetensors")}) == 1

    command = ["train", f"{tmp_path}/more.toml", "--from", str(directory), "--output", f"{tmp_path}/tuned"]
    (tmp_path / "more.toml").write_text("network.neighbours = 5")
    assert main(command) == 1
    assert "differ in neighbours" in capsys.readouterr().err
    (tmp_path / "more.toml").write_text("schedule.steps = 4")
    assert main([*command, "--loaders", "0"]) == 0
    assert "validation error" in capsys.readouterr().err  # progress is logged where there is no terminal
    assert read_curves(tmp_path / "tuned")[0]["chamfer"] == read_curves(directory)[-1]["chamfer"]


def test_torchrun_averages_the_gradients_of_two_processes(tmp_path):
    recipe = write_small_recipe("puno", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [*torchrun.split(), "-m", "pointup", "train", recipe, "--output", tmp_path / "distributed"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(
        [sys.executable, *command, "--device", "cpu", "--loaders", "0"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("90 steps") == 1

    # The main process draws the crops of a single-process run, so only the other's gradients can differ.
    run = trainer.TrainingRun(load_recipe(recipe), tmp_path / "single", device="cpu", loader_count=0)
    trainer.train(run, ignore_progress)
    distributed, single = read_curves(tmp_path / "distributed"), read_curves(tmp_path / "single")
    assert distributed[0] == single[0]
    assert distributed[-1]["chamfer"] != single[-1]["chamfer"]
    assert float(distributed[-1]["chamfer"]) < 0.9 * float(distributed[0]["chamfer"])


def test_train_models_trains_each_recipe_for_its_time_and_resumes(tmp_path):
    assert TIME_FRACTIONS.keys() == {path.name for path in WEIGHTS_DIRECTORY.iterdir()}
    minutes = {"pu-transformer": 0.02, "fast": 0.02, "puno": 0.03}
    changes = [tomllib.loads(SMALL_BUDGET), {"schedule": {"rate": 0.003, "validation_batches": 1}}]
    assert train_models(tmp_path, None, minutes, 0, changes) == []
    for name, duration in minutes.items():
        assert int(duration * 60) <= int(read_curves(tmp_path / name)[-1]["seconds"]) < duration * 60 + 10
        assert len(pointup.upsample(SPHERE.sample_even(200), model=tmp_path / name)) == 800
    assert train_models(tmp_path, None, minutes, 0, changes) == []  # finished models are skipped


@pytest.mark.parametrize("name", ["default", "fast", "trained"])
def test_cpu_backend_equals_torch_backend(run_directory, name):
    model = find_model(run_directory / "model" if name == "trained" else name)
    points = TORUS.sample_random(700, np.random.default_rng(0))
    neighbors = build_kdtree(points).query(points, range(2, 18))[1].astype(np.int32)
    graph = build_graph(points, neighbors, compute_offsets(points, neighbors, points))
    knn_indices, results = neighbors[:, :5], []
    for backend in (CpuBackend(model), TorchBackend(model, "cpu")):
        encoding = SurfaceModel(backend, map).encode(graph._make(map(backend.upload, graph)))
        offsets = -compute_offsets(points, knn_indices, points)
        outputs = *encoding, *SurfaceModel(backend, map).project(encoding, knn_indices, offsets)
        results.append([np.asarray(values) for values in outputs if values is not None])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    with torch.no_grad():  # the stages, run one by one, are the network that was trained
        expected = load_network(model)(build_tensor_graph(torch.tensor(points).float()[None]))[0][-1]
    np.testing.assert_allclose(results[0][0], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("weights.safetensors", "truncated", "corrupt"),
        ("model.json", "{", "corrupt"),
        ("model.json", json.dumps({"format": 3}), "newer pointup"),
    ],
)
def test_upsampler_rejects_a_corrupt_or_newer_model(run_directory, tmp_path, name, content, cause):
    shutil.copytree(run_directory / "model", tmp_path / "model")
    (tmp_path / "model" / name).write_text(content)
    with pytest.raises(pointup.PointupError, match=cause):
        pointup.Upsampler(tmp_path / "model")


@pytest.mark.parametrize("shape", [(40, 64), (64, 40)])
def test_muon_equals_pytorch_muon(shape):
    torch.manual_seed(0)
    initial, gradients = torch.randn(shape), torch.randn(3, *shape)
    actual, expected = (torch.nn.Parameter(initial.clone()) for _ in range(2))
    optimizers = (
        Muon([actual], torch.tensor(0.1), torch.float32),
        torch.optim.Muon([expected], lr=0.1, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
    )
    for matrix, optimizer in zip((actual, expected), optimizers, strict=True):
        for gradient in gradients:
            matrix.grad = gradient.clone()
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - initial).norm()
