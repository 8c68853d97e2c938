"""Seeded comparison of models on meshes: sample each mesh, upsample the sample, and score the result."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from pointup.api import Upsampler
from pointup.cloud import Array
from pointup.errors import InputError
from pointup.evaluation.metrics import Metrics, average_metrics, evaluate, validate_protocol
from pointup.ops.mesh import Mesh
from pointup.upsampling.config import MIN_POINT_COUNT

MAX_GROUND_TRUTH_POINTS = 1_000_000  # Poisson-disk sampling takes about 2 kB per point


class Setting(NamedTuple):
    """One benchmark configuration. The field names are keys of the command's JSON output."""

    input: str  # "even", "random", or "1%" for even sampling with Gaussian noise of 1% of the radius
    points: int  # in the input
    ratio: float

    @property
    def noise_std(self) -> float:
        return 0 if self.input in ("even", "random") else float(self.input.removesuffix("%")) / 100

    @property
    def output_count(self) -> int:
        return round(self.points * self.ratio)


class Sample(NamedTuple):
    """The data of one mesh in one setting."""

    mesh_name: str
    mesh: Mesh  # in the unit sphere
    setting: Setting
    input_points: Array  # (setting.points, 3)
    ground_truth: Array  # (setting.output_count, 3)


type Predictor = Callable[[Sample], Array]  # returns (setting.output_count, 3) points


class Result(NamedTuple):
    model: str
    setting: Setting
    metrics: Metrics  # means over the meshes


def build_settings(
    inputs: Sequence[str], point_counts: Sequence[int], ratios: Sequence[float]
) -> list[Setting]:
    """Validate and return every combination of the arguments."""
    settings = [*dict.fromkeys(map(Setting._make, product(inputs, point_counts, sorted(ratios))))]
    for setting in settings:
        if not re.fullmatch(r"even|random|\d*\.?\d+%", setting.input):
            raise InputError(
                f"input must be even, random or a noise level such as 0.5%, got {setting.input!r}"
            )
        if not MIN_POINT_COUNT <= setting.points < setting.points * setting.ratio <= MAX_GROUND_TRUTH_POINTS:
            raise InputError(
                f"expected at least {MIN_POINT_COUNT} points, a ratio above 1 and at most"
                f" {MAX_GROUND_TRUTH_POINTS:,} output points, got points={setting.points},"
                f" ratio={setting.ratio:g}"
            )
    return settings


def run_benchmark(
    meshes: Mapping[str, Callable[[], Mesh]],
    models: Mapping[str, Upsampler | Predictor],
    settings: Sequence[Setting],
    protocol: str = "frame",
    seed: int = 0,
    progress: Callable[[float], None] = lambda fraction: None,
    *,
    threads: int | None = None,
    on_sample: Callable[[Sample], None] = lambda sample: None,
) -> list[Result]:
    """Score each of `models` in each of `settings`, averaged over `meshes`, which maps names to loaders.

    A mesh's samples depend only on its name and `seed`, so adding a mesh does not change the others.
    `on_sample` receives each sample before it is scored.
    """
    validate_protocol(protocol)
    scores: dict[tuple[Setting, str], list[Metrics]] = {key: [] for key in product(settings, models)}
    for mesh_index, (name, load_mesh) in enumerate(meshes.items()):
        samples = _sample_mesh(name, load_mesh().normalize_to_unit_sphere(), settings, seed)
        for setting_index, sample in enumerate(samples):
            progress((mesh_index + setting_index / len(settings)) / len(meshes))
            on_sample(sample)
            for model_name, model in models.items():
                if isinstance(model, Upsampler):
                    predicted = model(sample.input_points, sample.setting.ratio, resample=True, seed=seed)
                else:
                    predicted = model(sample)
                metrics = evaluate(predicted, sample.ground_truth, sample.mesh, protocol, threads=threads)
                scores[sample.setting, model_name].append(metrics)
    return [
        Result(model_name, setting, average_metrics(rows, [setting.output_count] * len(rows), protocol))
        for (setting, model_name), rows in scores.items()
    ]


def _sample_mesh(name: str, mesh: Mesh, settings: Sequence[Setting], seed: int) -> Iterator[Sample]:
    """Yield a sample for each of `settings`. Its input and its ground truth are independent."""
    mesh_seed = [seed, zlib.crc32(name.encode(errors="surrogateescape"))]

    @cache
    def sample_even(count: int, is_ground_truth: bool) -> Array:
        return mesh.sample_poisson_disk(
            count, np.random.default_rng([*mesh_seed, count, 1 + is_ground_truth])
        )

    for setting in settings:
        rng = np.random.default_rng([*mesh_seed, setting.points])
        if setting.input == "random":
            points = mesh.sample(setting.points, rng)[0]
        else:
            points = sample_even(setting.points, False)
        noise = rng.normal(0, setting.noise_std, points.shape)
        yield Sample(name, mesh, setting, points + noise, sample_even(setting.output_count, True))
