"""The documentation's commands, snippets, links and recipes agree with the code."""

import re
import shlex
import shutil
import struct
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import trimesh
from shapes import SPHERE
from street import make_street, simulate_sweep

import pointup
from pointup.cli.app import main
from pointup.training import recipe
from pointup.training.config import PunoRecipe, SurfaceRecipe, TransformerRecipe

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SHORT_RECIPE = {
    "data": {"machined": 1, "organic": 0, "scans": 0, "wires": 0, "own": 1},
    "crops": {"count": 2},
    "schedule": {"steps": 2, "validation_batches": 1},
}


def find_code_blocks(page, language):
    fenced = re.findall(r"```(\w*)\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)
    return [text for tag, text in fenced if tag == language]


def find_commands(page):
    """Return the page's commands, except those that need a cluster, which is tested separately."""
    lines = [line for block in find_code_blocks(page, "") for line in block.splitlines()]
    return [line for line in lines if line.startswith("pointup ") and "--scheduler" not in line]


@pytest.fixture
def working_directory(page, tmp_path, monkeypatch):
    """Change to a directory that holds the input files that the page names."""
    if page == "meshing.md":
        pytest.importorskip("open3d", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    for directory in ("meshes", "inputs", "outputs", "truths", "sparse/0", "tiles"):
        Path(directory).mkdir(parents=True)
    for name in (
        "scan.laz",
        "big.laz",
        "inputs/ball.xyz",
        "outputs/ball.xyz",
        "truths/ball.xyz",
        "tiles/a.laz",
    ):
        pointup.write(name, SPHERE.sample_even(100))
    trimesh.creation.icosphere().export("meshes/ball.off")
    records = [
        struct.pack("<Q3d3BdQ", i, *point, 9, 9, 9, 0.5, 0) for i, point in enumerate(SPHERE.sample_even(100))
    ]
    Path("sparse/0/points3D.bin").write_bytes(b"".join([struct.pack("<Q", len(records)), *records]))
    if page in ("sweeps.md", "jobs.md"):
        pointup.write("sweep.bin", simulate_sweep(make_street(), firing_count=300))
        pointup.write("in_map.ply", pointup.read("sweep.bin").points + np.array([12.5, -3, 1.8]))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_snippets_run_and_write_files(page, working_directory):
    before = set(working_directory.iterdir())
    exec("".join(find_code_blocks(page, "python")), {})
    assert max(path.stat().st_size for path in set(working_directory.iterdir()) - before) > 1000


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)])
def test_commands_succeed(page, working_directory, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: True)
    monkeypatch.setattr("tempfile.tempdir", str(working_directory))
    monkeypatch.setattr(recipe, "load_recipe", partial(recipe.load_recipe, changes=[SHORT_RECIPE]))
    for line in find_commands(page):
        arguments = shlex.split(line, comments=True)[1:]
        if arguments[0] == "upsample":
            Path(arguments[2]).unlink(missing_ok=True)  # two examples may name the same output
        elif "dense.laz" in arguments and not Path("dense.laz").exists():
            shutil.copy("scan.laz", "dense.laz")
        assert main(arguments) == 0, line


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_documented_recipes_match_defaults(tmp_path):
    full_recipe, ablation = find_code_blocks("training.md", "toml")
    assert tomllib.loads(full_recipe) == SurfaceRecipe().model_dump(mode="json", exclude_none=True)
    (tmp_path / "ablation.toml").write_text(ablation)
    assert recipe.load_recipe(tmp_path / "ablation.toml").sizes["kernel"] == "local"
    for text, recipe_class in zip(
        find_code_blocks("papers.md", "toml"), [PunoRecipe, TransformerRecipe], strict=True
    ):
        documented = tomllib.loads(text)
        assert documented == recipe_class(architecture=documented["architecture"]).model_dump(
            mode="json", include=set(documented)
        )
