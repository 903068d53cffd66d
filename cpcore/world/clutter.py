"""False positives, added to the reports of any detector."""

import math
from dataclasses import dataclass

import numpy as np

from cpcore.datatypes.report import Report
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import AgentVisibility
from cpcore.world.report_edits import append_objects
from cpcore.world.timeline import Frame

MIN_CLEARANCE = 2.0  # m from the centre of any road user; a closer box counts as its detection
PROBE_SIZE = 0.01  # m, the side of the box that tests whether a position is visible
CANDIDATES_PER_OBJECT = 4
MAX_SAMPLING_ROUNDS = 8
FIRST_ID, ID_COUNT = 32768, 32767  # Above a detector's ids, and within a CPM's 16 bits.
# One false positive: its pose, its score, its id and its age in frames.
X, Y, YAW, SCORE, ID, AGE = range(6)


@dataclass(frozen=True)
class ClutterStatistics:
    """The defaults are car-sized boxes, uniform over the view and independent between frames."""

    density: float = 0.0  # per m² of the sensors' sectors and per frame
    range_exponent: float = 2.0  # The number within a range grows with this power of it.
    survival: tuple[float, float] = (0.0, 0.0)  # After the first frame, and after a later one.
    size: tuple[float, float, float] = (4.5, 1.8, 1.5)  # m: length, width, height
    min_score: float = 0.2
    mean_score: float = 0.3  # Scores are exponentially distributed above `min_score`.


class Clutter:
    """One agent's false positives: a Poisson number of stationary boxes on visible free ground.

    `mean_count` is per frame; None takes it from the density. `position_error` (m) and
    `velocity_error` (m/s) are the σ per axis of each frame's measurement.
    """

    def __init__(
        self,
        statistics: ClutterStatistics,
        mean_count: float | None,
        position_error: float,
        velocity_error: float,
        obstacles: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        self._statistics, self._mean_count = statistics, mean_count
        self._position_error, self._velocity_error = position_error, velocity_error
        self._obstacles, self._rng = obstacles, rng
        self._states: FloatArray | None = None
        self._created_count = 0

    def add_to_report(self, report: Report, frame: Frame, visibility: AgentVisibility) -> Report:
        """Advance by one frame, and add the false positives to a report from the true pose."""
        if not visibility.sensors:
            return report
        self._states = states = self._advance_states(frame, visibility)
        count, (length, width, height) = len(states), self._statistics.size
        boxes = np.empty((count, 5))
        boxes[:, :2] = self._rng.normal(states[:, :2], self._position_error)
        boxes[:, 2], boxes[:, 3:] = states[:, YAW], (length, width)
        columns = {
            "objects": boxes,
            "object_velocities": self._rng.normal(0, self._velocity_error, (count, 2)),
            "object_covariances": self._position_error**2 * np.eye(2)[None].repeat(count, axis=0),
            "object_ages": np.zeros(count),
            "object_kinds": np.full(count, "car"),
            "object_ids": FIRST_ID + states[:, ID].astype(np.int64) % ID_COUNT,
            "object_scores": states[:, SCORE],
            "object_elevations": np.full(count, height / 2),
            "object_heights": np.full(count, height),
        }
        report = append_objects(report, columns)
        # The order must not reveal which objects are false.
        return report.select(self._rng.permutation(len(report.objects)))

    def _advance_states(self, frame: Frame, visibility: AgentVisibility) -> FloatArray:
        """Return the survivors and the births. One that leaves the view is replaced."""
        first_survival, later_survival = self._statistics.survival
        areas = np.array([s.fov / 2 * (s.range**2 - s.min_range**2) for s in visibility.sensors])
        mean_count = self._mean_count
        if mean_count is None:
            mean_count = self._statistics.density * areas.sum()
        birth_rate = mean_count / (1 + first_survival / (1 - later_survival))
        if self._states is None:  # Start in the stationary distribution.
            survivors = np.empty((0, 6))
            survivor_count = self._rng.poisson(mean_count - birth_rate)
        else:
            survival = np.where(self._states[:, AGE] > 0, later_survival, first_survival)
            survivors = self._states[self._rng.random(len(survival)) < survival]
            survivor_count = len(survivors)
        count = survivor_count + self._rng.poisson(birth_rate)
        states = survivors[:0]
        for _ in range(MAX_SAMPLING_ROUNDS):
            if len(states) == count or not areas.any():
                break
            candidates = self._sample_states(CANDIDATES_PER_OBJECT * count, visibility, areas)
            candidates, survivors = np.concatenate((survivors, candidates)), survivors[:0]
            candidates = candidates[self._is_visible_free_ground(candidates, frame, visibility)]
            states = np.concatenate((states, candidates))[:count]
        states[:survivor_count, AGE] += 1
        is_new = np.isnan(states[:, ID])
        states[is_new, ID] = self._created_count + np.arange(is_new.sum())
        self._created_count += int(is_new.sum())
        return states

    def _sample_states(
        self, count: int, visibility: AgentVisibility, areas: FloatArray
    ) -> FloatArray:
        """Sample false positives in the sensors' sectors, visible or not."""
        statistics, (x, y, yaw) = self._statistics, visibility.pose
        sensor_samples, range_samples, bearing_samples, yaw_samples = self._rng.random((4, count))
        sectors = np.array([(*s.mount[:3], s.range, s.fov) for s in visibility.sensors])
        indices = np.searchsorted(areas.cumsum(), sensor_samples * areas.sum())
        forward, left, mount_yaw, max_range, fov = sectors[indices].T
        ranges = max_range * range_samples ** (1 / statistics.range_exponent)
        bearings = mount_yaw + fov * (bearing_samples - 0.5)
        offsets = (forward + 1j * left + ranges * np.exp(1j * bearings)) * np.exp(1j * yaw)
        excess = self._rng.exponential(statistics.mean_score - statistics.min_score, count)
        states = np.zeros((count, 6))
        states[:, X], states[:, Y] = x + offsets.real, y + offsets.imag
        states[:, YAW] = yaw + math.pi * (yaw_samples - 0.5)
        states[:, SCORE], states[:, ID] = np.minimum(statistics.min_score + excess, 1.0), np.nan
        return states

    def _is_visible_free_ground(
        self, states: FloatArray, frame: Frame, visibility: AgentVisibility
    ) -> np.ndarray:
        probes = np.full((len(states), 5), PROBE_SIZE)
        probes[:, :3] = states[:, :3]
        fractions = compute_visible_fractions(
            visibility.pose,
            visibility.sensors,
            np.concatenate((frame.boxes, probes)),
            self._obstacles,
            visibility.row,
            np.append(frame.heights, [self._statistics.size[2]] * len(probes)),
        )
        squared_distances = ((states[:, None, :2] - frame.boxes[:, :2]) ** 2).sum(axis=2)
        is_clear = (squared_distances > MIN_CLEARANCE**2).all(axis=1)
        return is_clear & (fractions[len(frame.boxes) :] > 0.5)
