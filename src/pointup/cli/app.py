"""Entry point of the `pointup` command: subcommand registration and error handling."""

import atexit
import ctypes
import gc
import os
import sys
from contextlib import suppress

import click

from pointup import __version__
from pointup.cli.benchmark import benchmark
from pointup.cli.demo import demo
from pointup.cli.evaluate import evaluate
from pointup.cli.files import convert, info
from pointup.cli.mesh import mesh
from pointup.cli.parser import OrderedGroup, build_command
from pointup.cli.process import denoise, normals, upsample
from pointup.cli.signals import handle_signals
from pointup.cli.terminal import configure_streams, print_error
from pointup.cli.train import train
from pointup.cli.view import view
from pointup.errors import PointupError

MALLOC_OPTIONS = {
    -1: 256 << 20,  # M_TRIM_THRESHOLD, in bytes
    -3: 32 << 20,  # M_MMAP_THRESHOLD, in bytes
    -8: 1,  # M_ARENA_MAX: a thread's own arena would be unmapped whenever it is empty
}


@click.group(cls=OrderedGroup)
@click.version_option(__version__, message="pointup %(version)s", help="Show the version.")
def app() -> None:
    """Turn a sparse point cloud into a dense, even one on the true surface."""


for function in (demo, upsample, denoise, normals, info, view, mesh, convert, evaluate, benchmark, train):
    app.add_command(build_command(function))


def run_program() -> None:
    """Run the command as the whole process, without the interpreter's work that a short run does not need."""
    # Imported objects live until exit. Collecting and finalizing them costs a fifth of a short run.
    gc.set_threshold(3_000_000)  # more objects than compiling the kernels leaves
    _retain_freed_memory()
    statuses: list[int] = []

    @atexit.register  # so it runs after the handlers that libraries register
    def skip_finalization() -> None:
        if statuses:
            with suppress(OSError):  # a closed pipe
                sys.stdout.flush()
            os._exit(statuses[0])

    statuses.append(main())
    sys.exit(statuses[0])


def _retain_freed_memory() -> None:
    """Make glibc reuse freed arrays. Returning their pages and faulting them in again costs 5% of a run."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, value in MALLOC_OPTIONS.items():
            set_option(option, value)


def main(arguments: list[str] | None = None) -> int:
    """Run the command and return its exit status. A user error prints one line, with no traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with handle_signals(), configure_streams():
        try:
            return app(arguments or ["--help"], prog_name="pointup", standalone_mode=False) or 0
        except click.ClickException as error:
            print_error(error.format_message())
            return 2
        except click.Abort:  # KeyboardInterrupt
            return 130
        except (PointupError, OSError) as error:
            print_error(str(error))
        except MemoryError:
            print_error("out of memory; request fewer points or threads")
        return 1
