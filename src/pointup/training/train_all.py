"""Train every model on one GPU, within a time budget.

    python -m pointup.training.train_all OUTPUT_DIRECTORY --data MESHES

Each model has its own process. All start at once, so that their compilation overlaps the first model's
training, and then they use the device in turn. The surface models start from the shipped weights. The same
command resumes.
"""

import argparse
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from multiprocessing.synchronize import Event
from pathlib import Path

from pointup.models.registry import SPEC_FILENAME, find_model
from pointup.training.cuda_graph import WARM_UP_STEP_COUNT
from pointup.training.recipe import Tables, load_recipe
from pointup.training.trainer import TrainingRun, train

# Fractions of the training time. The first model needs no compilation, so the device starts at once.
TIME_FRACTIONS = {"pu-transformer": 0.08, "fast": 0.04, "default": 0.23, "large": 0.53, "puno": 0.12}
DEFAULT_MINUTES = 20  # start-up, validation and export add about two


def train_models(
    output_directory: Path,
    data: Path | None,
    minutes: Mapping[str, float],
    loader_count: int,
    changes: Sequence[Tables] = (),
) -> list[str]:
    """Train the GPU recipe of each name in `minutes` for that long. Return the names that failed."""
    context = multiprocessing.get_context("spawn")
    jobs = {}
    for name, duration in minutes.items():
        if not (output_directory / name / SPEC_FILENAME).exists():
            recipe = load_recipe(f"{name}-gpu", changes=changes)
            initial_model = find_model(name) if recipe.architecture == "surface" else None
            run = TrainingRun(
                recipe,
                output_directory / name,
                data,
                initial_model,
                loader_count=loader_count,
                minutes=duration,
            )
            events = context.Event(), context.Event()
            jobs[name] = context.Process(target=_train_in_turn, args=(run, *events)), *events
            jobs[name][0].start()
    for process, device_granted, device_released in jobs.values():
        device_granted.set()
        while process.is_alive() and not device_released.wait(0.2):
            pass
    for process, *_ in jobs.values():
        process.join()
    return [name for name, (process, *_) in jobs.items() if process.exitcode]


def _train_in_turn(run: TrainingRun, device_granted: Event, device_released: Event) -> None:
    step_count, last_label = 0, ""

    def report_progress(label: str, fraction: float) -> None:
        nonlocal step_count, last_label
        if label != last_label:
            print(f"{run.output_directory.name}: {fraction:.0%} {label}", flush=True)
        step_count, last_label = step_count + (label != "reading data"), label
        if label == "exporting":
            device_released.set()
        elif step_count == WARM_UP_STEP_COUNT + 1:
            device_granted.wait()

    train(run, report_progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--data", type=Path, help="meshes, as for `pointup train`")
    parser.add_argument("--minutes", type=float, default=DEFAULT_MINUTES, help="of training, in total")
    parser.add_argument("--loaders", type=int, default=max((os.cpu_count() or 1) - 2, 1))
    arguments = parser.parse_args()
    minutes = {name: round(fraction * arguments.minutes, 3) for name, fraction in TIME_FRACTIONS.items()}
    if failed := train_models(arguments.output_directory, arguments.data, minutes, arguments.loaders):
        raise SystemExit(f"training failed for {', '.join(failed)}")


if __name__ == "__main__":
    main()
