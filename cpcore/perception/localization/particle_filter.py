"""Step 1 of the paper: a particle filter with an Ackermann model, for GNSS and odometry."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from cpcore.perception.localization import filter_step, gnss_error
from cpcore.perception.localization.input_checks import (
    LIMITS,
    reject_contradicted_odometry,
    stack_inputs,
)
from cpcore.perception.localization.particles import ROW_COUNT
from cpcore.utils import validation
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

MAX_TIME, MAX_GNSS, MAX_SPEED, MAX_STEERING, MAX_SIGMA = (limit for limit, _ in LIMITS.values())
DEFAULT_GNSS_SIGMA = 2.0  # m per axis


class Track(NamedTuple):
    """The filter's estimate at each of T times, from the rows up to that time."""

    pose: FloatArray  # (T, 3) x, y, yaw
    covariance: FloatArray  # (T, 3, 3)


@kernel
def _filter_rows(
    particles: Any,
    filter_states: Any,
    error_states: Any,
    rows: FloatArray,
    poses: FloatArray,
    covariances: FloatArray,
) -> None:
    """Filter rows of time, x, y, speed, steering and GNSS σ, under the GNSS error model."""
    state, error_state = filter_states[0], error_states[0]
    for t in range(len(rows)):
        fix = complex(rows[t, 1], rows[t, 2])
        state.gnss_sigma, drift_variance = gnss_error.split_error(
            error_state, rows[t, 0], fix, rows[t, 3], rows[t, 4], rows[t, 5]
        )
        state.variance += drift_variance
        filter_step.step_filter(
            particles, state, rows[t, 0], fix.real, fix.imag, rows[t, 3], rows[t, 4]
        )
        filter_step.write_estimate(particles, state, poses[t], covariances[t])
        gnss_error.finish_row(error_state, poses[t], covariances[t])


class ParticleFilter:
    """The filter of `localize`, which documents the arguments, for use step by step."""

    def __init__(
        self,
        *,
        gnss_sigma: float = DEFAULT_GNSS_SIGMA,
        wheelbase: float = 2.7,
        speed_sigma: float = 0.1,
        steering_sigma: float = 0.005,
        particles: int = 1000,
        seed: int | Sequence[int] = 0,
        offset: float = 0.0,
        offset_sigma: float = 1.0,
        gnss_correlation_time: float | None = None,
    ) -> None:
        count = validation.check_integer("particles", particles, 10, 10_000_000)
        seeds = [validation.check_integer("seed", part, 0) for part in validation.to_tuple(seed)]
        self._particles = np.zeros((ROW_COUNT, count), np.float32)
        self._state = filter_step.create_filter_states(
            [seeds],
            gnss_sigma=validation.check_number("gnss_sigma", gnss_sigma, 0, MAX_SIGMA),
            wheelbase=validation.check_number("wheelbase", wheelbase, 0.01, 100),
            speed_sigma=validation.check_number("speed_sigma", speed_sigma, 0, MAX_SPEED),
            steering_sigma=validation.check_number(
                "steering_sigma", steering_sigma, 0, MAX_STEERING
            ),
            offset=validation.check_number("offset", offset, -100, 100),
            offset_sigma=validation.check_number("offset_sigma", offset_sigma, 0, 100),
        )
        self._error_state = np.zeros(1, gnss_error.ERROR_STATE)
        self._error_state["default_sigma"], self._error_state["wheelbase"] = gnss_sigma, wheelbase
        self._error_state["correlation_time"] = (
            math.nan
            if gnss_correlation_time is None
            else validation.check_number("gnss_correlation_time", gnss_correlation_time, 0)
        )
        self._time = -MAX_TIME

    def copy(self) -> Self:
        """Return an independent filter in the same state."""
        clone = copy.copy(self)
        clone._particles, clone._state = self._particles.copy(), self._state.copy()
        clone._error_state = self._error_state.copy()
        return clone

    def step(
        self,
        time: float,
        gnss: Any = None,
        speed: float | None = None,
        steering: float | None = None,
        gnss_sigma: float | None = None,
    ) -> tuple[FloatArray, FloatArray]:
        """Advance to `time`; return the pose (3,) and its covariance (3, 3).

        `gnss` is one fix (x, y). What was not measured is None or NaN. `gnss_sigma` is this
        fix's own accuracy, which replaces the filter's.
        """
        try:
            x, y = (math.nan, math.nan) if gnss is None else map(float, gnss)
            now = float(time)
            velocity = math.nan if speed is None else float(speed)
            angle = math.nan if steering is None else float(steering)
            sigma = math.nan if gnss_sigma is None else float(gnss_sigma)
            is_valid = self._time <= now <= MAX_TIME and not (  # Comparisons with NaN are false.
                abs(x) > MAX_GNSS
                or abs(y) > MAX_GNSS
                or abs(velocity) > MAX_SPEED
                or abs(angle) > MAX_STEERING
                or sigma < 0
                or sigma > MAX_SIGMA
            )
        except (TypeError, ValueError):
            is_valid = False
        if is_valid:
            row = np.array((now, x, y, velocity, angle, sigma), ndmin=2)
            poses, covariances = np.empty((1, 3)), np.empty((1, 3, 3))
            _filter_rows(self._particles, self._state, self._error_state, row, poses, covariances)
            self._time = now
        else:  # `run` raises the error that names the input.
            inputs: Any = (
                None if value is None else [value] for value in (gnss, speed, steering, gnss_sigma)
            )
            poses, covariances = self.run([time], *inputs)
        return poses[0], covariances[0]

    def run(
        self,
        time: ArrayLike,
        gnss: ArrayLike | None,
        speed: ArrayLike | None = None,
        steering: ArrayLike | None = None,
        gnss_sigma: ArrayLike | None = None,
    ) -> Track:
        """Take one step per row, continuing from the last. Bad input leaves the state as it was."""
        return self._run_rows(stack_inputs(time, gnss, speed, steering, gnss_sigma))

    def _run_rows(self, rows: FloatArray) -> Track:
        times = np.append(self._time, rows[:, 0])
        if (is_decreasing := times[1:] < times[:-1]).any():
            row = is_decreasing.argmax()
            raise ValueError(
                f"time must not run backwards, got {times[row + 1]} after {times[row]}"
            )
        track = Track(np.empty((len(rows), 3)), np.empty((len(rows), 3, 3)))
        _filter_rows(self._particles, self._state, self._error_state, rows, *track)
        self._time = float(times[-1])
        return track


def localize(
    time: ArrayLike,
    gnss: ArrayLike,
    speed: ArrayLike | None = None,
    steering: ArrayLike | None = None,
    gnss_sigma: ArrayLike = DEFAULT_GNSS_SIGMA,
    wheelbase: float = 2.7,
    speed_sigma: float = 0.1,
    steering_sigma: float = 0.005,
    particles: int = 1000,
    seed: int | Sequence[int] = 0,
    offset: float = 0.0,
    offset_sigma: float = 1.0,
    gnss_correlation_time: float | None = None,
) -> Track:
    """Estimate a vehicle's pose at each of T times. No initial heading is needed.

    time: (T,) seconds, non-decreasing.
    gnss: (T, 2) fixes in metres east and north; a NaN row is a missed fix. Before the first fix the
        pose is zero, with a standard deviation of 10,000 km.
    speed, steering: (T,) m/s, negative in reverse, and the road-wheel angle in radians, positive
        left. Row t holds along an arc over (t−1, t]. None, or NaN in a row, is not measured.
    gnss_sigma: the total error in metres per axis, white noise and bias together: one number, or
        (T,) as the receiver reports it, with NaN for the default. At 0 the position is the fix.
    speed_sigma, steering_sigma: the noise of one row.
    offset: metres by which the measured point, whose pose this is, lies ahead of the rear axle.
    offset_sigma: the uncertainty of `offset`, which the filter refines in turns.
    gnss_correlation_time: seconds over which the receiver's bias changes. 0 is white noise, and
        None is unknown. Unless it is 0, the white part of `gnss_sigma` is estimated from the fixes.
    """
    is_per_fix = np.ndim(gnss_sigma) > 0
    default_sigma = DEFAULT_GNSS_SIGMA if is_per_fix else cast(float, gnss_sigma)
    particle_filter = ParticleFilter(
        gnss_sigma=default_sigma,
        wheelbase=wheelbase,
        speed_sigma=speed_sigma,
        steering_sigma=steering_sigma,
        particles=particles,
        seed=seed,
        offset=offset,
        offset_sigma=offset_sigma,
        gnss_correlation_time=gnss_correlation_time,
    )
    rows = stack_inputs(time, gnss, speed, steering, gnss_sigma if is_per_fix else None)
    track = particle_filter._run_rows(rows)
    reject_contradicted_odometry(rows, default_sigma, wheelbase)
    if len(track.pose) and (track.covariance[:, 0, 0] >= filter_step.UNKNOWN_VARIANCE).all():
        raise ValueError("gnss must hold at least one fix, but every row is missing")
    return track
