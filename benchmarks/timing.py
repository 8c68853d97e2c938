"""Timers and table output that the benchmarks share."""

import os
import subprocess
import sys
import time
import timeit

import numpy as np

# A child's peak memory starts at its parent's, so a bare interpreter launches the command.
LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
REFERENCE_HELP = "the src directory of another version of pointup, to time in the same run"


def time_command(arguments, source_directory=None, cache_directory=None):
    """Run `pointup ARGUMENTS`, and return its wall-clock seconds and peak memory in MB.

    `source_directory` selects another version of pointup, and `cache_directory` another kernel cache.
    """
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    environment |= {"NUMBA_CACHE_DIR": str(cache_directory)} if cache_directory else {}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "pointup", *map(str, arguments)]
    seconds, memory = map(float, subprocess.check_output(command, env=environment).split())
    return seconds, memory


def time_alternately(*functions, timer=time.process_time, max_rounds=21, timeout=3.0):
    """Call `functions` in turn, so that load affects all alike, and return each one's median seconds.

    No round starts after `timeout` seconds.
    """
    rounds, deadline = [], time.monotonic() + timeout
    while len(rounds) < max_rounds and time.monotonic() < deadline:
        rounds.append([timeit.timeit(function, timer=timer, number=1) for function in functions])
    return np.median(rounds, axis=0)


def format_milliseconds(seconds):
    return f"{1e3 * seconds:,.0f} ms"


def print_table(header, rows):
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
