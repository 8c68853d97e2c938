"""Every parameter receives a gradient, and a training step never reads a value from its device."""

import numpy as np
import pytest
import torch
from shapes import SPHERE
from torch.utils._python_dispatch import TorchDispatchMode

from pointup.errors import InputError
from pointup.models.registry import find_model
from pointup.training.data.augmentation import augment_crops
from pointup.training.data.crops import Crop, RawCrop, Sampling, cut_crop, pack_crop
from pointup.training.data.csg_shapes import generate_csg_shape
from pointup.training.data.scanner import simulate_scan
from pointup.training.data.user_data import estimate_ground_truth
from pointup.training.objectives.registry import create_objective
from pointup.training.optimizer import Optimizer
from pointup.training.recipe import load_recipe

NORMS = ("none", "batch", "layer")
FUSION_INPUTS = ("none", "offsets")
VARIANTS = [
    *(("puno", {"kernel": kernel}) for kernel in ("galerkin", "local", "softmax")),
    *(("puno", {"degree": degree}) for degree in (1, 3)),
    ("puno", {"displacement_width": 0}),
    ("puno", {"layers": 0}),
    ("puno", {"refinement_width": 16}),
    ("puno", {"aligned": True, "dynamic_graph": False}),
    *(("pu-transformer", {"norms": [first, second]}) for first in NORMS for second in NORMS),
    *(("pu-transformer", {"geometry": a, "features": b}) for a in FUSION_INPUTS for b in FUSION_INPUTS),
    ("pu-transformer", {"attention": "msa", "widths": [32, 64, 256]}),
    ("pu-transformer", {"aligned": True, "residual": True, "widths": [32, 64, 128, 256]}),
]
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "_linalg_eigh"}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def load_small_recipe(name, **network):
    return load_recipe(name, changes=[{"network": network, "crops": {"points": 64, "truth": 10}}])


def create_batch(recipe, raw_crops=None):
    truths = [estimate_ground_truth(SPHERE.sample_random(640, np.random.default_rng(i))) for i in range(2)]
    raw_crops = raw_crops or [RawCrop(truth[:64, :3], truth, Sampling.EVEN) for truth in truths]
    crops = [pack_crop(crop, recipe.crops, None) for crop in raw_crops]
    stacked = Crop(*(torch.from_numpy(np.stack(values)) for values in zip(*crops, strict=True)))
    return augment_crops(stacked, recipe.crops)


def find_trained_parameters(objective, batch, stage):
    objective.zero_grad()
    objective(batch, stage, False).backward()
    return {name for name, p in objective.network.named_parameters() if p.grad is not None and p.grad.any()}


@pytest.mark.parametrize(("name", "network"), VARIANTS, ids=str)
def test_patch_objective_trains_every_parameter(name, network):
    recipe = load_small_recipe(f"{name}-paper", **network)
    objective, batch = create_objective(recipe), create_batch(recipe)
    actual = set().union(*(find_trained_parameters(objective, batch, s) for s in objective.stage_weights))
    assert actual == dict(objective.network.named_parameters()).keys()


def test_puno_stage_trains_only_its_submodule():
    recipe = load_small_recipe("puno-paper")
    objective, batch = create_objective(recipe), create_batch(recipe)
    actual = [
        {name.split(".")[0] for name in find_trained_parameters(objective, batch, stage)}
        for stage in objective.stage_weights
    ]
    assert actual == [{"displacement"}, {"mapping"}, {"operator"}]


@pytest.mark.parametrize(("name", "teacher"), [("quick", None), ("large-gpu", None), ("large-gpu", "fast")])
def test_surface_objective_trains_every_parameter(name, teacher):
    rng, recipe = np.random.default_rng(0), load_recipe(name)
    crop = cut_crop(simulate_scan(rng, [generate_csg_shape]).astype(np.float32), recipe.crops, rng)
    objective = create_objective(recipe, teacher=teacher and find_model(teacher))
    actual = find_trained_parameters(objective, create_batch(recipe, [crop]), "training")
    assert actual == dict(objective.network.named_parameters()).keys()


def test_distillation_errors_vanish_for_the_teacher_itself():
    teacher = find_model("fast")
    recipe = load_recipe("fine-tune", teacher, [{"crops": {"points": 64, "truth": 10}}])
    objective, batch = create_objective(recipe, teacher=teacher), create_batch(recipe)
    untrained = objective.compute_losses(batch, "training", False)
    objective.network.load_state_dict(objective.teacher.state_dict())
    actual = objective.compute_losses(batch, "training", False)
    for name in ("surface", "foot", "worst", "normal", "patch", "area"):
        assert actual[name] < 1e-5 < untrained[name]
    assert objective.eval().compute_losses(batch, "training", False)["surface"] > 1e-4  # the ground truth's


@pytest.mark.parametrize(("name", "teacher"), [("puno", "default"), ("quick", "puno")])
def test_create_objective_rejects_distillation_of_a_patch_network(name, teacher):
    with pytest.raises(InputError, match="two surface networks"):
        create_objective(load_recipe(name), teacher=find_model(teacher))


@pytest.mark.parametrize(
    ("name", "teacher"),
    [("large-gpu", None), ("default-gpu", "large"), ("puno-gpu", None), ("pu-transformer-gpu", None)],
)
def test_training_step_has_no_synchronizing_operator(name, teacher):
    operators = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    recipe = load_small_recipe(name)
    objective = create_objective(recipe, teacher=teacher and find_model(teacher))
    optimizer = Optimizer(objective.network, "muon", False)
    with OperatorRecorder():
        for stage in objective.stage_weights:
            optimizer.step(objective(create_batch(recipe), stage, False))
    assert "_fused_adam_" in operators
    assert not operators & SYNCHRONIZING_OPERATORS
