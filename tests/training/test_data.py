"""Generated shapes, meshes, dense scans and HDF5 patches all give batches that lie on their surfaces."""

import zipfile

import DracoPy
import h5py
import numpy as np
import pytest
import torch
import trimesh
from shapes import SPHERE, compute_distances, compute_nn_distance_cv

import pointup
from pointup.training.data.augmentation import Batch, augment_crops
from pointup.training.data.dataset import CropDataset, plan_sources, prepare_sources
from pointup.training.data.user_data import find_files, split_files
from pointup.training.recipe import load_recipe
from pointup.training.replay_buffer import ReplayBuffer, ShardLoader

USER_DATA_ONLY = {"machined": 0, "organic": 0, "scans": 0, "own": 2, "samples": 20_000, "validation": 0.3}
CLEAN_CROPS = {"thickets": 0, "voxels": 0, "noisy": 0, "with_outliers": 0, "points": 256}


def load_example(data, directory, crops=None, **data_config):
    """Return the training sources, the validation sources, and one augmented crop as arrays."""
    changes = {"data": USER_DATA_ONLY | data_config, "crops": CLEAN_CROPS | (crops or {})}
    recipe = load_recipe("quick", changes=[changes, {"buffer": {"crops_per_surface": 1}}])
    training, validation = plan_sources(recipe, data, directory / "surfaces")
    list(prepare_sources(training + validation))
    buffer = ReplayBuffer(ShardLoader(CropDataset(recipe, training, None), None, 0), 1, torch.device("cpu"))
    buffer.fill(1)
    torch.manual_seed(0)
    batch = augment_crops(buffer.sample(1), recipe.crops)
    return training, validation, Batch(*(values[0].numpy() for values in batch))


def write_patches(path, patch_count=6):
    with h5py.File(path, "w") as file:
        for size in (256, 1024):
            patches = [SPHERE.sample_even(size, index) * (index + 1) for index in range(patch_count)]
            file[f"poisson_{size}"] = np.float32(patches)


def write_archive(path, names):
    sphere = trimesh.creation.icosphere()
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, DracoPy.encode(sphere.vertices, sphere.faces))


def test_shapenet_layout_is_split_within_each_category(tmp_path):
    for category in ("02691156", "03001627"):
        for shape in ("1a04e3", "1a6f61"):
            (directory := tmp_path / "ShapeNet" / category / shape / "models").mkdir(parents=True)
            trimesh.creation.icosphere().export(directory / "model_normalized.obj")
            (directory / "model_normalized.json").write_text("{}")
            (directory / "._model_normalized.obj").write_bytes(b"\0\5\26\7")
    training, validation, crop = load_example(tmp_path / "ShapeNet", tmp_path)
    assert {source.path.parts[-4] for source in training} == {"02691156", "03001627"}
    assert not {source.path for source in training} & {source.path for source in validation}
    assert compute_distances(crop.points, crop.ground_truth[:, :3]).max() < 1e-6


def test_draco_archive_is_drawn_by_category_weight(tmp_path):
    write_archive(
        tmp_path / "meshes.zip", [f"{kind}/{i}.drc" for kind in ("cad", "organic") for i in range(3)]
    )
    options = {"own": 8, "category_weights": {"cad": 3}}
    training, validation, crop = load_example(tmp_path / "meshes.zip", tmp_path, **options)
    assert sorted(source.path.parent.name for source in training) == ["cad"] * 6 + ["organic"] * 2
    assert not {source.path for source in training} & {source.path for source in validation}
    assert compute_distances(crop.points, crop.ground_truth[:, :3]).max() < 1e-6


def test_georeferenced_dense_scans_give_normals_and_areas(tmp_path):
    (tmp_path / "scans").mkdir()
    plane = np.random.default_rng(0).random((30_000, 3)) * [50, 50, 0] + [500_000, 4_000_000, 100]
    for name in ("a.laz", "b.ply"):
        pointup.write(tmp_path / "scans" / name, plane)
    *_, crop = load_example(tmp_path / "scans", tmp_path, {"even": 1})
    assert np.abs((crop.points - crop.points[0]) @ crop.ground_truth[0, 3:6]).max() < 1e-4
    assert compute_nn_distance_cv(crop.points) < 0.15
    assert 0.5 < crop.ground_truth[:, 6].sum() / np.pi < 1.1  # the crop is in the unit sphere


@pytest.mark.parametrize(("even", "expected_cv"), [(1, (0, 0.15)), (0, (0.25, 1))])
def test_hdf5_patches_give_even_or_random_inputs_on_their_ground_truth(tmp_path, even, expected_cv):
    write_patches(tmp_path / "patches.h5")
    training, validation, crop = load_example(tmp_path / "patches.h5", tmp_path, {"even": even})
    assert not set(training[0].indices) & set(validation[0].indices)
    positions = np.unique(crop.ground_truth[:, :3], axis=0)
    assert (len(np.unique(crop.points, axis=0)), len(positions)) == (256, 1024)
    center = np.linalg.lstsq(np.c_[2 * positions, np.ones(1024)], (positions**2).sum(1))[0][:3]
    assert np.ptp(np.linalg.norm([*crop.points, *positions] - center, axis=1)) < 1e-5
    assert expected_cv[0] < compute_nn_distance_cv(crop.points) < expected_cv[1]


def test_wire_scene_has_thin_structures_above_its_terrain(tmp_path):
    *_, crop = load_example(None, tmp_path, wires=1)
    assert crop.points.shape == (256, 3)
    assert compute_distances(crop.points, crop.ground_truth[:, :3]).max() < 2 * crop.spacing
    assert np.ptp(crop.points[:, 2]) > 3 * crop.spacing


def test_small_objects_are_two_separate_shapes(tmp_path):
    *_, crop = load_example(None, tmp_path, {"small_objects": 1, "even": 1}, machined=1)
    assert (crop.points[:, 0] > 0).sum() == 128
    assert np.abs(crop.points[:, 0]).min() > 0.2


def test_augmentation_adds_the_configured_noise_and_outliers(tmp_path):
    crops = {"even": 1, "noisy": 1, "noise": [0.1, 0.1], "with_outliers": 1}
    crops |= {"outlier_fraction": [0.2, 0.2], "outlier_distance": [5, 5]}
    *_, crop = load_example(None, tmp_path, crops, machined=1)
    displacements = compute_distances(crop.points, crop.clean_points) / crop.spacing
    assert crop.outlier_mask.mean() == pytest.approx(0.2, abs=0.07)
    assert displacements[~crop.outlier_mask].mean() == pytest.approx(0.16, rel=0.1)  # of a 3D Gaussian
    assert displacements[crop.outlier_mask].mean() > 2


def test_find_files_ignores_test_meshes_beside_hdf5_patches(tmp_path):
    write_patches(tmp_path / "train.h5", patch_count=2)
    trimesh.creation.box().export(tmp_path / "test.off")
    assert find_files(tmp_path) == [tmp_path / "train.h5"]


def test_split_files_puts_each_file_in_one_split(tmp_path):
    paths = [
        tmp_path / kind / f"{i}.obj" for kind, count in (("chairs", 30), ("bones", 4)) for i in range(count)
    ]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    training, validation = split_files(tmp_path, 0.1)
    assert training.keys() == validation.keys() == {"chairs", "bones"}
    assert sorted(path for group in (*training.values(), *validation.values()) for path in group) == sorted(
        paths
    )


def test_unusable_data_is_rejected_with_its_cause(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("text.h5", "text.zip"):
        (tmp_path / name).write_text("plain text")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["data"] = np.zeros((4, 256, 3))
    write_archive(tmp_path / "other.zip", ["a.obj"])
    write_archive(tmp_path / "corrupt.zip", ["a.drc"])
    with zipfile.ZipFile(tmp_path / "corrupt.zip", "a") as archive:
        archive.writestr("b.drc", "plain text")
    (tmp_path / "small").mkdir()
    for name in ("a.ply", "b.ply"):
        pointup.write(tmp_path / "small" / name, SPHERE.sample_even(100))
    for name, cause in [
        ("absent", "no such file"),
        ("empty", "holds no HDF5"),
        ("text.h5", "not a readable HDF5"),
        ("text.zip", "not a readable zip"),
        ("other.zip", r"holds no \.drc meshes"),
        ("corrupt.zip", r"b\.drc: not a readable Draco"),
        ("other.h5", "needs poisson_256"),
        ("small", "needs 16,384 points"),
        ("small/a.ply", "two or more files"),
    ]:
        with pytest.raises(pointup.PointupError, match=cause):
            load_example(tmp_path / name, tmp_path)
