"""`evaluate_reports`: fuse recorded reports with several methods, and score them against labels."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Report
from cpcore.study.arguments import FusionSpec, resolve_methods
from cpcore.study.loop import Loop
from cpcore.study.metrics.cells import COUNTS, compute_metrics
from cpcore.study.metrics.objects import ObjectEvaluator, compute_object_metrics
from cpcore.study.sources.frame_times import group_reports_by_frame
from cpcore.study.sources.recorded import RecordedSource
from cpcore.utils import validation
from cpcore.world.scene import obstacles_of
from cpcore.world.timeline import get_timeline

CELL_METRICS = "grid_f1", "grid_recall", "grid_precision"
CELL_SIZE = 0.25  # m
GRID_MARGIN = 10.0  # m around the labels
MAX_GRID_SIZE = 250.0  # m; on a longer drive the default grid moves with the labels


def evaluate_reports(
    reports: Iterable[Report],
    labels: xr.Dataset,
    fusion: FusionSpec = ("late_fusion", "paper", "robust"),
    *,
    grid: Grid | None = None,
    score_threshold: float | Mapping[str, float] = 0.5,
) -> xr.Dataset:
    """Fuse `reports` in time order with each method, and return its scores against a scene.

    `labels` has the same clock and coordinates as the reports. With a `grid`, only what lies on it
    is scored. Metrics other than AP use the objects with a score above `score_threshold`, which
    may map method names to thresholds.
    """
    if not isinstance(labels, xr.Dataset):
        raise ValueError(f"labels must be a scene from read_scene, got {type(labels).__name__}")
    methods, timeline = resolve_methods(fusion), get_timeline(labels)
    if grid is not None:
        validation.check_instance("grid", grid, Grid)
    if not isinstance(score_threshold, Mapping):
        score_threshold = dict.fromkeys(methods, score_threshold)
    for name in score_threshold:
        validation.check_choice("each key of score_threshold", name, tuple(methods))
    evaluators = {name: ObjectEvaluator(score_threshold.get(name, 0.5)) for name in methods}
    cell_counts = np.zeros((len(methods), len(COUNTS)))
    frames = dict(group_reports_by_frame(reports, timeline.start, timeline.end))
    source = RecordedSource(frames)
    loop = Loop(grid or _enclose_labels(labels), obstacles_of(labels), source, fusion=methods)
    is_grid_moving = grid is None and loop.grid.size >= MAX_GRID_SIZE

    for frame in map(timeline.frame, frames):
        if is_grid_moving and len(frame.boxes):
            x, y = np.median(frame.boxes[:, :2], axis=0).round()
            loop.grid = replace(loop.grid, center=(x, y))
        for index, outcome in enumerate(loop.step(frame)):
            evaluator = evaluators[outcome.fusion]
            evaluator.add_frame(outcome.fused.objects, frame.boxes, frame.actors, grid=grid)
            cell_counts[index] += outcome.compute_counts()

    scores = compute_object_metrics(np.array([e.compute_counts() for e in evaluators.values()]))
    scores |= {name: compute_metrics(cell_counts)[name] for name in CELL_METRICS}
    return xr.Dataset(
        {name: ("fusion", values) for name, values in scores.items()},
        {"fusion": list(methods)},
        {"frames": len(frames)},
    )


def _enclose_labels(labels: xr.Dataset) -> Grid:
    points = np.column_stack((labels.x, labels.y))
    low, high = points.min(axis=0), points.max(axis=0)
    size = min(np.ceil((high - low).max() + 2 * GRID_MARGIN), MAX_GRID_SIZE)
    return Grid(size, round(size / CELL_SIZE), ((low + high) / 2).round())
