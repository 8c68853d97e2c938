"""Fine-tune a model on your own meshes, and score it on some that it was not trained on.

python examples/fine_tuning.py MESHES [--model fast] [--recipe fine-tune]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from pointup.training.data.user_data import split_files
from pointup.training.recipe import load_recipe


def run_pointup(*arguments):
    subprocess.run([sys.executable, "-m", "pointup", *arguments], check=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("meshes", type=Path, help="a directory of two or more")
parser.add_argument("--model", default="default")
parser.add_argument("--recipe", default="fine-tune")
options = parser.parse_args()

run_pointup("train", options.recipe, "--from", options.model, "--data", options.meshes, "--output", "tuned")

_, validation_files = split_files(options.meshes, load_recipe(options.recipe).data.validation)
for mesh, *_ in validation_files.values():
    print(mesh, flush=True)
    run_pointup(
        "benchmark", mesh, "--model", options.model, "--model", "tuned", "--input", "random", "--ratio", "4"
    )
