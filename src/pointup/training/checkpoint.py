"""The directory of a run: its settings, checkpoint and loss curves. It ends as a model directory."""

import csv
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from pointup.errors import ModelError, WriteError
from pointup.io.atomic import write_atomically
from pointup.models.registry import RECIPE_FILENAME, SPEC_FILENAME, WEIGHTS_FILENAME, ModelSpec
from pointup.training.config import Recipe
from pointup.training.optimizer import Optimizer


class ValidationRecord(NamedTuple):
    step: int  # completed steps
    seconds: float  # of training
    training_loss: float | None  # mean since the previous record
    losses: dict[str, float]  # on the validation batches


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def cache_directory(self) -> Path:
        return self.path / "surfaces"

    def initialize(
        self,
        recipe: Recipe,
        data: Path | None,
        initial_model: ModelSpec | None,
        minutes: float | None,
        teacher: ModelSpec | None,
    ) -> None:
        """Create the directory, or accept one that holds an unfinished run with the same settings."""
        settings_path = self.path / RECIPE_FILENAME
        settings = {
            "recipe": recipe.model_dump(mode="json"),
            "data": data and data.resolve().name,
            "from": initial_model and initial_model.directory.resolve().name,
            "teacher": teacher and teacher.directory.resolve().name,
            "minutes": minutes,
        }
        if (self.path / SPEC_FILENAME).exists():
            raise WriteError(f"{self.path}: already holds a finished model; choose another directory")
        if settings_path.exists():
            if not _is_subset(json.loads(settings_path.read_bytes()), settings):
                raise WriteError(
                    f"{self.path}: holds a run with another recipe or data; choose another directory"
                )
        elif self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise WriteError(f"{self.path}: exists and is not an empty directory")
        self.path.mkdir(parents=True, exist_ok=True)
        with write_atomically(settings_path) as temporary_path:
            temporary_path.write_text(json.dumps(settings, indent=2) + "\n")

    def save_checkpoint(
        self, network: nn.Module, optimizer: Optimizer, history: list[ValidationRecord]
    ) -> None:
        tensors = network.state_dict() | optimizer.state_dict()
        with write_atomically(self.checkpoint_path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"history": json.dumps(history)}))
        names = list(history[-1].losses)
        with (self.path / "curves.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["step", "seconds", "training", *names])
            for step, seconds, training_loss, losses in history:
                values = training_loss, *map(losses.get, names)
                writer.writerow([step, round(seconds), *(value and f"{value:.5f}" for value in values)])

    def load_checkpoint(self, network: nn.Module, optimizer: Optimizer) -> list[ValidationRecord]:
        try:
            tensors = load_file(self.checkpoint_path)
            network.load_state_dict({name: tensors.pop(name) for name in network.state_dict()})
            optimizer.load_state_dict(tensors)
            file: Any = safe_open(self.checkpoint_path, "pt")
            return [ValidationRecord(*record) for record in json.loads(file.metadata()["history"])]
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise ModelError(f"{self.checkpoint_path} is corrupt; delete it to restart the run") from error

    def remove_temporary_files(self) -> None:
        self.checkpoint_path.unlink()
        shutil.rmtree(self.cache_directory, ignore_errors=True)  # only dense scans create it


def export_model(network: nn.Module, model: ModelSpec) -> None:
    """Write the weights of a CPU `network`, and the description."""
    (model.directory / SPEC_FILENAME).unlink(missing_ok=True)
    (model.directory / WEIGHTS_FILENAME).write_bytes(save(network.state_dict()))
    model.save()  # last, so that a directory with a description is complete


def _is_subset(stored: Any, current: Any) -> bool:
    """Compare nested settings, ignoring keys that were added after `stored` was written."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(key in current and _is_subset(value, current[key]) for key, value in stored.items())
    return bool(stored == current)
