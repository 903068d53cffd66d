"""Select the poses of roadside units that maximize awareness."""

import math
import sys
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings, resolve_settings
from cpcore.utils import validation
from cpcore.utils.box_overlap import find_overlaps
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import ROADSIDE, compute_visibility
from cpcore.world.realistic_detector import compute_miss_probabilities, compute_range_offsets
from cpcore.world.road_surface import compute_road_mask, get_road_polygons
from cpcore.world.timeline import Frame

CLEARANCE = 1.0  # m from a unit to the road, the traffic and the obstacles
# Candidate positions per side of the grid, and headings per position.
OMNIDIRECTIONAL_LATTICE, DIRECTIONAL_LATTICE = (35, 1), (18, 12)
# Among pairs this close to the best awareness, the one farthest apart is selected. The objective
# treats misses as independent, which real sensors on adjacent poles would not be.
TIE_TOLERANCE = 0.002
BLOCK_COUNT = 12  # Consecutive blocks of frames are used for selection and held out alternately.
MAX_SAMPLE_COUNT = 6000  # road users, summed over the sampled frames
MAX_FRAME_COUNT = 500  # sampled frames
MAX_FOOTPRINT_FRAME_COUNT = 6000  # frames from which the area of the traffic is taken


def select_roadside_poses(
    scene: xr.Dataset, count: int = 2, settings: Settings | None = None, *, verbose: bool = True
) -> FloatArray:
    """Return (count, 3) poses (x, y, yaw) off the road, for `Settings(roadside=...)`.

    They maximize the fraction of the road users on the grid that at least one unit detects.
    `settings` gives the grid, `roadside_sensors`, the detector, and in `roadside` any existing
    units. The poses are selected on half of the frames; `verbose` prints that fraction on the
    other half to stderr.
    """
    search = RoadsideSearch(scene, settings)
    poses = search.select_poses(count)
    if verbose:
        awareness = search.estimate_awareness(poses)
        print(f"roadside awareness on held-out frames: {awareness:.3f}", file=sys.stderr)
    return poses


class RoadsideSearch:
    """The search of `select_roadside_poses`, reusable for several numbers of units.

    candidates: (n, 3) poses on a lattice over the grid, clear of the road.
    selection_times, held_out_times: the times of two disjoint sets of frames.
    """

    def __init__(self, scene: xr.Dataset, settings: Settings | None = None) -> None:
        self.settings = resolve_settings(settings)
        self.scenario = Scenario(scene, self.settings)
        if not self.settings.roadside_sensors:
            raise ValueError("settings.roadside_sensors must contain at least one Sensor, got none")
        times = self.scenario.timeline.times[self.scenario.timeline.occupied_ticks]
        is_held_out = np.arange(len(times)) * min(BLOCK_COUNT, len(times)) // len(times) % 2 == 1
        self.selection_times, self.held_out_times = times[~is_held_out], times[is_held_out]
        self.candidates = self._create_candidates(scene, times)

    def select_poses(self, count: int) -> FloatArray:
        """Return the best (count, 3) candidates: exhaustively for one or two, else by exchange."""
        count = validation.check_integer("count", count, 0, len(self.candidates))
        misses, existing_misses = self._selection_misses
        indices: list[int] = []

        def find_best_addition(fixed_indices: list[int]) -> int:
            costs = misses @ (existing_misses * misses[fixed_indices].prod(axis=0))
            costs[fixed_indices] = np.inf
            return int(costs.argmin())

        if count >= 2:
            pair_costs = (misses * existing_misses) @ misses.T
            np.fill_diagonal(pair_costs, np.inf)
            max_cost = pair_costs.min() + TIE_TOLERANCE * len(existing_misses)
            pairs = np.argwhere(pair_costs <= max_cost)
            offsets = self.candidates[pairs[:, 0], :2] - self.candidates[pairs[:, 1], :2]
            indices = pairs[np.hypot(*offsets.T).argmax()].tolist()
        while len(indices) < count:
            indices.append(find_best_addition(indices))
        for _ in range(3 * count if count > 2 else 0):  # Replace each unit in turn, three times.
            indices = [*indices[1:], find_best_addition(indices[1:])]
        return self.candidates[indices]

    def get_candidate_awareness(self) -> np.ndarray:
        """Return the awareness on the selection frames with each single candidate added."""
        misses, existing_misses = self._selection_misses
        return 1 - misses @ existing_misses / len(existing_misses)

    def estimate_awareness(self, poses: ArrayLike, times: ArrayLike | None = None) -> float:
        """Return the fraction of road users that `poses` or the existing units detect.

        `times` defaults to the held-out frames. The result is NaN if they have no road user.
        """
        poses = np.array(
            [*validation.check_array("poses", poses, (-1, 3)), *self.settings.roadside]
        )
        times = self.held_out_times if times is None else np.asarray(times, dtype=float)
        misses = self._compute_misses(poses, self._sample_frames(times))
        return 1 - float(misses.prod(axis=0).mean()) if misses.shape[1] else math.nan

    @cached_property
    def _selection_misses(self) -> tuple[np.ndarray, np.ndarray]:
        """Miss probabilities of the candidates (n, samples) and the existing units (samples,)."""
        if not (frames := self._sample_frames(self.selection_times)):
            raise ValueError(
                f"no selection frame has a road user on {self.scenario.grid}: "
                "set grid_center or grid_size in settings"
            )
        existing_misses = self._compute_misses(np.array(self.settings.roadside), frames)
        return self._compute_misses(self.candidates, frames), existing_misses.prod(axis=0)

    def _sample_frames(self, times: FloatArray) -> list[Frame]:
        """Return evenly spaced frames that have a road user on the grid, within the size limits."""
        frames = map(
            self.scenario.timeline.frame, _subsample_values(times, MAX_FOOTPRINT_FRAME_COUNT)
        )
        frames_on_grid = [f for f in frames if self.scenario.grid.contains(f.boxes).any()]
        mean_count = np.mean([len(frame.boxes) for frame in frames_on_grid] or [1])
        frame_count = min(MAX_FRAME_COUNT, math.ceil(MAX_SAMPLE_COUNT / mean_count))
        return [
            frames_on_grid[i]
            for i in _subsample_values(np.arange(len(frames_on_grid)), frame_count)
        ]

    def _compute_misses(self, poses: FloatArray, frames: list[Frame]) -> np.ndarray:
        """Return the probability (poses, samples) of missing each road user on the grid."""
        settings, grid, obstacles = self.settings, self.scenario.grid, self.scenario.obstacles
        boxes = np.concatenate([np.empty((0, 5)), *(frame.boxes for frame in frames)])
        is_on_grid = grid.contains(boxes)
        misses = np.ones((len(poses), len(boxes)), np.float32)
        for pose, row in zip(poses if frames else (), misses, strict=False):
            views = (
                compute_visibility("", ROADSIDE, pose, settings.roadside_sensors, frame, obstacles)
                for frame in frames
            )
            is_visible = np.concatenate([v.visible_fractions for v in views]) > settings.min_visible
            row[is_visible] = settings.miss_rate
            if settings.detector == "realistic":
                range_offsets = compute_range_offsets(boxes[is_visible], pose)
                row[is_visible] = compute_miss_probabilities(settings.miss_rate, range_offsets)
        return misses[:, is_on_grid]

    def _create_candidates(self, scene: xr.Dataset, times: FloatArray) -> FloatArray:
        grid, sensors = self.scenario.grid, self.settings.roadside_sensors
        is_omnidirectional = all(sensor.fov == math.tau for sensor in sensors)
        side, yaw_count = OMNIDIRECTIONAL_LATTICE if is_omnidirectional else DIRECTIONAL_LATTICE
        offsets = (np.arange(side) - (side - 1) / 2) * grid.size / side
        positions = np.dstack(np.meshgrid(offsets, offsets)).reshape(-1, 2) + grid.center

        frames = map(
            self.scenario.timeline.frame, _subsample_values(times, MAX_FOOTPRINT_FRAME_COUNT)
        )
        footprints = np.vstack([self.scenario.obstacles[:, :5], *(frame.boxes for frame in frames)])
        squares = np.hstack([positions, [(0, 2 * CLEARANCE, 2 * CLEARANCE)] * len(positions)])
        positions = np.delete(positions, find_overlaps(squares, footprints)[0], axis=0)
        if get_road_polygons(scene):
            steps = CLEARANCE * np.array([-1, 0, 1])
            x, y = positions[:, 0, None, None] + steps, positions[:, 1, None, None] + steps[:, None]
            positions = positions[~compute_road_mask(scene, x, y).any(axis=(1, 2))]
        if not len(positions):
            raise ValueError(
                f"no position on {grid} is {CLEARANCE:g} m clear of the road, the traffic and the "
                "obstacles: increase grid_size in settings"
            )
        yaws = np.arange(yaw_count) * math.tau / yaw_count
        return np.array([(*position, yaw) for position in positions for yaw in yaws])


def _subsample_values(values: np.ndarray, max_count: int) -> list:
    count = min(max_count, len(values))
    return values[np.arange(count) * len(values) // max(count, 1)].tolist()
