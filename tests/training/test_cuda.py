"""Training on a GPU, where each step is a CUDA graph."""

import numpy as np
import pytest
import torch

from pointup.training import trainer
from pointup.training.recipe import load_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMALL = {
    "data": {"machined": 2, "organic": 0, "scans": 0, "wires": 0, "samples": 16384, "validation": 0.5},
    "crops": {"count": 4, "points": 128},
    "buffer": {"capacity": 60},
    "schedule": {"steps": 200, "warm_up": 5, "validate_every": 50, "bfloat16": True, "compile": False},
}


@pytest.mark.parametrize("name", ["fast", "puno", "pu-transformer"])
def test_train_on_cuda_resumes_and_lowers_the_loss(name, tmp_path, monkeypatch):
    def interrupt(label, fraction):
        if fraction > 0.6:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "export_model", lambda network, model: None)
    run = trainer.TrainingRun(
        load_recipe(f"{name}-gpu", changes=[SMALL]), tmp_path, device="cuda", loader_count=0
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train(run, interrupt)
    first, *_, last = history = trainer.train(run, lambda label, fraction: None)
    loss = "patch" if name == "fast" else "chamfer"
    assert last.step == 200
    assert np.isfinite([record.training_loss for record in history[1:]]).all()
    assert last.losses[loss] < 0.9 * first.losses[loss]
