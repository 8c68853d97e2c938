"""Time upsampling on a GPU, from tensor to tensor and from array to array, beside all CPU cores.

python benchmarks/gpu.py [--model NAME ...]
"""

import argparse
import time
from functools import partial

import torch
from timing import format_milliseconds, print_table, time_alternately

import pointup
from pointup.viewing.knot import make_colored_knot

SETTINGS = [(2048, 4), (20_000, 4), (100_000, 4), (1_000_000, 4), (250_000, 16)]  # (point count, ratio)


def read_clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def time_setting(model, point_count, ratio):
    """Return a table row: wall-clock times, with millions of output points a second."""
    points, row = make_colored_knot(point_count).points, [f"`{model}`, {point_count:,} points, {ratio}x"]
    for device, cloud in [("cuda", torch.tensor(points).float().cuda()), ("cuda", points), ("cpu", points)]:
        upsample = partial(pointup.Upsampler(model, device), cloud, ratio, resample=True)
        upsample()  # warm-up
        (seconds,) = time_alternately(upsample, timer=read_clock, timeout=1)
        row.append(f"{format_milliseconds(seconds)} ({point_count * ratio / seconds / 1e6:.1f})")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", nargs="*", default=["default", "fast"])
    rows = (time_setting(model, *setting) for model in parser.parse_args().model for setting in SETTINGS)
    print_table([torch.cuda.get_device_name(), "CUDA tensor", "array, on the GPU", "array, on the CPU"], rows)
