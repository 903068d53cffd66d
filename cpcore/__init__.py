"""Collective perception: fusion of the poses and detections of connected vehicles."""

from importlib import import_module
from typing import Any

from cpcore.datatypes.flag import Flag
from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import ObjectList
from cpcore.datatypes.report import Report
from cpcore.datatypes.sensor import Sensor
from cpcore.perception.custom_method import FusionResult
from cpcore.perception.field_of_view.cell_visibility import field_of_view
from cpcore.perception.fusion.evidence import evidence
from cpcore.perception.localization.particle_filter import ParticleFilter, Track, localize
from cpcore.perception.pipeline import fuse
from cpcore.perception.result import Fused
from cpcore.study import Settings, grid_for, observe, play, score, sweep
from cpcore.study.evaluation import evaluate_reports
from cpcore.study.roadside_placement import select_roadside_poses
from cpcore.study.sources.recorded import read_reports
from cpcore.version import __version__
from cpcore.world.faults import Fault
from cpcore.world.readers import read_scene
from cpcore.world.readers.kitti import write_kitti
from cpcore.world.scene import make_scene, obstacles_of, roundabout, write_scene

__all__ = [
    "Fault",
    "Flag",
    "Fused",
    "FusionResult",
    "Grid",
    "Method",
    "ObjectList",
    "ParticleFilter",
    "Report",
    "Sensor",
    "Settings",
    "Track",
    "__version__",
    "evaluate_reports",
    "evidence",
    "field_of_view",
    "fuse",
    "grid_for",
    "localize",
    "make_scene",
    "observe",
    "obstacles_of",
    "play",
    "read_reports",
    "read_scene",
    "roundabout",
    "score",
    "select_roadside_poses",
    "sweep",
    "write_kitti",
    "write_scene",
]


def __getattr__(name: str) -> Any:
    """Import the subpackages with heavy or optional dependencies on first use."""
    if name in ("cpm", "hybrid", "plot"):
        return import_module(f"cpcore.{name}")
    if name == "explore":
        return import_module("cpcore.plot.explorer").explore
    if name == "animate":
        return import_module("cpcore.plot.animation").animate
    raise AttributeError(f"module 'cpcore' has no attribute {name!r}")
