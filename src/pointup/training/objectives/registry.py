"""The objective for each kind of recipe."""

from pointup.errors import InputError
from pointup.models.registry import ModelSpec
from pointup.models.torch_backend import load_network
from pointup.networks.surface import SurfaceNetwork
from pointup.training.config import PunoRecipe, Recipe, SurfaceRecipe, TransformerRecipe
from pointup.training.objectives.base import Objective
from pointup.training.objectives.distillation import DistillationObjective
from pointup.training.objectives.patches import PunoObjective, TransformerObjective
from pointup.training.objectives.surface import SurfaceObjective


def create_objective(
    recipe: Recipe, fine_tuning: bool = False, teacher: ModelSpec | None = None
) -> Objective:
    """Create the objective with a newly initialized network of the recipe's sizes."""
    if teacher:
        network = load_network(teacher)
        if not (isinstance(recipe, SurfaceRecipe) and isinstance(network, SurfaceNetwork)):
            raise InputError(
                "--teacher requires two surface networks,"
                f" got {recipe.architecture!r} and the teacher {teacher.architecture!r}"
            )
        return DistillationObjective(recipe, network)
    if isinstance(recipe, PunoRecipe):
        return PunoObjective(recipe, fine_tuning)
    if isinstance(recipe, TransformerRecipe):
        return TransformerObjective(recipe)
    assert isinstance(recipe, SurfaceRecipe)
    return SurfaceObjective(recipe)
