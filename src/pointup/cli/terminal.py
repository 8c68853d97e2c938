"""Terminal output: a progress bar, one-line reports and errors."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


@contextmanager
def configure_streams() -> Iterator[None]:
    """Print the library's log messages on standard error, and escape what a pipe's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    logger, handler = logging.getLogger("pointup"), _NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback that takes a label and the completed fraction. Only a terminal displays the bar."""
    if not sys.stderr.isatty():
        yield lambda label, fraction: None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1.0001)  # rich stops the timer of a task that reaches its total
        yield lambda label, fraction: bar.update(
            task, description=escape_unprintable(label), completed=fraction
        )


def print_report(line: str, notes: Iterable[str] = ()) -> None:
    print(escape_unprintable("; ".join([line, *notes])))


def print_error(message: str) -> None:
    print(escape_unprintable(f"pointup: {message}"), file=sys.stderr)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a file name cannot inject newlines or terminal escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
