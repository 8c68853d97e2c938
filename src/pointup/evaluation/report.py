"""Metrics as text tables, text bar charts and plots."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from pointup.errors import MissingExtraError, WriteError
from pointup.io.atomic import validate_output_path

if TYPE_CHECKING:
    from pointup.evaluation.benchmark import Result
    from pointup.evaluation.metrics import Metrics

MAX_BAR_LENGTH = 40  # characters
PLOTTED_METRICS = ("cd", "hd", "p2f")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def format_table(headers: Sequence[str], rows: Sequence[tuple[Sequence[str], "Metrics"]]) -> Iterator[str]:
    """Yield aligned lines for `rows`, each of which holds one label per header and then its metrics."""
    cells = [
        [*headers, *rows[0][1]],
        *([*labels, *(f"{value:.5g}" for value in metrics.values())] for labels, metrics in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def format_results(results: Sequence["Result"]) -> Iterator[str]:
    """Yield a table of `results`, with distances in units of 1e-3 as in the literature."""
    rows = [
        (
            [setting.input, str(setting.points), f"{setting.ratio:g}", model],
            {name: round(value * (1 if name == "uneven" else 1e3), 4) for name, value in metrics.items()},
        )
        for model, setting, metrics in results
    ]
    yield from format_table(["input", "points", "ratio", "model"], rows)
    yield "Means over the meshes, each in the unit sphere. All but uneven are x 1e-3."


def format_bar_charts(results: Sequence["Result"]) -> Iterator[str]:
    """Yield a chart of Chamfer distance against ratio for each kind of input."""
    name_width = max(len(result.model) for result in results)
    for title, group in _group_by_input(results).items():
        yield from ["", f"cd against ratio: {title}"]
        max_distance = max(result.metrics["cd"] for result in group)
        for model, setting, metrics in group:
            bar = "#" * round(MAX_BAR_LENGTH * metrics["cd"] / max_distance)
            yield f"{setting.ratio:>5g}x  {model:{name_width}}  {bar} {1e3 * metrics['cd']:.4f}"


def validate_plot_output(path: Path, overwrite: bool) -> None:
    """Check that `plot_results` can write `path`, so that errors precede the benchmark."""
    if find_spec("matplotlib") is None:
        raise MissingExtraError("a plot", "evaluate")
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise WriteError(f"{path}: the suffix of a plot must be one of {', '.join(PLOT_SUFFIXES)}")
    validate_output_path(path, overwrite)


def plot_results(path: Path, results: Sequence["Result"]) -> None:
    """Plot error against ratio, with a row per kind of input, a column per metric and a line per model."""
    from matplotlib.figure import Figure

    groups, models = _group_by_input(results), dict.fromkeys(result.model for result in results)
    figure = Figure(figsize=(4 * len(PLOTTED_METRICS), 3 * len(groups)), layout="constrained")
    grid = figure.subplots(len(groups), len(PLOTTED_METRICS), squeeze=False)
    for row, (title, group) in zip(grid, groups.items(), strict=True):
        ratios = sorted({result.setting.ratio for result in group})
        for axes, name in zip(row, PLOTTED_METRICS, strict=True):
            for model in models:
                values = [1e3 * result.metrics[name] for result in group if result.model == model]
                axes.plot(ratios, values, marker="o")
            axes.set(title=title, xlabel="ratio", ylabel=f"{name} x 1e-3", xscale="log", ylim=0)
            axes.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
            axes.minorticks_off()
    for label in figure.axes[0].legend(list(models)).get_texts():
        label.set_parse_math(False)  # a model's name is literal text
    figure.savefig(path)


def _group_by_input(results: Sequence["Result"]) -> dict[str, list["Result"]]:
    """Group the results that differ only in model and ratio, keyed by a title."""
    groups = groupby(results, lambda result: f"{result.setting.input}, {result.setting.points} points")
    return {title: list(group) for title, group in groups}
