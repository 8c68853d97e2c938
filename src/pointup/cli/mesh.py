"""The `pointup mesh` command."""

from pathlib import Path
from typing import Annotated

from pointup.cli.options import Columns, Overwrite, Threads
from pointup.cli.parser import Argument, Option
from pointup.cli.signals import exit_on_signal
from pointup.cli.terminal import print_report, show_progress


def mesh(
    input_path: Annotated[Path, Argument(metavar="INPUT", help="A point cloud.")],
    output_path: Annotated[Path, Argument(metavar="OUTPUT", help="A .ply, .obj, .off, .stl or .glb file.")],
    method: Annotated[
        str, Option(metavar="poisson|ball", help="A smooth surface, or triangles between the points.")
    ] = "poisson",
    fill_holes: Annotated[
        bool, Option("--fill-holes", help="Keep the Poisson surface where there are no points.")
    ] = False,
    threads: Threads = None,
    columns: Columns = None,
    overwrite: Overwrite = False,
) -> None:
    """Reconstruct a triangle mesh, in the cloud's coordinates and colors."""
    from pointup.io.atomic import lock_output
    from pointup.io.mesh import validate_mesh_output, validate_mesh_precision, write_mesh
    from pointup.io.registry import read
    from pointup.meshing.reconstruction import reconstruct, validate_meshing_options

    validate_mesh_output(output_path, overwrite, input_path)
    validate_meshing_options(method, fill_holes)
    with lock_output(output_path), show_progress() as update_progress:
        update_progress(f"reading {input_path.name}", 0)
        cloud = read(input_path, columns=columns)
        validate_mesh_precision(output_path, cloud.points)
        update_progress(f"meshing {input_path.name}", 0.1)
        with exit_on_signal(output_path):  # Open3D holds the GIL, so Python's signal handlers would wait
            surface = reconstruct(cloud, method, fill_holes=fill_holes, threads=threads)
        update_progress(f"writing {output_path.name}", 0.9)
        notes = write_mesh(output_path, surface, overwrite=overwrite)
    summary = f"{output_path}: {len(surface.faces):,} triangles from {len(cloud):,} points"
    print_report(summary, cloud.notes + notes)
