"""The real vehicle's true pose in the scene at any time, interpolated between its fixes.

This is ground truth, so it may use the next fix. It never reaches the filter.
"""

import cmath
import math
from bisect import bisect_right
from dataclasses import dataclass

from cpcore.hybrid.anchor import Anchor
from cpcore.hybrid.measurement_buffer import TIME_TOLERANCE, Fix, MeasurementBuffer, get_time

COURSE_BASELINE = 3.0  # m between the fixes that give a course; closer ones give mostly noise
SPEED_BASELINE = 0.5  # s between the fixes that give a speed
MIN_MOVING_SPEED = 0.5  # m/s, below which the course is held
MAX_CURVATURE = 0.25  # 1/m


@dataclass(slots=True)
class Knot:
    """A fix in the scene's frame, and the arc on which the preceding fixes arrive at it."""

    time: float
    point: complex
    is_reverse: bool
    course: float = 0.0  # rad, the direction of travel
    speed: float = 0.0  # m/s
    curvature: float = 0.0  # 1/m

    def extrapolate(self, duration: float) -> tuple[complex, float]:
        """Return the point and the course after `duration` seconds on the arc."""
        distance = self.speed * duration
        half_turn = distance * self.curvature / 2
        chord = distance * (math.sin(half_turn) / half_turn if half_turn else 1.0)
        return self.point + cmath.rect(chord, self.course + half_turn), self.course + 2 * half_turn


class Twin:
    """A path through every fix of `buffer`, on arcs that are blended to meet the next fix."""

    def __init__(self, buffer: MeasurementBuffer, anchor: Anchor) -> None:
        self._buffer, self._anchor = buffer, anchor
        self._max_gap = max(2.5 * buffer.compute_interval(), 1.0)  # s; a longer one is a gap
        self._knots: list[Knot] = []
        self._key_knots: list[Knot] = []  # the latest knots that are COURSE_BASELINE apart
        self._settled_count = 0  # knots that have their final course

    def add_new_fixes(self) -> None:
        for fix in self._buffer.fixes[len(self._knots) :]:
            self._add_knot(fix)

    def interpolate(self, time: float) -> tuple[complex, float, complex, bool]:
        """Return the position, yaw and velocity, and whether `time` is in a gap of the fixes."""
        self.add_new_fixes()
        index = max(bisect_right(self._knots, time + TIME_TOLERANCE, key=get_time) - 1, 0)
        knot = self._knots[index]
        elapsed = time - knot.time
        point, course = knot.extrapolate(elapsed)
        speed, yaw = knot.speed, course + math.pi * knot.is_reverse
        is_in_gap = abs(elapsed) > self._max_gap
        if elapsed > TIME_TOLERANCE and index + 1 < len(self._knots):
            following = self._knots[index + 1]
            interval = following.time - knot.time
            end_point, end_course = knot.extrapolate(interval)
            fraction = elapsed / interval
            point += (following.point - end_point) * fraction**2
            speed += (following.speed - speed) * fraction
            turn = following.course - end_course
            turn += math.pi * (following.is_reverse != knot.is_reverse)
            yaw += fraction * math.remainder(turn, math.tau)
            is_in_gap = interval > self._max_gap
        velocity = cmath.rect(-speed if knot.is_reverse else speed, yaw)
        return point, math.remainder(yaw, math.tau), velocity, is_in_gap

    def _add_knot(self, fix: Fix) -> None:
        knots, key_knots = self._knots, self._key_knots
        point = self._anchor.transform(fix.position, self._buffer.is_geographic)
        knot = Knot(fix.time, point, fix.is_reverse)
        if knots:
            last = knots[-1]
            is_cusp = knot.is_reverse != last.is_reverse
            knot.course = last.extrapolate(knot.time - last.time)[1] + math.pi * is_cusp
            knot.speed, knot.curvature = last.speed, last.curvature * (-1 if is_cusp else 1)
            if knot.time - last.time > self._max_gap or is_cusp:
                key_knots.clear()
                self._settled_count = len(knots)
            else:
                self._fit_arc(knot)
        if not key_knots or abs(knot.point - key_knots[-1].point) >= COURSE_BASELINE:
            key_knots[:] = *key_knots[-2:], knot
        knots.append(knot)

    def _fit_arc(self, knot: Knot) -> None:
        knots, key_knots = self._knots, self._key_knots
        index = bisect_right(knots, knot.time - SPEED_BASELINE + TIME_TOLERANCE, key=get_time)
        earlier = knots[max(index - 1, 0)]
        if knot.time - earlier.time > self._max_gap + SPEED_BASELINE:
            earlier = knots[-1]
        chord, duration = abs(knot.point - earlier.point), knot.time - earlier.time
        is_key = abs(knot.point - key_knots[-1].point) >= COURSE_BASELINE
        baseline_knots = key_knots if is_key else key_knots[:-1]
        if chord < MIN_MOVING_SPEED * duration and self._settled_count == len(knots):
            knot.curvature = 0.0
        elif baseline_knots:
            step = knot.point - baseline_knots[-1].point
            if len(baseline_knots) > 1 and (span := abs(knot.point - baseline_knots[-2].point)):
                turn = cmath.phase(step / (baseline_knots[-1].point - baseline_knots[-2].point))
                knot.curvature = max(-MAX_CURVATURE, min(2 * math.sin(turn) / span, MAX_CURVATURE))
            knot.course = cmath.phase(step) + _compute_half_turn(abs(step), knot.curvature)
        half_turn = _compute_half_turn(chord, knot.curvature)
        knot.speed = chord / duration * (half_turn / math.sin(half_turn) if half_turn else 1.0)
        if is_key:  # The first knots of a leg take their arc from the following ones.
            for first in knots[self._settled_count :]:
                turn = 2 * _compute_half_turn(abs(knot.point - first.point), knot.curvature)
                first.course, first.curvature = knot.course - turn, knot.curvature
            if len(baseline_knots) > 1:
                self._settled_count = len(knots) + 1
        if knots[-1] is key_knots[0]:
            knots[-1].speed = knot.speed


def _compute_half_turn(chord: float, curvature: float) -> float:
    """Return the angle between a chord and its arc."""
    return math.asin(max(-1.0, min(chord * curvature / 2, 1.0)))
