"""From a recipe to a model. One loop trains all three networks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointup.errors import InputError
from pointup.models.registry import ModelSpec
from pointup.training.checkpoint import RunDirectory, ValidationRecord, export_model
from pointup.training.config import Recipe
from pointup.training.cuda_graph import WARM_UP_STEP_COUNT, CapturedStep
from pointup.training.data.augmentation import Batch, augment_crops
from pointup.training.data.dataset import CropDataset, plan_sources, prepare_sources
from pointup.training.distributed import DistributedContext, init_distributed
from pointup.training.growth import transfer_weights, validate_transfer
from pointup.training.objectives.base import Objective
from pointup.training.objectives.registry import create_objective
from pointup.training.optimizer import Optimizer, StageScheduler
from pointup.training.replay_buffer import ReplayBuffer, start_loaders

CALIBRATION_BATCH_FACTOR = 6  # times the validation batches, since calibration estimates a tail quantile
PRUNING_POINT_COUNT = 1 << 15
INITIAL_BATCH_COUNT = 8  # batches' worth of crops in the buffer before the first step

type ProgressCallback = Callable[[str, float], None]  # receives a status label and the completed fraction


@dataclass(frozen=True)
class TrainingRun:
    recipe: Recipe
    output_directory: Path
    data: Path | None = None  # the user's meshes, scans or HDF5 patches
    initial_model: ModelSpec | None = None  # to fine-tune
    device: str = "auto"
    thread_count: int = 1
    loader_count: int = 1  # processes that cut crops; with 0, the training process does
    minutes: float | None = None  # fit the schedule to this much training time, instead of to its steps
    teacher: ModelSpec | None = None  # to distill, instead of fitting the ground truth


def train(run: TrainingRun, progress: ProgressCallback) -> list[ValidationRecord]:
    """Train into the output directory, from its checkpoint if it has one. Return the validation history.

    Each step and each shard has its own seed. So on a CPU, and without `minutes`, a resumed run ends with
    the weights of an uninterrupted one.
    """
    recipe, directory = run.recipe, RunDirectory(run.output_directory)
    torch.set_num_threads(run.thread_count)
    torch.manual_seed(recipe.seed)
    objective = create_objective(recipe, run.initial_model is not None, run.teacher)
    if run.initial_model:
        validate_transfer(run.initial_model, recipe.sizes)
    training_sources, validation_sources = plan_sources(recipe, run.data, directory.cache_directory)
    with init_distributed(run.device) as context, start_loaders(run.loader_count) as create_loader:
        if run.minutes is not None and (context.world_size > 1 or not 0 < run.minutes < math.inf):
            raise InputError(
                f"minutes must be positive and cannot be used with torchrun, got {run.minutes:g}"
            )
        if context.is_main_process:
            directory.initialize(recipe, run.data, run.initial_model, run.minutes, run.teacher)
        context.synchronize()
        sources = [*training_sources, *validation_sources][context.rank :: context.world_size]
        for fraction in prepare_sources(sources):
            progress("reading data", fraction)
        context.synchronize()

        def create_buffer(dataset: CropDataset, capacity: int) -> ReplayBuffer:
            return ReplayBuffer(create_loader(dataset), dataset.get_shard_count(capacity), context.device)

        batch_count = recipe.schedule.validation_batches
        dataset = CropDataset(recipe, validation_sources, objective.even_truth_ratio)
        validation_buffer = create_buffer(dataset, batch_count * recipe.crops.count)
        validation_buffer.fill(dataset.get_shard_count(batch_count * recipe.crops.count))
        torch.manual_seed(recipe.seed)
        batches = [
            _draw_batch(validation_buffer, recipe) for _ in range(CALIBRATION_BATCH_FACTOR * batch_count)
        ]
        if run.initial_model:
            crop_count = PRUNING_POINT_COUNT // recipe.crops.points
            clouds = torch.cat([batch.points for batch in batches])[:crop_count].cpu()
            transfer_weights(run.initial_model, objective.network, recipe.sizes, clouds)

        dataset = CropDataset(recipe, training_sources, objective.even_truth_ratio, context.rank)
        buffer = create_buffer(dataset, recipe.buffer.capacity)
        history = Trainer(run, objective.to(context.device), buffer, batches[:batch_count], context).fit(
            progress
        )

    if not context.is_main_process:
        return []
    progress("exporting", 1.0)
    with torch.compiler.set_stance("force_eager"):
        objective.eval().calibrate(batches)
    network = create_objective(recipe).network  # without compiled submodules, and on the CPU
    network.load_state_dict(objective.network.state_dict())
    export_model(network, ModelSpec(directory.path, recipe.architecture, recipe.sizes, recipe.hasty))
    directory.remove_temporary_files()
    return history


class Trainer:
    def __init__(
        self,
        run: TrainingRun,
        objective: Objective,
        buffer: ReplayBuffer,
        validation_batches: list[Batch],
        context: DistributedContext,
    ) -> None:
        self._run, self._recipe, self._directory = run, run.recipe, RunDirectory(run.output_directory)
        self._objective, self._buffer, self._context = objective, buffer, context
        self._validation_batches = validation_batches
        schedule = run.recipe.schedule
        self._mixed_precision = schedule.bfloat16 and context.has_bfloat16
        self._optimizer = Optimizer(objective.network, schedule.optimiser, self._mixed_precision)
        self._scheduler = StageScheduler(schedule, objective.stage_weights)
        self._step_functions = {stage: self._create_step_function(stage) for stage in objective.stage_weights}
        if schedule.compile and context.device.type == "cuda":
            objective.compile_modules()

    def fit(self, progress: ProgressCallback) -> list[ValidationRecord]:
        network, step_count = self._objective.network, self._recipe.schedule.steps
        if self._directory.checkpoint_path.exists():
            history = self._directory.load_checkpoint(network, self._optimizer)
        else:
            history = [ValidationRecord(0, 0.0, None, self._validate())]
        step, seconds = history[-1].step, history[-1].seconds
        self._fill_buffer(step, block=True)
        first_timed_step = step + WARM_UP_STEP_COUNT + 1  # compilation is not training time

        while (position := self._get_schedule_position(step, seconds)) < step_count:
            first_step, end = step, self._scheduler.get_next_validation_step(position)
            loss_sum = torch.zeros((), device=self._context.device)
            while (position := self._get_schedule_position(step, seconds)) < end:
                start_time = time.monotonic()
                loss_sum += self._run_step(step, position)
                seconds += (time.monotonic() - start_time) * (step >= first_timed_step)
                step += 1
                error = history[-1].losses["surface"]
                label = f"{self._scheduler.get_stage(position)} (validation error {error:.4f})"
                progress(label, (position + 1) / step_count)
            if self._context.is_main_process:
                mean_loss = loss_sum.item() / (step - first_step)
                history.append(ValidationRecord(step, seconds, mean_loss, self._validate()))
                self._directory.save_checkpoint(network, self._optimizer, history)
        return history

    def _get_schedule_position(self, step: int, seconds: float) -> int:
        minutes = self._run.minutes
        return step if minutes is None else int(self._recipe.schedule.steps * seconds / (60 * minutes))

    def _run_step(self, step: int, position: int) -> Tensor:
        # A timed run trains on whatever the loaders have delivered, instead of waiting for them.
        self._fill_buffer(step, block=self._run.minutes is None)
        seed = np.random.SeedSequence([self._recipe.seed, self._context.rank, step]).generate_state(1)[0]
        torch.manual_seed(int(seed))
        self._optimizer.learning_rate.fill_(self._scheduler.get_learning_rate(position))
        return self._step_functions[self._scheduler.get_stage(position)]()

    def _fill_buffer(self, step: int, block: bool) -> None:
        crops, buffer = self._recipe.crops, self._recipe.buffer
        crop_count = crops.count * (INITIAL_BATCH_COUNT + step / buffer.reuse)
        self._buffer.fill(math.ceil(crop_count / buffer.crops_per_surface), block)

    def _create_step_function(self, stage: str) -> Callable[[], Tensor]:
        run_step = partial(self._optimize, stage)
        is_capturable = self._context.device.type == "cuda" and self._context.world_size == 1
        return CapturedStep(run_step) if is_capturable else run_step

    def _optimize(self, stage: str) -> Tensor:
        loss = self._objective(_draw_batch(self._buffer, self._recipe), stage, self._mixed_precision)
        self._optimizer.step(loss)
        return loss.detach()

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        torch.manual_seed(0)
        objective, stage = self._objective.eval(), [*self._objective.stage_weights][-1]
        with torch.compiler.set_stance("force_eager"):
            results = [objective.compute_losses(batch, stage, False) for batch in self._validation_batches]
        objective.train()
        losses = {name: float(np.mean([result[name].item() for result in results])) for name in results[0]}
        if not math.isfinite(losses["surface"]):
            raise InputError(f"training diverged; lower schedule.rate={self._recipe.schedule.rate:g}")
        return losses


def _draw_batch(buffer: ReplayBuffer, recipe: Recipe) -> Batch:
    return augment_crops(buffer.sample(recipe.crops.count), recipe.crops)
