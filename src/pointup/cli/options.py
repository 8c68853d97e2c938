"""Options that several commands share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from pointup.cli.parser import Option
from pointup.errors import InputError

Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Columns = Annotated[
    str | None,
    Option(metavar="NAMES", help="Column names of a text, .npy or .bin input, such as x,y,z,intensity."),
]
Crs = Annotated[
    str | None,
    Option(
        "--crs", metavar="CRS", help="CRS of an input that has none: EPSG:4326, WKT, or local for Cartesian."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Device that runs the network.")]
Threads = Annotated[int | None, Option(metavar="N", min=1, help="CPU threads. [default: every core]")]
Protocol = Annotated[
    str, Option(metavar="frame|pu-gcn|unit-cube", help="Normalization of Chamfer and Hausdorff distances.")
]


def parse_numbers[Number](
    option: str, text: str | None, parse: Callable[[str], Number], expected: str, count: int | None = None
) -> tuple[Number, ...] | None:
    """Parse the comma-separated value of `option`. `expected` describes a valid one for the error."""
    if text is None:
        return None
    with suppress(ValueError):
        numbers = tuple(map(parse, text.split(",")))
        if count in (None, len(numbers)):
            return numbers
    raise InputError(f"{option} expects {expected}; got {text!r}")
