"""Check the GPU's results against the CPU's, and time both: python notebooks/benchmarks/gpu.py

It needs numba-cuda and cpcore's core dependencies only. It writes its table to
data/results/benchmarks/gpu.md, or to the path given as its argument.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from comparisons import create_view_inputs
from timing import describe_machine, format_duration, time_alternately

import cpcore as cp
from cpcore.study.tables import format_markdown

OUTPUT_PATH = Path(__file__).parents[2] / "data/results/benchmarks/gpu.md"
VIEW_WORLDS = [(512, 128, 40, 0, 40), (2000, 500, 400, 0, 250), (4000, 1000, 1600, 0, 500)]
VIEW_WORLDS += [(8192, 1000, 4000, 0, 700)]
SEED_COUNTS = (10, 160)


def time_sweep(scene, repeat_count, **options):
    """Return the table of a sweep, and its scored frames per second in the fastest repetition."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        table = cp.sweep(scene, progress=False, **options)
        durations.append(time.perf_counter() - start)
    return table, table.frames.sum().item() / min(durations)


def measure_sweeps():
    """Yield one row per seed count. The CPU is timed first: a process with CUDA cannot fork."""
    sweep = partial(time_sweep, cp.roundabout())
    sweep(1, backend="cpu", seeds=1)  # Compiles.
    _, one_core_rate = sweep(2, backend="cpu", workers=1)
    cpu_results = [sweep(2, backend="cpu", seeds=count) for count in SEED_COUNTS]
    for count, (expected, cpu_rate) in zip(SEED_COUNTS, cpu_results, strict=True):
        table, gpu_rate = sweep(3, backend="cuda", seeds=count)
        xr.testing.assert_allclose(table, expected, rtol=1e-9, atol=0)
        rates = (f"{rate:,.0f} frames/s" for rate in (one_core_rate, cpu_rate, gpu_rate))
        yield f"Sweep of {count} seeds, {table.frames.sum().item():,} scored frames", *rates


def measure_views():
    calls = [partial(cp.field_of_view, backend=backend) for backend in ("cpu", "cuda")]
    for world in VIEW_WORLDS:
        inputs = create_view_inputs(world, seed=0)
        np.testing.assert_array_equal(*(call(*inputs) for call in calls))
        cpu, gpu = np.median(time_alternately(calls, lambda i=inputs: [i], 0.5), axis=0)
        work = f"Field of view, {world[0]}² cells, {world[2]} vehicles"
        yield work, format_duration(cpu), "", format_duration(gpu)


def run_benchmark(path=OUTPUT_PATH):
    rows = [*measure_sweeps(), *measure_views()]
    from numba import cuda

    table = pd.DataFrame(rows, columns=["Work", "One core", "All cores", "GPU"])
    machine = f"{cuda.get_current_device().name}; {describe_machine('numba-cuda')}"
    text = f"{format_markdown(table)}\n\nMeasured on {machine}.\n"
    Path(path).write_text(text, encoding="utf-8")
    print(f"{text}\nThe GPU's results equal the CPU's.")


if __name__ == "__main__":
    run_benchmark(*sys.argv[1:])
