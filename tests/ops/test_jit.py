"""The disk cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys
import numpy as np
from pointup.ops.jit import kernel
logging.basicConfig(level=logging.INFO)

@kernel
def double(values):
    return 2 * values

print(double(np.arange(3.0)).sum(), "numba.np.linalg" in sys.modules)
"""
CALLER_SCRIPT = """
from numba import njit
from script import double, kernel, np

@kernel
def quadruple(values):
    return double(double(values))

print(quadruple(np.arange(3.0)).sum())
"""
LATE_KERNEL_MODULE = """
from pointup.ops.jit import kernel

@kernel
def increment(value):
    return value + 1

def warm_up():
    increment(0)
"""
WARM_UP_SCRIPT = """
import threading
from late import increment, warm_up
from pointup.ops.jit import schedule_warm_up

threads, start_thread = [], threading.Thread.start
threading.Thread.start = lambda thread: (threads.append(thread), start_thread(thread))
schedule_warm_up(warm_up)
import script
for thread in threads:  # waits for the second process
    thread.join()
print(f"threads={len(threads)} result={increment(2)} hits={increment.stats.cache_hits.total()}")
"""


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    return lambda name="script.py": subprocess.run(
        [sys.executable, tmp_path / name], env=environment, capture_output=True, text=True, check=True
    )


def test_kernel_logs_compilation_once_and_then_loads_without_the_compiler(run_script):
    first, second = run_script(), run_script()
    assert (first.stdout, first.stderr.count("compiling")) == ("6.0 True\n", 1)
    assert (second.stdout, second.stderr) == ("6.0 False\n", "")


def test_kernel_runs_without_writable_cache_directory(run_script, tmp_path):
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()  # unlike permissions, a file in the way stops root too
    actual = run_script()
    assert actual.stdout.startswith("6.0")
    assert "NUMBA_CACHE_DIR" in actual.stderr


def test_kernel_calls_a_kernel_that_was_loaded_from_the_cache(run_script, tmp_path):
    (tmp_path / "caller.py").write_text(CALLER_SCRIPT)
    run_script()
    assert run_script("caller.py").stdout == "6.0 False\n12.0\n"


def test_plain_numba_function_links_what_a_kernel_compiled(run_script, tmp_path):
    (tmp_path / "caller.py").write_text(CALLER_SCRIPT.replace("@kernel", "@njit"))
    assert run_script("caller.py").stdout == "6.0 True\n12.0\n"


def test_warm_up_fills_the_cache_from_a_second_process(run_script, tmp_path):
    (tmp_path / "late.py").write_text(LATE_KERNEL_MODULE)
    (tmp_path / "caller.py").write_text(WARM_UP_SCRIPT)
    assert run_script("caller.py").stdout.splitlines()[1] == "threads=1 result=3 hits=1"
    assert run_script("caller.py").stdout.splitlines()[1] == "threads=0 result=3 hits=1"
