"""Score a fused grid against the ground truth, on one mask for every method."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.layouts import join_rows, pack_agent
from cpcore.datatypes.report import Agent
from cpcore.perception.raster.scanline import WordArray
from cpcore.perception.result import Fused
from cpcore.study.metrics import cell_kernels
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import ROADSIDE, AgentVisibility, compute_visibility
from cpcore.world.scene import obstacles_of
from cpcore.world.timeline import Frame, Timeline, get_timeline

# One frame's counts. They are additive, and `compute_metrics` turns their sums into scores.
COUNTS = (*cell_kernels.CELL_COUNTS, "cells", "pose_squares", "poses", "frames")
CELLS, POSE_SQUARES, POSES, FRAMES = range(len(cell_kernels.CELL_COUNTS), len(COUNTS))


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """One frame, and the true visibility of some agents. The first of them is the ego."""

    grid: Grid
    boxes: FloatArray  # (n, 5), of the road users
    obstacles: FloatArray
    visibilities: Sequence[AgentVisibility]
    heights: FloatArray | None = None  # (n,) m

    @cached_property
    def _raster(self) -> tuple[FloatArray, WordArray]:
        views, road_users = self.visibilities, self.boxes
        if self.heights is not None and any(s.height for view in views for s in view.sensors):
            road_users = np.column_stack([road_users, self.heights])
        observers = join_rows(pack_agent(v.pose, None, v.sensors, own_index=v.row) for v in views)
        fractions = np.array([view.visible_fractions for view in views])
        return cell_kernels.draw_truth(
            self.grid.packed,
            self.grid.cells,
            road_users,
            self.obstacles,
            observers,
            fractions.reshape(len(views), len(road_users)),
        )

    def _unpack_planes(self, *planes: int) -> NDArray[np.bool_]:
        cells = self.grid.cells
        words = np.bitwise_or.reduce(self._raster[1][list(planes), :, :cells]).T.astype("<i8", "C")
        return np.unpackbits(words.view(np.uint8), 1, cells, "little").view(bool)

    @property
    def seen(self) -> NDArray[np.bool_]:
        """The agents' joint field of view."""
        return self._unpack_planes(cell_kernels.SEEN)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The cells that are scored: `seen`, and the boxes of agents and visible road users."""
        return self._unpack_planes(cell_kernels.SEEN, cell_kernels.AGENT, cell_kernels.VISIBLE)

    @property
    def occupied(self) -> NDArray[np.bool_]:
        return self._unpack_planes(cell_kernels.AGENT, cell_kernels.VISIBLE, cell_kernels.HIDDEN)

    def align_to_ego(self, poses: Mapping[Agent, FloatArray]) -> "GroundTruth":
        """Return the frame under the rigid transform that moves the ego to its pose in `poses`."""
        if not self.visibilities or (estimate := poses.get(self.visibilities[0].agent)) is None:
            return self
        origin = self.visibilities[0].pose
        turn = estimate[2] - origin[2]
        rotation = np.array([[math.cos(turn), math.sin(turn)], [-math.sin(turn), math.cos(turn)]])

        def transform_rows(rows: FloatArray) -> FloatArray:
            moved = rows.copy()
            moved[..., :2] = (rows[..., :2] - origin[:2]) @ rotation + estimate[:2]
            moved[..., 2] += turn
            return moved

        views = [replace(view, pose=transform_rows(view.pose)) for view in self.visibilities]
        boxes, obstacles = transform_rows(self.boxes), transform_rows(self.obstacles)
        return GroundTruth(self.grid, boxes, obstacles, views, self.heights)

    def compute_counts(
        self,
        probability: NDArray[np.floating],
        poses: Mapping[Agent, FloatArray],
        statuses: NDArray[np.int8] | None = None,
    ) -> FloatArray:
        """Return the `COUNTS` of one result.

        The (n,) `statuses`, if given, receive OFF_GRID, MISSED or FOUND for each road user.
        """
        squared_errors = [
            math.dist(poses[view.agent].tolist()[:2], view.pose.tolist()[:2]) ** 2
            for view in self.visibilities
            if view.row != ROADSIDE and view.agent in poses
        ]
        counts, cells = np.zeros(len(COUNTS)), self.grid.cells
        counts[CELLS:] = cells**2, sum(squared_errors), len(squared_errors), 1
        if statuses is None:
            statuses = np.empty(len(self.boxes), np.int8)
        cell_kernels.count_cells(probability.ravel(), cells, *self._raster, counts, statuses)
        return counts


def compute_metrics(counts: FloatArray, labels: Sequence[str] = COUNTS) -> dict[str, Any]:
    """Return the scores of summed counts, whose last axis has `labels`. 0/0 is NaN."""
    n = dict(zip(labels, np.moveaxis(counts, -1, 0), strict=True))
    free, classified_free = n["mask"] - n["mask_occupied"], n["mask"] - n["mask_called"]
    true_negatives = classified_free - (n["mask_occupied"] - n["mask_hit"])
    with np.errstate(invalid="ignore"):
        return {
            "coverage": n["seen"] / n["cells"],
            "occupied_recall": n["mask_hit"] / n["mask_occupied"],
            "occupied_precision": n["mask_hit"] / n["mask_called"],
            "free_recall": true_negatives / free,
            "free_precision": true_negatives / classified_free,
            "others_recall": (n["mask_hit"] - n["own_hit"]) / (n["mask_occupied"] - n["own"]),
            "undecided": n["mask_undecided"] / n["mask"],
            "grid_recall": n["hit"] / n["occupied"],
            "grid_precision": n["hit"] / n["called"],
            "grid_f1": 2 * n["hit"] / (n["occupied"] + n["called"]),
            "awareness": n["users_found"] / n["users"],
            "pose_rmse": np.sqrt(n["pose_squares"] / n["poses"]),
        }


def get_frame_at(timeline: Timeline, time: float) -> Frame:
    """Return the frame at `time`, after validating that it lies within the scene."""
    return timeline.frame(
        validation.check_number("time", time, timeline.start - 1e-4, timeline.end + 1e-4)
    )


def score(
    fused: Fused,
    scene: xr.Dataset,
    time: float | None = None,
    *,
    frame: str = "world",
    ego: Agent | None = None,
) -> xr.Dataset:
    """Score one result against the scene at `time`, by default the result's own.

    The mask comes from the true poses of the result's agents, which are named after the scene's
    actors as `observe` names them. `frame="ego"` scores relative to the pose of `ego`, by default
    the first agent.
    """
    validation.check_instance("fused", fused, Fused)
    validation.check_choice("frame", frame, ("world", "ego"))
    scene_frame = get_frame_at(get_timeline(scene), fused.time if time is None else time)
    obstacles = obstacles_of(scene)
    poses: dict[Agent, FloatArray] = {str(agent): pose for agent, pose in fused.poses.items()}
    if ego is not None:
        validation.check_choice("ego", str(ego), tuple(map(str, poses)))
    visibilities = sorted(
        _compute_visibilities(fused, scene_frame, obstacles),
        key=lambda each: each.agent != str(ego),
    )
    truth = GroundTruth(fused.grid, scene_frame.boxes, obstacles, visibilities, scene_frame.heights)
    if frame == "ego":
        truth = truth.align_to_ego(poses)
    return xr.Dataset(compute_metrics(truth.compute_counts(fused.probability, poses)))


def _compute_visibilities(
    fused: Fused, frame: Frame, obstacles: FloatArray
) -> Iterable[AgentVisibility]:
    for report in fused.reports:
        name = str(report.agent)
        if name in frame.actors:
            row = frame.actors.index(name)
            yield compute_visibility(
                name, row, frame.boxes[row, :3], report.sensors, frame, obstacles
            )
        elif report.size is None:
            yield compute_visibility(name, ROADSIDE, report.pose, report.sensors, frame, obstacles)
        else:
            raise ValueError(
                f"agent {report.agent!r} is not an actor of the scene at time {frame.time:g}, so "
                "its true view is unknown: name each report's agent after its actor"
            )
