"""Experiments: settings, the step loop, metrics and sweeps."""

from cpcore.study.grid_placement import grid_for
from cpcore.study.loop import Loop, Outcome
from cpcore.study.metrics.cells import score
from cpcore.study.scenario import observe, play
from cpcore.study.settings import Settings
from cpcore.study.sweep import sweep

__all__ = [
    "Loop",
    "Outcome",
    "Settings",
    "grid_for",
    "observe",
    "play",
    "score",
    "sweep",
]
