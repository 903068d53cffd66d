"""Checks of a table's time, velocity and heading columns against the motion of its positions."""

import numpy as np

from cpcore.utils.validation import FloatArray
from cpcore.world.trajectories import wrap_yaw

MIN_SAMPLE_SIZE = 10  # displacements that are needed to contradict a column
MAX_SAMPLE_SIZE = 20_000
MIN_TRAVEL_DISTANCE = 5.0  # m; an actor that stays within this distance is parked
SPEED_WINDOW_ROWS = 10  # averages out position noise at any sampling rate

HEADING_CONVENTIONS = {  # name: (yaw at an angle of 0, direction of rotation)
    "anticlockwise from x": (0.0, 1),
    "clockwise from y, like a compass": (np.pi / 2, -1),
    "anticlockwise from y": (np.pi / 2, 1),
    "clockwise from x": (0.0, -1),
}


class MotionSample:
    """A sample of the displacements of moving road users, each over about one second."""

    def __init__(self, actor: np.ndarray, time: FloatArray, x: FloatArray, y: FloatArray) -> None:
        order = np.lexsort((time, actor))
        time, actor, position = time[order], actor[order], (x + 1j * y)[order]
        self._order, self._time, self._actor, self._position = order, time, actor, position
        is_step = (actor[1:] == actor[:-1]) & (time[1:] > time[:-1])
        intervals = np.diff(time)[is_step]
        self.interval = float(np.median(intervals)) if len(intervals) else 0.0  # s between rows
        self.speeds = np.abs(np.diff(position))[is_step] / intervals
        # Tracks are concatenated on one clock, with gaps that no displacement may span.
        max_duration = max(2.0, 2.5 * self.interval)
        clock = np.cumsum(np.append(0, np.where(is_step, np.diff(time), 2 * max_duration)))
        window = min(1.0, np.bincount(actor[1:][is_step], intervals, 1).max() / 3)
        first = np.arange(0, len(time) - 1, len(time) // MAX_SAMPLE_SIZE + 1)
        last = np.clip(clock.searchsorted(clock[first] + window), first + 1, len(time) - 1)
        duration = clock[last] - clock[first]
        first, last, duration = (v[duration <= max_duration] for v in (first, last, duration))
        velocity = (position[last] - position[first]) / duration
        speed = np.abs(velocity)
        is_moving = speed > max(0.5, np.quantile(speed, 0.9) / 3 if len(speed) else 0)
        self._velocity = velocity[is_moving]
        self._first_rows, self._last_rows = order[first[is_moving]], order[last[is_moving]]

    def estimate_travel_speed(self, row_mask: np.ndarray) -> float | None:
        """Return the distance-weighted upper quartile of the speed (m/s) in the rows `row_mask`.

        Waiting and parked road users do not affect it. None means that too few road users travel.
        """
        rows = np.flatnonzero(row_mask[self._order])
        time, actor, position = self._time[rows], self._actor[rows], self._position[rows]
        distance_from_start = np.abs(position - position[actor.searchsorted(actor)])
        is_travelling = np.bincount(actor, distance_from_start > MIN_TRAVEL_DISTANCE) > 0
        first = np.flatnonzero(is_travelling[actor])
        first = first[:: len(first) // MAX_SAMPLE_SIZE + 1]
        last = np.minimum(first + SPEED_WINDOW_ROWS, actor.searchsorted(actor[first], "right") - 1)
        first, last = first[time[last] > time[first]], last[time[last] > time[first]]
        distance = np.abs(position[last] - position[first])
        if len(first) < MIN_SAMPLE_SIZE or not distance.any():
            return None
        speed = distance / (time[last] - time[first])
        return float(np.quantile(speed, 0.75, weights=distance, method="inverted_cdf"))

    def compare_velocities(self, velocity: np.ndarray) -> complex | None:
        """Return the median ratio of `velocity` (vx + i vy, or a speed) to the observed one."""
        ratios = (velocity[self._first_rows] + velocity[self._last_rows]) / 2 / self._velocity
        ratios = ratios[~np.isnan(ratios)]
        if len(ratios) < MIN_SAMPLE_SIZE:
            return None
        angle = np.median(np.abs(np.angle(ratios))) if np.iscomplexobj(velocity) else 0.0
        return np.median(np.abs(ratios)) * np.exp(1j * angle)

    def compute_heading_errors(self, yaw: FloatArray) -> FloatArray:
        """Return the mean `yaw` minus the direction of each displacement that has a yaw (rad)."""
        heading = np.exp(1j * yaw[self._first_rows]) + np.exp(1j * yaw[self._last_rows])
        errors = np.angle(heading * self._velocity.conj())
        return errors[~np.isnan(errors)]

    def estimate_heading_offset(self, yaw: FloatArray) -> float:
        """Return the median of `yaw` minus the direction of travel on straight paths (rad)."""
        is_straight = np.abs(wrap_yaw(yaw[self._last_rows] - yaw[self._first_rows])) < 0.01
        errors = wrap_yaw(yaw[self._first_rows] - np.angle(self._velocity))[is_straight]
        return float(np.median(errors)) if len(errors) else 0.0

    def convert_heading(self, angle: FloatArray, has_unit: bool) -> tuple[FloatArray, str]:
        """Convert `angle` to yaw with the unit and convention that fit the motion.

        Returns the yaw and that convention's name, or "" if it is the default one. With
        `has_unit`, the file stated the unit and `angle` is in radians.
        """
        exceeds_turn = not has_unit and bool((np.abs(angle) > 2 * np.pi + 0.01).any())
        is_small_sample = len(self.compute_heading_errors(angle)) < MIN_SAMPLE_SIZE
        units = {"radians": 1.0}
        if not has_unit and (exceeds_turn or not is_small_sample):
            units["degrees"] = np.pi / 180
        candidates = [
            (f"{unit} {name}".removeprefix("radians " * has_unit), offset, sign * units[unit])
            for name, (offset, sign) in HEADING_CONVENTIONS.items()
            for unit in (reversed(units) if exceeds_turn else units)
        ]
        errors = [
            np.abs(self.compute_heading_errors(offset + scale * angle))
            for _, offset, scale in candidates
        ]
        if not len(errors[0]):
            if exceeds_turn:
                raise ValueError("exceeds 2π, and there is no motion to infer its unit from")
            return angle, ""
        # Travel along one line fits several conventions; the first of them is the most common.
        mean_errors = np.array([error.mean() for error in errors])
        best = int(np.argmax(mean_errors <= mean_errors.min() + 0.05))
        axis_error = np.minimum(errors[0], np.pi - errors[0]).mean()  # allows for reversing
        if not exceeds_turn and axis_error < min(0.1, mean_errors[best] + 0.01):
            return angle, ""
        if np.median(errors[best]) > (0.1 if is_small_sample else 0.35):
            if is_small_sample and not exceeds_turn:
                return angle, ""
            raise ValueError(
                f"is typically {np.degrees(np.median(errors[0])):.0f}° off the direction of travel"
            )
        name, offset, scale = candidates[best]
        return wrap_yaw(offset + scale * angle), name if best or exceeds_turn else ""
