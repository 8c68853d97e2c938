"""Recipes, and the stages and learning rates that they define."""

import json

import numpy as np
import pytest

import pointup
from pointup.models.registry import RECIPE_FILENAME, find_model, list_bundled_models
from pointup.training.objectives.registry import create_objective
from pointup.training.optimizer import StageScheduler
from pointup.training.recipe import RECIPE_DIRECTORY, load_recipe

SHIPPED_RECIPES = {"default": "default-distilled", "fast": "fast-distilled", "puno": "puno-final"}


def create_scheduler(name):
    recipe = load_recipe(name)
    return StageScheduler(recipe.schedule, create_objective(recipe).stage_weights)


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_bundled_recipe_describes_a_network(path):
    assert sum(p.numel() for p in create_objective(load_recipe(path.stem)).parameters()) > 10_000


@pytest.mark.parametrize("name", list_bundled_models())
def test_shipped_model_matches_its_recipe(name):
    model, recipe = find_model(name), load_recipe(SHIPPED_RECIPES.get(name, name))
    assert (
        type(recipe).model_validate(json.loads((model.directory / RECIPE_FILENAME).read_bytes())["recipe"])
        == recipe
    )
    assert model.architecture == recipe.architecture
    assert {key: model.sizes.get(key, 0) for key in recipe.sizes} == recipe.sizes  # an absent size is off
    assert max(path.stat().st_size for path in model.directory.iterdir()) < 9e6


def test_puno_paper_schedule_is_50_300_and_300_epochs_of_a_cosine():
    scheduler, epoch_steps = create_scheduler("puno-paper"), 1000
    stages = [scheduler.get_stage(epoch * epoch_steps) for epoch in range(650)]
    assert stages == ["displacement"] * 50 + ["patches"] * 300 + ["operator"] * 300
    actual = [scheduler.get_learning_rate(epoch * epoch_steps) for epoch in (0, 5, 10, 50, 60, 350)]
    np.testing.assert_allclose(actual, [1e-4, 5.25e-5, 5e-6, 1e-4, 5e-6, 1e-4])


def test_pu_transformer_paper_rate_decays_in_steps():
    scheduler = create_scheduler("pu-transformer-paper")
    actual = [scheduler.get_learning_rate(epoch * 1078) for epoch in (0, 19, 20, 99)]
    np.testing.assert_allclose(actual, [1e-3, 1e-3, 7e-4, 1e-3 * 0.7**4])


def test_recipe_overrides_its_base_and_its_initial_model(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "puno"\nnetwork.degree = 3')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nnetwork.kernel = "local"')
    expected = load_recipe("puno").sizes | {"degree": 3, "kernel": "local"}
    assert load_recipe(tmp_path / "mine.toml").sizes == expected
    fine_tuning = load_recipe("fine-tune", find_model("default"))
    assert (fine_tuning.sizes, fine_tuning.schedule.steps) == (find_model("default").sizes, 1500)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("schedule.step = 5", r"schedule\.step"),
        ('architecture = "pu-net"', "unknown architecture"),
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "puno"\nnetwork.widths = [32]', r"network\.widths"),
        ('extends = "puno"\nnetwork.heads = 7', "multiple of heads"),
        ("schedule.rate = nan", r"schedule\.rate"),
    ],
)
def test_invalid_recipe_is_rejected_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(pointup.PointupError, match=cause):
        load_recipe(tmp_path / "bad.toml")
