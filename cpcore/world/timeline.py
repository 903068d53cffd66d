"""The state of a scene at any time."""

import math
import weakref
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from cpcore.utils import validation
from cpcore.utils.angles import wrap_angle
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray
from cpcore.world import trajectories
from cpcore.world.kinds import classify_label, get_default_heights

FRAME_RATE = 10  # Hz
TIME_TOLERANCE = 1e-4  # s within which times are equal; absorbs the rounding of Unix times
MAX_DURATION = 1e6  # s
STATE_COLUMNS = trajectories.NUMERIC_COLUMNS[1:]
YAW_COLUMN, VX_COLUMN = STATE_COLUMNS.index("yaw"), STATE_COLUMNS.index("vx")


@dataclass(frozen=True, eq=False)
class Frame:
    """The road users present at one time, sorted by name."""

    time: float  # s
    actors: tuple[str, ...]
    kinds: np.ndarray  # (n,) strings
    boxes: FloatArray  # (n, 5) x, y, yaw, length, width
    velocities: FloatArray  # (n, 2) m/s
    heights: FloatArray = field(default_factory=lambda: np.zeros(0))  # (n,) m; default: by kind

    def __post_init__(self) -> None:
        if not len(self.heights):
            object.__setattr__(self, "heights", get_default_heights(self.kinds))


class Timeline:
    """A scene indexed by time. States are interpolated linearly, and yaw along the shorter arc."""

    def __init__(self, scene: xr.Dataset) -> None:
        trajectories.check_scene(scene)
        columns = {name: scene.variables[name].values for name in trajectories.COLUMNS}
        actor, names = trajectories.encode_labels(columns["actor"])
        order = np.argsort(actor, kind="stable")
        actor, self._time = actor[order], columns["time"].astype(float)[order]
        self._states = np.empty((len(order), len(STATE_COLUMNS)))
        for index, name in enumerate(STATE_COLUMNS):
            self._states[:, index] = columns[name][order]
        kind_index, labels = trajectories.encode_labels(columns["kind"])
        self._kinds = np.array([classify_label(label) for label in labels])
        self._kind_index = kind_index[order]
        self._heights = get_default_heights(self._kinds)[self._kind_index]
        if "height" in scene.variables:
            heights = scene.variables["height"].values[order]
            self._heights = np.where(heights > 0, heights, self._heights)
        position = self._states[:, 0] + 1j * self._states[:, 1]
        self._bounds = trajectories.find_segments(actor, self._time, position)
        self._segment_actors = names[actor[self._bounds[:-1]]]
        self._segment_starts = self._time[self._bounds[:-1]]
        self._segment_ends = self._time[self._bounds[1:] - 1]
        self._has_successor = np.ones(len(order), dtype=bool)
        self._has_successor[self._bounds[1:] - 1] = False
        self.actors: tuple[str, ...] = tuple(names)
        self.start, self.end = float(columns["time"][0]), float(columns["time"][-1])

    @cached_property
    def times(self) -> FloatArray:
        """The 10 Hz ticks from `start` to `end`."""
        if (duration := self.end - self.start) > MAX_DURATION:
            raise ValueError(
                f"scene lasts {duration:.3g} s, and the limit is {MAX_DURATION:g} s: "
                "check that its time is in seconds, or split it"
            )
        tick_count = int((duration + TIME_TOLERANCE / 2) * FRAME_RATE) + 1
        return (self.start * FRAME_RATE + np.arange(tick_count)) / FRAME_RATE

    @cached_property
    def occupied_ticks(self) -> np.ndarray:
        """The sorted indices in `times` of the frames that contain a road user."""
        starts, stops = map(np.sort, self._find_segment_ticks())
        starts[1:] = np.maximum(starts[1:], stops[:-1])  # Removes the intervals' overlaps.
        return np.concatenate(list(map(np.arange, starts, stops)))

    def _find_segment_ticks(self) -> tuple[np.ndarray, np.ndarray]:
        starts = self.times.searchsorted(self._segment_starts - TIME_TOLERANCE)
        return starts, self.times.searchsorted(self._segment_ends + TIME_TOLERANCE, "right")

    def tabulate_ticks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, FloatArray]:
        """Return the tick, actor, kind and (x, y) of each road user at each of `times`."""
        starts, stops = self._find_segment_ticks()
        ticks = np.concatenate(list(map(np.arange, starts, stops)))
        segments = np.arange(len(starts)).repeat(stops - starts)
        rows, positions = _interpolate_positions(
            self.times[ticks], segments, self._bounds, self._time, self._states
        )
        return ticks, self._segment_actors[segments], self._kinds[self._kind_index[rows]], positions

    def frame(self, time: float) -> Frame:
        """Return the road users present at `time` (s). Outside the scene the frame is empty."""
        if not (isinstance(time, float) and math.isfinite(time)):
            time = validation.check_number("time", time)
        segments, rows, boxes, velocities = _interpolate_frame(
            time, self._segment_starts, self._segment_ends, self._bounds, self._time, self._states
        )
        actors = tuple(self._segment_actors[segments].tolist())
        kinds = self._kinds[self._kind_index[rows]]
        return Frame(float(time), actors, kinds, boxes, velocities, self._heights[rows])

    def get_poses(self, actor: str | int, times: ArrayLike) -> FloatArray:
        """Return the (k, 3) x, y and yaw of `actor` at `times`, with NaN where it is absent."""
        times = validation.check_array("times", np.atleast_1d(times), (-1,))
        start = self._bounds[self._segment_actors.searchsorted(str(actor), "left")]
        stop = self._bounds[self._segment_actors.searchsorted(str(actor), "right")]
        if start == stop:
            examples = ", ".join(map(repr, self.actors[:5])) + ", ..." * (len(self.actors) > 5)
            raise ValueError(f"actor {actor!r} is not in the scene, which has {examples}")
        return _interpolate_poses(times, start, stop, self._has_successor, self._time, self._states)


_timeline_cache: dict[int, tuple[list[np.ndarray], Timeline]] = {}


def get_timeline(scene: xr.Dataset) -> Timeline:
    """Return the cached timeline of `scene`, rebuilding it if the rows have changed."""
    trajectories.check_scene(scene)
    columns = [scene.variables[name].values for name in trajectories.get_column_names(scene)]
    if (key := id(scene)) not in _timeline_cache:
        weakref.finalize(scene, _timeline_cache.pop, key, None)
    else:
        cached_columns, timeline = _timeline_cache[key]
        if len(columns) == len(cached_columns) and all(
            map(np.array_equal, columns, cached_columns)
        ):
            return timeline
    _timeline_cache[key] = [column.copy() for column in columns], Timeline(scene)
    return _timeline_cache[key][1]


@shared
def _find_row(time: float, times: FloatArray, start: int, stop: int) -> int:
    """Return the last row in `start:stop` at or before `time`, or `start` if there is none."""
    while stop - start > 1:
        middle = (start + stop) // 2
        if times[middle] <= time + TIME_TOLERANCE:
            start = middle
        else:
            stop = middle
    return start


@shared
def _interpolate_state(
    time: float, times: FloatArray, states: FloatArray, row: int, column: int
) -> float:
    if time <= times[row] + TIME_TOLERANCE:
        return states[row, column]
    fraction = (time - times[row]) / (times[row + 1] - times[row])
    change = states[row + 1, column] - states[row, column]
    if column != YAW_COLUMN:
        return states[row, column] + fraction * change
    yaw = states[row, column] + fraction * wrap_angle(change)
    return wrap_angle(yaw)


@kernel
def _interpolate_frame(
    time: float,
    starts: FloatArray,
    ends: FloatArray,
    bounds: np.ndarray,
    times: FloatArray,
    states: FloatArray,
) -> tuple[np.ndarray, np.ndarray, FloatArray, FloatArray]:
    count = 0
    for segment in range(len(starts)):
        count += (starts[segment] <= time + TIME_TOLERANCE) & (
            time <= ends[segment] + TIME_TOLERANCE
        )
    segments, rows = np.empty(count, np.int64), np.empty(count, np.int64)
    boxes, velocities = np.empty((count, 5)), np.empty((count, 2))
    index = 0
    for segment in range(len(starts)):
        if (starts[segment] <= time + TIME_TOLERANCE) & (time <= ends[segment] + TIME_TOLERANCE):
            row = _find_row(time, times, bounds[segment], bounds[segment + 1])
            segments[index], rows[index] = segment, row
            for column in range(5):
                boxes[index, column] = _interpolate_state(time, times, states, row, column)
            for axis in range(2):
                velocities[index, axis] = _interpolate_state(
                    time, times, states, row, VX_COLUMN + axis
                )
            index += 1
    return segments, rows, boxes, velocities


@kernel
def _interpolate_positions(
    query_times: FloatArray,
    segments: np.ndarray,
    bounds: np.ndarray,
    times: FloatArray,
    states: FloatArray,
) -> tuple[np.ndarray, FloatArray]:
    rows, positions = np.empty(len(segments), np.int64), np.empty((len(segments), 2))
    for index in range(len(segments)):
        time, segment = query_times[index], segments[index]
        rows[index] = row = _find_row(time, times, bounds[segment], bounds[segment + 1])
        for column in range(2):
            positions[index, column] = _interpolate_state(time, times, states, row, column)
    return rows, positions


@kernel
def _interpolate_poses(
    query_times: FloatArray,
    start: int,
    stop: int,
    has_successor: np.ndarray,
    times: FloatArray,
    states: FloatArray,
) -> FloatArray:
    poses = np.empty((len(query_times), 3))
    for index in range(len(query_times)):
        time = query_times[index]
        row = _find_row(time, times, start, stop)
        is_present = times[row] <= time + TIME_TOLERANCE and (
            has_successor[row] or time <= times[row] + TIME_TOLERANCE
        )
        for column in range(3):
            poses[index, column] = (
                _interpolate_state(time, times, states, row, column) if is_present else np.nan
            )
    return poses
