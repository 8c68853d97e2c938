"""Each example runs and produces the result that it describes."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from safetensors.numpy import load_file
from street import make_street, simulate_sweep

import pointup
from pointup.models.registry import find_model

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Return a function that runs an example in an empty directory and returns its globals."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


def parse_accuracies(capsys):
    return [float(percent) for percent in re.findall(r"([\d.]+)%", capsys.readouterr().out)]


def test_arrays_and_open3d_returns_input_types(run_example):
    pytest.importorskip("open3d", exc_type=ImportError)
    variables = run_example("arrays_and_open3d.py")
    assert variables["dense"].shape == (4000, 3)
    assert variables["error"] < 0.005
    assert len(variables["dense_cloud"].colors) == len(variables["dense_cloud"].normals) == 5000


def test_lidar_sweep_generates_points_on_ground_and_walls(run_example):
    sweep = run_example("lidar_sweep.py")["sweep"]
    points = pointup.read("dense_sweep.ply").points
    assert len(points) == 8 * len(sweep)
    plane_distances = np.abs(np.hstack([points - [-9, -7, -1.8], points[:, :2] - [14, 10]]))
    assert np.percentile(plane_distances.min(axis=1), 99) < 0.05
    assert np.asarray(Image.open("sweep.png")).std() > 20


def test_lidar_sweep_reads_file(run_example):
    sweep = simulate_sweep(make_street(), firing_count=300)
    pointup.write("street.ply", sweep)
    run_example("lidar_sweep.py", "street.ply")
    assert len(pointup.read("dense_sweep.ply")) == 8 * len(sweep)


def test_classification_learns_generated_classes(run_example, capsys):
    run_example("classification.py", "--train", 8, "--test", 2, "--epochs", 8)
    dense, _, upsampled, control = parse_accuracies(capsys)
    assert min(dense, upsampled, control) >= 25  # chance is 10


def test_classification_reads_modelnet_directory(run_example, capsys):
    for name, shape in {
        "plate": trimesh.creation.box([2, 2, 0.3]),
        "ball": trimesh.creation.icosphere(2),
    }.items():
        for split in ("train", "test"):
            Path("net", name, split).mkdir(parents=True)
            for index in range(2):  # ModelNet has no newline after the magic word
                text = shape.export(file_type="off").replace("OFF\n", "OFF")
                Path("net", name, split, f"{name}_{index}.off").write_text(text)
    variables = run_example("classification.py", "--modelnet", "net", "--epochs", 30)
    assert variables["labels"].tolist() == [0, 0, 1, 1]
    assert parse_accuracies(capsys)[0] == 100


def test_fine_tuning_scores_both_models_on_held_out_mesh(run_example, capfd):
    Path("meshes").mkdir()
    for sides in (5, 6):
        trimesh.creation.cylinder(1, 2, sides).export(f"meshes/{sides}.stl")
    Path("brief.toml").write_text(
        'extends = "fine-tune"\ndata = {machined = 0, organic = 0, scans = 0, wires = 0, own = 1}\n'
        "schedule = {steps = 5, warm_up = 1, validation_batches = 2}\nbuffer.capacity = 16"
    )
    run_example("fine_tuning.py", "meshes", "--model", "fast", "--recipe", "brief.toml")
    before, after = re.findall(
        r"^random +2048 +4 +(?:fast|tuned) +(\S+)", capfd.readouterr().out, re.MULTILINE
    )
    assert 0 < abs(float(after) / float(before) - 1) < 0.1
    start, tuned = (
        load_file(find_model(name).directory / "weights.safetensors") for name in ("fast", "tuned")
    )
    assert np.mean([not np.array_equal(start[name], tuned[name]) for name in start]) > 0.8


def test_differentiable_reduces_loss_through_the_upsampler(run_example):
    losses = run_example("differentiable.py")["losses"]
    assert losses[-1] < 0.5 * losses[0]
