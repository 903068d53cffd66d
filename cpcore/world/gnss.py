"""Simulated GNSS and odometry along a vehicle's true path, and the filters that receive them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cpcore.datatypes.layouts import write_row
from cpcore.perception.localization.particle_filter import MAX_SPEED, ParticleFilter
from cpcore.utils.angles import wrap_angle
from cpcore.utils.jit import kernel, shared
from cpcore.utils.random_streams import derive_key, derive_seed, sample_normal
from cpcore.utils.validation import FloatArray

PoseEstimate = tuple[FloatArray, FloatArray]  # A pose (3,) and its covariance (3, 3).
StreamKey = tuple[int, str, float]  # The seed, the agent's name and the time at which it joined.
# From an actor's name and (k,) past times to its (k, 3) true poses, NaN where it is absent.
PoseHistory = Callable[[str, FloatArray], FloatArray]

TIME, X, Y, YAW = range(4)  # The columns of true states.
WARM_UP_STEP = 0.1  # s between the states of a warm-up
MIN_HEADING_SPEED = 0.5  # m/s; slower driving does not reveal the heading
MIN_WARM_UP_SPEED = 3.0  # m/s, of the extrapolated part of a warm-up
# A recorded path has jitter, or corners between its rows. A filter that assumed exact fixes would
# attribute those to its heading, and become overconfident.
MIN_GNSS_SIGMA = 0.1  # m, the minimum error per axis that a filter assumes
MAX_STEERING_ANGLE = 1.5  # rad
OFFSET_PRIOR = {"offset": 0.0, "offset_sigma": 1.0}  # m, from the rear axle to the box's centre


class Measurement(NamedTuple):
    time: float
    x: float
    y: float
    speed: float
    steering: float


class Navigator:
    """One vehicle's GNSS receiver, odometer and filter, at several levels of GNSS `noise`.

    All levels scale the same random samples, so their differences are paired.
    """

    def __init__(
        self,
        stream: StreamKey,
        length: float,
        noise: Sequence[float],
        particles: int,
        speed_sigma: float,
        steering_sigma: float,
        gnss_correlation_time: float | None = 0.0,
    ) -> None:
        self._key, filter_seed = derive_navigation_keys(stream)
        self._step, self._noise = 0, np.array(noise, float)
        self._exact_levels = [level for level, sigma in enumerate(noise) if sigma == 0]
        wheelbase = estimate_wheelbase(length)
        self._odometry = wheelbase, speed_sigma, steering_sigma
        self._filters = [
            ParticleFilter(
                gnss_sigma=max(sigma, MIN_GNSS_SIGMA),
                wheelbase=wheelbase,
                speed_sigma=speed_sigma,
                steering_sigma=steering_sigma,
                particles=particles,
                seed=filter_seed,
                gnss_correlation_time=gnss_correlation_time,
                **OFFSET_PRIOR,
            )
            for sigma in noise
        ]
        self._last_state = np.empty(4)
        self.speed = 0.0  # m/s, as last measured

    def start(self, states: FloatArray) -> list[PoseEstimate]:
        """Run the filters along true `states`, and return their last estimates."""
        levels, estimates = self._measure_states(states), []
        for particle_filter, rows in zip(self._filters, levels, strict=True):
            track = particle_filter.run(rows[:, 0], rows[:, 1:3], rows[:, 3], rows[:, 4])
            estimates.append((track.pose[-1].copy(), track.covariance[-1].copy()))
        return self._apply_exact_fixes(estimates, levels[:, -1])

    def step(self, time: float, pose: FloatArray) -> list[PoseEstimate]:
        """Advance to the next true `pose`."""
        rows = self._measure_states(np.array([self._last_state, (time, *pose.tolist())]))[:, 0]
        estimates = [
            each.step(time, (x, y), speed, steering)
            for each, (_, x, y, speed, steering) in zip(self._filters, rows.tolist(), strict=True)
        ]
        return self._apply_exact_fixes(estimates, rows)

    def _apply_exact_fixes(
        self, estimates: list[PoseEstimate], rows: FloatArray
    ) -> list[PoseEstimate]:
        """Without noise the position is the fix, and the filter gives only the heading."""
        for level in self._exact_levels:
            pose, covariance = estimates[level]
            pose[:2], covariance[:2], covariance[:, :2] = rows[level, 1:3], 0.0, 0.0
        return estimates

    def _measure_states(self, states: FloatArray) -> FloatArray:
        """Return a `Measurement` per noise level and per state after the first."""
        rows = _measure_levels(self._key, self._step, states, self._noise, self._odometry)
        self._step += len(states) - 1
        self._last_state, self.speed = states[-1], rows[0, -1, 3]
        return rows


def derive_navigation_keys(stream: StreamKey) -> tuple[int, list[int]]:
    """Return the key of the measurement errors, and the seed of the filters."""
    return derive_key(*stream, "navigation"), derive_seed(*stream, "filter")


def estimate_wheelbase(vehicle_length: float) -> float:
    return max(0.6 * vehicle_length, 0.5)


def create_warm_up_states(
    actor: str,
    time: float,
    pose: FloatArray,
    speed: float,
    duration: float,
    history: PoseHistory | None,
) -> FloatArray:
    """Return true states that end with `pose` at `time`, and hold `duration` seconds of driving.

    The filter of a vehicle runs before the vehicle enters the scene, so its path is extrapolated
    backwards in a straight line. `speed` is used if the scene has no earlier pose.
    """
    times = time - WARM_UP_STEP * np.arange(round(duration / WARM_UP_STEP) + 1, -1, -1)
    poses = history(actor, times) if history else np.full((len(times), 3), np.nan)
    poses[-1] = pose
    return _extrapolate_path(time, poses, speed)


@kernel
def _extrapolate_path(time: float, poses: FloatArray, speed: float) -> FloatArray:
    first, moving_count = len(poses) - 1, 0
    while first and not math.isnan(poses[first - 1, 0]):
        first -= 1
        dx, dy = poses[first + 1, 0] - poses[first, 0], poses[first + 1, 1] - poses[first, 1]
        speed = math.hypot(dx, dy) / WARM_UP_STEP
        moving_count += speed > MIN_HEADING_SPEED
    added_count = len(poses) - 1 - moving_count
    states = np.empty((added_count + len(poses) - first, 4))
    cos, sin = math.cos(poses[first, 2]), math.sin(poses[first, 2])
    for i in range(len(states)):
        row = first + max(i - added_count, 0)
        distance = max(added_count - i, 0) * WARM_UP_STEP * max(speed, MIN_WARM_UP_SPEED)
        states[i, TIME], states[i, YAW] = time - WARM_UP_STEP * (len(states) - 1 - i), poses[row, 2]
        states[i, X], states[i, Y] = poses[row, 0] - distance * cos, poses[row, 1] - distance * sin
    return states


@shared
def measure_state(
    key: int,
    step: int,
    states: FloatArray,
    i: int,
    gnss_sigma: float,
    odometry: tuple[float, float, float],
) -> Measurement:
    """Measure the motion from `states[i - 1]` to `states[i]`, with the samples of `step`.

    `odometry` is the wheelbase, and the σ of the speed and of the steering angle.
    """
    wheelbase, speed_sigma, steering_sigma = odometry
    time, x, y = states[i, TIME], states[i, X], states[i, Y]
    turn = wrap_angle(states[i, YAW] - states[i - 1, YAW])
    yaw = states[i - 1, YAW] + turn / 2
    chord = (x - states[i - 1, X]) * math.cos(yaw) + (y - states[i - 1, Y]) * math.sin(yaw)
    arc = chord * (turn / 2 / math.sin(turn / 2) if turn else 1.0)
    speed = arc / max(time - states[i - 1, TIME], 1e-9)
    speed += speed_sigma * sample_normal(key, 4 * step + 2)
    steering = math.atan(wheelbase * turn / arc) if abs(arc) > 1e-3 else 0.0
    steering += steering_sigma * sample_normal(key, 4 * step + 3)
    return Measurement(
        time,
        x + gnss_sigma * sample_normal(key, 4 * step),
        y + gnss_sigma * sample_normal(key, 4 * step + 1),
        speed if abs(speed) <= MAX_SPEED else math.nan,  # The path has a jump.
        min(max(steering, -MAX_STEERING_ANGLE), MAX_STEERING_ANGLE),
    )


@kernel
def _measure_levels(
    key: int,
    first_step: int,
    states: FloatArray,
    noise: FloatArray,
    odometry: tuple[float, float, float],
) -> FloatArray:
    rows = np.empty((len(noise), len(states) - 1, 5))
    for level in range(len(noise)):
        for i in range(len(states) - 1):
            measurement = measure_state(key, first_step + i, states, i + 1, noise[level], odometry)
            write_row(rows[level], i, measurement)
    return rows
