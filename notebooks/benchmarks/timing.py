"""Timing of calls, and a description of the machine."""

import gc
import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np


def time_alternately(calls, inputs, seconds):
    """Return the seconds per call as (round, call). Each round runs all `calls` on new `inputs()`.

    Rounds go on for `seconds`, and number at least three after an untimed one.
    """
    rounds, end = [], np.inf
    while len(rounds) < 4 or time.perf_counter() < end:
        batch = inputs()
        rounds.append([_time_batch(call, batch) for call in calls])
        end = min(end, time.perf_counter() + seconds)
    return np.array(rounds[1:])


def measure_fastest(call, seconds):
    """Return the fastest of repeated calls, in seconds."""
    return time_alternately([call], lambda: [()], seconds).min()


def _time_batch(call, batch):
    gc.disable()
    try:
        start = time.perf_counter()
        for arguments in batch:
            call(*arguments)
        return (time.perf_counter() - start) / len(batch)
    finally:
        gc.enable()


def format_duration(seconds):
    """Format `seconds` with three significant digits and a unit."""
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def describe_machine(*packages):
    """Return the processor and the versions of Python and `packages`."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", *packages))
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"
