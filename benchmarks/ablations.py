"""Rerun the papers' ablations at small, equal budgets.

    python benchmarks/ablations.py DIRECTORY --meshes MESHES [NAME ...]

Each variant is a shipped recipe with one change, trained into DIRECTORY, where a finished one is reused.
All are scored on the validation shapes; distances are means x 1e-3. The name `memory` measures PUNO's
Table 3 instead.
"""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import process_time

import numpy as np
import torch
from validation import SEED, load_validation_shapes, print_scores

import pointup
from pointup.evaluation.benchmark import Setting, run_benchmark
from pointup.networks.puno import NeuralOperator
from pointup.training.recipe import load_recipe
from pointup.training.trainer import TrainingRun, train

BUDGETS = {
    "puno": {"crops": {"count": 4}, "schedule": {"steps": 1000}, "loss": {"stages": [50, 850, 100]}},
    "pu-transformer": {"crops": {"count": 4}, "schedule": {"steps": 600}},
}
SETTINGS = {"puno": Setting("random", 1024, 16), "pu-transformer": Setting("even", 2048, 4)}
THREE_WIDTHS, FOUR_WIDTHS = [32, 64, 256], [32, 64, 128, 256]
VARIANTS = {
    "puno": {
        "galerkin": {},
        "galerkin-seed-1": {"seed": 1},
        "no-displacement": {"network": {"displacement_width": 0}, "schedule": {"steps": 950}},
        "no-operator": {"network": {"layers": 0}, "schedule": {"steps": 900}},
        "local": {"network": {"kernel": "local"}},
        "linear": {"network": {"degree": 1}},
        "cubic": {"network": {"degree": 3}},
        "frozen-displacement": {"loss": {"joint": False}},
        "dynamic-graph": {"network": {"dynamic_graph": True}},
        "chamfer-alone": {"loss": {"surface_weight": 0}},
    },
    "pu-transformer": {
        "sc-msa-3": {"network": {"widths": THREE_WIDTHS}},
        "msa-3": {"network": {"widths": THREE_WIDTHS, "attention": "msa"}},
        "sc-msa-4": {"network": {"widths": FOUR_WIDTHS}},
        "msa-4": {"network": {"widths": FOUR_WIDTHS, "attention": "msa"}},
        "sc-msa-5": {},
        "msa-5": {"network": {"attention": "msa"}},
        "sc-msa-5-seed-1": {"seed": 1},
        "no-residual": {"network": {"residual": False}},
    },
}


def train_variant(base, name, directory, meshes):
    if not (directory / name / "model.json").exists():
        recipe = load_recipe(base, changes=[BUDGETS[base], VARIANTS[base][name]])
        train(
            TrainingRun(recipe, directory / name, meshes, loader_count=0),
            lambda *progress: None,
        )
    return pointup.Upsampler(directory / name, threads=1)


def get_peak_megabytes():
    """Read the peak resident size on Linux. That of `getrusage` would start from the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure_operator_cost(kernel, ratio):
    """Measure a whole shape of 1,024 points. Run it in a new process, since peak memory never falls."""
    torch.set_num_threads(1)
    operator, coarse = NeuralOperator(kernel, 128, 8, 2, 4), torch.rand(1, 1024 * ratio, 3)
    before, started = get_peak_megabytes(), process_time()
    with torch.inference_mode():
        operator(coarse)
    return {"MB": get_peak_megabytes() - before, "seconds": process_time() - started}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--meshes", type=Path)
    arguments = parser.parse_intermixed_args()
    shapes = load_validation_shapes(arguments.meshes, np.random.default_rng(SEED))
    loaders = {str(index): mesh.normalize_to_unit_sphere for index, mesh in enumerate(shapes)}
    for base, variants in VARIANTS.items():
        names = [name for name in variants if name in (arguments.names or variants)]
        models = {name: train_variant(base, name, arguments.directory, arguments.meshes) for name in names}
        for name, _, metrics in run_benchmark(loaders, models, [SETTINGS[base]]) if models else []:
            print_scores(name, {key: 1e3 * metrics[key] for key in ("cd", "hd", "p2f")})
    if "memory" in (arguments.names or ["memory"]):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for kernel, ratio in [(k, r) for k in ("galerkin", "local", "softmax") for r in (8, 16)]:
                print_scores(
                    f"{kernel} at {ratio}x", pool.submit(measure_operator_cost, kernel, ratio).result()
                )


if __name__ == "__main__":
    main()
