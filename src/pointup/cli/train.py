"""pointup train"""

import sys
from pathlib import Path
from typing import Annotated

from pointup.cli.options import Device
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import print_report, show_progress
from pointup.errors import MissingExtraError


def train(
    recipe: Annotated[
        str,
        Argument(metavar="RECIPE", help="A TOML file, or a bundled recipe such as quick, fine-tune or puno."),
    ],
    output: Annotated[Path, Option(metavar="DIRECTORY", help="Holds the run, and ends as the model.")],
    data: Annotated[
        Path | None,
        Option(metavar="PATH", help="Your meshes, dense scans or HDF5 patches, to train on as well."),
    ] = None,
    initial_model: Annotated[
        str | None, Option("--from", metavar="MODEL", help="A model to fine-tune.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="A surface model to distill, instead of the ground truth.")
    ] = None,
    minutes: Annotated[
        float | None, Option(metavar="M", help="Fit the schedule to this training time instead of its steps.")
    ] = None,
    device: Device = "auto",
    threads: Annotated[int, Option(metavar="N", min=1, help="Threads for the network.")] = 1,
    loaders: Annotated[int, Option(metavar="N", min=0, help="Processes that generate the data.")] = 1,
) -> None:
    """Train a model. The same command resumes from the last checkpoint."""
    try:
        from pointup.models.registry import find_model
        from pointup.training import trainer
        from pointup.training.recipe import load_recipe
    except ImportError as error:
        raise MissingExtraError("training", "train") from error

    model, teacher_model = (find_model(name) if name else None for name in (initial_model, teacher))
    run = trainer.TrainingRun(
        load_recipe(recipe, model), output, data, model, device, threads, loaders, minutes, teacher_model
    )
    with show_progress() as update_progress:
        history = trainer.train(run, update_progress if sys.stderr.isatty() else StatusLogger())
    if history:
        first, *_, last = history
        errors = f"{first.losses['surface']:.4f} to {last.losses['surface']:.4f}"
        print_report(
            f"{output}: {last.step:,} steps in {last.seconds / 60:.1f} min; validation error from {errors}"
        )


class StatusLogger:
    """Prints a line whenever the status changes, for a log file or a pipe, which shows no progress bar."""

    _label = ""

    def __call__(self, label: str, fraction: float) -> None:
        if label != self._label:
            self._label = label
            print(f"{fraction:4.0%} {label}", file=sys.stderr, flush=True)
