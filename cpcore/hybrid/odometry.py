"""Check odometry against the fixes, and find where the vehicle reverses.

The fixes are reduced to about one per second. A segment lies between two of them, and a leg
between two cusps of the path. Speed and steering samples are rejected where they are out of range,
are isolated spikes, or disagree with the length or the turn of their segment.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from cpcore.hybrid.measurement_buffer import TIME_TOLERANCE, MeasurementBuffer, get_time
from cpcore.utils.validation import FloatArray

MAX_ODOMETER_SPEED = 90.0  # m/s
MAX_STEERING_ANGLE = 1.0  # rad at the road wheels
CONTEXT_DURATION = 60.0  # s of a stream's past that is used
SETTLED_AGE = 10.0  # s after which a fix's gear is no longer revised
WINDOW_SIZES = (1, 4)  # segments; the longer window finds smaller errors in noisier fixes
PERSISTENT_WINDOW_COUNT = 5  # long windows, of which most must agree on a persistent error
MAX_SEGMENT_DURATION = 2.5  # s; the path along a longer segment is unknown

# Tolerances. All are assumed values; the fixes' own noise is added to them.
DEFAULT_CHORD_NOISE = 0.5  # m, until there are enough segments to estimate it
MAX_DRIFT_STEP = 0.8  # m per segment, as for a drift of 2 m with a correlation time of 10 s
SPEED_SPIKE, STEERING_SPIKE = 1.5, 0.06  # m/s and rad from the median over one second
DISTANCE_TOLERANCE, SCALE_TOLERANCE = 0.7, 0.05  # m, and a fraction of the distance
LATERAL_TOLERANCE, TURN_TOLERANCE = 0.3, 0.25  # m, and a fraction of the angle turned
STEERING_TOLERANCE = 0.002  # rad
ARC_EXCESS = 0.08  # 1/s²; relative excess of an arc over its chord, in the tightest turn

MIN_LEG_LENGTH = 2.0  # m
MAX_RESOLVED_LENGTH = 6.0  # m; if noise hides longer legs, fixes cannot tell a cusp from a U-turn
MAX_CUSP_SPEED = 4.0  # m/s, averaged over the segments on both sides of a cusp
MAX_REVERSE_SPEED, MAX_REVERSE_DISTANCE = 5.5, 100.0  # m/s and m; a leg beyond either is forward
MAX_REVERSE_DRIVE = 30.0  # m; the same for a drive without a cusp
MIN_SIGNED_SPEED = 0.9  # m/s; the sign of a lower speed is not checked
MIN_REVERSE_SPEED = 0.5  # m/s; a smaller negative speed may be noise at a standstill


class Polyline(NamedTuple):
    """The reduced fixes."""

    times: FloatArray  # s
    points: np.ndarray  # m, as east + i north
    distances: FloatArray  # m along the polyline
    noise: float  # m, the standard deviation of a segment's length


class Odometry(NamedTuple):
    """Samples in time order. A rejected value is NaN, and speed is negative in reverse."""

    times: FloatArray
    values: FloatArray  # (n, 2) speed (m/s) and road-wheel angle (rad)
    is_rejected: np.ndarray  # (n, 2)


class Comparison(NamedTuple):
    """The windows in which odometry disagrees with the fixes."""

    boundaries: FloatArray  # (n + 1,) s
    is_wrong: np.ndarray  # (n,) by more than any noise of the fixes explains
    is_suspect: np.ndarray  # (n,) by more than their typical noise explains


def validate_motion(
    buffer: MeasurementBuffer, wheelbase: float, start_time: float = -math.inf
) -> Odometry:
    """Return the validated odometry after `start_time`, and set `is_reverse` on the fixes."""
    first = bisect_left(buffer.fixes, start_time - CONTEXT_DURATION, key=get_time)
    fixes = buffer.fixes[min(first, len(buffer.fixes) - 2) :]
    fix_times = np.array([fix.time for fix in fixes])
    stride = min(max(round(1 / np.median(np.diff(fix_times))), 1), len(fixes) - 1)
    vertices = fixes[::-stride][::-1]
    path = _create_polyline(
        fix_times[::-stride][::-1], buffer.project_fixes(vertices, vertices[0].position)
    )
    rows = buffer.odometry
    if np.isnan(rows[:, 1]).all():  # A wheel speed takes precedence over the receiver's.
        speeds = [(fix.time, fix.speed, math.nan) for fix in fixes if not math.isnan(fix.speed)]
        rows = np.concatenate([rows, np.reshape(speeds, (-1, 3))])
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
    times, values = rows[:, 0], rows[:, 1:].copy()
    speed, steering = values.T

    _reject_spikes(times, speed, MAX_ODOMETER_SPEED, SPEED_SPIKE)
    _reject_spikes(times, steering, MAX_STEERING_ANGLE, STEERING_SPIKE)
    _reject_contradicted(times, speed, partial(_compare_distances, path))
    known_gears = np.where([fix.is_reverse for fix in vertices], -1, 1)
    known_gears *= (first > 0) & (path.times < start_time - SETTLED_AGE)
    gears = _resolve_gears(path, times, speed, known_gears)
    for fix, index in zip(fixes, _find_segments(path.times, fix_times).tolist(), strict=True):
        fix.is_reverse = gears[index] < 0
    _reject_contradicted(
        times, steering, partial(_compare_turns, path, np.divide(gears, wheelbase))
    )

    is_new = times > start_time
    is_rejected = np.isnan(values) & ~np.isnan(rows[:, 1:])
    return Odometry(times[is_new], values[is_new], is_rejected[is_new])


def _create_polyline(times: FloatArray, points: np.ndarray) -> Polyline:
    lengths, durations = np.abs(np.diff(points)), np.diff(times)
    roughness = np.abs(np.diff(lengths / durations, 2)) * np.median(durations)
    noise = DEFAULT_CHORD_NOISE
    if len(roughness) >= 3:
        noise = float(np.quantile(roughness, 0.7)) / 2.54  # That quantile of |N(0, 6)|.
        if (
            np.median(lengths) < 4 * noise
        ):  # The length of mostly noise has a Rayleigh distribution.
            noise /= 0.66
    return Polyline(times, points, np.append(0, np.cumsum(lengths)), noise)


def _find_segments(boundaries: FloatArray, times: FloatArray) -> np.ndarray:
    """Return the index of the interval (start, end] that contains each time, or is nearest."""
    return (boundaries.searchsorted(times - TIME_TOLERANCE) - 1).clip(0, len(boundaries) - 2)


def _select_vertices(path: Polyline, window_size: int) -> np.ndarray:
    """Return the vertices that bound whole windows. The last window ends at the newest fix."""
    return np.arange(len(path.times))[::-window_size][::-1]


def _reject_spikes(times: FloatArray, values: FloatArray, limit: float, tolerance: float) -> None:
    values[np.abs(values) > limit] = np.nan
    indices = np.flatnonzero(~np.isnan(values))
    if len(indices) > 2 and (rate := 1 / max(np.median(np.diff(times[indices])), 1e-3)) > 3:
        smoothed = median_filter(values[indices], 2 * round(rate / 2) + 1, mode="nearest")
        values[indices[np.abs(values[indices] - smoothed) > tolerance]] = np.nan


def _reject_contradicted(
    times: FloatArray,
    values: FloatArray,
    compare: Callable[[int, FloatArray, FloatArray], Comparison | None],
) -> None:
    """Reject the samples of wrong windows, and those of a stretch of mostly suspect windows.

    With sparse or noisy fixes, a persistent error passes the test of some windows. The filter
    would diverge on those samples.
    """
    unfiltered = compare(WINDOW_SIZES[-1], times, values)
    for size in WINDOW_SIZES:
        if comparison := compare(size, times, values):
            _reject_windows(comparison.boundaries, comparison.is_wrong, times, values)
    if unfiltered and len(unfiltered.is_suspect) > PERSISTENT_WINDOW_COUNT // 2:
        is_persistent = median_filter(unfiltered.is_suspect, PERSISTENT_WINDOW_COUNT, mode="mirror")
        _reject_windows(unfiltered.boundaries, is_persistent, times, values)


def _reject_windows(
    boundaries: FloatArray, is_wrong: np.ndarray, times: FloatArray, values: FloatArray
) -> None:
    """Reject the samples of the wrong windows, and those that the fault may extend to."""
    is_rejected = is_wrong[_find_segments(boundaries, times)]
    for shift in -0.9, 0.9:
        is_rejected |= is_wrong[_find_segments(boundaries, times + shift)] & (
            np.isin(times, boundaries, invert=True)
        )
    values[is_rejected] = np.nan


def _compare_distances(
    path: Polyline, window_size: int, times: FloatArray, speed: FloatArray
) -> Comparison | None:
    """Find the windows in which the speeds give the wrong distance."""
    vertices = _select_vertices(path, window_size)
    boundaries, is_used = path.times[vertices], ~np.isnan(speed)
    if len(vertices) < 2 or not is_used.any():
        return None
    is_used &= (boundaries[0] < times) & (times < boundaries[-1] + TIME_TOLERANCE)
    windows = _find_segments(boundaries, times[is_used])
    counts = np.bincount(windows, minlength=len(vertices) - 1)
    totals = np.bincount(windows, np.abs(speed[is_used]), len(counts))
    measured = totals / np.where(counts, counts, np.nan) * np.diff(boundaries)

    lengths, durations = np.diff(path.distances), np.diff(path.times)
    arcs = np.where(
        durations > MAX_SEGMENT_DURATION,
        MAX_ODOMETER_SPEED * durations,
        lengths * (1 + ARC_EXCESS * durations**2),
    )
    # Where the fixes' own speed changes quickly, they may be the ones at fault.
    changes = np.abs(np.diff(lengths / durations, prepend=lengths[0] / durations[0]))
    changes = np.maximum(changes, np.append(0, changes[:-1])) * durations
    shortest = np.abs(np.diff(path.points[vertices]))
    longest = np.add.reduceat(arcs, vertices[:-1])
    excess = np.maximum(shortest - measured, measured - longest)
    excess -= DISTANCE_TOLERANCE + SCALE_TOLERANCE * shortest
    tolerance = 3 * path.noise * window_size**0.25 + np.maximum.reduceat(changes, vertices[:-1])
    return Comparison(boundaries, excess > tolerance, excess > 3 * path.noise)


def _compare_turns(
    path: Polyline, gains: FloatArray, window_size: int, times: FloatArray, steering: FloatArray
) -> Comparison | None:
    """Find the adjacent windows whose dead reckoning turns by the wrong angle.

    `gains` is each segment's gear over the wheelbase.
    """
    vertices, is_used = _select_vertices(path, window_size), ~np.isnan(steering)
    if len(vertices) < 3 or is_used.sum() < 3:
        return None
    boundaries, sample_times = path.times[vertices], times[is_used]
    signed_distances = np.append(0, np.cumsum(np.diff(path.distances) * gains))
    steps = np.diff(np.interp(sample_times, path.times, signed_distances))  # in wheelbases
    tangents = np.tan(steering[is_used])
    turns = steps * (tangents[1:] + tangents[:-1]) / 2
    predicted_steps = steps * np.exp(1j * (np.cumsum(turns) - turns / 2))
    predicted, total_turns = (
        np.diff(np.interp(boundaries, sample_times, np.append(0, np.cumsum(increments))))
        for increments in (predicted_steps, np.abs(turns))
    )
    chords = np.diff(path.points[vertices])
    heading_errors = chords * predicted.conj()
    errors = np.abs(np.angle(heading_errors[1:] * heading_errors[:-1].conj()))

    expected_counts = np.diff(boundaries) / max(np.median(np.diff(sample_times)), 1e-3)
    is_tested = np.diff(sample_times.searchsorted(boundaries)) > 0.7 * expected_counts
    is_tested &= np.maximum.reduceat(np.diff(path.times), vertices[:-1]) <= MAX_SEGMENT_DURATION
    baselines = np.minimum(np.abs(chords[1:]), np.abs(chords[:-1])) * is_tested[1:] * is_tested[:-1]
    excess = errors - TURN_TOLERANCE * (total_turns[1:] + total_turns[:-1]) / 2
    excess -= STEERING_TOLERANCE * baselines * abs(gains[0])
    # Drift is a random walk, which grows with the window. The rest of the noise is white.
    noise = math.hypot(path.noise, min(path.noise, MAX_DRIFT_STEP) * math.sqrt(window_size - 1))
    is_wrong, is_suspect = (
        (excess * baselines > LATERAL_TOLERANCE + limit) & (baselines > limit)
        for limit in (4 * noise, 4 * path.noise)
    )
    return Comparison(
        boundaries,
        np.append(is_wrong, False) | np.append(False, is_wrong),
        np.append(is_suspect, False) | np.append(False, is_suspect),
    )


def _find_cusps(path: Polyline, times: FloatArray, speed: FloatArray) -> list[int]:
    """Return the vertices at which the vehicle stops and retraces its path."""
    points, durations = path.points.tolist(), np.diff(path.times)
    speeds = np.diff(path.distances) / durations
    speeds[durations > MAX_SEGMENT_DURATION] = np.inf
    min_length = max(MIN_LEG_LENGTH, 5 * path.noise)

    def is_stop(vertex: int) -> bool:
        start, stop = times.searchsorted(path.times[vertex] + np.array([-2, 2]))
        if (np.abs(speed[start:stop]) < MIN_SIGNED_SPEED).any():
            return True
        is_slow = speeds[vertex - 1 : vertex + 1].mean() < MAX_CUSP_SPEED
        return bool(is_slow) and min_length < MAX_RESOLVED_LENGTH

    cusps, direction, origin, farthest = [], 0j, 0, 0
    for index, point in enumerate(points):
        progress = ((point - points[farthest]) * direction.conjugate()).real
        if progress >= 0:
            farthest = index
        step = point - points[farthest]
        if abs(step) < min_length:
            step = point - points[origin]
        elif progress < -abs(step) / 2 and is_stop(farthest):
            cusps.append(farthest)
        if abs(step) >= min_length:
            direction, origin, farthest = step / abs(step), index, index
    return cusps


def _resolve_gears(
    path: Polyline, times: FloatArray, speed: FloatArray, known_gears: np.ndarray
) -> list[int]:
    """Return 1 or -1 for each segment. Give `speed` that sign, or reject it for the opposite one.

    The gear alternates at cusps. It is anchored by long or fast legs, by negative speeds, or by
    `known_gears`, which holds each vertex's gear from an earlier call, or 0.
    """
    vertices = np.array([0, *_find_cusps(path, times, speed), len(path.times) - 1])
    boundaries, lengths = path.times[vertices], np.diff(path.distances[vertices])
    legs, parities = _find_segments(boundaries, times), (-1) ** np.arange(len(lengths))
    signs = np.where(np.abs(speed) > MIN_REVERSE_SPEED, np.sign(speed), 0)
    anchors = np.where(np.bincount(legs, signs, len(lengths)) < 0, -1, 0)
    if not anchors.any():
        votes = np.diff(path.distances) * known_gears[1:]
        anchors = np.sign(np.add.reduceat(votes, vertices[:-1])).astype(int)
    # Distances over several segments are less inflated by noise than the polyline's.
    indices = _select_vertices(path, WINDOW_SIZES[-1])
    chords, durations = np.abs(np.diff(path.points[indices])), np.diff(path.times[indices])
    window_legs = _find_segments(boundaries, path.times[indices[1:]] - durations / 2)
    is_fast = chords > MAX_REVERSE_SPEED * durations + 2 * path.noise
    is_forward = np.bincount(window_legs, is_fast, len(lengths)) > 0
    is_whole_drive = len(lengths) == 1 and not known_gears.any()
    max_distance = MAX_REVERSE_DRIVE if is_whole_drive else MAX_REVERSE_DISTANCE
    is_forward |= np.bincount(window_legs, chords, len(lengths)) > max_distance
    anchors[is_forward] = 1
    if not anchors.any():  # The drive starts forwards, unless it would be mostly in reverse.
        anchors[0] = -1 if lengths[1::2].sum() > 3 * lengths[::2].sum() else 1
    anchored = np.flatnonzero(anchors)
    nearest = anchored[(anchored.searchsorted(np.arange(len(lengths)), "right") - 1).clip(0)]
    gears = anchors[nearest] * parities[nearest] * parities

    is_near_cusp = _find_segments(boundaries, times - 1) != _find_segments(boundaries, times + 1)
    is_opposite = (speed * gears[legs] < -MIN_SIGNED_SPEED - 3 * path.noise) & ~is_near_cusp
    speed[is_opposite & (gears[legs] > 0)] = np.nan
    segment_gears = np.repeat(gears, np.diff(vertices))
    if (speed < -MIN_REVERSE_SPEED).any():  # Signed speeds resolve the gear better than cusps do.
        speed[is_opposite] = np.nan
        segments = _find_segments(path.times, times)
        votes = np.bincount(segments, signs * ~is_opposite, len(segment_gears))
        return np.where(votes, np.sign(votes), segment_gears).tolist()
    speed *= gears[legs]
    return segment_gears.tolist()
