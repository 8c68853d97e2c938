"""`pointup info` and `pointup convert`."""

import json
from pathlib import Path
from typing import Annotated

from pointup.cli.options import Columns, Crs, Overwrite
from pointup.cli.parser import Argument, Option
from pointup.cli.terminal import print_report


def info(
    path: Annotated[Path, Argument(metavar="FILE")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the full WKT of the CRS.")] = False,
    columns: Columns = None,
    crs: Crs = None,
) -> None:
    """Show a cloud's extent, spacing, attributes and CRS."""
    from pointup.io.registry import read
    from pointup.summary import format_summary, summarize_cloud

    summary = summarize_cloud(read(path, columns=columns, crs=crs))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        for line in format_summary(summary):
            print_report(line)


def convert(
    input_path: Annotated[Path, Argument(metavar="INPUT")],
    output_path: Annotated[Path, Argument(metavar="OUTPUT", help="Its suffix selects the format.")],
    columns: Columns = None,
    crs: Crs = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a cloud to another format, with no new points."""
    from pointup.io.atomic import lock_output
    from pointup.io.registry import read, validate_output, write

    validate_output(output_path, overwrite=overwrite, source=input_path)
    with lock_output(output_path):
        cloud = read(input_path, columns=columns, crs=crs)
        notes = write(output_path, cloud, overwrite=overwrite)
    print_report(f"{output_path}: {len(cloud):,} points", cloud.notes + notes)
