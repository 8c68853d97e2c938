"""Measure the serial work of a Dask client: its CPU time while two local workers upsample terrain.

    python benchmarks/cluster.py [POINT_COUNT] [--reference PATH]

It needs the cluster extra. The scheduler and the workers listen on loopback.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from large import write_terrain
from timing import REFERENCE_HELP, format_milliseconds, print_table

# The scheduler has its own process, so that only the client's work is counted.
CLIENT_SCRIPT = """
import pathlib, subprocess, sys, time
import distributed, pointup

options = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
options += ["--dashboard-address", "127.0.0.1:0"]
worker = ["worker", "--nthreads", "1", "--no-nanny"]
processes = [
    subprocess.Popen([sys.executable, "-m", "dask", *arguments, *options], stderr=subprocess.DEVNULL)
    for arguments in (["scheduler", "--port", "0"], worker, worker)
]
try:
    with distributed.Client(scheduler_file="scheduler.json") as client:
        client.wait_for_workers(2)
        address = client.scheduler.address
    pointup.upsample_file("small.laz", "dense.laz", model="fast", overwrite=True)  # warm-up
    start_time = time.process_time()
    pointup.upsample_file("sparse.laz", "dense.laz", model="fast", overwrite=True, scheduler=address)
    print(time.process_time() - start_time)
finally:
    for process in processes:
        process.kill()
    pathlib.Path("scheduler.json").unlink()
"""


def time_client(directory, source_directory):
    environment = os.environ | {"PYTHONPATH": str(source_directory.resolve())}
    return float(
        subprocess.check_output([sys.executable, "-c", CLIENT_SCRIPT], cwd=directory, env=environment)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("point_count", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--reference", type=Path, help=REFERENCE_HELP)
    options = parser.parse_args()
    versions = {"this version": Path(__file__).parents[1] / "src", "reference": options.reference}
    with tempfile.TemporaryDirectory() as name:
        write_terrain(Path(name, "small.laz"), 1000)
        write_terrain(Path(name, "sparse.laz"), options.point_count)
        rows = (
            [label, format_milliseconds(time_client(name, path) * 1e6 / options.point_count)]
            for label, path in versions.items()
            if path
        )
        print_table(["client", "CPU time per million input points"], rows)
