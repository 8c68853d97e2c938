"""Prompt, clean termination on Ctrl-C, SIGTERM and SIGHUP."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
UNWIND_TIMEOUT_SECONDS = 1.2
# Waits for its parent to die. Taking and releasing the output's lock then removes what the parent left.
CLEANUP_SCRIPT = """
import pathlib, sys
from pointup.cli.signals import show_cursor
from pointup.io.atomic import lock_output
sys.stdin.read()
with lock_output(pathlib.Path(sys.argv[1])):
    show_cursor()
"""


@contextmanager
def handle_signals() -> Iterator[None]:
    """Turn a termination signal into KeyboardInterrupt, and end the process once the block has unwound.

    The process does not wait for its worker threads.
    """
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield
        return
    received_signals: list[int] = []

    def interrupt(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # a repeated signal must not interrupt the cleanup
            raise KeyboardInterrupt

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=_run_watchdog, args=[reader], daemon=True).start()
    with writer, _set_handlers(interrupt):
        try:
            yield
        finally:
            if received_signals:
                _remove_temporary_files()
                signal.signal(received_signals[0], signal.SIG_DFL)
                signal.raise_signal(received_signals[0])  # so that a calling shell script stops too
            signal.set_wakeup_fd(previous_descriptor)


@contextmanager
def exit_on_signal(output_path: Path) -> Iterator[None]:
    """Let a termination signal end the process at once, in native code that holds the GIL.

    No Python code can run then, so another process removes the lock file of `output_path`.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    command = [sys.executable, "-P", "-c", CLEANUP_SCRIPT, str(output_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as cleanup_process:
        try:
            with _set_handlers(signal.SIG_DFL):
                yield
        finally:
            cleanup_process.kill()


def show_cursor() -> None:
    """Show the terminal's cursor, which a progress bar that did not unwind leaves hidden."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")


@contextmanager
def _set_handlers(handler: Any) -> Iterator[None]:
    numbers = [
        number for number in TERMINATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    ]  # nohup
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _run_watchdog(reader: socket.socket) -> None:
    """End the process if a signal's handler cannot run in time, as during a long call into native code."""
    with reader:
        while data := reader.recv(1):
            if data[0] in TERMINATION_SIGNALS:
                time.sleep(UNWIND_TIMEOUT_SECONDS)
                _remove_temporary_files()
                show_cursor()
                os._exit(128 + data[0])


def _remove_temporary_files() -> None:
    from pointup.io.atomic import remove_temporary_files

    remove_temporary_files()


if hasattr(os, "register_at_fork"):  # a forked worker's signals must not reach its parent's watchdog
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
