"""Validate the filter's inputs, and refuse a whole drive whose units the fixes contradict."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cpcore.utils.angles import wrap_angle
from cpcore.utils.validation import FloatArray, check_array

LIMITS = {  # the maximum magnitude of each input, and its unit
    "time": (1e12, "seconds"),
    "gnss": (1e8, "metres"),
    "speed": (200.0, "m/s"),
    "steering": (math.pi / 2, "radians at the road wheels"),
    "gnss_sigma": (1e4, "metres"),
}
WINDOW_DURATION = 3.0  # s over which odometry is compared with the fixes
MIN_WINDOW_COUNT = 4
SPEED_RATIO_RANGE = (0.6, 1.5)  # of the measured speed to the fixes'; outside it, a unit is wrong
MIN_TURN = 0.3  # rad between two windows


def stack_inputs(
    time: ArrayLike,
    gnss: ArrayLike | None,
    speed: ArrayLike | None,
    steering: ArrayLike | None,
    gnss_sigma: ArrayLike | None,
) -> FloatArray:
    """Return validated (T, 6) rows of time, x, y, speed, steering and GNSS σ."""
    if getattr(getattr(time, "dtype", None), "kind", "f") in "mM":
        raise ValueError("time must be in seconds as plain numbers, got dates or durations")
    times = check_array("time", time, (-1,))
    rows = np.empty((len(times), 6))
    rows[:, 0] = _check_measurements("time", times, times.shape)
    rows[:, 1:3] = _check_measurements("gnss", gnss, (len(times), 2))
    rows[:, 3] = _check_measurements("speed", speed, times.shape)
    rows[:, 4] = _check_measurements("steering", steering, times.shape)
    rows[:, 5] = _check_measurements("gnss_sigma", gnss_sigma, times.shape)
    if (rows[:, 5] < 0).any():
        raise ValueError(f"gnss_sigma must be at least 0, got {np.nanmin(rows[:, 5])}")
    _reject_degrees(rows)
    return rows


def _check_measurements(
    name: str, value: ArrayLike | None, shape: tuple[int, ...]
) -> FloatArray | float:
    """Return one validated input, in which NaN means not measured."""
    if value is None:
        return math.nan
    try:
        result = np.ma.filled(np.asanyarray(value, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if result.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, one row per time, got {result.shape}")
    limit, unit = LIMITS[name]
    if (is_beyond := np.abs(result) > limit).any():
        raise ValueError(
            f"{name} must be finite and within ±{limit:.3g} {unit}, got {result[is_beyond][0]}"
        )
    return result


def _reject_degrees(rows: FloatArray) -> None:
    """Reject latitude and longitude: fixes that barely change while the speed is non-zero."""
    if len(rows) < 2 or not np.fmax.reduce(np.abs(rows[:, 1:3]), axis=None) <= 180:
        return
    distance = abs(np.nansum(rows[1:, 3] * np.diff(rows[:, 0])))
    extent = np.fmax.reduce(np.fmax.reduce(rows[:, 1:3]) - np.fmin.reduce(rows[:, 1:3]))
    if distance > 50 and 0 < extent < min(distance / 10_000, 1.0):
        raise ValueError(
            f"gnss must be in metres east and north, but spans {extent:.2g} while the vehicle "
            f"drives {distance:.0f} m: project latitude and longitude first"
        )


def reject_contradicted_odometry(rows: FloatArray, gnss_sigma: float, wheelbase: float) -> None:
    """Reject a speed or a steering angle that the fixes contradict for most of the drive."""
    times, x, y, speed, steering = rows[:, :5].T
    fix_rows = np.flatnonzero(~np.isnan(x + y))
    ends = fix_rows[np.diff(times[fix_rows] // WINDOW_DURATION, append=np.inf) > 0]
    if len(ends) <= MIN_WINDOW_COUNT:
        return

    def sum_windows(values: FloatArray) -> FloatArray:
        return np.add.reduceat(values[: ends[-1] + 1], ends[:-1] + 1)

    steps = speed * np.diff(times, prepend=times[0])
    distances, chords = sum_windows(steps), np.diff(x[ends] + 1j * y[ends])
    lengths, min_length = (
        np.abs(chords),
        3 + 5 * float(np.fmax.reduce(rows[:, 5], initial=gnss_sigma)),
    )
    is_tested = np.maximum(np.abs(distances), lengths) > min_length
    is_tested &= np.diff(times[ends]) < 1.5 * WINDOW_DURATION
    if is_tested.sum() < max(MIN_WINDOW_COUNT, (lengths > 0).sum() / 4):
        return
    ratio = np.median(np.abs(distances[is_tested]) / np.maximum(lengths[is_tested], 1e-3))
    if not SPEED_RATIO_RANGE[0] < ratio < SPEED_RATIO_RANGE[1]:
        raise ValueError(
            f"speed is {ratio:.2f} times that at which gnss changes: speed must be in m/s, or None "
            "if it is not measured, and time in seconds"
        )
    turns = steps * np.tan(steering) / wheelbase
    yaws = np.where(np.isnan(turns), np.nan, np.nancumsum(turns))
    predicted = np.diff(sum_windows(yaws) / np.diff(ends))
    observed = np.angle((chords[1:] * chords[:-1].conj()) * distances[1:] * distances[:-1])
    sizes = np.maximum(np.abs(predicted), np.abs(observed))
    is_turn = is_tested[1:] & is_tested[:-1] & (sizes > MIN_TURN)
    is_turn &= sizes * np.minimum(lengths[1:], lengths[:-1]) > min_length
    is_wrong = np.abs(wrap_angle(observed - predicted)) > np.minimum(0.6 * sizes, 1.0)
    if (is_wrong & is_turn).sum() >= max(
        MIN_WINDOW_COUNT, 0.6 * is_turn.sum(), is_tested.sum() / 4
    ):
        raise ValueError(
            "steering contradicts the turns of gnss: it must be the road-wheel angle in radians, "
            "positive left, or None if it is not measured, and speed must be positive forwards"
        )
