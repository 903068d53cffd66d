"""Whole runs: their start-up, their growth with agents and frames, and their use of cores."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import xarray as xr
from numba.core.dispatcher import Dispatcher
from workloads import START_TIME, get_world

import cpcore as cp

AGENT_COUNTS = [6, 12, 24, 42, 60]
FRAME_COUNTS = [100, 300, 600, 1000]


def time_call(call, repeat_count=1, clock=time.process_time):
    """Return the fastest of `repeat_count` calls, by default in process time."""
    times = []
    for _ in range(repeat_count):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def time_first_calls():
    """Return the seconds for each first call in a new process, with cold and warm caches."""
    command = [sys.executable, Path(__file__).with_name("first_calls.py")]
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": cache}}
        options["env"].pop("PYTHONDONTWRITEBYTECODE", None)
        runs = [
            pd.Series(json.loads(subprocess.check_output(command, **options))) for _ in range(3)
        ]
    table = pd.DataFrame({"cold": runs[0], "warm": min(runs[1:], key=pd.Series.sum)})
    return table.rename_axis("call").to_xarray()


def measure_peak_memory(method, frames):
    """Return the peak megabytes while stepping, the indexed scene included."""
    tracemalloc.start()
    try:
        call = prepare_steps(False, method, 6, frames)
        tracemalloc.reset_peak()
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def prepare_steps(is_large, method, agents, frames):
    """Return a call that steps and scores `frames`. It excludes the constant set-up time."""
    scene, settings, *_ = get_world(is_large)
    options = {"settings": settings, "fusion": method, "agents": agents, "noise": 2.0}
    # As in a sweep without object metrics, no frames are retained for assigning ids.
    outcomes = cp.play(scene, START_TIME, frames + 1, persistent_ids=False, **options)
    next(outcomes).compute_counts()
    return lambda: sum(outcome.compute_counts() for outcome in outcomes)


def measure_growth():
    """Return the seconds by agents, and the seconds and peak megabytes by frames."""
    methods, ends = ["paper", "robust"], [FRAME_COUNTS[0], FRAME_COUNTS[-1]]
    by_agents = [[time_call(prepare_steps(True, m, n, 30)) for n in AGENT_COUNTS] for m in methods]
    by_frames = [[time_call(prepare_steps(False, m, 6, n)) for n in FRAME_COUNTS] for m in methods]
    memory = [[measure_peak_memory(m, n) for n in ends] for m in methods]
    return xr.Dataset(
        {
            "by_agents": (("fusion", "agents"), by_agents, {"units": "s"}),
            "by_frames": (("fusion", "frames"), by_frames, {"units": "s"}),
            "memory": (("fusion", "length"), memory, {"units": "MB"}),
        },
        {"fusion": methods, "agents": AGENT_COUNTS, "frames": FRAME_COUNTS, "length": ends},
    )


def measure_kernel_fraction(call):
    """Return the fraction of the time of `call` that is spent in compiled code."""
    durations = []

    def time_kernel(kernel, *arguments):
        start = time.perf_counter()
        result = kernel(*arguments)
        durations.append(time.perf_counter() - start)
        return result

    modules = [module for name, module in sys.modules.items() if name.startswith("cpcore")]
    with ExitStack() as stack:
        for module in modules:
            for name, value in list(vars(module).items()):
                if isinstance(value, Dispatcher):
                    stack.enter_context(patch.object(module, name, partial(time_kernel, value)))
        total = time_call(call, clock=time.perf_counter)
    return sum(durations) / total


def time_sweeps():
    """Time the default sweep on one and two cores, and the saving from shared work."""
    sweep = partial(cp.sweep, cp.roundabout(), progress=False, backend="cpu")
    short_sweep = partial(sweep, seeds=1, workers=1)
    methods = {"paper": cp.Method(), "wider": cp.Method(dilation=0.5)}
    joint_time = time_call(partial(short_sweep, fusion=methods), 2)
    separate_calls = [
        partial(short_sweep, agents=n, fusion=m) for n in (1, 3, 6) for m in methods.values()
    ]
    time_elapsed = partial(time_call, clock=time.perf_counter)
    # Alternately, since a shared machine's speed drifts.
    one, two = np.array(
        [[time_elapsed(partial(sweep, workers=n)) for n in (1, 2)] for _ in range(4)]
    ).T
    return xr.Dataset(
        {
            "one_core": one.min(),
            "two_cores": two.min(),
            "kernel_fraction": measure_kernel_fraction(short_sweep),
            "sharing": sum(time_call(call) for call in separate_calls) / joint_time,
        }
    )
