"""A model directory and a recipe that release 0.1.0 wrote still load, upsample and fine-tune."""

import json
from pathlib import Path

import numpy as np
import pytest
from shapes import SPHERE

import pointup
from pointup.models.registry import find_model
from pointup.models.torch_backend import load_network
from pointup.training import trainer
from pointup.training.recipe import load_recipe

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"


def test_format_1_model_upsamples():
    assert json.loads((FIXTURE_DIRECTORY / "model/model.json").read_text())["format"] == 1
    dense = pointup.upsample(SPHERE.sample_even(500), model=FIXTURE_DIRECTORY / "model")
    assert len(dense) == 2000
    assert SPHERE.compute_distance(dense).mean() < 0.05 * SPHERE.compute_spacing(500)


def test_format_1_recipe_resolves_to_the_stored_values():
    actual = load_recipe(FIXTURE_DIRECTORY / "recipe.toml").model_dump(mode="json")
    for key, expected in json.loads((FIXTURE_DIRECTORY / "model/recipe.json").read_text())["recipe"].items():
        assert (
            {name: actual[key][name] for name in expected} if type(expected) is dict else actual[key]
        ) == expected


@pytest.mark.parametrize("adds_heads", [False, True])
def test_format_1_model_fine_tunes(tmp_path, monkeypatch, adds_heads):
    model, weights = find_model(FIXTURE_DIRECTORY / "model"), {}
    heads = {"outlier_head": True, "uncertainty_head": True} if adds_heads else {}
    changes = {"network": heads, "schedule": {"steps": 5, "rate": 1e-3}}
    recipe = load_recipe(FIXTURE_DIRECTORY / "recipe.toml", model, [changes])
    monkeypatch.setattr(trainer, "export_model", lambda network, model: weights.update(network.state_dict()))
    trainer.train(trainer.TrainingRun(recipe, tmp_path, None, model, loader_count=0), lambda *progress: None)
    name = "embedding.point.0.weight"
    assert 0 < np.abs((weights[name] - load_network(model).state_dict()[name]).numpy()).max() < 0.01
    assert ("operator.uncertainty.weight" in weights) == adds_heads
