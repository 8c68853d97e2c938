"""Finding and describing models.

A model is a directory with a JSON description, safetensors weights and the recipe that trained them.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointup.errors import InputError, ModelError

# Format 2 adds optional network arguments, so a model of format 1 loads as it is.
FORMAT_VERSION = 2
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
SPEC_FILENAME, WEIGHTS_FILENAME, RECIPE_FILENAME = "model.json", "weights.safetensors", "recipe.json"
ARCHITECTURES = ("surface", "puno", "pu-transformer")
DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class ModelSpec:
    directory: Path
    architecture: str
    sizes: dict[str, Any]  # the arguments of the network
    hasty: bool = False  # generated points get one short refinement step instead of two

    @property
    def is_patch_based(self) -> bool:
        """Whether it is PUNO or PU-Transformer, which run in PyTorch on patches of a cloud."""
        return self.architecture != "surface"

    @property
    def stages(self) -> list[str]:
        """The submodules that a backend runs separately, in the order that they run."""
        if self.is_patch_based:
            return []
        return ["embedding", *(f"exchanges.{i}" for i in range(self.sizes["rounds"])), "patches", "operator"]

    def save(self) -> None:
        spec = {
            "format": FORMAT_VERSION,
            "architecture": self.architecture,
            "sizes": self.sizes,
            "hasty": self.hasty,
        }
        (self.directory / SPEC_FILENAME).write_text(json.dumps(spec, indent=2) + "\n")


def list_bundled_models() -> list[str]:
    return sorted(path.parent.name for path in WEIGHTS_DIRECTORY.glob(f"*/{SPEC_FILENAME}"))


def find_model(name_or_path: str | Path) -> ModelSpec:
    """Read the description of a bundled model or a model directory, and check that its files exist."""
    bundled = list_bundled_models()
    directory = WEIGHTS_DIRECTORY / name_or_path if name_or_path in bundled else Path(name_or_path)
    if not (directory / SPEC_FILENAME).is_file():
        raise ModelError(
            f"unknown model {str(name_or_path)!r}: expected {', '.join(bundled)} or a model directory"
        )
    try:
        spec = json.loads((directory / SPEC_FILENAME).read_bytes())
        if spec["format"] > FORMAT_VERSION or spec["architecture"] not in ARCHITECTURES:
            raise ModelError(f"{directory}: this model (format {spec['format']}) needs a newer pointup")
        model = ModelSpec(directory, spec["architecture"], spec["sizes"], spec.get("hasty", False))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"{directory / SPEC_FILENAME} is corrupt ({error!r})") from error
    if not (directory / WEIGHTS_FILENAME).is_file():
        raise ModelError(
            f"{directory}: the model is missing {WEIGHTS_FILENAME}; copy it from the training output"
        )
    return model


def validate_device(device: str) -> None:
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}: expected one of {', '.join(DEVICES)}")
