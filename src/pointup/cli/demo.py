"""The `pointup demo` command."""

from pathlib import Path
from typing import Annotated

from pointup.cli.options import Overwrite, Threads
from pointup.cli.parser import Argument
from pointup.cli.terminal import print_report, show_progress

INPUT_POINT_COUNT, UPSAMPLING_RATIO = 3000, 64


def demo(
    output_directory: Annotated[Path, Argument(metavar="[DIRECTORY]")] = Path("pointup-demo"),
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Upsample a generated shape, and render it before and after."""
    from pointup.api import upsample
    from pointup.io.atomic import validate_overwrite
    from pointup.io.registry import write
    from pointup.viewing import view
    from pointup.viewing.knot import make_colored_knot

    names = "sparse.ply", "dense.ply", "picture.png"
    sparse_path, dense_path, image_path = (output_directory / name for name in names)
    for path in (sparse_path, dense_path, image_path):
        validate_overwrite(path, overwrite)
    output_directory.mkdir(parents=True, exist_ok=True)
    with show_progress() as update_progress:
        update_progress("upsampling a knot", 0)
        sparse = make_colored_knot(INPUT_POINT_COUNT)
        dense = upsample(sparse, UPSAMPLING_RATIO, threads=threads)
        write(sparse_path, sparse, overwrite=overwrite)
        write(dense_path, dense, overwrite=overwrite)
        view({"sparse": sparse, "dense": dense}, image_path, threads=threads, overwrite=overwrite)
    print_report(f"{output_directory}: {len(dense):,} points from {len(sparse):,}; see {', '.join(names)}")
